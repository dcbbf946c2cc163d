"""What a data owner does with the public key: one function for each kind of file."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from fairveil.core.errors import UserError
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.percentages import ColumnSetting
from fairveil.core.parsing.values import normalize_label
from fairveil.runner.storage.fingerprint_key import load_fingerprint_key
from fairveil.tasks.io.tables import TableFile, read_table_file
from fairveil.tasks.multiparty.index_files import read_index, write_index
from fairveil.tasks.multiparty.key_files import (
    PublicKeyBundle,
    compute_key_fingerprint,
    read_public_bundle,
)
from fairveil.tasks.multiparty.owner_table import OwnerTable, RowOrder
from fairveil.tasks.multiparty.owner_writer import OutputFile, OwnerWriter
from fairveil.tasks.multiparty.scoring_requests import read_scoring_request
from fairveil.tasks.multiparty.table_digests import compute_people_keys, compute_table_digest
from fairveil.tasks.splits.extra_columns import OutputColumns


@dataclass(frozen=True)
class OwnerInput:
    """An owner's table, the key to encrypt it with, and the options that select its rows."""

    public_key: Path
    table: Path
    parser_options: ParserOptions
    id_column: str | None = None
    subject_id: str | None = None
    kept_groups: Sequence[object] | None = None
    copies: bool | None = None  # whether equal rows are one person

    def read(self, *, needs_inputs: bool) -> OwnerTable:
        """Read a table to match with an index, which fixes the encrypted file's row count."""
        return self._read_file(needs_inputs=needs_inputs)[0]

    def read_labeled(
        self, *, needs_inputs: bool, settings: Sequence[ColumnSetting] = ()
    ) -> OwnerTable:
        """Read a table whose row count becomes public, and whose rows an ε protects.

        Raises:
            UserError: If a row with content would be left out, or copies are undeclared.
        """
        owner, file = self._read_file(needs_inputs=needs_inputs, settings=settings)
        if message := file.describe_skipped_row(owner.source):
            raise UserError(message)
        return owner if self.subject_id else owner.resolve_copies(self.copies)

    def read_to_score(self) -> tuple[OwnerTable, np.ndarray]:
        """Read the records as `predict` does, and return a mask of them among the file's rows."""
        bundle = self._read_bundle()
        input_forms = set(map(normalize_label, bundle.schema.input_columns))
        file = read_table_file(
            self.table,
            self.parser_options,
            lambda name: normalize_label(name) in input_forms,
            expected=bundle.schema.input_columns,
            defaults=bundle.schema.parser_options,
            settings=bundle.schema.list_settings(),
            on_non_record=print,
        )
        return self._create_table(bundle, file), file.row_numbers.isin(file.table.index)

    def _read_file(
        self, *, needs_inputs: bool, settings: Sequence[ColumnSetting] = ()
    ) -> tuple[OwnerTable, TableFile]:
        """Read the table. With `subject_id`, its rows are shuffled, so a random one is first."""
        bundle = self._read_bundle()
        inputs, id_form = bundle.schema.input_columns, normalize_label(self.id_column or "")
        input_forms = set(map(normalize_label, inputs))
        if id_form in input_forms:
            raise UserError(
                f"--id {self.id_column} is one of the schema's inputs. Name another column."
            )
        identifiers = {id_form, normalize_label(self.subject_id or "")} - input_forms
        file = read_table_file(
            self.table,
            self.parser_options,
            lambda name: normalize_label(name) not in identifiers,
            expected=[*(inputs if needs_inputs else []), *filter(None, [self.id_column])],
            defaults=bundle.schema.parser_options,
            settings=[*bundle.schema.list_settings(), *settings],
        )
        owner = self._create_table(bundle, file)
        if self.kept_groups:
            owner = owner.select_groups(self.kept_groups)
        if self.subject_id:
            owner = replace(owner, rows=owner.rows.sample(frac=1))
        return owner, file

    def _read_bundle(self) -> PublicKeyBundle:
        bundle = read_public_bundle(self.public_key)
        fingerprint = compute_key_fingerprint(self.public_key)
        print(f"The key's fingerprint is {fingerprint}. Compare it with the key holder's.")
        return bundle

    def _create_table(self, bundle: PublicKeyBundle, file: TableFile) -> OwnerTable:
        rows = file.convert_categories()
        digest = compute_table_digest(rows, bundle, key := load_fingerprint_key())
        people_keys = compute_people_keys(rows, bundle, key, self.id_column or self.subject_id)
        return OwnerTable(bundle, rows, str(self.table), print, digest, people_keys)


type OrderedTable = tuple[OwnerTable, RowOrder]


