"""Units, totals and truncated rows are not records, and no record is mistaken for one of them."""

import numpy as np
import pandas as pd
import pytest

from fairveil import LogisticClassifier
from fairveil.core.errors import UserError
from fairveil.core.parsing.non_records import find_non_records
from fairveil.core.parsing.normalization import normalize_frame
from fairveil.core.parsing.options import ParserOptions
from fairveil.tasks.io.tables import read_table, read_table_file

ROW_COUNT = 150
NUMERIC_NAMES = ["income", "debt", "age"]


def generate_loans(sectors=("care", "retail", "office")):
    rng = np.random.default_rng(0)
    columns = {
        "id": [f"P{number}" for number in range(ROW_COUNT)],
        "income": rng.integers(10**6, 10**7, ROW_COUNT) / 100,
        "debt": rng.integers(1, 100, ROW_COUNT) / 100,
        "age": rng.integers(18, 70, ROW_COUNT),
        "sector": rng.choice(sectors, ROW_COUNT),
        "sex": rng.choice(["female", "male"], ROW_COUNT),
    }
    return pd.DataFrame(columns)


LOANS = generate_loans()
HEADER, *LINES = LOANS.to_csv(index=False).splitlines()
CSV = "\n".join([HEADER, *LINES, ""])


def format_statistic(name, table=LOANS):
    return ",".join(f"{value:.2f}" for value in table[NUMERIC_NAMES].agg(name))


SUMS = format_statistic("sum")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


def assert_non_records(path, row_numbers, record_count=ROW_COUNT):
    """Assert that training refuses the first of `row_numbers`, and prediction omits them all.

    Prediction must omit no other row.
    """
    with pytest.raises(UserError, match=rf"row {row_numbers[0]} .*data\.check_rows"):
        read_table(path)
    messages = []
    table = read_table_file(
        path, is_used=lambda name: name != "id", on_non_record=messages.append
    ).table
    assert [int(message.split(": row ")[1].split()[0]) for message in messages] == row_numbers
    assert len(table) == record_count
    assert len(read_table(path, ParserOptions(check_rows=False))) == record_count + len(row_numbers)


@pytest.mark.parametrize("expected", [(), ("income", "sex")])
@pytest.mark.parametrize(
    "row",
    [
        ",EUR,%,years,,",
        "code,EUR,%,years,text,f/m",
        "-,[kg],(mg/dl),in months,-,-",
        "---,---,---,---,---,---",
        "-,-,-,-,-,-",
        "NA, n/a ,?,null,,#N/A",
    ],
)
def test_row_of_units_or_of_missing_markers_is_left_out(path, row, expected):
    path.write_text("\n".join([HEADER, row, *LINES]))
    file = read_table_file(path, expected=expected)
    assert list(file.table.columns) == list(LOANS.columns)
    assert list(file.table["id"]) == list(LOANS["id"])
    assert (file.table.index[0], file.row_numbers[0]) == (3, 2)


def test_row_that_describes_the_columns_is_named(path):
    path.write_text("\n".join([HEADER, ",What you earn,What you owe,How old,,", *LINES]))
    assert_non_records(path, [2])


@pytest.mark.parametrize(
    "row",
    [
        f"Total,{SUMS},,",
        f",{SUMS},Grand total:,-",
        f"Sum,{SUMS},,male",
        f",{SUMS},,",
        f"Yhteensä,{SUMS},,",
        f",{LOANS['income'].sum():.0f},,,,",
        f",TOTAL,,{LOANS['age'].sum()},,",
        f"Total,{LOANS['income'].sum():.2f},{LOANS['debt'].mean():.3f},,,",
        f"Total,{format_statistic('sum', LOANS[:99])},,",
        f",{LOANS['income'].sum():.2f},{LOANS['debt'].mean():.2f},{LOANS['age'].mean():.1f},,",
        f",{format_statistic('mean')},,",
        f",{LOANS['income'].mean():.2f},,,,",
        "Total,,,,,",
        f",{format_statistic('mean')},,Average",
        *(f"{name},{format_statistic(name)},," for name in ("mean", "median", "min", "max", "std")),
    ],
)
def test_last_row_of_totals_is_named(path, row):
    path.write_text(f"{CSV}{row}\n")
    assert_non_records(path, [ROW_COUNT + 2])


def test_totals_are_found_at_the_top_after_a_gap_and_in_a_block(path):
    path.write_text("\n".join([HEADER, f"All,{SUMS},,", *LINES]))
    assert_non_records(path, [2])
    path.write_text(f"{CSV}\nTotal,{SUMS},,\nMean,{format_statistic('mean')},,\n")
    assert_non_records(path, [ROW_COUNT + 3, ROW_COUNT + 4])


def test_subtotals_are_named(path):
    lines, row_numbers = [HEADER], []
    for sector, rows in LOANS.groupby("sector"):
        lines += rows.to_csv(index=False, header=False).splitlines()
        lines.append(f",{format_statistic('sum', rows)},{sector} Total,")
        row_numbers.append(len(lines))
    path.write_text("\n".join([*lines, f",{SUMS},Grand Total,"]))
    assert_non_records(path, [*row_numbers, len(lines) + 1])


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_totals_are_found_in_typed_files(path, suffix):
    table = pd.concat([LOANS, LOANS[NUMERIC_NAMES].sum().to_frame().T])
    write = table.to_excel if suffix == "xlsx" else table.to_parquet
    write(path := path.with_suffix(f".{suffix}"), index=False)
    assert_non_records(path, [ROW_COUNT + 1 + (suffix == "xlsx")])


