"""Detect the parser options that the user left unset, and return explicit `ParserOptions`.

Only this step uses the expected column names and another file's options. `decimal` and `day_first`
depend on every value, so normalization infers those.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import normalize_label
from fairveil.tasks.io.archives import read_payload
from fairveil.tasks.io.headers import find_header
from fairveil.tasks.io.limits import validate_size
from fairveil.tasks.io.lines import convert_line_breaks, sample_rows, validate_line_sizes
from fairveil.tasks.io.text import convert_to_utf_8, detect_encoding
from fairveil.tasks.io.typed_tables import ARFF_SUFFIX, PARQUET_SUFFIXES, STATISTICAL_READERS
from fairveil.tasks.io.workbooks import WORKBOOK_SUFFIXES, Sheet, read_sheet

_TYPED_BINARY_SUFFIXES = {*PARQUET_SUFFIXES, *STATISTICAL_READERS}
_SEPARATORS = ",\t;|"
# No content contradicts these keys, so another file's value applies wherever they are unset.
_INHERITED_KEYS = (
    "quoted",
    "missing_values",
    "literal_values",
    "ignore_labels",
    "percent",
    "duration",
)
_NAMED_ROW_COUNT = 9  # the leading rows in which an expected name rules out spaces as separators


@dataclass(frozen=True)
class UnpackedFile:
    """A file's content, which detection had to load and parsing then reuses."""

    source: str  # the file's name in error messages
    suffix: str
    content: bytes  # decompressed; UTF-8 if it is text, and CSV if it is a workbook's sheet
    sheet: Sheet | None = None


@dataclass(frozen=True)
class Detection:
    file: UnpackedFile
    # For delimited text and sheets, `separator`, `header_row` and `columns` are always set.
    options: ParserOptions
    inferred: dict[str, Any]  # the detected options that `init` may write into a study


def detect_options(
    path: Path,
    options: ParserOptions,
    defaults: ParserOptions,
    expected: Collection[str],
    *,
    loads_sheet_values: bool = False,
) -> Detection:
    """Unpack the file at `path`, and complete `options` for it.

    Args:
        path: The table's file.
        options: The keys that the user set, which always apply.
        defaults: The keys of another file. Each applies unless this file decides otherwise.
        expected: Names that the header is known to have.
        loads_sheet_values: Whether a workbook's `Sheet` also gets its typed values.

    Raises:
        UserError: The file exceeds a limit, or an unset option cannot be detected.
    """
    source = str(path)
    unset_keys = [key for key in _INHERITED_KEYS if getattr(options, key) in (None, (), {})]
    options = options.model_copy(update={key: getattr(defaults, key) for key in unset_keys})
    content, suffix, member = read_payload(
        path, options.member, defaults.member, {*_TYPED_BINARY_SUFFIXES, *WORKBOOK_SUFFIXES}
    )
    inferred, sheet = dict[str, Any](member=member), None
    if suffix in WORKBOOK_SUFFIXES:
        sheet, inferred["sheet"] = read_sheet(
            content, options, defaults.sheet, source, loads_values=loads_sheet_values
        )
        content = sheet.text.encode()
        options = options.model_copy(update={"separator": ",", "quoted": True})
    elif suffix not in _TYPED_BINARY_SUFFIXES:
        encoding = options.encoding or detect_encoding(content, defaults.encoding, source)
        content, inferred["encoding"] = convert_to_utf_8(content, encoding, source)
    layout: dict[str, Any] = {}
    if suffix not in (*_TYPED_BINARY_SUFFIXES, ARFF_SUFFIX):
        content = convert_line_breaks(content)
        validate_line_sizes(content, source)
        has_quotes = options.quoted is not False
        separator = options.separator or _detect_separator(
            content, has_quotes, defaults.separator, expected
        )
        sample = sample_rows(content, separator, has_quotes)
        validate_size(source, column_count=sample.width)
        header = find_header(sample.rows, sample.width, options, defaults, expected, source)
        layout = {"header_row": header.row_count, "columns": tuple(header.names)}
        if not sheet:
            inferred["separator"] = separator
        if header.follows_other_header:
            inferred["header_row"] = header.row_count
    explicit = options.model_copy(update=inferred | layout)
    return Detection(UnpackedFile(source, suffix, content, sheet), explicit, inferred)


def _detect_separator(
    content: bytes, has_quotes: bool, default: str | None, expected: Collection[str]
) -> str:
    """Return the separator that gives the most leading rows the same number of cells."""
    candidates = _SEPARATORS + (default or "").strip(" ")
    samples = {candidate: sample_rows(content, candidate, has_quotes) for candidate in candidates}
    separator, sample = max(
        samples.items(), key=lambda item: (item[1].regular_row_count, item[1].width, item[0] != ",")
    )
    filled_row_count = sum(map(any, sample.rows))
    if 2 * sample.regular_row_count >= filled_row_count and sample.regular_row_count > 1:
        return separator
    spaced_row_count = sample_rows(content, " ", has_quotes).regular_row_count
    if spaced_row_count <= sample.regular_row_count or 2 * spaced_row_count < filled_row_count:
        return separator
    names = {normalize_label(text) for row in sample.rows[:_NAMED_ROW_COUNT] for text in row}
    return separator if names & set(map(normalize_label, expected)) else " "
