"""Pack many periodic slot vectors into one ciphertext, at one rotation each, and unpack them.

The monomial m = X^(2048/step) changes sign under a rotation by `step`. So two vectors a and b of
period `step` fit in a + m·b, of twice the period, and one rotation separates them again (Chen,
Dai, Kim and Song's PackLWEs). Weights travel to the workers this way, and sums travel back.

While workers pack sums, the rotations by 16, 32, … 2048 also add up a whole subgroup of the slots.
Every slot then holds sums over all rows, and no partial sum is left to decrypt.
"""

from functools import cache
from math import ceil

import numpy as np

from fairveil.models.ckks.backends.base import Array
from fairveil.models.ckks.evaluator import NEGATION, Evaluator
from fairveil.models.ckks.parameters import DEGREE, SLOT_COUNT, get_galois_element
from fairveil.models.quadratic.weights import HIDDEN_SIZE

MAX_PACKING_FACTOR = SLOT_COUNT // HIDDEN_SIZE
_SUBTREE_SIZE = 8  # the ciphertexts that one task packs


def get_packing_steps(packing_factor: int = MAX_PACKING_FACTOR) -> list[int]:
    """Return the rotations that pack `packing_factor` vectors, a power of two, together."""
    return [HIDDEN_SIZE << level for level in range(packing_factor.bit_length() - 1)]


def pack_slots(vectors: np.ndarray, packing_factor: int) -> np.ndarray:
    """Pack `vectors` [count, 16] into the slots [ciphertext, slot] to encrypt."""
    vectors = np.pad(vectors, [(0, -len(vectors) % packing_factor), (0, 0)])
    for step in get_packing_steps(packing_factor):
        even, odd = vectors[::2], vectors[1::2] * _get_monomial_slots(step)
        vectors = np.hstack([even + odd, even - odd]) / 2
    return np.tile(vectors, SLOT_COUNT // vectors.shape[1])


def unpack_ciphertexts(
    evaluator: Evaluator, packed: Array, packing_factor: int, count: int
) -> Array:
    """Return the first `count` vectors of `pack_slots`, each repeated along its own ciphertext."""
    for step in reversed(get_packing_steps(packing_factor)):
        rotated, inverse = evaluator.rotate(packed, step), -_get_monomial_exponent(step)
        pairs = evaluator.backend.allocate((len(packed), 2, *packed.shape[1:]))
        evaluator.add(packed, rotated, out=pairs[:, 0])
        evaluator.add(packed, rotated, (inverse, inverse + NEGATION), out=pairs[:, 1])
        packed = pairs.reshape(-1, *packed.shape[1:])[: -(-count * HIDDEN_SIZE // step)]
    return packed


def sum_and_pack_ciphertexts(evaluator: Evaluator, ciphertexts: Array) -> Array:
    """Add the slots of each ciphertext that are equal modulo 16, and pack the sums."""
    first_steps = get_packing_steps(_SUBTREE_SIZE)
    roots = evaluator.backend.allocate(
        (ceil(len(ciphertexts) / _SUBTREE_SIZE), *ciphertexts.shape[1:])
    )

    def merge_subtrees(trees: slice) -> None:
        leaves = ciphertexts[trees.start * _SUBTREE_SIZE : trees.stop * _SUBTREE_SIZE]
        roots[trees] = _merge_pairs(evaluator, leaves, first_steps)

    evaluator.run_on_slices(merge_subtrees, len(roots), _SUBTREE_SIZE)
    return _merge_pairs(evaluator, roots, get_packing_steps()[len(first_steps) :])


def _merge_pairs(evaluator: Evaluator, ciphertexts: Array, steps: list[int]) -> Array:
    for step in steps:
        even, odd, exponent = ciphertexts[::2], ciphertexts[1::2], _get_monomial_exponent(step)
        plus, minus = evaluator.backend.allocate((2, *even.shape))
        paired = len(odd)
        evaluator.add(even[:paired], odd, (0, exponent), out=plus[:paired])
        evaluator.add(even[:paired], odd, (0, exponent + NEGATION), out=minus[:paired])
        plus[paired:] = minus[paired:] = even[paired:]
        ciphertexts = evaluator.add(plus, evaluator.rotate(minus, step), out=plus)
    return ciphertexts


def unpack_slots(slots: np.ndarray) -> np.ndarray:
    """Unpack decrypted slots [ciphertext, slot] into the sums [count, 16], followed by zeros."""
    for step in reversed(get_packing_steps()):
        first, second = slots[:, :step], slots[:, step:]
        halves = [(first + second) / 2, (first - second) / (2 * _get_monomial_slots(step))]
        slots = np.stack(halves, axis=1).reshape(-1, step)
    return slots


def _get_monomial_exponent(step: int) -> int:
    return SLOT_COUNT // (2 * step)


@cache
def _get_monomial_slots(step: int) -> np.ndarray:
    """Return the monomial's first `step` slots. The next `step` are their negation."""
    elements = np.array([get_galois_element(slot) for slot in range(step)])
    return np.exp(1j * np.pi * (elements * _get_monomial_exponent(step) % (2 * DEGREE)) / DEGREE)
