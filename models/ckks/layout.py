"""Where rows and hidden units lie in a ciphertext's slots. Every party knows it.

A block is one ciphertext for each feature and each group, with one row in each slot. A weight
ciphertext repeats the 16 hidden units of one feature along its slots. For every row to meet every
unit, the two must be multiplied at all 16 relative rotations. A worker stores `view_count`
rotations of each block, by 0, 1, 2, …, and in each step rotates the weights into the remaining
`column_count`, by multiples of `view_count`. More views cost memory, and save rotations in a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from fairveil.models.ckks.parameters import CIPHERTEXT_BYTES, SLOT_COUNT
from fairveil.models.quadratic.weights import HIDDEN_SIZE

VIEW_COUNTS = (1, 2, 4, 8, 16)
MAX_BATCH_SIZE = 2**30
# Features are processed in chunks, so a wide table's rotated weights need not all be in memory.
# The size is a multiple of every packing factor.
FEATURE_CHUNK_SIZE = 48


@dataclass(frozen=True)
class Layout:
    width: int
    group_count: int
    batch_sizes: tuple[int, ...]
    view_count: int = 1
    # The batch of each block. By default, each batch in turn has the fewest blocks that hold it.
    block_batches: tuple[int, ...] = ()
    has_ungrouped: bool = False  # the last group is that of the people who have none

    def __post_init__(self) -> None:
        if self.view_count not in VIEW_COUNTS:
            raise ValueError(f"view_count is {self.view_count}, and must be in {VIEW_COUNTS}")
        if not all(0 < size <= MAX_BATCH_SIZE for size in self.batch_sizes):
            raise ValueError(f"each of batch_sizes must be from 1 to {MAX_BATCH_SIZE:,}")
        if not self.block_batches:
            sizes = enumerate(self.batch_sizes)
            batches = (batch for batch, size in sizes for _ in range(0, size, SLOT_COUNT))
            object.__setattr__(self, "block_batches", tuple(batches))

    @property
    def block_count(self) -> int:
        return len(self.block_batches)

    @property
    def column_count(self) -> int:
        return HIDDEN_SIZE // self.view_count

    @property
    def view_steps(self) -> range:
        return range(self.view_count)

    @property
    def column_steps(self) -> range:
        return range(0, HIDDEN_SIZE, self.view_count)

    @property
    def block_bytes(self) -> int:
        """The memory for one block's views."""
        return self.view_count * (self.width + self.group_count) * CIPHERTEXT_BYTES


def get_batch_sizes(row_count: int, batch_count: int) -> tuple[int, ...]:
    """Sizes that differ by at most one."""
    return tuple((row_count + index) // batch_count for index in range(batch_count))


def split_into_blocks(row_indices: np.ndarray) -> Sequence[np.ndarray]:
    return np.array_split(row_indices, ceil(len(row_indices) / SLOT_COUNT))


def get_row_slots(row_count: int) -> np.ndarray:
    """The slots of a block's rows. They start halfway, as rotations are noisiest near slot 0."""
    return (SLOT_COUNT // 2 + np.arange(row_count)) % SLOT_COUNT
