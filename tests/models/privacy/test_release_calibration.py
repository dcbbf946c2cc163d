"""Each release states the sensitivity that it has, and gets the noise that it was charged for."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.operating_point import ReferenceRows, fit_selection_threshold
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.decision_adversary import DecisionAdversary
from fairveil.models.laftr.estimator import LAFTRClassifier
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.preprocessing.private_schema import estimate_schema
from fairveil.models.preprocessing.schema import SchemaHints
from fairveil.models.privacy.accounting import GaussianDpEvent, compute_epsilon
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.dp_aggregator import protect_aggregator
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights
from fairveil.tasks.explainability.averages import release_group_averages

ROW_COUNT, DELTA = 200, 1e-5


def create_budget(row_count=ROW_COUNT, epsilon=1):
    return PrivacyBudget(epsilon=epsilon, delta=DELTA, row_count=row_count)


def make_dataset(row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(2, size=(2, row_count))
    return EncodedDataset(rng.random((row_count, 3), np.float32), labels, groups, 2)


def create_trainer(**settings):
    config = LAFTRConfig(epsilon=1, epochs=2, batch_size=20, **settings).resolve(ROW_COUNT)
    mechanisms = LAFTRMechanisms.from_budget(create_budget(), config)
    return LAFTRTrainer(make_dataset(), config, mechanisms=mechanisms)


def compute_neighbor_distances(releases):
    """Return the distance of each release in the first half from that in the second half."""
    count = len(releases) // 2
    return [np.linalg.norm(a - b) for a, b in zip(releases[:count], releases[count:], strict=True)]


def test_fractions_apply_to_the_remaining_budget():
    budget = create_budget()
    first, second, last = (budget.reserve(fraction=fraction) for fraction in (0.5, 0.5, 1))
    for mechanism in (second, last):
        assert mechanism.noise_multiplier / first.noise_multiplier == pytest.approx(2**0.5, 0.01)


def test_disjoint_batches_are_charged_for_every_epoch():
    first, _ = create_budget().reserve_disjoint([100, 100], steps=4)
    event = GaussianDpEvent(first.noise_multiplier, 1, 4)
    assert compute_epsilon([event], delta=DELTA) == pytest.approx(1, abs=0.01)


def test_selection_noises_the_counts_and_passes_a_single_row_with_probability_delta():
    def select_keys(count):
        mechanism = GaussianMechanism(GaussianDpEvent(5, 1, 1, selection_delta=0.02), 1)
        return mechanism.select_keys(dict.fromkeys(map(str, range(20_000)), count))

    assert len(select_keys(1)) == pytest.approx(0.02 * 20_000, rel=0.15)
    assert np.std(list(select_keys(1000).values())) == pytest.approx(5, rel=0.02)


def test_laftr_draws_poisson_batches_at_the_reserved_rate():
    trainer = create_trainer()
    batches, rate = trainer.iterate_batches(), trainer.mechanisms.gradients.event.sample_rate
    sizes = [len(next(batches)) for _ in range(2000)]
    expected = stats.binom(ROW_COUNT, rate).stats()
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx(expected, rel=0.1)
    with pytest.raises(ValueError, match="reserved for another batch size or row count"):
        LAFTRTrainer(make_dataset(100), trainer.config, mechanisms=trainer.mechanisms)


@pytest.mark.parametrize("decision_weight", [0, 1])
def test_decision_adversary_reads_noised_counts_or_none(monkeypatch, decision_weight):
    received = []
    monkeypatch.setattr(DecisionAdversary, "step", lambda _, c, **__: received.append(c.copy()))
    trainer = create_trainer(decision_weight=decision_weight)
    trainer.compute_gradients(np.arange(ROW_COUNT), fairness_weight=1)
    (counts,) = received
    assert np.abs(counts - counts.round()).max() > 0.1 if decision_weight else not counts.any()


@pytest.mark.filterwarnings("ignore:No useful model")
@pytest.mark.parametrize(
    "settings",
    [{}, {"epochs": 1, "adequacy_tries": 1}, {"epochs": 1, "max_gap": 0.2}],
    ids=["linear fallback", "adequacy rule", "bound"],
)
def test_laftr_uses_every_reserved_mechanism(monkeypatch, settings):
    """A statistic that bypasses its mechanism leaves the ledger unchanged."""
    release, used_events = GaussianMechanism.release, {}

    def record_release(self, total, *, sensitivity):
        used_events[self] = self.event
        return release(self, total, sensitivity=sensitivity)

    monkeypatch.setattr(GaussianMechanism, "release", record_release)
    rows = make_dataset(600)
    model = LAFTRClassifier(epsilon=8 if settings else 1, random_state=0, **settings)
    model.fit(rows.features, rows.labels, sensitive_features=rows.sensitive_features)
    assert Counter(used_events.values()) == Counter(sum(model.privacy_ledger_.parts, ()))


def test_head_releases_leave_an_allowance_for_the_worst_row(releases):
    """Row 0 has norm 1 and the largest error in both outputs. The allowance is at least 2%."""
    zeros = np.zeros(ROW_COUNT, int)
    weights = QuadraticWeights(
        np.ones((2, HIDDEN_SIZE)), np.tile([1.0, -1], (HIDDEN_SIZE, 1)), np.zeros(2)
    )
    for first_entry in (0.5**0.5, 0):
        x = np.full((ROW_COUNT, 2), 0.5**0.5)
        x[0] = first_entry
        rows = PlaintextAggregator(x, zeros + 1, zeros, 1, [np.arange(ROW_COUNT)])
        aggregator = protect_aggregator(rows, 0.5**0.5, 1, create_budget())
        aggregator.aggregate_moments()
        aggregator.aggregate_batch(weights, 0)
    assert all(0.97 < distance < 1 / 1.02 for distance in compute_neighbor_distances(releases))


def test_operating_point_releases_attain_their_sensitivity(releases):
    dataset = make_dataset()
    for rows in (dataset, dataset[1:]):
        budget, scores = create_budget(), rows.features[:, 0].round(1)
        reference = ReferenceRows(rows, budget)
        reference.choose_threshold(LAFTRConfig())
        reference.fit_calibration(scores, budget.reserve(fraction=0.5))
        fit_selection_threshold(DecisionRule(0.5), scores, None, 0.35, budget.reserve(steps=2))
    # The bins of the fourth release depend on the third release, so they may differ.
    assert compute_neighbor_distances(releases)[:3] == pytest.approx([1] * 3)


@pytest.mark.parametrize("values", [[2.5, 5.5], ["red", "blue"]], ids=str)
def test_both_schema_histograms_attain_their_sensitivity(releases, monkeypatch, values):
    def record(self, total, noise_std):
        return 1.0 * release(self, total, sensitivity=noise_std / self.noise_multiplier)

    release = GaussianMechanism.release  # the recording one, which would return integers
    monkeypatch.setattr(GaussianMechanism, "release", lambda *a, **k: release(*a, **k) * 1.0)
    monkeypatch.setattr(GaussianMechanism, "_add_noise", record)  # which `select_keys` calls
    table = pd.DataFrame({"column": np.repeat(values, 1000)})
    for rows in (table, table[:-1]):
        estimate_schema(rows, None, SchemaHints(), create_budget(len(table)))
    assert compute_neighbor_distances(releases) == pytest.approx([1, 1])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_explanation_stays_within_the_sensitivity(releases, value):
    release_group_averages(np.array([[value, 9]]), np.array([0]), 1, 1, create_budget().reserve())
    assert np.linalg.norm(releases) == pytest.approx(1)
