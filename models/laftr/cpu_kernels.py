"""LAFTR's forward pass, backward pass and clipped sums, fused over chunks that fit the cache.

All matrices are in one float32 workspace, at the offsets that a table of `LAYER` records gives.
Each is row-major, and padded with zeros to whole tiles. A layer's inputs have `prefix_size` more
columns before their offset: a constant 1 for the bias, and before that the label, if it reads one.
A sparse layer's inputs are instead the entries of `gather_rows`, one of which is for the bias.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import from_dtype, njit, typeof, types

from fairveil.models.kernels.jit import compile_cached
from fairveil.models.kernels.simd import Pointer, copy_values, get_pointer, prefetch
from fairveil.models.kernels.tiles import (
    NARROW_LANE_COUNT,
    TILE_HEIGHT,
    WIDE_LANE_COUNT,
    add_outer_product,
    add_squared_norms,
    add_tiles,
    create_zeros,
    gather_rows,
    load_tile,
    scale_rows,
    scale_unless_positive,
    scatter_rows,
    store_tile,
)
from fairveil.models.laftr.game import AMOUNT_CURVATURE, DECISION_SHARPNESS, NORM_MARGIN, Objective
from fairveil.models.nn.mlp import NEGATIVE_SLOPE

CHUNK_SIZE = 8 * TILE_HEIGHT
LINE_SIZE = 16  # float32 values in a cache line
# The offsets of a chunk's values at one layer boundary. `gradient` has the layout of `values`. The
# norms are squared, and there is one for each row.
BUFFER = np.dtype(
    [
        (name, np.int64)
        for name in ("size", "stride", "values", "gradient", "value_norms", "gradient_norms")
    ]
)
# `weights` and `sums` are [prefix_size + inputs, outputs], and `transposed` is [outputs, inputs].
# Each has the stride of the buffer that its columns stand for.
LAYER = np.dtype(
    [("inputs", BUFFER), ("outputs", BUFFER)]
    + [(name, np.int64) for name in ("is_sparse", "prefix_size", "weights", "transposed", "sums")]
)
# The workspace starts with these vectors, which have one value for each row of the chunk.
_LABELS, _GROUPS, _WEIGHTS, _FACTORS, RESERVED_SIZE = range(0, 5 * CHUNK_SIZE, CHUNK_SIZE)
# What `_multiply` does to the product before it is stored.
_ADD, _ACTIVATE, _DIFFERENTIATE, _MEASURE = 1, 2, 4, 8
_SPARSE = 16  # the left operand holds the sparse entries of `gather_rows`
_ZERO, _ONE = np.float32(0), np.float32(1)
_MIN_EXPONENT = np.float32(-30)  # smaller probabilities lead to subnormal numbers, which are slow

type _Record = Any
_compile = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def _define_multiplication(lane_count: int) -> Callable[..., None]:
    @_compile
    def multiply(
        memory: Pointer,
        shape: tuple[int, int, int],
        left: tuple[int, int, int],
        right: int,
        product: int,
        buffer: _Record,
        flags: int,
        norms: int,
    ) -> None:
        (height, depth, width), (left_start, row_stride, depth_stride) = shape, left
        stride, values = buffer["stride"], buffer["values"]
        for column in range(0, width, lane_count):
            for row in range(0, height, TILE_HEIGHT):
                tile, offset = create_zeros(lane_count), row * stride + column
                left_offset, right_offset = left_start + row * row_stride, right + column
                if flags & _SPARSE:
                    for entry in range(left_offset, left_offset + depth, 2):
                        tile = gather_rows(tile, memory, entry, row_stride, right_offset)
                elif row_stride == 1:  # a constant stride saves an addition for each row
                    for _ in range(depth):
                        tile = add_outer_product(tile, memory, left_offset, 1, right_offset)
                        left_offset += depth_stride
                        right_offset += stride
                else:
                    for offset_in_row in range(left_offset, left_offset + depth):
                        tile = add_outer_product(
                            tile, memory, offset_in_row, row_stride, right_offset
                        )
                        right_offset += stride
                if flags & _ADD:
                    tile = add_tiles(tile, load_tile(memory, product + offset, stride, lane_count))
                if flags & _ACTIVATE:
                    tile = scale_unless_positive(tile, tile, NEGATIVE_SLOPE)
                if flags & _DIFFERENTIATE:
                    signs = load_tile(memory, values + offset, stride, lane_count)
                    tile = scale_unless_positive(tile, signs, NEGATIVE_SLOPE)
                store_tile(tile, memory, product + offset, stride)
                if flags & _MEASURE:
                    add_squared_norms(tile, memory, norms + row)

    return multiply


def _define_sparse_accumulation(lane_count: int) -> Callable[..., None]:
    @_compile
    def accumulate(memory: Pointer, layer: _Record) -> None:
        inputs, outputs = layer["inputs"], layer["outputs"]
        size, input_stride, stride = inputs["size"], inputs["stride"], outputs["stride"]
        for column in range(0, outputs["size"], lane_count):
            sums, gradient = layer["sums"] + column, outputs["gradient"] + column
            for row in range(0, CHUNK_SIZE, TILE_HEIGHT):
                tile = load_tile(memory, gradient + row * stride, stride, lane_count)
                start = inputs["values"] + row * input_stride
                for entry in range(start, start + size, 2):
                    scatter_rows(tile, memory, entry, input_stride, sums)

    return accumulate


_accumulate_sparse_narrow = _define_sparse_accumulation(NARROW_LANE_COUNT)
_accumulate_sparse_wide = _define_sparse_accumulation(WIDE_LANE_COUNT)
_multiply_narrow = _define_multiplication(NARROW_LANE_COUNT)
_multiply_wide = _define_multiplication(WIDE_LANE_COUNT)


@_compile
def _multiply(
    memory: Pointer,
    height: int,
    depth: int,
    left: tuple[int, int, int],
    right: int,
    product: int,
    buffer: _Record,
    flags: int,
    norms: int,
) -> None:
    """Compute product = left · right in the workspace `memory`.

    `right` and `product` are the offsets of matrices with the columns and the stride of `buffer`.
    `left` has `height` rows and `depth` columns, and is given as its offset, its row stride and its
    column stride. One of those strides is 1. The flag `_MEASURE` writes the squared norms of a
    chunk's rows to the offset `norms`.
    """
    if flags & _MEASURE:
        for row in range(CHUNK_SIZE):
            memory[norms + row] = _ZERO
    shape = height, depth, buffer["size"]
    if buffer["size"] <= NARROW_LANE_COUNT:
        _multiply_narrow(memory, shape, left, right, product, buffer, flags, norms)
    else:
        _multiply_wide(memory, shape, left, right, product, buffer, flags, norms)


@_compile
def _propagate_forward(memory: Pointer, layers: np.ndarray, flags: int, last_flags: int) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        inputs, outputs, prefix_size = layer["inputs"], layer["outputs"], layer["prefix_size"]
        _multiply(
            memory,
            np.int64(CHUNK_SIZE),
            prefix_size + inputs["size"],
            (inputs["values"] - prefix_size, inputs["stride"], np.int64(1)),
            layer["weights"],
            outputs["values"],
            outputs,
            (flags | _ACTIVATE if index + 1 < len(layers) else last_flags)
            | _SPARSE * layer["is_sparse"],
            outputs["value_norms"],
        )


@_compile
def _propagate_backward(memory: Pointer, layers: np.ndarray, flags: int, first_flags: int) -> None:
    """Propagate the gradient from the last layer's outputs to the first layer's inputs."""
    for index in range(len(layers) - 1, -1, -1):
        layer = layers[index]
        inputs, outputs = layer["inputs"], layer["outputs"]
        _multiply(
            memory,
            np.int64(CHUNK_SIZE),
            outputs["size"],
            (outputs["gradient"], outputs["stride"], np.int64(1)),
            layer["transposed"],
            inputs["gradient"],
            inputs,
            flags | _DIFFERENTIATE if index else first_flags,
            inputs["gradient_norms"],
        )


@_compile
def _scale_gradient(memory: Pointer, buffer: _Record) -> None:
    """Multiply each row's gradient by its entry of `_FACTORS`."""
    start, stride = buffer["gradient"], buffer["stride"]
    for column in range(0, buffer["size"], NARROW_LANE_COUNT):
        for row in range(0, CHUNK_SIZE, TILE_HEIGHT):
            offset = start + row * stride + column
            tile = load_tile(memory, offset, stride, NARROW_LANE_COUNT)
            store_tile(scale_rows(tile, memory, _FACTORS + row), memory, offset, stride)


