"""A representation with few distinct values, so that counts measure what it reveals of the group.

An encoder learns to defeat its own adversary, and a new attacker still predicts the group from its
output. So the published representation is quantized. Each
combination of its columns' levels is a cell. The best attacker can only rank the cells, so a
histogram of group × cell gives that attacker's AUC, with or without noise.

Column 0 is the level of the model's score. Each other column is the sign of a principal component
of the features from which the group is linearly erased. The decision is always a cut of column 0.
Each further cut is kept if the best attacker's AUC stays within a limit.

For several classes, column 0 is the predicted class. For an amount, it is the prediction's level,
and its median takes the place of the decision.
"""

import math
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.linalg import block_diag, null_space
from scipy.special import expit, logit
from torch import nn

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.decision_rule import (
    SCORE_BIN_COUNT,
    SCORE_EDGES,
    ThresholdedPredictor,
    bin_scores,
    fit_cumulative,
)
from fairveil.models.fairness.shifts import ShiftedPredictor, get_unshifted
from fairveil.models.laftr.levels import build_level_layers
from fairveil.models.linear.networks import convert_to_features
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.network import Network, Step, create_linear, map_batches
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.privacy.fit_budgets import FitBudgets
from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.target import BinaryTarget, Target

# The fractions of the remaining training budget for the features' moments, then for the histograms.
MOMENT_FRACTION, HISTOGRAM_FRACTION = 0.015, 0.025
_COMPONENT_COUNT = 10
# The quantiles at which the scores of each decision are cut, before and after the components.
_COARSE_QUANTILES, _FINE_QUANTILES = (0.5,), (0.25, 0.75)
# The knots at which an amount is cut, of `KNOT_COUNT`. The first is always cut.
_KNOT_INDICES = 7, 12, 3, 14, 1, 10, 5
# There is one histogram of the scores, one of the decisions, and one for each further cut.
_HISTOGRAM_COUNT = 2 + _COMPONENT_COUNT + 2 * len(_COARSE_QUANTILES + _FINE_QUANTILES)
# With fewer rows than this times the standard deviation of a count's noise, no cut would be kept.
_MIN_ROWS_PER_NOISE_STD = 100
# More rows than the larger of these would hardly change which cuts are kept.
_SAMPLE_SIZE, _SAMPLE_SIZE_PER_NOISE_STD = 30_000, 1_000
_MAX_FEATURE_COUNT = 256  # bounds the time of the moments, which is quadratic in it
_MIN_COMPONENT_VARIANCE = 1e-4
_MAX_REPORTED_ERROR = 0.05  # of the attacker's AUC


class Cut(NamedTuple):
    """A threshold on a column's value. A row's level is the number of cuts below its value."""

    column: int
    threshold: float


class LeakEstimate(NamedTuple):
    """The best attacker's AUC for each group against the rest, and its standard error."""

    aucs: np.ndarray
    errors: np.ndarray


@dataclass(frozen=True)
class QuantizerReleases:
    """The releases that choose the cuts, and the most rows that they read."""

    moments: RowSums
    histograms: RowSums
    sample_size: int

    @classmethod
    def reserve(cls, budgets: FitBudgets) -> Self | None:
        """Reserve the releases, or return None and spend nothing if noise would dominate them."""
        budget = budgets.training
        noise_std = budget.estimate_noise_multiplier(HISTOGRAM_FRACTION / _HISTOGRAM_COUNT)
        if budget.row_count < _MIN_ROWS_PER_NOISE_STD * noise_std:
            return None
        return cls(
            budget.reserve(fraction=MOMENT_FRACTION),
            budget.reserve(fraction=HISTOGRAM_FRACTION, steps=_HISTOGRAM_COUNT),
            max(_SAMPLE_SIZE, round(_SAMPLE_SIZE_PER_NOISE_STD * noise_std)),
        )


