"""The study file, and the errors that are raised before any trial starts."""

import pytest

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.runner.config.study import load_study
from tests.support.commands import ROOT, run_fairveil, write_loans
from tests.support.planning import plan_groups

GRID = """
method: {kind: encrypted, epochs: 3}
grid:
  - {method.kind: [logistic]}
  - {method.fairness_weight: [0, 1], method.encryption: [ckks, none]}
repeats: 2
"""


@pytest.fixture
def study(tmp_path):
    return write_loans(tmp_path, GRID) / "study.yaml"


def test_list_of_grids_is_their_union(study):
    actual = load_study(study)
    assert len(actual.trials) == 10
    assert list(actual.configurations[0].varied.values()) == ["logistic", None, None]
    assert list(actual.configurations[4].varied.values()) == ["encrypted", 1, "none"]
    assert actual.configurations[0].data.path == study.with_name("loans.csv")
    assert {(trial.seed, trial.split_seed) for trial in actual.trials} == {(0, 0), (1, 0)}
    assert {trial.split_seed for trial in load_study(study, ["resplit=true"]).trials} == {0, 1}


def test_overrides(study):
    pinned = load_study(study, ["method.fairness_weight=7", "method.learning_rate=1e-2"])
    methods = [configuration.method.config for configuration in pinned.configurations[1:]]
    assert [(method.fairness_weight, method.learning_rate) for method in methods] == [(7, 0.01)] * 2
    (off,) = load_study(study, ["grid=null", "method.fairness_weight=null"]).configurations
    assert off.method.config.fairness_weight == 0
    assert len(load_study(study, ["grid=null", "method.kind=logistic"]).trials) == 2


def test_saved_study_gives_the_same_trials(study):
    first = load_study(study, ["method.epochs=9"])
    copy = study.parent / "elsewhere" / "again.yaml"
    copy.parent.mkdir()
    copy.write_text(first.to_yaml())
    described = [
        [(trial.name, trial.configuration.key, trial.seed) for trial in loaded.trials]
        for loaded in (first, load_study(copy))
    ]
    assert described[0] == described[1]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("method.epoch=3", "method.epoch: no such key.*Did you mean 'epochs'"),
        ("repeat=3", "Did you mean 'repeats'"),
        ("method.kind=forest", "method.kind is 'forest'"),
        ("method.learning_rate=1e6", "method.learning_rate"),
        ("method.batch_size=4", "method.batch_size.*64"),
        ("data.dataset=adult", "either `path` or `dataset`"),
        ("grid={seed: [1, 2]}", "must start with"),
        ("repeats=100000", "limit"),
        ("method.delta=1e-6", "requires method.epsilon"),
        ("method={kind: laftr, epsilon: 1}", "logistic cannot be trained under method.epsilon"),
        ("search={space: {method.epochs: {between: [1, 2]}}}", "Tune's distributions"),
        ("search={space: {method.epochs: {uniform: [1, 9]}}}", "method.epochs.*integer"),
        ("search={space: {method.workers: {randint: [0, 9]}}}", "method.workers.*greater than 0"),
        ("search={space: {method.epochs: {randint: [9, 2]}}}", "lower bound"),
        ("search={space: {method.epochs: [1]}, metric: accuracy}", "search.metric.*validation_"),
        ("metrics={accuracy: sklearn.metrics:f1_score}", "one of fairveil's columns"),
        ("metrics={supported_dp_gap: sklearn.metrics:f1_score}", "one of fairveil's columns"),
        ("metrics={encrypted_steps: sklearn.metrics:f1_score}", "one of fairveil's columns"),
        ("metrics=[sklearn.metrics:fbeta_score]", "metrics.fbeta_score.*beta"),
        ("repeats", "KEY=VALUE"),
        ("method={kind: logistic, kind: encrypted}", "given twice"),
    ],
)
def test_invalid_key_is_named(study, override, cause):
    with pytest.raises(UserError, match=cause):
        load_study(study, [override])


@pytest.mark.parametrize(
    "override",
    [
        "grid={data.task: [binary, regression]}",
        "search={space: {data.task: [multiclass]}, algorithm: optuna}",
    ],
)
def test_study_that_mixes_tasks_is_refused(study, override):
    with pytest.raises(UserError, match=r"data\.task takes the values .* one study for each"):
        load_study(study, ["data.positive=null", override])


def test_invalid_key_exits_with_code_2_and_no_traceback(study):
    result = run_fairveil(study.parent, "run", study, "method.epoch=3")
    assert result.returncode == 2
    assert "study.yaml: method.epoch" in result.stderr
    assert "Traceback" not in result.stderr


def test_trials_on_the_same_rows_share_one_encryption(study):
    groups = plan_groups(load_study(study))
    assert [(bool(group.encryption), len(group.pending)) for group in groups] == [(1, 10)]


def test_plan_beyond_the_machine_is_rejected(study):
    with pytest.raises(UserError, match="there are 2 cores"):
        plan_groups(load_study(study, ["method.workers=3"]))
    with pytest.raises(UserError, match="GB"):
        plan_groups(load_study(study), ComputeResources(2, 2**28))


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=str)
def test_shipped_studies_load(path):
    names = [configuration.name for configuration in load_study(path).configurations]
    assert len(set(names)) == len(names) > 0


def test_max_gap_sets_the_default_weight(study):
    for bound in ("0.01", "1e-2"):
        (actual,) = load_study(study, ["grid=null", f"method.max_gap={bound}"]).configurations
        assert (actual.method.config.fairness_weight, actual.data.validation_share) == (0, 0.25)
