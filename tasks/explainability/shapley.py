"""Interventional Shapley values of a model's score, against its background of synthetic rows.

Take a background row, and a probability q that is uniform in [0, 1]. Take each column from the
explained row with probability q, and otherwise from the background row. A column's Shapley value is
the expected difference that its own source then makes to the score (Owen, 1972). All rows share the
same samples of these hybrids, so a row's result does not depend on the other rows.

With several classes, the explained score is that of the row's predicted class. For an amount it is
the prediction, in the amount's own unit.
"""

from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from fairveil.models.data import Predictor
from fairveil.models.fairness.shifts import ShiftedPredictor
from fairveil.models.target import AmountTarget
from fairveil.tasks.artifacts.saved_model import SavedModel
from fairveil.tasks.explainability.background import get_background
from fairveil.tasks.explainability.hybrids import (
    BatchFactory,
    Samples,
    create_batch_factory,
    list_batches,
    predict_scores,
)

PRECISE_SAMPLE_COUNT = 2_048
CANDIDATE_SAMPLE_COUNT = 512  # the samples from which the few for many rows are selected
# The pairs of a background row and a column that guide this selection.
PILOT_PAIR_COUNT, PLUGIN_PILOT_PAIR_COUNT = 2_048, 256
AVERAGE_SAMPLE_COUNT = 32
STAGE_SAMPLE_COUNTS = (16, 32, 96)  # the cumulative numbers of samples of the stages of a ranking
SCREENING_MARGIN = 0.5  # for the error of a rough attribution, in its column's mean absolute values
EXTRA_CANDIDATE_COUNT = 3  # the columns that pass the screening, beyond the number of reasons
# Two estimates are close if they differ by less than this fraction of their standard errors' sum:
# for the first reason, and for a later one. Selected samples err less than those errors say.
FIRST_CLOSE_FRACTION, LATER_CLOSE_FRACTION = 0.6, 0.15
NEGLIGIBLE_ERROR_FRACTION = 0.1  # a standard error, relative to the row's largest contribution
MIN_CONTRIBUTION = 1e-6  # float32 rounding stays below it
MAX_BATCH_SIZE, MAX_BATCH_PAIR_COUNT = 1_000, 2**16  # a stride of 1,024 would thrash the cache


class _Pilot(NamedTuple):
    """What the contributions of a few background rows tell about those of all rows."""

    samples: Samples  # in an order whose every prefix nearly reproduces those contributions
    importances: np.ndarray  # each column's mean absolute contribution


class ColumnRanking(NamedTuple):
    """Each row's main columns. Both arrays are [row, rank]."""

    columns: np.ndarray  # padded with -1
    is_positive: np.ndarray  # whether the column raises the score