def fit_quantizer(
    predictor: ThresholdedPredictor,
    train: EncodedDataset,
    schema: Schema,
    releases: QuantizerReleases | None,
    *,
    max_leak_auc: float,
    width: int,
) -> tuple[ThresholdedPredictor, float | None]:
    """Fit the quantizer of a network, whose output is a representation that hides the group.

    Args:
        predictor: A `Network`, which a bound may have shifted, and its final decision rule.
        train: The training rows, which are read only through `releases`.
        schema: The encoding of their features.
        releases: The reserved releases. With None, the representation is the decision alone.
        max_leak_auc: The limit on the best attacker's AUC, for every cut but the decision.
        width: The number of columns. Those that have no cut are zero.

    Returns:
        A predictor that makes the same predictions, and the estimate of the best attacker's AUC.
        The estimate is None if its standard error is too large to report it.
    """
    base, target = predictor.base, train.target
    network, is_binary = cast(Network, get_unshifted(base)), isinstance(target, BinaryTarget)
    components, means = np.zeros((0, train.features.shape[1])), np.zeros(0)
    if releases:
        rows = train.sample_rows(releases.sample_size)
        components, means = fit_erased_components(rows, schema, releases.moments)
    layers, leak_auc = nn.Sequential(), None
    if is_binary:
        threshold = predictor.rule.raw_threshold
        cuts, projection = [Cut(0, _convert_to_logit(threshold))], block_diag(1.0, components)
    else:
        layers, projection = build_level_layers(predictor, target, components, means)
        cuts, candidates = _list_level_cuts(target, len(components))
    if releases:
        if is_binary:
            logits = map_batches(network, rows.features)[:, 0]
            values = np.vstack([logits, components @ rows.features.T])
            cumulative = release_cumulative_scores(expit(logits), releases.histograms)
            candidates = [
                *_list_score_cuts(cumulative, threshold, _COARSE_QUANTILES),
                *(Cut(column, mean) for column, mean in enumerate(means, 1)),
                *_list_score_cuts(cumulative, threshold, _FINE_QUANTILES),
            ]
        else:
            indicators = _attach_quantizer(network, layers).compute_representation(rows.features)
            values = projection @ indicators.T
        leak = release_leak(values, cuts, rows, releases.histograms)
        for candidate in candidates:
            if len({cut.column for cut in [*cuts, candidate]}) <= width:
                refined = release_leak(values, [*cuts, candidate], rows, releases.histograms)
                if max(refined.aucs + refined.errors) <= max_leak_auc:
                    cuts, leak = [*cuts, candidate], refined
        if max(leak.errors) <= _MAX_REPORTED_ERROR:
            leak_auc = float(max(leak.aucs))
    quantized = _attach_quantizer(network, layers + _build_quantizer(projection, cuts, width))
    base = replace(base, base=quantized) if isinstance(base, ShiftedPredictor) else quantized
    return replace(predictor, base=base), leak_auc


