"""Encode the `y` and `sensitive_features` arguments of an estimator's `fit`."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from fairveil.models.config import Label, MethodTags
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.errors import UserError, format_names
from fairveil.models.preprocessing.values import CONVENTIONAL_LABELS, normalize_label


def encode_labels(
    y: Any, positive: Label | None, tags: MethodTags
) -> tuple[np.ndarray, int, np.ndarray]:
    """The two sorted classes, the index of the positive one, and each row's label as 0 or 1."""
    if y is None:
        raise UserError("fit requires y to be passed, but the target y is None.")
    y = column_or_1d(y, warn=True)
    if pd.isna(y).any():
        raise UserError("Input y contains NaN or another missing value. Remove those rows.")
    check_classification_targets(y)
    classes, indices = np.unique(y, return_inverse=True)
    if len(classes) != 2:
        count = f"{len(classes)} class" + "es" * (len(classes) != 1)
        raise UserError(f"Only binary classification is supported. y has {count}.")
    names = list(map(normalize_label, classes))
    if positive is None and set(names) in CONVENTIONAL_LABELS:
        positive = max(names)
    elif positive is None and not (tags.is_fair and tags.criterion == "opportunity"):
        positive = names[1]  # the other criteria treat both labels alike
    if positive is None or normalize_label(positive) not in names:
        raise UserError(f"set `positive` to one of the labels {format_names(classes)}.")
    positive_index = names.index(normalize_label(positive))
    return classes, positive_index, (indices == positive_index).astype(int)


def encode_groups(sensitive_features: Any, row_count: int) -> tuple[list[str], np.ndarray]:
    """The groups' names, and each row's group index. With None, all rows are in one group."""
    if sensitive_features is None:
        return ["all"], np.zeros(row_count, int)
    if isinstance(sensitive_features, str):
        raise UserError(
            f"sensitive_features takes each row's group, as in table[{sensitive_features!r}], and "
            "not a name."
        )
    table = pd.DataFrame(sensitive_features)
    if table.isna().any(axis=None):
        raise UserError("sensitive_features has missing values. Fill them in, or remove the rows.")
    indices, groups = pd.MultiIndex.from_frame(table.astype("str")).factorize(sort=True)
    if not 2 <= len(groups) <= MAX_GROUP_COUNT:
        raise UserError(
            f"sensitive_features must have 2 to {MAX_GROUP_COUNT} groups, but has {len(groups)}."
        )
    return [" × ".join(group) for group in groups], indices
