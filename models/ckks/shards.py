"""A worker's encrypted rows: on its device up to a memory limit, and on its disk beyond that."""

import mmap
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from math import ceil, prod
from operator import setitem
from typing import IO, NamedTuple, Self

import numpy as np

from fairveil.core.system.threads import THREAD_COUNT
from fairveil.models.ckks.backends.base import TILE_COUNT, TILE_LENGTH, Array
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to, split_tiles
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, HIDDEN_LEVEL, SUM_LEVEL
from fairveil.models.ckks.serialization import parse_ciphertext, parse_ciphertexts

MAX_SHARD_BYTES = 2**33
MAX_PARSED_BYTES = 2**27  # of the blocks that threads parse at the same time
_VIEW_CHUNK_SIZE = 32  # the features whose views are rotated at a time


@dataclass(frozen=True)
class BlockSource:
    """A `Block` that is read only when it is stored. `name` is for error messages."""

    batch: int
    name: str
    read: Callable[[], bytes]
    read_groups: Callable[[], bytes] | None = None  # the `Block` of the party that holds them


class Shard(NamedTuple):
    """A few blocks of one batch, in one array.

    The two matrices are stored as [prime, tile, i, k, polynomial, coefficient], which is the order
    in which a product reads them.
    """

    rows: Array  # for the forward pass, in orbit order: i is the block, and k the feature
    views: Array  # for the backward pass: i is the feature, and k the view and the block
    terms: Array  # [block, term]: the constant feature, and then each group's stratum indicator

    @classmethod
    def from_buffer(cls, buffer: Array, layout: Layout) -> Self:
        """Divide a flat array, whose size is a multiple of `layout.block_bytes`."""
        block_count, width = 8 * len(buffer) // layout.block_bytes, layout.width
        shapes = [
            (FRESH_LEVEL, TILE_COUNT, block_count, width, 2, TILE_LENGTH),
            (SUM_LEVEL, TILE_COUNT, width, layout.view_count * block_count, 2, TILE_LENGTH),
            (block_count, 1 + layout.group_count, 2, HIDDEN_LEVEL, DEGREE),
        ]
        parts = []
        for shape in shapes:
            parts.append(buffer[: prod(shape)].reshape(shape))
            buffer = buffer[prod(shape) :]
        return cls(*parts)

    def get_rows(self) -> Array:
        """Return `rows` as a tiled matrix [block, feature]."""
        return _view_as_matrix(self.rows)

    def get_views(self) -> Array:
        """Return `views` as a tiled matrix [feature, view and block]."""
        return _view_as_matrix(self.views)