@_compile
def _compute_clip_factor(norm: Any, clip: float) -> Any:
    return min(np.float32(clip) / (norm + np.float32(NORM_MARGIN)), _ONE)


@_compile
def _accumulate_clipped(memory: Pointer, layers: np.ndarray, clip: float) -> None:
    """Add each row's gradient to the sums, scaled to a norm of at most `clip` over all `layers`."""
    if clip:
        for row in range(CHUNK_SIZE):
            memory[_FACTORS + row] = _ZERO
        for index in range(len(layers)):
            layer = layers[index]
            values, gradients = layer["inputs"]["value_norms"], layer["outputs"]["gradient_norms"]
            label_count = np.float32(layer["prefix_size"] == 2)
            for row in range(CHUNK_SIZE):
                input_norm = memory[values + row] + _ONE + label_count * memory[_LABELS + row]
                memory[_FACTORS + row] += input_norm * memory[gradients + row]
        for row in range(CHUNK_SIZE):
            memory[_FACTORS + row] = _compute_clip_factor(math.sqrt(memory[_FACTORS + row]), clip)
    for index in range(len(layers)):
        layer = layers[index]
        inputs, outputs, prefix_size = layer["inputs"], layer["outputs"], layer["prefix_size"]
        if clip:
            _scale_gradient(memory, outputs)
        if layer["is_sparse"]:
            if outputs["size"] <= NARROW_LANE_COUNT:
                _accumulate_sparse_narrow(memory, layer)
            else:
                _accumulate_sparse_wide(memory, layer)
            continue
        _multiply(
            memory,
            prefix_size + inputs["size"],
            np.int64(CHUNK_SIZE),
            (inputs["values"] - prefix_size, np.int64(1), inputs["stride"]),
            outputs["gradient"],
            layer["sums"],
            outputs,
            np.int64(_ADD),
            np.int64(0),
        )


