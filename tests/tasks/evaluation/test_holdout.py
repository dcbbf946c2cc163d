"""Metrics from noised counts, against the exact ones."""

import numpy as np
import pytest
from epsilon_bound import estimate_epsilon_lower_bound
from sklearn.metrics import f1_score, roc_auc_score

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.intervals import compute_gap_interval
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.row_sums import ExactSums
from fairveil.tasks.evaluation.holdout import release_score_histogram
from fairveil.tasks.evaluation.synthesis import synthesize_predictions
from fairveil.tasks.trial import TrialOptions
from tests.support.markers import requires_data
from tests.support.trials import load_splits, run_method


def make_rows(row_count, rng):
    """Return rows, and scores whose decisions have a parity gap of 0.2."""
    groups = rng.integers(2, size=row_count)
    scores = (
        np.where(rng.random(row_count) < 0.3 + 0.2 * groups, 0.5, 0) + rng.random(row_count) / 2
    )
    labels = (rng.random(row_count) < scores).astype(int)
    return EncodedDataset(np.zeros((row_count, 0)), labels, groups, 2), scores


def create_mechanism(noise_multiplier, steps=1):
    return GaussianMechanism(GaussianDpEvent(noise_multiplier, 1, steps), row_count=1)


def test_stated_noise_matches_the_spread_of_the_metrics():
    rows, scores = make_rows(4000, np.random.default_rng(0))
    mechanism = create_mechanism(5, steps=1000)
    samples = [
        BINARY_METRICS.compute_metrics(
            BINARY_METRICS.release_counts(Predictions(scores > 0.5), rows, mechanism)
        )
        for _ in range(1000)
    ]
    counts = BINARY_METRICS.release_counts(Predictions(scores > 0.5), rows, ExactSums(len(rows)))
    stds, exact = (
        BINARY_METRICS.compute_noise_stds(counts, 5),
        BINARY_METRICS.compute_metrics(counts),
    )
    for name in ("accuracy", "dp_gap", "tpr_gap"):
        values = [sample[name] for sample in samples]
        assert np.std(values) == pytest.approx(stds[name], rel=0.1)
        assert np.mean(values) == pytest.approx(exact[name], abs=0.002)


def test_gap_interval_covers_the_true_gap_only_if_it_includes_the_noise():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        rows, scores = make_rows(600, rng)
        counts = BINARY_METRICS.release_counts(
            Predictions(scores > 0.5), rows, create_mechanism(15)
        )
        intervals = (compute_gap_interval(counts, "parity", noise) for noise in (15, 0))
        covered.append([low <= 0.2 <= high for low, high in intervals])
    with_noise, without_noise = np.mean(covered, axis=0)
    assert with_noise > 0.92 > 0.85 > without_noise


def test_custom_metrics_on_synthetic_rows_approach_the_exact_ones():
    rows, scores = make_rows(10_000, np.random.default_rng(0))
    counts = BINARY_METRICS.release_counts(Predictions(scores > 0.5), rows, create_mechanism(4))
    predictions, synthetic = synthesize_predictions(
        counts, release_score_histogram(scores, rows, create_mechanism(8))
    )
    assert roc_auc_score(synthetic.labels, predictions.scores) == pytest.approx(
        roc_auc_score(rows.labels, scores), abs=0.02
    )
    assert f1_score(synthetic.labels, predictions.decisions) == pytest.approx(
        f1_score(rows.labels, scores > 0.5), abs=0.005
    )


@pytest.mark.parametrize(("noise_scale", "is_refuted"), [(1, False), (0.05, True)])
def test_audit_of_the_counts_refutes_epsilon_only_without_noise(noise_scale, is_refuted):
    rows, scores = make_rows(400, np.random.default_rng(0))
    event = PrivacyBudget(epsilon=1, delta=1e-5, row_count=400).reserve().event
    count_index = rows.sensitive_features[0], rows.labels[0], int(scores[0] > 0.5)

    def collect_releases(start):
        mechanism = create_mechanism(noise_scale * event.noise_multiplier, 600)
        decisions, table = scores[start:] > 0.5, rows[start:]
        return np.array(
            [
                BINARY_METRICS.release_counts(Predictions(decisions), table, mechanism)[count_index]
                for _ in range(600)
            ]
        )

    assert (
        estimate_epsilon_lower_bound(collect_releases(0), collect_releases(1), delta=1e-5) > 1
    ) == is_refuted


@requires_data("adult")
def test_noise_on_adult_at_epsilon_1_is_under_half_a_point():
    splits = load_splits("adult", public_holdout=False)
    output = run_method(
        splits, "encrypted", TrialOptions(explain=True), encryption="none", epsilon=1
    ).output
    assert 0 < max(output.noise_stds.values()) <= 0.005
    assert 0.99 < output.metrics["epsilon_spent"] <= 1


def test_noised_auc_of_a_rare_label_is_nearly_unbiased():
    rng = np.random.default_rng(0)
    scores = 1 / (1 + np.exp(-rng.normal(-6, 2.6, 3000)))
    labels = (rng.random(3000) < scores).astype(int)
    rows = EncodedDataset(np.zeros((3000, 0)), labels, rng.integers(2, size=3000), 2)
    counts, aucs = (
        BINARY_METRICS.release_counts(Predictions(scores > 0.1), rows, ExactSums(len(rows))),
        [],
    )
    for _ in range(100):
        mechanism = GaussianMechanism(GaussianDpEvent(5, 1, 1), row_count=1)
        histogram = release_score_histogram(scores, rows, mechanism)
        predictions, synthetic = synthesize_predictions(counts, histogram)
        aucs.append(roc_auc_score(synthetic.labels, predictions.scores))
    assert np.mean(aucs) == pytest.approx(roc_auc_score(labels, scores), abs=0.04)
