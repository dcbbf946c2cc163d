"""Encode the arguments of an estimator's `fit` that have a value for each row."""

from collections.abc import Collection, Mapping
from itertools import combinations
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.labels import find_positive_labels
from fairveil.core.parsing.normalization import convert_to_pandas
from fairveil.core.parsing.values import (
    MISSING_VALUES,
    factorize_labels,
    normalize_label,
    parse_numeric,
)
from fairveil.core.settings import Label
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.goals import CROSS, Task
from fairveil.models.target import MAX_CLASS_COUNT


def validate_indexes(arguments: Mapping[str, Any]) -> None:
    """Refuse pandas arguments whose indexes disagree on which rows belong together.

    Rows are matched by position. That is also right for an index that was reset, unless it is a
    permutation of the other one.
    """
    indexes = {
        name: value.index
        for name, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame)
    }
    for (name, index), (other_name, other) in combinations(indexes.items(), 2):
        if len(index) != len(other) or index.equals(other):
            continue
        is_reset = any(candidate.equals(pd.RangeIndex(len(index))) for candidate in (index, other))
        if not is_reset or (index.isin(other).all() and other.isin(index).all()):
            raise UserError(
                f"The index of {other_name} ({format_names(other[:4], 3)}) differs from the index "
                f"of {name} ({format_names(index[:4], 3)}), and rows are matched by position. Pass "
                f"{other_name}.loc[{name}.index] to match them by index, or "
                f"{other_name}.to_numpy() if their order is right."
            )


def encode_labels(
    y: Any,
    positive: Label | None,
    one_sided_setting: str | None,
    tasks: Collection[Task] = (),
) -> tuple[np.ndarray, int, np.ndarray]:
    """Return the sorted classes, the positive one's index, and each row's label.

    Of two labels, the positive one is encoded as 1. More classes keep their order, and the index is
    then 1. `one_sided_setting` names a hyperparameter whose meaning depends on which label is
    positive, and `tasks` are those that the estimator supports.
    """
    y = _read_column(y)
    if pd.isna(y).any() or set(map(normalize_label, pd.unique(y))) & set(MISSING_VALUES):
        raise UserError("Input y contains NaN or another missing value. Remove those rows.")
    check_classification_targets(y)
    classes, indices = np.unique(y, return_inverse=True)
    if len(classes) == 1:
        raise UserError("A classifier needs two or more classes, and y has 1 class.")
    if len(classes) > 2:
        _validate_classes(classes, positive, tasks)
        return classes, 1, indices
    names = list(map(normalize_label, classes))
    positive_names = find_positive_labels(names, [] if positive is None else [positive])
    if not positive_names and positive is not None:
        raise UserError(f"positive={positive!r} is not one of the labels {format_names(classes)}.")
    if not positive_names and one_sided_setting:
        raise UserError(
            f"{one_sided_setting} depends on which label is the positive one. Set `positive` to "
            f"one of {format_names(classes)}."
        )
    positive_index = names.index(positive_names[0]) if positive_names else 1
    return classes, positive_index, (indices == positive_index).astype(int)


def _validate_classes(classes: np.ndarray, positive: Label | None, tasks: Collection[Task]) -> None:
    if "multiclass" not in tasks:
        raise UserError(f"Only binary classification is supported. y has {len(classes)} classes.")
    if len(classes) > MAX_CLASS_COUNT:
        raise UserError(
            f"y has {len(classes)} classes, and the limit is {MAX_CLASS_COUNT}. Merge some of them "
            "or, if y is an amount, use a regressor."
        )
    if positive is not None:
        raise UserError(
            f"positive={positive!r} applies to two labels, and y has {len(classes)}: "
            f"{format_names(classes)}. Remove it, or pass y == {positive!r}."
        )
    spellings: dict[str, object] = {}
    for label in classes.tolist():
        if (other := spellings.setdefault(normalize_label(label), label)) != label:
            raise UserError(f"y has both {other!r} and {label!r}. Spell each label in one way.")