def test_data_frames_and_estimators_refuse_totals_and_units():
    inputs = LOANS[[*NUMERIC_NAMES, "sector"]]
    model = LogisticClassifier().fit(inputs, LOANS["debt"] > 0.5)
    totals = inputs[NUMERIC_NAMES].sum().to_frame("all").T
    with pytest.raises(UserError, match=r"row all holds totals.* set check_rows to false"):
        model.predict(pd.concat([inputs, totals]))
    model.set_params(check_rows=False)
    assert len(model.predict(pd.concat([inputs, totals]))) == ROW_COUNT + 1
    units = pd.DataFrame({"income": "EUR", "debt": "%", "age": "years"}, ["first"])
    with pytest.raises(UserError, match="row first holds the columns' units"):
        normalize_frame(pd.concat([units, inputs]), "X")


@pytest.mark.parametrize(
    "row",
    ["P9", "P9\n", "P9,559", "P9,559.1,0.5,30,care", "P9,559.1,0.5,30,care,fem", 'P9,1,1,1,x,"a, '],
)
def test_truncated_last_row_is_named(path, row):
    path.write_text(CSV + row)
    assert_non_records(path, [ROW_COUNT + 2])


@pytest.mark.parametrize(
    "row",
    [
        "P9,559.1,0.5,30,care,male",
        "P9,559.1,0.5,30,care,other",
        'P9,559.1,0.5,30,care,"a,\nb"',
        "P9,559.1,,,,",
        "P9,,,,,",
        "P9,-,-,-,-,-\n",
        "P9,559.1,0.5\n",
        "P9,55911.1,0.5,30,Total,male\n",
        "P9,55911.1,0.5,30,Total,\n",
        f"P9,{format_statistic('mean')},care,male\n",
        f"P9,{format_statistic('mean')},,\n",
        "Max,55911.1,0.5,30,,\n",
        "Max,,,,,\n",
        "P9,99999999,7,99,,\n",
    ],
)
def test_person_in_the_last_row_is_kept(path, row):
    path.write_text(CSV + row)
    assert len(read_table(path)) == ROW_COUNT + 1


def test_short_last_row_is_kept_where_other_rows_are_as_short(path):
    path.write_text(f"{CSV}P8,559.1,0.5\nP9,559.1,0.5")
    assert len(read_table(path)) == ROW_COUNT + 2


@pytest.mark.parametrize("row", ["P9,refused,unknown,,care,male", "P9,refused,refused,refused,,"])
def test_person_without_numbers_in_the_first_row_is_kept(path, row):
    path.write_text("\n".join([HEADER, row, *LINES]))
    assert len(read_table(path, expected=["sex"])) == ROW_COUNT + 1


def test_literal_value_is_no_missing_marker(path):
    path.write_text(f"{CSV},,,,NA,\n")
    assert len(read_table(path)) == ROW_COUNT
    assert len(read_table(path, ParserOptions(literal_values=["NA"]))) == ROW_COUNT + 1


def test_no_random_table_has_a_row_that_is_no_record():
    """Use small tables with missing values, and with categories that are words for totals."""
    rng = np.random.default_rng(0)
    for _ in range(300):
        row_count = rng.choice([8, 20, 60])
        generators = [
            rng.integers(0, 2, row_count),
            rng.poisson(1, row_count),
            rng.normal(size=row_count).round(1),
            rng.lognormal(3, 2, row_count).round(),
        ]
        table = pd.DataFrame(
            {f"x{i}": generators[i] for i in rng.permutation(4)[: rng.integers(2, 5)]}
        )
        table["rating"] = rng.choice(["Total", "Average", "Partial"], row_count)
        table["sex"] = rng.choice(["F", "M"], row_count)
        table = table.mask(rng.random(table.shape) < 0.05)
        assert not find_non_records(normalize_frame(table, "t", ParserOptions(check_rows=False)))


@pytest.mark.parametrize("has_category", [False, True])
def test_no_small_batch_of_counts_has_totals(has_category):
    rng = np.random.default_rng(0)
    for _ in range(600):
        row_count = rng.choice([4, 6, 10])
        table = pd.DataFrame(rng.negative_binomial(0.5, [0.6, 0.4, 0.2], (row_count, 3)))
        if has_category:
            table["rating"] = rng.choice(["Average", "Good"], row_count, p=[0.2, 0.8])
        assert not find_non_records(table)


@pytest.mark.parametrize("statistic", ["sum", "mean"])
def test_summary_of_a_small_numeric_table_is_found(statistic):
    table = LOANS[NUMERIC_NAMES][:10]
    assert list(find_non_records(pd.concat([table, table.agg([statistic]).round(2)]))) == [10]


def test_sum_of_one_column_of_a_small_table_is_found():
    table = LOANS[["age", "sector"]][:10]
    assert list(find_non_records(pd.concat([table, table[["age"]].agg(["sum"])]))) == [10]


def test_row_with_imputed_means_is_a_record():
    table = LOANS[NUMERIC_NAMES].astype(float)
    table.loc[ROW_COUNT - 1, "income"] = table.loc[ROW_COUNT - 2, "debt"] = np.nan
    table.loc[ROW_COUNT - 3, ["income", "age"]] = np.nan
    assert not find_non_records(table.fillna(table.mean()))


def test_category_called_average_in_a_tiny_batch_is_a_record():
    table = pd.DataFrame({"visits": [0, 1, 23], "health": ["good", "poor", "average"]})
    assert not find_non_records(table)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "values",
    [
        [*map(str, range(40)), "12e45678"],
        [*[1e308] * 40, 1.7e308],
        [*[1e-320] * 40, 4e-319],
    ],
)
def test_last_number_at_the_limits_of_a_float_is_a_record_and_raises_no_warning(values):
    assert len(normalize_frame(pd.DataFrame({"x": values}), "t")) == len(values)
