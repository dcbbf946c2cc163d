"""The key holder's side of a reply: supply its noise's scales, validate it, and decrypt it."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.messages import Reply
from fairveil.models.ckks.packing import MAX_PACKING_FACTOR, unpack_slots
from fairveil.models.ckks.parameters import (
    COUNT_SCALE,
    HIDDEN_LEVEL,
    MOMENT_SCALE,
    NOISE_SCALE,
    PRIMES,
    SLOT_COUNT,
    SUM_LEVEL,
)
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.ckks.serialization import parse_ciphertexts
from fairveil.models.quadratic.weights import HIDDEN_SIZE

_REPLY_NAME = "the workers' reply"


def encrypt_noise_scales(secret_key: SecretKey, stds: Sequence[float]) -> list[bytes]:
    """Encrypt each of `stds` in every slot, for `NoiseAdder.add_noise`.

    Each is a standard deviation of the noise in a sum's real and imaginary part, multiplied by the
    sum's scale.
    """
    slots = np.outer(stds, np.full(SLOT_COUNT, PRIMES[HIDDEN_LEVEL - 1] / NOISE_SCALE))
    return list(map(secret_key.create_encryptor(HIDDEN_LEVEL), slots))


def decrypt_sums(secret_key: SecretKey, reply: bytes, count: int) -> np.ndarray:
    """Decrypt the `count` packed sums of a `Reply`, and return them as [count, lane]."""
    slots = decrypt_slots(secret_key, reply, ceil(count / MAX_PACKING_FACTOR), SUM_LEVEL)
    return unpack_slots(slots)[:count]


def decrypt_section(secret_key: SecretKey, reply: bytes, value_count: int) -> np.ndarray:
    """Decrypt a sum of the results of `encrypt_section`, which have `value_count` values each."""
    sums = decrypt_sums(secret_key, reply, ceil(value_count / HIDDEN_SIZE))
    return sums.ravel()[:value_count] / MOMENT_SCALE


def decrypt_lane_means(secret_key: SecretKey, reply: bytes, count: int) -> np.ndarray:
    """Decrypt the `count` sums of a `GroupCounter`, each as the mean of its lanes."""
    return decrypt_sums(secret_key, reply, count).mean(axis=1) / COUNT_SCALE


def decrypt_slots(secret_key: SecretKey, reply: bytes, count: int, level: int) -> np.ndarray:
    """Decrypt a `Reply`, and return its slots as [ciphertext, slot].

    Raises:
        MalformedDataError: Unless `reply` has `count` ciphertexts at `level`.
    """
    ciphertexts = Reply.from_bytes(reply, _REPLY_NAME).ciphertexts
    if len(ciphertexts) != count:
        reason = f"it has {len(ciphertexts)} ciphertexts in place of {count}"
        raise MalformedDataError.describe(_REPLY_NAME, reason)
    parse_ciphertexts(ciphertexts, level, _REPLY_NAME)
    return secret_key.decrypt(ciphertexts, _REPLY_NAME)


def split_complex(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag])
