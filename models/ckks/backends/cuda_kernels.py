"""Triton kernels for the primitives of `Backend`. They check no shapes.

Each array comes with the tuple of its strides, without that of the coefficients. The kernels must
be launched with `enable_fp_fusion=False`: a contracted product would lose its rounding error.
"""

import triton
import triton.language as tl

from fairveil.models.ckks import parameters
from fairveil.models.ckks.backends import base

DEGREE, HALF = tl.constexpr(parameters.DEGREE), tl.constexpr(parameters.DEGREE // 2)
LOG_DEGREE = tl.constexpr(parameters.LOG_DEGREE)
PRIME_COUNT = tl.constexpr(len(parameters.PRIMES))
SPECIAL_PRIME_INDEX = tl.constexpr(parameters.SPECIAL_PRIME_INDEX)
ROUNDING_OFFSET = tl.constexpr(base.ROUNDING_OFFSET)
TILE_LENGTH, MAX_TERM_COUNT = tl.constexpr(base.TILE_LENGTH), tl.constexpr(base.MAX_TERM_COUNT)
ACCUMULATOR_OFFSET = tl.constexpr(base.ACCUMULATOR_OFFSET)


@triton.jit
def _locate(array: tl.tensor, strides: tl.tuple, indices: tl.tuple) -> tl.tensor:
    """Return the address of `array[*indices, 0]`."""
    for axis in tl.static_range(len(indices)):
        array += tl.cast(indices[axis], tl.int64) * strides[axis]
    return tl.multiple_of(array, 16)


@triton.jit
def _list_coefficients(tile_count: tl.constexpr) -> tl.tensor:
    """Return the indices of this program's coefficients. The grid's second axis selects them."""
    return tl.program_id(1) * tile_count * TILE_LENGTH + tl.arange(0, tile_count * TILE_LENGTH)


@triton.jit
def _locate_tiles(
    array: tl.tensor, strides: tl.tuple, indices: tl.tuple, tile_count: tl.constexpr
) -> tl.tensor:
    """Return the addresses of this program's coefficients in a polynomial of a tiled `array`."""
    coefficients = _list_coefficients(tile_count)
    tiles = tl.cast(coefficients // TILE_LENGTH, tl.int64) * strides[len(indices)]
    return _locate(array, strides, indices) + tiles + coefficients % TILE_LENGTH


@triton.jit
def _load_modulus(moduli: tl.tensor, prime: tl.tensor) -> tl.tuple:
    """Load q and 1/q."""
    return tl.load(moduli + prime), tl.load(moduli + PRIME_COUNT + prime)


@triton.jit
def _reduce(a: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    offset = tl.full((), ROUNDING_OFFSET, tl.float64)
    return tl.fma(offset - tl.fma(a, modulus[1], offset), modulus[0], a)


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor, modulus: tl.tuple) -> tl.tensor:
    high = a * b
    return _reduce(high, modulus) + tl.fma(a, b, -high)


@triton.jit
def _create_accumulator(tile_count: tl.constexpr) -> tl.tuple:
    length: tl.constexpr = tile_count * TILE_LENGTH
    return tl.full((length,), ACCUMULATOR_OFFSET, tl.float64), tl.zeros((length,), tl.float64)


@triton.jit
def _accumulate(total: tl.tuple, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    high = tl.fma(a, b, total[0])
    return high, total[1] + tl.fma(a, b, total[0] - high)


@triton.jit
def _collapse(total: tl.tuple, modulus: tl.tuple) -> tl.tensor:
    """Return the sum as a value below 2^53. Its quotient is too large for `_reduce`."""
    high = total[0] - tl.full((), ACCUMULATOR_OFFSET, tl.float64)
    return tl.fma(-tl.floor(high * modulus[1]), modulus[0], high) + total[1]


@triton.jit
def _load_twiddles(twiddles: tl.tensor, prime: tl.tensor, stage: tl.tensor) -> tl.tensor:
    first_node = 1 << stage
    return tl.load(twiddles + prime * DEGREE + first_node + (tl.arange(0, HALF) & (first_node - 1)))


@triton.jit
def _forward_ntt(
    source: tl.tensor, twiddles: tl.tensor, prime: tl.tensor, modulus: tl.tuple
) -> tl.tensor:
    """Transform in constant geometry (Pease): a stage combines the halves and interleaves them."""
    values = tl.load(source + tl.arange(0, DEGREE))
    for stage in range(LOG_DEGREE):
        a, b = tl.split(tl.trans(tl.reshape(values, (2, HALF))))
        a, b = _reduce(a, modulus), _multiply(b, _load_twiddles(twiddles, prime, stage), modulus)
        values = tl.interleave(a + b, a - b)
    return _reduce(values, modulus)


@triton.jit(do_not_specialize=["first_prime"])
def inverse_ntt(
    values: tl.tensor,
    values_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    twiddles: tl.tensor,
    moduli: tl.tensor,
    first_prime: int,
    centered: tl.constexpr,
) -> None:
    """Transform to coefficients. The grid is (batch, polynomial, prime)."""
    index = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    prime = first_prime + index[2]
    modulus = _load_modulus(moduli, prime)
    result = tl.load(_locate(values, values_strides, index) + tl.arange(0, DEGREE))
    for step in range(LOG_DEGREE):
        stage = LOG_DEGREE - 1 - step
        a, b = tl.split(tl.reshape(result, (HALF, 2)))
        total = _reduce(a + b, modulus)
        if stage == 0:
            total = _multiply(total, tl.load(twiddles + prime * DEGREE), modulus)
        difference = _multiply(a - b, _load_twiddles(twiddles, prime, stage), modulus)
        result = tl.reshape(tl.trans(tl.join(total, difference)), (DEGREE,))
    result = _reduce(result, modulus)
    if not centered:
        result = tl.where(result < 0, result + modulus[0], result)
    tl.store(_locate(out, out_strides, index) + tl.arange(0, DEGREE), result)


@triton.jit
def lift_digits(
    digits: tl.tensor,
    digits_strides: tl.tuple,
    values: tl.tensor,
    values_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    twiddles: tl.tensor,
    moduli: tl.tensor,
) -> None:
    """Transform each digit under each prime. The grid is (batch, digit, prime)."""
    item, digit, limb = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    prime = tl.where(limb < tl.num_programs(1), limb, SPECIAL_PRIME_INDEX)
    target = _locate(out, out_strides, (item, digit, limb)) + tl.arange(0, DEGREE)
    if digit == prime:
        source = _locate(values, values_strides, (item, digit))
        tl.store(target, tl.load(source + tl.arange(0, DEGREE)))
    else:
        source = _locate(digits, digits_strides, (item, digit))
        tl.store(target, _forward_ntt(source, twiddles, prime, _load_modulus(moduli, prime)))


@triton.jit(do_not_specialize=["addend_count"])
def multiply_key(
    digits: tl.tensor,
    digits_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    moduli: tl.tensor,
    addend_count: int,
    tile_count: tl.constexpr,
) -> None:
    """Multiply the lifted digits by the key. The grid is (batch, tile, prime)."""
    item, limb, level = tl.program_id(0), tl.program_id(2), tl.num_programs(2) - 1
    prime = tl.where(limb < level, limb, SPECIAL_PRIME_INDEX)
    tile = _list_coefficients(tile_count)
    first, second = _create_accumulator(tile_count), _create_accumulator(tile_count)
    for digit in range(level):
        value = tl.load(_locate(digits, digits_strides, (item, digit, limb)) + tile)
        key_tile = _locate(key, key_strides, (digit, 0, prime)) + tile
        first = _accumulate(first, value, tl.load(key_tile))
        second = _accumulate(second, value, tl.load(key_tile + key_strides[1]))
    modulus, target = _load_modulus(moduli, prime), _locate(out, out_strides, (item, 0, limb))
    sums = _collapse(first, modulus), _collapse(second, modulus)
    for polynomial in tl.static_range(2):
        addresses, result = target + polynomial * out_strides[1] + tile, sums[polynomial]
        if polynomial < addend_count:
            result += tl.load(addresses)
        tl.store(addresses, _reduce(result, modulus))


@triton.jit(do_not_specialize=["addend_count"])
def divide_exactly(
    values: tl.tensor,
    values_strides: tl.tuple,
    remainders: tl.tensor,
    remainders_strides: tl.tuple,
    addend: tl.tensor,
    addend_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    twiddles: tl.tensor,
    moduli: tl.tensor,
    inverses: tl.tensor,
    addend_count: int,
) -> None:
    """Subtract the remainders and divide. The grid is (batch, polynomial, prime)."""
    item, polynomial, prime = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    index, lanes = (item, polynomial, prime), tl.arange(0, DEGREE)
    modulus = _load_modulus(moduli, prime)
    remainder = _locate(remainders, remainders_strides, (item, polynomial))
    lifted = _forward_ntt(remainder, twiddles, prime, modulus)
    result = tl.load(_locate(values, values_strides, index) + lanes) - lifted
    result = _multiply(result, tl.load(inverses + prime), modulus)
    if polynomial < addend_count:
        result += tl.load(_locate(addend, addend_strides, index) + lanes)
    tl.store(_locate(out, out_strides, index) + lanes, _reduce(result, modulus))


@triton.jit(do_not_specialize=["row_count", "column_count", "term_count", "accumulate"])
def multiply_matrices(
    left: tl.tensor,
    left_strides: tl.tuple,
    right: tl.tensor,
    right_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    moduli: tl.tensor,
    row_count: int,
    column_count: int,
    term_count: int,
    accumulate: int,
    tile_count: tl.constexpr,
) -> None:
    """Use Karatsuba's three sums. The grid is (entry, tile, prime), so a tile stays in L2."""
    entry, prime = tl.program_id(0), tl.program_id(2)
    column, row = entry % column_count, entry // column_count % row_count
    group = entry // column_count // row_count
    low, middle = _create_accumulator(tile_count), _create_accumulator(tile_count)
    high = _create_accumulator(tile_count)
    a = _locate_tiles(left, left_strides, (group, row, 0, 0, prime), tile_count)
    b = _locate_tiles(right, right_strides, (group, column, 0, 0, prime), tile_count)
    for _ in range(term_count):
        a0, a1 = tl.load(a), tl.load(a + left_strides[3])
        b0, b1 = tl.load(b), tl.load(b + right_strides[3])
        low, high = _accumulate(low, a0, b0), _accumulate(high, a1, b1)
        middle = _accumulate(middle, a0 + a1, b0 + b1)
        a, b = a + left_strides[2], b + right_strides[2]
    modulus = _load_modulus(moduli, prime)
    c0, c2 = _reduce(_collapse(low, modulus), modulus), _reduce(_collapse(high, modulus), modulus)
    products = c0, _collapse(middle, modulus) - c0 - c2, c2
    for polynomial in tl.static_range(3):
        target = _locate_tiles(
            out, out_strides, (group, row, column, polynomial, prime), tile_count
        )
        result = products[polynomial]
        if accumulate != 0:
            result += tl.load(target)
        tl.store(target, _reduce(result, modulus))


@triton.jit
def _restart(total: tl.tuple, modulus: tl.tuple) -> tl.tuple:
    """Return an accumulator of the same residue, with room for `MAX_TERM_COUNT` further terms."""
    high = tl.full(total[0].shape, ACCUMULATOR_OFFSET, tl.float64)
    return high, _reduce(_collapse(total, modulus), modulus)


@triton.jit(do_not_specialize=["column_count", "term_count", "shift"])
def multiply_shifted(
    left: tl.tensor,
    left_strides: tl.tuple,
    right: tl.tensor,
    right_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    moduli: tl.tensor,
    column_count: int,
    term_count: int,
    shift: int,
    tile_count: tl.constexpr,
) -> None:
    """Take the four products. The grid is (entry, tile, prime), so a tile stays in L2."""
    entry, prime = tl.program_id(0), tl.program_id(2)
    column, row = entry % column_count, entry // column_count
    modulus, coefficients = _load_modulus(moduli, prime), _list_coefficients(tile_count)
    c0, c1 = _create_accumulator(tile_count), _create_accumulator(tile_count)
    c2, c3 = _create_accumulator(tile_count), _create_accumulator(tile_count)
    a = _locate_tiles(left, left_strides, (row, 0, 0, prime), tile_count)
    b = _locate(right, right_strides, (0, 0, prime)) + column * shift + coefficients
    for first in range(0, term_count, MAX_TERM_COUNT):
        for _ in range(first, tl.minimum(term_count, first + MAX_TERM_COUNT)):
            a0, a1 = tl.load(a), tl.load(a + left_strides[2])
            b0, b1 = tl.load(b), tl.load(b + right_strides[1])
            c0, c1 = _accumulate(c0, a0, b0), _accumulate(c1, a1, b0)
            c2, c3 = _accumulate(c2, a0, b1), _accumulate(c3, a1, b1)
            a, b = a + left_strides[1], b + right_strides[0]
        c0, c1 = _restart(c0, modulus), _restart(c1, modulus)
        c2, c3 = _restart(c2, modulus), _restart(c3, modulus)
    sums = c0[1], c1[1], c2[1], c3[1]
    for polynomial in tl.static_range(4):
        target = _locate(out, out_strides, (column, row, polynomial, prime))
        tl.store(target + coefficients, sums[polynomial])


@triton.jit
def combine(
    left: tl.tensor,
    left_strides: tl.tuple,
    right: tl.tensor,
    right_strides: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    left_factor: tl.tensor,
    right_factor: tl.tensor,
    moduli: tl.tensor,
) -> None:
    """Add two products with contiguous factors. The grid is (batch, polynomial, prime)."""
    index, lanes = (tl.program_id(0), tl.program_id(1), tl.program_id(2)), tl.arange(0, DEGREE)
    modulus, factor_lanes = _load_modulus(moduli, index[2]), index[2] * DEGREE + lanes
    a = tl.load(_locate(left, left_strides, index) + lanes)
    b = tl.load(_locate(right, right_strides, index) + lanes)
    a = _multiply(a, tl.load(left_factor + factor_lanes), modulus)
    b = _multiply(b, tl.load(right_factor + factor_lanes), modulus)
    tl.store(_locate(out, out_strides, index) + lanes, _reduce(a + b, modulus))
