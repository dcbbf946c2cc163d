"""`data.time_column`."""

import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.populations import generate_population

DAYS = np.random.default_rng(0).permutation(1000)
DATES = pd.Timestamp(2024, 1, 1) + pd.to_timedelta(DAYS, "D")


def split_table(directory, times, **keys):
    table = generate_population(1000).assign(applied=times, person=np.arange(1000) // 2)
    table.to_csv(directory / "loans.csv", index=False)
    data = DataConfig(
        path=directory / "loans.csv",
        target="repaid",
        sensitive="sex",
        time_column="Applied",
        **keys,
    )
    labeled = load_labeled_table(data)
    return labeled, partition_rows(labeled, data, 0)


@pytest.mark.parametrize(
    "times", [DAYS, DATES, DATES.strftime("%d/%m/%Y"), DATES.strftime("%b %d, %Y")]
)
def test_latest_rows_test_and_those_before_them_validate(tmp_path, times):
    labeled, partition = split_table(tmp_path, times)
    assert sorted(DAYS[partition.test]) == list(range(700, 1000))
    assert sorted(DAYS[partition.validation]) == list(range(630, 700))
    assert abs(np.corrcoef(DAYS[partition.train], np.arange(630))[0, 1]) < 0.15
    assert "applied" not in labeled.inputs


def test_person_stays_in_the_part_of_their_last_row(tmp_path):
    _, partition = split_table(tmp_path, DAYS, subject_id="person")
    assert not set(partition.train // 2) & set(partition.test // 2)
    last_days = DAYS.reshape(-1, 2).max(axis=1)
    assert DAYS[partition.train].max() < last_days[partition.validation // 2].min()
    assert DAYS[partition.validation].max() < last_days[partition.test // 2].min()


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["soon", *DAYS[1:]], "row 2 has 'soon'"),
        ([None, *DAYS[1:]], "row 2 has ''"),
        (2026, "the same"),
    ],
)
def test_unreadable_time_is_refused(tmp_path, times, expected):
    with pytest.raises(UserError, match=f"data.time_column: .*{expected}"):
        split_table(tmp_path, times)
