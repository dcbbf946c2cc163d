"""The kinds of data behind one interface: tables, images, and owners' encrypted rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from fairveil.core.errors import UserError
from fairveil.models.disclosure import LOCAL_BUDGETS, BudgetFactory, DisclosurePolicy
from fairveil.models.preprocessing.schema import Schema
from fairveil.runner.execution.encrypted_rows import EncryptedRows, LocallyEncryptedRows
from fairveil.tasks.config import DataConfig
from fairveil.tasks.methods import Method
from fairveil.tasks.splits.encoded import (
    DatasetSplits,
    create_baseline_splits,
    encode_splits,
    fit_target_schema,
    fit_training_schema,
)
from fairveil.tasks.splits.partition import Partition, partition_rows
from fairveil.tasks.splits.table import LabeledTable


class DataSource(Protocol):
    """The rows of one `data` section, and the steps that turn them into a trial's splits."""

    @property
    def data(self) -> DataConfig:
        """The study's `data` section that describes these rows."""

    @property
    def table(self) -> LabeledTable:
        """The rows that this process has in plaintext."""

    @property
    def fingerprint(self) -> str:
        """A digest of every row and name that a study reads."""

    @property
    def encrypted_rows(self) -> EncryptedRows:
        """The interface through which an encrypted trial reaches the training rows."""

    @property
    def is_local_only(self) -> bool:
        """Whether the trials need files that only this node has."""

    def validate_method(self, method: Method) -> None:
        """Check that a method can train on these rows.

        Args:
            method: The configured method.

        Raises:
            UserError: If `method` does not support these rows or a key of their `data` section.
        """

    def get_partition_key(self, method: Method) -> object:
        """Return a key for the settings of a method that `partition` and `encode` read.

        Args:
            method: The configured method.

        Returns:
            A value that is equal for methods that can share their partition.
        """

    def partition(self, method: Method, seed: int) -> Partition:
        """Assign the plaintext rows to the parts of the split.

        Args:
            method: The configured method.
            seed: The seed of the split.

        Returns:
            The indices of the rows in each part.

        Raises:
            UserError: If a part would have too few rows, or only one label.
        """

    def count_split_rows(self, partition: Partition) -> tuple[int, int, int]:
        """Count the rows of each part, including those that only owners have.

        Args:
            partition: The partition of the plaintext rows.

        Returns:
            The public numbers of training, validation and test rows.
        """

    def fit_schema(self, partition: Partition, method: Method) -> Schema:
        """Fit the encoding of the columns. If `method` has an ε, each call spends budget again.

        Args:
            partition: The partition of the plaintext rows.
            method: The configured method.

        Returns:
            The schema, which has no columns if the method reads none.

        Raises:
            UserError: If the rows give no valid schema, such as when no column is usable.
        """

    def encode(
        self, partition: Partition, schema: Schema, method: Method, seed: int
    ) -> DatasetSplits:
        """Encode the plaintext rows as the features that a method reads.

        Args:
            partition: The partition of the plaintext rows.
            schema: The result of `fit_schema`.
            method: The configured method.
            seed: The seed of any encoder that is trained or drawn at random.

        Returns:
            The encoded training, validation and test rows.

        Raises:
            UserError: If a value or an image cannot be encoded.
        """


@dataclass(frozen=True, eq=False)
class TableSource:
    """The `DataSource` of a plaintext table."""

    data: DataConfig
    table: LabeledTable
    create_budget: BudgetFactory = LOCAL_BUDGETS

    encrypted_rows = LocallyEncryptedRows()
    is_local_only = False

    @cached_property
    def fingerprint(self) -> str:
        return self.table.compute_full_fingerprint()

    def validate_method(self, method: Method) -> None:
        method.validate_for_tables()
        validate_columns(self.table, method)

    def get_partition_key(self, method: Method) -> object:
        return get_policy(self, method).protects_people

    def partition(self, method: Method, seed: int) -> Partition:
        return partition_rows(self.table, self.data, seed, get_policy(self, method))

    def count_split_rows(self, partition: Partition) -> tuple[int, int, int]:
        return partition.count_split_rows()

    def fit_schema(self, partition: Partition, method: Method) -> Schema:
        policy = get_policy(self, method)
        if "scores" in method.tags.input_types:
            return fit_target_schema(self.table, partition, policy, self.create_budget)
        return fit_training_schema(self._get_inputs(method), partition, policy, self.create_budget)

    def encode(
        self, partition: Partition, schema: Schema, method: Method, seed: int
    ) -> DatasetSplits:
        policy = get_policy(self, method)
        if "scores" in method.tags.input_types:
            return create_baseline_splits(self.table, partition, schema, policy)
        return encode_splits(self._get_inputs(method), partition, schema, policy)

    def _get_inputs(self, method: Method) -> LabeledTable:
        is_scored = "scored_table" in method.tags.input_types
        return self.table.add_score_input() if is_scored else self.table


def get_policy(source: DataSource, method: Method) -> DisclosurePolicy:
    return source.table.metadata.create_policy(method.privacy)


def validate_columns(table: LabeledTable, method: Method) -> None:
    """Refuse a target or weights that `method` cannot use, and the lack of scores that it needs."""
    method.validate_task(table.metadata.task)
    if table.weights is not None:
        table.metadata.create_policy(method.privacy).validate_weights()
        if not method.tags.accepts_weights:
            raise UserError(
                f"kind {method.kind} cannot use data.sample_weight. Remove data.sample_weight, or "
                "choose another method.kind."
            )
    if "scores" in method.tags.input_types and table.baseline is None:
        raise UserError(
            f"kind {method.kind} needs data.baseline_score or data.baseline_prediction."
        )
    if "scored_table" in method.tags.input_types and (
        table.image_files or not table.metadata.score_columns
    ):
        raise UserError(
            f"kind {method.kind} needs a table without images, and the column of scores to adjust "
            "in data.baseline_score."
        )
