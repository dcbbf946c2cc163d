"""Find the header among a file's leading rows. A person's record is never taken for one."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from fairveil.core.errors import UserError, format_key
from fairveil.core.parsing.non_records import is_unit
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import MISSING_VALUES, normalize_label
from fairveil.tasks.io.lines import Row, count_filled_cells

_NUMERIC = re.compile(r"[\W\d]*\d[\W\d]*([eE][+-]?\d+)?")  # also amounts and dates
_MAX_SEARCHED_ROW_COUNT = 50  # the leading rows that are searched for the expected names
_MAX_TESTED_COLUMN_COUNT = 100
_MIN_EVIDENCE_COUNT = 10  # the fewest values in a column for a new value to be evidence of a name


@dataclass(frozen=True)
class Header:
    names: Row  # "" for a column that has none
    row_count: int  # the number of rows above the first record
    follows_other_header: bool = False  # it was chosen over another header above it


def find_header(
    rows: Sequence[Row],
    width: int,
    options: ParserOptions,
    defaults: ParserOptions,
    expected: Collection[str],
    source: str,
) -> Header:
    """Return the header among a file's leading `rows`, most of which have `width` cells.

    The header is the row with the most `expected` names, or else the first full row. If no row has
    most of those names, `defaults.columns` names the columns, if it is set.
    """
    forms = set(map(normalize_label, expected))
    searched_rows = rows[:_MAX_SEARCHED_ROW_COUNT] if forms else []
    match_counts = [len(forms & set(map(normalize_label, set(row)))) for row in searched_rows]
    max_match_count = max(match_counts, default=0)
    if defaults.columns and not options.columns and 2 * max_match_count <= len(forms):
        header_row = defaults.header_row if options.header_row is None else options.header_row
        options = ParserOptions(columns=defaults.columns, header_row=header_row)
    if options.columns:
        return _apply_columns(rows, width, options, source)
    if options.header_row == 0:
        raise UserError(f"{source} has no header. Name its columns in {format_key('columns')}.")
    if options.header_row:
        return _read_header(rows, _get_header_index(rows, options, source), width, source)
    index, follows_other_header = _find_first_full_row(rows, width, source), False
    if max_match_count > (match_counts[index : index + 1] or [0])[0]:
        matched_index = match_counts.index(max_match_count)
        if not _has_recurring_name(rows, matched_index, forms):
            index = matched_index
    is_named = bool(forms & set(map(normalize_label, rows[index])))
    if not is_named or _has_recurring_name(rows, index, forms):
        if _may_be_record(rows, index):
            raise UserError(
                f"{source}: row {index + 1} may be a record, and no row above it names every "
                f"column. List the names of its {width} columns in {format_key('columns')}. If it "
                f"is the header, set {format_key('header_row')} to {index + 1}."
            )
        value_count, name_count = _count_values_and_names(rows, index + 1)
        follows_other_header = (
            not value_count
            and name_count > 1
            and len(set(rows[index + 1]) - {""}) == len(rows[index + 1]) == width
            and not _has_units(rows, index + 1)
        )
    header = _read_header(rows, index + follows_other_header, width, source)
    return Header(header.names, header.row_count, follows_other_header)


def _get_header_index(rows: Sequence[Row], options: ParserOptions, source: str) -> int:
    """Return the index in `rows` of `options.header_row`, which counts from 1."""
    assert options.header_row
    if options.header_row > len(rows):
        raise UserError(
            f"{source}: {format_key('header_row')} is {options.header_row}, and must be at most "
            f"{len(rows)}."
        )
    return options.header_row - 1


def _find_first_full_row(rows: Sequence[Row], width: int, source: str) -> int:
    """Return the index of the first row that fills all columns, except perhaps an index column."""
    filled_counts = list(map(count_filled_cells, rows))
    max_filled_count = min(max(filled_counts, default=0), width)
    for index, count in enumerate(filled_counts):
        if count < max(min(2, width), max_filled_count - 1, 1):
            continue
        next_index = next((i for i in range(index + 1, len(rows)) if filled_counts[i]), None)
        # A short row is a title if the next non-empty row is a full header.
        is_title = (
            len(rows[index]) < width
            and next_index is not None
            and filled_counts[next_index] >= max_filled_count
            and _is_header(rows, next_index)
        )
        if not is_title:
            return index
    raise UserError(
        f"{source}: found no header. The table needs a row of column names, separated by commas, "
        f"semicolons, tabs, bars or spaces, or by {format_key('separator')}."
    )


def _read_header(rows: Sequence[Row], index: int, width: int, source: str) -> Header:
    """Return row `index` as the header of a table of `width` columns.

    Raises:
        UserError: After the first named column, two or more filled columns have no name.
    """
    header, records = rows[index], [row for row in rows[index + 1 :] if len(row) == width]
    names = [" ".join(text.split()) for text in header]
    is_filled = [
        2 * count_filled_cells(column) > len(records) for column in zip(*records, strict=True)
    ] or [False] * width
    # R's `write.table` gives the row names no cell in the header.
    if (
        len(header) == width - 1
        and is_filled[-1]
        and len({row[0] for row in records}) == len(records)
    ):
        return Header(["", *names], index + 1)
    first = next((i for i, name in enumerate(names) if name), 0)
    unnamed = [i + 1 for i, name in enumerate(names[:width]) if is_filled[i] and not name]
    if len(unnamed := [number for number in unnamed if number > first]) > 1:
        raise UserError(
            f"{source}: the header in row {index + 1} has no name for columns {unnamed[0]} and "
            f"{unnamed[1]}. List the names of all {len(names)} in {format_key('columns')}."
        )
    return Header(names, index + 1)


def _apply_columns(rows: Sequence[Row], width: int, options: ParserOptions, source: str) -> Header:
    """Return a header with the names `options.columns`, and find the first record in `rows`.

    Raises:
        UserError: The number of names is wrong, or the file has a different header of its own and
            `options.header_row` is unset.
    """
    names = [" ".join(name.split()) for name in options.columns]
    used_width = max((_count_used_cells(row[:width]) for row in rows), default=0)
    if not used_width <= len(names) <= width:
        raise UserError(
            f"{source} has {used_width} columns, and {format_key('columns')} names {len(names)}. "
            "Give one name for each."
        )
    if options.header_row == 0:
        return Header(names, 0)
    if options.header_row:
        return Header(names, _get_header_index(rows, options, source) + 1)
    index = next((i for i, row in enumerate(rows) if count_filled_cells(row) >= min(2, width)), 0)
    texts = rows[index][: _count_used_cells(rows[index])]
    forms, given_forms = list(map(normalize_label, texts)), list(map(normalize_label, names))
    if forms == given_forms[1:] or all(
        form in ("", given) for form, given in zip(forms, given_forms, strict=False)
    ):
        return Header(names, index + 1)
    if _is_header(rows, index) or set(forms) == set(given_forms):
        raise UserError(
            f"{source}: row {index + 1} looks like a header, and differs from "
            f"{format_key('columns')}. Set {format_key('header_row')} to {index + 1} to replace "
            "it, or to 0 if it is a record."
        )
    # A row of the full width is a record, however few of its cells are filled.
    return Header(names, next(i for i, row in enumerate(rows) if i == index or len(row) >= width))


def _count_used_cells(row: Row) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return next((len(row) - i for i, text in enumerate(reversed(row)) if text.strip()), 0)


def _list_columns(rows: Sequence[Row], index: int) -> list[tuple[str, Counter[str]]]:
    """Pair each value of row `index` with the counts of the values below it in its column.

    Later rows that repeat row `index` are not counted.
    """
    later_rows = [row for row in rows[index + 1 :] if row != rows[index]]
    columns = zip_longest(rows[index], *later_rows, fillvalue="")
    return [(text.strip(), Counter(map(str.strip, others))) for text, *others in columns]


def _has_recurring_name(rows: Sequence[Row], index: int, forms: Collection[str]) -> bool:
    """Return whether each expected name in the row is also a value in its column."""
    return all(
        text in counts
        for text, counts in _list_columns(rows, index)
        if normalize_label(text) in forms
    )


def _has_units(rows: Sequence[Row], index: int) -> bool:
    """Return whether most cells of row `index` that are above numbers name a unit."""
    texts = [text for text, counts in _list_columns(rows, index) if _is_numeric(counts)]
    return 2 * sum(map(is_unit, texts)) > len(texts)


def _is_header(rows: Sequence[Row], index: int) -> bool:
    """Return whether most values of row `index` differ in kind from the values below them."""
    value_count, name_count = _count_values_and_names(rows, index)
    return name_count > value_count


def _may_be_record(rows: Sequence[Row], index: int) -> bool:
    """Return whether row `index` lacks the evidence to be a header.

    If no column is numeric, a record's rare value differs from the values below it just as a name
    does. A header then needs over twice as many values that differ as values that recur.
    """
    value_count, name_count = _count_values_and_names(rows, index)
    later_texts = [text.strip() for row in rows[index + 1 :] for text in row]
    if not any(later_texts) or any(_is_numeric(counts) for _, counts in _list_columns(rows, index)):
        return value_count > name_count
    return 2 * value_count >= name_count


def _is_numeric(counts: Counter[str]) -> bool:
    """Return whether most non-missing values of a column, given their `counts`, are numbers."""
    present = _drop_missing(counts)
    numeric_count = sum(count for value, count in present.items() if _NUMERIC.fullmatch(value))
    return 2 * numeric_count > present.total()


def _drop_missing(counts: Counter[str]) -> Counter[str]:
    return Counter({text: n for text, n in counts.items() if text.lower() not in MISSING_VALUES})


def _count_values_and_names(rows: Sequence[Row], index: int) -> tuple[int, int]:
    """Count the values of row `index` that resemble those below them, and those that differ."""
    if index >= len(rows):
        return 0, 0
    numbers = [int(text) for text in rows[index] if text.strip().isdecimal() and len(text) < 9]
    steps = [b - a for a, b in pairwise(numbers)]  # names may be years, or 0, 1, 2
    is_sequence = steps == [1] or (len(steps) > 1 and min(steps) == max(steps) > 0)
    value_count = name_count = 0
    for text, counts in _list_columns(rows, index)[-_MAX_TESTED_COLUMN_COUNT:]:
        counts = _drop_missing(counts)
        if text.lower() in MISSING_VALUES or not counts or (is_sequence and text.isdecimal()):
            continue
        is_numeric = _is_numeric(counts)
        if text in counts or (is_numeric and _NUMERIC.fullmatch(text)):
            value_count += 1
        elif is_numeric or counts.total() >= max(_MIN_EVIDENCE_COUNT, 5 * len(counts)):
            name_count += 1
    return value_count, name_count
