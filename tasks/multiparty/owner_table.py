"""An owner's plaintext table: validate it, and assign its rows to the slots of blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fairveil.models.ckks.layout import split_into_blocks
from fairveil.models.encrypted.config import MIN_BATCH_SIZE
from fairveil.models.errors import UserError, format_names
from fairveil.models.preprocessing.columns import select_columns
from fairveil.models.preprocessing.values import normalize_label, normalize_labels
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.tasks.multiparty.index_files import PersonIndex, create_index, normalize_identifiers
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.row_files import BlockLayout
from fairveil.tasks.splits.roles import read_role
from fairveil.tasks.splits.subjects import encode_subjects

MAX_OUT_OF_DOMAIN_FRACTION = 0.9


@dataclass(frozen=True)
class Arrangement:
    """For each slot of the blocks in turn, its row of the table, or −1 for a person not in it."""

    layout: BlockLayout
    rows: np.ndarray

    def get_block(self, block: int) -> np.ndarray:
        return self.rows[self.layout.get_slice(block)]


@dataclass(frozen=True)
class OwnerTable:
    public_bundle: PublicKeyBundle
    cells: pd.DataFrame
    source: str
    log: Callable[[str], None]

    def select_groups(self, values: Sequence[object]) -> "OwnerTable":
        role = read_role(self.cells, self.public_bundle.schema.sensitive, self.source)
        is_kept = normalize_labels(role.cells).isin(list(map(normalize_label, values)))
        return replace(self, cells=self.cells[is_kept])

    def arrange_without_index(self, *, shuffle: bool) -> Arrangement:
        """Rows to train on are shuffled, so that batches are alike."""
        rows = np.arange(len(self.cells))
        layout = BlockLayout(block_rows=tuple(map(len, split_into_blocks(rows))))
        return Arrangement(layout, np.random.default_rng().permutation(rows) if shuffle else rows)

    def arrange_in_new_index(
        self, id_column: str, validation_share: float, test_share: float
    ) -> tuple[Arrangement, PersonIndex]:
        rest = 1 - test_share
        fractions: dict[RowPart, float] = {
            "training": rest * (1 - validation_share),
            "validation": rest * validation_share,
            "test": test_share,
        }
        index, order = create_index(self._read_identifiers(id_column), fractions)
        return Arrangement(index.layout, order), index

    def arrange_by_index(self, id_column: str, index: PersonIndex) -> Arrangement:
        rows = index.find_rows(identifiers := self._read_identifiers(id_column))
        matched_count = np.count_nonzero(rows >= 0)
        summary = (
            f"{matched_count:,} of the {len(self.cells):,} people in {self.source} are among the "
            f"index's {len(rows):,}"
        )
        if matched_count < MIN_BATCH_SIZE:
            raise UserError(
                f"only {summary}, and an overlap under {MIN_BATCH_SIZE} is too small to measure. "
                "Check --id, and that --index is the one for these people."
            )
        self.log(f"Matched: {summary} ({matched_count / len(rows):.0%}).")
        if len(unmatched := np.setdiff1d(np.arange(len(identifiers)), rows)):
            self.log(
                f"Not in the index, for example: {format_names(identifiers.iloc[unmatched[:3]])}."
            )
        return Arrangement(index.layout, rows)

    @cached_property
    def has_groups(self) -> bool:
        try:
            read_role(self.cells.iloc[:0], self.public_bundle.schema.sensitive, self.source)
        except UserError:
            return False
        return True

    @cached_property
    def labels(self) -> np.ndarray:
        return self.public_bundle.schema.encode_labels(self.cells, self.source)

    def arrange_groups(self, arrangement: Arrangement) -> np.ndarray:
        """Whoever lacks a row or a value gets the index after the last group."""
        schema, is_present = self.public_bundle.schema, arrangement.rows >= 0
        rows = self.cells.iloc[arrangement.rows[is_present]]
        is_known = read_role(rows, schema.sensitive, self.source).cells.notna().to_numpy()
        groups = np.full(len(is_present), len(schema.groups))
        groups[np.flatnonzero(is_present)[is_known]] = schema.encode_groups(
            rows[is_known], self.source
        )
        return groups

    def _read_identifiers(self, id_column: str) -> pd.Series:
        location = f"{self.source}, --id"
        return normalize_identifiers(select_columns(self.cells, [id_column], location)[0], location)

    def validate_inputs(self, as_is: bool) -> None:
        """The rows cannot be inspected once they are encrypted."""
        schema = self.public_bundle.schema
        columns = select_columns(self.cells, schema.input_columns, self.source)
        empty = [cells.name for cells in columns if len(cells) > 1 and cells.isna().all()]
        if empty and not as_is:
            raise UserError(
                f"{self.source}: every cell of {format_names(empty)} is empty. Fill them in, or "
                "add --as-is."
            )
        fractions = schema.inputs.compute_out_of_domain_fractions(self.cells, self.source)
        for name, fraction in fractions.items():
            if fraction >= 0.01:
                self.log(f"{fraction:.0%} of {name!r} is beyond the schema's bounds or categories.")
        lost = [
            name for name, fraction in fractions.items() if fraction > MAX_OUT_OF_DOMAIN_FRACTION
        ]
        if lost and not as_is:
            raise UserError(
                f"{self.source}: nearly all of {format_names(lost)} would be lost. Check the units "
                "and spelling against the schema, or add --as-is."
            )


def keep_one_row_per_subject(cells: pd.DataFrame, column: str, location: str) -> pd.DataFrame:
    shuffled = cells.sample(frac=1)
    subject_ids = encode_subjects(
        select_columns(shuffled, [column], location)[0].to_frame(), location
    )
    return shuffled[~pd.Index(subject_ids).duplicated()]
