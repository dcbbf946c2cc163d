"""Training rows that their owners encrypted, with the key holder's own holdout if it has one."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from fairveil.core.errors import UserError
from fairveil.models.preprocessing.schema import Schema
from fairveil.runner.backends.owner_rows import OwnerRows, open_owner_rows
from fairveil.runner.execution.encrypted_rows import OwnerEncryptedRows
from fairveil.runner.execution.image_source import BackboneRunner
from fairveil.runner.execution.sources import get_policy
from fairveil.tasks.config import DataConfig
from fairveil.tasks.methods import Method
from fairveil.tasks.multiparty.key_holder_table import (
    encode_holdout,
    load_holdout,
    partition_holdout,
)
from fairveil.tasks.multiparty.row_files import compute_fingerprint
from fairveil.tasks.splits.encoded import DatasetSplits, OwnerHoldout
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.table import LabeledTable


@dataclass(frozen=True, eq=False)
class OwnerSource:
    """The `DataSource` of owners' files. `table` is the key holder's holdout."""

    data: DataConfig
    table: LabeledTable
    rows: OwnerRows
    backbone_runner: BackboneRunner

    is_local_only = True

    @classmethod
    def open(cls, data: DataConfig, backbone_runner: BackboneRunner) -> Self:
        rows = open_owner_rows(data)
        table = load_holdout(rows.keys.public_bundle.schema, data)
        metadata = replace(
            table.metadata,
            name=rows.name,
            key_holder_epsilon=rows.location.resolve_epsilon(data),
            server_max_epsilon=limit.max_epsilon if (limit := rows.location.limit) else None,
            is_remote=bool(data.cluster),
            encrypted_files=tuple(file.describe() for file in rows.files),
            encrypted_fingerprint=compute_fingerprint(rows.files),
        )
        return cls(data, replace(table, metadata=metadata), rows, backbone_runner)

    @cached_property
    def fingerprint(self) -> str:
        return self.table.compute_full_fingerprint() + self.table.metadata.encrypted_fingerprint

    @property
    def encrypted_rows(self) -> OwnerEncryptedRows:
        return OwnerEncryptedRows(self.data, self.rows)

    def validate_method(self, method: Method) -> None:
        if not method.tags.is_encrypted:
            raise UserError(
                f"{self.rows.name} is encrypted, so only `kind: encrypted` with "
                "`encryption: ckks` can train on it. Remove the other methods from the study."
            )
        if method.fairness.selection_rate and not self.data.holdout:
            raise UserError("method.selection_rate needs data.holdout. Or set method.threshold.")
        if method.fairness.has_bound and not (self.data.holdout or self.rows.count_rows("test")):
            raise UserError(
                "method.max_gap and min_ratio count decisions on held-out rows, and "
                f"{self.rows.name} has none. Give data.holdout, or have the owners encrypt with "
                "--id and --index-out."
            )

    def get_partition_key(self, method: Method) -> object:
        return get_policy(self, method).protects_people

    def partition(self, method: Method, seed: int) -> Partition:
        return partition_holdout(self._named_holdout, self.data, seed, get_policy(self, method))

    def count_split_rows(self, partition: Partition) -> tuple[int, int, int]:
        rows = partition if self.data.holdout else self.rows
        return self.rows.row_count, rows.count_rows("validation"), rows.count_rows("test")

    def fit_schema(self, partition: Partition, method: Method) -> Schema:
        return self.rows.keys.public_bundle.schema.inputs

    def encode(
        self, partition: Partition, schema: Schema, method: Method, seed: int
    ) -> DatasetSplits:
        bundle, extract = self.rows.keys.public_bundle, self.backbone_runner.extract_features
        splits = encode_holdout(self._named_holdout, partition, self.data, bundle, extract)
        train_count, validation_count, test_count = self.count_split_rows(partition)
        owner_holdout = None
        if (validation_count or test_count) and not self.data.holdout:
            service = self.rows.location.get_count_service()
            owner_holdout = OwnerHoldout(self.rows.files, service, (validation_count, test_count))
        return replace(
            splits,
            metadata=self.table.metadata,
            encrypted_row_count=train_count,
            owner_holdout=owner_holdout,
        )

    @property
    def _named_holdout(self) -> LabeledTable:
        """The holdout under its own file's name, for the messages about its rows."""
        metadata = replace(self.table.metadata, name=str(self.data.holdout))
        return replace(self.table, metadata=metadata)
