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
    text = values.astype("str").fillna("")
    forms = text.str.normalize("NFKC").str.casefold().str.replace(r"\s+|^'", "", regex=True)
    is_grouped = forms.str.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.0+)?")
    forms = forms.mask(is_grouped, forms[is_grouped].str.replace(",", ""))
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

    A row for which `is_required` is false may lack them, and is then a person of its own.
    """
    is_blank = identifiers.isna() | identifiers.astype("str").isin(MISSING_VALUES)
    is_known = is_required | ~is_blank.any(axis=1).to_numpy()
    forms = [normalize_identifiers(values, location) for _, values in identifiers[is_known].items()]
    subject_ids = len(identifiers) + np.arange(len(identifiers))
    subject_ids[is_known] = pd.MultiIndex.from_arrays(forms).factorize()[0]
    return subject_ids
