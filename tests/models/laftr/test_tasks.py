"""LAFTR for several classes and for an amount."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from fairveil import LAFTRClassifier, LAFTRRegressor
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.shifts import ShiftedPredictor, select_knots
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.decision_adversary import AmountAdversary, ClassAdversary
from fairveil.models.laftr.overflow import OverflowGuard
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.target import AmountTarget, MulticlassTarget
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.evaluation.probes import compute_leak_auc
from tests.models.laftr.test_trainer import RecordingMechanism, make_biased_dataset
from tests.support.trials import load_splits, run_method

ESTIMATORS = {"multiclass": LAFTRClassifier, "regression": LAFTRRegressor}
CLASSES = MulticlassTarget(("a", "b", "c", "d"))
parametrize_by_task = pytest.mark.parametrize("task", ESTIMATORS)


def generate_rows(task, row_count=6000, seed=0):
    """Return rows whose column 0 reveals the group, their target, and their groups."""
    rng = np.random.default_rng(seed)
    groups, X = rng.integers(2, size=row_count), rng.normal(size=(row_count, 5))
    X[:, 0] += 1.5 * groups
    amounts = X[:, 0] + 1.5 * X[:, 1] + rng.normal(size=row_count)
    return X, amounts if task == "regression" else np.digitize(amounts, [-0.7, 0.7, 2.2]), groups


def fit_model(task, row_count=6000, **settings):
    X, y, groups = generate_rows(task, row_count)
    return ESTIMATORS[task](random_state=0, **settings).fit(X, y, sensitive_features=groups)


def measure_model(model, task, criterion="parity"):
    """Return the score and the gap on new rows."""
    X, y, groups = generate_rows(task, 20_000, seed=1)
    predictions = model.predict(X)
    if task == "regression":
        gap = ks_2samp(predictions[groups == 0], predictions[groups == 1]).statistic
    elif criterion == "parity":
        gap = pd.crosstab(groups, predictions, normalize="index").diff().abs().max(axis=None)
    else:
        gap = pd.crosstab(groups, y, predictions == y, aggfunc="mean").diff().abs().max(axis=None)
    return model.score(X, y), gap


def create_rows(target, row_count=40):
    x, _, groups = make_biased_dataset(row_count, group_count=3)
    labels = np.arange(row_count) % 4 if target.score_shape else np.linspace(0, 1, row_count)
    return EncodedDataset(x, labels, groups, 3, target=target)


@pytest.mark.filterwarnings(
    "ignore:.*received no sensitive_features", "ignore:invalid value encountered in cast"
)
@parametrize_with_checks([LAFTRRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@parametrize_by_task
@pytest.mark.parametrize(
    ("epsilon", "uses_moments", "tolerance"),
    [(None, False, 0.02), (3, False, 0.04), (3, True, 0.1)],
    ids=["exact", "DP-SGD", "moments"],
)
def test_unconstrained_fit_matches_a_linear_model(
    task, epsilon, uses_moments, tolerance, monkeypatch
):
    monkeypatch.setattr(LAFTRConfig, "uses_moments_alone", lambda *_: uses_moments)
    linear = LinearRegression() if task == "regression" else LogisticRegression()
    expected, _ = measure_model(linear.fit(*generate_rows(task)[:2]), task)
    model = fit_model(task, fairness_weight=0, epsilon=epsilon)
    assert measure_model(model, task)[0] > expected - tolerance


@pytest.mark.parametrize("epsilon", [None, 5])
@pytest.mark.parametrize(
    ("task", "fairness", "max_gap", "min_score"),
    [
        ("multiclass", "parity", 0.07, 0.47),
        ("multiclass", "opportunity", 0.09, 0.55),
        ("regression", "parity", 0.08, 0.44),
    ],
)
def test_default_fairness_closes_the_gap(task, fairness, max_gap, min_score, epsilon):
    _, unfair_gap = measure_model(fit_model(task, fairness_weight=0), task, fairness)
    model = fit_model(task, 10_000, fairness=fairness, epsilon=epsilon)
    score, gap = measure_model(model, task, fairness)
    assert gap < max_gap * (1.5 if epsilon else 1) < unfair_gap
    assert score > min_score


@parametrize_by_task
@pytest.mark.parametrize("settings", [{"max_gap": 0.1}, {"max_gap": 0.15, "epsilon": 5}, {}])
@pytest.mark.filterwarnings("ignore:The model may not meet")
def test_latent_has_the_final_prediction_and_limits_the_leak(task, settings):
    model, (X, _, groups) = fit_model(task, **settings), generate_rows(task, 8000, seed=1)
    latent, predictions = model.transform(X), model.predict(X)
    if bound := settings.get("max_gap"):
        assert isinstance(model.predictor_.base, ShiftedPredictor)
        assert measure_model(model, task)[1] < 1.3 * bound
    if task == "multiclass":
        np.testing.assert_array_equal(latent[:, 0], predictions)
    else:
        assert (np.diff(latent[np.argsort(predictions), 0]) >= 0).all()
        knots = model.schema_.target.restore_amounts(select_knots(model.predictor_.rule))
        assert latent[predictions < knots[7], 0].max() < latent[predictions > knots[7], 0].min()
    assert np.isin(latent[:, 1:], (0, 1)).all()
    leak = compute_leak_auc(latent[::2], groups[::2], latent[1::2], groups[1::2])
    assert leak < model.config_.max_leak_auc + 0.04


@parametrize_by_task
def test_private_fit_depends_on_rows_only_through_releases(task, monkeypatch):
    """Fit other rows with the first fit's releases, and expect the same model."""
    first, second, released = generate_rows(task, 4000), generate_rows(task, 4000, seed=1), []

    def record_release(self, total, *, sensitivity):
        released.append(total.astype(float))
        return total.astype(float)

    def replay_release(self, total, *, sensitivity):
        assert total.shape == released[0].shape
        return released.pop(0)

    outputs = []
    for (X, y, groups), release in [(first, record_release), (second, replay_release)]:
        monkeypatch.setattr(GaussianMechanism, "release", release)
        model = ESTIMATORS[task](epsilon=20, epochs=3, max_leak_auc=0.7, random_state=0)
        model.fit(X, y, sensitive_features=groups)
        outputs.append(np.column_stack([model.predict(first[0]), model.transform(first[0])]))
    assert not released
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["Numba", "PyTorch"])
@pytest.mark.parametrize(
    ("target", "fairness"),
    [(CLASSES, "parity"), (CLASSES, "opportunity"), (AmountTarget(0, 1, 0.1, 1e-3), "parity")],
)
def test_joint_release_attains_its_sensitivity(target, fairness, device):
    rows, recorder, ratios = create_rows(target), RecordingMechanism(), []
    rows.features[20:] *= 1e4
    config = LAFTRConfig(fairness=fairness, batch_size="full").resolve(30_000, target.task)
    mechanisms = LAFTRMechanisms(RecordingMechanism(), recorder, 1)
    trainer = LAFTRTrainer(rows, config, 0, mechanisms, device)
    for row in range(len(rows)):
        trainer.compute_gradients(np.array([row]), fairness_weight=4)
        ratios.append(np.linalg.norm(recorder.total) / recorder.sensitivity)
    assert max(ratios) == pytest.approx(1, abs=1e-5)
    assert trainer.compute_gradients(np.arange(0), fairness_weight=4).counts.all()


