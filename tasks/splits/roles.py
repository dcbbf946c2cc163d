"""The target and the sensitive attribute: a column, a threshold on one, or several crossed."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_key, format_names, suggest_name
from fairveil.core.parsing.columns import find_column
from fairveil.core.parsing.labels import find_positive_labels
from fairveil.core.parsing.normalization import convert_to_text
from fairveil.core.parsing.percentages import parse_setting_values
from fairveil.core.parsing.values import (
    count_people,
    factorize_labels,
    normalize_label,
    normalize_labels,
)
from fairveil.core.settings import Label
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.goals import CROSS
from fairveil.models.preprocessing.schema import parse_numeric_strictly
from fairveil.models.target import MAX_CLASS_COUNT
from fairveil.tasks.expressions import THRESHOLD_PATTERN

MIN_GROUP_SIZE = 20
MAX_UNMERGED_COUNT = 128
OTHER_VALUES = "*"  # in `data.groups`
# A third label that is rarer than either of these may be a typing error.
MIN_LABEL_COUNT, MIN_LABEL_FRACTION = 5, 0.01

_COMPARISONS = {  # each symbol's operator, and the symbol of its negation
    ">=": (operator.ge, "<"),
    "<=": (operator.le, ">"),
    "≥": (operator.ge, "<"),
    "≤": (operator.le, ">"),
    ">": (operator.gt, "<="),
    "<": (operator.lt, ">="),
}


@dataclass(frozen=True)
class ColumnExpression:
    """The result of evaluating a column name, a threshold or a crossing on a table."""

    values: pd.Series  # each row's label or group, as text
    columns: tuple[str, ...]  # the columns that the expression reads
    satisfied_label: str | None = None  # for a threshold, the label of the rows that meet it
    unsatisfied_label: str | None = None


@dataclass(frozen=True, eq=False)
class UnmergedGroups:
    """Each row's value of the sensitive attribute before `data.groups` merged it."""

    ids: np.ndarray
    names: tuple[str, ...]

    def __getitem__(self, indices: np.ndarray) -> "UnmergedGroups":
        present, ids = np.unique(self.ids[indices], return_inverse=True)
        return UnmergedGroups(ids, tuple(self.names[index] for index in present))


def evaluate_expression(
    table: pd.DataFrame, expression: str | Sequence[str], location: str
) -> ColumnExpression:
    """Evaluate an expression such as `sex`, `age >= 30` or `[sex, age >= 30]` on `table`.

    Text that equals a column's name always means that column, even if it looks like a threshold.
    """
    parts = _split_crossing(table, expression)
    if not isinstance(expression, str) or len(parts) > 1:
        return _cross_expressions([evaluate_expression(table, part, location) for part in parts])
    threshold = THRESHOLD_PATTERN.fullmatch(expression.strip())
    if threshold and not _is_column_name(table, expression):
        return _apply_threshold(table, location, *threshold.groups())
    name = find_column(table.columns, expression, location)
    return ColumnExpression(convert_to_text(table[name]), (name,))


def merge_groups(
    sensitive: ColumnExpression,
    groups: Mapping[str, Sequence[Label]],
    location: str,
    *,
    is_strict: bool = True,
) -> tuple[ColumnExpression, np.ndarray]:
    """Replace each value by its group's name in `groups`, and mark the rows with a listed value.

    A missing value counts as listed, and stays missing. With `is_strict`, every listed value must
    occur.
    """
    values = sensitive.values
    if not groups:
        return sensitive, np.ones(len(values), bool)
    names, spellings = dict[str, str](), find_common_spellings(values)
    for name, members in groups.items():
        for value in members:
            if names.setdefault(form := normalize_label(value), name) != name:
                raise UserError(f"{location}: {value!r} is in two groups. List it once.")
            if is_strict and form not in spellings and form != OTHER_VALUES:
                raise UserError(
                    f"{location}: {values.name!r} has no value {value!r}. "
                    f"{suggest_name(str(value), spellings.values())}"
                )
    if len(groups) < 2:
        raise UserError(
            f"{location} must list every group to keep, at least two, as in [F, M] or "
            f"{{White: Caucasian, Other: '{OTHER_VALUES}'}}."
        )
    names = {form: names.get(form) or names.get(OTHER_VALUES, "") for form in spellings}
    merged = normalize_labels(values).map(names).astype("str").rename(values.name)
    return replace(sensitive, values=merged.mask(merged == "")), (merged != "").to_numpy()


def cross_group_mappings(
    table: pd.DataFrame, sensitive: str | Sequence[str], groups: Mapping[str, Any], location: str
) -> dict[str, tuple[Label, ...]]:
    """Return `groups` as a mapping of the crossed values, which `merge_groups` takes.

    `groups` is such a mapping already, or has one for each attribute that is merged by itself.
    """
    if not any(isinstance(mapping, Mapping) for mapping in groups.values()):
        return dict(groups)
    pairs = pair_group_mappings(table, sensitive, groups, location)
    parts = [part for part, _ in pairs]
    merged = [merge_groups(part, mapping, location)[0] for part, mapping in pairs]
    members = _cross_expressions(parts).values.groupby(_cross_expressions(merged).values.to_numpy())
    return {str(name): tuple(values.unique()) for name, values in members}


