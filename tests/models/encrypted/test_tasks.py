"""Whole fits of the encrypted head to several classes and to an amount."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

from fairveil import EncryptedClassifier, EncryptedRegressor
from fairveil.core.errors import UserError
from fairveil.models.ckks.worker import Worker
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fitting import FitContext
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.runner.config.yaml_files import load_settings
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.inference import predict_table
from fairveil.tasks.multiparty.public_schema import SchemaFile
from tests.support.outcomes import DATA, GRADES, generate_outcomes
from tests.support.trials import load_splits, run_method

ESTIMATORS = {"multiclass": EncryptedClassifier, "regression": EncryptedRegressor}
parametrize_tasks = pytest.mark.parametrize("task", ESTIMATORS)


def create_estimator(task, **settings):
    return ESTIMATORS[task](**{"encryption": "none", "random_state": 0} | settings)


def load_rows(task, row_count, seed=0):
    table = generate_outcomes(task, row_count, seed)
    return table.drop(columns=["group", "outcome"]), table.outcome, table.group


def load_outcome_splits(task, directory):
    generate_outcomes(task, 1_500).to_csv(path := directory / "outcomes.csv", index=False)
    return load_splits(path=path, sensitive="group", **DATA[task])


def generate_products(task, row_count, seed=0):
    """Return rows whose target depends on products of columns, which no linear fit predicts."""
    X = np.random.default_rng(seed).uniform(-1, 1, (row_count, 4))
    first, second = X[:, 0] * X[:, 1], X[:, 2] * X[:, 3]
    return X, first + second if task == "regression" else 2 * (first > 0) + (second > 0)


def measure_gap(model, X, groups):
    samples = [model.predict(X[groups == group]) for group in "AB"]
    if isinstance(model, EncryptedRegressor):
        return ks_2samp(*samples).statistic
    return max(np.ptp([np.mean(sample == grade) for sample in samples]) for grade in GRADES)


@pytest.mark.filterwarnings("ignore:.*received no sensitive_features")
@parametrize_with_checks([create_estimator("regression")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@parametrize_tasks
def test_steps_on_ciphertexts_learn_products_as_those_in_plaintext_do(task, monkeypatch):
    requests, execute_request = [], Worker.execute_request
    monkeypatch.setattr(
        Worker, "execute_request", lambda *args: requests.append(0) or execute_request(*args)
    )
    rows, new_rows = generate_products(task, 600), generate_products(task, 2_000, seed=1)
    settings = {"fairness_weight": 0, "segments": 1, "epochs": 12}
    encrypted, plaintext, linear = (
        create_estimator(task, **settings | change).fit(*rows)
        for change in ({"encryption": "ckks"}, {}, {"epochs": 0})
    )
    assert encrypted.fit_metrics_["encrypted_steps"] == len(requests) == 12
    assert encrypted.score(*new_rows) == pytest.approx(plaintext.score(*new_rows), abs=0.01)
    assert linear.score(*new_rows) < 0.35 < 0.65 < encrypted.score(*new_rows)


@pytest.mark.parametrize("settings", [{}, {"precondition": False}], ids=str)
def test_fit_does_not_depend_on_how_much_of_its_range_an_amount_fills(settings):
    X, y = generate_products("regression", 2_000)
    y, groups = y + X[:, 0], X[:, 0] + X[:, 1] > 0
    tight, wide = (
        create_estimator("regression", target_bounds=bounds, **settings)
        .fit(X, y, sensitive_features=groups)
        .predict(X)
        for bounds in [(-5, 5), (-20, 150)]
    )
    assert np.std(tight - wide) < 0.01 * np.std(tight)


@parametrize_tasks
@pytest.mark.parametrize("privacy", [{}, {"epsilon": 2}], ids=str)
def test_fairness_term_and_bound_reduce_the_gap(task, privacy):
    X, y, groups = load_rows(task, 12_000)
    new_X, new_y, new_groups = load_rows(task, 20_000, seed=1)
    models = [
        create_estimator(task, **privacy, **settings).fit(X, y, sensitive_features=groups)
        for settings in ({"fairness_weight": 0}, {}, {"max_gap": 0.08})
    ]
    plain, default, bounded = (measure_gap(model, new_X, new_groups) for model in models)
    assert default < 0.85 * plain
    assert bounded <= 0.08 < plain
    assert min(model.score(new_X, new_y) for model in models) > 0.48


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 0), ({"epsilon": 2}, 0.12), ({"epsilon": 2, "epochs": 2}, 0.12)],
)
def test_class_probabilities_are_near_those_of_a_logistic_regression(settings, tolerance):
    (X, y, _), (new_X, new_y, _) = (load_rows("multiclass", 6_000, seed) for seed in range(2))
    model = create_estimator("multiclass", fairness_weight=0, **settings).fit(X, y)
    numbers, new_numbers = (table.select_dtypes("number") for table in (X, new_X))
    reference = LogisticRegression().fit(numbers / numbers.std(), y)
    expected = log_loss(new_y, reference.predict_proba(new_numbers / numbers.std()))
    assert log_loss(new_y, model.predict_proba(new_X)) < expected + 0.03 + tolerance


def test_heavy_tailed_amount_gives_a_usable_model():
    (X, y, _), (new_X, new_y, _) = (load_rows("regression", 4_000, seed) for seed in range(2))
    y = y.mask(y.index % 500 == 0, 1e12)
    for settings in ({}, {"epsilon": 3}):
        model = create_estimator("regression", fairness_weight=0, **settings).fit(X, y)
        assert model.score(new_X, new_y) > 0.55


@parametrize_tasks
@pytest.mark.parametrize("epsilon", [None, 3])
def test_resumed_fit_replays_its_sums(task, epsilon, tmp_path, monkeypatch):
    splits = load_outcome_splits(task, tmp_path)

    def fit_scores():
        estimator = create_estimator(task, epochs=3, epsilon=epsilon)
        policy = DisclosurePolicy(estimator.get_privacy_goal())
        budgets = policy.open_budgets(len(splits.train), len(splits.validation), 0)
        recorder = StepRecorder(tmp_path)
        context = FitContext(splits.schema, splits.validation, budgets, recorder=recorder)
        estimator.fit_encoded(splits.train, context)
        return estimator.predictor_.predict(splits.test.features).scores

    expected = fit_scores()
    monkeypatch.delattr(PlaintextAggregator, "aggregate_batch")
    np.testing.assert_array_equal(fit_scores(), expected)


@parametrize_tasks
@pytest.mark.parametrize("bound", [{}, {"max_gap": 0.1}], ids=str)
def test_saved_model_predicts_the_same_under_encryption(task, bound, tmp_path):
    result = run_method(
        load_outcome_splits(task, tmp_path), "encrypted", encryption="none", **bound
    )
    for name, content in result.model_files.items():
        (tmp_path / name).write_bytes(content)
    model = load_model(tmp_path)
    table = model.read_table(tmp_path / "outcomes.csv").table
    actual, expected = (
        predict_table(model, table, "", encrypted=encrypted).select_dtypes("number")
        for encrypted in (True, False)
    )
    assert len(expected.columns)
    np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=2e-3)


def test_most_strata_take_a_few_copies_of_their_moments():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.choice(list("abcdefghij"), (4_000, 15))).add_prefix("x")
    y, groups = rng.integers(16, size=len(X)), rng.integers(8, size=len(X))
    estimator = create_estimator("multiclass", epochs=2)
    estimator.fit(X[:500], y[:500] % 3, sensitive_features=groups[:500] % 2)  # imports modules
    tracemalloc.start()
    estimator.fit(X, y, sensitive_features=groups)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4.5 * 128 * 151**2 * 8


@parametrize_tasks
def test_settings_for_two_labels_are_refused(task, tmp_path):
    X, y, groups = load_rows(task, 200)
    with pytest.raises(ValueError, match="penalty is 'decisions'"):
        create_estimator(task, penalty="decisions").fit(X, y, sensitive_features=groups)
    (path := tmp_path / "schema.yaml").write_text(f"{{target: y, sensitive: g, task: {task}}}")
    with pytest.raises(UserError, match=f"have two labels, so `task` cannot be {task}"):
        load_settings(path, SchemaFile)
