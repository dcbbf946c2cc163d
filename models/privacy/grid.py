"""The grid to which noised sums are rounded, so that their low bits leak nothing."""

import math

import numpy as np

GRID_BITS = 12  # the spacing is about 2⁻¹² of the noise's standard deviation


def get_grid_spacing(noise_std: float) -> float:
    """Return the power of two to whose multiples a release with this noise is rounded."""
    return 2.0 ** (round(math.log2(noise_std)) - GRID_BITS)


def round_to_grid(noised: np.ndarray, noise_std: float) -> np.ndarray:
    """Round sums to which the cluster has added noise of `noise_std` under encryption."""
    spacing = get_grid_spacing(noise_std)
    return np.rint(noised / spacing) * spacing + 0.0
