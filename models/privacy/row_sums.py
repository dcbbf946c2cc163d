"""The one interface through which a trial learns anything from rows that may be protected."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fairveil.models.privacy.recorder import StepRecorder


class RowSums(Protocol):
    """A source of sums over rows: exact, with Gaussian noise, or replayed from a checkpoint."""

    @property
    def row_count(self) -> float:
        """The public number of rows, by which a released sum may be divided."""

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation divided by the sensitivity. It is 0 for exact sums."""

    def release(self, total: np.ndarray, *, sensitivity: float) -> np.ndarray:
        """Release a sum.

        Args:
            total: The exact sum over the rows.
            sensitivity: The largest Euclidean norm by which one row can move `total`.

        Returns:
            An array of the same shape, which may be published.

        Raises:
            RuntimeError: If more releases are made than were reserved.
        """


class PrivateRowSums(RowSums, Protocol):
    """The further operations that only algorithms written for differential privacy need."""

    def sample_rows(self, row_count: int) -> np.ndarray:
        """Draw the secret Poisson sample of the next release.

        Args:
            row_count: The number of rows to draw from.

        Returns:
            The indices of the sampled rows.
        """

    def select_keys(self, counts: Mapping[str, int]) -> dict[str, float]:
        """Release the common keys of a histogram whose keys are private.

        Args:
            counts: The number of rows with each key. Each row counts towards one key.

        Returns:
            The noised counts of the keys that passed the threshold, the largest first.

        Raises:
            RuntimeError: If the releases were not reserved with `selects`.
        """


@dataclass(frozen=True)
class ExactSums:
    """The `RowSums` of rows that need no protection."""

    row_count: float
    noise_multiplier: float = 0.0

    def release(self, total: np.ndarray, *, sensitivity: float) -> np.ndarray:
        return total


@dataclass(frozen=True)
class ReplayedSums:
    """A wrapper that stores each release of `inner` in `recorder`.

    A resumed fit reads the stored releases, so that none is made twice.
    """

    inner: RowSums
    recorder: StepRecorder

    @property
    def row_count(self) -> float:
        return self.inner.row_count

    @property
    def noise_multiplier(self) -> float:
        return self.inner.noise_multiplier

    def release(self, total: np.ndarray, *, sensitivity: float) -> np.ndarray:
        (released,) = self.recorder.load_or_compute(
            lambda: [self.inner.release(total, sensitivity=sensitivity)]
        )
        return released
