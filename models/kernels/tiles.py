"""A Numba type for a block of a float32 matrix that stays in vector registers.

A tile has `TILE_HEIGHT` rows of `WIDE_LANE_COUNT` or `NARROW_LANE_COUNT` columns. A wide one fills
12 registers under AVX2 or AVX-512, which hides the latency of the multiply-adds and leaves room for
their operands. In memory, row r of a tile starts at `pointer + offset + r * stride`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from fairveil.models.kernels.simd import Intrinsic, call_elementwise, offset_pointer, repeat_scalar

# The features that Numba compiles for. They are part of the key of its cache.
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
TILE_HEIGHT, NARROW_LANE_COUNT = 6, 8
WIDE_LANE_COUNT = 32 if "+avx512f" in _FEATURES else 16
_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


class _TileType(types.Type):
    def __init__(self, lane_count: int) -> None:
        super().__init__(f"float32x{TILE_HEIGHT}x{lane_count}")
        self.row_type = ir.VectorType(_FLOAT, lane_count)


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _TileType) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(numba_type.row_type, TILE_HEIGHT))


def _generate_rows(emit: Callable[..., Iterable[ir.Value]]) -> Callable[..., ir.Value | None]:
    """Return a code generator for `emit(builder, *operands)`, which handles tiles row by row."""

    def generate(_: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value | None:
        unpacked = (
            cgutils.unpack_tuple(builder, value) if isinstance(kind, _TileType) else value
            for kind, value in zip(signature.args, operands, strict=True)
        )
        rows = list(emit(builder, *unpacked))
        return None if signature.return_type == types.void else cgutils.pack_array(builder, rows)

    return generate


def _list_addresses(
    builder: ir.IRBuilder, kind: ir.Type, pointer: ir.Value, offset: ir.Value, stride: ir.Value
) -> list[ir.Value]:
    start = builder.gep(pointer, [offset])
    steps = (builder.mul(stride, stride.type(row)) for row in range(TILE_HEIGHT))
    return [offset_pointer(builder, (start, step), kind) for step in steps]


def _load_column(builder: ir.IRBuilder, lane_count: int, *location: ir.Value) -> list[ir.Value]:
    addresses = _list_addresses(builder, _FLOAT, *location)
    return [repeat_scalar(builder, builder.load(address), lane_count) for address in addresses]


@intrinsic(prefer_literal=True)
def create_zeros(_: Any, lane_count: Any) -> Intrinsic:
    """Return a tile of zeros with `lane_count` columns, which must be a literal."""
    tile = _TileType(lane_count.literal_value)
    return tile(lane_count), _generate_rows(lambda *_: [tile.row_type(None)] * TILE_HEIGHT)


@intrinsic(prefer_literal=True)
def load_tile(_: Any, pointer: Any, offset: Any, stride: Any, lane_count: Any) -> Intrinsic:
    """Load a tile with `lane_count` columns, which must be a literal."""
    tile = _TileType(lane_count.literal_value)

    def emit(builder: ir.IRBuilder, *operands: ir.Value) -> Iterable[ir.Value]:
        for address in _list_addresses(builder, tile.row_type, *operands[:3]):
            yield builder.load(address, align=4)

    return tile(pointer, types.intp, types.intp, lane_count), _generate_rows(emit)


@intrinsic
def store_tile(_: Any, tile: Any, pointer: Any, offset: Any, stride: Any) -> Intrinsic:
    def emit(builder: ir.IRBuilder, rows: Any, *location: ir.Value) -> Iterable[ir.Value]:
        addresses = _list_addresses(builder, tile.row_type, *location)
        for row, address in zip(rows, addresses, strict=True):
            yield builder.store(row, address, align=4)

    return types.void(tile, pointer, types.intp, types.intp), _generate_rows(emit)


@intrinsic
def add_tiles(_: Any, left: Any, right: Any) -> Intrinsic:
    return left(left, left), _generate_rows(lambda builder, *pair: map(builder.fadd, *pair))


@intrinsic
def add_outer_product(
    _: Any, tile: Any, pointer: Any, column_offset: Any, column_stride: Any, row_offset: Any
) -> Intrinsic:
    """Add the product of a strided column and a contiguous row."""

    def emit(
        builder: ir.IRBuilder, rows: Any, base: Any, offset: Any, stride: Any, row_start: Any
    ) -> Iterable[ir.Value]:
        right = builder.load(offset_pointer(builder, (base, row_start), tile.row_type), align=4)
        column = _load_column(builder, tile.row_type.count, base, offset, stride)
        for left, row in zip(column, rows, strict=True):
            yield call_elementwise(builder, "fmuladd", [left, right, row])

    return tile(tile, pointer, types.intp, types.intp, types.intp), _generate_rows(emit)


@intrinsic
def scale_rows(_: Any, tile: Any, pointer: Any, offset: Any) -> Intrinsic:
    """Multiply row r by `pointer[offset + r]`."""

    def emit(builder: ir.IRBuilder, rows: Any, base: Any, start: Any) -> Iterable[ir.Value]:
        factors = _load_column(builder, tile.row_type.count, base, start, start.type(1))
        return map(builder.fmul, rows, factors)

    return tile(tile, pointer, types.intp), _generate_rows(emit)


@intrinsic
def scale_unless_positive(_: Any, tile: Any, signs: Any, factor: Any) -> Intrinsic:
    """Multiply by `factor` wherever the tile `signs` is not above zero."""

    def emit(builder: ir.IRBuilder, rows: Any, sign_rows: Any, value: Any) -> Iterable[ir.Value]:
        factors = repeat_scalar(builder, value, tile.row_type.count)
        for row, sign in zip(rows, sign_rows, strict=True):
            is_positive = builder.fcmp_ordered(">", sign, tile.row_type(None))
            yield builder.select(is_positive, row, builder.fmul(row, factors))

    return tile(tile, tile, types.float32), _generate_rows(emit)


@intrinsic
def add_squared_norms(_: Any, tile: Any, pointer: Any, offset: Any) -> Intrinsic:
    """Add the squared norm of row r to `pointer[offset + r]`."""

    def emit(builder: ir.IRBuilder, rows: Any, base: Any, start: Any) -> Iterable[ir.Value]:
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(_FLOAT, [_FLOAT, tile.row_type]),
            f"llvm.vector.reduce.fadd.v{tile.row_type.count}f32",
        )
        addresses = _list_addresses(builder, _FLOAT, base, start, start.type(1))
        for row, address in zip(rows, addresses, strict=True):
            operands = [builder.load(address), builder.fmul(row, row, flags=["contract"])]
            total = builder.call(function, operands, fastmath=["reassoc", "contract"])
            yield builder.store(total, address)

    return types.void(tile, pointer, types.intp), _generate_rows(emit)


def _load_entries(
    builder: ir.IRBuilder, tile: _TileType, base: Any, offset: Any, stride: Any, matrix_start: Any
) -> Iterable[tuple[ir.Value, ir.Value]]:
    matrix = builder.gep(base, [matrix_start])
    for address in _list_addresses(builder, _FLOAT, base, offset, stride):
        row_offset = builder.load(offset_pointer(builder, (address, _INT32(1)), _INT32))
        value = repeat_scalar(builder, builder.load(address), tile.row_type.count)
        yield value, offset_pointer(builder, (matrix, row_offset), tile.row_type)


@intrinsic
def gather_rows(
    _: Any, tile: Any, pointer: Any, column_offset: Any, column_stride: Any, matrix_offset: Any
) -> Intrinsic:
    """Add to row r the matrix row that entry r of a strided column names, times the entry's value.

    An entry is a float32 value, and then the int32 offset of its row from `matrix_offset`.
    """

    def emit(builder: ir.IRBuilder, rows: Any, *location: ir.Value) -> Iterable[ir.Value]:
        for row, (value, address) in zip(
            rows, _load_entries(builder, tile, *location), strict=True
        ):
            yield call_elementwise(builder, "fmuladd", [value, builder.load(address, align=4), row])

    return tile(tile, pointer, types.intp, types.intp, types.intp), _generate_rows(emit)


@intrinsic
def scatter_rows(
    _: Any, tile: Any, pointer: Any, column_offset: Any, column_stride: Any, matrix_offset: Any
) -> Intrinsic:
    """Add the tile's rows to the matrix's: the transpose of `gather_rows`. Entries may repeat."""

    def emit(builder: ir.IRBuilder, rows: Any, *location: ir.Value) -> Iterable[ir.Value]:
        for row, (value, address) in zip(
            rows, _load_entries(builder, tile, *location), strict=True
        ):
            operands = [value, row, builder.load(address, align=4)]
            yield builder.store(call_elementwise(builder, "fmuladd", operands), address, align=4)

    return types.void(tile, pointer, types.intp, types.intp, types.intp), _generate_rows(emit)
