"""Count owners' encrypted values by encrypted group and label.

An owner encrypts columns of real values, such as a model's decisions. Each is multiplied by 1 for a
negative label, and by i for a positive one. The cluster multiplies each column by each group's
indicator, and adds up the rows. The products need no rescaling, so the columns have two primes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to
from fairveil.models.ckks.messages import Block, Reply
from fairveil.models.ckks.packing import get_packing_steps, sum_and_pack_ciphertexts
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, SUM_LEVEL
from fairveil.models.ckks.serialization import parse_ciphertext, serialize_ciphertext
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.quadratic.weights import HIDDEN_SIZE

COUNTING_STEPS = [
    *(2**power for power in range(HIDDEN_SIZE.bit_length() - 1)),
    *get_packing_steps(),
]
MAX_CHUNK_CIPHERTEXT_COUNT = 512


@dataclass(frozen=True)
class GroupCounter:
    """`group_count` includes the group of the people who have none."""

    evaluator: Evaluator
    group_count: int

    def count_columns(self, sources: Iterable[BlockSource], columns: Sequence[int]) -> bytes:
        """A `Reply` with the sums [column, group] over all `sources`, each in all its lanes."""
        evaluator, total = self.evaluator, None
        chunk_size = max(1, MAX_CHUNK_CIPHERTEXT_COUNT // (len(columns) + 2 * self.group_count))
        for chunk in batched(sources, chunk_size):
            values = np.empty((len(columns), len(chunk), 2, SUM_LEVEL, DEGREE))
            groups = np.empty((self.group_count, len(chunk), 2, FRESH_LEVEL, DEGREE))
            evaluator.backend.run_tasks(
                [
                    partial(self._parse_block, source, columns, values[:, index], groups[:, index])
                    for index, source in enumerate(chunk)
                ]
            )
            groups = mod_switch_to(groups, SUM_LEVEL)
            total = evaluator.multiply_matrices(values[None], groups[None], total)
        if total is None:
            raise MalformedDataError.describe("a count request", "it names no rows")
        sums = evaluator.relinearize(total.reshape(-1, *total.shape[-3:]))
        packed = sum_and_pack_ciphertexts(evaluator, evaluator.rotate_and_sum(sums, HIDDEN_SIZE))
        return Reply(ciphertexts=list(map(serialize_ciphertext, packed))).to_bytes()

    def _parse_block(
        self, source: BlockSource, columns: Sequence[int], values: np.ndarray, groups: np.ndarray
    ) -> None:
        block = Block.from_bytes(source.read(), source.name)
        indicators = block.indicators
        if source.read_groups:
            indicators = Block.from_bytes(source.read_groups(), source.name).indicators
        if len(indicators) != self.group_count or max(columns) >= len(block.features):
            raise MalformedDataError.describe(source.name, "a block lacks a column or a group")
        for column, out in zip(columns, values, strict=True):
            parse_ciphertext(block.features[column], SUM_LEVEL, source.name, out)
        for data, out in zip(indicators, groups, strict=True):
            parse_ciphertext(data, FRESH_LEVEL, source.name, out)
