"""Numba kernels for the primitives of `Backend`. They check no shapes and hold no GIL.

Values grow between reductions. `_multiply` takes |a| < 2^52, which is 8 times the largest prime,
and a reduced `b`, and returns at most (1/2 + |a|/2^53)·q. The NTTs reduce just often enough for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import boolean, float64, int32, intp, njit, types

from fairveil.models.ckks.backends.base import (
    ACCUMULATOR_OFFSET,
    MAX_SHIFT,
    MAX_TERM_COUNT,
    ROUNDING_OFFSET,
    TILE_LENGTH,
)
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, SPECIAL_PRIME_INDEX
from fairveil.models.ckks.ring import MODULI
from fairveil.models.kernels.jit import compile_cached
from fairveil.models.kernels.simd import (
    LANE_COUNT,
    Pointer,
    Vector,
    broadcast,
    deinterleave,
    fma,
    get_pointer,
    interleave,
    load,
    load_repeated,
    prefetch,
    rint,
    store,
    transpose_blocks,
)

HALF = DEGREE // 2
PAIR = 2 * LANE_COUNT
KEY_PREFETCH_DISTANCE = 1024
# An odd number of cache lines, so that the terms' tiles fall into different cache sets.
PACKED_LENGTH = TILE_LENGTH + MAX_SHIFT + LANE_COUNT
type Modulus = tuple[Vector, Vector]  # -q and 1/q
type Accumulator = tuple[Vector, Vector]  # high and low

_subroutine = partial(njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_inline = _subroutine(forceinline=True)


def _compile_kernel(*parameters: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile for these parameter types. An integer stands for a float64 array of that rank."""
    return compile_cached(
        tuple(types.Array(float64, p, "A") if isinstance(p, int) else p for p in parameters)
    )


@_inline
def _load_modulus(prime: int) -> Modulus:
    return broadcast(-MODULI[prime]), broadcast(1 / MODULI[prime])


@_inline
def _reduce(a: Vector, modulus: Modulus) -> Vector:
    """Reduce `a` to below q/2 + 1 in magnitude, and to below q/2 if |a| < 2·q."""
    offset = broadcast(ROUNDING_OFFSET)
    return fma(fma(a, modulus[1], offset) - offset, modulus[0], a)


@_inline
def _multiply(a: Vector, b: Vector, modulus: Modulus) -> Vector:
    high = a * b
    return _reduce(high, modulus) + fma(a, b, broadcast(-0.0) - high)


@_inline
def _create_accumulator() -> Accumulator:
    return broadcast(ACCUMULATOR_OFFSET), broadcast(0.0)


@_inline
def _accumulate(total: Accumulator, a: Vector, b: Vector) -> Accumulator:
    high = fma(a, b, total[0])
    return high, total[1] + fma(a, b, total[0] - high)


@_inline
def _collapse(total: Accumulator, modulus: Modulus) -> Vector:
    """Return the sum as a value below 2^53. Its quotient is too large for `_reduce`."""
    high = total[0] - broadcast(ACCUMULATOR_OFFSET)
    return fma(rint(high * modulus[1]), modulus[0], high) + total[1]


@_inline
def _butterfly(a: Vector, b: Vector, twiddle: Vector, modulus: Modulus) -> tuple[Vector, Vector]:
    product = _multiply(b, twiddle, modulus)
    return a + product, a - product


@_inline
def _inverse_butterfly(
    a: Vector, b: Vector, twiddle: Vector, modulus: Modulus
) -> tuple[Vector, Vector]:
    return a + b, _multiply(a - b, twiddle, modulus)


@_inline
def _load_pair(values: Pointer, index: int, stride: int) -> tuple[Vector, Vector]:
    return load(values, index), load(values, index + stride)


@_inline
def _store_pair(values: Pointer, index: int, stride: int, pair: tuple[Vector, Vector]) -> None:
    store(values, index, pair[0])
    store(values, index + stride, pair[1])