def pair_group_mappings(
    table: pd.DataFrame, sensitive: str | Sequence[str], groups: Mapping[str, Any], location: str
) -> list[tuple[ColumnExpression, Mapping[str, Sequence[Label]]]]:
    """Evaluate each sensitive attribute, and pair it with its mapping in `groups`, or an empty one.

    Raises:
        UserError: If a key of `groups` names no sensitive attribute.
    """
    names = _split_crossing(table, sensitive)
    parts = [evaluate_expression(table, name, location) for name in names]
    mappings = {normalize_label(name): mapping for name, mapping in groups.items()}
    pairs = [(part, mappings.pop(normalize_label(part.values.name), {})) for part in parts]
    if mappings:
        raise UserError(
            f"{location}: {min(mappings)!r} is not one of the sensitive attributes, "
            f"{format_names(names)}."
        )
    return pairs


def encode_unmerged_groups(sensitive: ColumnExpression, group_count: int) -> UnmergedGroups | None:
    """Encode each row's value of `sensitive` before it was merged into `group_count` groups.

    The result is None if no values were merged, or if there are over `MAX_UNMERGED_COUNT` values.
    """
    codes, classes = encode_values(sensitive.values, "sensitive attribute", "data.groups")
    is_merged = group_count < len(classes) <= MAX_UNMERGED_COUNT
    return UnmergedGroups(codes, tuple(classes.values())) if is_merged else None


