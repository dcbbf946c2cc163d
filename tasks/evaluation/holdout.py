"""The mechanisms through which a private trial reads its validation and test rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fairveil.models.config import MethodConfig
from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.decision_rule import SCORE_EDGES, bin_scores
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.privacy.fit_budgets import PrivacyBudgets
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.tasks.evaluation.scoring import Measurement
from fairveil.tasks.evaluation.synthetic_rows import synthesize_measurement
from fairveil.tasks.splits.encoded import DatasetSplits

CURVE_EPOCHS = (1, 2, 4, 8, 16, 32, 64, 128)
# Of the validation rows' budget. A scheduler decides by the curves, and so needs less noise.
CURVE_FRACTION, SCHEDULED_CURVE_FRACTION = 0.1, 0.4
# Of the test rows' budget, for the explanation and then for the scores. The counts get the rest.
SMALL_TEST_FRACTIONS, LARGE_TEST_FRACTIONS, MIN_LARGE_TEST_COUNT = (0.2, 0.25), (0.05, 0.07), 10_000
SCORE_BIN_COUNT = len(SCORE_EDGES) - 1


@dataclass(frozen=True)
class HoldoutMechanisms:
    """Each is None if the rows need no protection, or if the trial does not make that release."""

    curve_epochs: tuple[int, ...] | None = None  # those with validation metrics; None for all
    curves: GaussianMechanism | None = None
    validation: GaussianMechanism | None = None  # under a bound, the search's counts serve
    explanation: GaussianMechanism | None = None
    scores: GaussianMechanism | None = None
    test: GaussianMechanism | None = None

    @classmethod
    def reserve(
        cls,
        budgets: PrivacyBudgets | None,
        config: MethodConfig,
        scheduler_epochs: tuple[int, ...],
        splits: DatasetSplits,
        *,
        explain: bool,
    ) -> Self:
        """It leaves the rest of the validation budget to a fit that reads those rows itself."""
        if not (budgets and budgets.validation and budgets.test):
            return cls()
        epochs = scheduler_epochs or CURVE_EPOCHS
        curves = budgets.validation.reserve(
            fraction=SCHEDULED_CURVE_FRACTION if scheduler_epochs else CURVE_FRACTION,
            steps=len(epochs),
        )
        validation = None
        if not config.get_method_tags().has_bound:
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


def measure_test_rows(
    predictor: Predictor, test: EncodedDataset, mechanisms: HoldoutMechanisms
) -> Measurement:
    predictions = predictor.predict(test.features, test.sensitive_features)
    scorer = HoldoutScorer(test, mechanisms.test)
    counts = scorer.count_decisions(predictions.decisions)
    if not (mechanisms.scores and test.public_row_count):
        return Measurement(counts, predictions, test)
    histogram = None
    if predictions.scores is not None:
        histogram = release_score_histogram(predictions.scores, test, mechanisms.scores)
    return synthesize_measurement(
        counts, histogram, scorer.noise_multiplier, mechanisms.scores.event.noise_multiplier
    )


def release_score_histogram(
    scores: np.ndarray, dataset: EncodedDataset, mechanism: GaussianMechanism
) -> np.ndarray:
    """Noised counts [stratum, score bin]. A row adds one to one of them."""
    bins = bin_scores(scores)
    counts = np.bincount(
        dataset.stratum_ids * SCORE_BIN_COUNT + bins,
        minlength=2 * dataset.group_count * SCORE_BIN_COUNT,
    )
    noised = mechanism.release(counts, sensitivity=1)
    return noised.reshape(-1, SCORE_BIN_COUNT)
