"""What a data set loader returns, and where the files of named data sets are cached."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import platformdirs

from fairveil.core.errors import UserError
from fairveil.core.settings import Label
from fairveil.models.preprocessing.schema import Column


@dataclass(frozen=True)
class DatasetSource:
    """A table, with the default roles of its columns, which a study's `data` keys override."""

    name: str
    table: pd.DataFrame
    target: str | None = None
    positive: Label | None = None
    sensitive: str | None = None
    declared: tuple[Column, ...] = ()
    test_row_count: int = 0  # the number of rows at the table's end that are its test split
    pretrain_row_count: int = 0  # of public images, just before the test split
    is_public: bool = False  # none of its rows needs protection
    image_column: str | None = None  # the column of paths, where the rows are images
    original: pd.DataFrame | None = None  # set by fairveil: a DataFrame before normalization
    nominal: tuple[str, ...] = ()  # the columns whose numbers are categories
    inferred: dict[str, Any] = field(default_factory=dict)  # set by fairveil: see `TableFile`


def get_data_directory() -> Path:
    return Path(os.environ.get("FAIRVEIL_DATA") or platformdirs.user_cache_dir("fairveil"))


def fetch_file(name: str, url: str, sha256: str) -> Path:
    """The file `name` under the data directory, downloaded unless it has that hash."""
    import pooch  # slow to import

    path = get_data_directory() / name
    try:
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} is missing or is not the published file, and {url} could not be downloaded "
            f"({error}). Put a copy there, or point FAIRVEIL_DATA at a directory that holds {name}."
        ) from None
    return path
