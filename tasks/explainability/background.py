"""The background of attributions: synthetic rows that are distributed like the training rows.

No row is copied from a person. Each column's values are drawn from its distribution, and a number
lies on a grid that follows from the schema alone.
"""

from collections.abc import Sequence
from itertools import combinations, pairwise

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.preprocessing.schema import CategoricalColumn, Column, NumericColumn, Schema
from fairveil.tasks.artifacts.saved_model import SavedModel

ROW_COUNT = 256
GRID_SIZE, MIN_SEGMENT_GRID_SIZE = 48, 6  # the most steps in a column's range, and in a segment
CONCENTRATION = 4  # α + β of the Beta distribution of a number of which only the mean is known
PRIOR_COUNT = 5  # added to the count of each pair of values, so that a rare pair leaves no trace
MAX_COUPLED_COLUMN_COUNT = 100  # the cost of coupling is quadratic in the columns


def get_background(model: SavedModel) -> np.ndarray:
    """Return the model's background. Formats 1 and 2 have none, so it is drawn from their mean row.

    Raises:
        UserError: If the model has neither.
    """
    if model.background is not None:
        return model.background
    if model.metadata.baseline_error >= 1:
        raise UserError(
            "this model was saved without the distribution of its training rows, so its decisions "
            "cannot be explained. Train it again with this release and method.precondition: true, "
            "or predict without --reasons."
        )
    return sample_from_means(model.metadata.inputs, np.array(model.metadata.baseline_features))


def sample_from_means(schema: Schema, means: np.ndarray) -> np.ndarray:
    """Draw a background with independent columns from the features' `means`, which may be noised.

    The means of a column's features are the probabilities of its categories, or of its knots.
    """
    rng, blocks = np.random.default_rng(0), []
    for column, mean in zip(schema.columns, schema.split_by_column(means), strict=True):
        if isinstance(column, NumericColumn) and not column.knots:
            block = _sample_unsegmented(column, mean)
        else:  # no feature is set for any other category, or for `low`
            probabilities = _project_to_simplex(np.append(mean, 1 - mean.sum()))
            block = np.eye(len(probabilities))[_draw_stratified(probabilities), :-1]
        blocks.append(rng.permutation(block))
    return np.hstack(blocks, dtype=np.float32)


def sample_from_rows(schema: Schema, features: np.ndarray) -> np.ndarray:
    """Draw a background from the histograms of `features`, which must not be protected by an ε.

    Each column depends on the one that predicts it best, in a tree (Chow and Liu, 1968).
    """
    rng = np.random.default_rng(0)
    grids, codes = zip(
        *(
            _round_to_grid(column, block, rng)
            for column, block in zip(schema.columns, schema.split_by_column(features), strict=True)
        ),
        strict=True,
    )
    drawn = [rng.permutation(_draw_stratified(np.bincount(column))) for column in codes]
    if len(codes) <= MAX_COUPLED_COLUMN_COUNT:
        _couple_columns(drawn, codes, rng)
    return np.hstack([grid[ids] for grid, ids in zip(grids, drawn, strict=True)], dtype=np.float32)


def _draw_stratified(weights: np.ndarray) -> np.ndarray:
    """Return `ROW_COUNT` ascending indices, at evenly spaced quantiles of `weights`."""
    levels = (np.arange(ROW_COUNT) + 0.5) / ROW_COUNT
    return np.searchsorted(weights.cumsum() / weights.sum(), levels)


def _project_to_simplex(values: np.ndarray) -> np.ndarray:
    """Return the probabilities that are nearest to `values`."""
    descending = np.sort(values)[::-1]
    offsets = (descending.cumsum() - 1) / np.arange(1, len(values) + 1)
    return (values - offsets.max()).clip(0)


