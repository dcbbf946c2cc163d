"""An input past a limit is refused, in a process with little memory and processor time."""

import json
import sys

import pytest

from fairveil.core.errors import UserError
from fairveil.tasks.io.tables import read_table
from tests.support.commands import run_python
from tests.support.oversized import write_oversized_inputs

# The caps stop a reader that does the work first. They are no measure of speed.
SCRIPT = """
import json, pathlib, resource
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from fairveil.core.errors import UserError
from fairveil.runner.config.yaml_files import read_yaml
from fairveil.tasks.io.tables import read_table
resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
results = {}
for path in pathlib.Path("inputs").iterdir():
    try:
        (read_yaml if path.suffix == ".yaml" else read_table)(path)
    except UserError as error:
        results[path.name] = str(error)
status = pathlib.Path("/proc/self/status").read_text()
print(json.dumps([results, int(status.split("VmHWM:")[1].split()[0]) * 1024]))
"""
CAUSES = {
    "bytes.csv": "2,147,483,648 bytes",
    "bytes.csv.gz": "2,147,483,648 bytes",
    "rows.csv.gz": "5,000,000 rows",
    "rows.csv.bz2": "5,000,000 rows",
    "columns.csv": "2,000 columns",
    "cells.csv": "200,000,000 cells",
    "row.csv": "row 302 has more than 1,048,576 bytes",
    "expansion.csv.gz": "expands",
    "expansion.zip": "expands",
    "numbers.parquet": "expands",
    "text.parquet": "expands",
    "rows.dta": "5,000,000 rows",
    "sparse.arff": "expands",
    "corner.xlsx": "stray cell",
    "bytes.yaml": "1,048,576 bytes",
    "aliases.yaml": "expands",
    "merges.yaml": "expands",
    "depth.yaml": "nested",
    "cycle.yaml": "nested",
}
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def test_each_limit_is_checked_before_the_memory_is_spent(tmp_path):
    write_oversized_inputs(tmp_path / "inputs")
    messages, peak_bytes = json.loads(run_python(tmp_path, SCRIPT))
    assert {
        n: messages.get(n) for n, cause in CAUSES.items() if cause not in messages.get(n, "")
    } == {}
    assert peak_bytes < 2**29


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize("row_number", [2, 300])
@pytest.mark.parametrize("spans_lines", [False, True])
def test_limit_on_the_bytes_of_a_row_is_exact(tmp_path, line_break, row_number, spans_lines):
    def read_with_row(byte_count):
        text = "x" * (byte_count - len("1,\n"))
        lines = ["a,b", *["1,2"] * 400, ""]
        lines[row_number - 1] = f'1,"{text[:999]}\n{text[999:]}"' if spans_lines else f"1,{text}x"
        (tmp_path / "t.csv").write_bytes(line_break.join(lines).encode())
        return read_table(tmp_path / "t.csv", is_used=lambda name: name == "a", expected=["a"])

    assert len(read_with_row(2**20)) == 400
    with pytest.raises(UserError, match=f"row {row_number} has more than 1,048,576 bytes"):
        read_with_row(2**20 + 1)


@pytest.mark.parametrize("last_row", ["1,2", '1,"x\ny"', '"1"'])
def test_limit_on_rows_is_exact(tmp_path, last_row):
    def read_rows(row_count):
        (tmp_path / "t.csv").write_text(
            "Title\na,b\n" + "1,2\n" * (row_count - 1) + f"{last_row}\n"
        )
        return read_table(tmp_path / "t.csv")

    assert len(read_rows(5_000_000)) == 5_000_000
    with pytest.raises(UserError, match="more than 5,000,000 rows"):
        read_rows(5_000_001)