def encode_target(
    target: ColumnExpression,
    positive: object,
    source: str,
    positive_key: str = "data.positive",
    subject_ids: np.ndarray | None = None,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's label as 0 or 1, and the names of the negative and the positive label.

    Args:
        target: The evaluated target.
        positive: The positive label, a list of them, or None to follow a convention such as no/yes.
            All other labels are merged into the negative label.
        source: The table's name in error messages.
        positive_key: The name, in error messages, of the setting that gives `positive`.
        subject_ids: Each row's person. With it, a label's size is its number of people.

    Raises:
        UserError: A value is missing, or `positive` does not divide the labels into two.
    """
    name = target.values.name
    codes, classes = encode_values(target.values, "target", source)
    class_names = tuple(classes.values())
    is_list = isinstance(positive, list | tuple)
    counts = np.sort(count_people(codes, subject_ids))[::-1]
    is_multiclass = 2 < len(classes) <= MAX_GROUP_COUNT and counts[2] >= max(
        MIN_LABEL_COUNT, MIN_LABEL_FRACTION * counts.sum()
    )
    if len(classes) < 2 or (
        len(classes) > 2 and not (is_list or (is_multiclass and positive is not None))
    ):
        hint = (
            f"To set one against the rest, give it in {positive_key}"
            + ("" if is_multiclass else ", in square brackets")
            + (f". {_suggest_task(class_names)}" if positive_key == "data.positive" else "")
            + ". Or correct the file"
        )
        raise UserError(
            f"{source}: the target {name!r} must have two labels, but has {len(classes)}: "
            f"{format_names(class_names)}. {hint if len(classes) > 2 else 'Correct the file'}, "
            "or set the target to another column or to a threshold, as in `income > 50000`."
        )
    if target.satisfied_label and (positive is None or normalize_label(positive) in ("yes", "1")):
        positive = target.satisfied_label
    listed = positive if isinstance(positive, list | tuple) else [positive]
    if not (forms := find_positive_labels(classes, [] if positive is None else listed)):
        raise UserError(
            f"{source}: set {positive_key} to one of the labels {format_names(class_names)}."
        )
    positive_name = " or ".join(classes[form] for form in forms)
    others = [spelling for form, spelling in classes.items() if form not in forms]
    labels = np.isin(list(classes), forms).astype(int)[codes]
    return labels, (others[0] if len(others) == 1 else f"not {positive_name}", positive_name)


def _suggest_task(class_names: Sequence[str]) -> str:
    """Return the hint to set `data.task`, for a binary target that has too many labels."""
    if len(class_names) > MAX_CLASS_COUNT:
        return "To predict an amount, set data.task to regression"
    return "To predict each class, set data.task to multiclass"


def encode_sensitive(
    sensitive: ColumnExpression,
    source: str,
    min_size: int = MIN_GROUP_SIZE,
    groups_key: str = "data.groups",
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's group index, and the groups' names.

    Args:
        sensitive: The evaluated sensitive attribute.
        source: The table's name in error messages.
        min_size: The fewest rows that a group may have.
        groups_key: The name, in error messages, of the setting that merges groups.

    Raises:
        UserError: A value is missing, a group is too small, or there are too few or too many.
    """
    name = sensitive.values.name
    codes, classes = encode_values(sensitive.values, "sensitive attribute", source)
    class_names = tuple(classes.values())
    if not 2 <= len(class_names) <= MAX_GROUP_COUNT:
        raise UserError(
            f"{source}: the sensitive attribute {name!r} must have 2 to {MAX_GROUP_COUNT} groups, "
            f"but has {len(class_names)}: {format_names(class_names)}. Set it to another column "
            f"or to a threshold, as in `age >= 30`, or merge values in {groups_key}."
        )
    sizes = np.bincount(codes)
    if sizes.min() < min_size:
        large = [name for name, size in zip(class_names, sizes, strict=True) if size >= min_size]
        example = f", as in [{format_names(large, MAX_GROUP_COUNT)}]" if len(large) > 1 else ""
        raise UserError(
            f"{source}: group {class_names[sizes.argmin()]!r} of {name!r} has {sizes.min()} "
            f"row(s), and each group needs at least {min_size}. In {groups_key}, merge it with "
            f"another, or list the groups to keep{example}."
        )
    return codes, class_names


def encode_known_classes(
    expression: ColumnExpression,
    class_names: Sequence[str],
    source: str,
    members: Mapping[str, Sequence[Label]] | None = None,
    hint: str = "Correct or remove the row.",
) -> np.ndarray:
    """Return each row's index in `class_names`, and raise `UserError` for any other value.

    `members` has the values that are merged into each class, as `data.groups` does.
    """
    merged, is_listed = merge_groups(expression, members or {}, source, is_strict=False)
    expression = replace(expression, values=merged.values.where(is_listed, expression.values))
    indices = pd.Index(map(normalize_label, class_names)).get_indexer(
        normalize_labels(expression.values)
    )
    if len(unknown := expression.values[indices < 0].fillna("")):
        raise UserError(
            f"{source}: row {unknown.index[0]} has {unknown.iloc[0]!r} under "
            f"{expression.values.name!r}, and the known values are "
            f"{format_names(class_names, MAX_GROUP_COUNT)}. {hint}"
        )
    return indices


def _is_column_name(table: pd.DataFrame, text: str) -> bool:
    return normalize_label(text) in map(normalize_label, table.columns)


def _split_crossing(table: pd.DataFrame, expression: str | Sequence[str]) -> Sequence[str]:
    """Return the expression of each attribute that `expression` crosses, or else `[expression]`."""
    if not isinstance(expression, str):
        return expression
    if _is_column_name(table, expression):
        return [expression]
    return [part.strip() for part in expression.split(CROSS.strip())]


def _apply_threshold(
    table: pd.DataFrame, location: str, column: str, sign: str, limit: str
) -> ColumnExpression:
    """Label each row by whether its number in `column` satisfies the comparison with `limit`."""
    name = find_column(table.columns, column, location)
    (bound,) = parse_setting_values([limit])
    if np.isnan(bound):
        raise UserError(f"{location}: write the threshold {limit!r} as 30, 0.5, 10% or 2024-12-31.")
    try:
        numbers = parse_numeric_strictly(table[name])
    except UserError as error:
        raise UserError(f"{location}: {error}") from None
    compare, opposite = _COMPARISONS[sign]
    satisfied_label, unsatisfied_label = f"{name} {sign} {limit}", f"{name} {opposite} {limit}"
    values = pd.Series(
        np.where(compare(numbers, bound), satisfied_label, unsatisfied_label),
        table.index,
        name=satisfied_label,
    )
    return ColumnExpression(
        values.mask(np.isnan(numbers)), (name,), satisfied_label, unsatisfied_label
    )


def _cross_expressions(parts: list[ColumnExpression]) -> ColumnExpression:
    """Join each row's values in `parts` with `CROSS`. The result is missing if any value is."""
    if len(parts) == 1:
        return parts[0]
    first, *others = (part.values for part in parts)
    for values in others:
        first = normalize_labels(first).map(find_common_spellings(first)).astype("str")
        first += CROSS + normalize_labels(values).map(find_common_spellings(values)).astype("str")
    name = CROSS.join(str(part.values.name) for part in parts)
    return ColumnExpression(
        first.rename(name), tuple(column for part in parts for column in part.columns)
    )


def find_common_spellings(values: pd.Series) -> dict[str, str]:
    """Return the most frequent spelling of each normalized value."""
    return {normalize_label(text): text for text in values.value_counts().index[::-1]}


def encode_values(
    values: pd.Series, description: str, source: str
) -> tuple[np.ndarray, dict[str, str]]:
    """Return each row's class index, and the most frequent spelling of each normalized class."""
    validate_present(values, description, source)
    codes, forms = factorize_labels(values)
    spellings = find_common_spellings(values)
    return codes, {form: spellings[form] for form in forms}


def validate_present(values: pd.Series, description: str, source: str) -> None:
    """Raise `UserError` if any of `values` is missing. `description` is their role, as "target"."""
    if len(empty := values.index[values.isna()]):
        raise UserError(
            f"{source}: the {description} {values.name!r} is empty in {len(empty)} row(s), first "
            f"in row {empty[0]}. Fill them in, or leave them out with `data.drop_incomplete: true` "
            f"or --drop-incomplete. If NA is a real value, list it in "
            f"{format_key('literal_values')}."
        )
