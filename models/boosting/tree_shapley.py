"""The Shapley values of boosted trees' logits, computed from the trees' leaves.

A leaf is a product of one indicator for each column on its path. Let o be a row's indicators, and p
their means over a background whose columns are independent. A leaf of value v then gives column j

    v·(o_j − p_j)·∫ Π_{k≠j} (q·o_k + (1 − q)·p_k) dq,  over q in [0, 1]  (Owen, 1972).

The integral is by Gauss–Legendre quadrature, which is exact for a path of up to six columns.
"""

import numpy as np

from fairveil.models.boosting.trees import TreeEnsemble, sum_inputs
from fairveil.models.kernels.jit import compile_cached

_NODES = (0.5 - 0.15**0.5, 0.5, 0.5 + 0.15**0.5)
_WEIGHTS = (5 / 18, 8 / 18, 5 / 18)


def attribute_logits(
    ensemble: TreeEnsemble, features: np.ndarray, background: np.ndarray, column_ids: np.ndarray
) -> np.ndarray:
    """Return the Shapley values of the logits of `features`, as float32 [class, column, row].

    `background` holds encoded rows, whose columns are taken as independent. `column_ids` gives each
    feature's column.
    """
    inputs = np.vstack(
        [
            sum_inputs(rows, ensemble.input_weights, ensemble.input_starts)
            for rows in (features, background)
        ]
    )
    nodes, (roots, root_classes) = ensemble.nodes, ensemble.trees.T
    parents, classes = np.full((2, len(nodes)), -1)
    branches = np.flatnonzero(nodes[:, 1])
    parents[nodes[branches, 1:]], classes[roots] = branches[:, None], root_classes
    values = np.zeros((len(ensemble.intercepts), column_ids[-1] + 1, len(features)), np.float32)
    _add_leaf_attributions(
        np.ascontiguousarray(inputs.T),
        np.array(nodes, np.int64, order="C"),
        np.array(ensemble.values, float),
        parents,
        classes,
        column_ids[ensemble.input_starts],
        values,
    )
    return values


@compile_cached(None, fastmath={"reassoc", "contract"})
def _add_leaf_attributions(
    inputs: np.ndarray,
    nodes: np.ndarray,
    node_values: np.ndarray,
    parents: np.ndarray,
    classes: np.ndarray,
    input_columns: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each leaf's attributions to `out`. Every inner loop is over rows, and is vectorized.

    `inputs` is [input, row], with the background's rows after those of `out`. `classes` has the
    class of each root, and -1 for any other node.
    """
    _, column_count, row_count = out.shape
    indicators = np.empty((column_count, inputs.shape[1]), np.float32)
    products = np.empty((len(_NODES), row_count), np.float32)
    path_columns, means = np.empty(column_count, np.int64), np.empty(column_count)
    first, second, third = products[0], products[1], products[2]
    for leaf in range(len(nodes)):
        if nodes[leaf, 1]:
            continue
        node, path_size = _trace_path(
            leaf, inputs, nodes, node_values, parents, input_columns, path_columns, indicators
        )
        if classes[node] < 0:
            continue
        for index in range(len(_NODES)):
            products[index] = _WEIGHTS[index] * node_values[leaf]
        for slot in range(path_size):
            indicator, total = indicators[slot], np.float32(0)
            background = indicator[row_count:]
            for row in range(len(background)):
                total += background[row]
            means[slot] = total / len(background)
            for index in range(len(_NODES)):
                slope, product = np.float32(_NODES[index]), products[index]
                offset = np.float32((1 - _NODES[index]) * means[slot])
                for row in range(row_count):
                    product[row] *= slope * indicator[row] + offset
        for slot in range(path_size):
            indicator, totals = indicators[slot], out[classes[node], path_columns[slot]]
            a0, b0 = _compute_coefficients(_NODES[0], means[slot])
            a1, b1 = _compute_coefficients(_NODES[1], means[slot])
            a2, b2 = _compute_coefficients(_NODES[2], means[slot])
            for row in range(row_count):
                x, y, z = first[row], second[row], third[row]
                inside, outside = a0 * x + a1 * y + a2 * z, b0 * x + b1 * y + b2 * z
                totals[row] += inside if indicator[row] else outside


@compile_cached(None)
def _trace_path(
    leaf: int,
    inputs: np.ndarray,
    nodes: np.ndarray,
    node_values: np.ndarray,
    parents: np.ndarray,
    input_columns: np.ndarray,
    path_columns: np.ndarray,
    indicators: np.ndarray,
) -> tuple[int, int]:
    """Return the root of `leaf`, and the number of distinct columns on the path between them.

    Those columns are written to `path_columns`, and `indicators` [slot, row] gets 1 where a row
    passes all of the path's splits on the column in that slot.
    """
    node, path_size = leaf, 0
    while parents[node] >= 0:
        parent = parents[node]
        column, slot = input_columns[nodes[parent, 0]], 0
        while slot < path_size and path_columns[slot] != column:
            slot += 1
        indicator, values = indicators[slot], inputs[nodes[parent, 0]]
        if slot == path_size:
            path_columns[slot] = column
            path_size += 1
            indicator[:] = 1
        threshold, is_right = node_values[parent], nodes[parent, 2] == node
        for row in range(len(values)):
            indicator[row] *= np.float32((values[row] > threshold) == is_right)
        node = parent
    return node, path_size


@compile_cached(None, inline="always")
def _compute_coefficients(q: float, p: float) -> tuple[np.float32, np.float32]:
    """Return (o − p) / (q·o + (1 − q)·p) for o = 1 and for o = 0."""
    return np.float32((1 - p) / (q + (1 - q) * p)), np.float32(-1 / (1 - q))
