"""Choose the knots of numeric columns: evenly, by quantiles, or where the label needs them."""

from collections.abc import Sequence

import numpy as np

from fairveil.models.preprocessing.schema import Column, NumericColumn

MAX_SEGMENT_COUNT = 16  # for each column, unless `segments` is set
MAX_KNOT_COUNT = 96  # for a whole schema: more features cost encrypted time and add privacy noise
ROWS_TIMES_EPSILON_PER_KNOT = 4_000  # under ε, a column gets row_count × epsilon / this many knots
CANDIDATE_LEVELS = np.concatenate([[0.01], np.arange(1, 32) / 32, [0.99]])
SPIKE_FRACTION = 0.01  # a value that more of the rows share may get knots at its neighbors
MIN_RELATIVE_WIDTH = 1e-100  # a segment's least width, so that its squared slope is finite
MIN_KNOT_GAIN = 8  # in residual variances; a useless knot gains about 1
GAIN_PER_CLASS = 1.5  # with several classes, a useless knot gains about 1 for each
# A tail is heavy if the middle 80% of the values span less than this fraction of the range.
HEAVY_TAIL_FRACTION = 0.15


def count_private_segments(row_count: int, epsilon: float, column_count: int) -> int:
    """Return how many segments for each numeric column a private fit can estimate."""
    affordable = 1 + int(row_count * epsilon / ROWS_TIMES_EPSILON_PER_KNOT)
    return max(1, min(affordable, MAX_SEGMENT_COUNT, 1 + MAX_KNOT_COUNT // max(1, column_count)))


def add_even_knots(column: Column, segment_count: int) -> Column:
    """Return `column` with evenly spaced knots, if it is numeric and has none yet.

    This reads no data. A column with a whole-number range, such as 1 to 4, gets at most one segment
    for each unit of that range.
    """
    if not isinstance(column, NumericColumn) or column.knots:
        return column
    span = column.high - column.low
    count = int(min(segment_count, span)) if span % 1 == 0 and span > 1 else segment_count
    return column.with_knots(np.linspace(column.low, column.high, count + 1))


def list_quantile_knots(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the quantiles of `values` at `levels`, as knots.

    The count of a value that many rows share is capped, so that it does not take all the knots.
    """
    return _select_quantiles(*np.unique(values, return_counts=True), levels)


def count_sorted_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct entries of the sorted `values`, and their counts.

    `np.unique` gives the same result, but would sort again.
    """
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return values[starts], np.diff(starts, append=len(values))


def _select_quantiles(distinct: np.ndarray, counts: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the quantiles at `levels` of the sorted `distinct` values, with `counts` capped."""
    cumulative = counts.clip(max=max(1, counts.sum() / len(levels) / 4)).cumsum(dtype=float)
    return distinct[np.searchsorted(cumulative / cumulative[-1], levels)]


def select_knots(
    columns: Sequence[NumericColumn], values: Sequence[np.ndarray], residuals: np.ndarray
) -> list[NumericColumn]:
    """Keep the knots that explain the `residuals` of a linear model, by backward elimination.

    `values` has each column's numbers, which are NaN where a row has none. `residuals` is [row], or
    [row, class] for several classes.
    """
    residuals = residuals.reshape(len(residuals), -1)
    paths = [
        _eliminate_knots(column, numbers, residuals)
        for column, numbers in zip(columns, values, strict=True)
    ]
    gains = sorted((gain for path in paths for gain in path.values()), reverse=True)
    min_gain = (MIN_KNOT_GAIN + GAIN_PER_CLASS * (residuals.shape[1] - 1)) * residuals.var()
    threshold = max([min_gain, *gains[MAX_KNOT_COUNT:][:1]])
    return [
        column.with_knots([knot for knot, gain in path.items() if gain > threshold])
        for column, path in zip(columns, paths, strict=True)
    ]


def _eliminate_knots(
    column: NumericColumn, values: np.ndarray, residuals: np.ndarray
) -> dict[float, float]:
    """Remove a column's candidate knots one at a time, the least useful first.

    Returns the last knots to be removed, each with the threshold on the gain that removes it.
    """
    is_present = ~np.isnan(values)
    values, residuals = values[is_present].clip(column.low, column.high), residuals[is_present]
    if not len(values):
        return {}
    order = values.argsort()
    values, residuals = values[order], residuals[order]
    candidates, required = _list_candidates(values, column.high - column.low)
    grid = np.array(column.with_knots(candidates).edges)
    gram, products = _compute_hat_moments(grid, values, residuals)
    # A knot's contrast is the change in the fit's slope at that knot. In whitened coordinates,
    # removing a knot projects its contrast out of the other knots' contrasts.
    widths = np.diff(grid).clip(MIN_RELATIVE_WIDTH * np.ptp(grid)) / np.ptp(grid)
    contrasts = np.diff(np.diff(np.eye(len(grid)), axis=0) / widths[:, None], axis=0)
    whitening = np.linalg.inv(np.linalg.cholesky(gram + 1e-3 * np.eye(len(grid))))
    contrasts, weights = contrasts @ whitening.T, whitening @ products
    knots, path, threshold = grid[1:-1].tolist(), {}, 0.0
    penalties = np.where(np.isin(grid[1:-1], required), np.finfo(float).max, 0)
    for remaining_count in range(len(knots), 0, -1):
        norms = np.einsum("ij,ij->i", contrasts, contrasts) + np.finfo(float).tiny
        gains = np.maximum(np.square(contrasts @ weights).sum(axis=1) / norms, penalties)
        index = gains.argmin()
        if remaining_count < MAX_SEGMENT_COUNT:
            threshold = path[knots[index]] = max(threshold, min(gains[index], len(residuals)))
        removed, penalties[index] = contrasts[index], np.inf
        contrasts -= (contrasts @ removed / norms[index])[:, None] * removed
    return path


def _compute_hat_moments(
    grid: np.ndarray, values: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return HᵀH and Hᵀ·residuals, where H holds the hat functions on `grid` at `values`.

    `values` must be sorted. Each row of H has at most two nonzero entries.
    """
    bounds = np.append(np.searchsorted(values, grid[:-1]), len(values))
    sizes = np.diff(bounds)
    upper = (values - grid[:-1].repeat(sizes)) / np.diff(grid).repeat(sizes)
    lower = 1 - upper

    def sum_segments(weights: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(sizes))
        sums[sizes > 0] = np.add.reduceat(weights, bounds[:-1][sizes > 0])
        return sums

    def sum_hats(lower_weights: np.ndarray, upper_weights: np.ndarray) -> np.ndarray:
        return np.append(sum_segments(lower_weights), 0) + np.append(0, sum_segments(upper_weights))

    overlaps = np.diag(sum_segments(lower * upper), 1)
    gram = np.diag(sum_hats(lower**2, upper**2)) + overlaps + overlaps.T
    return gram, np.column_stack([sum_hats(lower * r, upper * r) for r in residuals.T])


def _list_candidates(values: np.ndarray, span: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate knots for the sorted `values`, and those that must be kept.

    The candidates are quantiles, and very frequent values with their neighbors. Knots must be kept
    only in a column with a heavy tail.
    """
    distinct, counts = count_sorted_values(values)
    spikes = np.flatnonzero(counts > SPIKE_FRACTION * len(values))
    if len(spikes):
        spikes = spikes[np.argsort(-counts[spikes])[:4]]
        spikes = spikes[counts[spikes] > 5 * np.median(counts)]
    neighbors = distinct.take(spikes[:, None] + np.arange(-1, 2), mode="clip").ravel()
    middle = _select_quantiles(distinct, counts, np.array([0.1, 0.5, 0.9]))
    required = middle[1:] if np.ptp(middle) < HEAVY_TAIL_FRACTION * span else middle[:0]
    quantiles = _select_quantiles(distinct, counts, CANDIDATE_LEVELS)
    return np.concatenate([quantiles, neighbors, required]), required
