"""The recommendation of a whole study, and its description in the report."""

from contextlib import chdir

import numpy as np
import pytest

import fairveil
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.tables import generate_defaults

LOGISTIC = {"method": {"kind": "logistic"}, "explain": False, "acceptable_gap": 0.5}


def run_study(directory, table, study):
    with chdir(directory):
        results = fairveil.run(table, study, out="out")
    return results, (directory / "out/report.html").read_text()


@pytest.mark.ray
@pytest.mark.slow
def test_existing_model_is_audited_and_compared_at_its_selection_rate(tmp_path):
    study = {
        "data": {"target": "defaulted", "sensitive": "group", "baseline_score": "old_score"},
        "method": {"kind": "encrypted", "encryption": "none", "epsilon": 3},
        "explain": False,
    }
    study["method"] |= {"selection_rate": 0.1, "min_ratio": 0.8}
    results, report = run_study(tmp_path, generate_defaults(40_000), study)
    results = results.set_index("method.kind")
    assert list(results["positive_rate"]) == pytest.approx([0.1, 0.1], abs=0.02)
    assert results["recommended"].to_dict() == {"encrypted": True, "existing": False}
    answer, _, rest = report.partition("<h2>Your existing model</h2>")
    for statement in [
        "Differential privacy at ε = 4.",
        "They saw the rows unencrypted",
        "Against your existing model",
        "<b>ε (epsilon)</b>",
    ]:
        assert statement in answer
    assert "fails the four-fifths rule" in rest.partition("<h2>")[0]
    assert "CKKS" not in report


@pytest.mark.parametrize(
    ("row_count", "is_random", "expected"),
    [(2000, True, "none is clearly better"), (150, False, "No configuration")],
)
def test_random_labels_or_too_few_rows_give_no_recommendation(
    tmp_path, row_count, is_random, expected
):
    table = generate_applicants(row_count)
    if is_random:
        table["approved"] = np.random.default_rng(0).permutation(table["approved"])
    study = LOGISTIC | {"data": {"target": "approved", "sensitive": "group"}}
    results, report = run_study(
        tmp_path, table, study if is_random else study | {"acceptable_gap": 0.05}
    )
    assert not results["recommended"].any()
    assert expected in report


@pytest.mark.ray
@pytest.mark.slow
def test_each_target_gets_its_own_recommendation(tmp_path):
    table = generate_applicants(3000)
    table["repaid"] = table["debt_ratio"] + np.random.default_rng(0).normal(0, 0.1, 3000) < 0.3
    study = LOGISTIC | {
        "data": {"sensitive": "group", "drop": ["approved", "repaid"]},
        "grid": {"data.target": ["approved", "repaid"]},
    }
    with chdir(tmp_path):
        table.to_csv("t.csv", index=False)
        study["data"]["path"] = "t.csv"
    results, report = run_study(tmp_path, None, study)
    assert list(results["recommended"]) == [True, True]
    assert report.count("<h3>Take ") == 2
