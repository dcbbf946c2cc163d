"""Count owners' encrypted values by encrypted group and label.

An owner encrypts columns of real values, such as a model's decisions. Each is multiplied by 1 for a
negative label, and by i for a positive one. The cluster multiplies each column by each group's
indicator, and adds up the rows. The products need no rescaling, so the columns have two primes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to
from fairveil.models.ckks.messages import Block, Reply
from fairveil.models.ckks.packing import get_packing_steps, sum_and_pack_ciphertexts
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, SUM_LEVEL
from fairveil.models.ckks.serialization import (
    parse_ciphertext,
    parse_ciphertexts,
    serialize_ciphertext,
)
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.quadratic.weights import HIDDEN_SIZE

COUNTING_STEPS = [
    *(2**power for power in range(HIDDEN_SIZE.bit_length() - 1)),
    *get_packing_steps(),
]
MAX_CHUNK_CIPHERTEXT_COUNT = 512


@dataclass(frozen=True)
class GroupCounter:
    """Sums encrypted values by group. `group_count` includes one for people without a group."""

    evaluator: Evaluator
    group_count: int

    def count_columns(self, sources: Iterable[BlockSource], columns: Sequence[int]) -> bytes:
        """Return a `Reply` with the sums [column, group] over `sources`, each in all its lanes."""
        return self._sum_products(sources, len(columns), partial(self._load_columns, columns))

    def sum_features(self, sources: Iterable[BlockSource], width: int) -> bytes:
        """Return a `Reply` with the sums [feature, group] over `sources`, of `width` features.

        The sums have the scale `ROW_SCALE`², and each row's value is multiplied by its label.
        """
        return self._sum_products(sources, width, self._load_features)

    def _sum_products(
        self,
        sources: Iterable[BlockSource],
        value_count: int,
        load: Callable[[BlockSource, np.ndarray, np.ndarray], None],
    ) -> bytes:
        """Sum the products of each block's values and groups, which `load` writes to its arrays."""
        evaluator, total = self.evaluator, None
        chunk_size = max(1, MAX_CHUNK_CIPHERTEXT_COUNT // (value_count + 2 * self.group_count))
        for chunk in batched(sources, chunk_size):
            values = np.empty((value_count, len(chunk), 2, SUM_LEVEL, DEGREE))
            groups = np.zeros((self.group_count, len(chunk), 2, FRESH_LEVEL, DEGREE))
            evaluator.backend.run_tasks(
                [
                    partial(load, source, values[:, index], groups[:, index])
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

    def _load_columns(
        self, columns: Sequence[int], source: BlockSource, values: np.ndarray, groups: np.ndarray
    ) -> None:
        block = Block.from_bytes(source.read(), source.name)
        indicators = read_indicators(source) if source.read_groups else block.indicators
        if len(indicators) != self.group_count or max(columns) >= len(block.features):
            raise MalformedDataError.describe(source.name, "a block lacks a column or a group")
        for column, out in zip(columns, values, strict=True):
            parse_ciphertext(block.features[column], SUM_LEVEL, source.name, out)
        for data, out in zip(indicators, groups, strict=True):
            parse_ciphertext(data, FRESH_LEVEL, source.name, out)

    def _load_features(self, source: BlockSource, values: np.ndarray, groups: np.ndarray) -> None:
        """Load a block of rows. If it has its own groups, the last indicator stays zero."""
        evaluator, block = self.evaluator, Block.from_bytes(source.read(), source.name)
        partner = read_indicators(source)
        expected = (1, self.group_count) if source.read_groups else (self.group_count - 1, 0)
        if (len(block.features), len(block.indicators), len(partner)) != (len(values), *expected):
            raise MalformedDataError.describe(source.name, "a block lacks a feature or a group")
        for data, out in zip(block.features, values, strict=True):
            out[...] = mod_switch_to(parse_ciphertext(data, FRESH_LEVEL, source.name), SUM_LEVEL)
        strata = parse_ciphertexts(block.indicators, FRESH_LEVEL, source.name)
        if partner:
            indicators = parse_ciphertexts(partner, FRESH_LEVEL, source.name)
            products = evaluator.multiply_matrices(indicators[None, :, None], strata[None, None])
            strata = evaluator.rescale(evaluator.relinearize(products[0, :, 0]))
        groups[: len(strata), :, :SUM_LEVEL] = mod_switch_to(strata, SUM_LEVEL)


def read_indicators(source: BlockSource) -> list[bytes]:
    """Return the attribute owner's indicators for a block, or none if it has its own groups."""
    if not source.read_groups:
        return []
    return Block.from_bytes(source.read_groups(), source.name).indicators
