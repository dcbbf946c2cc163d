"""The periods that a column of labels or dates gives, and their order."""

import numpy as np
import pandas as pd
import pytest

import fairveil


def audit_periods(values, **arguments):
    """Audit two rows for each of `values`."""
    table = pd.DataFrame({"when": values}).merge(
        pd.DataFrame({"sex": ["F", "M"], "decision": ["no", "yes"]}), how="cross"
    )
    return fairveil.audit(table, sensitive="sex", prediction="decision", period="when", **arguments)


@pytest.mark.parametrize(
    "expected",
    [
        ["2025-12", "2026-1", "2026-02", "2026-10"],
        ["12/2025", "01/2026", "02/2026"],
        ["Q1", "Q2", "Q4"],
        ["Q4 2025", "2026Q1", "Q2-26", "FY27 Q1"],
        ["H2 2025", "H1 2026", "H2 2026"],
        ["January", "February", "April", "Sept."],
        ["Nov", "Dec", "Jan", "Feb"],
        ["Dec-25", "Jan-26", "April 2026"],
        ["2025-W52", "2026-W02", "2026-W10"],
        ["2025年12月", "2026年2月", "2026年10月"],
        ["2026.1", "2026.2", "2026.10"],
        ["wave 2", "wave 9", "wave 10"],
        [2024, 2025, 2026],
        [2.0, 9.0, 10.0],
        [202512, 202601, 202602],
    ],
    ids=str,
)
def test_labels_are_ordered_by_time(expected):
    result = audit_periods([*expected[:0:-1], expected[0]])
    assert list(result.periods["period"]) == [str(v).removesuffix(".0") for v in expected]
    assert not any("cannot be ordered" in line for line in result.findings)


def test_spellings_of_one_period_are_merged():
    periods = audit_periods(["Feb", "January", "JAN", "february", "jan"]).periods
    assert periods[["period", "rows"]].to_numpy().tolist() == [["January", 6], ["Feb", 4]]


@pytest.mark.parametrize(
    "spelling", [None, "%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d %b %Y", "%B %d, %Y", "%Y%m%d"]
)
def test_many_dates_are_grouped_by_calendar_month(spelling):
    dates = pd.date_range("2025-12-01 23:30", "2026-02-28 23:30")[::-1]
    result = audit_periods(dates.strftime(spelling) if spelling else dates)
    assert result.periods[["period", "rows"]].to_numpy().tolist() == [
        ["2025-12", 62],
        ["2026-01", 62],
        ["2026-02", 56],
    ]
    assert "The 90 dates in 'when' are grouped by calendar month." in result.findings


def test_serial_numbers_of_a_spreadsheet_are_dates():
    assert list(audit_periods([46054.75, 46023]).periods["period"]) == ["2026-01-01", "2026-02-01"]


def test_few_dates_are_periods_in_the_order_that_the_reader_is_told():
    dates = ["01/03/2026", "02/01/2026"]
    with pytest.raises(fairveil.StudyError, match="day or the month first"):
        audit_periods(dates)
    result = audit_periods(dates, reader_options={"day_first": True})
    assert list(result.periods["period"]) == ["2026-01-02", "2026-03-01"]


@pytest.mark.parametrize("labels", [["pilot", "launch"], ["Jan 15", "Feb 12"], ["Q2", "H1"]])
def test_labels_that_name_no_time_keep_their_order(labels):
    result = audit_periods(labels)
    assert list(result.periods["period"]) == labels
    assert any("cannot be ordered by time" in line for line in result.findings)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["2026-01-05", "2026-02-05", "soon"], "row 4 has 'soon', which is no date"),
        (["2026-01-05", "2026-02-30", "2026-03-05"], "'2026-02-30', which is no date"),
        (["Q1", None], "empty in 2 row.*--drop-incomplete"),
        (np.arange(500) / 7, "500 periods"),
        ([a + b for a in "abcdef" for b in "uvwxyz"], "cannot be read as times"),
    ],
)
def test_unreadable_periods_are_refused(values, expected):
    with pytest.raises(fairveil.StudyError, match=f"--period: .*{expected}"):
        audit_periods(values)
