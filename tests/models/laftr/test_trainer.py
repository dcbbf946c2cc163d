import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.estimator import LAFTRClassifier
from fairveil.models.laftr.scaling import scale_features
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.tasks.evaluation.probes import compute_leak_auc, fit_label_probe
from tests.support.markers import requires_data
from tests.support.trials import load_splits


def make_biased_dataset(row_count, group_count=2, seed=0):
    """Generate rows whose feature 0 reveals the group, and whose label uses features 0 and 1."""
    rng = np.random.default_rng(seed)
    group = rng.integers(group_count, size=row_count)
    x = rng.random((row_count, 5))
    x[:, 0] = 0.6 * x[:, 0] + 0.4 * group / (group_count - 1)
    y = 6 * (x[:, 0] - 0.5) + 10 * (x[:, 1] - 0.5) + rng.logistic(size=row_count) > 0
    return x.astype(np.float32), y.astype(int), group


def create_config(**settings):
    """Create a config with the defaults of a large table, which include hidden layers."""
    return LAFTRConfig(**settings).resolve(30_000)


def create_trainer(table, config, mechanisms=None, seed=0, device="cpu", group_count=None):
    dataset = EncodedDataset(*table, group_count or table[2].max() + 1)
    return LAFTRTrainer(dataset, config, seed, mechanisms, device)


def fit_network(table, epsilon=None, seed=0, **settings):
    row_count = len(table[0])
    config = LAFTRConfig(epsilon=epsilon, **settings).resolve(row_count)
    budget = epsilon and PrivacyBudget(epsilon=epsilon, delta=1e-5, row_count=row_count)
    trainer = create_trainer(
        table, config, budget and LAFTRMechanisms.from_budget(budget, config), seed
    )
    list(trainer.train_epochs())
    return trainer.export_network()


def compute_accuracy_and_gap(model, table, labels=(0, 1)):
    x, y, group = table
    decided = model.predict(x).scores > 0.5
    rates = [decided[(group == g) & np.isin(y, labels)].mean() for g in np.unique(group)]
    return (decided == y).mean(), np.ptp(rates)


class RecordingMechanism(GaussianMechanism):
    """A mechanism with negligible noise, which records the arguments of its last release."""

    def __init__(self):
        super().__init__(GaussianDpEvent(1e-9, 1.0, 10**6), row_count=100)

    def release(self, total, *, sensitivity):
        self.total, self.sensitivity = total.copy(), sensitivity
        return super().release(total, sensitivity=sensitivity)


@pytest.mark.parametrize("row_count", [300, 8000])
def test_unconstrained_fit_matches_logistic_regression(row_count):
    train, test = make_biased_dataset(row_count), make_biased_dataset(10_000, seed=1)
    accuracy, _ = compute_accuracy_and_gap(fit_network(train, fairness_weight=0), test)
    assert accuracy > LogisticRegression().fit(*train[:2]).score(*test[:2]) - 0.01


def test_adversary_removes_the_group_from_the_latent():
    train, test = make_biased_dataset(8000), make_biased_dataset(8000, seed=1)

    def measure_latent(weight):
        model = fit_network(train, fairness_weight=weight, decision_weight=0, latent=1)
        latent = model.compute_representation(train[0])
        test_latent = model.compute_representation(test[0])
        probed = fit_label_probe(latent, train[1], test_latent) > 0.5
        gap = abs(probed[test[2] == 0].mean() - probed[test[2] == 1].mean())
        return (
            compute_leak_auc(latent, train[2], test_latent, test[2]),
            gap,
            (probed == test[1]).mean(),
        )

    unfair_leak, unfair_gap, _ = measure_latent(0)
    leak, gap, accuracy = measure_latent(8)
    assert leak < unfair_leak - 0.05
    assert gap < unfair_gap / 3
    assert accuracy > 0.8


