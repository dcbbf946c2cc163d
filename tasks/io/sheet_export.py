"""Convert the workbook on standard input to CSV, as one JSON line for each sheet.

    python -P sheet_export.py MEMORY_LIMIT [--sheet=NAME] [--values] [--duration-text]

Calamine allocates the whole rectangle that a sheet's cells span, and aborts if it cannot. So it
runs in this process, under a memory limit. It imports nothing of fairveil, so that it starts
quickly.
"""

import argparse
import csv
import io
import json
import re
import resource
import sys
from datetime import datetime, timedelta
from itertools import repeat

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

INVALID_WORKBOOK_EXIT_CODE, OVERSIZED_SHEET_EXIT_CODE = 3, 4
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def format_cell(value: object, has_duration_text: bool) -> object:
    """Format `value` for CSV, so that no number looks like one with a thousands separator."""
    if isinstance(value, timedelta) and not has_duration_text:
        value = value / timedelta(days=1)
    if isinstance(value, float):
        if value.is_integer():
            return int(value)
        return f"{value}0" if _AMBIGUOUS.fullmatch(str(value)) else value
    return value.isoformat(" ") if isinstance(value, datetime) else value


def format_sheet(sheet: CalamineSheet, has_duration_text: bool) -> tuple[str, int]:
    """Return the CSV text, whose rows have the sheet's numbers, and the number of filled cells."""
    text, cell_count = io.StringIO(), 0
    writer = csv.writer(text, lineterminator="\n")
    for row in sheet.iter_rows() if sheet.height else ():
        cell_count += (filled_count := len(row) - row.count(""))
        writer.writerow(map(format_cell, row, repeat(has_duration_text)) if filled_count else ())
    return text.getvalue(), cell_count


def load_sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    except CalamineError as error:
        if type(error) is CalamineError:  # its limit on cells; invalid XML raises a subclass
            raise MemoryError from error
        raise


def export_sheets(
    memory_limit: int, selected: str | None, has_values: bool, has_duration_text: bool
) -> None:
    """Print one JSON line for each sheet of the workbook on standard input.

    If `selected` names a sheet, the other sheets are printed without their cells. With
    `has_values`, each line also holds the rows of typed values, with a date as {"date": text}.
    """
    content = io.BytesIO(sys.stdin.buffer.read())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would hold the rows
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = memory_limit if soft == resource.RLIM_INFINITY else min(memory_limit, soft)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    workbook = CalamineWorkbook.from_filelike(content)
    for name in workbook.sheet_names:
        text, cell_count, rows = "", 0, list[object]()
        if selected in (name, None):
            # Name the sheet first, in case loading it aborts the process.
            print(json.dumps([name, text, cell_count, rows]), flush=True)
            sheet = load_sheet(workbook, name)
            text, cell_count = format_sheet(sheet, has_duration_text)
            rows = list(sheet.iter_rows()) if has_values and sheet.height else []
            del sheet
        print(
            json.dumps([name, text, cell_count, rows], default=lambda v: {type(v).__name__: str(v)})
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("memory_limit", type=int)
    parser.add_argument("--sheet", dest="selected")
    parser.add_argument("--values", dest="has_values", action="store_true")
    parser.add_argument("--duration-text", dest="has_duration_text", action="store_true")
    try:
        export_sheets(**vars(parser.parse_args()))
    except MemoryError:
        sys.exit(OVERSIZED_SHEET_EXIT_CODE)
    except CalamineError as error:
        print(error, file=sys.stderr)
        sys.exit(INVALID_WORKBOOK_EXIT_CODE)
