"""How each column was parsed, and what the user should check in it.

These reports come from raw rows. They are for the user's terminal, and shape no model.
"""

import re
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from fairveil.core.errors import format_names
from fairveil.core.parsing.column_names import is_subject_name
from fairveil.core.parsing.values import get_leading_texts, parse_numeric
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.goals import Task
from fairveil.models.preprocessing.derivation import is_row_identifier
from fairveil.models.preprocessing.schema import (
    CategoricalColumn,
    Column,
    NumericColumn,
    Schema,
    ScoreColumn,
)
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.table import LabeledTable

# A column leaks if its class-balanced error is at most this fraction of a constant prediction's.
LEAKAGE_ERROR_FRACTION = 0.1
SUSPECT_ERROR_FRACTION = 0.3  # the same limit, in a table that is known to have leaking columns
MIN_EXCEPTION_COUNT = 5
# The same two limits for an amount, as the unexplained fraction of the variance of its ranks.
LEAKAGE_VARIANCE_FRACTION, SUSPECT_VARIANCE_FRACTION = 0.02, 0.08
LEAKAGE_SAMPLE_SIZE = 20_000
LEAKAGE_ADVICE = "it leaks the target. Drop it, unless it is known before the decision"
SUSPECT_ADVICE = "it alone predicts most labels. Check that it is known before the decision"
COPY_ADVICE = "it nearly copies the sensitive attribute. Drop it, or the model reads the group"
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT")
MIN_PURE_FRACTION, MIN_PURITY, MIN_PURE_COUNT = 0.2, 0.99, 30
MIN_SUBJECT_COUNT = 10
SUBJECT_ADVICE = (
    "it looks like an identifier. If a person can have several rows, name it in data.subject_id"
)


@dataclass(frozen=True)
class ColumnReport:
    name: str
    read_as: str
    missing_fraction: float  # among the training rows
    advice: str = ""
    should_drop: bool = False


def inspect_columns(
    table: LabeledTable, partition: Partition, schema: Schema
) -> list[ColumnReport]:
    columns = {column.name: column for column in schema.columns}
    training = table.inputs.iloc[np.sort(partition.train)]
    leaking = detect_leakage(table, partition, schema)
    return [
        _inspect_column(values, columns.get(str(name)), leaking)
        for name, values in training.items()
    ]


def detect_leakage(table: LabeledTable, partition: Partition, schema: Schema) -> dict[str, str]:
    """Return advice for each column that nearly determines the label or the group, by name."""
    indices, advice = partition.train[:LEAKAGE_SAMPLE_SIZE], {}
    training = table.inputs.iloc[indices]
    labels, task = table.labels[indices], table.metadata.task
    groups = table.sensitive_features[indices]
    columns = (column for column in schema.columns if not isinstance(column, ScoreColumn))
    binned = {column.name: _bin_values(training[column.name], column) for column in columns}
    for name, (bins, is_ordered) in binned.items():
        if _leaks_target(training[name], bins, is_ordered, labels, task):
            advice[name] = LEAKAGE_ADVICE
        elif name not in table.metadata.sensitive_columns and _copies_groups(
            bins, is_ordered, groups
        ):
            advice[name] = COPY_ADVICE
        elif task == "regression" and (
            _compute_unexplained_fraction(bins, is_ordered, labels) <= SUSPECT_VARIANCE_FRACTION
        ):
            advice[name] = SUSPECT_ADVICE
    if task != "binary":
        return advice
    leaking = [name for name in advice if advice[name] == LEAKAGE_ADVICE]
    events = [mask for name in leaking for mask in _list_events(training[name], binned[name][0])]
    for name, (bins, is_ordered) in binned.items():
        if name in advice or not leaking:
            continue
        pairs = product(_list_events(training[name], bins), events)
        if any(_implies_event(mask, event, labels) for mask, event in pairs):
            advice[name] = LEAKAGE_ADVICE
        elif _determines_classes(bins, is_ordered, labels, SUSPECT_ERROR_FRACTION):
            advice[name] = SUSPECT_ADVICE
    return advice


def is_subject_column(values: pd.Series) -> bool:
    """Return whether a column is named like a person's ID and has many values, some repeated."""
    if not is_subject_name(str(values.name)) or values.isna().any():
        return False
    return MIN_SUBJECT_COUNT <= values.nunique() < len(values)


def describe_codes(column: Column) -> str:
    if not (isinstance(column, NumericColumn) and column.codes):
        return ""
    codes = ", ".join(f"{code:.15g}" for code in column.codes)
    return (
        f"fairveil reads {codes} as a code and not as an amount. Declare data.bounds to undo that"
    )


