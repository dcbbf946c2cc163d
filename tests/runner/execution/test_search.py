"""Searches on real Ray Tune, and the configs and results that Tune receives from a trial."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ray import tune

import fairveil
from fairveil.models.privacy.ledger import compose_ledgers
from fairveil.runner.config.study import create_study
from fairveil.runner.config.yaml_files import convert_to_plain
from fairveil.runner.execution.search import SearchObjective, propose_point
from fairveil.runner.execution.tuning import TuneResultCallback
from fairveil.runner.storage.records import TrialRecord
from tests.support.commands import get_mlflow_runs

DATA = {"dataset": "synthetic"}
SPACE = {
    "method.fairness_weight": tune.loguniform(0.1, 10),
    "method.adversary": tune.choice(["1x8", "2x16"]),
}


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_search(**search):
    raw = {"name": "search", "data": DATA, "method": {"kind": "laftr"}, "search": search}
    return create_study(convert_to_plain(raw), {}, Path())


@pytest.mark.parametrize(
    "domain",
    [
        *(
            tune.uniform(1, 2),
            tune.quniform(1, 2, 0.25),
            tune.loguniform(1, 9),
            tune.qloguniform(1, 9, 0.5),
        ),
        *(
            tune.randint(1, 9),
            tune.qrandint(2, 8, 2),
            tune.lograndint(1, 99),
            tune.qlograndint(2, 98, 2),
        ),
        *(tune.randn(50, 2), tune.qrandn(50, 2, 0.5), tune.choice([1, 5])),
    ],
)
def test_tunes_distributions_survive_the_study_file(domain):
    (restored,) = (
        create_search(space={"method.fairness_weight": domain}).search.build_domains().values()
    )
    for seed in range(5):
        assert restored.sample(random_state=seed) == domain.sample(random_state=seed)


def test_more_random_samples_keep_the_earlier_ones():
    few, many = (
        [
            configuration.key
            for configuration in create_search(space=SPACE, num_samples=sample_count).configurations
        ]
        for sample_count in (3, 9)
    )
    assert (len(many), many[:3]) == (9, few)


def test_optuna_concentrates_on_the_best_validation_metric_and_ignores_the_test_metric():
    study = create_search(
        space={"method.fairness_weight": {"uniform": [0, 10]}},
        algorithm="optuna",
        num_samples=40,
        metric="validation_accuracy",
    )
    records = {}
    while study.remaining_proposal_count:
        for trial in study.add_proposal(point := propose_point(study, records)):
            weight = point["method.fairness_weight"]
            records[trial.index] = SimpleNamespace(
                metrics={"validation_accuracy": -abs(weight - 2), "accuracy": weight}
            )
    assert (
        np.median(
            [abs(point["method.fairness_weight"] - 2) for point in study.proposed_points[20:]]
        )
        < 1
    )


@pytest.mark.ray
@pytest.mark.slow
def test_asha_stops_trials_by_epoch_and_each_is_charged(monkeypatch):
    reports, on_trial_result = [], TuneResultCallback.on_trial_result

    def record_result(self, iteration, trials, trial, result, **info):
        reports.append((trial.config["method"], dict(result)))
        on_trial_result(self, iteration, trials, trial, result, **info)

    monkeypatch.setattr(TuneResultCallback, "on_trial_result", record_result)
    study = {
        "name": "loans",
        "data": DATA,
        "method": {"kind": "laftr", "epsilon": 2, "epochs": 12},
        "search": {"space": SPACE, "num_samples": 8, "scheduler": "asha", "grace_period": 2},
        "explain": False,
    }
    results = fairveil.run(None, study, out="out")
    configs = {
        (config["fairness_weight"], config["adversary"], config["epsilon"]) for config, _ in reports
    }
    assert configs == {
        (weight, adversary, 2) for weight, adversary in results[list(SPACE)].to_numpy()
    }
    assert {
        result["epoch"]
        for _, result in reports
        if "validation_dp_gap" in result and "epoch" in result
    } == set(range(1, 13))

    stopped, finished = (results[results["status"] == status] for status in ("stopped", "finished"))
    assert len(stopped) + len(finished) == 8
    assert min(len(stopped), len(finished)) > 0
    assert set(stopped["stopped_epoch"]) <= {2, 6}
    assert stopped[["accuracy", "model"]].isna().all(axis=None)
    ledger = TrialRecord.model_validate_json(
        Path("out/records/trial-0000.json").read_text()
    ).progress.ledger
    _, parent, children = get_mlflow_runs(Path.cwd())
    assert parent.data.metrics["total_epsilon"] == pytest.approx(
        compose_ledgers([ledger] * 8, has_one_split=True)
    )
    assert [run.info.status for run in children].count("KILLED") == len(stopped)
    assert f"charges in full the {len(stopped)} attempt(s)" in Path("out/report.html").read_text()


@pytest.mark.ray
@pytest.mark.slow
def test_optuna_search_runs_beside_a_grid_and_can_be_extended():
    search = {
        "space": {"method.fairness_weight": {"uniform": [0, 9]}},
        "algorithm": "optuna",
        "num_samples": 3,
    }
    method = {"kind": "encrypted", "encryption": "none", "epochs": 2}
    study = {
        "data": DATA,
        "method": method,
        "grid": {"method.kind": ["logistic"]},
        "search": search,
        "explain": False,
    }
    first = fairveil.run(None, study, out="out")
    second = fairveil.run(None, study | {"search": search | {"num_samples": 5}}, out="out")
    assert list(second["method.kind"]) == ["logistic"] + ["encrypted"] * 5
    assert second["method.fairness_weight"].nunique() == 5
    assert list(second["fit_seconds"][:4]) == list(first["fit_seconds"])
    with pytest.raises(fairveil.StudyError, match=r"search\.algorithm was 'optuna'"):
        fairveil.run(None, study | {"search": search | {"algorithm": "random"}}, out="out")


def create_amount_search(**search):
    data = {"path": "wages.csv", "target": "wage", "sensitive": "sex", "task": "regression"}
    search = {"space": {"method.max_iter": [10, 20]}, **search}
    raw = {"name": "search", "data": data, "method": {"kind": "boosting"}, "search": search}
    return create_study(raw, {}, Path())


@pytest.mark.parametrize(
    ("metric", "expected"),
    [(None, 0.4 - 2 * (0.15 - 0.05)), ("validation_r2", 0.4), ("validation_rmse", -7)],
)
def test_objective_of_an_amount(metric, expected):
    study = create_amount_search(metric=metric)
    metrics = {"validation_r2": 0.4, "validation_rmse": 7, "validation_dp_gap": 0.15}
    goal = study.configurations[0].method.fairness
    assert SearchObjective.from_study(study).evaluate(metrics, goal) == pytest.approx(expected)


def test_metric_of_another_task_is_refused():
    with pytest.raises(fairveil.StudyError, match=r"search\.metric.*validation_constrained_r2"):
        create_amount_search(metric="validation_accuracy")
