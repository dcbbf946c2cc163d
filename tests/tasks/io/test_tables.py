"""Files as people save them, and how their rows are coded."""

from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import combinations

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from fairveil.core.errors import UserError
from fairveil.core.parsing.normalization import convert_to_pandas, normalize_frame
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import parse_numeric
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.goals import PrivacyGoal
from fairveil.models.preprocessing.derivation import derive_schema
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.source import fetch_file
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.io.tables import read_table
from fairveil.tasks.splits.encoded import fit_training_schema
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.markers import requires_data
from tests.support.trials import load_splits

CLEAN = "amount,town,since\n1200.5,Köln,2024-01-31\n,Graz,2024-02-01\n"


def parse_content(directory, content):
    path = directory / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path)


def encode_loans(directory, table, **settings):
    table.to_csv(directory / "loans.csv", index=False)
    roles = {"target": "approved", "positive": "yes", "sensitive": "group"}
    return load_splits(path=directory / "loans.csv", **roles | settings)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN + "\nExported by the loans desk\n",
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        "Loans, 2024\n\n" + CLEAN + "\n,,\n",
        "Loans;;\n;;\namount;town;since\n1.200,50;Köln;31.01.2024\nN/A;Graz;01.02.2024\n",
        'amount , town,since\n"$1,200.50", Köln ,1/31/2024\n?,Graz,2/1/2024\n',
        CLEAN.replace("1200.", "\uff11\uff12\uff10\uff10\uff0e"),  # full-width digits
        CLEAN.replace("1200", "\u0661\u0662\u0660\u0660"),  # Arabic-Indic digits
        ",amount,town,since\n0,1200.5,Köln,31 Jan 2024\n1,,Graz,1 Feb 2024\n",
    ],
)
def test_format_variants_parse_identically(tmp_path, content):
    table = parse_content(tmp_path, content)
    assert list(table.columns) == ["amount", "town", "since"]
    assert list(table["town"]) == ["Köln", "Graz"]
    np.testing.assert_array_equal(parse_numeric(table["amount"]), [1200.5, np.nan])
    np.testing.assert_array_equal(parse_numeric(table["since"]), [19753, 19754])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a;b\n1,200;x\n", "decimal mark"),
        ("a;b\n1.200;x\n950;y\n", "decimal mark"),
        ('a,b\n1.200,x\n"1,5",y\n', "decimal mark"),
        ("a,b\n01/02/2024,x\n13/02/2024,x\n02/13/2024,x\n", "day or the month"),
        ("a,b\n01/02/2024,x\n", "day or the month"),
        ("a,A\n1,2\n", "several columns"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "row 4"),
        ("a,b\n", "no rows"),
        ("", "no header"),
    ],
)
def test_ambiguous_file_is_rejected_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        parse_content(tmp_path, content)


@hypothesis_settings(max_examples=40)
@given(st.text(st.characters(categories=["Lo", "Ll", "So"], min_codepoint=0x80), min_size=2))
def test_utf_8_is_never_decoded_as_another_encoding(tmp_path, word):
    assert list(parse_content(tmp_path, "a,b\n" + f"1,{word}\n" * 8)["b"]) == [word] * 8


def test_names_and_labels_match_in_any_case(tmp_path):
    table = generate_applicants(300)
    clean = encode_loans(tmp_path, table)
    table.loc[::2, ["approved", "sector"]] = table[::2][["approved", "sector"]].map(str.upper)
    varied = encode_loans(tmp_path, table.rename(columns=str.title), positive=True)
    for part in ("features", "labels", "sensitive_features"):
        np.testing.assert_array_equal(getattr(varied.train, part), getattr(clean.train, part))


def test_test_rows_do_not_influence_the_schema(tmp_path):
    table = generate_applicants(300)
    clean = encode_loans(tmp_path, table)
    held_out = np.random.default_rng(0).permutation(300)[:90]
    table.loc[held_out, ["income", "sector"]] = [1e9, "piracy"]
    changed = encode_loans(tmp_path, table)
    assert changed.schema == clean.schema
    assert (changed.test.features[:, 0] == 1).all()
    assert not any(name.startswith("group") for name in clean.schema.feature_names)


@pytest.mark.parametrize(
    ("column", "value", "settings", "cause"),
    [
        ("approved", "maybe", {}, "two labels.*'maybe'"),
        ("approved", None, {}, "target 'approved' is empty.*row 9"),
        ("group", None, {}, "attribute 'group' is empty.*row 9"),
        ("group", "C", {}, "group 'C' of 'group' has 1 row"),
        ("age", "fifty", {}, "'age' holds numbers, but row 9 has 'fifty'"),
        ("age", 50, {"target": "aproved"}, "Did you mean 'approved'"),
        ("age", 50, {"positive": "ja"}, "data.positive"),
        ("age", 50, {"train_rows": 5000}, "train_rows"),
    ],
)
def test_invalid_rows_are_named(tmp_path, column, value, settings, cause):
    table = generate_applicants(300).astype(object)
    table.loc[7, column] = value
    with pytest.raises(UserError, match=cause):
        encode_loans(tmp_path, table, **settings)


