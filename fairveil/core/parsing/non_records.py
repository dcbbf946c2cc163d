"""Find the rows of a normalized table that describe no person: units, descriptions and totals."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.sampled_column import SampledColumn, is_majority, is_number_or_date
from fairveil.core.parsing.totals import find_subtotals, is_summary

# The causes for which a row is no record. Each completes the sentence "row 7 ...".
UNITS, DESCRIPTIONS = "holds the columns' units", "describes the columns"
TOTALS, TRUNCATED = "holds totals or statistics of other rows", "is truncated"
MISSING_MARKERS, NOTE = "has only missing values", "has one cell, below an empty row"
_UNIT = re.compile(
    r"[%‰€$£¥#°²³]|^[-=_:+]{3,}$|\b(k?(eur|usd|gbp|chf|jpy|cny|cad|aud|inr|brl|sek|nok|dkk|pln)"
    r"|(euro|dollar|pound|year|yr|month|week|day|hour|minute|second|point|unit|lb)s?"
    r"|percent|pct|ratio|fraction|count|jahre|monate|tage|ans|mois|jours|años|anos|anni"
    r"|[mck]?[gm]|[md]?l|kwh?|mmhg|mmol|bpm|min|sec|yyyy|int|integer|float|double|numeric)\b",
    re.IGNORECASE,
)
_LEADING_ROW_COUNT, _TRAILING_ROW_COUNT = 3, 10  # the numbers of first and last rows to test


# Statistics of numbers near the limits of a float overflow, and then match no row.
@np.errstate(over="ignore", invalid="ignore")
def find_non_records(table: pd.DataFrame) -> dict[int, str]:
    """Map the position of each row that is no record to `UNITS`, `DESCRIPTIONS` or `TOTALS`."""
    if len(table) < 2:
        return {}
    columns = [SampledColumn(values) for _, values in table.items()]
    causes = dict(_find_header_extensions(columns))
    causes |= dict.fromkeys(find_subtotals(columns), TOTALS)
    trailing = range(max(1, len(table) - _TRAILING_ROW_COUNT), len(table))
    leading = range(min(_LEADING_ROW_COUNT, len(table)))
    candidates = [(index, range(index)) for index in trailing]
    candidates += [(index, range(index + 1, len(table))) for index in leading]
    for index, other_rows in candidates:
        if index not in causes and is_summary(columns, index, other_rows, causes):
            causes[index] = TOTALS
    return dict(sorted(causes.items()))


def create_non_record_error(source: str, row_name: object, cause: str) -> UserError:
    """Return the error that refuses the row `row_name`. `cause` is a constant such as `TOTALS`."""
    return UserError(
        f"{source}: row {row_name} {cause}, and is not a person's record. Correct or remove that "
        f"row. If it is a record, set {format_key('check_rows')} to false."
    )


def describe_skipped_row(source: str, row_number: int, cause: str) -> str:
    """Return the message that refuses a skipped row where the number of rows is published."""
    hint = {
        UNITS: f"set {format_key('check_rows')} to false",
        NOTE: "remove the empty row above it",
        MISSING_MARKERS: "fill in its label and its group",
    }[cause]
    return (
        f"{source}: row {row_number} {cause}. Under an epsilon the number of rows is public, so no "
        f"row is left out for its values. Remove that row. If it is a record, {hint}."
    )


def format_non_record_notice(source: str, row_name: object, cause: str) -> str:
    """Return the warning for a row that a prediction leaves out because of `cause`."""
    return f"{source}: row {row_name} {cause}, so it gets no prediction."


def drop_rows(table: pd.DataFrame, indices: Sequence[int] | np.ndarray) -> pd.DataFrame:
    """Return `table` without the rows at `indices`, which count from 0."""
    return table.iloc[np.delete(np.arange(len(table)), indices)] if len(indices) else table


def is_unit(text: str) -> bool:
    """Return whether `text` contains a unit or a type, such as `EUR`, `%` or `integer`."""
    return bool(_UNIT.search(text))


def _find_header_extensions(columns: Sequence[SampledColumn]) -> Iterator[tuple[int, str]]:
    """Yield the index and cause of each leading row that continues the header.

    Such a row has text in numeric columns, and has no number or category in any column.
    """
    for index in range(_LEADING_ROW_COUNT):
        if any(
            is_number_or_date(c.sample.get(index, "")) or c.has_category(index) for c in columns
        ):
            return
        texts = [c.sample[index] for c in columns if c.is_numeric and index in c.sample]
        if is_majority(list(map(is_unit, texts))):
            yield index, UNITS
        elif len(set(texts)) > 1:
            yield index, DESCRIPTIONS
        else:
            return
