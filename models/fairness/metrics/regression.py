"""The metrics of an amount.

The counts are [group, 1, bins + 6]: a histogram of the predictions, and then the sums of
`compute_row_terms`. Each edge of the histogram is a comparison, whose event is a prediction over
it. So `dp_gap` is the Kolmogorov-Smirnov distance at those edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics.base import (
    MetricNames,
    Ranking,
    TaskMetrics,
    compute_ranges,
    is_rare_outcome,
)
from fairveil.models.goals import Criterion
from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.target import KNOT_COUNT, AmountTarget, get_knot_slice

# The fractions of a row's squared norm in a release: for its bin, and for each of its terms.
HISTOGRAM_FRACTION, TERM_FRACTIONS = 0.5, np.array([0.05, 0.07, 0.07, 0.04, 0.22, 0.05])
TERM_COUNT = len(TERM_FRACTIONS)
BOOTSTRAP_FOLD_COUNT = 200
_SQUARE_INDEX = 2 - TERM_COUNT  # of the sum of y² in the counts
_VARIANCE_PRIOR_ERROR = 0.3  # of a group's variance, relative to that of all the training rows
_MAIN_METRICS = "rmse", "mae", "r2", "dp_gap", "mean_gap"


def compute_row_terms(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the terms whose sums give the metrics, for centered `labels` y and `scores` p.

    They are y, p, y², p², y² − (y − p)² and |y − p|, on a new last axis. The fifth stands in for
    the squared error, since it has a smaller range and so takes less privacy noise.
    """
    errors = labels - scores
    terms = labels, scores, labels**2, scores**2, labels**2 - errors**2, np.abs(errors)
    return np.stack(terms, axis=-1)


def is_amount_metric(metric: str) -> bool:
    """Return whether `metric`, with or without a suffix such as `[sex]`, has the amount's unit."""
    name = metric.partition("[")[0]
    return name == "mean_gap" or name in RegressionMetrics.names.group_intervals


def list_edge_levels(edge_count: int) -> np.ndarray:
    """Return the quantiles of the predictions at which the histogram's edges belong."""
    return (np.arange(edge_count) + 0.5) / edge_count


