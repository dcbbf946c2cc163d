"""The Gaussian mechanism, and its cryptographic source of randomness."""

from collections.abc import Mapping
from secrets import token_bytes
from statistics import NormalDist

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.grid import get_grid_spacing


class SecureRandom:
    """Random numbers from AES-256 in counter mode, under a fresh key from the operating system.

    It takes no seed, and cannot be pickled or copied. A forked child must create its own.
    """

    def __init__(self) -> None:
        self._cipher = Cipher(algorithms.AES(token_bytes(32)), modes.CTR(bytes(16))).encryptor()

    def sample_normal(self, size: int) -> np.ndarray:
        """Draw `size` standard normal float64 values, by Marsaglia's polar method.

        The method's uniform inputs have 64 bits.
        """
        parts, remaining_count = [np.empty(0)], size
        while remaining_count > 0:
            pair_count = 2 * remaining_count // 3 + 8  # a fraction of π/4 is accepted
            points = self._sample_words(2 * pair_count, np.int64).reshape(2, -1) + 0.5
            points *= 2.0**-63
            norms = np.einsum("ij,ij->j", points, points)
            points, norms = points.compress(is_inside := norms < 1, axis=1), norms[is_inside]
            points *= np.sqrt(-2 * np.log(norms) / norms)
            parts.append(points.ravel())
            remaining_count -= points.size
        return np.concatenate(parts)[:size]

    def sample_poisson(self, row_count: int, rate: float) -> np.ndarray:
        """Return row indices, each drawn independently with probability `rate` (rounded down).

        A row is taken if a uniform 32-bit word is below `rate`·2³². The word's high byte excludes
        most rows, so its other bits are drawn only for the rest.
        """
        if rate >= 1:
            return np.arange(row_count)
        limit, high_bytes = int(rate * 2**32), self._sample_words(row_count, np.uint8)
        candidates = np.flatnonzero(high_bytes <= limit >> 24)
        words = high_bytes[candidates].astype(np.uint32) << 24
        words |= self._sample_words(len(candidates), np.uint32) >> 8
        return candidates[words < limit]

    def _sample_words(self, count: int, dtype: type[np.integer]) -> np.ndarray:
        return np.frombuffer(self._cipher.update(bytes(count * np.dtype(dtype).itemsize)), dtype)


class GaussianMechanism:
    """The `PrivateRowSums` that makes the releases of one `GaussianDpEvent`, and no more.

    `row_count` is the public number of rows, by which a released sum may be divided.
    """

    def __init__(self, event: GaussianDpEvent, row_count: float) -> None:
        self.event, self.row_count = event, row_count
        self._remaining_count = event.steps
        self._random = SecureRandom()

    @property
    def noise_multiplier(self) -> float:
        return self.event.noise_multiplier

    def sample_rows(self, row_count: int) -> np.ndarray:
        """Draw the row indices of the next release.

        They must stay secret, and must be used for that release only.
        """
        return self._random.sample_poisson(row_count, self.event.sample_rate)

    def release(self, total: np.ndarray, *, sensitivity: float) -> np.ndarray:
        """Add noise to a sum that one row moves by at most `sensitivity` in norm."""
        return self._add_noise(total, self.event.noise_multiplier * sensitivity)

    def select_keys(self, counts: Mapping[str, int]) -> dict[str, float]:
        """Release the common keys of a histogram with private keys, largest noised count first.

        Each row must count towards one key. This is one release, by Gaussian thresholding.
        """
        if not self.event.selection_delta:
            raise RuntimeError(
                "select_keys() needs a mechanism that was reserved with selects=True."
            )
        std_count = -NormalDist().inv_cdf(self.event.selection_delta)
        threshold = 1 + std_count * self.event.noise_multiplier
        exact = np.array(list(counts.values()))
        noised = self._add_noise(exact, self.event.noise_multiplier).tolist()
        passed = [pair for pair in zip(noised, counts, strict=True) if pair[0] > threshold]
        return {key: count for count, key in sorted(passed, reverse=True)}

    def _add_noise(self, total: np.ndarray, noise_std: float) -> np.ndarray:
        """Use up one of the event's steps, and return `total` with noise of `noise_std`.

        The result is rounded to a grid, since the low bits of a floating-point sum show which
        totals it can have come from (Mironov, 2012). The noise is added to the total's offset from
        the grid alone, so its precision does not depend on the total's magnitude.
        """
        if self._remaining_count == 0:
            raise RuntimeError(f"release() was called more than steps={self.event.steps} times.")
        self._remaining_count -= 1
        spacing = get_grid_spacing(noise_std)
        noise = self._random.sample_normal(total.size).reshape(total.shape) * (noise_std / spacing)
        fractions, integers = np.modf(np.divide(total, spacing, dtype=float))
        return (integers + np.rint(fractions + noise)) * spacing + 0.0  # −0.0 becomes 0.0
