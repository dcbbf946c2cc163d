"""Compare people's identifiers as text, however long they are and whatever they look like."""

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.values import MISSING_VALUES


def normalize_identifiers(values: pd.Series, location: str) -> pd.Series:
    """Undo what a spreadsheet changes: case, spaces, leading zeros, separators and a final `.0`.

    Index files store digests of the results, so these rules are part of that file format.

    Raises:
        UserError: If an identifier is missing, or has lost digits.
    """
    forms = _normalize_text(values)
    is_grouped = forms.str.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.0+)?")
    forms = forms.mask(is_grouped, forms.str.replace(",", ""))
    forms = forms.str.replace(r"^0*(\d+?)([.,]0{1,2})?$", r"\1", regex=True)
    is_rounded = forms.str.fullmatch(r"\d([.,]\d+)?e\+\d+")
    if values.dtype.kind == "f":
        is_rounded |= values.abs() >= 2 ** (np.finfo(values.dtype.type).nmant + 1)
    problems = {"is empty": forms.isin(MISSING_VALUES), "was rounded as a number": is_rounded}
    for problem, is_invalid in problems.items():
        if is_invalid.any():
            raise UserError(
                f"{location}: {values.name!r} {problem} in {is_invalid.sum():,} row(s), first in "
                f"row {is_invalid.idxmax()}. Give every row its person's identifier, as text."
            )
    return forms


def encode_subjects(
    identifiers: pd.DataFrame, location: str, is_required: np.ndarray | bool = True
) -> np.ndarray:
    """Return an integer for each row, which is equal where all its `identifiers` are.

    A row for which `is_required` is false may lack them, and then counts as a separate person.
    """
    is_known = np.full(len(identifiers), is_required)
    optional = identifiers[~is_known]
    is_missing = [_normalize_text(values).isin(MISSING_VALUES) for _, values in optional.items()]
    is_known[~is_known] = ~np.any(is_missing, axis=0)
    forms = [normalize_identifiers(values, location) for _, values in identifiers[is_known].items()]
    subject_ids = len(identifiers) + np.arange(len(identifiers))
    subject_ids[is_known] = pd.MultiIndex.from_arrays(forms).factorize()[0]
    return subject_ids


def _normalize_text(values: pd.Series) -> pd.Series:
    """Return `values` in lower case, without whitespace or a spreadsheet's leading apostrophe."""
    texts = values.astype("str").fillna("")
    return texts.str.normalize("NFKC").str.casefold().str.replace(r"\s+|^'", "", regex=True)
