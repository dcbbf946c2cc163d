"""Recognize missing values: the standard markers such as N/A, and the user's codes such as 999."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from fairveil.core.parsing.percentages import parse_setting_values
from fairveil.core.parsing.values import (
    MISSING_VALUES,
    normalize_label,
    normalize_labels,
    parse_numeric,
)
from fairveil.core.settings import Label

# The option `missing_values`: codes for all columns, or by column name.
MissingCodes = Sequence[Label] | Mapping[str, Sequence[Label]]


def list_missing_markers(literal_values: Iterable[str]) -> set[str]:
    """Return the lowercase texts that mean a missing value, except for `literal_values`."""
    return set(MISSING_VALUES) - set(map(str.lower, literal_values))


def select_codes(codes: MissingCodes, name: str) -> Sequence[Label]:
    """Return the `missing_values` that apply to the column `name`."""
    if not isinstance(codes, Mapping):
        return codes
    by_column = {normalize_label(column): values for column, values in codes.items()}
    return by_column.get(normalize_label(name), ())


def mask_codes(
    values: pd.Series, name: str, codes: MissingCodes, percent: str | None = None
) -> pd.Series:
    """Set the values of column `name` that match its missing-value `codes` to NaN.

    A number or a date is compared by its value, and any other text as a normalized label.
    """
    if not (codes := select_codes(codes, name)):
        return values
    numbers, forms = parse_numeric(values), list(map(normalize_label, codes))
    comparable = [code for code in codes if percent != "number" or "%" not in str(code)]
    is_code = np.isin(numbers, parse_setting_values(comparable))
    is_text = np.isnan(numbers)
    is_code[is_text] = normalize_labels(values[is_text]).isin(forms).to_numpy()
    return values.mask(is_code)
