"""The primitives that a device provides, and the limits within which they are exact.

Residues are float64 integers, and no operation rounds a result. A fused multiply-add gives the
rounding error of a product, so with r = 1/q:

    high = a·b;  a·b ≡ fma(-rint(high·r), q, high) + fma(a, b, -high)  (mod q)

A sum of products needs no reduction between terms. `high` starts at `ACCUMULATOR_OFFSET`, where
float64 has a spacing of 2^48, and `low` collects what each addition rounds away:

    next = fma(a, b, high);  low += fma(a, b, high - next);  high = next
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

# A NumPy array or a PyTorch tensor. Any axis may be strided but the last, the coefficients.
type Array = Any

ROUNDING_OFFSET = 1.5 * 2.0**52  # adding and subtracting it rounds a value below 2^51
ACCUMULATOR_OFFSET = 1.5 * 2.0**100
# A term adds at most 2^47 to `low`, which must stay below 2^53 with a few residues added to it.
# Karatsuba's terms are below 2^92, and key switching adds 4 terms below 2^96, so `high` stays
# within 2^99 of its offset and keeps its spacing.
MAX_TERM_COUNT = 56


class Backend(Protocol):
    """Shapes leave out the last axis. A `prime` axis starts at prime 0 unless stated otherwise."""

    # How many ciphertexts one task should hold: few enough for the cache, or enough to fill a GPU.
    task_size: int
    # How many blocks to evaluate at once. Each takes about 30 MB of intermediate results.
    shard_size: int
    # How much of the device's memory the stored rows may take. The rest are streamed from disk.
    row_memory_bytes: int

    def allocate(self, shape: Sequence[int]) -> Array:
        """An uninitialized float64 array."""

    def upload(self, values: np.ndarray) -> Array: ...

    def download(self, values: Array) -> np.ndarray: ...

    def run_tasks(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Run independent tasks, in any order. A task must not call this method."""

    def inverse_ntt(self, values: Array, first_prime: int, *, centered: bool) -> Array:
        """The coefficients of `values` [batch, polynomial, prime], in (-q/2, q/2) or in [0, q)."""

    def multiply_key(self, digits: Array, values: Array, key: Array) -> Array:
        """Σ NTT(digit)·key over the digits, as [batch, 2, prime] with the special prime appended.

        `digits` [batch, prime] are the coefficients of `values`, and `key` is [digit, 2, prime].
        """

    def divide_exactly(
        self, values: Array, remainders: Array, divisor_index: int, addend: Array, out: Array
    ) -> None:
        """out = (values - NTT(remainders)) / the prime at `divisor_index` + addend.

        `remainders` is [batch, polynomial, 1] and the others are [batch, polynomial, prime].
        `addend` may have fewer polynomials, and is then added to the first ones.
        """

    def multiply_matrices(self, left: Array, right: Array, out: Array, *, accumulate: bool) -> None:
        """out[g, i, j] = Σ left[g, i, k]·right[g, j, k] over at most `MAX_TERM_COUNT` terms k.

        Entries are ciphertexts [polynomial, prime]: of 2 polynomials, and in `out` of 3.
        """

    def combine(
        self, left: Array, left_factor: Array, right: Array, right_factor: Array, out: Array
    ) -> None:
        """out = left·left_factor + right·right_factor, elementwise. `out` may be an operand.

        The factors are [prime], and the others [batch, polynomial, prime].
        """

    def permute(self, values: Array, indices: Array) -> Array:
        """Gather along the coefficients of `values` [batch, polynomial, prime]."""
