"""Inspect a column's first and last rows, which is where units and totals are written."""

import re
from collections.abc import Sequence
from functools import cached_property
from math import isfinite

import numpy as np
import pandas as pd

from fairveil.core.parsing.values import (
    MISSING_VALUES,
    NUMBER_PATTERN,
    YEAR_FIRST_PATTERN,
    parse_numeric,
)

_NUMBER, _DATE = re.compile(NUMBER_PATTERN), re.compile(YEAR_FIRST_PATTERN)
_MISSING_VALUES = frozenset(MISSING_VALUES)
_SAMPLE_ROW_COUNT = 50  # the number of rows that are sampled at each end of a column
_MIN_DISTINCT_COUNT = 8  # fewer values of a categorical column may all differ


class SampledColumn:
    """A column whose first and last rows are inspected before all of it is parsed."""

    def __init__(self, values: pd.Series) -> None:
        self.values = values

    @cached_property
    def sample(self) -> dict[int, str]:
        """The text of the non-missing values in the first and last rows, by row index."""
        array, texts = self.values.array, {}
        for start in {0, max(0, len(array) - _SAMPLE_ROW_COUNT)}:
            for index, value in enumerate(array[start : start + _SAMPLE_ROW_COUNT].tolist(), start):
                text = "" if value is None else str(value).strip()
                if text.lower() not in _MISSING_VALUES:
                    texts[index] = text
        return texts

    @cached_property
    def sampled_numbers(self) -> dict[int, float]:
        """The finite numbers in `sample`. A code such as 12e45678 overflows, and is text."""
        return {
            index: number
            for index, text in self.sample.items()
            if _NUMBER.fullmatch(text) and isfinite(number := float(text))
        }

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the column has a numeric dtype, or most sampled values are numbers or dates."""
        return self.has_numeric_dtype or is_majority(
            list(map(is_number_or_date, self.sample.values()))
        )

    @cached_property
    def has_numeric_dtype(self) -> bool:
        return self.values.dtype.kind in "iuf"

    @cached_property
    def numbers(self) -> np.ndarray:
        """The number in every row, or NaN. This is the only property that parses all rows."""
        return parse_numeric(self.values)

    def has_category(self, index: int) -> bool:
        """Return whether row `index` has text that other sampled rows have too."""
        if self.is_numeric or index not in self.sample:
            return False
        return list(self.sample.values()).count(self.sample[index]) > 1

    @cached_property
    def may_be_categorical(self) -> bool:
        """Whether the column is text that repeats, or has too few values to show that."""
        distinct_count = len(set(self.sample.values()))
        return not self.is_numeric and distinct_count < max(len(self.sample), _MIN_DISTINCT_COUNT)


def is_number_or_date(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _DATE.fullmatch(text))


def is_majority(flags: Sequence[bool] | np.ndarray) -> bool:
    """Return whether more than half of `flags` are true."""
    return 2 * int(np.count_nonzero(flags)) > len(flags)