def _sample_unsegmented(column: NumericColumn, mean: np.ndarray) -> np.ndarray:
    """Return the features of `ROW_COUNT` values of a column without knots, from their `mean`."""
    probabilities = _project_to_simplex(np.append(1 - mean[1:].sum(), mean[1:]))
    kinds = _draw_stratified(probabilities)
    block, is_amount = np.eye(len(mean))[kinds], kinds == 0
    block[:, 0] = fill = np.clip((column.fill - column.low) / (column.high - column.low), 0, 1)
    center = (mean[0] - (1 - probabilities[0]) * fill) / max(probabilities[0], 1e-9)
    center, count = np.clip(center, 1e-3, 1 - 1e-3), is_amount.sum()
    shapes = CONCENTRATION * center, CONCENTRATION * (1 - center)
    amounts = np.random.default_rng(0).beta(*shapes, 64 * ROW_COUNT)
    block[is_amount, 0] = np.quantile(amounts, (np.arange(count) + 0.5) / max(1, count)).round(3)
    return block


def _round_to_grid(
    column: Column, block: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features [value, feature] of a column's grid, and each row's index in it.

    A number is rounded up or down at random, so that the mean is unchanged.
    """
    if isinstance(column, CategoricalColumn):
        width = block.shape[1]
        return np.eye(width + 1)[:, :-1], np.where(block.any(axis=1), block.argmax(axis=1), width)
    points, segment_count = _list_grid_points(column), column.segment_count
    edge_ids = np.arange(segment_count + 1)
    positions = np.interp(points, column.edges, edge_ids)
    indices = np.interp(block[:, :segment_count] @ edge_ids[1:], positions, np.arange(len(points)))
    codes = (indices.round(3) + rng.random(len(block))).astype(int).clip(0, len(points) - 1)
    grid = np.zeros((len(points), block.shape[1]))
    grid[:, :segment_count] = (1 - np.abs(positions[:, None] - edge_ids[1:])).clip(0)
    special = np.eye(block.shape[1])[segment_count:]
    if not column.knots:
        special[:, 0] = np.interp(column.fill, column.edges, edge_ids)
    for index, indicator in enumerate(block[:, segment_count:].T):
        codes[indicator > 0] = len(points) + index
    return np.vstack([grid, special]), codes


def _list_grid_points(column: NumericColumn) -> np.ndarray:
    """Return the column's edges, and round numbers between them."""
    points = [np.array(column.edges)]
    for low, high in pairwise(column.edges):
        min_step = (high - low) / max(MIN_SEGMENT_GRID_SIZE, GRID_SIZE // column.segment_count)
        steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10, 20])
        step = steps[steps >= min_step][0]
        multiples = step * (np.ceil(low / step) + np.arange(GRID_SIZE + 1))
        points.append(multiples[(multiples > low + step / 100) & (multiples < high - step / 100)])
    return np.unique(np.concatenate(points))


def _couple_columns(
    drawn: list[np.ndarray], codes: Sequence[np.ndarray], rng: np.random.Generator
) -> None:
    """Permute each column of `drawn`, so that it depends on its parent as it does in `codes`."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    def compute_log_ratios(first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        """Return two columns' pointwise mutual information, and the counts of their pairs."""
        height, width = sizes[first], sizes[second]
        pair_ids = codes[first] * width + codes[second]
        counts = np.bincount(pair_ids, minlength=height * width).reshape(height, width)
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(codes[0])
        return np.log((counts + PRIOR_COUNT) / (expected + PRIOR_COUNT)), counts

    sizes, information = [column.max() + 1 for column in codes], np.zeros((len(codes),) * 2)
    for first, second in combinations(range(len(codes)), 2):
        log_ratios, counts = compute_log_ratios(first, second)
        information[first, second] = information[second, first] = np.sum(log_ratios * counts)
    is_placed = np.arange(len(codes)) == 0
    while not is_placed.all():  # Prim's algorithm
        candidates = np.where(np.outer(is_placed, ~is_placed), information, -np.inf)
        parent, child = divmod(int(candidates.argmax()), len(codes))
        gains = compute_log_ratios(parent, child)[0][np.ix_(drawn[parent], drawn[child])]
        _, order = linear_sum_assignment(gains + rng.gumbel(size=gains.shape), maximize=True)
        drawn[child], is_placed[child] = drawn[child][order], True