@hypothesis_settings(max_examples=40)
@given(st.text("0123456789+-.eExinfa_ \u0661", max_size=6), st.sampled_from([1, 200]))
def test_fast_path_parses_like_the_general_one(text, plain_count):
    alone = normalize_frame(pd.DataFrame({"v": ["x", text]}), "t")["v"]
    last = normalize_frame(pd.DataFrame({"v": ["7"] * plain_count + [text]}), "t")["v"]
    np.testing.assert_array_equal(parse_numeric(last)[-2:], [7, parse_numeric(alone)[-1]])


@given(st.lists(st.one_of(st.none(), st.floats(-1e12, 1e12)), min_size=1, max_size=40))
def test_features_are_within_the_norm_bound(values):
    table = normalize_frame(
        pd.DataFrame({"v": [*values, -1.0, 1.0], "w": range(len(values) + 2)}), "t"
    )
    schema = derive_schema(table[-8:], np.arange(len(table[-8:])) % 2)
    x = schema.encode(table, "t")
    assert ((x >= 0) & (x <= 1)).all()
    assert (x**2).sum(axis=1).max() <= schema.max_squared_norm


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[-1e308, 0, 1, 1e308], [-1, 0, 5e-324, 1e-310, 3e-310, 1]])
def test_extreme_magnitudes_give_finite_features(values):
    table = pd.DataFrame({"v": np.resize(values, 60)})
    x = derive_schema(table, np.arange(60) % 2).encode(table, "t")
    assert ((x >= 0) & (x <= 1)).all()


@pytest.mark.parametrize("form", ["c{}", "{}", "7{0:03}1{0:04}", "A note on case {}, in prose."])
def test_identifier_or_free_text_gives_no_features(tmp_path, form):
    table = generate_applicants(300).assign(customer=[form.format(n) for n in range(300)])
    used = [column.name for column in encode_loans(tmp_path, table).schema.columns]
    assert used == list(table.columns[:6])


def test_numbers_are_categories_by_name_or_by_setting(tmp_path):
    codes = np.arange(300) % 3 + 1
    table = generate_applicants(300).assign(
        BranchID=codes, purpose=codes, children=codes, paid=codes
    )
    features = encode_loans(tmp_path, table, categorical="Purpose").schema.feature_names
    assert {"BranchID = 2", "purpose = 2", "children", "paid"} <= set(features)


def test_under_epsilon_identifiers_are_detected_by_name_only(tmp_path):
    generate_applicants(3000).assign(loan_id=range(3000), n=range(3000)).to_csv(tmp_path / "t.csv")
    data = DataConfig(path=tmp_path / "t.csv", target="approved", sensitive="group")
    labeled = load_labeled_table(data)
    parts = partition_rows(labeled, data, 0)
    schema = fit_training_schema(labeled, parts, DisclosurePolicy(PrivacyGoal(epsilon=20)))
    used = {column.name for column in schema.columns}
    assert used & {"loan_id", "n"} == {"n"}


def test_thresholds_and_crossed_groups(tmp_path):
    table = generate_applicants(600)
    table.loc[::2, "group"] = table["group"].str.lower()
    table.loc[5, "age"] = None
    table.to_csv(tmp_path / "t.csv", index=False)
    roles = {"target": "Income>40000", "sensitive": ["group", "age ≥ 30"]}
    labeled = load_labeled_table(DataConfig(path=tmp_path / "t.csv", drop_incomplete=True, **roles))
    table = table.drop(5)
    assert (labeled.metadata.label_names, labeled.incomplete_row_count) == (
        ("income <= 40000", "income > 40000"),
        1,
    )
    assert list(labeled.labels) == list(table["income"] > 40000)
    expected = table["group"].str.lower() + np.where(
        table["age"] >= 30, " × age ≥ 30", " × age < 30"
    )
    assert [
        labeled.metadata.group_names[number].lower() for number in labeled.sensitive_features
    ] == list(expected)
    assert not {"income", "age", "group"} & set(labeled.inputs)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz", "t.zip", "t.csv.xz"])
def test_every_file_type_parses_identically_and_truncation_is_rejected(tmp_path, name):
    frame = pd.DataFrame({"amount": [1.234, None], "town": ["Köln", "Graz"], "ok": [True, False]})
    frame["since"] = pd.to_datetime(["2024-01-31", "2024-02-01"])
    path = tmp_path / name
    write = {".xlsx": frame.to_excel, ".parquet": frame.to_parquet}.get(path.suffix, frame.to_csv)
    write(path)
    table = read_table(path)
    assert table[["town", "ok"]].to_numpy().tolist() == [["Köln", "True"], ["Graz", "False"]]
    np.testing.assert_array_equal(parse_numeric(table["amount"]), [1.234, np.nan])
    np.testing.assert_array_equal(parse_numeric(table["since"]), [19753, 19754])
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(UserError, match="cannot be read"):
        read_table(path)