def read_amounts(y: Any, positive: Label | None) -> np.ndarray:
    """Return a regressor's `y` as floats. Text is read as a table's numbers are."""
    if positive is not None:
        raise UserError(
            f"positive={positive!r} names a label, and a regressor has none. Remove it."
        )
    values = pd.Series(_read_column(y)).infer_objects()
    amounts = values.to_numpy(float) if values.dtype.kind in "biuf" else parse_numeric(values)
    if len(invalid := values[~np.isfinite(amounts)]):
        raise UserError(
            f"Input y contains NaN, infinity or text in {len(invalid):,} row(s), first "
            f"{str(invalid.iloc[0])!r} at position {invalid.index[0]}. Correct it."
        )
    return amounts


def _read_column(y: Any) -> np.ndarray:
    if y is None:
        raise UserError("fit requires y to be passed, but the target y is None.")
    return column_or_1d(y, warn=True)


def encode_groups(
    sensitive_features: Any, row_count: int
) -> tuple[tuple[Attribute, ...], np.ndarray]:
    """Return the attributes, and each row's group index. With None, there is one group.

    Values are compared as a study compares them, without regard to case or spacing.
    """
    if sensitive_features is None:
        return list_attributes("group", ["all"]), np.zeros(row_count, int)
    if isinstance(sensitive_features, str):
        raise UserError(
            f"sensitive_features takes each row's group, as in table[{sensitive_features!r}], and "
            "not a name."
        )
    table, columns, spellings = convert_sensitive_features(sensitive_features), [], []
    for _, values in table.items():
        codes, forms = factorize_labels(values)
        if (is_missing := np.isin(forms, MISSING_VALUES)[codes]).any():
            raise UserError(
                f"sensitive_features has {is_missing.sum():,} missing value(s), first "
                f"{values[is_missing].iloc[0]!r} at position {is_missing.argmax()}. Remove those "
                "rows, or give them a group's name, such as 'unknown'."
            )
        columns.append(codes)
        first_rows = pd.Series(codes).drop_duplicates()
        spellings.append(
            dict(zip(first_rows, map(str, values.iloc[first_rows.index]), strict=True))
        )
    indices = np.zeros(len(table), int)
    for codes in columns:
        indices, _ = pd.factorize(indices * (codes.max() + 1) + codes, sort=True)
    groups = np.column_stack(columns)[np.unique(indices, return_index=True)[1]]
    if not 2 <= len(groups) <= MAX_GROUP_COUNT:
        raise UserError(
            f"sensitive_features must have 2 to {MAX_GROUP_COUNT} groups, but has {len(groups)}."
        )
    names = [CROSS.join(map(getitem, spellings, group)) for group in groups]
    return list_attributes(CROSS.join(map(str, table.columns)), names), indices


def convert_sensitive_features(sensitive_features: Any) -> pd.DataFrame:
    """Return `sensitive_features` as a table. Columns that have no name are numbered from 0."""
    values = convert_to_pandas(sensitive_features)
    is_named = isinstance(values, pd.Series | pd.DataFrame | dict)
    return pd.DataFrame(values if is_named else np.asarray(values, object))


def validate_weights(sample_weight: Any, labels: np.ndarray) -> np.ndarray:
    """Return `sample_weight` as floats, if they are finite and non-negative.

    Each class must have a row with a positive weight. Float `labels` are amounts, of one class.
    """
    weights = check_array(
        sample_weight, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != labels.shape:
        raise UserError(f"sample_weight has shape {weights.shape}. Expected {labels.shape}.")
    if not weights.any():
        raise UserError("sample_weight is zero for every row.")
    if labels.dtype.kind != "f" and not np.bincount(labels, weights).all():
        raise UserError("sample_weight is 0 for every row of one class. Remove that class's rows.")
    return weights.astype(float)