@_subroutine
def _forward_ntt(source: Pointer, target: Pointer, twiddles: Pointer, prime: int) -> None:
    """Transform by Cooley-Tukey, from coefficients below 2^49 to reduced values.

    After the first stage each half fits the L1 cache. Eight stages run as four radix-4 passes. The
    last four combine the lanes of two vectors, which `transpose_blocks` pairs up in turn.
    """
    modulus, root = _load_modulus(prime), broadcast(twiddles[1])
    for i in range(0, HALF, LANE_COUNT):
        a, b = _load_pair(source, i, HALF)
        _store_pair(target, i, HALF, _butterfly(a, b, root, modulus))
    for first in range(0, DEGREE, HALF):
        span = HALF
        while span > PAIR:
            stride, node = span // 4, (DEGREE + first) // span
            for start in range(first, first + HALF, span):
                root = broadcast(twiddles[node])
                left, right = broadcast(twiddles[2 * node]), broadcast(twiddles[2 * node + 1])
                for i in range(start, start + stride, LANE_COUNT):
                    a, b = _load_pair(target, i, stride)
                    c, d = _load_pair(target, i + 2 * stride, stride)
                    a, c = _butterfly(a, c, root, modulus)
                    b, d = _butterfly(b, d, root, modulus)
                    _store_pair(target, i, stride, _butterfly(a, b, left, modulus))
                    _store_pair(target, i + 2 * stride, stride, _butterfly(c, d, right, modulus))
                node += 1
            span = stride
        nodes = range((DEGREE + first) // PAIR, (DEGREE + first + HALF) // PAIR)
        for node in nodes:
            i = node * PAIR - DEGREE
            a, b = _load_pair(target, i, LANE_COUNT)
            a, b = _butterfly(_reduce(a, modulus), b, broadcast(twiddles[node]), modulus)
            _store_pair(target, i, LANE_COUNT, transpose_blocks(a, b, 4))
        for node in nodes:
            i = node * PAIR - DEGREE
            a, b = _load_pair(target, i, LANE_COUNT)
            a, b = _butterfly(a, b, load_repeated(twiddles, 2 * node, 2), modulus)
            _store_pair(target, i, LANE_COUNT, transpose_blocks(a, b, 2))
        for node in nodes:
            i = node * PAIR - DEGREE
            a, b = _load_pair(target, i, LANE_COUNT)
            a, b = _butterfly(a, b, load_repeated(twiddles, 4 * node, 4), modulus)
            _store_pair(target, i, LANE_COUNT, transpose_blocks(a, b, 1))
        for node in nodes:
            i = node * PAIR - DEGREE
            a, b = _load_pair(target, i, LANE_COUNT)
            a, b = _butterfly(a, b, load(twiddles, 8 * node), modulus)
            _store_pair(target, i, LANE_COUNT, interleave(_reduce(a, modulus), _reduce(b, modulus)))


@_subroutine
def _inverse_ntt(
    source: Pointer, target: Pointer, twiddles: Pointer, prime: int, center: float
) -> None:
    """Reverse `_forward_ntt` by Gentleman-Sande, to coefficients within q/2 of `center`."""
    modulus = _load_modulus(prime)
    for first in range(0, DEGREE, HALF):
        nodes = range((DEGREE + first) // PAIR, (DEGREE + first + HALF) // PAIR)
        for node in nodes:
            i = node * PAIR - DEGREE
            a, b = deinterleave(*_load_pair(source, i, LANE_COUNT))
            a, b = _inverse_butterfly(a, b, load(twiddles, 8 * node), modulus)
            a, b = transpose_blocks(a, b, 1)
            a, b = _inverse_butterfly(a, b, load_repeated(twiddles, 4 * node, 4), modulus)
            _store_pair(target, i, LANE_COUNT, (_reduce(a, modulus), b))
        for node in nodes:
            i = node * PAIR - DEGREE
            a, b = _load_pair(target, i, LANE_COUNT)
            a, b = transpose_blocks(a, b, 2)
            a, b = _inverse_butterfly(a, b, load_repeated(twiddles, 2 * node, 2), modulus)
            a, b = transpose_blocks(a, b, 4)
            a, b = _inverse_butterfly(a, b, broadcast(twiddles[node]), modulus)
            _store_pair(target, i, LANE_COUNT, (_reduce(a, modulus), b))
        stride = PAIR
        while stride < HALF:
            span = 4 * stride
            node = (DEGREE + first) // span
            for start in range(first, first + HALF, span):
                root = broadcast(twiddles[node])
                left, right = broadcast(twiddles[2 * node]), broadcast(twiddles[2 * node + 1])
                for i in range(start, start + stride, LANE_COUNT):
                    a, b = _load_pair(target, i, stride)
                    c, d = _load_pair(target, i + 2 * stride, stride)
                    a, b = _inverse_butterfly(a, b, left, modulus)
                    c, d = _inverse_butterfly(c, d, right, modulus)
                    a, c = _inverse_butterfly(a, c, root, modulus)
                    b, d = _inverse_butterfly(b, d, root, modulus)
                    _store_pair(target, i, stride, (_reduce(a, modulus), b))
                    _store_pair(target, i + 2 * stride, stride, (c, d))
                node += 1
            stride = span
    scale, root, shift = broadcast(twiddles[0]), broadcast(twiddles[1]), broadcast(center)
    for i in range(0, HALF, LANE_COUNT):
        a, b = _load_pair(target, i, HALF)
        a, b = _inverse_butterfly(a, b, root, modulus)
        store(target, i, _reduce(_multiply(a, scale, modulus) - shift, modulus) + shift)
        store(target, i + HALF, _reduce(b - shift, modulus) + shift)


@_compile_kernel(4, 4, 2, intp, boolean)
def inverse_ntt(
    values: np.ndarray, out: np.ndarray, twiddles: np.ndarray, first_prime: int, centered: bool
) -> None:
    for limb in range(values.shape[2]):
        prime = first_prime + limb
        center = 0.0 if centered else (MODULI[prime] - 1) / 2
        for item in range(values.shape[0]):
            for polynomial in range(values.shape[1]):
                index = item, polynomial, limb
                source, target = get_pointer(values, index), get_pointer(out, index)
                _inverse_ntt(source, target, get_pointer(twiddles, (prime,)), prime, center)


@_compile_kernel(3, 3, 2, 4, intp, 2, 2)
def multiply_key(
    digits: np.ndarray,
    values: np.ndarray,
    key: np.ndarray,
    out: np.ndarray,
    addend_count: int,
    twiddles: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Loop over the primes outermost, so one prime's part of the key stays in the L2 cache."""
    level = digits.shape[1]
    for limb in range(level + 1):
        prime = limb if limb < level else SPECIAL_PRIME_INDEX
        modulus, roots = _load_modulus(prime), get_pointer(twiddles, (prime,))
        for item in range(digits.shape[0]):
            for digit in range(level):
                if digit != prime:
                    source = get_pointer(digits, (item, digit))
                    _forward_ntt(source, get_pointer(scratch, (digit,)), roots, prime)
            factors, own = (
                get_pointer(key, (prime,)),
                get_pointer(values, (item, min(limb, level - 1))),
            )
            out0, out1 = get_pointer(out, (item, 0, limb)), get_pointer(out, (item, 1, limb))
            for i in range(0, DEGREE, LANE_COUNT):
                first = second = _create_accumulator()
                if addend_count > 0:
                    first = first[0], load(out0, i)
                if addend_count > 1:
                    second = second[0], load(out1, i)
                for digit in range(level):
                    value = load(own if digit == prime else get_pointer(scratch, (digit,)), i)
                    offset = 2 * FRESH_LEVEL * i + digit * PAIR
                    prefetch(factors, offset + KEY_PREFETCH_DISTANCE)
                    prefetch(factors, offset + KEY_PREFETCH_DISTANCE + LANE_COUNT)
                    factor0, factor1 = _load_pair(factors, offset, LANE_COUNT)
                    first, second = (
                        _accumulate(first, value, factor0),
                        _accumulate(second, value, factor1),
                    )
                store(out0, i, _reduce(_collapse(first, modulus), modulus))
                store(out1, i, _reduce(_collapse(second, modulus), modulus))


@_compile_kernel(4, 4, 1, 4, 4, 2, 2)
def divide_exactly(
    values: np.ndarray,
    remainders: np.ndarray,
    inverses: np.ndarray,
    addend: np.ndarray,
    out: np.ndarray,
    twiddles: np.ndarray,
    scratch: np.ndarray,
) -> None:
    lifted = get_pointer(scratch, (0,))
    for prime in range(out.shape[2]):
        modulus, inverse = _load_modulus(prime), broadcast(inverses[prime])
        for item in range(out.shape[0]):
            for polynomial in range(out.shape[1]):
                index = item, polynomial, prime
                remainder = get_pointer(remainders, (item, polynomial, 0))
                _forward_ntt(remainder, lifted, get_pointer(twiddles, (prime,)), prime)
                source, target = get_pointer(values, index), get_pointer(out, index)
                for i in range(0, DEGREE, LANE_COUNT):
                    result = _multiply(load(source, i) - load(lifted, i), inverse, modulus)
                    if polynomial < addend.shape[1]:
                        result = result + load(get_pointer(addend, index), i)
                    store(target, i, _reduce(result, modulus))


@_subroutine
def _pack_tile(
    matrix: np.ndarray, group: int, row: int, prime: int, tile: int, packed: np.ndarray
) -> None:
    """Copy a tile of each of a row's terms into `packed` [vector, term·polynomial·lane].

    Polynomials lie a multiple of 64 KiB apart, so unpacked they would share one cache set.
    """
    term_count = matrix.shape[2]
    for term in range(term_count):
        for polynomial in range(2):
            source = get_pointer(matrix, (group, row, term, polynomial, prime, tile))
            offset = term * PAIR + polynomial * LANE_COUNT
            for vector in range(TILE_LENGTH // LANE_COUNT):
                i = vector * LANE_COUNT
                store(get_pointer(packed, (vector,)), offset, load(source, i))


@_compile_kernel(7, 7, 7, boolean, 3, intp, intp)
def multiply_matrices(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    accumulate: bool,
    packed: np.ndarray,
    first_tile: int,
    last_tile: int,
) -> None:
    """Use Karatsuba's sums. `packed` holds a tile of each row of `right`, and one of `left`."""
    column_count = right.shape[1]
    for group in range(out.shape[0]):
        for prime in range(out.shape[4]):
            modulus = _load_modulus(prime)
            for tile in range(first_tile, last_tile):
                for column in range(column_count):
                    _pack_tile(right, group, column, prime, tile, packed[column])
                for row in range(out.shape[1]):
                    _pack_tile(left, group, row, prime, tile, packed[column_count])
                    for column in range(column_count):
                        out0 = get_pointer(out, (group, row, column, 0, prime, tile))
                        out1 = get_pointer(out, (group, row, column, 1, prime, tile))
                        out2 = get_pointer(out, (group, row, column, 2, prime, tile))
                        for vector in range(TILE_LENGTH // LANE_COUNT):
                            i = vector * LANE_COUNT
                            # The next row arrives while this one is multiplied.
                            for term in range(column, left.shape[2], column_count):
                                for polynomial in range(2):
                                    index = group, row + 1, term, polynomial, prime, tile
                                    prefetch(get_pointer(left, index), i)
                            for polynomial in range(3):
                                index = group, row + 1, column, polynomial, prime, tile
                                prefetch(get_pointer(out, index), i)
                            a = get_pointer(packed, (column_count, vector))
                            b = get_pointer(packed, (column, vector))
                            low = middle = high = _create_accumulator()
                            for k in range(0, left.shape[2] * PAIR, PAIR):
                                a0, a1 = _load_pair(a, k, LANE_COUNT)
                                b0, b1 = _load_pair(b, k, LANE_COUNT)
                                low, high = _accumulate(low, a0, b0), _accumulate(high, a1, b1)
                                middle = _accumulate(middle, a0 + a1, b0 + b1)
                            c0 = _reduce(_collapse(low, modulus), modulus)
                            c2 = _reduce(_collapse(high, modulus), modulus)
                            c1 = _collapse(middle, modulus) - c0 - c2
                            if accumulate:
                                c0 = _reduce(c0 + load(out0, i), modulus)
                                c1 = c1 + load(out1, i)
                                c2 = _reduce(c2 + load(out2, i), modulus)
                            store(out0, i, c0)
                            store(out1, i, _reduce(c1, modulus))
                            store(out2, i, c2)


@_inline
def _restart(total: Accumulator, modulus: Modulus) -> Accumulator:
    """Return an accumulator of the same residue, with room for `MAX_TERM_COUNT` further terms."""
    return broadcast(ACCUMULATOR_OFFSET), _reduce(_collapse(total, modulus), modulus)


@_compile_kernel(6, 4, intp, 5, 3, 3, intp, intp)
def multiply_shifted(
    left: np.ndarray,
    right: np.ndarray,
    shift: int,
    out: np.ndarray,
    packed_left: np.ndarray,
    packed_right: np.ndarray,
    first_tile: int,
    last_tile: int,
) -> None:
    """Keep a tile of each term in the cache, as [term, polynomial, coefficient], for all shifts."""
    term_count = left.shape[1]
    for prime in range(out.shape[3]):
        modulus = _load_modulus(prime)
        for tile in range(first_tile, last_tile):
            start = tile * TILE_LENGTH
            for term in range(term_count):
                for polynomial in range(2):
                    source = get_pointer(right, (term, polynomial, prime))
                    target = get_pointer(packed_right, (term, polynomial))
                    for i in range(0, TILE_LENGTH + MAX_SHIFT, LANE_COUNT):
                        prefetch(source, start + TILE_LENGTH + i)
                        store(target, i, load(source, start + i))
            for row in range(out.shape[1]):
                for term in range(term_count):
                    for polynomial in range(2):
                        source = get_pointer(left, (row, term, polynomial, prime, tile))
                        target = get_pointer(packed_left, (term, polynomial))
                        for i in range(0, TILE_LENGTH, LANE_COUNT):
                            store(target, i, load(source, i))
                for column in range(out.shape[0]):
                    for i in range(0, TILE_LENGTH, LANE_COUNT):
                        j = i + column * shift
                        c0 = c1 = c2 = c3 = _create_accumulator()
                        for first in range(0, term_count, MAX_TERM_COUNT):
                            for term in range(first, min(term_count, first + MAX_TERM_COUNT)):
                                a = get_pointer(packed_left, (term, 0))
                                b = get_pointer(packed_right, (term, 0))
                                a0, a1 = _load_pair(a, i, PACKED_LENGTH)
                                b0, b1 = _load_pair(b, j, PACKED_LENGTH)
                                c0, c1 = _accumulate(c0, a0, b0), _accumulate(c1, a1, b0)
                                c2, c3 = _accumulate(c2, a0, b1), _accumulate(c3, a1, b1)
                            c0, c1 = _restart(c0, modulus), _restart(c1, modulus)
                            c2, c3 = _restart(c2, modulus), _restart(c3, modulus)
                        for polynomial, total in enumerate((c0, c1, c2, c3)):
                            target = get_pointer(out, (column, row, polynomial, prime))
                            store(target, start + i, total[1])


@_compile_kernel(4, 2, 4, 2, 4)
def combine(
    left: np.ndarray,
    left_factor: np.ndarray,
    right: np.ndarray,
    right_factor: np.ndarray,
    out: np.ndarray,
) -> None:
    for prime in range(out.shape[2]):
        modulus = _load_modulus(prime)
        f, g = get_pointer(left_factor, (prime,)), get_pointer(right_factor, (prime,))
        for item in range(out.shape[0]):
            for polynomial in range(out.shape[1]):
                index = item, polynomial, prime
                a, b = get_pointer(left, index), get_pointer(right, index)
                for i in range(0, DEGREE, LANE_COUNT):
                    first = _multiply(load(a, i), load(f, i), modulus)
                    second = _multiply(load(b, i), load(g, i), modulus)
                    store(get_pointer(out, index), i, _reduce(first + second, modulus))


@_compile_kernel(4, int32[::1], 4)
def permute(values: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for item in range(out.shape[0]):
        for polynomial in range(out.shape[1]):
            for prime in range(out.shape[2]):
                index = item, polynomial, prime
                source, target = get_pointer(values, index), get_pointer(out, index)
                for i in range(0, DEGREE, LANE_COUNT):  # faster in order than as the gather goes
                    prefetch(source, i)
                for i in range(len(indices)):
                    target[i] = source[indices[i]]
