"""UCI Adult (Becker and Kohavi, 1996): is a person's income over $50,000?"""

import pandas as pd

from fairveil.models.preprocessing.schema import Column, declare_categorical, declare_numeric
from fairveil.tasks.datasets.source import DatasetSource, fetch_file

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
FILES = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
HEADER = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)
CATEGORIES = {
    "workclass": "Private Self-emp-not-inc Self-emp-inc Federal-gov Local-gov State-gov",
    "marital-status": "Married-civ-spouse Divorced Never-married Separated Widowed",
    "occupation": (
        "Tech-support Craft-repair Other-service Sales Exec-managerial Prof-specialty "
        "Handlers-cleaners Machine-op-inspct Adm-clerical Farming-fishing Transport-moving "
        "Priv-house-serv Protective-serv"
    ),
    "relationship": "Wife Own-child Husband Not-in-family Other-relative Unmarried",
    "race": "White Asian-Pac-Islander Amer-Indian-Eskimo Black",
    "sex": "Female Male",
    "native-country": "United-States Mexico",
}
BOUNDS = {
    "age": (17, 90),
    "education-num": (1, 16),
    "capital-gain": (0, 15_000),
    "capital-loss": (0, 3_000),
    "hours-per-week": (0, 80),
}


def load_adult() -> DatasetSource:
    """Load and concatenate both files.

    `fnlwgt` is dropped as a survey weight, and `education` as a duplicate of `education-num`.
    """
    parts = [
        pd.read_csv(
            fetch_file(f"adult/{name}", URL + name, sha256),
            names=HEADER.split(),
            dtype=str,
            skipinitialspace=True,
            na_values="?",
            comment="|",
        )
        for name, sha256 in FILES.items()
    ]
    table = pd.concat(parts, ignore_index=True).drop(columns=["fnlwgt", "education"])
    table["income"] = table["income"].str.rstrip(".")
    declared: tuple[Column, ...] = (
        *(declare_numeric(name, *bounds) for name, bounds in BOUNDS.items()),
        *(declare_categorical(name, values.split()) for name, values in CATEGORIES.items()),
    )
    return DatasetSource("Adult", table, "income", ">50K", "sex", declared)
