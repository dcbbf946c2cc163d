"""The labels and groups on which the sites agree, any of which one site may lack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.values import count_labels, normalize_label, normalize_labels
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.goals import CROSS
from fairveil.tasks.config import DataConfig, format_label
from fairveil.tasks.splits.classes import EncodedClasses, MergedGroups
from fairveil.tasks.splits.roles import (
    MIN_LABEL_COUNT,
    ColumnExpression,
    encode_known_classes,
    encode_target,
    evaluate_expression,
    find_common_spellings,
    merge_groups,
    pair_group_mappings,
)
from fairveil.tasks.splits.targets import order_class_names

_EMPTY_HINT = "To leave out rows where it is empty, the host sets data.drop_incomplete."


@dataclass(frozen=True)
class AgreedClasses:
    """The `ClassEncoder` of a site. It takes the names of labels and groups from the study.

    `labels` and `groups` supply the names that the study does not give. `groups` has the names for
    each sensitive attribute.
    """

    data: DataConfig
    labels: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]
    group_names: tuple[str, ...] = ()

    @classmethod
    def observe(
        cls, table: pd.DataFrame, data: DataConfig, source: str, min_count: int
    ) -> "AgreedClasses":
        """Find the labels and groups that the study does not list, and `min_count` rows have."""

        def list_names(expression: ColumnExpression, *, is_listed: bool) -> tuple[str, ...]:
            if is_listed or expression.satisfied_label:
                return ()
            spellings = find_common_spellings(expression.values)
            counts = count_labels(expression.values)
            if len(spellings) > MAX_GROUP_COUNT:
                raise UserError(
                    f"{source}: {expression.values.name!r} has {len(spellings):,} values, and at "
                    f"most {MAX_GROUP_COUNT} can be labels or groups."
                )
            return tuple(spellings[form] for form in sorted(spellings) if counts[form] >= min_count)

        target = evaluate_expression(table, data.target or "", f"{source}, data.target")
        return cls(
            data,
            list_names(
                target, is_listed=not _takes_named_labels(data) or bool(_list_classes(data))
            ),
            tuple(
                list_names(attribute, is_listed=bool(mapping))
                for attribute, mapping in _evaluate_attributes(table, data, source)
            ),
        )

    def merge_groups(
        self,
        table: pd.DataFrame,
        expression: str | Sequence[str],
        groups: Mapping[str, Any],
        source: str,
    ) -> MergedGroups:
        attributes = _evaluate_attributes(table, self.data, source)
        target = evaluate_expression(table, self.data.target or "", source)
        is_listed, parts = np.ones(len(table), bool), []
        if _takes_named_labels(self.data):
            is_listed &= _spell_values(target.values, self._name_labels(target))[1]
        for (attribute, mapping), shared in zip(attributes, self.groups, strict=True):
            merged, is_member = merge_groups(attribute, mapping, source, is_strict=False)
            spelled, is_named = _spell_values(
                merged.values, _name_groups(attribute, mapping, shared)
            )
            parts.append(spelled)
            is_listed &= is_member & is_named
        crossed = evaluate_expression(table, expression, source)
        values = sum((CROSS + part for part in parts[1:]), parts[0]).rename(crossed.values.name)
        return MergedGroups(replace(crossed, values=values.where(is_listed)), is_listed, {})

    def encode_target(
        self,
        target: ColumnExpression,
        positive: object,
        source: str,
        subject_ids: np.ndarray | None,
    ) -> EncodedClasses:
        if isinstance(positive, tuple) and not target.satisfied_label:
            return _encode_listed_labels(target, list(map(format_label, positive)), source)
        names = self._name_labels(target)
        indices = encode_known_classes(target, names, source, hint=_EMPTY_HINT)
        # A column with each name decides which of them are positive, as a pooled table would.
        pooled = pd.Series(names * MIN_LABEL_COUNT, name=target.values.name, dtype="str")
        is_positive, label_names = encode_target(replace(target, values=pooled), positive, source)
        return is_positive[indices], label_names

    def encode_multiclass_target(
        self, target: ColumnExpression, source: str, subject_ids: np.ndarray | None
    ) -> EncodedClasses:
        names = np.array(self._name_labels(target), object)
        ordered = tuple(names[order_class_names(names)])
        return encode_known_classes(target, ordered, source, hint=_EMPTY_HINT), ordered

    def encode_sensitive(self, sensitive: ColumnExpression, source: str) -> EncodedClasses:
        indices = encode_known_classes(sensitive, self.group_names, source, hint=_EMPTY_HINT)
        return indices, self.group_names

    def name_groups(self, table: pd.DataFrame, source: str) -> "AgreedClasses":
        """Return a copy with `group_names`: every combination of the attributes' groups."""
        attributes = _evaluate_attributes(table, self.data, source)
        names = [
            _name_groups(attribute, mapping, shared)
            for (attribute, mapping), shared in zip(attributes, self.groups, strict=True)
        ]
        if (count := np.prod(list(map(len, names)), dtype=float)) > MAX_GROUP_COUNT:
            raise UserError(
                f"data.sensitive gives {count:.0f} groups, and the limit is {MAX_GROUP_COUNT}. The "
                "host can merge values in data.groups."
            )
        return replace(self, group_names=tuple(map(CROSS.join, product(*names))))

    def _name_labels(self, target: ColumnExpression) -> tuple[str, ...]:
        positive = [] if self.data.positive is None else [format_label(self.data.positive)]
        return _list_threshold_labels(target) or unite_names(
            [self.labels, positive, _list_classes(self.data)]
        )


