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

from fairveil.models.ckks.parameters import DEGREE

# A NumPy array or a PyTorch tensor. Any axis may be strided but the last, the coefficients.
type Array = Any

ROUNDING_OFFSET = 1.5 * 2.0**52  # adding and subtracting it rounds a value below 2^51
ACCUMULATOR_OFFSET = 1.5 * 2.0**100
# A term adds at most 2^47 to `low`, which must stay below 2^53 with a few residues added to it.
# Karatsuba's terms are below 2^92, and key switching adds 4 terms below 2^96, so `high` stays
# within 2^99 of its offset and keeps its spacing.
MAX_TERM_COUNT = 56
# Products work on tiles of a polynomial, so that stored rows can be laid out tile by tile.
TILE_LENGTH = 128
TILE_COUNT = DEGREE // TILE_LENGTH
MAX_SHIFT = 32  # the coefficients by which `multiply_shifted` may read past a polynomial's end


class Backend(Protocol):
    """The arithmetic of one device.

    Shapes leave out the axis of the coefficients. A tiled array has two such axes, of `TILE_COUNT`
    and `TILE_LENGTH`. A `prime` axis starts at prime 0 unless stated otherwise.

    Attributes:
        thread_count: The number of tasks that run at the same time.
        task_size: The ciphertexts of one task: few enough for the cache, or enough to fill a GPU.
        pass_size: The blocks of one forward pass. Each takes about 30 MB of intermediate results.
        shard_size: The blocks whose gradient terms are summed in one matrix product.
        row_memory_bytes: The memory that stored rows may take. The rest are streamed from disk.
    """

    thread_count: int
    task_size: int
    pass_size: int
    shard_size: int
    row_memory_bytes: int

    def allocate(self, shape: Sequence[int]) -> Array:
        """Return an uninitialized float64 array."""

    def upload(self, values: np.ndarray) -> Array:
        """Return `values` as an array on the device, which may share their memory."""

    def upload_key(self, key: np.ndarray) -> Array:
        """Return a switching key [digit, 2, prime] in the form that `multiply_key` takes."""

    def download(self, values: Array) -> np.ndarray:
        """Return `values` as a NumPy array, which may share their memory."""

    def run_tasks(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Run independent tasks, in any order. Within a task, it runs them in turn."""

    def inverse_ntt(self, values: Array, first_prime: int, *, centered: bool) -> Array:
        """Return the coefficients of [batch, polynomial, prime], in (-q/2, q/2) or in [0, q)."""

    def multiply_key(
        self, digits: Array, values: Array, key: Array, out: Array, addend_count: int
    ) -> None:
        """Write Σ NTT(digit)·key to `out` [batch, 2, prime], which ends in the special prime.

        `digits` [batch, prime] are the coefficients of `values`, and `key` is from `upload_key`.
        The first `addend_count` polynomials of `out` are added to, and not overwritten.
        """

    def divide_exactly(
        self, values: Array, remainders: Array, divisor_index: int, addend: Array, out: Array
    ) -> None:
        """Compute out = (values - NTT(remainders)) / the prime at `divisor_index` + addend.

        `remainders` is [batch, polynomial, 1] and the others are [batch, polynomial, prime].
        `addend` may have fewer polynomials, and is then added to the first ones.
        """

    def multiply_matrices(self, left: Array, right: Array, out: Array, *, accumulate: bool) -> None:
        """Compute out[g, i, j] = Σ left[g, i, k]·right[g, j, k], over at most `MAX_TERM_COUNT` k.

        Entries are tiled ciphertexts [polynomial, prime]: of 2 polynomials, and in `out` of 3.
        """

    def multiply_shifted(self, left: Array, right: Array, shift: int, out: Array) -> None:
        """Compute out[j, i] = Σ left[i, k]·(right[k] from coefficient j·`shift` on), over all k.

        `left` is tiled, and `right` has `MAX_SHIFT` further coefficients. An entry of `out` has
        the four products of their polynomials: (0, 0), (1, 0), (0, 1) and (1, 1).
        """

    def combine(
        self, left: Array, left_factor: Array, right: Array, right_factor: Array, out: Array
    ) -> None:
        """Compute out = left·left_factor + right·right_factor. `out` may be an operand.

        The factors are [prime], and the others [batch, polynomial, prime].
        """

    def permute(self, values: Array, indices: Array) -> Array:
        """Gather along the coefficients of `values` [batch, polynomial, prime]."""
