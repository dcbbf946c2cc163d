"""Encodings, headers, quotes, archives and typed formats: each is read right, or refused."""

import gzip
import io
import tarfile
import zipfile
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from fairveil.core.errors import UserError
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import parse_numeric
from fairveil.runner.config.study import load_study
from fairveil.tasks.io.tables import read_table, read_table_file
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.commands import ROOT

NAMES = ["amount", "years", "town", "sex", "approved"]


def generate_records(towns=("Graz", "Linz"), row_count=40):
    rng = np.random.default_rng(0)
    columns = [
        rng.integers(1000, 9999, row_count) / 100,
        rng.integers(0, 30, row_count),
        *(rng.choice(values, row_count) for values in (towns, ["F", "M"], ["yes", "no"])),
    ]
    return pd.DataFrame(dict(zip(NAMES, columns, strict=True)))


RECORDS = generate_records()
CSV = RECORDS.to_csv(index=False)
BODY = RECORDS.to_csv(index=False, header=False)


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="t.csv", *, expected=(), defaults=None, **options):
        (path := tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        settings = ParserOptions(**options), ParserOptions(**defaults or {})
        return read_table_file(path, settings[0], expected=expected, defaults=settings[1]).table

    return read_content


def assert_same_records(actual, expected=RECORDS):
    assert list(actual.columns) == list(expected.columns)
    for name, values in expected.items():
        is_numeric = values.dtype.kind in "if"
        assert list(parse_numeric(actual[name]) if is_numeric else actual[name]) == list(values)


@pytest.mark.parametrize(
    "towns",
    [
        ("Köln", "Größe"),
        ("São João", "Conceição"),
        ("«Été»", "à"),
        ("O’Neil", "25 °C"),
        ("Åse", "€"),
        ("Gómez Luján", "Bertrán Piñol", "Amorós Peña"),
        ("Lívia Maitê", "Cecília", "Júlia Cauã"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_western_encodings_need_no_key(read, towns, encoding):
    records = generate_records(towns)
    assert_same_records(read(records.to_csv(index=False).encode(encoding)), records)


@pytest.mark.parametrize(
    "text",
    [
        *("âge", "año", "m²", "m³", "€", "£", "£100", "25°", "µg/l", "Nº", "Größe", "Straße"),
        *("Età", "Città", "Coût", "Mês", "Genève", "naïve", "Køn", "Þór", "1\u00a0200 kg"),
    ],
)
def test_single_western_word_or_symbol_needs_no_key(read, text):
    records = generate_records((f"{text} a", "Graz"))
    assert_same_records(read(records.to_csv(index=False).encode("cp1252")), records)
    renamed = RECORDS.rename(columns={"years": text.replace("\u00a0", "")})
    assert_same_records(read(renamed.to_csv(index=False).encode("cp1252")), renamed)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_need_no_key(read, encoding):
    assert_same_records(read(CSV.encode(encoding)))


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("gbk", ("北京", "上海")),
        ("euc_kr", ("서울", "부산")),
        ("cp1251", ("Уфа", "Омск")),
        ("cp1253", ("Αθήνα", "Βόλος")),
        ("cp1254", ("Muğla", "Şanlıurfa")),
        ("cp1250", ("Łódź", "Poznań")),
        ("cp1250", ("Plzeň", "Třebíč")),
        ("cp1257", ("Šiauliai", "Plungė")),
        ("cp1251", ("М", "Ж")),
        ("cp866", ("М", "Ж")),
        ("big5", ("男", "女")),
        ("gbk", ("男", "女")),
        ("cp932", ("男", "女")),
        ("cp874", ("ชาย", "หญิง")),
        ("mac-roman", ("Köln", "Zürich")),
        ("cp850", ("Köln", "Zürich")),
    ],
)
def test_other_encodings_need_the_key(read, encoding, towns):
    records = generate_records(towns)
    text = records.to_csv(index=False)
    with pytest.raises(UserError, match=r"data\.encoding"):
        read(text.encode(encoding))
    for stored in ("cp1252", "latin-1"):
        with pytest.raises(UserError, match=r"--encoding"):
            read(text.encode(encoding), defaults={"encoding": stored})
    assert_same_records(read(text.encode(encoding), encoding=encoding), records)
    assert_same_records(read(text.encode(encoding), defaults={"encoding": encoding}), records)
    assert_same_records(read(text, defaults={"encoding": encoding}), records)  # UTF-8 stays so


@pytest.mark.parametrize("defaults", [{}, {"encoding": "cp1252"}, {"encoding": "latin-1"}])
@pytest.mark.parametrize("town", ["Ø", "Ö", "É", "Köln"])
def test_western_file_is_read_with_or_without_a_stored_encoding(read, town, defaults):
    records = generate_records((town, "Graz"))
    content = records.to_csv(index=False).encode("cp1252")
    assert_same_records(read(content, defaults=defaults), records)


def test_invalid_byte_is_located_and_garbles_no_other_row(read):
    lines = (
        generate_records(("Köln", "Graz")).to_csv(index=False).encode().splitlines(keepends=True)
    )
    lines[30] = b"1,2,Gen\xe8ve,F,no\n"
    for options in ({}, {"encoding": "utf-8"}, {"defaults": {"encoding": "cp1252"}}):
        with pytest.raises(UserError, match=f"line 31 .* byte {len(b''.join(lines[:30])) + 7}"):
            read(b"".join(lines), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_first_accent_may_be_in_the_last_row(read, encoding):
    records = generate_records(row_count=15_000)  # past the bytes that chardet reads by default
    records.loc[len(records) - 1, "town"] = "Köln"
    assert_same_records(read(records.to_csv(index=False).encode(encoding)), records)


@pytest.mark.parametrize("closing", ['5" wide', 'size 5"', "never closed"])
@pytest.mark.parametrize("column", ["town", "approved"])
def test_stray_quote_loses_no_rows(read, closing, column):
    records = RECORDS.copy()
    records.loc[[3, 20], column] = ['"urgent', closing]
    text = records.to_csv(index=False, sep="\t", quoting=3)
    with pytest.raises(UserError, match=r"row 5 .*data\.quoted"):
        read(text)
    assert_same_records(read(text, quoted=False), records)


def test_quoted_line_breaks_are_one_cell(read):
    records = generate_records(("1 High St, Flat 2\nLeeds, UK", 'a "b"\n\nc'))
    assert_same_records(read(records.to_csv(index=False)), records)


@pytest.mark.parametrize("expected", [(), ("approved", "sex"), ("yes", "F", "no", "M")])
@pytest.mark.parametrize(
    "content", [BODY, "Loans\n" + BODY, "amount,,,sex,approved\n" + BODY, BODY.replace(",", " ")]
)
def test_record_never_becomes_the_header(read, content, expected):
    with pytest.raises(UserError, match=r"data\.columns"):
        read(content, expected=expected)
    assert_same_records(read(content, columns=NAMES, expected=expected))


def test_columns_replace_a_header_only_on_request(read):
    assert_same_records(read(CSV, columns=NAMES))
    with pytest.raises(UserError, match=r"data\.header_row"):
        read("a,b,c,d,e\n" + BODY, columns=NAMES)
    assert_same_records(read("a,b,c,d,e\n" + BODY, columns=NAMES, header_row=1))
    for names in (NAMES[1:], [*NAMES, "more"]):
        with pytest.raises(UserError, match="has 5 columns"):
            read(BODY, columns=names)


def test_models_columns_apply_only_to_a_file_without_its_own_header(read):
    settings = {"expected": NAMES[:3], "defaults": {"columns": NAMES}}
    assert_same_records(read(BODY, **settings))
    reordered = RECORDS[["town", "amount", "years"]]
    assert_same_records(read(reordered.to_csv(index=False), **settings), reordered)


@pytest.mark.parametrize("names", [range(5), [1990, 2000, 2010, "sex", "approved"]])
def test_numbers_may_be_names(read, names):
    records = RECORDS.set_axis(list(map(str, names)), axis=1)
    assert_same_records(read(records.to_csv(index=False)), records)


@pytest.mark.parametrize("expected", [(), ("approved", "sex")])
def test_second_header_has_the_names(read, expected):
    assert_same_records(read("X1,X2,X3,X4,Y\n" + CSV, expected=expected))


def test_row_names_are_read_as_pandas_reads_them(read):
    text = RECORDS.to_csv(sep="\t", index_label=False)
    assert_same_records(read(text), pd.read_csv(io.StringIO(text), sep="\t"))
    assert_same_records(read(CSV.replace("\n", ",\n").replace(",\n", "\n", 1)))


def test_aligned_columns_are_separated_by_spaces(read):
    assert_same_records(read(RECORDS.to_string(index=False)))
    with pytest.raises(UserError, match="row 42 has fewer cells"):
        read(RECORDS.to_string(index=False) + "\n12.5 Graz F no")
    assert list(read("home town\n" + "New York\n" * 5, expected=["home town"])) == ["home town"]


@pytest.mark.parametrize("is_published_text", [True, False])
def test_celeba_study_reads_both_layouts(tmp_path, is_published_text):
    path, study = tmp_path / "attributes.txt", ROOT / "configs/celeba-laftr.yaml"
    data = load_study(study, [f"data.path={path}"]).configurations[0].data
    values = np.random.default_rng(0).choice([-1, 1], (90, 40))
    rows = [[f"{index:06}.jpg", *(f"{v:2}" for v in row)] for index, row in enumerate(values)]
    lines = list(map(",".join, [data.columns, *rows]))
    if is_published_text:
        lines = ["90", " ".join(data.columns[1:]) + " ", *map(" ".join, rows)]
    path.write_bytes("\r\n".join(lines).encode())
    table = load_labeled_table(data)
    assert list(table.labels) == list(values[:, 2] == 1)
    assert table.undeclared_column_count == 0


def test_duplicate_columns_must_be_equal_if_they_are_used(read, tmp_path):
    assert_same_records(read(RECORDS.assign(Years=RECORDS["years"]).to_csv(index=False)))
    with pytest.raises(UserError, match=r"2 and 6 differ.*data\.drop"):
        read(RECORDS.assign(Years=1).to_csv(index=False))
    assert len(read_table(tmp_path / "t.csv", is_used=lambda name: name.lower() != "years")) == 40


def test_archive_member_is_the_only_table_or_is_named(read):
    def pack(**members):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name in ("__MACOSX/d/._t.csv", "d/.DS_Store", "d/README.txt", "codebook.csv"):
                archive.writestr(name, "x")
            for suffix, content in members.items():
                archive.writestr(f"d/t.{suffix}", content)
        return buffer.getvalue()

    assert_same_records(read(pack(txt=CSV), "t.zip"))
    assert_same_records(read(pack(parquet=RECORDS.to_parquet()), "t.zip"))
    with pytest.raises(UserError, match=r"'d/t.csv', 'd/t.tsv'.*data\.member"):
        read(pack(csv=CSV, tsv=""), "t.zip")
    assert_same_records(read(pack(csv=CSV, tsv=""), "t.zip", member="d/t.csv"))
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo("t.csv")).size = len(CSV)
        archive.addfile(entry, io.BytesIO(CSV.encode()))
    assert_same_records(read(buffer.getvalue(), "t.tar.gz"))


@pytest.mark.parametrize("suffix", ["dta", "sav", "por", "xpt"])
def test_statistical_formats_are_read_and_truncation_is_rejected(read, tmp_path, suffix):
    write = getattr(pyreadstat, f"write_{suffix.replace('xpt', 'xport')}")
    write(RECORDS, path := tmp_path / f"t.{suffix}")
    actual = read_table(path).rename(columns=str.lower)
    assert_same_records(actual.round({"amount": 9}))
    with pytest.raises(UserError, match=r"cannot be read|no rows"):
        read(path.read_bytes()[:300], path.name)


def test_spss_labels_dates_and_missing_codes(tmp_path):
    frame = pd.DataFrame({"sex": [1, 2, 9], "pay": [1.234, 99, 5], "day": date(1970, 1, 3)})
    pyreadstat.write_sav(
        frame,
        path := tmp_path / "t.sav",
        variable_value_labels={"sex": {1: "F", 2: "M"}},
        missing_ranges={"pay": [99]},
    )
    with pytest.raises(UserError, match=r"only some values of 'sex'.*ignore_labels"):
        read_table(path)
    assert list(read_table(path, ParserOptions(ignore_labels=["SEX"]))["sex"]) == [1, 2, 9]
    assert list(read_table(path, ParserOptions(missing_values=[2, 9]))["sex"].dropna()) == ["F"]
    table = read_table(path, ParserOptions(decimal="comma", missing_values={"sex": [9]}))
    assert list(table["sex"].dropna()) == ["F", "M"]
    np.testing.assert_array_equal(table["pay"], [1.234, np.nan, 5])
    assert list(parse_numeric(table["day"])) == [2] * 3


def test_arff_keeps_its_types(tmp_path):
    (path := tmp_path / "t.arff").write_text(
        "% a comment\n@RELATION t\n@ATTRIBUTE 'net pay'\tinteger\n@attribute ward {1,2}\n"
        "@attribute note string\n@attribute day date 'yyyy-MM-dd'\n@data\n"
        "1.5,2,'a, b',1970-01-03\n% another\n?,1,c,?\n"
    )
    file = read_table_file(path)
    np.testing.assert_array_equal(file.table["net pay"], [1.5, np.nan])
    np.testing.assert_array_equal(parse_numeric(file.table["day"]), [2, np.nan])
    assert (list(file.table["note"]), file.nominal) == (["a, b", "c"], ("ward",))


def test_typed_numbers_ignore_the_decimal_mark(read):
    frame = pd.DataFrame({"rate": [1.234, 2.5], "text": ["1.234", "2,5"], "id": [2**53 + 1, 7]})
    frame.to_excel(workbook := io.BytesIO(), index=False)
    for content, name in [(workbook.getvalue(), "t.xlsx"), (frame.to_parquet(), "t.parquet")]:
        table = read(content, name, decimal="comma")
        assert list(parse_numeric(table["rate"])) == [1.234, 2.5]
        assert list(parse_numeric(table["text"])) == [1234, 2.5]
    assert table["id"].iloc[0] == 2**53 + 1


def test_sheet_keeps_its_row_numbers_and_ignores_a_near_stray_cell(tmp_path):
    sheet = (workbook := openpyxl.Workbook()).active
    for row_index, row in enumerate([NAMES, *RECORDS.to_numpy().tolist()], 4):
        for column_index, value in enumerate(row, 3):
            sheet.cell(row_index, column_index, value)
    sheet["Z5000"] = "x"
    workbook.save(tmp_path / "t.xlsx")
    assert_same_records(table := read_table(tmp_path / "t.xlsx"))
    assert list(table.index) == list(range(5, 45))


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ([-9, "Refused", "9999-12-31"], [[1, 0, 0], [1, 1, 0], [0, 1, 0]]),
        ({"B": -9}, [[0, 0, 0], [1, 0, 0], [0, 0, 0]]),
    ],
)
def test_missing_values_match_numbers_words_and_dates(read, codes, expected):
    content = "a,b,c\n-9.0,-9,2024-01-31\n5,REFUSED ,31.12.9999\n6,7,2024-01-31\n"
    assert read(content, missing_values=codes).isna().T.to_numpy().tolist() == expected


