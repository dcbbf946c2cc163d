"""Select a sheet of a workbook, and read it as CSV."""

import io
import json
import signal
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from datetime import date, datetime, time
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from fairveil.core.errors import UserError, format_key, format_names, suggest_name
from fairveil.core.parsing.options import ParserOptions
from fairveil.tasks.io.limits import compute_expansion_limit, validate_expansion

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
MAIN_SHEET_RATIO = 10  # a sheet with over this many times the cells of any other is the default
_VALUE_PARSERS: dict[str, Any] = {
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": pd.Timedelta,
}


class Sheet(NamedTuple):
    text: str  # as CSV, whose rows have the sheet's numbers
    cell_count: int  # the number of filled cells
    rows: list[list[Any]]  # the values as `sheet_export` writes them, if they were requested

    def get_values(self, column_index: int, row_numbers: Sequence[int]) -> pa.Array:
        """Return a column's values at `row_numbers`, in their type, or as text if types differ."""
        values = [_parse_value(self.rows[number - 1][column_index]) for number in row_numbers]
        types = set(map(type, values)) - {type(None)}
        if types == {date, datetime}:  # calamine gives a date for midnight
            return pa.array(pd.to_datetime(values))
        if len(types) > 1 and types != {int, float}:
            values = [None if value is None else str(value) for value in values]
        return pa.array(values)


def _parse_value(value: Any) -> Any:
    """Convert a cell from the JSON of `sheet_export` to its Python value, or None if empty."""
    if isinstance(value, dict):
        ((type_name, text),) = value.items()
        return _VALUE_PARSERS[type_name](text)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return None if value == "" else value


def read_sheet(
    content: bytes,
    options: ParserOptions,
    default_name: str | None,
    source: str,
    *,
    loads_values: bool,
) -> tuple[Sheet, str | None]:
    """Return the selected sheet, and its name if the workbook has several.

    The sheet is `options.sheet`, or else `default_name` if the workbook has it, or else the sheet
    with over ten times the filled cells of any other.
    """
    if zipfile.is_zipfile(io.BytesIO(content)) and content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            validate_expansion(
                source, len(content), sum(entry.file_size for entry in archive.infolist())
            )
    flags = {
        f"--sheet={options.sheet}": options.sheet,
        "--values": loads_values,
        "--duration-text": options.duration == "text",
    }
    sheets = _export_sheets(content, [flag for flag, is_set in flags.items() if is_set], source)
    name = options.sheet or (default_name if default_name in sheets else None)
    if name is None:
        max_count = max(sheet.cell_count for sheet in sheets.values())
        name, *others = (
            title
            for title, sheet in sheets.items()
            if MAIN_SHEET_RATIO * sheet.cell_count >= max_count
        )
        if others:
            raise UserError(
                f"{source} has tables in the sheets {format_names([name, *others])}. Name one in "
                f"{format_key('sheet')}."
            )
    if name not in sheets:
        raise UserError(
            f"{source}, {format_key('sheet')}: no sheet {name!r}. {suggest_name(name, sheets)}"
        )
    return sheets[name], name if len(sheets) > 1 else None


def _export_sheets(content: bytes, flags: Sequence[str], source: str) -> dict[str, Sheet]:
    """Run `sheet_export` with `flags` in a subprocess, and return each sheet by its name."""
    from fairveil.tasks.io import sheet_export

    limit = compute_expansion_limit(len(content))
    command = [sys.executable, "-P", str(Path(sheet_export.__file__)), str(limit)]
    result = subprocess.run([*command, *flags], input=content, capture_output=True)
    message = result.stderr.decode(errors="replace").strip()
    lines = result.stdout.split(b"\n")[:-1]
    sheets = {name: Sheet(*fields) for name, *fields in map(json.loads, lines)}
    if result.returncode in (-signal.SIGABRT, sheet_export.OVERSIZED_SHEET_EXIT_CODE):
        location = f"sheet {list(sheets)[-1]!r} of {source}" if sheets else source
        raise UserError(
            f"{location} spans more than {limit:,} bytes of cells, the limit for a file of its "
            "size, or is damaged. Delete any stray cell far from the table (Ctrl+End goes to it), "
            f"or name another sheet in {format_key('sheet')}."
        )
    if result.returncode:
        raise ValueError(message.rpartition("\n")[2])
    return sheets
