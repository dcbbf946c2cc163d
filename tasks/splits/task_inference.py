"""Infer from a column's values whether it holds two labels, several classes or amounts."""

import pandas as pd

from fairveil.core.parsing.values import NUMBER_PATTERN, count_labels
from fairveil.models.goals import Task
from fairveil.models.target import MAX_CLASS_COUNT
from fairveil.tasks.splits.roles import MIN_LABEL_COUNT, MIN_LABEL_FRACTION
from fairveil.tasks.splits.targets import MIN_CLASS_SIZE

MAX_SAMPLE_SIZE = 20_000
# From this many distinct numbers on, a rare one is the tail of an amount and not a typing error.
MIN_AMOUNT_VALUE_COUNT = 7


def infer_task(values: pd.Series) -> Task:
    """Return the task that the normalized column `values` suggests. Missing values are ignored.

    The result is "binary" if no other task fits, so that the reader of two labels reports a rare
    third one as a likely typing error.
    """
    values = values.dropna()
    is_numeric = is_mostly_numeric(values)
    if is_numeric and values.iloc[:MAX_SAMPLE_SIZE].nunique() > 8 * MAX_CLASS_COUNT:
        return "regression"  # without normalizing each of many distinct values
    counts = list(count_labels(values).values())
    if len(counts) > MAX_CLASS_COUNT:
        return "regression" if is_numeric else "binary"
    if len(counts) < 3 or counts[2] < max(MIN_LABEL_COUNT, MIN_LABEL_FRACTION * len(values)):
        return "binary"
    has_tail = len(counts) >= MIN_AMOUNT_VALUE_COUNT and counts[-1] < MIN_CLASS_SIZE
    return "regression" if is_numeric and has_tail else "multiclass"


def is_mostly_numeric(values: pd.Series) -> bool:
    """Return whether most of the non-missing `values` are numbers. A date is not a number."""
    texts = values.dropna().iloc[:MAX_SAMPLE_SIZE].astype("str")
    return 2 * int(texts.str.fullmatch(NUMBER_PATTERN).sum()) > len(texts)