def test_workbook_of_several_tables_needs_a_sheet(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        generate_applicants(5).to_excel(book, sheet_name="2023")
        generate_applicants(7).to_excel(book, sheet_name="2024", startrow=3)
    with pytest.raises(UserError, match=r"data\.sheet"):
        read_table(path)
    assert list(read_table(path, ParserOptions(sheet=2024)).index) == list(range(5, 12))


@pytest.mark.parametrize(("unambiguous", "value"), [("0.125", 1.2), ("7.5", 1.2), ("7,5", 1200)])
def test_unambiguous_number_resolves_ambiguous_ones(tmp_path, unambiguous, value):
    assert parse_numeric(parse_content(tmp_path, f"a;b\n1.200;{unambiguous}\n")["a"]) == [value]


def test_parser_options_resolve_ambiguity(tmp_path):
    (path := tmp_path / "t.csv").write_text("a;b\n1.200;01/02/1970\n")
    for decimal, day_first, values in [("comma", True, [1200, 31]), ("point", False, [1.2, 1])]:
        table = read_table(path, ParserOptions(decimal=decimal, day_first=day_first))
        assert list(parse_numeric(table.iloc[0])) == values
    assert len(read_table(path, is_used=lambda name: False)) == 1


@pytest.mark.parametrize("separator", [",", ";"])
def test_no_row_changes_the_value_of_another(tmp_path, separator):
    """Check that a text has one value or is rejected, in every column of up to three texts."""
    values, compared_count = ["1.200", "1,200", "1,5", "1.5", "1/2/70", "13/2/70", "2/13/70"], 0

    @cache
    def parse_column(column):
        lines = (f'{name}{separator}"{text}"\n' for name, text in enumerate(["cell", "0", *column]))
        with suppress(UserError):
            return list(parse_content(tmp_path, "".join(lines))["cell"])
        return None

    for size in (2, 3):
        for column in combinations(values, size):
            for index in range(size):
                whole, fewer = (
                    parse_column(column),
                    parse_column(column[:index] + column[index + 1 :]),
                )
                if whole and fewer:
                    assert whole[: index + 1] + whole[index + 2 :] == fewer
                    compared_count += 1
    assert compared_count >= 20


def test_altered_data_set_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRVEIL_DATA", str(tmp_path))
    (tmp_path / "file").write_text("altered")
    with pytest.raises(UserError, match="not the published file"):
        fetch_file("file", "unused", "0" * 64)


@pytest.mark.parametrize(
    ("name", "rows", "positives", "women"),
    [
        pytest.param("adult", 48_842, 11_687, 16_192, marks=requires_data("adult")),
        pytest.param("german", 1_000, 700, 310, marks=requires_data("german")),
    ],
)
def test_named_data_sets_have_their_published_counts(name, rows, positives, women):
    labeled = load_labeled_table(DataConfig(dataset=name))
    assert (len(labeled.labels), labeled.labels.sum(), (labeled.sensitive_features == 0).sum()) == (
        rows,
        positives,
        women,
    )


@pytest.mark.parametrize("dtype", ["timedelta64[s]", "duration[us][pyarrow]", object])
def test_duration_is_a_number_of_days(tmp_path, dtype):
    durations = [timedelta(hours=36), None, timedelta(days=400)]
    frame = pd.DataFrame({"wait": pd.Series(durations, dtype=dtype), "town": list("abc")})
    frame.to_parquet(tmp_path / "t.parquet")
    workbook = openpyxl.Workbook()
    for row in [("wait", "town"), *zip(durations, "abc", strict=True)]:
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    for table in [normalize_frame(frame, "t"), *map(read_table, tmp_path.iterdir())]:
        np.testing.assert_array_equal(parse_numeric(table["wait"]), [1.5, np.nan, 400])


def test_frame_with_the_arrow_stream_interface_is_read_as_a_pandas_one():
    table = pa.table({"id": [2**60 + 1, None], "town": pa.array(["Graz", "?"], pa.string_view())})

    class OtherFrame:
        __arrow_c_stream__ = table.__arrow_c_stream__

    actual = normalize_frame(OtherFrame(), "t")
    assert actual.iloc[0].to_dict() == {"id": 2**60 + 1, "town": "Graz"}
    assert actual.iloc[1].isna().all()
    for other in (table["id"], pd.Series([1]), np.zeros((2, 2))):
        assert convert_to_pandas(other) is other
