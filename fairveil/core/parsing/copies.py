"""Find the rows that are exact copies of one person's record.

Where different people are equal by chance, many more are equal in all columns but one. So the rows
that differ in one column predict the equal rows, and copies far exceed that prediction.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.column_names import is_row_key_name
from fairveil.core.parsing.values import parse_numeric

MIN_DISTINCT_COUNT = 50  # with fewer distinct rows, the table as a whole is not tested
MAX_COPY_COUNT = 100  # that test ignores a record with more equal rows than this
MIN_EXCESS_RATIO = 5  # the least ratio of equal pairs to those that chance explains
MIN_RECORD_COPY_COUNT = 5  # a record with this many copies is also tested by itself
MAX_RECORD_FRACTION = 0.25  # a larger set of equal rows is a type of person, not one person
MIN_EXPECTED_NEIGHBOR_COUNT = 20  # the fewest expected neighbors for their absence to be evidence
MIN_ISOLATION_RATIO = 100  # the least ratio of expected to actual neighbors
MAX_UNDECLARED_COPY_FRACTION = 0.02  # under ε, more copies than this require `data.copies`
MAX_TESTED_COLUMN_COUNT = 16  # only this many last columns are searched for neighbors
MIN_COUNTER_LENGTH = 5  # the fewest distinct values of a counter
MIN_COUNTER_FRACTION = 0.9  # the least fraction of a counter's values that follow its pattern
# A counter that was shuffled or filtered has this many values, and at most this median gap between
# them. A measurement as dense would repeat about a tenth of its values.
MIN_SHUFFLED_COUNTER_LENGTH, MAX_COUNTER_GAP, MAX_COUNTER_REPEAT_FRACTION = 100, 3, 0.002
_COUNTER_TEXT = re.compile(r"\D*\d+(\.0)?")  # such as 17 or R0017


@dataclass(frozen=True, eq=False)
class CopyDetection:
    record_ids: np.ndarray  # equal for the copies of one record
    is_inferred: bool  # detected from values that ε must protect, and not declared by `data.copies`


def detect_copies(
    inputs: pd.DataFrame, other_columns: Sequence[np.ndarray], *, counts_all_equal_rows: bool
) -> np.ndarray | None:
    """Return an integer for each row, which is equal for copies, or None if there are no copies.

    Args:
        inputs: The columns to compare. Row identifiers and running counters are ignored.
        other_columns: Further columns to compare, such as the labels and the groups.
        counts_all_equal_rows: Whether equal rows are copies even if chance explains them.
    """
    columns = [
        values
        for name, values in inputs.items()
        if not (is_row_key_name(str(name)) or is_counter(values))
    ]
    columns += map(pd.Series, other_columns)
    return (identify_equal_rows if counts_all_equal_rows else identify_copies)(columns)


def validate_copies(record_ids: np.ndarray | None, source: str, hint: str) -> None:
    """Raise `UserError` if there are so many copies that an ε for each row would be misleading.

    `record_ids` is the result of `detect_copies`. The message starts with `source`, and ends with
    `hint`.
    """
    if record_ids is None:
        return
    sizes = np.bincount(record_ids)
    copy_fraction = 1 - np.count_nonzero(sizes) / len(record_ids)
    if sizes.max() >= MIN_RECORD_COPY_COUNT or copy_fraction > MAX_UNDECLARED_COPY_FRACTION:
        raise UserError(
            f"{source} has more exact copies of rows than chance explains. An epsilon protects "
            f"each row, so it depends on whether they are one person. {hint}"
        )


def is_counter(values: pd.Series) -> bool:
    """Return whether `values` number the rows, whatever the column's name.

    A counter has a constant step, and may restart, as for each person. Or its values are dense and
    do not repeat, as after shuffling. A few missing or irregular values are tolerated.
    """
    leading = values.iloc[:100].dropna().tolist()
    match_count = sum(bool(_COUNTER_TEXT.fullmatch(str(value))) for value in leading)
    if match_count < MIN_COUNTER_FRACTION * len(leading):
        return False
    if values.dtype.kind not in "iuf":
        codes, texts = pd.factorize(values)
        digits = pd.Series(texts.astype("str")).str.replace(r"^\D+", "", regex=True)
        numbers = parse_numeric(digits)[codes[codes >= 0]]
    else:
        numbers = parse_numeric(values)
    numbers = numbers[~np.isnan(numbers)]
    if len(distinct := np.sort(pd.unique(numbers))) < MIN_COUNTER_LENGTH:
        return False
    steps = np.diff(numbers)[numbers[1:] != distinct[0]]  # a restart is no step
    if (step := np.median(steps)) and np.mean(steps == step) >= MIN_COUNTER_FRACTION:
        return True
    return bool(
        len(distinct) >= MIN_SHUFFLED_COUNTER_LENGTH
        and len(numbers) - len(distinct) <= 1 + MAX_COUNTER_REPEAT_FRACTION * len(numbers)
        and 1 <= np.median(np.diff(distinct)) <= MAX_COUNTER_GAP
    )


def identify_equal_rows(columns: Sequence[pd.Series]) -> np.ndarray:
    """Return an integer for each row, which is equal where all `columns` are."""
    if not _has_equal_rows(columns):
        return np.arange(len(columns[0]))
    return pd.factorize(_RowHashes(columns).hashes)[0]


def identify_copies(columns: Sequence[pd.Series]) -> np.ndarray | None:
    """Return an integer for each row, which is equal only for the copies of one record.

    Copies are equal rows that chance does not explain. The result is None if there are none.
    """
    if not _has_equal_rows(columns):
        return None
    rows = _RowHashes(columns)
    record_ids, records = pd.factorize(rows.hashes)
    sizes = np.bincount(record_ids)[record_ids]
    is_copy = rows.find_isolated_records(sizes) & (sizes <= MAX_RECORD_FRACTION * len(sizes))
    if len(records) >= MIN_DISTINCT_COUNT and rows.has_excess_pairs(sizes <= MAX_COPY_COUNT):
        is_copy |= sizes <= MAX_COPY_COUNT
    if not is_copy.any():
        return None
    return np.where(is_copy, record_ids, len(records) + np.arange(len(record_ids)))


class _RowHashes:
    """Hashes of the rows by tabulation, from which any one column's hash can be subtracted."""

    def __init__(self, columns: Sequence[pd.Series]) -> None:
        rng = np.random.default_rng(0)
        self.hashes = np.zeros(len(columns[0]), np.uint64)
        self._columns: list[tuple[np.ndarray, np.ndarray]] = []  # the codes, and their hashes
        for values in columns:
            codes = pd.factorize(values, use_na_sentinel=False)[0]
            code_hashes = rng.integers(2**64, size=codes.max() + 1, dtype=np.uint64)
            self.hashes += code_hashes[codes]
            self._columns = [*self._columns, (codes, code_hashes)][-MAX_TESTED_COLUMN_COUNT:]

    def has_excess_pairs(self, is_tested: np.ndarray) -> bool:
        """Return whether the rows `is_tested` have far more equal pairs than chance explains.

        Each column predicts that number from the pairs that differ in that column alone.
        """
        if not (equal_count := _count_equal_pairs(self.hashes[is_tested])):
            return False
        for codes, code_hashes in self._columns:
            others = (self.hashes - code_hashes[codes])[is_tested]
            near_count = _count_equal_pairs(others) - equal_count
            collision_rate = np.sum((np.bincount(codes) / len(codes)) ** 2)
            if MIN_EXCESS_RATIO * near_count * collision_rate > equal_count * (1 - collision_rate):
                return False
        return True

    def find_isolated_records(self, sizes: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose record repeats often and has almost no neighbors.

        A neighbor is a row that differs in one column only. The column with the most neighbors is
        ignored, to allow for a person with one rare value whose other values many people share.
        `sizes` has the number of rows that are equal to each row.
        """
        rows = np.flatnonzero(sizes >= MIN_RECORD_COPY_COUNT)
        is_isolated = np.zeros(len(sizes), bool)
        if not len(rows):
            return is_isolated
        actual, expected = np.zeros((2, len(self._columns), len(rows)))
        for index, (codes, code_hashes) in enumerate(self._columns):
            keys = pd.factorize(self.hashes - code_hashes[codes])[0]
            actual[index] = np.bincount(keys)[keys[rows]] - sizes[rows]
            value_counts = np.bincount(codes)[codes[rows]]
            odds = (len(codes) - value_counts) / (value_counts - sizes[rows] + 1)
            expected[index] = (sizes[rows] - 1) * odds.clip(max=1)  # columns are not independent
        excepted = actual.argmax(axis=0), np.arange(len(rows))
        actual[excepted] = expected[excepted] = 0
        is_isolated[rows] = expected.sum(axis=0) >= (
            MIN_EXPECTED_NEIGHBOR_COUNT + MIN_ISOLATION_RATIO * actual.sum(axis=0)
        )
        return is_isolated


def _has_equal_rows(columns: Sequence[pd.Series]) -> bool:
    """Return whether any two rows are equal in all `columns`.

    Each column is read only for the rows that are still tied.
    """
    indices, keys = np.arange(len(columns[0])), np.zeros(len(columns[0]), int)
    for values in columns:
        codes = pd.factorize(values.iloc[indices], use_na_sentinel=False)[0]
        keys = pd.factorize(keys * len(indices) * 2 + codes)[0]
        is_tied = np.bincount(keys)[keys] > 1
        indices, keys = indices[is_tied], keys[is_tied]
        if not len(indices):
            return False
    return True


def _count_equal_pairs(keys: np.ndarray) -> int:
    sizes = np.bincount(pd.factorize(keys)[0])
    return int(sizes @ (sizes - 1)) // 2
