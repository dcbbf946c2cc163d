"""The selection of the configuration that a study recommends."""

from pathlib import Path

import pandas as pd
import pytest

from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.target import BINARY_TARGET
from fairveil.runner.analysis.costs import build_measuring_grid, compare_costs
from fairveil.runner.analysis.requirements import NO_RECOMMENDATION
from fairveil.runner.analysis.selection import select_model
from fairveil.runner.analysis.task_wording.lookup import get_task_wording
from fairveil.runner.config.study import create_study
from fairveil.runner.storage.records import ConfigurationRecord

ATTRIBUTES = list_attributes("group", "ab")
WORDING = get_task_wording(BINARY_TARGET)


def create_candidates(raw):
    return {
        configuration.name: ConfigurationRecord(
            key=configuration.key,
            name=configuration.name,
            varied=configuration.varied,
            data=configuration.data.model_dump(),
            method=configuration.method.settings,
            tags=configuration.method.tags,
            fairness=configuration.method.fairness,
            privacy=configuration.method.privacy,
            source_digest=None,
            data_fingerprint="",
        )
        for configuration in create_study(raw, {}, Path()).configurations
    }


def select_from_rows(rows, acceptable_gap=None, second_repeat=(), gap_error=0.01):
    """Return the recommendation among configurations with the results in `rows`.

    Each row has λ, ε, the validation accuracy and gap, the test accuracy and gap, and whether the
    model collapsed.
    """
    grid = [{"method.fairness_weight": [row[0]], "method.epsilon": [row[1]]} for row in rows]
    raw = {"name": "s", "data": {"dataset": "adult"}, "method": {"kind": "laftr"}, "grid": grid}
    candidates = create_candidates(raw)
    columns = "weight epsilon_spent validation_accuracy validation_dp_gap accuracy dp_gap"
    columns += " validation_collapsed"
    results = pd.DataFrame(rows, columns=columns.split())
    results = results.assign(
        configuration=list(candidates), status="finished", repeat=0, model=range(len(rows))
    )
    repeated = pd.DataFrame(second_repeat, columns=columns.split())
    repeated = repeated.assign(
        configuration=results["configuration"][: len(repeated)],
        status="finished",
        repeat=1,
        model=-1,
    )
    results = pd.concat([results, repeated], ignore_index=True) if second_repeat else results
    results["validation_useful"] = 1 - results["validation_collapsed"]
    results["validation_gap_error"] = gap_error
    return select_model("", ATTRIBUTES, candidates, results, acceptable_gap, WORDING)


UNFAIR = (0, None, 0.85, 0.2, 0.86, 0.19, False)
FAIR = (1, None, 0.83, 0.04, 0.80, 0.08, False)
BEST_ON_TEST = (2, None, 0.81, 0.02, 0.84, 0.01, False)
COLLAPSED = (9, None, 0.84, 0.0, 0.84, 0.0, True)


def test_selection_uses_validation_rows_and_reports_test_rows():
    actual = select_from_rows([UNFAIR, FAIR, BEST_ON_TEST, COLLAPSED])
    assert (actual.headline, actual.model) == ("Take fairness_weight=1.", 1)
    assert actual.costs == (
        "Fairness costs 6.0 points of accuracy, and without it the gap is 19.0 points.",
    )
    assert select_from_rows([UNFAIR, FAIR, BEST_ON_TEST], acceptable_gap=0.03).model == 2


def test_collapsed_model_is_never_selected():
    assert select_from_rows([COLLAPSED]).model is None
    actual = select_from_rows([UNFAIR, COLLAPSED])
    assert (actual.headline, actual.model) == (NO_RECOMMENDATION, None)
    assert actual.closest == "fairness_weight=0"


@pytest.mark.parametrize(("weight", "epsilon"), [(0, None), (9, None), (0, 1)])
def test_only_the_causes_that_apply_are_listed(weight, epsilon):
    (reason,) = select_from_rows([(weight, epsilon, *COLLAPSED[2:])]).reasons
    actual = [word in reason for word in ("fairness", "epsilon", "failed", "stopped")]
    assert actual == [bool(weight), bool(epsilon), False, False]