def test_models_decimal_mark_yields_to_no_contradiction(read):
    remembered = {"defaults": {"decimal": "comma", "day_first": True}}
    table = read("a,b\n1.234,01/02/1970\n", **remembered)
    assert [parse_numeric(values)[0] for _, values in table.items()] == [1234, 31]
    with pytest.raises(UserError, match="--decimal"):
        read("a,b\n1.234,0.5\n", **remembered)
    with pytest.raises(UserError, match="--day-first"):
        read("a,b\n01/02/1970,x\n01/13/1970,y\n", **remembered)


@pytest.mark.parametrize("text", ['"moved, call back', '"a,b,c', '"'])
@pytest.mark.parametrize("column", [2, 4])
def test_open_quote_never_removes_later_rows(read, text, column):
    rows = [line.split(",") for line in CSV.splitlines()]
    rows[10][column] = text
    with pytest.raises(UserError, match="row 11 opens a quote"):
        read("\n".join(map(",".join, rows)))


def test_literal_value_is_not_missing(read):
    text = generate_records(("NA", "EU")).to_csv(index=False)
    assert read(text)["town"].isna().any()
    assert set(read(text, literal_values=["NA"])["town"]) == {"NA", "EU"}


def test_table_named_like_documentation_is_not_skipped(read):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("license_applications.csv", "sample.csv"):
            archive.writestr(name, CSV)
    with pytest.raises(UserError, match="member"):
        read(buffer.getvalue(), "t.zip")


