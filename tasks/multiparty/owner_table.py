"""An owner's plaintext table: validate it, and assign its rows to the slots of blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.columns import find_columns, select_columns
from fairveil.core.parsing.copies import detect_copies, identify_equal_rows, validate_copies
from fairveil.core.parsing.values import factorize_labels, normalize_label, normalize_labels
from fairveil.models.ckks.layout import split_into_blocks
from fairveil.models.encrypted.config import MIN_BATCH_SIZE
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.tasks.io.tables import resolve_image_paths
from fairveil.tasks.multiparty.index_files import PersonIndex, create_index, read_unique_identifiers
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.row_files import BlockLayout
from fairveil.tasks.splits.identifiers import encode_subjects, normalize_identifiers
from fairveil.tasks.splits.roles import evaluate_expression

MAX_OUT_OF_DOMAIN_FRACTION = 0.9


@dataclass(frozen=True)
class RowOrder:
    """The order of a table's rows in an encrypted file.

    `rows` has the table's row index for each slot of the blocks of `layout`, or −1 for a null row.
    """

    layout: BlockLayout
    rows: np.ndarray

    def get_block(self, block: int) -> np.ndarray:
        return self.rows[self.layout.get_slice(block)]


@dataclass(frozen=True)
class OwnerTable:
    """An owner's plaintext `rows`. `source` names their file, and `log` receives notes on them."""

    public_bundle: PublicKeyBundle
    rows: pd.DataFrame
    source: str
    log: Callable[[str], None]
    table_digest: str = ""  # see `compute_table_digest`
    people_keys: tuple[str, ...] = ()  # see `compute_people_keys`
    # The rows that `--groups` or `--copies` leaves out. They are encrypted as null rows.
    excluded: pd.DataFrame | None = None

    def select_groups(self, values: Sequence[object]) -> "OwnerTable":
        """Apply `--groups`: exclude the rows whose sensitive value is not in `values`."""
        groups = evaluate_expression(self.rows, self.public_bundle.schema.sensitive, self.source)
        is_kept = normalize_labels(groups.values).isin(list(map(normalize_label, values)))
        return replace(self, rows=self.rows[is_kept], excluded=self.rows[~is_kept])

    def resolve_copies(self, copies: bool | None) -> "OwnerTable":
        """Apply `--copies`: True excludes all but the first of equal rows, and False keeps them.

        Raises:
            UserError: If `copies` is None, and more rows are equal than chance explains.
        """
        if copies is False or self.rows.empty:
            return self
        record_ids = self._detect_copies(counts_all_equal_rows=bool(copies))
        if not copies:
            hint = "Add --copies or --no-copies, or name the person in --subject-id."
            validate_copies(record_ids, self.source, hint)
            return self
        is_copy = pd.Index(record_ids).duplicated()
        excluded = pd.concat([self.rows[is_copy], self.excluded])
        return replace(self, rows=self.rows[~is_copy], excluded=excluded)

    def _detect_copies(self, *, counts_all_equal_rows: bool) -> np.ndarray | None:
        """Return an ID for each row that is equal among copies, or None if there are no copies.

        Rows are compared by the schema's inputs, the label and the group. If the table lacks an
        input, all its columns are compared.
        """
        schema, inputs = self.public_bundle.schema, self.rows
        forms = set(map(normalize_label, schema.input_columns))
        if forms and forms <= set(map(normalize_label, inputs.columns)):
            inputs = inputs[find_columns(inputs.columns, schema.input_columns, self.source)]
            if schema.encoder:
                from fairveil.models.vision.images import load_image_files

                files = load_image_files(resolve_image_paths(inputs.iloc[:, 0], Path(self.source)))
                return identify_equal_rows([pd.Series([file.digest for file in files])])
        other_columns = [self.labels]
        if self.has_groups:
            groups = evaluate_expression(self.rows, schema.sensitive, self.source).values
            other_columns.insert(0, factorize_labels(groups)[0])
        return detect_copies(inputs, other_columns, counts_all_equal_rows=counts_all_equal_rows)

    def sort_indexed_rows_first(self, id_column: str, index: PersonIndex) -> "OwnerTable":
        """Move the rows whose `id_column` is in `index` to the front, in a stable order."""
        location = f"{self.source}, --id"
        (values,) = select_columns(self.rows, [id_column], location)
        is_indexed = index.contains_people(normalize_identifiers(values, location))
        return replace(self, rows=self.rows.iloc[np.argsort(~is_indexed, kind="stable")])

    def keep_first_row_per_subject(self, column: str | None) -> "OwnerTable":
        """Keep the first row of each person in `column`, and prefer one that is not excluded."""
        if not column:
            return self
        location, rows = f"{self.source}, --subject-id", self._all_rows
        subject_ids = encode_subjects(
            select_columns(rows, [column], location)[0].to_frame(), location
        )
        is_first, count = ~pd.Index(subject_ids).duplicated(), len(self.rows)
        excluded = None if self.excluded is None else self.excluded[is_first[count:]]
        return replace(self, rows=self.rows[is_first[:count]], excluded=excluded)

    def order_as_read(self) -> RowOrder:
        """Keep the rows in the table's order."""
        rows = np.arange(len(self._all_rows))
        layout = BlockLayout(block_rows=tuple(map(len, split_into_blocks(rows))))
        return RowOrder(layout, self._mark_null_rows(rows))

    def order_randomly(self) -> RowOrder:
        """Shuffle the rows, so that every block is a random sample of them."""
        order = self.order_as_read()
        return replace(order, rows=np.random.default_rng().permutation(order.rows))

    def order_in_new_index(
        self, id_column: str, validation_share: float, test_share: float
    ) -> tuple[RowOrder, PersonIndex]:
        """Shuffle the people in `id_column` into parts, and return their order and index.

        `validation_share` is a fraction of the people outside the test set.
        """
        non_test_share = 1 - test_share
        fractions: dict[RowPart, float] = {
            "training": non_test_share * (1 - validation_share),
            "validation": non_test_share * validation_share,
            "test": test_share,
        }
        identifiers = self._read_identifiers(self._all_rows, id_column)
        is_included = np.arange(len(identifiers)) < len(self.rows)
        index, order = create_index(identifiers, is_included, fractions)
        return RowOrder(index.layout, self._mark_null_rows(order)), index

    def order_by_index(self, id_column: str, index: PersonIndex) -> RowOrder:
        """Assign the rows to the slots of `index`, by their identifiers in `id_column`.

        Raises:
            UserError: If fewer than `MIN_BATCH_SIZE` people are in the index.
        """
        rows = index.find_rows(identifiers := self._read_identifiers(self.rows, id_column))
        matched_count = np.count_nonzero(rows >= 0)
        summary = (
            f"{matched_count:,} of the {len(self.rows):,} people in {self.source} are among the "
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
        return RowOrder(index.layout, rows)

    @cached_property
    def has_groups(self) -> bool:
        """Whether the table has the columns of the schema's sensitive attribute."""
        try:
            evaluate_expression(
                self.rows.iloc[:0], self.public_bundle.schema.sensitive, self.source
            )
        except UserError:
            return False
        return True

    @cached_property
    def labels(self) -> np.ndarray:
        return self.public_bundle.schema.encode_labels(self.rows, self.source)

    def encode_slot_groups(self, order: RowOrder) -> np.ndarray:
        """Return each slot's group index. A null row or a missing value gets the group count."""
        schema, is_present = self.public_bundle.schema, order.rows >= 0
        rows = self.rows.iloc[order.rows[is_present]]
        is_known = (
            evaluate_expression(rows, schema.sensitive, self.source).values.notna().to_numpy()
        )
        groups = np.full(len(is_present), len(schema.groups))
        groups[np.flatnonzero(is_present)[is_known]] = schema.encode_groups(
            rows[is_known], self.source
        )
        return groups

    @cached_property
    def _all_rows(self) -> pd.DataFrame:
        return self.rows if self.excluded is None else pd.concat([self.rows, self.excluded])

    def _mark_null_rows(self, order: np.ndarray) -> np.ndarray:
        return np.where(order < len(self.rows), order, -1)

    def _read_identifiers(self, rows: pd.DataFrame, id_column: str) -> pd.Series:
        location = f"{self.source}, --id"
        return read_unique_identifiers(select_columns(rows, [id_column], location)[0], location)

    def validate_inputs(self, as_is: bool) -> None:
        """Check the input columns against the schema, which is impossible after encryption.

        Raises:
            UserError: Unless `as_is`, if a column is empty, or nearly all of its values are outside
                the schema's bounds or categories.
        """
        schema = self.public_bundle.schema
        columns = select_columns(self.rows, schema.input_columns, self.source)
        empty = [values.name for values in columns if len(values) > 1 and values.isna().all()]
        if empty and not as_is:
            raise UserError(
                f"{self.source}: every cell of {format_names(empty)} is empty. Fill them in, or "
                "add --as-is."
            )
        fractions = schema.inputs.compute_out_of_domain_fractions(self.rows, self.source)
        for name, fraction in fractions.items():
            if fraction >= 0.01:
                self.log(f"{fraction:.0%} of {name!r} is beyond the schema's bounds or categories.")
        out_of_domain = [
            name for name, fraction in fractions.items() if fraction > MAX_OUT_OF_DOMAIN_FRACTION
        ]
        if out_of_domain and not as_is:
            raise UserError(
                f"{self.source}: nearly all values of {format_names(out_of_domain)} are outside "
                "the schema's bounds or categories. Check their units and spelling, or add --as-is."
            )
