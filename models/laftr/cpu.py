"""The CPU's `GradientBackend`: the layout of the workspace that the fused kernel computes in."""

from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from fairveil.models.kernels.tiles import NARROW_LANE_COUNT, TILE_HEIGHT, WIDE_LANE_COUNT
from fairveil.models.laftr.cpu_kernels import (
    BUFFER,
    CHUNK_SIZE,
    LAYER,
    LINE_SIZE,
    RESERVED_SIZE,
    accumulate_rows,
    flush_sums,
    scatter_values,
)
from fairveil.models.laftr.game import Game, GameSums, list_linear_layers
from fairveil.models.laftr.sparse_inputs import ScalingFold, list_entries

BLOCK_SIZE = 64 * CHUNK_SIZE  # rows that are summed in float32, before float64 takes over


class FusedBackend:
    """The `GradientBackend` that runs the fused Numba kernel on the CPU."""

    def __init__(self, game: Game) -> None:
        self._game, self._size = game, RESERVED_SIZE
        self._layers = self._allocate_layers()
        offsets = np.hstack([_compute_parameter_offsets(layer) for layer in self._layers])
        self._weight_offsets, self._transposed_offsets, self._sum_offsets = offsets.astype("u4")
        dense_layer, inputs = self._layers[0].copy(), game.features
        # A decoder needs the dense features as its targets.
        sparse = None if game.networks.decoder else game.sparse_features
        if sparse:
            inputs = list_entries(sparse.unscaled, dense_layer["outputs"]["stride"])
            size = len(sparse.transform) * dense_layer["outputs"]["stride"]
            buffers = self._allocate_buffer(inputs.shape[1]), dense_layer["outputs"]
            self._layers[0] = (*buffers, True, 0, self._allocate(size), 0, self._allocate(size))
        self._starts = tuple(accumulate(len(list_linear_layers(n)) for n in game.networks[:3]))
        unaligned = np.zeros(self._size + LINE_SIZE, np.float32)
        self._workspace = unaligned[-(unaligned.ctypes.data // 4) % LINE_SIZE :]
        for buffer in self._layers["inputs"]:
            self._workspace[buffer["values"] - 1 :: buffer["stride"]][:CHUNK_SIZE] = 1
        self._fold = None
        if sparse:
            self._fold = ScalingFold(
                sparse.transform, self._workspace, dense_layer, self._layers[0]
            )
        norms = np.einsum("ij,ij->i", game.features, game.features)
        self._table = inputs, norms, game.labels, game.groups, game.weights

    def compute_sums(
        self, batch: np.ndarray, fairness_weight: float, penalties: np.ndarray, threshold: ArrayLike
    ) -> GameSums:
        game, workspace = self._game, self._workspace
        scatter_values(workspace, self._weight_offsets, game.parameters)
        scatter_values(workspace, self._transposed_offsets, game.parameters)
        if self._fold:
            self._fold.fold_weights()
        sums = GameSums(np.zeros(len(game.parameters)), np.zeros(game.count_shape))
        penalties = np.ascontiguousarray(penalties).reshape(*game.count_shape[:2], -1)
        thresholds = np.array(threshold, float, ndmin=1)
        for start in range(0, len(batch), BLOCK_SIZE):
            accumulate_rows(
                workspace,
                self._layers,
                self._starts,
                self._table,
                batch[start : start + BLOCK_SIZE],
                game.objective,
                fairness_weight,
                penalties,
                thresholds,
                sums.counts,
            )
            if self._fold:
                self._fold.unfold_sums()
            flush_sums(workspace, self._sum_offsets, sums.gradient)
        return sums

    def _allocate_layers(self) -> np.ndarray:
        networks, layers = self._game.networks, []
        source = self._allocate_buffer(self._game.features.shape[1])
        for network in networks:
            inputs = source
            for linear in list_linear_layers(network):
                outputs = self._allocate_buffer(linear.out_features)
                prefix_size = 1 + linear.in_features - inputs["size"]
                size = _round_up(1 + linear.in_features, TILE_HEIGHT) * outputs["stride"]
                # The first cache line receives the parameters that the backward pass does not read.
                transposed = self._allocate(LINE_SIZE + outputs["size"] * inputs["stride"])
                matrices = self._allocate(size), transposed + LINE_SIZE, self._allocate(size)
                layers.append((inputs, outputs, False, prefix_size, *matrices))
                inputs = outputs
            if network is networks.encoder:
                source = inputs  # the other networks read the latent
        return np.array(layers, LAYER)

    def _allocate_buffer(self, size: int) -> np.ndarray:
        """Allocate the `BUFFER` for a chunk's rows of `size` values each.

        Each row is preceded by padding, whose last entries are the prefix of a layer's inputs.
        """
        lane_count = NARROW_LANE_COUNT if size <= NARROW_LANE_COUNT else WIDE_LANE_COUNT
        stride = _round_up(size, lane_count) + min(lane_count, LINE_SIZE)
        matrices = [self._allocate(LINE_SIZE + CHUNK_SIZE * stride) + LINE_SIZE for _ in range(2)]
        norms = [self._allocate(CHUNK_SIZE) for _ in range(2)]
        return np.array((size, stride, *matrices, *norms), BUFFER)

    def _allocate(self, size: int) -> int:
        offset = self._size
        self._size += _round_up(int(size), LINE_SIZE)
        return offset


def _compute_parameter_offsets(layer: np.void) -> np.ndarray:
    """Return the offsets of a layer's weights and biases in `weights`, `transposed` and `sums`."""
    inputs, outputs, prefix_size = layer["inputs"], layer["outputs"], layer["prefix_size"]
    # An input's column is negative if it is in the prefix: −2 for the label, and −1 for the bias.
    columns = np.r_[: inputs["size"], -prefix_size:-1]
    units = np.arange(outputs["size"])
    column = np.r_[np.tile(columns, len(units)), np.full(len(units), -1)]
    unit = np.r_[units.repeat(len(columns)), units]
    offsets = (prefix_size + column) * outputs["stride"] + unit
    transposed = np.where(column < 0, -1, unit * inputs["stride"] + column)
    return np.stack(
        [layer["weights"] + offsets, layer["transposed"] + transposed, layer["sums"] + offsets]
    )


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
