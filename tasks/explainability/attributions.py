"""Scale attention maps, and compare the groups' explanations (Franco et al., Section 5.5)."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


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
