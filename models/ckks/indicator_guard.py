"""Mask a sum by group with noise, unless the attribute owner's indicators are 0 or 1.

An indicator of 10⁶ in one person's slot would lift that person's row above the noise, and the
server cannot decrypt it to check. So it computes, under encryption, v = Σ r·g·(g − 1) over every
indicator g and each person's total of them, with secret normal numbers r. Then it adds v times a
second, large noise to the reply. For valid indicators v is CKKS error, and it adds very little.

This is a mitigation and no proof. It uses the key holder's evaluation keys, and its arithmetic is
modulo the ciphertexts' primes, where g·(g − 1) has further roots.
"""

from collections.abc import Sequence

import numpy as np

from fairveil.models.ckks.counting import read_indicators
from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.messages import Reply
from fairveil.models.ckks.moment_sums import add_ciphertexts
from fairveil.models.ckks.noise import sample_complex_normal, sample_packed_noise
from fairveil.models.ckks.parameters import (
    FRESH_LEVEL,
    GROUP_SCALE,
    HIDDEN_LEVEL,
    PRIMES,
    SLOT_COUNT,
)
from fairveil.models.ckks.public_keys import PublicKey
from fairveil.models.ckks.ring import MODULI, center_residues
from fairveil.models.ckks.serialization import parse_ciphertexts, serialize_ciphertext
from fairveil.models.ckks.shards import BlockSource

# With valid indicators, the added noise is about this fraction of the reply's own.
VALID_NOISE_FRACTION = 0.03
_SLOT_ERROR = 2e-6  # in g·(g − 1), for a valid indicator g
_WEIGHT_SCALE = 2.0**30  # of the numbers r
_NAME = "the check of the groups"


def mask_invalid_indicators(
    evaluator: Evaluator,
    public_key: PublicKey,
    sources: Sequence[BlockSource],
    reply: bytes,
    scaled_std: float,
) -> bytes:
    """Add the conditional noise to `reply`, a sum over `sources` whose lanes get `scaled_std`."""
    encrypt, total, term_count = public_key.create_encryptor(HIDDEN_LEVEL), None, 0

    def encrypt_slots(slots: np.ndarray) -> np.ndarray:
        return parse_ciphertexts(list(map(encrypt, slots)), HIDDEN_LEVEL, _NAME)

    for source in sources:
        if indicators := read_indicators(source):
            residuals = _compute_residuals(evaluator, indicators, source.name)
            weights = encrypt_slots(
                _WEIGHT_SCALE * sample_complex_normal(len(residuals), SLOT_COUNT)
            )
            total = evaluator.multiply_matrices(residuals[None, None], weights[None, None], total)
            term_count += len(residuals)
    if total is None:
        return reply
    violation = evaluator.rotate_and_sum(evaluator.relinearize(total[0, 0]), SLOT_COUNT)
    gain = VALID_NOISE_FRACTION / (_SLOT_ERROR * (2 * term_count * SLOT_COUNT) ** 0.5)
    scale = gain * scaled_std * PRIMES[HIDDEN_LEVEL - 1] / (GROUP_SCALE * _WEIGHT_SCALE)
    sums = Reply.from_bytes(reply, _NAME).ciphertexts
    noise = encrypt_slots(scale * sample_packed_noise(len(sums)))
    products = evaluator.multiply_matrices(noise[None, :, None], violation[None, None])
    masks = evaluator.rescale(evaluator.relinearize(products[0, :, 0]))
    return add_ciphertexts([(_NAME, sums), (_NAME, list(map(serialize_ciphertext, masks)))])


def _compute_residuals(evaluator: Evaluator, indicators: list[bytes], name: str) -> np.ndarray:
    """Return g·(g − 1) at `GROUP_SCALE`, for each of `indicators` and for their total."""
    terms = parse_ciphertexts(indicators, FRESH_LEVEL, name)
    terms = np.concatenate([terms, evaluator.sum(terms)[None]])
    shifted = terms.copy()
    shifted[:, 0] -= GROUP_SCALE  # a constant has the same value in every coefficient of its NTT
    shifted = center_residues(shifted % MODULI[:FRESH_LEVEL, None])
    products = evaluator.multiply_matrices(terms[:, None, None], shifted[:, None, None])
    return evaluator.rescale(evaluator.relinearize(products[:, 0, 0]))