def describe_subjects(table: LabeledTable) -> list[str]:
    subject_ids = table.file_rows.subject_ids if table.copies is None else table.copies.record_ids
    if subject_ids is None or (person_count := len(np.unique(subject_ids))) == len(subject_ids):
        return []
    counts = f"{len(subject_ids):,} rows belong to {person_count:,} people"
    reason = "" if table.metadata.subject_columns else ", as some are exact copies"
    return [
        f"{counts}{reason}. Each person is on one side of the split, and gives one row under "
        "method.epsilon."
    ]


def _inspect_column(
    values: pd.Series, column: Column | None, leaking: dict[str, str]
) -> ColumnReport:
    name, missing_fraction = str(values.name), float(values.isna().mean())
    read_as = _describe_column(values, column)
    if name in leaking:
        should_drop = leaking[name] != SUSPECT_ADVICE
        return ColumnReport(name, read_as, missing_fraction, leaking[name], should_drop)
    if is_subject_column(values):
        return ColumnReport(name, read_as, missing_fraction, SUBJECT_ADVICE)
    if column is None:
        return ColumnReport(name, read_as, missing_fraction, should_drop=True)
    advice = describe_codes(column)
    if isinstance(column, CategoricalColumn):
        if (unlisted := np.mean(column.find_indices(values) < 0)) > 0.5:
            advice = f"{unlisted:.0%} of the rows have none of these: perhaps free text"
        elif (count := np.isfinite(numbers := parse_numeric(values)).sum()) and (
            0.5 < count / values.count() < 1
        ):
            text = values[np.isnan(numbers)].dropna().iloc[0]
            advice = (
                f"mostly numbers, but read as categories because of values such as {text!r:.40}"
            )
    return ColumnReport(name, read_as, missing_fraction, advice)


def _describe_column(values: pd.Series, column: Column | None) -> str:
    if isinstance(column, CategoricalColumn):
        pooled = f", and {sum(map(len, column.pools))} in {len(column.pools)} pools"
        return f"categories ({len(column.categories)}{pooled if column.pools else ''})"
    if (
        column
        and values.dtype.kind not in "iuf"
        and any(map(_TIMESTAMP.match, get_leading_texts(values.dropna())))
    ):
        low, high = (np.datetime64(round(day), "D") for day in (column.low, column.high))
        return f"dates, {low} to {high}"
    if column:
        segments = f", in {column.segment_count} segments" if column.knots else ""
        words = f", or {format_names(column.words)}" if column.words else ""
        return f"numbers, {column.low:g} to {column.high:g}{segments}{words}"
    present = values.dropna()
    if present.nunique() < 2:
        return "left out: constant"
    if present.astype("str").str.count(" ").mean() >= 2:
        return "left out: free text"
    if is_row_identifier(values) or present.nunique() > 0.9 * len(present):
        return "left out: an identifier"
    return "left out: no value is common"


def _bin_values(values: pd.Series, column: Column) -> tuple[np.ndarray, bool]:
    """Return each value's bin, and whether the bins are ordered amounts.

    A bin is the value's category or rank, counted from 1. A value that has neither is in bin 0.
    """
    if isinstance(column, CategoricalColumn):
        return column.find_indices(values).astype(int) + 1, False
    numbers = parse_numeric(values)
    is_present, bins = ~np.isnan(numbers), np.zeros(len(numbers), int)
    distinct, inverse = np.unique(numbers[is_present], return_inverse=True)
    bins[is_present] = 1 + inverse
    return bins, len(distinct) > min(MAX_GROUP_COUNT, len(values) / 20)


def _leaks_target(
    values: pd.Series, bins: np.ndarray, is_ordered: bool, labels: np.ndarray, task: Task
) -> bool:
    """Return whether a column nearly determines `labels`, or is nearly determined by them.

    For several classes, it is enough that the column tells one class from the others.
    """
    if task == "binary":
        return _determines_classes(bins, is_ordered, labels) or _is_present_for_one_label(
            values, labels
        )
    if task == "multiclass":
        one_against_rest = ((labels == label).astype(int) for label in np.unique(labels))
        return _copies_groups(bins, is_ordered, labels) or any(
            _leaks_target(values, bins, is_ordered, is_member, "binary")
            for is_member in one_against_rest
        )
    if _compute_unexplained_fraction(bins, is_ordered, labels) <= LEAKAGE_VARIANCE_FRACTION:
        return True
    # The column's categories, or whether it is filled, may be intervals of the amount.
    classes = (bins > 0).astype(int) if is_ordered else bins
    ranks = 1 + np.unique(labels, return_inverse=True)[1]
    return _has_two_common_values(classes) and _copies_groups(ranks, True, classes)


