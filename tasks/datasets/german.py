"""UCI Statlog German credit (Hofmann, 1994): is an applicant a good risk?"""

import pandas as pd

from fairveil.models.preprocessing.schema import (
    CategoricalColumn,
    declare_categorical,
    declare_numeric,
)
from fairveil.tasks.datasets.source import DatasetSource, fetch_file

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/statlog/german/german.data"
SHA256 = "b21f3d81db8071257d5ff1deaeba1fd4303b62712e6fcc9715c7a86202cb5871"


def _declare_coded(name: str, attribute: int, first: int, last: int) -> CategoricalColumn:
    """Declare the categories `first` to `last`. The code book names each `A{attribute}{value}`."""
    return declare_categorical(name, [f"A{attribute}{value}" for value in range(first, last + 1)])


COLUMNS = (
    _declare_coded("checking-account", 1, 1, 4),
    declare_numeric("months", 0, 72),
    _declare_coded("credit-history", 3, 0, 4),
    _declare_coded("purpose", 4, 0, 10),
    declare_numeric("amount", 0, 20_000),
    _declare_coded("savings", 6, 1, 5),
    _declare_coded("employed-since", 7, 1, 5),
    declare_numeric("instalment-rate", 1, 4),
    declare_categorical("sex", ["female", "male"]),
    _declare_coded("guarantors", 10, 1, 3),
    declare_numeric("resident-since", 1, 4),
    _declare_coded("property", 12, 1, 4),
    declare_numeric("age", 18, 80),
    _declare_coded("other-instalments", 14, 1, 3),
    _declare_coded("housing", 15, 1, 3),
    declare_numeric("credits", 1, 4),
    _declare_coded("job", 17, 1, 4),
    declare_numeric("dependants", 1, 2),
    _declare_coded("telephone", 19, 1, 2),
    _declare_coded("foreign-worker", 20, 1, 2),
)


def load_german() -> DatasetSource:
    """Load the data set. Attribute 9 mixes sex with marital status, and only the sex is kept."""
    header = [*(column.name for column in COLUMNS), "risk"]
    table = pd.read_csv(
        fetch_file("german/german.data", URL, SHA256), sep=" ", names=header, dtype=str
    )
    table["sex"] = table["sex"].isin(["A92", "A95"]).map({True: "female", False: "male"})
    table["risk"] = table["risk"].map({"1": "good", "2": "bad"})
    return DatasetSource("German credit", table, "risk", "good", "sex", COLUMNS)