@_compile
def _compute_exponential(value: Any) -> Any:
    return math.exp(max(value, _MIN_EXPONENT))


@_compile
def _set_label_errors(
    memory: Pointer,
    logits: _Record,
    classifier_weight: float,
    penalties: np.ndarray,
    threshold: float,
    counts: np.ndarray,
) -> None:
    """Write the logits' gradient of α·BCE plus the decision adversary's penalty.

    Also add the rows' weights to `counts`, by label, group and decision.
    """
    for row in range(CHUNK_SIZE):
        label, weight = memory[_LABELS + row], memory[_WEIGHTS + row]
        group = int(memory[_GROUPS + row])
        logit = memory[logits["values"] + row * logits["stride"]]
        counts[int(label), group, np.int64(logit > threshold)] += weight
        odds = _compute_exponential(-abs(logit))
        label_error = (_ONE if logit > 0 else odds) / (_ONE + odds) - label
        odds = _compute_exponential(np.float32(-DECISION_SHARPNESS * abs(logit - threshold)))
        slope = odds / ((_ONE + odds) * (_ONE + odds))
        penalty = penalties[int(label), group, 0]
        error = np.float32(weight * (classifier_weight * label_error + 4 * penalty * slope))
        memory[logits["gradient"] + row * logits["stride"]] = error
        memory[logits["gradient_norms"] + row] = error * error