@pytest.mark.parametrize(
    ("fairness", "compared", "group_count", "epsilon"),
    [
        ("parity", [(0, 1)], 2, None),
        ("parity", [(0, 1)], 3, 3),
        ("opportunity", [(1,)], 3, None),
        ("odds", [(0,), (1,)], 2, 3),
    ],
)
def test_each_criterion_reduces_its_gap(fairness, compared, group_count, epsilon):
    train = make_biased_dataset(10_000, group_count)
    test = make_biased_dataset(30_000, group_count, seed=1)
    unfair = fit_network(train, fairness_weight=0)
    fair = fit_network(train, epsilon, fairness=fairness)
    for labels in compared:
        accuracy, gap = compute_accuracy_and_gap(fair, test, labels)
        assert gap < 0.5 * compute_accuracy_and_gap(unfair, test, labels)[1]
        assert accuracy > 0.77


@requires_data("adult")
def test_strong_adversary_does_not_collapse_training():
    """Check `batch_clip`: without it, over a third of such fits give everyone one label."""
    splits = load_splits("adult", train_rows=8000)
    train, held_out = splits.train, splits.validation
    strong = {"adversary": "4x64", "fairness_weight": 16, "decision_weight": 6}
    for seed in (0, 4, 6):
        table = train.features, train.labels, train.sensitive_features
        model = fit_network(table, seed=seed, fairness="odds", weight_decay=0.8, **strong)
        assert ((model.predict(held_out.features).scores > 0.5) == held_out.labels).mean() > 0.82


@pytest.mark.parametrize("fairness", ["parity", "opportunity", "odds"])
def test_joint_release_attains_its_sensitivity(fairness):
    x, y, group = make_biased_dataset(40, group_count=3)
    x[20:] *= 1e4
    settings = create_config(fairness=fairness, reconstruction_weight=1, batch_size="full")
    recorder = RecordingMechanism()
    mechanisms = LAFTRMechanisms(RecordingMechanism(), recorder, 1)
    trainer = create_trainer((x, y, group), settings, mechanisms)
    ratios = []
    for row in range(40):
        trainer.compute_gradients(np.array([row]), fairness_weight=4)
        ratios.append(np.linalg.norm(recorder.total) / recorder.sensitivity)
    assert max(ratios) == pytest.approx(1, abs=1e-5)


def test_scaling_release_attains_its_sensitivity():
    recorder, ratios = RecordingMechanism(), []
    for value in (-50, 0, 0.3, 0.5, 1, 50):
        scale_features(np.full((1, 7), value), recorder)
        ratios.append(np.linalg.norm(recorder.total) / recorder.sensitivity)
    assert max(ratios) == pytest.approx(1)


def test_empty_batch_releases_only_noise():
    settings = create_config(adversary="4x64")
    mechanisms = LAFTRMechanisms.from_budget(
        PrivacyBudget(epsilon=1, delta=1e-5, row_count=100), settings
    )
    trainer = create_trainer(make_biased_dataset(100), settings, mechanisms)
    sums = trainer.compute_gradients(np.arange(0), fairness_weight=1)
    deviation = mechanisms.gradients.event.noise_multiplier * np.linalg.norm([10, 4, 2])
    for gradient in trainer.split_players(sums.gradient):
        assert gradient.std() == pytest.approx(deviation, rel=0.1)
    assert sums.counts.all()


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 1, "epochs": 1},
        {"batch_size": 10**6},
        {"batch_size": "full", "optimizer": "adam", "decay_power": 0},
        {"optimizer": "sgd", "reconstruction_weight": 1},
    ],
)
@pytest.mark.parametrize("epsilon", [None, 0.05, 1e6])
def test_small_table_trains_at_any_batch_size_and_epsilon(settings, epsilon):
    table = make_biased_dataset(100)
    assert np.isfinite(
        fit_network(table, epsilon, **{"epochs": 4, **settings}).predict(table[0]).scores
    ).all()


def test_seed_fixes_only_a_non_private_fit():
    table = make_biased_dataset(200)

    def compute_scores(epsilon, seed=0):
        return fit_network(table, epsilon, seed, epochs=3).predict(table[0]).scores

    assert np.array_equal(compute_scores(None), compute_scores(None))
    assert not np.array_equal(compute_scores(None), compute_scores(None, seed=1))
    assert not np.array_equal(compute_scores(3), compute_scores(3))


