"""The head's circuit on encrypted rows and encrypted weights.

The two outputs are the real and imaginary part of one number, and the key holder has folded the
second layer into the first, so the output is the plain sum of the squares of z = x·W:

    level 4   z = x·W
    level 3   δ = Σ z² + bias - label;   δ·z
    level 2   Σ δ·z·x and Σ δ over the rows

The moments Σ cell·x·xᵀ use the same circuit, with the identity as W and the cell in place of δ.
Shapes in this module count ciphertexts. Rows of a matrix are (view, block) pairs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fairveil.models.ckks.backends.base import Array
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to
from fairveil.models.ckks.layout import FEATURE_CHUNK_SIZE, Layout
from fairveil.models.ckks.packing import (
    get_packing_steps,
    sum_and_pack_ciphertexts,
    unpack_ciphertexts,
)
from fairveil.models.ckks.parameters import HIDDEN_LEVEL, SUM_LEVEL
from fairveil.models.ckks.shards import ShardStore
from fairveil.models.quadratic.weights import HIDDEN_SIZE


def get_rotation_steps(layout: Layout) -> set[int]:
    """The rotation keys that the circuit uses."""
    lane_steps = (2**power for power in range(HIDDEN_SIZE.bit_length() - 1))
    view_steps = (sign * step for step in layout.view_steps for sign in (1, -1))
    return {*view_steps, *layout.column_steps, *lane_steps, *get_packing_steps()}


@dataclass(frozen=True)
class PackedWeights:
    """The weights of `features`, as `pack_slots` arranged them."""

    ciphertexts: Array
    packing_factor: int
    features: range


@dataclass(frozen=True)
class Circuit:
    evaluator: Evaluator
    layout: Layout
    store: ShardStore

    def compute_outputs(self, batch: int | None, weights: PackedWeights, offsets: Array) -> Array:
        """One ciphertext for each block, with each row's output in the row's slot."""
        pairs = self._iterate_hidden(batch, weights)
        return self._concatenate([self._compute_output(shard, z, offsets) for shard, z in pairs])

    def compute_gradient(self, batch: int | None, weights: PackedWeights, offsets: Array) -> Array:
        """Σ δ·z·x for each feature, then Σ δ times the constant, packed."""
        evaluator, layout = self.evaluator, self.layout
        sums = _ProductSums(evaluator, layout, 0, self.store.count_shards(batch))
        error_sum = None
        for shard, hidden in self._iterate_hidden(batch, weights):
            errors = self._compute_output(shard, hidden, offsets)
            views = evaluator.rotate_each([errors] * layout.view_count, layout.view_steps)
            sums.add_shard(shard, hidden, views)
            constants = mod_switch_to(shard[0, :, layout.width - 1], HIDDEN_LEVEL)
            error_sum = evaluator.multiply_matrices(
                errors[None, None], constants[None, None], error_sum
            )
        assert error_sum is not None
        error_sum = evaluator.relinearize(evaluator.rescale(error_sum[0, 0]))
        return self._pack([*sums.chunks, evaluator.rotate_and_sum(error_sum, HIDDEN_SIZE)])

    def compute_moments(self, weights: PackedWeights, groups: Sequence[int]) -> Array:
        """Σ cell·z·x over all batches, for `groups` and the weights' first feature on, packed.

        With no `groups`, the cells of all groups are added up.
        """
        arguments = self.evaluator, self.layout, weights.features.start
        selections = [slice(group, group + 1) for group in groups] or [slice(None)]
        sums = [_ProductSums(*arguments, self.store.count_shards(None)) for _ in selections]
        for shard, hidden in self._iterate_hidden(None, weights):
            cells = mod_switch_to(shard[:, :, self.layout.width :], HIDDEN_LEVEL)
            for selection, group_sums in zip(selections, sums, strict=True):
                selected = cells[:, :, selection].swapaxes(1, 2).swapaxes(0, 1)
                group_sums.add_shard(shard, hidden, self.evaluator.sum(selected))
        return self._pack([chunk for group_sums in sums for chunk in group_sums.chunks])

    def _iterate_hidden(
        self, batch: int | None, weights: PackedWeights
    ) -> Iterator[tuple[Array, Array]]:
        """Each shard with its z [row, column]."""
        chunks = _split_features(weights.features)
        columns: Iterable[Array] = map(partial(self._expand_weights, weights), chunks)
        if self.store.count_shards(batch) > 1:
            columns = list(columns)
        for shard in self.store.iterate_shards(batch):
            yield shard, self._compute_hidden(_merge_rows(shard), zip(chunks, columns, strict=True))

    def _expand_weights(self, weights: PackedWeights, chunk: slice) -> Array:
        """[column, feature] for the features of `chunk`."""
        factor, count = weights.packing_factor, chunk.stop - chunk.start
        first = (chunk.start - weights.features.start) // factor
        packed = weights.ciphertexts[first : first - (-count // factor)]
        unpacked = unpack_ciphertexts(self.evaluator, packed, factor, count)
        steps = self.layout.column_steps
        return self.evaluator.rotate_each([unpacked] * len(steps), steps)

    def _compute_hidden(self, rows: Array, weights: Iterable[tuple[slice, Array]]) -> Array:
        total = None
        for chunk, columns in weights:
            total = self.evaluator.multiply_matrices(rows[None, :, chunk], columns[None], total)
        total = self.evaluator.relinearize(total)
        return self.evaluator.rescale(total)[0]

    def _compute_output(self, shard: Array, hidden: Array, offsets: Array) -> Array:
        """Σ z² plus the bias, [block]. A second offset subtracts the label, which gives δ."""
        evaluator, width = self.evaluator, self.layout.width
        squares = evaluator.multiply_matrices(hidden[:, None], hidden[:, None])
        squares = squares.reshape(*shard.shape[:2], *squares.shape[-3:])
        # The groups' cells add up to the label, so each of them takes the label's offset.
        terms = mod_switch_to(shard[0, :, width - 1 : width - 1 + len(offsets)], HIDDEN_LEVEL)
        evaluator.multiply_matrices(terms[None], offsets[None, None], squares[:1, :, None])
        steps = [-step for step in self.layout.view_steps]
        return evaluator.sum(evaluator.rotate_each(evaluator.relinearize(squares), steps))

    def _pack(self, arrays: Sequence[Array]) -> Array:
        return sum_and_pack_ciphertexts(self.evaluator, self._concatenate(arrays))

    def _concatenate(self, arrays: Sequence[Array]) -> Array:
        out = self.evaluator.backend.allocate((sum(map(len, arrays)), *arrays[0].shape[1:]))
        start = 0
        for array in arrays:
            out[start : (start := start + len(array))] = array
        return out


class _ProductSums:
    """Accumulates factor·z·x over `shard_count` shards, for the features from `first_feature` on.

    After the last shard, `chunks` holds a ciphertext for each feature. Its slots that equal h
    modulo HIDDEN add up to the sum for hidden unit h over all rows.
    """

    def __init__(
        self, evaluator: Evaluator, layout: Layout, first_feature: int, shard_count: int
    ) -> None:
        self._evaluator, self._layout, self._remaining_count = evaluator, layout, shard_count
        self._features = _split_features(range(first_feature, layout.width))
        self.chunks: list[Array] = [None] * len(self._features)

    def add_shard(self, shard: Array, hidden: Array, factors: Array) -> None:
        """`factors` is [view, block], rotated like the shard's views."""
        evaluator = self._evaluator
        self._remaining_count -= 1
        weighted = evaluator.multiply_matrices(
            hidden[:, :, None], _merge_rows(factors)[:, None, None]
        )
        weighted = evaluator.rescale(weighted[:, :, 0])
        weighted = evaluator.relinearize(weighted).swapaxes(0, 1)
        features = mod_switch_to(_merge_rows(shard), SUM_LEVEL).swapaxes(0, 1)
        for index, chunk in enumerate(self._features):
            total = evaluator.multiply_matrices(
                weighted[None], features[None, chunk], self.chunks[index]
            )
            self.chunks[index] = total if self._remaining_count else self._sum_columns(total[0])

    def _sum_columns(self, products: Array) -> Array:
        """Undo each column's rotation, so that a hidden unit has the same slots in all of them."""
        evaluator, total = self._evaluator, self._evaluator.relinearize(products[0])
        for column, step in zip(products[1:], self._layout.column_steps[1:], strict=True):
            evaluator.add(
                total,
                evaluator.rotate(evaluator.relinearize(column), HIDDEN_SIZE - step),
                out=total,
            )
        return total


def _split_features(features: range) -> list[slice]:
    starts = features[::FEATURE_CHUNK_SIZE]
    return [slice(start, min(start + FEATURE_CHUNK_SIZE, features.stop)) for start in starts]


def _merge_rows(array: Array) -> Array:
    """Merge the view and block axes."""
    return array.reshape(-1, *array.shape[2:])
