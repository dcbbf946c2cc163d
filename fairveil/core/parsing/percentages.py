"""Convert percentages to fractions, and refuse the settings that may mean them as written.

`12%` is 0.12 unless `percent` is `number`. A bare 10 in a setting may then mean 10% or 1,000%.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.values import NUMBER_PATTERN, normalize_label, parse_numeric
from fairveil.core.settings import Label


class ColumnSetting(NamedTuple):
    """The values of a setting that are compared with those of a column."""

    column: str
    key: str  # the setting's name in a message
    values: Sequence[Label]
    is_range: bool = False  # `values` are bounds
    is_threshold: bool = False  # `values` is one threshold, which may end in a percent sign


def list_schema_settings(
    bounds: Mapping[str, Sequence[float]], categories: Mapping[str, Sequence[Label]]
) -> list[ColumnSetting]:
    """Return a setting for each column that `bounds` or `categories` declares."""
    return [
        *(ColumnSetting(name, "bounds", edges, is_range=True) for name, edges in bounds.items()),
        *(ColumnSetting(name, "categories", values) for name, values in categories.items()),
    ]


def find_percentages(values: pd.Series, normalized: pd.Series) -> np.ndarray:
    """Return which of `values` have a percent sign, and are numbers once they are `normalized`."""
    is_percentage = values.str.contains("%", regex=False).to_numpy(copy=True)
    is_percentage[is_percentage] = normalized[is_percentage].str.fullmatch(NUMBER_PATTERN)
    return is_percentage


def convert_to_fractions(numerals: pd.Series) -> np.ndarray:
    """Return each of `numerals` divided by 100.

    The decimal point is moved in the text, so that 7 gives exactly 0.07 and is not rounded twice.
    """
    fractions = parse_numeric(numerals + "e-2")
    has_exponent = np.isnan(fractions)
    return (
        np.where(has_exponent, parse_numeric(numerals) / 100, fractions)
        if has_exponent.any()
        else fractions
    )


def parse_setting_values(values: Iterable[Label]) -> np.ndarray:
    """Return each value as a number, with `10%` as 0.1, or as NaN."""
    texts = pd.Series(list(map(str, values)), dtype="str")
    numerals = texts.str.removesuffix("%").str.strip()
    return np.where(texts.str.endswith("%"), convert_to_fractions(numerals), parse_numeric(texts))


def validate_percentages(
    name: str,
    percentages: np.ndarray,
    bare_numbers: np.ndarray,
    codes: Sequence[Label],
    settings: Iterable[ColumnSetting],
    source: str,
) -> None:
    """Refuse a column of percentages whose meaning depends on the unset option `percent`.

    Args:
        name: The column's name.
        percentages: Its distinct numbers that have a percent sign, as written: 12 for `12%`.
        bare_numbers: Its other distinct numbers.
        codes: Its `missing_values`.
        settings: The settings of all columns. Only those of this column are checked.
        source: The table's name in a message.
    """

    def create_error(conflict: str) -> UserError:
        example = percentages.max()
        return UserError(
            f"{source}: column {name!r} has percentages such as {example:g}%, and "
            f"{conflict}. Set {format_key('percent')} to number to read that value as "
            f"{example:g}, or to fraction to read it as {example / 100:g}."
        )

    bare_codes = _parse_bare_numbers(codes)
    if len(amounts := bare_numbers[(abs(bare_numbers) > 1) & ~np.isin(bare_numbers, bare_codes)]):
        raise create_error(f"also {amounts[0]:g}, which has no percent sign")
    for code in bare_codes:
        if np.isclose(percentages[:, None], [code, 100 * code], rtol=1e-12, atol=0).any():
            raise create_error(
                f"missing_values has {code:g}, which may match one of those percentages"
            )
    for setting in settings:
        numbers = _parse_bare_numbers(setting.values)
        if normalize_label(setting.column) != normalize_label(name) or not len(numbers):
            continue
        # Bounds such as [0, 1] are fractions if they exclude most percentages as written.
        if not setting.is_range or abs(numbers).max() >= np.median(abs(percentages)):
            raise create_error(f"{setting.key} has {numbers[-1]:g}, which has no percent sign")


def reject_percent_signs(settings: Sequence[ColumnSetting], source: str) -> None:
    """Refuse a threshold such as `rate > 10%`. The caller has found that `percent` is `number`."""
    for setting in settings:
        if setting.is_threshold and str(setting.values[0]).endswith("%"):
            raise UserError(
                f"{source}: {setting.key} compares {setting.column!r} with {setting.values[0]}, "
                f"and {format_key('percent')} is number. Remove the percent sign, or that key."
            )


def _parse_bare_numbers(values: Iterable[Label]) -> np.ndarray:
    """Return the numbers among `values` that have no percent sign, except for 0."""
    numbers = parse_numeric(pd.Series(list(map(str, values)), dtype="str"))
    return numbers[abs(numbers) > 0]
