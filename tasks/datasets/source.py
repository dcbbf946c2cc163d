"""The result of a data set loader, and the download cache of the named data sets."""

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
    """A table, with the default roles of its columns, which a study's `data` keys override.

    A function that `data.dataset` names may return one.

    Args:
        name: The data set's name in messages and reports.
        table: The rows, with their input, target and sensitive columns.
        target: The default for `data.target`.
        positive: The default for `data.positive`. It applies only to this `target`.
        sensitive: The default for `data.sensitive`.
        declared: The columns whose bounds or categories are known without reading the rows.
        test_row_count: The number of rows at the end of `table` that are its test split. With 0,
            the study draws its own.
        pretrain_row_count: The number of rows just before the test split that are public images for
            pretraining.
        is_public: Whether the rows are published, so that none needs protection.
        image_column: The column of image paths, if the rows are images.
        original: The user's DataFrame before normalization. fairveil sets it.
        nominal: The columns whose numbers are categories.
        inferred: The parser options that were inferred from a file. fairveil sets it.
        skipped_row_message: The error under ε, if a file's row that has content is not in `table`.
            fairveil sets it.
    """

    name: str
    table: pd.DataFrame
    target: str | None = None
    positive: Label | None = None
    sensitive: str | None = None
    declared: tuple[Column, ...] = ()
    test_row_count: int = 0
    pretrain_row_count: int = 0
    is_public: bool = False
    image_column: str | None = None
    original: pd.DataFrame | None = None
    nominal: tuple[str, ...] = ()
    inferred: dict[str, Any] = field(default_factory=dict)
    skipped_row_message: str = ""


def get_data_directory() -> Path:
    """Return the directory of the named data sets: `FAIRVEIL_DATA`, or else the user's cache."""
    return Path(os.environ.get("FAIRVEIL_DATA") or platformdirs.user_cache_dir("fairveil"))


def fetch_file(name: str, url: str, sha256: str) -> Path:
    """Download a file into the data directory, unless it is there with the expected hash.

    Args:
        name: The file's path, relative to the data directory.
        url: The address to download it from.
        sha256: The expected SHA-256 digest, in hexadecimal.

    Returns:
        The file's path.

    Raises:
        UserError: If there is no valid copy, and none can be downloaded.
    """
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
