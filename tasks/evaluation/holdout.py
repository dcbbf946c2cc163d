"""How a trial reads its validation and test rows: its releases, and who holds the rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from fairveil.models.config import MethodConfig
from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.decision_rule import SCORE_BIN_COUNT, ThresholdedPredictor, bin_scores
from fairveil.models.fairness.metrics.base import Ranking
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.fairness.scorer import (
    HoldoutScorer,
    PlaintextScorer,
)
from fairveil.models.privacy.fit_budgets import FitBudgets
from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.target import BinaryTarget
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.evaluation.synthesis import synthesize_measurement, synthesize_ranking
from fairveil.tasks.splits.encoded import DatasetSplits

CURVE_EPOCHS = (1, 2, 4, 8, 16, 32, 64, 128)
# The fraction of the validation rows' budget for the curves. A scheduler stops trials by the
# curves, and so needs less noise in them.
CURVE_FRACTION, SCHEDULED_CURVE_FRACTION = 0.1, 0.4
# The fractions of the test rows' budget for the explanation and then for the scores. The counts
# get the rest.
SMALL_TEST_FRACTIONS, LARGE_TEST_FRACTIONS, MIN_LARGE_TEST_COUNT = (0.2, 0.25), (0.05, 0.07), 10_000


@dataclass(frozen=True)
class HoldoutReleases:
    """The releases that a trial makes of its held-out rows, beside those of its fit."""

    curve_epochs: tuple[int, ...]
    curves: RowSums
    validation: RowSums | None  # None under a bound, where the search's counts are reused
    explanation: RowSums | None  # None if the model is not explained
    scores: RowSums
    test: RowSums

    @classmethod
    def reserve(
        cls,
        budgets: FitBudgets,
        config: MethodConfig,
        scheduler_epochs: tuple[int, ...],
        splits: DatasetSplits,
        *,
        explain: bool,
    ) -> Self:
        """Reserve a trial's releases from the validation and test budgets.

        Part of the validation budget is left for the fit, if that reads the validation rows.
        """
        epochs = scheduler_epochs or CURVE_EPOCHS
        curves = budgets.validation.reserve(
            fraction=SCHEDULED_CURVE_FRACTION if scheduler_epochs else CURVE_FRACTION,
            steps=len(epochs),
        )
        validation = None
        if not config.get_fairness_goal().has_bound:
            is_shared = (
                config.reads_validation_rows()
                or config.selection_rate
                or splits.encrypted_row_count
            )
            validation = budgets.validation.reserve(fraction=0.5 if is_shared else 1)
        is_large = splits.test.public_row_count >= MIN_LARGE_TEST_COUNT
        explanation_fraction, score_fraction = (
            LARGE_TEST_FRACTIONS if is_large else SMALL_TEST_FRACTIONS
        )
        return cls(
            epochs,
            curves,
            validation,
            budgets.test.reserve(fraction=explanation_fraction) if explain else None,
            budgets.test.reserve(fraction=score_fraction),
            budgets.test.reserve(),
        )

    def has_curve_point(self, epoch: int) -> bool:
        """Return whether to score `epoch`. Exact counts cost no budget, so then every epoch is."""
        return epoch in self.curve_epochs or not self.curves.noise_multiplier


class Holdout(HoldoutScorer, Protocol):
    """The validation and test rows, which are in plaintext here or are kept by their owners."""

    @property
    def test_rows(self) -> EncodedDataset:
        """The test rows that are in plaintext here, as a predictor's inputs. There may be none."""

    def measure_test_rows(
        self, predictor: ThresholdedPredictor, releases: HoldoutReleases
    ) -> Measurement:
        """Measure the chosen model on the test rows.

        Args:
            predictor: The model, with its decision rule.
            releases: The reserved releases. `test` is for the counts, and `scores` is
                for the histogram of the scores.

        Returns:
            The exact predictions, or synthetic ones that have the released counts.
        """


@dataclass(frozen=True)
class PlaintextHoldout(PlaintextScorer):
    """The `Holdout` of validation and test rows that are in plaintext in this process."""

    test: EncodedDataset = field(kw_only=True)

    @cached_property
    def test_rows(self) -> EncodedDataset:
        return self.embed(self.test)

    def measure_test_rows(
        self, predictor: ThresholdedPredictor, releases: HoldoutReleases
    ) -> Measurement:
        rows = self.test_rows
        predictions = predictor.predict(rows.features, rows.sensitive_features)
        counts = get_task_metrics(rows.target).release_counts(predictions, rows, releases.test)
        noise, edges = releases.test.noise_multiplier, predictor.rule.edges
        if not (noise and rows.public_row_count):
            return Measurement(counts, predictions, rows, edges=edges)
        if not isinstance(rows.target, BinaryTarget):
            rankings, score_noise = release_rankings(predictions, rows, counts, releases.scores)
            return Measurement(
                counts,
                Predictions(np.zeros(0, int)),
                rows[:0],
                noise,
                score_noise,
                is_synthetic=True,
                has_pooled_scores=True,
                pooled_rankings=rankings,
                edges=edges,
            )
        histogram = None
        if predictions.scores is not None:
            histogram = release_score_histogram(predictions.scores, rows, releases.scores)
        return synthesize_measurement(counts, histogram, noise, releases.scores.noise_multiplier)


def release_rankings(
    predictions: Predictions, rows: EncodedDataset, counts: np.ndarray, sums: RowSums
) -> tuple[list[Ranking], float]:
    """Release each class's histograms of scores, for its own rows and for the others.

    Each row adds 1 to one count for each class. `counts` are the model's released counts. Returns
    synthetic rankings that have those histograms, and the standard deviation of their noise.
    """
    metrics, scores = get_task_metrics(rows.target), predictions.scores
    if scores is None or not (rankings := metrics.list_rankings(scores, rows.labels)):
        return [], 0
    bin_ids = (SCORE_BIN_COUNT * r.is_member + bin_scores(r.scores) for r in rankings)
    histograms = np.array([np.bincount(ids, minlength=2 * SCORE_BIN_COUNT) for ids in bin_ids])
    sensitivity = len(rankings) ** 0.5
    noised = sums.release(histograms, sensitivity=sensitivity).reshape(len(rankings), 2, -1)
    sizes = metrics.count_events(counts, "opportunity").sum(axis=(1, 2))
    synthetic = map(synthesize_ranking, noised, np.column_stack([sizes.sum() - sizes, sizes]))
    return list(synthetic), sensitivity * sums.noise_multiplier


def release_score_histogram(scores: np.ndarray, rows: EncodedDataset, sums: RowSums) -> np.ndarray:
    """Release the counts [stratum, score bin]. Each row adds 1 to exactly one count."""
    bins = rows.stratum_ids * SCORE_BIN_COUNT + bin_scores(scores)
    counts = np.bincount(bins, minlength=rows.stratum_count * SCORE_BIN_COUNT)
    return sums.release(counts, sensitivity=1).reshape(-1, SCORE_BIN_COUNT)