def test_overflow_guard_bounds_an_amounts_error():
    """Scale the classifier until only the product of the error and the weights can overflow."""

    def validate_weights(target):
        config = LAFTRConfig(encoder="none", classifier="none", fairness_weight=0)
        game = LAFTRTrainer(create_rows(target), config.resolve(40)).game
        game.networks.classifier[0].weight.data.mul_(1e10)
        OverflowGuard(game).validate(0)

    validate_weights(CLASSES)
    with pytest.raises(ValueError, match="diverged"):
        validate_weights(AmountTarget(0, 1))


def test_amount_thresholds_follow_the_quantiles_and_stay_increasing():
    rng, adversary = np.random.default_rng(0), AmountAdversary(1, strength=1, step_size=0.1)
    outputs = 0.2 * rng.exponential(size=2000)
    for _ in range(300):
        counts = np.bincount(np.searchsorted(adversary.threshold, outputs), minlength=8)
        adversary.step(counts[None, None].astype(float), noise_std=0)
    expected = np.quantile(outputs, (np.arange(7) + 0.5) / 7)
    np.testing.assert_allclose(adversary.threshold, expected, atol=0.01)
    for _ in range(300):
        adversary.step(rng.normal(0, 1e3, (1, 1, 8)), noise_std=1e3)
        assert (np.diff(adversary.threshold.astype(np.float32)) > 0).all()


