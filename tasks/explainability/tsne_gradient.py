"""The exact gradient of t-SNE's objective in two dimensions, as an objective for openTSNE.

For the few thousand points that are drawn, all pairs on vector instructions take less time than a
Barnes-Hut tree.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from fairveil.models.kernels.jit import compile_cached


def compute_kl_gradient(
    embedding: np.ndarray, affinities: csr_matrix, **_: Any
) -> tuple[float, np.ndarray]:
    """Return NaN for the unused objective, and the gradient of KL(P‖Q) divided by 4.

    That scale is openTSNE's convention.
    """
    affinities.sort_indices()  # in place, and only the first time
    x, y = np.ascontiguousarray(np.asarray(embedding).T, np.float32)
    attraction, repulsion = np.zeros((2, 2, len(x)), np.float32)
    _add_attraction(x, y, affinities.indptr, affinities.indices, affinities.data, *attraction)
    kernel_sum = _add_repulsion(x, y, *repulsion)
    return np.nan, np.ascontiguousarray((attraction - repulsion / kernel_sum).T, float)


@compile_cached("(f4[::1], f4[::1], i4[::1], i4[::1], f8[::1], f4[::1], f4[::1])")
def _add_attraction(
    x: np.ndarray,
    y: np.ndarray,
    row_starts: np.ndarray,
    neighbors: np.ndarray,
    affinities: np.ndarray,
    force_x: np.ndarray,
    force_y: np.ndarray,
) -> None:
    """Accumulate the attractive forces in `force_x` and `force_y`, visiting each edge once.

    The CSR matrix of `affinities` must be symmetric, and each row's `neighbors` must be sorted.
    """
    # Not vectorized: gather instructions are slower than scalar loads on many processors.
    for i in range(len(x)):
        own_x, own_y = x[i], y[i]
        total_x = total_y = np.float32(0)
        for edge in range(np.uint64(row_starts[i]), np.uint64(row_starts[i + 1])):
            j = np.uint32(neighbors[edge])
            if j >= i:
                break
            dx, dy = own_x - x[j], own_y - y[j]
            weight = np.float32(affinities[edge]) / (np.float32(1) + dx * dx + dy * dy)
            total_x, total_y = total_x + weight * dx, total_y + weight * dy
            force_x[j] -= weight * dx
            force_y[j] -= weight * dy
        force_x[i], force_y[i] = total_x, total_y


@compile_cached("(f4[::1], f4[::1], f4[::1], f4[::1])", fastmath={"reassoc", "contract"})
def _add_repulsion(x: np.ndarray, y: np.ndarray, force_x: np.ndarray, force_y: np.ndarray) -> float:
    """Accumulate the repulsive forces in `force_x` and `force_y`, visiting each pair once.

    Returns the sum of the Student kernel over the ordered pairs.
    """
    kernel_sum = 0.0
    for i in range(len(x)):
        own_x, own_y = x[i], y[i]
        total_x = total_y = row_sum = np.float32(0)
        for j in range(np.uint64(i)):  # a check for negative indices would not vectorize
            dx, dy = own_x - x[j], own_y - y[j]
            kernel = np.float32(1) / (np.float32(1) + dx * dx + dy * dy)
            weight, row_sum = kernel * kernel, row_sum + kernel
            total_x, total_y = total_x + weight * dx, total_y + weight * dy
            force_x[j] -= weight * dx
            force_y[j] -= weight * dy
        force_x[i], force_y[i] = total_x, total_y
        kernel_sum += 2 * float(row_sum)
    return kernel_sum