def _compute_unexplained_fraction(bins: np.ndarray, is_ordered: bool, amounts: np.ndarray) -> float:
    """Return the fraction of the variance of the ranks of `amounts` that `bins` do not explain.

    Ordered bins are compared by Spearman's correlation, among the rows that have a value.
    """
    rows = pd.DataFrame({"bin": bins, "amount": amounts})
    rows = rows[bins > 0] if is_ordered else rows
    if len(rows) < max(MIN_PURE_COUNT, MIN_PURE_FRACTION * len(bins)) or rows.nunique().min() < 2:
        return 1
    ranks = rows.rank()
    if is_ordered:
        return float(1 - ranks["bin"].corr(ranks["amount"]) ** 2)
    by_bin = ranks.groupby("bin")["amount"]
    residuals = ranks["amount"] - by_bin.transform("mean")
    degrees_of_freedom = max(1, len(ranks) - by_bin.ngroups)
    return float((residuals**2).sum() / degrees_of_freedom / np.var(ranks["amount"], ddof=1))


def _has_two_common_values(bins: np.ndarray) -> bool:
    return bool(np.sum(np.bincount(bins) >= MIN_PURE_COUNT) > 1)


def _determines_classes(
    bins: np.ndarray,
    is_ordered: bool,
    classes: np.ndarray,
    error_fraction: float = LEAKAGE_ERROR_FRACTION,
) -> bool:
    """Return whether a column's `bins` nearly determine `classes`.

    Ordered bins are first reduced to three: missing, and either side of the best threshold. Classes
    of `MIN_PURE_COUNT` rows or more have equal weight, so that a leak of a rare class is found too.
    """
    sizes = np.bincount(classes)
    weights = 1 / sizes.clip(MIN_PURE_COUNT)[classes]
    if is_ordered:
        signed_weights = np.where(classes == sizes.argmax(), weights, -weights)
        margins = np.bincount(bins, signed_weights)[1:].cumsum()
        best = 1 + np.argmax(np.abs(margins) + np.abs(margins[-1] - margins))
        bins = (bins > 0).astype(int) + (bins > best)
    class_count = classes.max() + 1
    counts = np.bincount(
        class_count * bins + classes, weights, minlength=class_count * (bins.max() + 1)
    ).reshape(-1, class_count)
    return bool(
        weights.sum() - counts.max(axis=1).sum()
        <= error_fraction * (weights.sum() - counts.sum(axis=0).max())
    )


def _copies_groups(bins: np.ndarray, is_ordered: bool, groups: np.ndarray) -> bool:
    """Return whether a column's `bins` determine the group, or the group determines them."""
    if _determines_classes(bins, is_ordered, groups):
        return True
    if is_ordered:  # several groups may be intervals of the column, as age bands are
        levels = np.linspace(0, 1, min(4 * MAX_GROUP_COUNT, len(bins) // MIN_PURE_COUNT) + 1)
        intervals = np.searchsorted(np.unique(np.quantile(bins, levels)), bins)
        return _determines_classes(intervals, False, groups)
    return _has_two_common_values(bins) and _determines_classes(groups, False, bins)


def _is_present_for_one_label(values: pd.Series, labels: np.ndarray) -> bool:
    """Return whether the column's non-missing values nearly all belong to one label.

    That happens when the values are recorded after the decision.
    """
    counts = np.bincount(labels[values.notna().to_numpy()], minlength=2)
    sizes = np.bincount(labels, minlength=2)
    rates = counts / sizes.clip(1)
    return bool(
        counts.max() >= MIN_PURE_COUNT
        and rates.max() >= MIN_PURE_FRACTION
        and rates.max() >= MIN_PURITY * rates.sum()
    )


def _list_events(values: pd.Series, bins: np.ndarray) -> list[np.ndarray]:
    """Return a column's events as row masks: that it is filled, or each of its two values.

    A column with no missing value has events only if it has exactly two bins.
    """
    if (is_missing := values.isna().to_numpy()).any():
        return [~is_missing]
    distinct_bins = np.flatnonzero(np.bincount(bins))
    return [bins == value for value in distinct_bins] if len(distinct_bins) == 2 else []


def _implies_event(mask: np.ndarray, event: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether all rows of `mask`, of both labels, have a leaking column's `event`.

    The column of `mask` then follows the leaking column more closely than it follows the label, as
    the date of an arrest does.
    """
    counts = np.bincount(labels[mask], minlength=2)
    return bool(
        counts.sum() >= MIN_PURE_COUNT
        and counts.min() >= MIN_EXCEPTION_COUNT
        and event[mask].all()
        # An event that most rows of that label have would hold for them by chance.
        and event[labels == counts.argmin()].mean() < MIN_PURE_FRACTION
    )