def test_retries_share_one_budget():
    table, config = make_biased_dataset(200), create_config(epochs=3)
    once, twice = (PrivacyBudget(epsilon=1, delta=1e-5, row_count=200) for _ in range(2))
    single = LAFTRMechanisms.from_budget(once, config)
    double = LAFTRMechanisms.from_budget(twice, config, 2)
    ratio = double.gradients.event.noise_multiplier / single.gradients.event.noise_multiplier
    assert ratio == pytest.approx(2**0.5, rel=0.01)
    assert 0.99 < twice.epsilon_spent <= 1
    with pytest.raises(ValueError, match="another batch size"):
        create_trainer(table, config.copy_with(batch_size=50), single)
    for _ in range(2):
        list(create_trainer(table, config, double).train_epochs())
    with pytest.raises(RuntimeError, match="more than steps"):
        create_trainer(table, config, double)


def test_non_private_adversary_invalidates_the_guarantee():
    settings = create_config(private_adversary=False)
    budget = PrivacyBudget(epsilon=1, delta=1e-5, row_count=100)
    mechanisms = LAFTRMechanisms.from_budget(budget, settings)
    trainer = create_trainer(make_biased_dataset(100), settings, mechanisms)
    sums = trainer.compute_gradients(np.arange(0), fairness_weight=1)
    assert [part.any() for part in trainer.split_players(sums.gradient)] == [True, False]
    assert budget.epsilon_spent is None


def test_exported_network_is_a_copy_that_reads_unscaled_features():
    table, networks = make_biased_dataset(200), []
    trainer = create_trainer(table, create_config(epochs=3))
    for _ in trainer.train_epochs():
        networks.append(trainer.export_network())
        assert np.array_equal(
            networks[-1].predict(table[0]).decisions, trainer.predict_decisions(table[0])
        )
    assert len({network.predict(table[0]).scores.tobytes() for network in networks}) == 3


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (0, np.nan, "finite"),
        (0, 1e30, "finite"),
        (1, 2, "class indices below 2"),
        (2, 5, "indices below 2"),
    ],
)
def test_invalid_rows_are_rejected(part, value, message):
    table = make_biased_dataset(20)
    table[part][0] = value
    with pytest.raises(ValueError, match=message):
        create_trainer(table, create_config(), group_count=2)


def test_invalid_hyperparameters_are_all_named_and_divergence_is_reported():
    with pytest.raises(ValueError, match=r"(?s)fairness_weight.*adversary.*epochs"):
        LAFTRClassifier(fairness_weight=-1, epochs=0, adversary="1x0").validate_config()
    with pytest.raises(ValueError, match="diverged"):
        fit_network(make_biased_dataset(100), optimizer="sgd", learning_rate=1e9)


def test_leak_auc_detects_nonlinear_leakage():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(4000, 2))
    hidden = np.where(latent.prod(1) > 0, 2, rng.integers(2, size=4000))
    for group, expected in [(hidden, 1), (rng.permutation(hidden), 0.5)]:
        actual = compute_leak_auc(latent[:2000], group[:2000], latent[2000:], group[2000:])
        assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_matches_cpu_on_a_private_step():
    settings = create_config(fairness="odds", reconstruction_weight=1, batch_size="full")
    totals = []
    for device in ("cpu", "cuda"):
        mechanisms = LAFTRMechanisms(RecordingMechanism(), RecordingMechanism(), 1)
        trainer = create_trainer(make_biased_dataset(3000), settings, mechanisms, device=device)
        trainer.compute_gradients(np.arange(3000), fairness_weight=1)
        totals.append(torch.from_numpy(mechanisms.gradients.total))
        assert trainer.export_network().predict(make_biased_dataset(5)[0]).scores.shape == (5,)
    assert (totals[0] - totals[1]).norm() < 1e-4 * totals[0].norm()
