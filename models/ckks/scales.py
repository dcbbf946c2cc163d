"""The key holder's scales, which keep every sum within the modulus, and its encrypted weights."""

from math import ceil

import numpy as np

from fairveil.models.ckks.packing import pack_slots
from fairveil.models.ckks.parameters import FRESH_LEVEL, HIDDEN_LEVEL, PRIMES, ROW_SCALE
from fairveil.models.ckks.secret_key import SecretKey

_NOISE_STD_COUNT = 10  # the ciphertexts leave room for noise of this many standard deviations


def compute_sum_scale(scale: float) -> float:
    """Return the scale of Σ value·x, for a value that had `scale` before its rescaling."""
    return scale / PRIMES[HIDDEN_LEVEL - 1] * ROW_SCALE


def compute_max_term(row_count: int) -> float:
    """Return the largest scaled value·x for a sum over `row_count` rows, with a margin of 2."""
    return PRIMES[0] * PRIMES[1] / 4 / row_count / compute_sum_scale(1)


def count_noise_rows(noise_std: float) -> int:
    """Count the rows of magnitude 1 that take as much of a ciphertext's range as this noise."""
    return ceil(_NOISE_STD_COUNT * noise_std)


def encrypt_weights(secret_key: SecretKey, weights: np.ndarray, packing_factor: int) -> list[bytes]:
    """Encrypt [feature, hidden unit] so that z, once rescaled, has the scale of `weights`."""
    slots = pack_slots(weights * PRIMES[FRESH_LEVEL - 1] / ROW_SCALE, packing_factor)
    return list(map(secret_key.create_encryptor(), slots))