@_compile
def _set_class_errors(
    memory: Pointer,
    logits: _Record,
    classifier_weight: float,
    penalties: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Do as `_set_label_errors` does, for several classes. It overwrites the logits."""
    classes = range(logits["size"])
    for row in range(CHUNK_SIZE):
        label, group = int(memory[_LABELS + row]), int(memory[_GROUPS + row])
        values = logits["values"] + row * logits["stride"]
        gradient = logits["gradient"] + row * logits["stride"]
        weight, decision, peak = memory[_WEIGHTS + row], 0, memory[values]
        for column in classes:
            if memory[values + column] > peak:
                decision, peak = column, memory[values + column]
        counts[label, group, decision] += weight
        total = sharp_total = mean_penalty = norm = _ZERO
        for column in classes:
            exponent = memory[values + column] - peak
            memory[gradient + column] = _compute_exponential(exponent)
            memory[values + column] = _compute_exponential(
                np.float32(DECISION_SHARPNESS) * exponent
            )
            total += memory[gradient + column]
            sharp_total += memory[values + column]
            mean_penalty += np.float32(penalties[label, group, column]) * memory[values + column]
        mean_penalty /= sharp_total
        for column in classes:
            label_error = memory[gradient + column] / total - np.float32(column == label)
            slope = memory[values + column] / sharp_total
            penalty = penalties[label, group, column] - mean_penalty
            error = np.float32(weight * (classifier_weight * label_error + 4 * penalty * slope))
            memory[gradient + column] = error
            norm += error * error
        memory[logits["gradient_norms"] + row] = norm


@_compile
def _set_amount_errors(
    memory: Pointer,
    outputs: _Record,
    classifier_weight: float,
    penalties: np.ndarray,
    thresholds: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Do as `_set_label_errors` does, for an amount and the bins between `thresholds`."""
    for row in range(CHUNK_SIZE):
        weight, group = memory[_WEIGHTS + row], int(memory[_GROUPS + row])
        output, bin_id = memory[outputs["values"] + row * outputs["stride"]], 0
        for index in range(len(thresholds)):
            bin_id += output > thresholds[index]
        counts[0, group, bin_id] += weight
        upper = min(max(bin_id, 1), len(thresholds) - 1)
        fraction = (output - thresholds[upper - 1]) / (thresholds[upper] - thresholds[upper - 1])
        low, high = penalties[0, group, upper - 1], penalties[0, group, upper]
        penalty = low + min(max(fraction, 0.0), 1.0) * (high - low)
        label_error = AMOUNT_CURVATURE * (output - memory[_LABELS + row])
        error = np.float32(weight * (classifier_weight * label_error + penalty))
        memory[outputs["gradient"] + row * outputs["stride"]] = error
        memory[outputs["gradient_norms"] + row] = error * error


@_compile
def _set_group_errors(
    memory: Pointer, logits: _Record, skips_negatives: bool, head_count: int
) -> None:
    """Write the gradient of CE(group) with respect to the adversary's `logits`."""
    size = logits["size"] // head_count
    for row in range(CHUNK_SIZE):
        values = logits["values"] + row * logits["stride"]
        gradient = logits["gradient"] + row * logits["stride"]
        if head_count > 1:
            for column in range(logits["size"]):
                memory[gradient + column] = _ZERO
            head_offset = size * int(memory[_LABELS + row])
            values, gradient = values + head_offset, gradient + head_offset
        weight = memory[_WEIGHTS + row] * (memory[_LABELS + row] if skips_negatives else _ONE)
        peak = norm = _ZERO
        for column in range(size):
            peak = max(peak, memory[values + column])
        total = _compute_exponential(-peak)
        for column in range(size):
            memory[gradient + column] = _compute_exponential(memory[values + column] - peak)
            total += memory[gradient + column]
        for column in range(size):
            target = np.float32(memory[_GROUPS + row] == column + 1)
            error = weight * (memory[gradient + column] / total - target)
            memory[gradient + column] = error
            norm += error * error
        memory[logits["gradient_norms"] + row] = norm


@_compile
def _set_reconstruction_errors(
    memory: Pointer, outputs: _Record, features: _Record, reconstruction_weight: float
) -> None:
    """Write the gradient of β·MSE(features) with respect to the decoder's `outputs`.

    The buffers `outputs` and `features` have the same layout.
    """
    values, targets, gradient = outputs["values"], features["values"], outputs["gradient"]
    for row in range(CHUNK_SIZE):
        scale = np.float32(2 * reconstruction_weight / outputs["size"]) * memory[_WEIGHTS + row]
        start, norm = row * outputs["stride"], _ZERO
        for index in range(start, start + outputs["size"]):
            error = scale * (memory[values + index] - memory[targets + index])
            memory[gradient + index] = error
            norm += error * error
        memory[outputs["gradient_norms"] + row] = norm


@_compile
def _reverse_gradient(
    memory: Pointer, latent: _Record, fairness_weight: float, clip: float
) -> None:
    """Multiply the adversary's gradient of the latent by −γ, and clip it."""
    weight, norms = np.float32(fairness_weight), latent["gradient_norms"]
    for row in range(CHUNK_SIZE):
        factor = _compute_clip_factor(weight * math.sqrt(memory[norms + row]), clip)
        memory[_FACTORS + row] = -weight * factor if clip else -weight
    _scale_gradient(memory, latent)


_VECTOR = types.float32[::1]
_OBJECTIVE = typeof(Objective(0.0, 0.0, 0.0, 0.0, 0.0, False, False))


@compile_cached(
    (
        _VECTOR,
        from_dtype(LAYER)[::1],
        types.UniTuple(types.int64, 3),
        types.Tuple([types.float32[:, ::1], _VECTOR, _VECTOR, types.int64[::1], _VECTOR]),
        types.int64[::1],
        _OBJECTIVE,
        types.float64,
        types.float64[:, :, ::1],
        types.float64[::1],
        types.float64[:, :, ::1],
    )
)
def accumulate_rows(
    workspace: np.ndarray,
    layers: np.ndarray,
    starts: tuple[int, ...],
    table: tuple[np.ndarray, ...],
    batch: np.ndarray,
    objective: Objective,
    fairness_weight: float,
    penalties: np.ndarray,
    thresholds: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Add the rows `batch` to the layers' sums and to `counts`.

    `starts` has the indices of the first layers of the classifier, the decoder and the adversary.
    `table` has the first layer's inputs, the features' squared norms, the labels, the groups and
    the rows' weights.
    """
    features, feature_norms, labels, groups, weights = table
    memory = get_pointer(workspace, ())
    encoder, classifier = layers[: starts[0]], layers[starts[0] : starts[1]]
    decoder, adversary = layers[starts[1] : starts[2]], layers[starts[2] :]
    inputs, latent = encoder[0]["inputs"], encoder[-1]["outputs"]
    measure, no_flags = _MEASURE * (objective.learner_clip > 0), np.int64(0)
    adversary_measure = _MEASURE * (objective.adversary_clip > 0)
    for start in range(0, len(batch), CHUNK_SIZE):
        for row in range(CHUNK_SIZE):
            # The last chunk is filled with copies of a row, of weight zero.
            index = batch[min(start + row, len(batch) - 1)]
            memory[_WEIGHTS + row] = weights[index] if start + row < len(batch) else _ZERO
            memory[_LABELS + row], memory[_GROUPS + row] = labels[index], groups[index]
            memory[latent["values"] + row * latent["stride"] - 2] = labels[index]
            memory[inputs["value_norms"] + row] = feature_norms[index]
            offset = inputs["values"] + row * inputs["stride"]
            copy_values(memory, offset, get_pointer(features, (index,)), inputs["size"])
            ahead = get_pointer(features, (batch[min(start + row + CHUNK_SIZE, len(batch) - 1)],))
            for column in range(0, inputs["size"] + LINE_SIZE - 1, LINE_SIZE):
                prefetch(ahead, column)

        _propagate_forward(memory, encoder, measure, _ACTIVATE | _MEASURE)
        add: Any = no_flags
        if len(adversary):
            _propagate_forward(memory, adversary, adversary_measure, no_flags)
            logits = adversary[-1]["outputs"]
            _set_group_errors(
                memory, logits, objective.adversary_skips_negatives, objective.adversary_head_count
            )
            _propagate_backward(memory, adversary, adversary_measure, no_flags | _MEASURE)
            _accumulate_clipped(memory, adversary, objective.adversary_clip)
            _reverse_gradient(memory, latent, fairness_weight, objective.reversal_clip)
            add = _ADD
        if len(decoder):
            _propagate_forward(memory, decoder, measure, no_flags)
            outputs = decoder[-1]["outputs"]
            _set_reconstruction_errors(memory, outputs, inputs, objective.reconstruction_weight)
            _propagate_backward(memory, decoder, measure, add)
            add = _ADD
        _propagate_forward(memory, classifier, measure, no_flags)
        logits, weight = classifier[-1]["outputs"], objective.classifier_weight
        if objective.predicts_amount:
            _set_amount_errors(memory, logits, weight, penalties, thresholds, counts)
        elif logits["size"] > 1:
            _set_class_errors(memory, logits, weight, penalties, counts)
        else:
            _set_label_errors(memory, logits, weight, penalties, thresholds[0], counts)
        _propagate_backward(memory, classifier, measure, add | measure | _DIFFERENTIATE)
        _propagate_backward(memory, encoder[1:], measure, measure | _DIFFERENTIATE)
        _accumulate_clipped(memory, layers[: starts[2]], objective.learner_clip)


@compile_cached("(f4[::1], u4[::1], f4[::1])")
def scatter_values(workspace: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> None:
    for index in range(len(offsets)):
        workspace[offsets[index]] = values[index]


@compile_cached("(f4[::1], u4[::1], f8[::1])")
def flush_sums(workspace: np.ndarray, offsets: np.ndarray, totals: np.ndarray) -> None:
    """Add the sums at `offsets` to `totals`, and set them to zero."""
    for index in range(len(offsets)):
        totals[index] += workspace[offsets[index]]
        workspace[offsets[index]] = 0


@compile_cached("(f4[:, ::1], i4[::1], i4[::1], f4[::1], f4[:, ::1])", fastmath={"contract"})
def multiply_coordinates(
    product: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    right: np.ndarray,
) -> None:
    """Compute product = left · right, where `rows`, `columns` and `values` list left's entries."""
    for index in range(product.size):
        get_pointer(product, (0,))[index] = 0
    for index in range(len(values)):
        target, source = get_pointer(product, (rows[index],)), get_pointer(right, (columns[index],))
        value = values[index]
        for column in range(product.shape[1]):
            target[column] += value * source[column]
