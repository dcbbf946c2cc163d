"""The head's circuit on encrypted rows and encrypted weights.

The two outputs are the real and imaginary part of one number, and the key holder has folded the
second layer into the first, so the output is the plain sum of the squares of z = x·W:

    level 4   z = x·W
    level 3   δ = Σ z² + bias - label;   δ·z
    level 2   Σ δ·z·x and Σ δ over the rows

The moments Σ indicator·x·xᵀ of rows that came without them use the same circuit, with the identity
as W and a stratum's indicator in place of δ. Shapes in this module count ciphertexts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fairveil.models.ckks.backends.base import MAX_SHIFT, Array
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to, split_tiles
from fairveil.models.ckks.layout import FEATURE_CHUNK_SIZE, Layout
from fairveil.models.ckks.packing import (
    get_packing_steps,
    sum_and_pack_ciphertexts,
    unpack_ciphertexts,
)
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, HIDDEN_LEVEL, SUM_LEVEL
from fairveil.models.ckks.shards import Shard, ShardStore
from fairveil.models.quadratic.weights import HIDDEN_SIZE


def get_rotation_steps(layout: Layout) -> set[int]:
    """Return the steps of the rotation keys that the circuit uses."""
    lane_steps = (2**power for power in range(HIDDEN_SIZE.bit_length() - 1))
    replica_steps = [-layout.replica_count] if layout.replica_count > 1 else []
    return {*layout.weight_steps, *lane_steps, *replica_steps, *get_packing_steps()}


@dataclass(frozen=True)
class PackedWeights:
    """The weights of `features` and then `offset_count` offsets, as `pack_slots` arranged them.

    An offset is the factor of the constant feature, which gives the bias, or that of the label.
    """

    ciphertexts: Array
    packing_factor: int
    features: range
    offset_count: int


class _Weights(NamedTuple):
    features: slice
    orbits: Array  # one for each feature, from `Evaluator.convert_to_orbits`
    offsets: Array  # one for each of the first terms of a `Shard`


@dataclass(frozen=True)
class Circuit:
    """The computations that a worker runs on its rows."""

    evaluator: Evaluator
    layout: Layout
    store: ShardStore

    def compute_outputs(self, batch: int | None, packed: PackedWeights) -> Array:
        """Return one ciphertext for each block, with each row's output in the row's slot."""
        weights, shards = self._unpack_weights(packed), self.store.iterate_shards(batch)
        return self._concatenate([self._compute_shard_outputs(shard, weights) for shard in shards])

    def compute_gradient(self, batch: int | None, packed: PackedWeights) -> Array:
        """Return Σ δ·z·x for each feature and then Σ δ times the constant, packed."""
        evaluator, weights, error_sum = self.evaluator, self._unpack_weights(packed), None
        sums = _ProductSums(evaluator, self.layout, 0, self.store.count_shards(batch))
        for shard in self.store.iterate_shards(batch):
            sums.begin_shard(shard)
            errors = self._compute_shard_outputs(shard, weights, sums.add_blocks)
            sums.end_shard(shard)
            constants = shard.terms[None, None, :, 0]
            error_sum = evaluator.multiply_matrices(errors[None, None], constants, error_sum)
        assert error_sum is not None
        error_sum = evaluator.relinearize(evaluator.rescale(error_sum[0, 0]))
        return self._pack([*sums.chunks, evaluator.rotate_and_sum(error_sum, HIDDEN_SIZE)])

    def compute_moments(self, packed: PackedWeights, groups: Sequence[int]) -> Array:
        """Return Σ indicator·z·x for `groups`, from the weights' first feature on, packed.

        It covers all batches. With no `groups`, the indicators of all groups are added up.
        """
        weights = self._unpack_weights(packed)
        arguments = self.evaluator, self.layout, packed.features.start
        selections = [slice(1 + group, 2 + group) for group in groups] or [slice(1, None)]
        sums = [_ProductSums(*arguments, self.store.count_shards(None)) for _ in selections]

        def add_blocks(terms: Array, blocks: slice, hidden: Array) -> None:
            for selection, group_sums in zip(selections, sums, strict=True):
                indicators = self.evaluator.sum(terms[blocks, selection].swapaxes(0, 1))
                group_sums.add_blocks(blocks, hidden, indicators)

        for shard in self.store.iterate_shards(None):
            for group_sums in sums:
                group_sums.begin_shard(shard)
            self._run_forward(shard, weights, partial(add_blocks, shard.terms))
            for group_sums in sums:
                group_sums.end_shard(shard)
        return self._pack([chunk for group_sums in sums for chunk in group_sums.chunks])

    def _compute_shard_outputs(
        self,
        shard: Shard,
        weights: _Weights,
        consume: Callable[[slice, Array, Array], None] = lambda *_: None,
    ) -> Array:
        """Return each block's output. `consume` gets slices of blocks, with their z and outputs."""
        outputs = self.evaluator.backend.allocate((len(shard.terms), 2, HIDDEN_LEVEL, DEGREE))

        def compute(blocks: slice, hidden: Array) -> None:
            outputs[blocks] = self._compute_output(hidden, shard.terms[blocks], weights.offsets)
            consume(blocks, hidden, outputs[blocks])

        self._run_forward(shard, weights, compute)
        return outputs

    def _unpack_weights(self, packed: PackedWeights) -> _Weights:
        evaluator, factor, width = self.evaluator, packed.packing_factor, len(packed.features)
        orbits = evaluator.backend.allocate((width, 2, FRESH_LEVEL, DEGREE + MAX_SHIFT))
        offsets = evaluator.backend.allocate((packed.offset_count, 2, HIDDEN_LEVEL, DEGREE))

        def unpack(indices: slice) -> None:
            first = indices.start * factor
            stop = min(indices.stop * factor, width + len(offsets))
            unpacked = unpack_ciphertexts(
                evaluator, packed.ciphertexts[indices], factor, stop - first
            )
            features = orbits[first:stop]
            evaluator.convert_to_orbits(unpacked[: len(features)], out=features)
            others = mod_switch_to(unpacked[len(features) :], HIDDEN_LEVEL)
            offsets[max(0, first - width) :][: len(others)] = others

        evaluator.run_on_slices(unpack, len(packed.ciphertexts), factor)
        # The groups' indicators add up to the label, so each of them takes the label's offset.
        offsets = self._concatenate([offsets[:1], *[offsets[1:]] * self.layout.group_count])
        return _Weights(slice(packed.features.start, packed.features.stop), orbits, offsets)

    def _run_forward(
        self, shard: Shard, weights: _Weights, consume: Callable[[slice, Array], None]
    ) -> None:
        """Pass slices of the shard's blocks to `consume`, each with its z [block, weight step]."""
        backend, rows = self.evaluator.backend, shard.get_rows()

        def run_pass(blocks: slice) -> None:
            hidden = self.evaluator.multiply_by_rotations(
                rows[blocks, weights.features], weights.orbits, self.layout.weight_steps
            )
            consume(blocks, hidden.swapaxes(0, 1))

        # The blocks that cannot give every thread a pass of its own share all the threads.
        shared_count = len(rows) % backend.thread_count
        self.evaluator.run_on_slices(
            run_pass, len(rows) - shared_count, backend.task_size // backend.pass_size
        )
        for start in range(len(rows) - shared_count, len(rows), backend.pass_size):
            run_pass(slice(start, start + backend.pass_size))

    def _compute_output(self, hidden: Array, terms: Array, offsets: Array) -> Array:
        """Return Σ z² plus the bias for each block. The label's offsets turn that into δ."""
        evaluator, replica_count = self.evaluator, self.layout.replica_count
        total = evaluator.multiply_matrices(hidden[:, None], hidden[:, None])
        evaluator.multiply_matrices(
            terms[None, :, : len(offsets)], offsets[None, None], total.swapaxes(0, 1)
        )
        output = evaluator.relinearize(total[:, 0, 0])
        if replica_count == 1:
            return output
        # Each of a row's slots gets the sum of all of them, and of empty slots only.
        return evaluator.rotate(evaluator.rotate_and_sum(output, 2 * replica_count), -replica_count)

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
    modulo `HIDDEN_SIZE` add up to the sum for hidden unit h over all rows.
    """

    def __init__(
        self, evaluator: Evaluator, layout: Layout, first_feature: int, shard_count: int
    ) -> None:
        self._evaluator, self._layout, self._remaining_count = evaluator, layout, shard_count
        self._features = _split_features(range(first_feature, layout.width))
        self._weighted: Array = None  # [column and view, block]
        self.chunks: list[Array] = [None] * len(self._features)

    def begin_shard(self, shard: Shard) -> None:
        shape = len(self._layout.weight_steps), len(shard.terms), 2, SUM_LEVEL, DEGREE
        self._weighted = self._evaluator.backend.allocate(shape)

    def add_blocks(self, blocks: slice, hidden: Array, factors: Array) -> None:
        """Multiply each block's z by its factor, and rotate the results to match the views."""
        evaluator, layout = self._evaluator, self._layout
        products = evaluator.multiply_matrices(hidden[:, :, None], factors[:, None, None])
        steps = [(column, view) for column in layout.column_steps for view in layout.view_steps]

        def reduce(indices: slice) -> None:
            for (column, view), out in zip(steps[indices], self._weighted[indices], strict=True):
                # The weights' rotation and the view's add up to the column's.
                product = products[:, (column - view) % HIDDEN_SIZE // layout.replica_count, 0]
                weighted = evaluator.relinearize(evaluator.rescale(product))
                evaluator.rotate_each([weighted], [view], out=out[None, blocks])

        evaluator.run_on_slices(reduce, len(steps), len(hidden))

    def end_shard(self, shard: Shard) -> None:
        self._remaining_count -= 1
        columns = self._weighted.reshape(1, self._layout.column_count, -1, 2, SUM_LEVEL, DEGREE)
        for index, chunk in enumerate(self._features):
            total = self._evaluator.multiply_tiled(
                split_tiles(columns), shard.get_views()[None, chunk], self.chunks[index]
            )
            self.chunks[index] = total if self._remaining_count else self._sum_columns(total[0])

    def _sum_columns(self, products: Array) -> Array:
        """Undo each column's rotation, so that a hidden unit has the same slots in all of them."""
        evaluator = self._evaluator
        sums = evaluator.backend.allocate(products[0, :, :2].shape)

        def sum_columns(features: slice) -> None:
            total = evaluator.relinearize(products[0, features])
            for column, step in zip(products[1:], self._layout.column_steps[1:], strict=True):
                rotated = evaluator.rotate(
                    evaluator.relinearize(column[features]), HIDDEN_SIZE - step
                )
                evaluator.add(total, rotated, out=total)
            sums[features] = total

        evaluator.run_on_slices(sum_columns, len(sums), 1)
        return sums


def _split_features(features: range) -> list[slice]:
    starts = features[::FEATURE_CHUNK_SIZE]
    return [slice(start, min(start + FEATURE_CHUNK_SIZE, features.stop)) for start in starts]
