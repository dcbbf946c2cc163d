"""Encode a table's labels and groups, with names that are observed or that sites agree on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from fairveil.core.settings import Label
from fairveil.tasks.splits.roles import (
    ColumnExpression,
    cross_group_mappings,
    encode_sensitive,
    encode_target,
    evaluate_expression,
    merge_groups,
)
from fairveil.tasks.splits.targets import encode_multiclass_target

EncodedClasses = tuple[np.ndarray, tuple[str, ...]]  # each row's index, and the classes' names


class MergedGroups(NamedTuple):
    sensitive: ColumnExpression  # each row's group, by name
    is_listed: np.ndarray  # False for a row whose value `data.groups` leaves out
    members: dict[str, tuple[Label, ...]]  # the values that each group merges


class ClassEncoder(Protocol):
    """The steps from a table's values to its label and group indices. Each raises `UserError`.

    In every method, `source` names the table in error messages.
    """

    def merge_groups(
        self,
        table: pd.DataFrame,
        expression: str | Sequence[str],
        groups: Mapping[str, Any],
        source: str,
    ) -> MergedGroups:
        """Evaluate the `expression` of `data.sensitive`, and apply `data.groups` to its values."""

    def encode_target(
        self,
        target: ColumnExpression,
        positive: object,
        source: str,
        subject_ids: np.ndarray | None,
    ) -> EncodedClasses:
        """Encode each row's label as 0, or as 1 if it is `positive`."""

    def encode_multiclass_target(
        self, target: ColumnExpression, source: str, subject_ids: np.ndarray | None
    ) -> EncodedClasses:
        """Encode each row's class, of which there are three or more."""

    def encode_sensitive(self, sensitive: ColumnExpression, source: str) -> EncodedClasses:
        """Encode each row's group, as `merge_groups` named it."""


class ObservedClasses:
    """The `ClassEncoder` whose labels and groups are those that occur in the table."""

    def merge_groups(
        self,
        table: pd.DataFrame,
        expression: str | Sequence[str],
        groups: Mapping[str, Any],
        source: str,
    ) -> MergedGroups:
        location = f"{source}, data.groups"
        members = cross_group_mappings(table, expression, groups, location)
        unmerged = evaluate_expression(table, expression, location)
        return MergedGroups(*merge_groups(unmerged, members, location), members)

    def encode_target(
        self,
        target: ColumnExpression,
        positive: object,
        source: str,
        subject_ids: np.ndarray | None,
    ) -> EncodedClasses:
        return encode_target(target, positive, source, subject_ids=subject_ids)

    def encode_multiclass_target(
        self, target: ColumnExpression, source: str, subject_ids: np.ndarray | None
    ) -> EncodedClasses:
        return encode_multiclass_target(target, source, subject_ids)

    def encode_sensitive(self, sensitive: ColumnExpression, source: str) -> EncodedClasses:
        return encode_sensitive(sensitive, source)


OBSERVED_CLASSES = ObservedClasses()
