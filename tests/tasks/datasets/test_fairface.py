import os
from pathlib import Path

import pytest

from fairveil.core.errors import UserError
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.fairface import NEGATIVE, POSITIVE, read_fairface
from fairveil.tasks.datasets.loading import load_source


def write_labels(directory, ages, header="file,age,gender,race"):
    for split in ("train", "val"):
        rows = [f"{split}/{index}.jpg,{age},Male,Indian" for index, age in enumerate(ages)]
        (directory / f"fairface_label_{split}.csv").write_text("\n".join([header, *rows]))
    return directory


def test_age_bands_split_at_thirty(tmp_path):
    young, old = ["0-2", "3-9", "10-19", "20-29"], ["30-39", "60-69", "more than 70"]
    train, test = read_fairface(write_labels(tmp_path, young + old))
    assert train["age"].tolist() == [NEGATIVE] * 4 + [POSITIVE] * 3
    assert train.iloc[0].tolist() == [str(tmp_path / "train/0.jpg"), NEGATIVE, "Male", "Indian"]
    assert test["image"].iloc[0] == str(tmp_path / "val/0.jpg")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"task": "multiclass"}, ["3-9", "30-39", "more than 70", "more than 70"]),
        ({"task": "multiclass", "target": "Age"}, ["3-9", "30-39", "more than 70", "more than 70"]),
        ({"task": "multiclass", "target": "race"}, [NEGATIVE, POSITIVE, POSITIVE, POSITIVE]),
        ({}, [NEGATIVE, POSITIVE, POSITIVE, POSITIVE]),
    ],
)
def test_multiclass_age_keeps_the_bands(settings, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRVEIL_DATA", str(tmp_path))
    (tmp_path / "fairface").mkdir()
    write_labels(tmp_path / "fairface", ["03-Sep", "30-39", "70+", "more than 70"])
    source = load_source(DataConfig(dataset="fairface", **settings))
    assert source.table["age"].tolist() == 2 * expected


def test_bands_converted_to_dates_are_recovered(tmp_path):
    train, _ = read_fairface(
        write_labels(tmp_path, ["03-Sep", "Oct-19", "9-Mar", "19-Oct", "40-49"])
    )
    assert train["age"].tolist() == [NEGATIVE] * 4 + [POSITIVE]


@pytest.mark.parametrize("age", ["43739", "10/1/2019", "Sep-30", "25-35"])
def test_unknown_age_is_rejected_by_name(age, tmp_path):
    with pytest.raises(UserError, match=f"train.csv: column 'age' holds '{age}', first in row 3"):
        read_fairface(write_labels(tmp_path, ["20-29", age]))


def test_missing_file_column_or_cell_is_named(tmp_path):
    with pytest.raises(UserError, match=r"fairface_label_train\.csv is missing"):
        read_fairface(tmp_path)
    with pytest.raises(UserError, match="no column 'gender'"):
        read_fairface(write_labels(tmp_path, ["20-29"], header="file,age,sex,race"))
    with pytest.raises(UserError, match="'age' is empty in rows '3'"):
        read_fairface(write_labels(tmp_path, ["20-29", ""]))


def test_real_labels_match_table_2_of_the_paper():
    directory = Path(os.environ.get("FAIRVEIL_DATA", ""), "fairface")
    if not directory.is_dir():
        pytest.skip("FAIRVEIL_DATA does not hold FairFace")
    train, _ = read_fairface(directory)
    older = (train["age"] == POSITIVE).groupby(train["gender"]).mean()
    assert older["Female"] == pytest.approx(18_174 / 45_920, abs=0.02)
    assert older["Male"] == pytest.approx(26_587 / 51_778, abs=0.02)
    assert train["race"].nunique() == 7
