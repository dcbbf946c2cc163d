"""Numba kernels for the hybrids of a deep network, which take NumPy several times longer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fairveil.models.kernels.jit import compile_cached
from fairveil.models.kernels.simd import get_pointer
from fairveil.models.kernels.tiles import (
    TILE_HEIGHT,
    WIDE_LANE_COUNT,
    add_outer_product,
    create_zeros,
    scale_unless_positive,
    store_tile,
)
from fairveil.models.nn.array_network import NEGATIVE_SLOPE


@dataclass(frozen=True)
class PackedLayers:
    """Linear layers that each follow a LeakyReLU."""

    parameters: np.ndarray  # each layer's [output, bias and inputs], padded to whole tiles
    shapes: np.ndarray  # [layer, 2]: the numbers of padded outputs and of inputs
    output_count: int

    @classmethod
    def from_parameters(cls, layers: Sequence[Sequence[np.ndarray]]) -> Self:
        """Pack each layer's weight and bias."""
        matrices = [
            np.pad(np.column_stack([bias, weight]), [(0, -len(bias) % TILE_HEIGHT), (0, 0)])
            for weight, bias in layers
        ]
        return cls(
            np.concatenate([matrix.ravel() for matrix in matrices], dtype=np.float32),
            np.array([(len(matrix), matrix.shape[1] - 1) for matrix in matrices], np.int64),
            len(layers[-1][1]),
        )

    def compute_outputs(self, x: np.ndarray) -> np.ndarray:
        """Return the outputs [output, row] for the inputs `x` [input, row]."""
        x = np.ascontiguousarray(x)
        return _apply_layers(x, self.parameters, self.shapes, self.output_count)


@compile_cached("f4[:, ::1](f4[:, ::1], f4[::1], i8[:, ::1], i8)")
def _apply_layers(
    x: np.ndarray, parameters: np.ndarray, shapes: np.ndarray, output_count: int
) -> np.ndarray:
    """Pass `WIDE_LANE_COUNT` rows at a time through all the layers, within the L1 cache.

    The workspace has two buffers [unit, lane], and then the parameters. Unit 0 is the constant 1.
    """
    lanes, slope = WIDE_LANE_COUNT, np.float32(NEGATIVE_SLOPE)
    buffer_size = (1 + max(shapes.max(), len(x))) * lanes
    padded = np.ones(2 * buffer_size + len(parameters) + 16, np.float32)
    workspace = padded[(64 - np.int64(padded.ctypes.data) % 64) // 4 :]  # aligned to a cache line
    workspace[2 * buffer_size :][: len(parameters)] = parameters
    memory, out = get_pointer(workspace, ()), np.empty((output_count, x.shape[1]), np.float32)
    for start in range(0, x.shape[1], lanes):
        count = min(lanes, x.shape[1] - start)
        for unit in range(len(x)):
            values = get_pointer(x, (unit,))
            for lane in range(count):
                value = values[start + lane]
                memory[(1 + unit) * lanes + lane] = max(value, slope * value)
        source, target, offset = 0, buffer_size, 2 * buffer_size
        for layer in range(len(shapes)):
            stride = shapes[layer, 1] + 1
            factor = slope if layer + 1 < len(shapes) else np.float32(1)
            for unit in range(0, shapes[layer, 0], TILE_HEIGHT):
                tile = create_zeros(WIDE_LANE_COUNT)
                for i in range(stride):
                    tile = add_outer_product(tile, memory, offset + i, stride, source + i * lanes)
                tile = scale_unless_positive(tile, tile, factor)
                store_tile(tile, memory, target + (1 + unit) * lanes, lanes)
                offset += TILE_HEIGHT * stride
            source, target = target, source
        for unit in range(output_count):
            for lane in range(count):
                out[unit, start + lane] = workspace[source + (1 + unit) * lanes + lane]
    return out


@compile_cached(
    "f4[:, :, ::1](f4[:, :, ::1], f4[:, :, ::1], f4[:, :, ::1], f4[:, ::1], i8[:], i8[:])"
)
def flip_columns(
    sums: np.ndarray,
    terms: np.ndarray,
    others: np.ndarray,
    signs: np.ndarray,
    row_ids: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """Return the result of `hybrids.flip_columns`, in one pass."""
    out = np.empty((len(sums), len(row_ids), sums.shape[2]), np.float32)
    for channel in range(len(sums)):
        for pair in range(len(row_ids)):
            row, column = row_ids[pair], columns[pair]
            total, other = get_pointer(sums, (channel, row)), get_pointer(others, (channel, column))
            sign, target = get_pointer(signs, (column,)), get_pointer(out, (channel, pair))
            own = terms[channel, row, column]
            for sample in range(sums.shape[2]):
                target[sample] = total[sample] + sign[sample] * (own - other[sample])
    return out