@pytest.mark.parametrize("fairness", ["parity", "opportunity"])
def test_majority_class_is_penalized_when_it_is_every_rows_decision(fairness):
    adversary, counts = (
        ClassAdversary(fairness, 2, 3, strength=1, step_size=0.1),
        np.zeros((3, 2, 3)),
    )
    counts[:, :, 1] = [[30], [40], [30]]
    adversary.step(adversary.summarize_counts(counts), noise_std=0)
    assert (adversary.penalties[..., 1] > 0.01).all()
    np.testing.assert_allclose(adversary.penalties[..., [0, 2]], 0, atol=1e-12)


@pytest.mark.parametrize("epsilon", [None, 3])
def test_heavy_tailed_amount_gives_a_usable_model(epsilon):
    (X, y, _), (test_X, test_y, _) = (generate_rows("regression", 10_000, seed) for seed in (0, 1))
    y, test_y = np.exp(0.6 * y), np.exp(0.6 * test_y)
    y[0] = 1e12
    model = LAFTRRegressor(fairness_weight=0, epsilon=epsilon, random_state=0).fit(X, y)
    limit = np.quantile(test_y, 0.99)
    assert r2_score(test_y.clip(max=limit), model.predict(test_X).clip(max=limit)) > 0.5


@parametrize_by_task
def test_sample_weights_select_the_rows_to_fit(task):
    X, y, _ = generate_rows(task, 4000)
    y[::2] = 3 - y[::2]
    model = ESTIMATORS[task](fairness_weight=0, random_state=0)
    unweighted_score = model.fit(X, y).score(X[1::2], y[1::2])
    model.fit(X, y, sample_weight=np.resize([0.01, 1], 4000))
    assert model.score(X[1::2], y[1::2]) > unweighted_score + 0.1


@parametrize_by_task
def test_adequacy_rule_is_refused(task):
    with pytest.raises(ValueError, match=r"adequacy_tries.*two labels.*max_gap"):
        fit_model(task, 200, adequacy_tries=2)


@parametrize_by_task
@pytest.mark.parametrize("settings", [{}, {"max_gap": 0.1}])
def test_trial_has_curves_probes_and_a_saved_latent(task, settings, tmp_path):
    X, y, groups = generate_rows(task, 720)
    pd.DataFrame(X).add_prefix("x").assign(y=y, group=groups).to_csv(
        tmp_path / "t.csv", index=False
    )
    splits = load_splits(path=tmp_path / "t.csv", target="y", sensitive="group", task=task)
    result = run_method(splits, "laftr", epochs=30, **settings)
    for name, content in result.model_files.items():
        (tmp_path / name).write_bytes(content)
    network, train, last = load_model(tmp_path).network, splits.train, result.progress.curves[-1]
    scores, main = network.predict(train.features).scores, "accuracy"
    if task == "regression":
        expected_loss, main = 1 - r2_score(train.labels, scores), "r2"
    else:
        expected_loss = log_loss(train.labels, scores)
    assert last["train_loss"] == pytest.approx(expected_loss, rel=0.02)
    assert last[f"validation_{main}"] > 0.3
    assert result.output.metrics[f"probe_{main}"] > 0.2
    assert {"probe_dp_gap", "leak_auc"} <= result.output.metrics.keys()
    assert np.isin(network.compute_representation(train.features), range(8)).all()