def fit_erased_components(
    rows: EncodedDataset, schema: Schema, sums: RowSums
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading principal components [component, feature] and their mean values.

    Each component has the same mean in every group. It has the same mean for all labels too, so
    that a model cannot use it to restore the gap that the score has closed.
    """
    subset, indices = _select_narrow_columns(schema)
    if not subset.columns:
        return np.zeros((0, schema.feature_count)), np.zeros(0)
    regression = MomentRegression.from_rows(
        subset, replace(rows, features=rows.features[:, indices]), sums
    )
    labels, groups = rows.target.split_stratum_ids(np.arange(rows.stratum_count))
    indicators = np.vstack(
        [np.eye(rows.target.class_count)[1:, labels], np.eye(rows.group_count)[1:, groups]]
    )
    totals = indicators @ regression.moments[:, -1]
    covariances = totals[:, :-1] - totals[:, -1:] * regression.mean
    basis = subset.build_ramp_basis()
    basis = basis @ null_space(covariances @ basis)
    variances, axes = np.linalg.eigh(basis.T @ regression.covariance @ basis)
    slopes = basis @ axes[:, variances > _MIN_COMPONENT_VARIANCE][:, ::-1][:, :_COMPONENT_COUNT]
    # Each processor may give an eigenvector another sign, and sites must count the same cells.
    slopes *= np.sign(slopes[np.abs(slopes).argmax(axis=0), np.arange(slopes.shape[1])])
    weights = convert_to_features(np.vstack([slopes, -regression.mean @ slopes]), subset)
    components = np.zeros((weights.shape[1], schema.feature_count))
    components[:, indices] = weights[:-1].T
    return components, -weights[-1]


def release_cumulative_scores(scores: np.ndarray, sums: RowSums) -> np.ndarray:
    """Release the number of `scores` below each of `SCORE_EDGES`. A row adds 1 to one bin."""
    counts = np.bincount(bin_scores(scores), minlength=SCORE_BIN_COUNT)
    return fit_cumulative(sums.release(counts, sensitivity=1))


def release_leak(
    values: np.ndarray, cuts: list[Cut], rows: EncodedDataset, sums: RowSums
) -> LeakEstimate:
    """Release the histogram [group, cell] that `cuts` make of `values`, and estimate its leak.

    `values` is [column, row]. A row adds 1 to exactly one count, and the histogram's shape depends
    only on `cuts`.
    """
    cell_ids, size = rows.sensitive_features.astype(np.int64), rows.group_count
    for column in sorted({cut.column for cut in cuts}):
        thresholds = [cut.threshold for cut in cuts if cut.column == column]
        cell_ids *= len(thresholds) + 1
        size *= len(thresholds) + 1
        for threshold in thresholds:
            cell_ids += values[column] > threshold
    counts = sums.release(np.bincount(cell_ids, minlength=size), sensitivity=1)
    return estimate_leak(counts.reshape(rows.group_count, -1), sums.noise_multiplier)


def estimate_leak(counts: np.ndarray, noise_std: float) -> LeakEstimate:
    """Estimate the best attacker's AUC from `counts` [group, cell], whose noise has `noise_std`.

    The attacker ranks the cells by the same counts that score it. So sampling error and noise raise
    the estimate on average, and cells that are too small for their counts exceed the limit.
    """
    group_count, cell_count = counts.shape
    aucs, errors = np.zeros((2, group_count))
    for group in range(group_count):
        pair = np.stack([counts[group], counts.sum(axis=0) - counts[group]])
        sizes = pair.sum(axis=1).clip(1)
        positive = pair.clip(1e-9)
        ranked = positive[:, np.argsort(positive[0] / positive[1])]
        members, others = ranked / ranked.sum(axis=1, keepdims=True)
        aucs[group] = members @ (others.cumsum() - others / 2)
        # A cell's rank is about uniform on [0, 1], and so has a variance of 1/12.
        noise_variances = cell_count * noise_std**2 * np.array([1, group_count - 1])
        errors[group] = math.sqrt(np.sum((sizes + noise_variances) / sizes**2) / 12)
    return LeakEstimate(aucs, errors)


def _list_score_cuts(
    cumulative: np.ndarray, threshold: float, quantiles: tuple[float, ...]
) -> list[Cut]:
    """Return cuts at `quantiles` of the scores below `threshold`, and then of those above it."""
    below = np.interp(threshold, SCORE_EDGES, cumulative)
    fractions = np.array(quantiles)
    ranks = np.append(below * fractions, below + (cumulative[-1] - below) * fractions)
    return [Cut(0, _convert_to_logit(score)) for score in np.interp(ranks, cumulative, SCORE_EDGES)]


def _list_level_cuts(target: Target, component_count: int) -> tuple[list[Cut], list[Cut]]:
    """Return the cuts of `build_level_layers`' values that are always made, and the candidates."""
    component_cuts = [Cut(1 + index, 0.5) for index in range(component_count)]
    if target.score_shape:
        return [Cut(0, index + 0.5) for index in range(target.class_count - 1)], component_cuts
    median, *others = (Cut(0, index + 0.5) for index in _KNOT_INDICES)
    return [median], others + component_cuts


def _attach_quantizer(network: Network, quantizer: nn.Sequential) -> Network:
    return Network(network.encoder, network.classifier, network.shift, quantizer)


def _convert_to_logit(score: float) -> float:
    """Return the logit of `score`, clipped to be finite, as a saved model's weights must be."""
    return float(np.clip(logit(score), -1e3, 1e3))


def _select_narrow_columns(schema: Schema) -> tuple[Schema, np.ndarray]:
    """Return the narrowest columns that fit in `_MAX_FEATURE_COUNT`, and their feature indices."""
    widths = np.array([len(column.feature_names) for column in schema.columns], int)
    order = np.argsort(widths, kind="stable")
    is_kept = np.isin(np.arange(len(widths)), order[widths[order].cumsum() <= _MAX_FEATURE_COUNT])
    columns = tuple(compress(schema.columns, is_kept))
    return Schema(columns=columns, target=schema.target), np.flatnonzero(is_kept.repeat(widths))


def _build_quantizer(projection: np.ndarray, cuts: list[Cut], width: int) -> nn.Sequential:
    """Build the layers that map the inputs of `projection` to levels, used columns first."""
    columns, thresholds = map(np.array, zip(*cuts, strict=True))
    outputs = np.eye(width)[:, np.unique_inverse(columns).inverse_indices]
    return nn.Sequential(
        create_linear(projection[columns], -thresholds),
        Step(),
        create_linear(outputs, np.zeros(width)),
    )