@pytest.mark.parametrize("protection", ["fairness", "differential privacy", "encryption"])
@pytest.mark.parametrize("grid", [[], {"method.kind": ["encrypted"], "method.epochs": [3, 4]}])
def test_suggested_grid_measures_the_missing_cost(protection, grid):
    method = {"kind": "encrypted", "epsilon": 1, "max_gap": 0.05}
    raw = {"name": "s", "data": {"dataset": "adult"}, "method": method}
    original, *_ = create_candidates(raw | {"grid": grid}).values()
    candidates = create_candidates(raw | {"grid": build_measuring_grid(original, protection)})
    chosen, counterpart = candidates.values()
    assert chosen.key == original.key
    columns = [
        "accuracy",
        "auc",
        "positive_rate",
        "selection_rate_ratio",
        "dp_gap",
        "eo_gap",
        "epsilon_spent",
    ]
    means = pd.DataFrame(0.5, list(candidates), columns)
    table, _, hints = compare_costs(chosen, [counterpart], means, "accuracy", "dp_gap", WORDING)
    assert (table["role"][1], len(hints)) == (f"without {protection}", 2)
    _, costs, _ = compare_costs(
        chosen, [], means.assign(encrypted_steps=0), "accuracy", "dp_gap", WORDING
    )
    assert "encryption" not in costs[0]


def test_gap_that_is_too_uncertain_gives_no_recommendation():
    actual = select_from_rows([FAIR], gap_error=0.2)
    assert actual.name is None
    assert "too few to judge" in actual.reasons[0]


def test_most_private_of_the_nearly_best_is_selected():
    private = [
        (1, epsilon, accuracy, 0.03, 0.78, 0.03, False)
        for epsilon, accuracy in [(8, 0.8), (1, 0.795), (0.1, 0.7)]
    ]
    actual = select_from_rows([FAIR, *private])
    assert actual.model == 2
    assert "fairness is not measured" in actual.costs[1]
    assert actual.costs[0].startswith("Differential privacy costs 2.0 points")


@pytest.mark.parametrize(("epsilon", "expected"), [(None, 1), (1, 0)])
def test_first_repeat_is_recommended_and_under_epsilon_no_other_is_read(epsilon, expected):
    first, second = (
        [(weight, epsilon, accuracy, 0, 0.8, 0, False) for weight, accuracy in enumerate(pair)]
        for pair in ([0.8, 0.75], [0.7, 0.9])
    )
    assert select_from_rows(first, second_repeat=second).model == expected


@pytest.mark.parametrize(
    ("private_accuracy", "private_gap", "expected"),
    [(0.6, 0.04, "Keep your"), (0.95, 0.09, "Keep your"), (0.915, 0.04, "Take laftr")],
)
def test_existing_model_competes_with_private_ones(private_accuracy, private_gap, expected):
    data = {"path": "t.csv", "target": "y", "sensitive": "s", "baseline_score": "risk"}
    raw = {"name": "s", "data": data, "method": {"kind": "laftr", "epsilon": 1}}
    candidates = create_candidates(raw)
    results = pd.DataFrame(
        {
            "configuration": list(candidates),
            "epsilon_spent": [1, None],
            "validation_accuracy": [private_accuracy, 0.92],
            "validation_dp_gap": [private_gap, 0.001],
        }
    ).assign(status="finished", repeat=0, model="m", validation_useful=1)
    assert select_model("", ATTRIBUTES, candidates, results, None, WORDING).headline.startswith(
        expected
    )


def test_existing_model_takes_operating_points_and_epsilon_from_the_grid():
    data = {"path": "t.csv", "target": "y", "sensitive": "s", "baseline_score": "risk"}
    grid = {"method.epsilon": [3, 1], "method.selection_rate": [0.03, 0.2]}
    raw = {"name": "s", "data": data, "method": {"kind": "laftr"}, "grid": grid}
    existing = [record for record in create_candidates(raw).values() if record.is_existing]
    actual = [(record.fairness.selection_rate, record.privacy.epsilon) for record in existing]
    assert actual == [(0.03, 3), (0.2, 3)]


@pytest.mark.parametrize(("step_count", "expected"), [(0, "laftr"), (24, "encrypted")])
def test_encryption_breaks_a_tie_only_if_steps_ran_on_ciphertexts(step_count, expected):
    grid = {"method.kind": ["laftr", "encrypted"]}
    candidates = create_candidates({"name": "s", "data": {"dataset": "adult"}, "grid": grid})
    results = pd.DataFrame(
        {
            "configuration": list(candidates),
            "validation_accuracy": [0.805, 0.8],
            "encrypted_steps": [None, step_count],
        }
    ).assign(status="finished", repeat=0, model="", accuracy=0.8, dp_gap=0.01, validation_useful=1)
    results = results.assign(validation_dp_gap=0.01, validation_gap_error=0.01)
    assert select_model("", ATTRIBUTES, candidates, results, None, WORDING).name == expected
