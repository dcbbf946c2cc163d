"""Interpret a column's normalized values as labels or as numbers."""

import re
import unicodedata
from contextlib import suppress
from itertools import compress

import numpy as np
import pandas as pd

# The pattern uses [0-9] because Arrow parses only ASCII digits, and \d matches those of any script.
NUMBER_PATTERN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
TIME_PATTERN = r"([T ,]+\d{1,2}:\d\d.*)?"
YEAR_FIRST_PATTERN = r"\d{4}[-/.]\d\d?[-/.]\d\d?" + TIME_PATTERN
WHITESPACE = " \t\r\n\u00a0\u200b\ufeff\x1a"
MISSING_VALUES = [
    *("", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", r"\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#null!"),
]
_SYNONYMS = {"true": "yes", "false": "no"}
# Codes that would collide as floats: 16 digits or more, or hexadecimal such as 12e45678.
_LONG_CODE = re.compile(r"0*[1-9][0-9]{15,}|[0-9]+e[0-9]{3,}")
_NUMBER, _YEAR_FIRST = re.compile(NUMBER_PATTERN), re.compile(YEAR_FIRST_PATTERN, re.ASCII)


def normalize_label(value: object) -> str:
    """Return the form in which names and labels are compared.

    For example, `Yes. ` becomes `yes`, and `1.0` becomes `1`.
    """
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split()).strip(WHITESPACE)
    if _NUMBER.fullmatch(text):
        return text if _LONG_CODE.fullmatch(text) else round_number(text)
    text = text.rstrip(".") or text
    return _SYNONYMS.get(text, text)


def round_number(text: str) -> str:
    """Round the text of a number to 15 digits. Any other text is returned as it is."""
    return f"{float(text) + 0:.15g}" if _NUMBER.fullmatch(text) else text


def factorize_values(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each value's index in a list of texts, or -1 if it is missing, and that list.

    For a `category` column, the list may include categories that no row has.
    """
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, distinct = values.array.codes, values.array.categories
    else:
        codes, distinct = pd.factorize(values)
    return codes, (distinct if distinct.dtype == "str" else distinct.astype("str")).tolist()


def factorize_labels(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each value's index in the sorted list of normalized labels, and that list.

    A missing value has the label "".
    """
    codes, texts = factorize_values(values)
    forms = ["", *map(normalize_label, texts)]
    counts = np.bincount(shifted := codes.astype(np.intp) + 1, minlength=len(forms))
    indices = {form: i for i, form in enumerate(sorted(set(compress(forms, counts))))}
    return np.array([indices.get(form, -1) for form in forms])[shifted], list(indices)


def count_labels(values: pd.Series) -> dict[str, int]:
    """Count the values with each normalized label, most frequent first. NaN has the label ""."""
    codes, forms = factorize_labels(values)
    pairs = zip(forms, np.bincount(codes).tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def count_people(codes: np.ndarray, subject_ids: np.ndarray | None) -> np.ndarray:
    """Count the distinct `subject_ids` for each value of the non-negative integers `codes`.

    Without `subject_ids`, each row counts as one person.
    """
    if subject_ids is not None:
        code_count = codes.max(initial=0) + 1
        codes = np.unique(subject_ids * code_count + codes) % code_count
    return np.bincount(codes)


def normalize_labels(values: pd.Series) -> pd.Series:
    """Apply `normalize_label` to each value. A missing value becomes the empty string."""
    codes, forms = factorize_labels(values)
    return pd.Series(pd.array(forms, "str").take(codes), index=values.index)


def parse_numeric(values: pd.Series) -> np.ndarray:
    """Parse each value as a float: an ISO date as days since 1970, and other text as NaN."""
    if values.dtype.kind in "iuf":
        return _cast_to_float(values)
    if not isinstance(values.dtype, pd.CategoricalDtype) and all(
        map(_NUMBER.fullmatch, get_leading_texts(values))
    ):
        with suppress(ValueError):
            return _cast_to_float(values)
    codes, texts = factorize_values(values)
    numbers = np.array([*(float(t) if _NUMBER.fullmatch(t) else np.nan for t in texts), np.nan])
    if indices := [index for index, text in enumerate(texts) if _YEAR_FIRST.fullmatch(text)]:
        dates = [texts[index] for index in indices]
        timestamps = pd.to_datetime(dates, format="ISO8601", utc=True, errors="coerce")
        elapsed = timestamps.tz_localize(None).to_numpy() - np.datetime64(0, "s")
        numbers[indices] = elapsed / np.timedelta64(1, "D")
    return np.where(np.isfinite(numbers), numbers, np.nan)[codes]


def _cast_to_float(values: pd.Series) -> np.ndarray:
    numbers = (
        values if values.dtype.kind in "iuf" else values.astype("float64[pyarrow]")
    ).to_numpy(float, na_value=np.nan)
    return np.where(np.isinf(numbers), np.nan, numbers) if np.isinf(numbers).any() else numbers


def get_leading_texts(values: pd.Series) -> list[str]:
    """Return the strings among a column's first 100 values, to choose a parsing fast path."""
    return [value for value in values.array[:100].tolist() if isinstance(value, str)]
