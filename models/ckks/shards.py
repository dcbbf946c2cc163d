"""A worker's encrypted rows: on its device up to a memory limit, and on its disk beyond that.

A shard is the views of a few blocks of one batch: ciphertexts [view, block, feature or group].
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from math import ceil, prod
from typing import IO

import numpy as np

from fairveil.models.ckks.backends.base import Array
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, HIDDEN_LEVEL
from fairveil.models.ckks.serialization import parse_ciphertext, parse_ciphertexts

MAX_SHARD_BYTES = 2**30


@dataclass(frozen=True)
class BlockSource:
    """A `Block` that is read only when it is stored. `name` is for error messages."""

    batch: int
    name: str
    read: Callable[[], bytes]
    read_groups: Callable[[], bytes] | None = None  # the `Block` of the party that holds them


def _get_resident(shard: Array) -> Array:
    return shard


class ShardStore:
    def __init__(self, evaluator: Evaluator, layout: Layout, blocks: Sequence[BlockSource]) -> None:
        """Validate and store `blocks`."""
        memory_bytes = evaluator.backend.row_memory_bytes
        self._evaluator, self._layout = evaluator, layout
        self._loaders: dict[int, list[Callable[[], Array]]] = defaultdict(list)
        # Two streamed shards, and a copy of one, can be in memory beside the resident ones.
        fitting_count = min(memory_bytes // 4, MAX_SHARD_BYTES) // layout.block_bytes
        self._max_shard_size = max(1, min(fitting_count, evaluator.backend.shard_size))
        for batch in sorted({block.batch for block in blocks}):
            members = [block for block in blocks if block.batch == batch]
            shard_size = ceil(len(members) / ceil(len(members) / self._max_shard_size))
            for sources in batched(members, shard_size):
                shard = self._create_shard(sources)
                memory_bytes -= len(sources) * layout.block_bytes
                is_resident = memory_bytes >= 0 or len(blocks) == 1
                loader = partial(_get_resident, shard) if is_resident else self._spill(shard)
                self._loaders[batch].append(loader)

    def count_shards(self, batch: int | None) -> int:
        return len(self._get_loaders(batch))

    def iterate_shards(self, batch: int | None) -> Iterator[Array]:
        """The shards of `batch`, or of all batches. Each is valid until the next is requested."""
        return (load() for load in self._get_loaders(batch))

    def _get_loaders(self, batch: int | None) -> list[Callable[[], Array]]:
        batches = self._loaders if batch is None else [batch]
        return [loader for index in batches for loader in self._loaders.get(index, [])]

    def _create_shard(self, sources: Sequence[BlockSource]) -> Array:
        layout, backend = self._layout, self._evaluator.backend
        shape = len(sources), layout.width + layout.group_count, 2, FRESH_LEVEL, DEGREE
        residues = np.empty(shape)
        labels: dict[int, np.ndarray] = {}

        def parse(index: int) -> None:
            if (label := self._parse_block(sources[index], residues[index])) is not None:
                labels[index] = label

        backend.run_tasks([partial(parse, index) for index in range(len(sources))])
        shard = backend.upload(residues)
        for index, label in labels.items():
            self._join_labels(shard[index, layout.width :], backend.upload(label))
        return self._evaluator.rotate_each([shard] * layout.view_count, layout.view_steps)

    def _parse_block(self, source: BlockSource, out: np.ndarray) -> np.ndarray | None:
        """Returns the labels, if `out` has received the groups' indicators in place of cells."""
        layout, block, labels = self._layout, Block.from_bytes(source.read(), source.name), None
        cells, cell_count = block.cells, layout.group_count - layout.has_ungrouped
        if source.read_groups and len(cells) == 1:
            labels = parse_ciphertexts(cells, FRESH_LEVEL, source.name)
            cell_count = layout.group_count
            cells = Block.from_bytes(source.read_groups(), source.name).cells
        if (counts := (len(block.features), len(cells))) != (
            expected := (layout.width, cell_count)
        ):
            reason = f"a block has {counts} features and groups, and the schema has {expected}"
            raise MalformedDataError.describe(source.name, reason)
        out[sum(counts) :] = 0
        for data, residues in zip(block.features + cells, out, strict=False):
            parse_ciphertext(data, FRESH_LEVEL, source.name, residues)
        return labels

    def _join_labels(self, groups: Array, labels: Array) -> None:
        """Turn indicators into cells. That spends the last prime, which cells do not need."""
        products = self._evaluator.multiply_matrices(groups[None, :, None], labels[None, None])
        cells = self._evaluator.rescale(self._evaluator.relinearize(products[0, :, 0]))
        groups[:, :, :HIDDEN_LEVEL] = cells

    def _spill(self, shard: Array) -> Callable[[], Array]:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(self._evaluator.backend.download(shard).data)
        self._file.flush()
        return partial(self._read_spilled, offset, tuple(shard.shape))

    def _read_spilled(self, offset: int, shape: tuple[int, ...]) -> Array:
        residues = self._read_buffer[: prod(shape)]
        self._file.seek(offset)
        self._file.readinto(residues.data)  # type: ignore[attr-defined]
        return self._evaluator.backend.upload(residues.reshape(shape))

    @cached_property
    def _file(self) -> IO[bytes]:
        """It has no name, so it is deleted however the process ends."""
        return tempfile.TemporaryFile()

    @cached_property
    def _read_buffer(self) -> np.ndarray:
        return np.empty(self._max_shard_size * self._layout.block_bytes // 8)
