"""Fit a scoring model's threshold and calibration, and adjust it to meet a fairness bound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fairveil.core.errors import UserError
from fairveil.models.config import MethodConfig
from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import resolve_bounds
from fairveil.models.fairness.candidates import Candidate
from fairveil.models.fairness.confidence import BoundSystem
from fairveil.models.fairness.counters import CrossFitCounter, DecisionCounter, ValidationCounter
from fairveil.models.fairness.decision_rule import (
    DEFAULT_THRESHOLD,
    DecisionRule,
    ThresholdedPredictor,
)
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.fairness.one_round_search import search_in_one_round
from fairveil.models.fairness.operating_point import (
    QUANTILE_FRACTION,
    QUANTILE_STEP_COUNT,
    ReferenceRows,
    create_rule,
    derive_threshold,
    fit_edges,
    fit_selection_threshold,
)
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.fairness.search import PRIVATE_CANDIDATE_COUNT, search_candidates
from fairveil.models.privacy.fit_budgets import FitBudgets
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.target import AmountTarget, BinaryTarget

MAX_COUNTED_ROW_COUNT = 100_000  # more training rows would hardly shrink a bound's margin
MAX_EDGE_ROW_COUNT = 10_000
# The folds' models share rows, and the final model is none of them. On generated populations, its
# rates' errors were 0.8 to 1.4 times the sampling error.
CROSS_FIT_ERROR_SCALE = 1.25
# On training rows, the shift's optimism is corrected, but not the model's fit to their labels.
TRAINING_ERROR_SCALE = 1.1


@dataclass(frozen=True)
class PostprocessedModel:
    predictor: ThresholdedPredictor
    candidate: Candidate | None  # the candidate that the search chose, or None without a bound


class Postprocessor:
    """The steps that turn a fitted scoring model into one that makes decisions.

    Create it before the model is fitted, because its releases must be reserved first.

    Attributes:
        threshold: The probability at which the model's fairness term should hold.
    """

    def __init__(
        self,
        config: MethodConfig,
        train: EncodedDataset,
        validation: EncodedDataset,
        *,
        attributes: Sequence[Attribute],
        has_random_split: bool,
        scorer: HoldoutScorer,
        budgets: FitBudgets,
        recorder: StepRecorder,
    ) -> None:
        """Choose the threshold, and reserve the releases that `fit` makes.

        If the training rows are encrypted, `train` is empty and `validation` is used in its place.
        With `has_random_split`, training rows that need no protection help to measure a bound.
        """
        self._config, self._goal = config, config.get_fairness_goal()
        self._validation, self._scorer = validation, scorer
        self._target = target = train.target
        bounds = resolve_bounds(self._goal, attributes, get_task_metrics(target))
        self._system = BoundSystem(bounds, self._goal.confidence)
        self._exact_train = budgets.training.filter_exact_rows(train)
        self._max_counted_count = MAX_COUNTED_ROW_COUNT if has_random_split else 0
        self._reference = ReferenceRows(validation, budgets.validation)
        if train.public_row_count:
            self._reference = ReferenceRows(train, budgets.training, recorder)
        self.threshold = DEFAULT_THRESHOLD
        self._calibration_sums = None
        if isinstance(target, AmountTarget):
            self._edge_sums = self._reference.reserve_edges()
        elif isinstance(target, BinaryTarget):
            if not config.selection_rate:
                self.threshold = self._reference.choose_threshold(config)
            if config.needs_calibration():
                self._calibration_sums = self._reference.reserve_calibration()
        if config.selection_rate:
            self._quantile_sums = budgets.validation.reserve(
                fraction=QUANTILE_FRACTION if self._goal.has_bound else 0.9,
                steps=QUANTILE_STEP_COUNT,
            )
        if self._goal.has_bound:
            self._search_sums = budgets.validation.reserve(
                fraction=0.5 if config.reads_validation_rows() else 1,
                steps=PRIVATE_CANDIDATE_COUNT if scorer.is_interactive else 1,
            )

    def fit(
        self,
        predictor: Predictor,
        *,
        adjustment: ScoreAdjustment | None = None,
        base_rate: float | None = None,
        embed: Callable[[EncodedDataset], EncodedDataset] = lambda rows: rows,
    ) -> PostprocessedModel:
        """Fit the decision rule of `predictor`, and then meet the bound by `adjustment`.

        Args:
            predictor: The fitted scorer.
            adjustment: Shifts its scores along estimates of the group. A bound requires it.
            base_rate: The positive label's rate, which is used if there are no plaintext rows.
            embed: Maps rows to the inputs of `predictor`.
        """

        def compute_scores(rows: EncodedDataset) -> Any:
            return predictor.predict(embed(rows).features, rows.sensitive_features).scores

        threshold, calibration, density = self.threshold, tuple[float, ...](), 1.0
        if base_rate is not None and not self._reference.dataset.public_row_count:
            threshold = derive_threshold(self._config, base_rate)
        if self._calibration_sums:
            scores = compute_scores(self._reference.dataset)
            calibration = self._reference.fit_calibration(scores, self._calibration_sums)
        rule = create_rule(threshold, calibration)
        if isinstance(target := self._target, AmountTarget):
            rows, sums = self._reference.dataset, self._edge_sums
            scores = compute_scores(rows if sums.noise_multiplier else rows[:MAX_EDGE_ROW_COUNT])
            rule = DecisionRule(edges=fit_edges(scores, target.edge_count, sums))
        if rate := self._goal.selection_rate:
            held_out = adjustment.held_out if adjustment else None
            rows = held_out.rows if held_out else self._validation
            scores = held_out.scores if held_out else compute_scores(rows)
            rule, density = fit_selection_threshold(
                rule, scores, rows.weights, rate, self._quantile_sums
            )
        if not self._goal.has_bound:
            return PostprocessedModel(ThresholdedPredictor(predictor, rule), None)
        candidate = self._meet_bound(adjustment, rule, density)
        return PostprocessedModel(ThresholdedPredictor(candidate.predictor, rule), candidate)

    def _meet_bound(
        self, adjustment: ScoreAdjustment | None, rule: DecisionRule, density: float
    ) -> Candidate:
        if adjustment is None:
            raise UserError(
                f"{type(self._config).__name__} does not support {self._goal.format_bound()}. "
                "Remove it."
            )
        if not self._scorer.is_interactive:
            return search_in_one_round(
                adjustment, self._scorer, self._search_sums, self._system, rule
            )
        can_count = adjustment.can_count_training_rows(self._system.sets)
        train = self._exact_train[: self._max_counted_count if can_count else 0]
        counter: DecisionCounter = ValidationCounter(self._scorer, self._search_sums, train)
        validation = self._validation if self._validation.weights is not None else train[:0]
        system = self._system.scale_errors(
            [validation, train], TRAINING_ERROR_SCALE if len(train) else 1
        )
        if held_out := adjustment.held_out:
            counter = CrossFitCounter(held_out)
            system = self._system.scale_errors([held_out.rows], CROSS_FIT_ERROR_SCALE)
        rate = self._goal.selection_rate
        return search_candidates(
            adjustment, counter, system, rule, selection_rate=rate, density=density
        )