@dataclass(frozen=True)
class RegressionMetrics(TaskMetrics):
    """The errors in the amount's own unit, R², and the gaps between the groups' predictions."""

    target: AmountTarget

    names = MetricNames(
        main="r2",
        validation=_MAIN_METRICS,
        gaps=("dp_gap", "mean_gap"),
        intervals=("rmse", "mae", "r2", "mean_gap"),
        group_intervals=("mean_prediction", "mean_amount", "mean_error", "rmse", "mae"),
        paired=_MAIN_METRICS,
    )
    baseline_name = "the mean amount"

    def count_predictions(self, predictions: Predictions, rows: EncodedDataset) -> np.ndarray:
        labels = rows.labels if rows.amounts is None else self.target.scale_amounts(rows.amounts)
        return self._sum_terms(predictions, rows, self._compute_terms(labels, predictions))

    def count_rows(self, counts: np.ndarray) -> np.ndarray:
        return counts[..., 0, :-TERM_COUNT].sum(axis=-1)

    def count_events(self, counts: np.ndarray, criterion: Criterion) -> np.ndarray:
        cumulative = counts[..., 0, :-TERM_COUNT].cumsum(axis=-1)
        under = cumulative[..., :-1]
        return np.stack([under, cumulative[..., -1:] - under], axis=-1).swapaxes(-2, -3)

    def build_comparisons(self, criterion: Criterion, group_count: int) -> np.ndarray:
        return build_comparisons("parity", group_count).repeat(self.target.edge_count, axis=0)

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_group_rates(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        target, unit = self.target, self.target.high - self.target.low
        label, score, square, _, gain, distance = self._compute_mean_terms(counts)
        # No rows have an rmse under their mae. Noise can, mostly through `square`.
        square = np.maximum(square, gain + distance.clip(0) ** 2)
        squared_error = (square - gain).clip(0)
        return {
            "rows": self.count_rows(counts),
            "mean_prediction": target.restore_amounts(target.label_mean + score),
            "mean_amount": target.restore_amounts(target.label_mean + label),
            "mean_error": unit * (score - label),
            "rmse": unit * np.sqrt(squared_error),
            "mae": unit * distance.clip(0),
            "r2": 1 - squared_error / (square - label**2).clip(1e-12),
        }

    def compute_metric_arrays(
        self, counts: np.ndarray, group_count: int | None = None
    ) -> dict[str, np.ndarray]:
        overall, grouped = self.compute_group_rates(counts.sum(-3)), counts[..., :group_count, :, :]
        return {
            **{name: overall[name] for name in ("rmse", "mae", "r2")},
            "dp_gap": self._compute_gap(grouped, "parity"),
            "mean_gap": compute_ranges(self.compute_group_rates(grouped)["mean_prediction"]),
        }

    def compute_baseline_margin(self, counts: np.ndarray, *, is_balanced: bool) -> np.ndarray:
        return self.compute_group_rates(counts.sum(axis=-3))["r2"]

    def is_collapsed(self, counts: np.ndarray) -> bool:
        histogram = counts[:, 0, :-TERM_COUNT].sum(axis=0)
        return is_rare_outcome(histogram.sum() - histogram.max(), np.inf, histogram.sum())

    def compute_noise_variances(
        self, counts: np.ndarray, criterion: Criterion, noise_multiplier: float | np.ndarray
    ) -> np.ndarray:
        rates, sizes = self.compute_compared_rates(counts, criterion)
        rates, lower_bin_counts = np.nan_to_num(rates), np.arange(1, len(rates) + 1)[:, None]
        factors = lower_bin_counts * rates**2 + lower_bin_counts[::-1] * (1 - rates) ** 2
        return factors / HISTOGRAM_FRACTION * (noise_multiplier / sizes.clip(1)) ** 2

    def compute_noise_stds(self, counts: np.ndarray, noise_multiplier: float) -> dict[str, float]:
        noise = np.random.default_rng(0).normal(0, noise_multiplier, (1_000, *counts.shape))
        draws = self.compute_metric_arrays(counts + noise / self._get_release_weights())
        stds = {name: float(np.std(draws[name])) for name in ("r2", "rmse", "mae", "mean_gap")}
        return stds | self._compute_gap_noise_stds(counts, noise_multiplier)

    def sample_counts(
        self, counts: np.ndarray, noise_multiplier: float, sample_count: int = 1_000
    ) -> np.ndarray:
        """Draw the histogram from a Dirichlet posterior, and the sums as for normal rows."""
        rng, sizes = np.random.default_rng(0), self.count_rows(counts)
        samples = np.empty((sample_count, *counts.shape))
        histogram = counts[..., :-TERM_COUNT]
        shape = sample_count, *histogram.shape
        samples[..., :-TERM_COUNT] = rng.gamma(histogram + 1 / shape[-1], size=shape)
        all_means = np.nan_to_num(self._compute_mean_terms(counts)).T
        for index, (size, means) in enumerate(zip(sizes.clip(1), all_means, strict=True)):
            covariance = _simulate_term_covariance(means, rng) / size
            draws = _draw_normal(means, covariance, sample_count, rng)
            drawn_sizes = self.count_rows(samples[:, index])
            samples[:, index, 0, -TERM_COUNT:] = draws * drawn_sizes[:, None]
        if noise_multiplier:
            samples += rng.normal(0, noise_multiplier, samples.shape) / self._get_release_weights()
        return _clip_histogram(samples, 1e-6)

    def sample_row_counts(
        self, counts: np.ndarray, predictions: Predictions, rows: EncodedDataset
    ) -> np.ndarray:
        """Apply the Bayesian bootstrap to folds of the rows, which allows for heavy tails."""
        fold_ids = np.arange(len(rows)) % BOOTSTRAP_FOLD_COUNT
        by_fold = rows.with_groups(
            fold_ids * rows.group_count + rows.sensitive_features,
            BOOTSTRAP_FOLD_COUNT * rows.group_count,
        )
        folds = self.count_predictions(predictions, by_fold).reshape(-1, *counts.shape)
        return np.tensordot(
            np.random.default_rng(0).exponential(size=(1_000, len(folds))), folds, 1
        )

    def refine_edges(
        self, predictions: Predictions, rows: EncodedDataset, memberships: Sequence[np.ndarray]
    ) -> tuple[Predictions, tuple[float, ...]]:
        """Bin the scores at their quantiles, and where each attribute's distance is attained."""
        if (scores := predictions.scores) is None or not len(scores):
            return predictions, ()
        peaks = [_find_widest_gap(scores, rows, membership) for membership in memberships]
        quantiles = np.quantile(scores, list_edge_levels(self.target.edge_count - len(peaks)))
        edges = tuple(np.sort([*quantiles, *peaks]).tolist())
        return DecisionRule(edges=edges).convert(predictions), edges

    def convert_epoch_outputs(self, outputs: np.ndarray) -> Predictions:
        """Bin the scores `outputs` at edges that depend on the target alone."""
        target, quantiles = self.target, ndtri(list_edge_levels(self.target.edge_count))
        edges = target.label_mean + 0.7 * target.label_std * quantiles
        return DecisionRule(edges=tuple(edges)).convert(Predictions(outputs, outputs))

    def compute_effective_counts(
        self, weights: np.ndarray, squared_weights: np.ndarray, criterion: Criterion
    ) -> np.ndarray:
        scales = self.count_rows(weights) / self.count_rows(squared_weights).clip(1e-300)
        return weights * scales[:, None, None]

    def compute_shift_gains(
        self, counts: np.ndarray, criterion: Criterion, edges: Sequence[float]
    ) -> np.ndarray:
        """Return the predictions' density at each knot, interpolated for the edges in between."""
        knot_indices = np.flatnonzero(self.list_shift_ids(len(edges)) >= 0)
        widths = np.gradient(np.array(edges)[knot_indices])
        widths = widths.clip(max(widths.mean() / 5, 1e-4))  # many rows may share one prediction
        indices = np.arange(len(edges))
        weights = [np.interp(indices, knot_indices, unit) for unit in np.eye(KNOT_COUNT)]
        return np.transpose(weights) / (KNOT_COUNT * widths)

    def list_shift_ids(self, comparison_count: int) -> np.ndarray:
        shift_ids = np.full(comparison_count, -1)
        shift_ids[get_knot_slice(comparison_count)] = np.arange(KNOT_COUNT)
        return shift_ids

    def list_rankings(self, scores: np.ndarray, labels: np.ndarray) -> list[Ranking]:
        return []

    def _release_counts(
        self, predictions: Predictions, rows: EncodedDataset, sums: RowSums
    ) -> np.ndarray:
        """Release the counts of the clipped amounts, with each term clipped to its limit."""
        limits, weights = self._get_term_limits(), self._get_release_weights()
        assert predictions.scores is not None
        # Scores are clipped as the labels are. Noise could not hide a NaN, which `clip` keeps.
        clipped = predictions._replace(scores=np.nan_to_num(predictions.scores).clip(0, 1))
        terms = self._compute_terms(rows.labels, clipped).clip(-limits, limits)
        noised = sums.release(weights * self._sum_terms(predictions, rows, terms), sensitivity=1)
        counts = _clip_histogram(noised / weights, 0)
        # The sum of y² is the denominator of R², and few rows leave it mostly noise. The target's
        # variance is public, so each group's sum is shrunk towards what that implies.
        squares, sizes = counts[:, 0, _SQUARE_INDEX], self.count_rows(counts).clip(1)
        expected = sizes * self.target.label_std**2 + counts[:, 0, -TERM_COUNT] ** 2 / sizes
        noise_ratios = sums.noise_multiplier / weights[_SQUARE_INDEX] / expected
        squares += (expected - squares) / (1 + (_VARIANCE_PRIOR_ERROR / noise_ratios) ** 2)
        return counts

    def _compute_terms(self, labels: np.ndarray, predictions: Predictions) -> np.ndarray:
        assert predictions.scores is not None
        center = self.target.label_mean
        return compute_row_terms(labels - center, predictions.scores - center)

    def _sum_terms(
        self, predictions: Predictions, rows: EncodedDataset, terms: np.ndarray
    ) -> np.ndarray:
        groups, bin_count = rows.sensitive_features, self.target.edge_count + 1
        bin_ids = bin_count * groups + predictions.decisions
        histogram = np.bincount(bin_ids, rows.weights, bin_count * rows.group_count)
        weighted = terms.T if rows.weights is None else terms.T * rows.weights
        totals = [np.bincount(groups, column, rows.group_count) for column in weighted]
        return np.column_stack([histogram.reshape(-1, bin_count), *totals])[:, None]

    @np.errstate(invalid="ignore", divide="ignore")
    def _compute_mean_terms(self, counts: np.ndarray) -> np.ndarray:
        return np.moveaxis(counts[..., 0, -TERM_COUNT:], -1, 0) / self.count_rows(counts)

    def _get_term_limits(self) -> np.ndarray:
        """Return each term's largest magnitude. Only a very poor prediction is clipped to it."""
        radius = max(self.target.label_mean, 1 - self.target.label_mean)
        return np.array([radius, radius, radius**2, radius**2, radius**2, 1])

    def _get_release_weights(self) -> np.ndarray:
        bin_weights = np.full(self.target.edge_count + 1, HISTOGRAM_FRACTION**0.5)
        return np.append(bin_weights, np.sqrt(TERM_FRACTIONS) / self._get_term_limits())


def _find_widest_gap(scores: np.ndarray, rows: EncodedDataset, membership: np.ndarray) -> float:
    """Return the score at which the distributions of `membership`'s values differ most."""
    distinct, ranks = np.unique(scores, return_inverse=True)
    highest, lowest = np.zeros(len(distinct)), np.ones(len(distinct))
    for is_member in membership.astype(bool):
        mask = is_member[rows.sensitive_features]
        weights = None if rows.weights is None else rows.weights[mask]
        if (cumulative := np.bincount(ranks[mask], weights, len(distinct)).cumsum())[-1]:
            fractions = cumulative / cumulative[-1]
            highest, lowest = np.maximum(highest, fractions), np.minimum(lowest, fractions)
    return distinct[np.argmax(highest - lowest)]


def _simulate_term_covariance(means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the covariance of a row's terms, if its label and score are jointly normal."""
    label, score, label_square, score_square, gain, _ = means
    product = (gain + score_square) / 2
    moments = np.array([[label_square, product], [product, score_square]])
    covariance = moments - np.outer([label, score], [label, score])
    draws = _draw_normal(means[:2], covariance, 500, rng)
    return np.cov(compute_row_terms(*draws.T).T)


def _draw_normal(
    mean: np.ndarray, covariance: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw by the symmetric root of `covariance`, so that no eigenvector's sign matters.

    Sites with other processors then draw the same values.
    """
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(variances.clip(0)) @ axes.T
    return mean + rng.standard_normal((count, len(mean))) @ root


def _clip_histogram(counts: np.ndarray, minimum: float) -> np.ndarray:
    counts[..., :-TERM_COUNT] = counts[..., :-TERM_COUNT].clip(minimum)
    return counts
