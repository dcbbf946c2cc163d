"""Select a sheet of a workbook, and get it as CSV."""

import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from fairveil.models.errors import UserError, format_key, format_names, suggest_name
from fairveil.models.parser_options import ParserOptions
from fairveil.tasks.io.limits import compute_expansion_limit, validate_expansion

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
MAIN_SHEET_RATIO = 10


def read_sheet(
    content: bytes, options: ParserOptions, defaults: ParserOptions, source: str
) -> tuple[bytes, str | None]:
    """The sheet as UTF-8 CSV, and its name if the workbook has several.

    Unless a setting names one, it is the one with over ten times the cells of any other.
    """
    if zipfile.is_zipfile(io.BytesIO(content)) and content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            validate_expansion(source, len(content), sum(e.file_size for e in archive.infolist()))
    sheets = _export_sheets(content, options.sheet, source)
    name = options.sheet or (defaults.sheet if defaults.sheet in sheets else None)
    if name is None:
        most = max(count for _, count in sheets.values())
        name, *others = (n for n, (_, count) in sheets.items() if MAIN_SHEET_RATIO * count >= most)
        if others:
            raise UserError(
                f"{source} has tables in the sheets {format_names([name, *others])}. Name one in "
                f"{format_key('sheet')}."
            )
    if name not in sheets:
        raise UserError(
            f"{source}, {format_key('sheet')}: no sheet {name!r}. {suggest_name(name, sheets)}"
        )
    return sheets[name][0].encode(), name if len(sheets) > 1 else None


def _export_sheets(content: bytes, name: str | None, source: str) -> dict[str, tuple[str, int]]:
    from fairveil.tasks.io import sheet_export

    limit = compute_expansion_limit(len(content))
    command = [sys.executable, "-P", str(Path(sheet_export.__file__)), str(limit)]
    result = subprocess.run(
        [*command, name] if name else command, input=content, capture_output=True
    )
    message = result.stderr.decode(errors="replace").strip()
    lines = result.stdout.split(b"\n")[:-1]
    sheets = {sheet: (text, count) for sheet, text, count in map(json.loads, lines)}
    if result.returncode and re.search("(?i)memory|cell limit", message):
        location = f"sheet {list(sheets)[-1]!r} of {source}" if sheets else source
        raise UserError(
            f"{location} spans more than {limit:,} bytes of cells, the limit for a file of its "
            "size. Delete any stray cell far from the table (Ctrl+End goes to it), or name another "
            f"sheet in {format_key('sheet')}."
        )
    if result.returncode:
        raise ValueError(message.rpartition("\n")[2])
    return sheets
