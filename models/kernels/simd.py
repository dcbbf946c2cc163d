"""A Numba type for eight float64 lanes, with the few operations that the CPU kernels use.

LLVM maps a vector to one AVX-512 register, two AVX2 registers or four NEON registers. No operation
is reassociated or contracted, which the exact arithmetic relies on.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 8
_IR_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_INT32 = ir.IntType(32)

# For annotations in the kernels: Numba infers the real types.
type Vector = Any
type Pointer = Any
type Intrinsic = tuple[Any, Callable[..., ir.Value | None]]


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("float64x8")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _IR_VECTOR)


_VECTOR = _VectorType()


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def create_typer(_: Any) -> Callable[..., types.Type | None]:
        def infer_type(left: Any, right: Any) -> types.Type | None:
            return _VECTOR if left == right == _VECTOR else None

        return infer_type

    @lower_builtin(function, _VECTOR, _VECTOR)
    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Sequence[ir.Value]) -> ir.Value:
        return getattr(builder, instruction)(*operands)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


def call_elementwise(builder: ir.IRBuilder, name: str, operands: Sequence[ir.Value]) -> ir.Value:
    """Emit a call of `llvm.<name>` on vectors of one type."""
    kind = operands[0].type
    signature = ir.FunctionType(kind, [kind] * len(operands))
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def repeat_scalar(builder: ir.IRBuilder, value: ir.Value, lane_count: int) -> ir.Value:
    """Emit a vector that has `value` in every lane."""
    undefined = ir.VectorType(value.type, lane_count)(ir.Undefined)
    first = builder.insert_element(undefined, value, _INT32(0))
    return _shuffle(builder, first, first, [0] * lane_count)


def _call_llvm(name: str) -> Callable[..., ir.Value]:
    return lambda _, builder, __, operands: call_elementwise(builder, name, operands)


def _shuffle(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(lanes))


def _shuffle_pair(lanes: list[int], *literals: Any) -> Intrinsic:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, pair: Any) -> ir.Value:
        halves = [
            _shuffle(builder, pair[0], pair[1], lanes[start:][:LANE_COUNT])
            for start in (0, LANE_COUNT)
        ]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_VECTOR, 2)(_VECTOR, _VECTOR, *literals), generate


def offset_pointer(builder: ir.IRBuilder, operands: Any, kind: ir.Type) -> ir.Value:
    pointer, offset, *_ = operands
    return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Intrinsic:
    """Return a·b + c, with one rounding."""
    return _VECTOR(a, b, c), _call_llvm("fma")


@intrinsic
def rint(_: Any, values: Any) -> Intrinsic:
    return _VECTOR(values), _call_llvm("rint")


@intrinsic
def interleave(_: Any, a: Any, b: Any) -> Intrinsic:
    """Return the vectors (a0 b0 … a3 b3) and (a4 b4 … a7 b7)."""
    return _shuffle_pair([lane // 2 + lane % 2 * LANE_COUNT for lane in range(2 * LANE_COUNT)])


@intrinsic
def deinterleave(_: Any, a: Any, b: Any) -> Intrinsic:
    """Invert `interleave`."""
    return _shuffle_pair([*range(0, 2 * LANE_COUNT, 2), *range(1, 2 * LANE_COUNT, 2)])


@intrinsic(prefer_literal=True)
def transpose_blocks(_: Any, a: Any, b: Any, width: Any) -> Intrinsic:
    """Swap the odd blocks of `a` with the even ones of `b`. Blocks have `width` (literal) lanes."""
    size = width.literal_value
    even = [lane + lane // size % 2 * (LANE_COUNT - size) for lane in range(LANE_COUNT)]
    return _shuffle_pair([*even, *(lane + size for lane in even)], width)


@intrinsic
def broadcast(_: Any, value: Any) -> Intrinsic:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Any) -> ir.Value:
        return repeat_scalar(builder, operands[0], LANE_COUNT)

    return _VECTOR(types.float64), generate


@intrinsic
def get_pointer(_: Any, array: Any, indices: Any) -> Intrinsic:
    """Return the address of `array[*indices, 0]`, without the reference counting of a view."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, operands: Any) -> ir.Value:
        view = context.make_array(array)(context, builder, operands[0])
        position = [*cgutils.unpack_tuple(builder, operands[1]), cgutils.intp_t(0)]
        return cgutils.get_item_pointer(context, builder, array, view, position)

    return types.CPointer(array.dtype)(array, types.UniTuple(types.intp, array.ndim - 1)), generate


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Intrinsic:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Any) -> ir.Value:
        return builder.load(offset_pointer(builder, operands, _IR_VECTOR), align=8)

    return _VECTOR(pointer, types.intp), generate


@intrinsic(prefer_literal=True)
def load_repeated(_: Any, pointer: Any, offset: Any, length: Any) -> Intrinsic:
    """Load `length` values, a literal, and repeat each over a block of the lanes."""
    count = length.literal_value

    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Any) -> ir.Value:
        kind = ir.VectorType(ir.DoubleType(), count)
        values = builder.load(offset_pointer(builder, operands, kind), align=8)
        return _shuffle(
            builder, values, values, [lane * count // LANE_COUNT for lane in range(LANE_COUNT)]
        )

    return _VECTOR(pointer, types.intp, length), generate


@intrinsic
def store(_: Any, pointer: Any, offset: Any, values: Any) -> Intrinsic:
    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Any) -> None:
        target = offset_pointer(builder, operands, _IR_VECTOR)
        builder.store(operands[2], target, align=8)

    return types.void(pointer, types.intp, values), generate


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Intrinsic:
    """Start loading a cache line into the L2 cache. The address need not be valid."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Any) -> None:
        address = offset_pointer(builder, operands, ir.IntType(8))
        signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        read, locality, data_cache = _INT32(0), _INT32(2), _INT32(1)
        builder.call(function, [address, read, locality, data_cache])

    return types.void(pointer, types.intp), generate


@intrinsic
def copy_values(_: Any, target: Any, offset: Any, source: Any, count: Any) -> Intrinsic:
    """Copy `count` values from `source` to `target + offset`. The ranges must not overlap."""

    def generate(_: Any, builder: ir.IRBuilder, __: Any, operands: Any) -> None:
        start = builder.gep(operands[0], [operands[1]])
        cgutils.raw_memcpy(builder, start, *operands[2:], target.dtype.bitwidth // 8)

    return types.void(target, types.intp, target, types.intp), generate