@pytest.mark.parametrize("expected", [(), ("name", "sex")])
@pytest.mark.parametrize(
    "others", [["Bo Chen,clerk,M"], ["Bo Chen,clerk,M", "Cy Dunn,cook,F"] * 20]
)
def test_text_without_a_header_names_the_columns_key(read, others, expected):
    content, names = "\n".join(["Ann Lee,nurse,F", *others]), ["name", "job", "sex"]
    with pytest.raises(UserError, match=r"data\.columns"):
        read(content, expected=expected)
    assert read(content, columns=names, header_row=0)["job"].iloc[0] == "nurse"
    assert list(read("name,job,sex\n" + content, expected=["sex"])) == names


@pytest.mark.parametrize("suffix", ["csv", "xpt", "xls", "parquet", "arff", "zip", "csv.gz", "tar"])
@pytest.mark.parametrize(
    "page",
    [
        b"\n<!DOCTYPE html>\n<html><body>Moved, sorry</body></html>",
        b'\xef\xbb\xbf<?xml version="1.0"?><!-- login --><HTML lang="en"><body></body></HTML>',
        "<html><head></head></html>".encode("utf-16"),
    ],
)
def test_web_page_is_named_under_any_suffix(read, page, suffix):
    with pytest.raises(UserError, match="this is a web page"):
        read(page, f"t.{suffix}")


def test_compressed_web_page_and_directory_are_named(read, tmp_path):
    with pytest.raises(UserError, match="this is a web page"):
        read(gzip.compress(b"<html><body></body></html>"), "t.csv.gz")
    with pytest.raises(UserError, match="is a directory"):
        read_table(tmp_path)
    assert list(read("<table>,<body>\n1,2\n")) == ["<table>", "<body>"]