class ShapleyExplainer:
    """The contributions of a table's columns to the scores of `model`.

    `features` are encoded rows. `groups` are their group indices, for a model that reads them.
    """

    def __init__(self, model: SavedModel) -> None:
        self.model, self.background = model, get_background(model)
        sizes = [len(column.feature_names) for column in model.metadata.inputs.columns]
        self.column_count, self._column_ids = len(sizes), np.repeat(np.arange(len(sizes)), sizes)
        self.batch_size = int(np.clip(MAX_BATCH_PAIR_COUNT // len(sizes), 1, MAX_BATCH_SIZE))
        self.target = target = model.metadata.inputs.target
        # Scores are fractions of this range. Only the results are converted to its unit.
        low, high = (target.low, target.high) if isinstance(target, AmountTarget) else (0.0, 1.0)
        self._low, self.score_range = low, high - low

    def predict_classes(self, features: np.ndarray, groups: np.ndarray | None) -> np.ndarray | None:
        """Return the class whose score is explained for each row, or None if there is one score."""
        if not self.target.score_shape:
            return None
        return self.model.predictor.predict(features, groups).decisions

    def compute_base_scores(self, features: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the background's mean score, from which each row's contributions count."""
        means = self._average_background(groups, self.predict_classes(features, groups))
        return self._low + self.score_range * means

    def compute_values(self, features: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return precise contributions [row, column] for a few rows.

        Each row's sum to its score minus the base score. The sampling error of that sum is
        divided among the columns by their variances.
        """
        samples = draw_samples(self.column_count, len(self.background), PRECISE_SAMPLE_COUNT)
        differences = self._compute_all_differences(
            self._create_factory(is_exact=True), features, groups, samples
        )
        values, variances = differences.mean(axis=2, dtype=float), differences.var(axis=2)
        classes = self.predict_classes(features, groups)
        scores = predict_scores(self.model.predictor, features, groups, classes)
        residuals = scores - self._average_background(groups, classes) - values.sum(axis=1)
        values += residuals[:, None] * variances / variances.sum(axis=1, keepdims=True).clip(1e-30)
        return self.score_range * _drop_rounding_errors(values)

    def estimate_values(self, features: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return coarser contributions [row, column], for averages over many rows."""
        samples = self._pilot.samples.select(slice(AVERAGE_SAMPLE_COUNT))
        values = np.empty((len(features), self.column_count))
        for batch in list_batches(len(features), self.batch_size):
            values[batch] = self._compute_all_differences(
                self._factory, features[batch], groups[batch], samples
            ).mean(axis=2)
        return self.score_range * _drop_rounding_errors(values)

    def rank_columns(
        self, features: np.ndarray, groups: np.ndarray | None, decisions: np.ndarray, count: int
    ) -> ColumnRanking:
        """Return the `count` columns that support each row's decision most.

        For an amount, they are those that move it most in either direction. Each stage takes
        further samples only for the columns whose rank is still in doubt. Pass at most
        `batch_size` rows.
        """
        batch = self._factory(features, groups, decisions if self.target.score_shape else None)
        compute_support = partial(self._compute_support, decisions)
        columns = np.tile(np.arange(self.column_count), (len(features), 1))
        if (rough := batch.screen_columns()) is not None:
            priorities = compute_support(rough) + SCREENING_MARGIN * self._pilot.importances
            columns = np.argsort(-priorities, axis=1)[:, : count + EXTRA_CANDIDATE_COUNT]
        totals, squares, sizes = np.zeros((3, *columns.shape))
        is_active = np.ones(columns.shape, bool)
        for start, stop in pairwise([0, *STAGE_SAMPLE_COUNTS]):
            is_active &= sizes == start
            if not is_active.any():
                break
            differences = batch.compute_differences(
                is_active.nonzero()[0],
                columns[is_active],
                self._pilot.samples.select(slice(start, stop)),
            )
            totals[is_active] += differences.sum(axis=1)
            squares[is_active] += np.einsum("ps,ps->p", differences, differences)
            sizes[is_active] = stop
            errors = np.sqrt((squares - totals**2 / sizes).clip(0)) / sizes
            rank_count = 1 if start else count  # the last stage is only for the first reason
            is_active = _find_unsettled(compute_support(totals / sizes), errors, rank_count)
        support = compute_support(totals / sizes.clip(1))
        order = np.argsort(-support, axis=1, kind="stable")[:, :count]
        ranked = np.take_along_axis(np.where(support > MIN_CONTRIBUTION, columns, -1), order, 1)
        is_positive = np.take_along_axis(totals > 0, order, 1)
        padding = [(0, 0), (0, count - ranked.shape[1])]
        return ColumnRanking(
            np.pad(ranked, padding, constant_values=-1), np.pad(is_positive, padding)
        )

    def _compute_support(self, decisions: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return how far the contributions `values` [row, column] account for `decisions`."""
        if isinstance(self.target, AmountTarget):
            return np.abs(values)
        return values if self.target.score_shape else np.where(decisions, 1, -1)[:, None] * values

    def _average_background(self, groups: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
        """Return the background's mean score as a member of each of `groups`, for its class."""
        rows, predictor = self.background, self.model.predictor

        @cache
        def compute_mean(group: int, class_index: int | None) -> float:
            row_classes = None if class_index is None else np.full(len(rows), class_index)
            return predict_scores(predictor, rows, np.full(len(rows), group), row_classes).mean()

        return np.array(
            list(map(compute_mean, groups, repeat(None) if classes is None else classes))
        )

    @cached_property
    def _factory(self) -> BatchFactory:
        return self._create_factory(is_exact=False)

    @cached_property
    def _pilot(self) -> _Pilot:
        samples = draw_samples(self.column_count, len(self.background), CANDIDATE_SAMPLE_COUNT)
        has_plugin = self.model.metadata.has_estimator_file
        pair_count = PLUGIN_PILOT_PAIR_COUNT if has_plugin else PILOT_PAIR_COUNT
        rows = self.background[: max(2, pair_count // self.column_count)]
        differences = self._compute_all_differences(
            self._factory, rows, np.zeros(len(rows), int), samples
        )
        order = _order_by_herding(differences.reshape(-1, CANDIDATE_SAMPLE_COUNT))
        return _Pilot(samples.select(order), np.abs(differences.mean(axis=2)).mean(axis=0))

    def _create_factory(self, *, is_exact: bool) -> BatchFactory:
        predictor, rule = self.model.raw_predictor, self.model.metadata.rule
        if self.model.metadata.layers:
            predictor = _convert_to_arrays(predictor)
        return create_batch_factory(
            predictor, rule, self.background, self._column_ids, is_exact=is_exact
        )

    def _compute_all_differences(
        self, factory: BatchFactory, features: np.ndarray, groups: np.ndarray, samples: Samples
    ) -> np.ndarray:
        """Return the differences of every row and column, as [row, column, sample]."""
        row_ids, columns = np.indices((len(features), self.column_count)).reshape(2, -1)
        batch = factory(features, groups, self.predict_classes(features, groups))
        differences = batch.compute_differences(row_ids, columns, samples)
        return differences.reshape(len(features), self.column_count, -1)


def draw_samples(column_count: int, background_count: int, sample_count: int) -> Samples:
    """Draw `sample_count` hybrids, in pairs whose masks are complements.

    The probabilities q are evenly spaced, and the background rows are used in rotation.
    """
    rng, pair_count = np.random.default_rng(0), sample_count // 2
    probabilities = rng.permutation(np.arange(pair_count) + 0.5) / pair_count
    masks = rng.random((column_count, pair_count)) < probabilities
    return Samples(np.hstack([masks, ~masks]), np.tile(np.arange(pair_count) % background_count, 2))


def _convert_to_arrays(predictor: Predictor) -> Predictor:
    """Return `predictor` with its PyTorch network, if it has one, as an `ArrayNetwork`."""
    if isinstance(predictor, ShiftedPredictor):
        return replace(predictor, base=_convert_to_arrays(predictor.base))
    return predictor.to_arrays() if hasattr(predictor, "to_arrays") else predictor


def _order_by_herding(values: np.ndarray) -> np.ndarray:
    """Order the samples of `values` [quantity, sample] so that each prefix has about their mean.

    This is kernel herding (Chen, Welling and Smola, 2010), without replacement.
    """
    centered = values - values.mean(axis=1, keepdims=True)
    gram = centered.T @ centered
    costs, order = gram.diagonal().astype(float), []
    for _ in range(STAGE_SAMPLE_COUNTS[-1]):
        order.append(index := costs.argmin())
        costs += 2 * gram[index]
        costs[index] = np.inf
    return np.array(order)


def _find_unsettled(support: np.ndarray, errors: np.ndarray, count: int) -> np.ndarray:
    """Mark the estimates in `support` [row, column] that may change the first `count` ranks."""
    order = np.argsort(-support, axis=1)[:, :count]
    leaders, leader_errors = (np.take_along_axis(a, order, 1)[..., None] for a in (support, errors))
    joint_errors = leader_errors + errors[:, None]  # [row, rank, column]
    fractions = np.where(np.arange(order.shape[1]), LATER_CLOSE_FRACTION, FIRST_CLOSE_FRACTION)
    is_close = np.abs(leaders - support[:, None]) < fractions[:, None] * joint_errors
    is_close &= joint_errors > NEGLIGIBLE_ERROR_FRACTION * leaders[:, :1]
    np.put_along_axis(is_close, order[..., None], False, axis=2)
    is_unsettled = is_close.any(axis=1)
    has_unsure_sign = np.abs(leaders) < FIRST_CLOSE_FRACTION * leader_errors
    is_unsettled[np.arange(len(order))[:, None], order] |= (is_close | has_unsure_sign).any(axis=2)
    return is_unsettled


def _drop_rounding_errors(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) > MIN_CONTRIBUTION, values, 0.0)
