"""FairFace (Kärkkäinen and Joo, 2021) in its own layout: is this person 30 or over?

A study of several classes predicts the nine age bands instead. The ages, genders and races are
as its annotators perceived them.
"""

import re
from pathlib import Path

import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.columns import find_column
from fairveil.core.parsing.values import normalize_label
from fairveil.tasks.datasets.source import DatasetSource, get_data_directory
from fairveil.tasks.io.tables import read_table

IMAGE, TARGET = "image", "age"
POSITIVE, NEGATIVE = "30 or over", "under 30"
SENSITIVE = ("gender", "race")

AGE_BANDS = {
    **dict.fromkeys(["0-2", "3-9", "10-19", "20-29"], NEGATIVE),
    **dict.fromkeys(["30-39", "40-49", "50-59", "60-69", "more than 70", "70+"], POSITIVE),
}
# The dates that spreadsheets make of two bands, day first or month first.
BANDS_AS_DATES = {
    "3-9": re.compile(r"0?3-sep|sep-0?3|0?9-mar|mar-0?9"),
    "10-19": re.compile(r"oct-19|19-oct"),
}


def load_fairface(*, keeps_age_bands: bool = False) -> DatasetSource:
    train, test = read_fairface(get_data_directory() / "fairface", keeps_age_bands=keeps_age_bands)
    table = pd.concat([train, test])
    return DatasetSource(
        "FairFace", table, TARGET, POSITIVE, "gender", test_row_count=len(test), image_column=IMAGE
    )


def read_fairface(
    directory: Path, *, keeps_age_bands: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and the test table, with `image` (a path), `age`, `gender` and `race`.

    All values are text. The test table is what FairFace calls `val`. `age` is `POSITIVE` or
    `NEGATIVE` or, with `keeps_age_bands`, one of the nine bands.
    """
    train, test = _read_split(directory, "train"), _read_split(directory, "val")
    if not keeps_age_bands:
        train[TARGET], test[TARGET] = train[TARGET].map(AGE_BANDS), test[TARGET].map(AGE_BANDS)
    return train, test


def _read_split(directory: Path, split: str) -> pd.DataFrame:
    path = directory / f"fairface_label_{split}.csv"
    if not path.is_file():
        raise UserError(
            f"{path} is missing. Download the images and both label files from "
            "https://github.com/joojs/fairface, and put them and the directories train and val "
            f"in {directory}, or point FAIRVEIL_DATA at the directory that holds your fairface "
            "directory."
        )
    table = read_table(
        path, is_used=lambda name: normalize_label(name) != TARGET, expected=[TARGET]
    )
    columns = {}
    for name in ("file", TARGET, *SENSITIVE):
        columns[name] = table[find_column(table.columns, name, str(path))]
        empty = table.index[columns[name].fillna("") == ""]
        if len(empty):
            raise UserError(
                f"{path}: column {name!r} is empty in rows {format_names(empty)}. "
                "Fill them in, or remove those rows."
            )
    paths = columns.pop("file").map(lambda file: str(directory.absolute() / file))
    return pd.DataFrame({IMAGE: paths, **columns, TARGET: _parse_age_bands(columns[TARGET], path)})


def _parse_age_bands(ages: pd.Series, path: Path) -> pd.Series:
    bands = ages.str.strip().str.lower()
    for band, dates in BANDS_AS_DATES.items():
        bands = bands.mask(bands.str.fullmatch(dates), band)
    unknown = ages[~bands.isin(AGE_BANDS)]
    if len(unknown):
        raise UserError(
            f"{path}: column 'age' holds {format_names(unknown.unique())}, first in row "
            f"{unknown.index[0]}. FairFace's age bands are {format_names(AGE_BANDS, 10)}. If a "
            "spreadsheet turned them into dates, download the file again."
        )
    return bands.replace("70+", "more than 70")
