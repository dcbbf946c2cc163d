"""The release of each stratum's second moments Σ x·xᵀ under differential privacy."""

import numpy as np

from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.target import BINARY_TARGET, Target

# The fractions of a row's squared norm in the release. It adds x·xᵀ to the second moments of all
# rows, and x to the sum of all rows, to their sum with the label's code, and to its stratum's.
SECOND_FRACTION, TOTAL_FRACTION, LABEL_FRACTION, STRATUM_FRACTION = 0.45, 0.1, 0.25, 0.2


def release_moments(
    moments: np.ndarray,
    constant: float,
    row_count: int | None,
    row_sums: RowSums,
    sensitivity: float = 1,
    target: Target = BINARY_TARGET,
) -> np.ndarray:
    """Make one release of the moments of rows that have a norm of at most 1 and end in `constant`.

    The strata get their own sizes and means, and share one covariance, which spares much noise.
    `row_count` is None if some rows may be null, so that the number of the others is not public.

    Every column of the design has the same norm. A row adds one column or, for an amount, a convex
    combination of two, so it moves the release by at most 1 for every `target`.
    """
    stratum_count, width, _ = moments.shape
    labels, _ = target.split_stratum_ids(np.arange(stratum_count))
    design = np.vstack(
        [
            np.full(stratum_count, TOTAL_FRACTION**0.5),
            _build_label_codes(target.class_count)[:, labels] * LABEL_FRACTION**0.5,
            np.eye(stratum_count) * STRATUM_FRACTION**0.5,
        ]
    )
    exact = np.vstack(
        [SECOND_FRACTION**0.5 * moments.sum(axis=0), design @ moments[:, -1] / constant]
    )
    noised = row_sums.release(exact, sensitivity=sensitivity)
    total = (noised[:width] + noised[:width].T) / 2 / SECOND_FRACTION**0.5
    return impose_shared_covariance(
        total, np.linalg.pinv(design) @ noised[width:], constant, row_count
    )


def impose_shared_covariance(
    total: np.ndarray, sums: np.ndarray, constant: float, row_count: int | None
) -> np.ndarray:
    """Return the strata's moments, from all rows' Σ x·xᵀ and each stratum's Σ x. It edits both."""
    sizes = (sums[:, -1] / constant).clip(1)
    if row_count:
        sizes *= row_count / sizes.sum()
    sums[:, -1] = constant * sizes
    total[-1] = total[:, -1] = constant * sums.sum(axis=0)
    moments = sums[:, :, None] * sums[:, None]  # updated in place, as there may be 128 strata
    moments /= sizes[:, None, None]
    within = total - moments.sum(axis=0)
    for stratum, fraction in zip(moments, sizes / sizes.sum(), strict=True):
        stratum += within * fraction
    return moments


def get_entry_noise_std(noise_std: float) -> float:
    """Return the noise in an entry of all rows' second moments, given that of the release."""
    return noise_std / (2 * SECOND_FRACTION) ** 0.5


def _build_label_codes(class_count: int) -> np.ndarray:
    """Return a unit vector for each class, as [entry, class]: the vertices of a regular simplex."""
    if class_count == 2:
        return np.array([[-1, 1]])
    return (np.eye(class_count) - 1 / class_count) * (class_count / (class_count - 1)) ** 0.5
