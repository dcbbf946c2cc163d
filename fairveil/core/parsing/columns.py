"""Look up columns by name, without regard to letter case or spacing."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from fairveil.core.errors import UserError, format_names, suggest_name
from fairveil.core.parsing.values import normalize_label


def find_columns(columns: Iterable[str], names: Iterable[str], location: str) -> list[str]:
    """Return each of `names` as `columns` spells it.

    Raises:
        UserError: If a name matches no column. The message starts with `location`.
    """
    spellings = {normalize_label(column): column for column in columns}

    def get_spelling(name: str) -> str:
        if (key := normalize_label(name)) not in spellings:
            raise UserError(
                f"{location}: no column {name!r}. {suggest_name(name, spellings.values())}"
            )
        return spellings[key]

    return list(map(get_spelling, names))


def find_column(columns: Iterable[str], name: str, location: str) -> str:
    """Return `name` as `columns` spells it, or raise the `UserError` of `find_columns`."""
    return find_columns(columns, [name], location)[0]


def select_columns(table: pd.DataFrame, names: Iterable[str], location: str) -> list[pd.Series]:
    """Return the columns `names` of `table`, or raise the `UserError` of `find_columns`."""
    return [table[column] for column in find_columns(table.columns, names, location)]


def validate_column_names(names: Iterable[str], location: str) -> None:
    """Raise `UserError` if two of `names` differ at most in letter case or spacing."""
    counts = Counter(map(normalize_label, names))
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise UserError(
            f"{location}: several columns are called {format_names(duplicates)}. Rename them."
        )
