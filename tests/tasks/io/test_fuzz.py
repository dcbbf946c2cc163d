"""Seeded fuzzing: any input gives the right value or a `UserError`, and nothing else."""

import csv
import io
import json
import struct
from contextlib import suppress
from hashlib import sha256

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.core.errors import UserError
from fairveil.core.parsing.normalization import normalize_frame
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import parse_numeric
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.parameters import DEGREE
from fairveil.models.ckks.serialization import parse_ciphertext, serialize_ciphertext
from fairveil.runner.config.yaml_files import format_yaml, parse_yaml
from fairveil.tasks.io.container import read_container, write_container
from fairveil.tasks.io.tables import read_table, read_table_file

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=6,
)
SAMPLES = {
    "t.csv": 'Loans\n\npay;town;day\n"1.200,5";Köln;31.01.2024\n7;"a\nb";?\n8;c\n'.encode(),
    "t.txt": b'pay town  day\n1 "a b" 2\n3 c 4\n',
    "t.arff": b"@relation t\n@attribute a numeric\n@attribute b {x,y}\n@data\n1,x\n{0 2}\n",
    "t.parquet": pd.DataFrame({"a": [1.5, None], "b": ["x", "y"]}).to_parquet(),
}


def mutate(content, rng):
    """Replace up to three short spans by bytes that mean something to a parser."""
    pieces = [b"", *(bytes([byte]) for byte in b"\0\xff\xc3\",;\t \r\n{}@%'9"), b"\n\n"]
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content) + 1)
        piece = pieces[rng.integers(len(pieces))]
        content = content[:start] + piece + content[start + rng.choice([0, 1, 1, 5]) :]
    return content


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_file_is_read_or_refused(tmp_path, name):
    rng = np.random.default_rng(0)
    for _ in range(60):
        (tmp_path / name).write_bytes(mutate(SAMPLES[name], rng))
        with suppress(UserError):
            read_table(tmp_path / name)


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.text('ab,;"\n é', max_size=4), max_size=3), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
)
def test_rows_are_those_that_the_csv_module_wrote(tmp_path, rows, separator):
    """Check also that short rows are padded, and that empty rows keep their numbers."""
    rows = [["x", "y", *row] if row else [] for row in [*rows, ["z"]]]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows([["title"], list("ABCDE"), *rows])
    (tmp_path / "t.csv").write_bytes(text.getvalue().encode())
    options = ParserOptions(quoted=True, separator=separator)
    table = read_table_file(tmp_path / "t.csv", options, lambda _: False, expected="AB").table
    expected = {n: (row + [""] * 2)[:5] for n, row in enumerate(rows, 3) if row}
    assert dict(zip(table.index, table.to_numpy().tolist(), strict=True)) == expected


@settings(max_examples=40)
@given(st.lists(st.text("0129.,-/:T e()$%\u0661\uff11Jan", max_size=12), min_size=1, max_size=5))
def test_text_has_the_same_value_in_any_column(texts):
    def parse_column(column):
        options = ParserOptions(decimal="point", day_first=True, percent="fraction")
        return parse_numeric(normalize_frame(pd.DataFrame({"v": column}), "t", options)["v"])

    decimals = [f"{index}.25" for index in range(100)]  # they select the fast path
    np.testing.assert_array_equal(parse_column([*decimals, *texts])[100:], parse_column(texts))
    np.testing.assert_array_equal(parse_column(texts[:1]), parse_column(texts)[:1])


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5), st.booleans())
@settings(max_examples=30)
def test_formatted_amounts_keep_their_values(cents, has_comma):
    texts = [f"${value / 100:,.2f}" for value in cents]
    texts = [text.translate(str.maketrans(",.", ".,")) for text in texts] if has_comma else texts
    actual = parse_numeric(normalize_frame(pd.DataFrame({"v": texts}), "t")["v"])
    assert list(actual) == [value / 100 for value in cents]


def test_mutated_container_is_intact_or_refused(tmp_path):
    write_container(path := tmp_path / "k", "public-key", {"a": 1}, [b"first", b"second"])
    original, rng = path.read_bytes(), np.random.default_rng(0)
    for _ in range(500):
        path.write_bytes(mutate(original, rng))
        with suppress(UserError):
            container = read_container(path, "public-key")
            assert container.header == {"a": 1}
            assert [part.read() for part in container.parts] == [b"first", b"second"]


@pytest.mark.parametrize(
    "changes",
    [
        *({"parts": [[size, ""], [4 - size, ""]]} for size in (-1, 2**62, 2**70, 0.5)),
        *({"header": header} for header in (None, [], "text")),
        {"parts": [[4, None]]},
        {"parts": 4},
        {"version": "2"},
    ],
)
def test_container_with_a_valid_checksum_and_an_invalid_index_is_refused(tmp_path, changes):
    parts = [[4, sha256(b"data").hexdigest()]]
    index = {"kind": "public-key", "version": 2, "header": {}, "parts": parts}
    text = json.dumps(index | changes).encode()
    footer = struct.pack("<Q32s", len(text), sha256(text).digest())
    (tmp_path / "k").write_bytes(b"fairveil public-key 2\ndata" + text + footer)
    with pytest.raises(UserError, match="truncated or altered"):
        read_container(tmp_path / "k", "public-key")


def test_mutated_ciphertext_header_is_parsed_or_refused():
    original, rng = serialize_ciphertext(np.ones((2, 1, DEGREE))), np.random.default_rng(0)
    for _ in range(300):
        with suppress(MalformedDataError):
            residues = parse_ciphertext(mutate(original[:128], rng) + original[128:], 1, "owner")
            assert residues.shape == (2, 1, DEGREE)


def test_mutated_yaml_is_parsed_or_refused():
    original = b"%YAML 1.2\n---\na: &x [1, {b: 2024-01-01}]\nc: {<<: {d: *x}, ? e : !!int '3'}\n"
    rng = np.random.default_rng(0)
    for _ in range(300):
        with suppress(UserError):
            parse_yaml(mutate(original, rng), "study")


@settings(max_examples=40)
@given(st.dictionaries(st.text(max_size=5), JSON | st.floats(allow_nan=False), max_size=3))
def test_yaml_round_trip_is_exact(value):
    assert parse_yaml(format_yaml(value), "study") == value