def _takes_named_labels(data: DataConfig) -> bool:
    """Return whether each row's target must be one of the agreed labels.

    It need not be for an amount, or if `data.positive` is a list, when any other label is negative.
    """
    return data.task != "regression" and not isinstance(data.positive, tuple)


def _list_classes(data: DataConfig) -> list[str]:
    """List the classes of a multiclass target, if `data.categories` declares them."""
    declared = {normalize_label(name): values for name, values in data.categories.items()}
    names = declared.get(normalize_label(data.target), ()) if data.task == "multiclass" else ()
    return list(map(format_label, names))


def _spell_values(values: pd.Series, names: Sequence[str]) -> tuple[pd.Series, np.ndarray]:
    """Return `values` in the spelling of `names`, and a mask of those in `names` or missing."""
    spelled = normalize_labels(values).map({normalize_label(name): name for name in names})
    return spelled.astype("str"), (spelled.notna() | values.isna()).to_numpy()


def unite_names(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the names in any of `lists`, in normalized order and each in its first spelling."""
    spellings = {normalize_label(name): name for names in reversed(lists) for name in names}
    return tuple(spellings[form] for form in sorted(spellings))


def _evaluate_attributes(
    table: pd.DataFrame, data: DataConfig, source: str
) -> list[tuple[ColumnExpression, Mapping[str, Any]]]:
    """Evaluate each sensitive attribute, and pair it with its mapping in `data.groups`, if any."""
    sensitive, location = data.sensitive or "", f"{source}, data.sensitive and data.groups"
    if any(not isinstance(values, Mapping) for values in data.groups.values()):
        return [(evaluate_expression(table, sensitive, location), data.groups)]  # crossed values
    return pair_group_mappings(table, sensitive, data.groups, location)


def _list_threshold_labels(expression: ColumnExpression) -> tuple[str, ...]:
    return tuple(filter(None, [expression.unsatisfied_label, expression.satisfied_label]))


def _name_groups(
    attribute: ColumnExpression, mapping: Mapping[str, Any], shared: Sequence[str]
) -> tuple[str, ...]:
    """Return the names in `mapping`, or else those of a threshold, or else the `shared` ones."""
    return unite_names([list(mapping) or _list_threshold_labels(attribute) or shared])


def _encode_listed_labels(
    target: ColumnExpression, positive: Sequence[str], source: str
) -> EncodedClasses:
    """Encode the labels in `positive` as 1, and every other label as 0."""
    name, values = " or ".join(positive), target.values
    if len(empty := values.index[values.isna()]):
        raise UserError(f"{source}: {values.name!r} is empty in row {empty[0]}. {_EMPTY_HINT}")
    labels = normalize_labels(values).isin(list(map(normalize_label, positive))).to_numpy(int)
    return labels, (f"not {name}", name)
