"""Tables and settings that are past a limit, though most are small on disk."""

import bz2
import gzip
import struct
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def write_oversized_inputs(directory):
    directory.mkdir()
    write_tables(directory)
    write_settings(directory)


def write_tables(directory):
    """Compressed files repeat one member, so that they are quick to write."""
    for name in ("bytes.csv", "bytes.csv.gz"):
        with (directory / name).open("wb") as file:
            file.seek(3 * 2**30 if name == "bytes.csv" else 2**25)
            file.write(struct.pack("<I", 3 * 2**30))
    rows = b"1,2\n" * 2**16
    (directory / "rows.csv.gz").write_bytes(gzip.compress(rows) * 10_000)
    (directory / "rows.csv.bz2").write_bytes(bz2.compress(rows) * 10_000)
    (directory / "columns.csv").write_text(("a," * 2001 + "\n") * 2)
    (directory / "cells.csv").write_text(("a," * 1999 + "\n") * 2 + "1\n" * 200_000)
    (directory / "row.csv").write_text("a,b\n" + "1,2\n" * 300 + '1,"' + "1,2\n" * 2**20)
    (directory / "expansion.csv.gz").write_bytes(gzip.compress(b"1" * 2**20) * 3000)
    with zipfile.ZipFile(directory / "expansion.zip", "w") as archive:
        archive.writestr("t.csv", "a,b")
        archive.getinfo("t.csv").file_size = 2**30
    zeros = pa.array(np.zeros(2_000_000, bool))
    pq.write_table(pa.table({str(n): zeros for n in range(35)}), directory / "numbers.parquet")
    text = pa.DictionaryArray.from_arrays(np.zeros(500_000, np.int32), ["x" * 20_000])
    pq.write_table(pa.table({"a": text}), directory / "text.parquet", store_schema=False)
    pd.DataFrame({"a": [1]}).to_stata(path := directory / "rows.dta", version=114)
    path.write_bytes(path.read_bytes()[:6] + struct.pack("<I", 10**9) + path.read_bytes()[10:])
    attributes = "".join(f"@attribute a{index} numeric\n" for index in range(1000))
    (directory / "sparse.arff").write_text(f"@relation t\n{attributes}@data\n" + "{}\n" * 150_000)
    (workbook := openpyxl.Workbook()).active.append(["a", "b"])
    workbook.active["XFD1048576"] = "x"
    workbook.save(directory / "corner.xlsx")


def write_settings(directory):
    (directory / "bytes.yaml").write_text("a: 1\n" * 2**19)
    for name, template in [("aliases", "[{}]"), ("merges", "{{<<: [{}]}}")]:
        lines = (f"a{n + 1}: &a{n + 1} " + template.format(f"*a{n}, " * 9) for n in range(9))
        (directory / f"{name}.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *lines]))
    (directory / "depth.yaml").write_text("[" * 100_000)
    (directory / "cycle.yaml").write_text("a: &a [*a]")