class ShardStore:
    """The shards of each batch."""

    def __init__(self, evaluator: Evaluator, layout: Layout, blocks: Sequence[BlockSource]) -> None:
        """Validate and store `blocks`."""
        memory_bytes = evaluator.backend.row_memory_bytes
        self._evaluator, self._layout = evaluator, layout
        self._loaders: dict[int, list[Callable[[], Array]]] = defaultdict(list)
        # Two streamed shards, and a copy of one, can be in memory beside the resident ones.
        is_resident = len(blocks) * layout.block_bytes <= memory_bytes
        shard_bytes = MAX_SHARD_BYTES if is_resident else min(memory_bytes // 4, MAX_SHARD_BYTES)
        fitting_count = shard_bytes // layout.block_bytes
        self._max_shard_size = max(1, min(fitting_count, evaluator.backend.shard_size))
        for batch in sorted({block.batch for block in blocks}):
            members = [block for block in blocks if block.batch == batch]
            shard_size = ceil(len(members) / ceil(len(members) / self._max_shard_size))
            for sources in batched(members, shard_size):
                buffer = self._create_shard(sources)
                memory_bytes -= len(sources) * layout.block_bytes
                is_resident = memory_bytes >= 0 or len(blocks) == 1
                loader = partial(_get_resident, buffer) if is_resident else self._spill(buffer)
                self._loaders[batch].append(loader)

    def count_shards(self, batch: int | None) -> int:
        return len(self._get_loaders(batch))

    def iterate_shards(self, batch: int | None) -> Iterator[Shard]:
        """Yield the shards of `batch`, or of all. Each is valid until the next is requested."""
        return (Shard.from_buffer(load(), self._layout) for load in self._get_loaders(batch))

    def _get_loaders(self, batch: int | None) -> list[Callable[[], Array]]:
        batches = self._loaders if batch is None else [batch]
        return [loader for index in batches for loader in self._loaders.get(index, [])]

    def _create_shard(self, sources: Sequence[BlockSource]) -> Array:
        layout, backend = self._layout, self._evaluator.backend
        buffer = backend.allocate((len(sources) * layout.block_bytes // 8,))
        shard = Shard.from_buffer(buffer, layout)
        thread_count = int(
            np.clip(MAX_PARSED_BYTES // layout.serialized_block_bytes, 1, THREAD_COUNT)
        )
        with ThreadPoolExecutor(thread_count + 1) as threads:
            # Faulting in the pages takes as long as encrypting them, so it runs beside that.
            faulted = threads.submit(setitem, buffer, slice(None, None, mmap.PAGESIZE // 8), 0)
            for indices in batched(range(len(sources)), thread_count):
                parsed = list(threads.map(self._parse_block, (sources[i] for i in indices)))
                faulted.result()
                for index, (residues, labels) in zip(indices, parsed, strict=True):
                    self._store_block(shard, index, backend.upload(residues), labels)
        return buffer

    def _parse_block(self, source: BlockSource) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a block's features and indicators, and its labels if its groups are separate."""
        layout, block, labels = self._layout, Block.from_bytes(source.read(), source.name), None
        indicators, group_count = block.indicators, layout.group_count - layout.has_ungrouped
        if source.read_groups and len(indicators) == 1:
            labels = parse_ciphertexts(indicators, FRESH_LEVEL, source.name)
            group_count = layout.group_count
            indicators = Block.from_bytes(source.read_groups(), source.name).indicators
        counts, expected = (len(block.features), len(indicators)), (layout.width, group_count)
        if counts != expected:
            reason = f"a block has {counts} features and groups, and the schema has {expected}"
            raise MalformedDataError.describe(source.name, reason)
        residues = np.empty((layout.width + layout.group_count, 2, FRESH_LEVEL, DEGREE))
        residues[sum(counts) :] = 0
        for data, out in zip(block.features + indicators, residues, strict=False):
            parse_ciphertext(data, FRESH_LEVEL, source.name, out)
        return residues, labels

    def _store_block(
        self, shard: Shard, index: int, residues: Array, labels: np.ndarray | None
    ) -> None:
        evaluator, layout = self._evaluator, self._layout
        features, indicators = residues[: layout.width], residues[layout.width :]
        if labels is not None:  # the product spends the last prime, which indicators do not need
            factor = evaluator.backend.upload(labels)[None, None]
            products = evaluator.multiply_matrices(indicators[None, :, None], factor)
            indicators = evaluator.rescale(evaluator.relinearize(products[0, :, 0]))
        shard.terms[index, 0] = mod_switch_to(features[-1], HIDDEN_LEVEL)
        shard.terms[index, 1:] = mod_switch_to(indicators, HIDDEN_LEVEL)
        rows, views = shard.get_rows()[index], shard.get_views()[:, index :: len(shard.terms)]
        for start in range(0, layout.width, _VIEW_CHUNK_SIZE):
            chunk = slice(start, start + _VIEW_CHUNK_SIZE)
            rows[chunk] = split_tiles(evaluator.convert_to_orbits(features[chunk])[..., :DEGREE])
            unrotated = [mod_switch_to(features[chunk], SUM_LEVEL)] * layout.view_count
            rotated = evaluator.rotate_each(unrotated, layout.view_steps)
            views[chunk] = split_tiles(rotated.swapaxes(0, 1))

    def _spill(self, buffer: Array) -> Callable[[], Array]:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(self._evaluator.backend.download(buffer).data)
        self._file.flush()
        return partial(self._read_spilled, offset, len(buffer))

    def _read_spilled(self, offset: int, size: int) -> Array:
        residues = self._read_buffer[:size]
        self._file.seek(offset)
        self._file.readinto(residues.data)  # type: ignore[attr-defined]
        return self._evaluator.backend.upload(residues)

    @cached_property
    def _file(self) -> IO[bytes]:
        """A file without a name, which is deleted however the process ends."""
        return tempfile.TemporaryFile()

    @cached_property
    def _read_buffer(self) -> np.ndarray:
        return np.empty(self._max_shard_size * self._layout.block_bytes // 8)


def _get_resident(buffer: Array) -> Array:
    return buffer


def _view_as_matrix(stored: Array) -> Array:
    """View [prime, tile, i, k, polynomial] as [i, k, polynomial, prime, tile], on any device."""
    return stored.swapaxes(0, 2).swapaxes(1, 3).swapaxes(2, 4).swapaxes(3, 4)