class Ordering(Protocol):
    """Assigns a table's people to the slots of an encrypted file."""

    def order_rows(
        self, owner: OwnerTable, subject_id: str | None
    ) -> AbstractContextManager[OrderedTable]:
        """Keep one row for each `subject_id`, and order the rows.

        Args:
            owner: The table.
            subject_id: The column that names a row's person, if there is one.

        Returns:
            A context that gives the kept rows and their order. The file is written within it.

        Raises:
            UserError: If an identifier is missing or repeated, or too few people match an index.
        """


class RandomOrder:
    """An `Ordering` for a file that no other party's file has to match."""

    @contextmanager
    def order_rows(self, owner: OwnerTable, subject_id: str | None) -> Iterator[OrderedTable]:
        owner = owner.keep_first_row_per_subject(subject_id)
        yield owner, owner.order_randomly()


@dataclass(frozen=True)
class NewIndex:
    """An `Ordering` that is random, and is written to `output` for the attribute owner."""

    id_column: str
    output: OutputFile
    validation_share: float = 0
    test_share: float = 0

    @contextmanager
    def order_rows(self, owner: OwnerTable, subject_id: str | None) -> Iterator[OrderedTable]:
        owner = owner.keep_first_row_per_subject(subject_id)
        validation_share = self.validation_share if self.test_share else 0
        order, index = owner.order_in_new_index(self.id_column, validation_share, self.test_share)
        yield owner, order
        path = self.output.path
        write_index(path, index, owner.public_bundle, overwrite=self.output.overwrite)
        print(f"Keep {path}. Only an attribute owner may get a copy: it shows who is in it.")


@dataclass(frozen=True)
class ExistingIndex:
    """An `Ordering` that follows the index at `path`."""

    id_column: str
    path: Path

    @contextmanager
    def order_rows(self, owner: OwnerTable, subject_id: str | None) -> Iterator[OrderedTable]:
        index = read_index(self.path, owner.public_bundle)
        if subject_id:
            owner = owner.sort_indexed_rows_first(self.id_column, index)
        owner = owner.keep_first_row_per_subject(subject_id)
        yield owner, owner.order_by_index(self.id_column, index)


def encrypt_training_rows(
    source: OwnerInput, ordering: Ordering, output: OutputFile, *, as_is: bool
) -> None:
    """Encrypt the rows and their moments, with the groups if the table has them."""
    owner = source.read_labeled(needs_inputs=True)
    with ordering.order_rows(owner, source.subject_id) as ordered:
        OwnerWriter(*ordered, output).encrypt_training_rows(as_is=as_is)


def encrypt_sums(
    source: OwnerInput, ordering: Ordering, output: OutputFile, *, as_is: bool
) -> None:
    """Encrypt the rows' moments alone, for a fit that takes no gradient step."""
    owner = source.read_labeled(needs_inputs=True)
    with ordering.order_rows(owner, source.subject_id) as ordered:
        OwnerWriter(*ordered, output).encrypt_sums(as_is=as_is)


def encrypt_rows_to_score(source: OwnerInput, output: OutputFile, *, as_is: bool) -> None:
    """Encrypt the features of every row, in the table's order, for `fairveil predict`."""
    owner, is_record = source.read_to_score()
    OwnerWriter(owner, owner.order_as_read(), output).encrypt_rows_to_score(is_record, as_is=as_is)


def encrypt_groups(source: OwnerInput, index: ExistingIndex, output: OutputFile) -> None:
    """Encrypt the groups of the people in a feature owner's `index`."""
    with index.order_rows(source.read(needs_inputs=False), source.subject_id) as ordered:
        OwnerWriter(*ordered, output).encrypt_groups()


def encrypt_audit(
    source: OwnerInput, ordering: Ordering, columns: OutputColumns, output: OutputFile
) -> None:
    """Encrypt the labels, and a model's decisions in `columns`, for `fairveil audit`."""
    owner = source.read_labeled(needs_inputs=False, settings=columns.list_settings())
    with ordering.order_rows(owner, source.subject_id) as ordered:
        OwnerWriter(*ordered, output).encrypt_audit(columns)


def encrypt_scores(
    source: OwnerInput, index: ExistingIndex, request: Path, output: OutputFile
) -> None:
    """Apply the models in `request` to the rows that `index` holds out, and encrypt the result."""
    owner = source.read(needs_inputs=True)
    scoring_request = read_scoring_request(request, owner.public_bundle)
    people = read_index(index.path, owner.public_bundle)
    with index.order_rows(owner, source.subject_id) as ordered:
        OwnerWriter(*ordered, output).encrypt_scores(scoring_request, people)
