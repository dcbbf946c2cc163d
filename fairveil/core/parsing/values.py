"""Interpret normalized cells as labels or as numbers."""

import re
import unicodedata
from contextlib import suppress
from itertools import compress

import numpy as np
import pandas as pd

# Arrow parses these digits only, and \d matches those of every script.
NUMBER_PATTERN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
TIME_PATTERN = r"([T ,]+\d{1,2}:\d\d.*)?"
YEAR_FIRST_PATTERN = r"\d{4}[-/.]\d\d?[-/.]\d\d?" + TIME_PATTERN
WHITESPACE = " \t\r\n\u00a0\u200b\ufeff\x1a"
MISSING_VALUES = [
    *("", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", r"\n"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#null!"),
]
_SYNONYMS = {"true": "yes", "false": "no"}
# As floats, different ones would be equal: 16 digits or more, or hexadecimal such as 12e45678.
_LONG_CODE = re.compile(r"0*[1-9][0-9]{15,}|[0-9]+e[0-9]{3,}")
_NUMBER, _YEAR_FIRST = re.compile(NUMBER_PATTERN), re.compile(YEAR_FIRST_PATTERN, re.ASCII)


def normalize_label(value: object) -> str:
    """The form in which names and labels are compared: `Yes. `, `yes`; `1.0`, `1`."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split()).strip(WHITESPACE)
    if _NUMBER.fullmatch(text):
        return text if _LONG_CODE.fullmatch(text) else round_number(text)
    text = text.rstrip(".") or text
    return _SYNONYMS.get(text, text)


def round_number(text: str) -> str:
    """Round the text of a number to 15 digits. Any other text is returned as it is."""
    return f"{float(text) + 0:.15g}" if _NUMBER.fullmatch(text) else text


def factorize_cells(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's index in a list of texts, or -1 if it is missing. The list may have others."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        codes, distinct = cells.array.codes, cells.array.categories
    else:
        codes, distinct = pd.factorize(cells)
    return codes, (distinct if distinct.dtype == "str" else distinct.astype("str")).tolist()


def factorize_labels(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each cell's index among the sorted results of `normalize_label`. A missing cell is ""."""
    codes, texts = factorize_cells(cells)
    forms = ["", *map(normalize_label, texts)]
    counts = np.bincount(shifted := codes.astype(np.intp) + 1, minlength=len(forms))
    indices = {form: i for i, form in enumerate(sorted(set(compress(forms, counts))))}
    return np.array([indices.get(form, -1) for form in forms])[shifted], list(indices)


def count_labels(cells: pd.Series) -> dict[str, int]:
    """How many cells have each normalized label, the commonest first. A missing cell is ""."""
    codes, forms = factorize_labels(cells)
    pairs = zip(forms, np.bincount(codes).tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def normalize_labels(cells: pd.Series) -> pd.Series:
    """`normalize_label` of each cell, a missing one as the empty string."""
    codes, forms = factorize_labels(cells)
    return pd.Series(pd.array(forms, "str").take(codes), index=cells.index)


def parse_numeric(cells: pd.Series) -> np.ndarray:
    """Each cell as a number, an ISO date as days since 1970, and anything else as NaN."""
    if cells.dtype.kind in "iuf":
        return _cast_to_float(cells)
    if not isinstance(cells.dtype, pd.CategoricalDtype) and all(
        map(_NUMBER.fullmatch, get_leading_cells(cells))
    ):
        with suppress(ValueError):
            return _cast_to_float(cells)
    codes, texts = factorize_cells(cells)
    values = np.array([*(float(t) if _NUMBER.fullmatch(t) else np.nan for t in texts), np.nan])
    if indices := [index for index, text in enumerate(texts) if _YEAR_FIRST.fullmatch(text)]:
        dates = [texts[index] for index in indices]
        timestamps = pd.to_datetime(dates, format="ISO8601", utc=True, errors="coerce")
        elapsed = timestamps.tz_localize(None).to_numpy() - np.datetime64(0, "s")
        values[indices] = elapsed / np.timedelta64(1, "D")
    return np.where(np.isfinite(values), values, np.nan)[codes]


def _cast_to_float(cells: pd.Series) -> np.ndarray:
    values = (cells if cells.dtype.kind in "iuf" else cells.astype("float64[pyarrow]")).to_numpy(
        float, na_value=np.nan
    )
    return np.where(np.isinf(values), np.nan, values) if np.isinf(values).any() else values


def get_leading_cells(cells: pd.Series) -> list[str]:
    """Enough of a column to tell whether to try the fast path for plain numbers."""
    return [cell for cell in cells.array[:100].tolist() if isinstance(cell, str)]
