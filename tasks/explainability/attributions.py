"""Attribute decisions to columns, and compare the groups (Franco et al., Section 5.5)."""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairveil.models.nn.array_network import ArrayNetwork
from fairveil.models.nn.integrated_gradients import compute_integrated_gradients
from fairveil.tasks.artifacts.saved_model import SavedModel

if TYPE_CHECKING:  # these import Numba and PyTorch, which a saved network does not need
    from fairveil.models.boosting.trees import TreeEnsemble
    from fairveil.models.nn.network import Network

Array = NDArray[np.float64]

STEP_COUNT, QUICK_STEP_COUNT = 32, 4  # the numbers of steps of integrated gradients
BATCH_PAIR_COUNT, SINGLE_ROW_PAIR_COUNT = 4, 256  # pairs of a column order and its reverse
MAX_SCORED_ROW_COUNT = 200_000


def scale_to_peak(maps: ArrayLike) -> Array:
    """Divide each attention map by its highest value. A map of zeros is unchanged.

    A raw map grows with its model's outputs, so only scaled maps compare between models.
    """
    values = np.asarray(maps, dtype=np.float64)
    peaks = values.max(axis=(-2, -1), keepdims=True)
    return values / np.where(peaks > 0, peaks, 1)


def compute_frobenius_distance(averages: dict[int, Array]) -> float:
    """Return FRO, the largest distance between two groups' averages, or NaN without two."""
    from scipy.spatial.distance import pdist  # slow to import

    if len(averages) < 2:
        return float("nan")
    return float(pdist([average.ravel() for average in averages.values()]).max())


def compute_attributions(
    model: SavedModel,
    features: np.ndarray,
    groups: np.ndarray | None = None,
    *,
    is_quick: bool = False,
) -> np.ndarray:
    """Return each column's contribution to score(row) − score(baseline), as [row, column].

    A network gets integrated gradients. Any other model gets Shapley values of its scores, or of
    its decisions if it has no scores. `is_quick` gives a coarser estimate, for many rows, that
    only ranks the columns.
    """
    baseline, predictor = np.array(model.metadata.baseline_features), model.predictor
    sizes = [len(column.feature_names) for column in model.metadata.inputs.columns]
    raw = model.raw_predictor
    if model.metadata.layers and hasattr(raw, "to_arrays"):
        raw = cast("Network", raw).to_arrays()
    if isinstance(raw, ArrayNetwork):
        step_count = QUICK_STEP_COUNT if is_quick else STEP_COUNT
        values = compute_integrated_gradients(raw, features, baseline, step_count)
        return np.add.reduceat(values, np.cumsum([0, *sizes[:-1]]), axis=1)
    column_ids = np.repeat(np.arange(len(sizes)), sizes)
    if is_quick and not (model.metadata.has_estimator_file or model.metadata.layers):
        return cast("TreeEnsemble", raw).attribute_scores(features, baseline, column_ids)

    def score(rows: np.ndarray) -> np.ndarray:
        decisions, scores = predictor.predict(
            rows, None if groups is None else np.resize(groups, len(rows))
        )
        return decisions.astype(float) if scores is None else scores

    return estimate_shapley_values(score, features, baseline, column_ids, 1 if is_quick else None)


def estimate_shapley_values(
    score: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    baseline: np.ndarray,
    column_ids: np.ndarray,
    max_pair_count: int | None = None,
) -> Array:
    """Estimate each column's contribution to score(row) − score(baseline), as [row, column].

    `column_ids` gives each feature's column. The columns are switched from the baseline to the row
    in random orders and their reverses (Štrumbelj and Kononenko, 2010). The fewer rows there are,
    the more orders are used. The contributions sum exactly to the difference, and are exact if
    columns interact only in pairs. `score` may be any model's, and receives the rows tiled, once
    for each order.
    """
    column_count, rng = column_ids.max() + 1, np.random.default_rng(0)
    row_count = max(1, len(rows))
    max_pair_count = max_pair_count or max(BATCH_PAIR_COUNT, SINGLE_ROW_PAIR_COUNT // row_count)
    pair_count = np.clip(MAX_SCORED_ROW_COUNT // (2 * column_count * row_count), 1, max_pair_count)
    forward = rng.permuted(np.tile(np.arange(column_count), (pair_count, 1)), axis=1)
    orders = np.vstack([forward, forward[:, ::-1]])
    mixed = np.tile(baseline, (len(orders), len(rows), 1))  # [order, row, feature]
    previous, totals = score(mixed[0]), np.zeros((column_count, len(rows)))
    for columns in orders.T:
        order_indices, features = np.nonzero(column_ids == columns[:, None])
        mixed[order_indices, :, features] = rows.T[features]
        scores = score(mixed.reshape(-1, len(baseline))).reshape(mixed.shape[:2])
        np.add.at(totals, columns, scores - previous)
        previous = scores
    return (totals.T / len(orders)).round(12)
