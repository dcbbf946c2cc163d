"""The positions of rows and hidden units in a ciphertext's slots. Every party knows them.

A block is one ciphertext for each feature and each group, with one row in each slot. A weight
ciphertext repeats the 16 hidden units of one feature along its slots. For every row to meet every
unit, the two are multiplied at all 16 relative rotations.

The backward pass must undo those rotations before it can add the terms of one unit. A worker
stores `view_count` rotations of each block for that, and rotates the sums of the remaining
`column_count`. More views cost memory, and save key switches in a step.

A small table has slots to spare, so each row fills `replica_count` adjacent ones, and meets that
many units in one product. As many empty slots follow, which keep the rows' sums apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np

from fairveil.models.ckks.parameters import (
    DEGREE,
    FRESH_LEVEL,
    HIDDEN_LEVEL,
    SLOT_COUNT,
    SUM_LEVEL,
)
from fairveil.models.quadratic.weights import HIDDEN_SIZE

VIEW_COUNTS = (1, 2, 4, 8, 16)
REPLICA_COUNTS = (1, 2, 4, 8)
MAX_BATCH_SIZE = 2**30
# The sums are reduced for this many features at a time, which bounds their intermediate results.
FEATURE_CHUNK_SIZE = 64
PRIME_BYTES = 2 * DEGREE * 8  # of a ciphertext, for each of its primes


@dataclass(frozen=True)
class Layout:
    """The shape of the encrypted rows, their division into batches, and their stored views."""

    width: int
    group_count: int
    batch_sizes: tuple[int, ...]
    view_count: int = 1
    # The batch of each block. By default, each batch in turn has the fewest blocks that hold it.
    block_batches: tuple[int, ...] = ()
    has_ungrouped: bool = False  # the last group is that of the people who have none
    replica_count: int = 1

    def __post_init__(self) -> None:
        if self.replica_count not in REPLICA_COUNTS:
            raise ValueError(f"replica_count is {self.replica_count}, and not in {REPLICA_COUNTS}")
        if self.view_count not in self.view_counts:
            raise ValueError(f"view_count is {self.view_count}, and not in {self.view_counts}")
        if not all(0 < size <= MAX_BATCH_SIZE for size in self.batch_sizes):
            raise ValueError(f"each of batch_sizes must be from 1 to {MAX_BATCH_SIZE:,}")
        if not self.block_batches:
            sizes = enumerate(self.batch_sizes)
            batches = (batch for batch, size in sizes for _ in range(0, size, SLOT_COUNT))
            object.__setattr__(self, "block_batches", tuple(batches))

    @classmethod
    def from_own_rows(cls, width: int, group_count: int, row_count: int, batch_count: int) -> Self:
        """Lay out rows that are encrypted for one plan, in equal batches and with replicas."""
        sizes = get_batch_sizes(row_count, batch_count)
        fitting = (count for count in REPLICA_COUNTS if 2 * count * max(sizes) <= SLOT_COUNT)
        return cls(width, group_count, sizes, replica_count=max(fitting, default=1))

    @property
    def block_count(self) -> int:
        return len(self.block_batches)

    @property
    def view_counts(self) -> list[int]:
        """The values that `view_count` may have."""
        return [count for count in VIEW_COUNTS if count <= len(self.weight_steps)]

    @property
    def column_count(self) -> int:
        return len(self.column_steps)

    @property
    def weight_steps(self) -> range:
        """The rotations of the weights in the forward pass."""
        return range(0, HIDDEN_SIZE, self.replica_count)

    @property
    def view_steps(self) -> range:
        return self.weight_steps[: self.view_count]

    @property
    def column_steps(self) -> range:
        return self.weight_steps[:: self.view_count]

    @property
    def block_bytes(self) -> int:
        """The memory that a worker needs to store one block."""
        feature_primes = self.width * (FRESH_LEVEL + self.view_count * SUM_LEVEL)
        return (feature_primes + (1 + self.group_count) * HIDDEN_LEVEL) * PRIME_BYTES

    @property
    def serialized_block_bytes(self) -> int:
        return (self.width + self.group_count) * FRESH_LEVEL * PRIME_BYTES


def get_batch_sizes(row_count: int, batch_count: int) -> tuple[int, ...]:
    """Return `batch_count` sizes that differ by at most one."""
    return tuple((row_count + index) // batch_count for index in range(batch_count))


def split_into_blocks(row_indices: np.ndarray) -> Sequence[np.ndarray]:
    return np.array_split(row_indices, ceil(len(row_indices) / SLOT_COUNT))


def get_row_slots(row_count: int, replica_count: int = 1) -> np.ndarray:
    """Return the slots [replica, row] of a block.

    They start at the middle slot, as rotations are noisiest near slot 0.
    """
    stride = 2 * replica_count if replica_count > 1 else 1
    offsets = np.add.outer(np.arange(replica_count), stride * np.arange(row_count))
    return (SLOT_COUNT // 2 + offsets) % SLOT_COUNT
