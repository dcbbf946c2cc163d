"""Load the table of a `data` section: a file, a DataFrame, a named data set or a plug-in."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from fairveil.core.errors import UserError, suggest_name
from fairveil.core.parsing.columns import find_column, find_columns
from fairveil.core.parsing.non_records import NOTE
from fairveil.core.parsing.normalization import convert_to_pandas, normalize_frame
from fairveil.core.parsing.values import normalize_label
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.datasets.adult import load_adult
from fairveil.tasks.datasets.fairface import TARGET as FAIRFACE_TARGET
from fairveil.tasks.datasets.fairface import load_fairface
from fairveil.tasks.datasets.german import load_german
from fairveil.tasks.datasets.source import DatasetSource
from fairveil.tasks.datasets.synthetic import load_synthetic
from fairveil.tasks.expressions import list_expression_columns
from fairveil.tasks.io.column_settings import list_study_settings
from fairveil.tasks.io.tables import TableFile, read_table_file, resolve_image_paths
from fairveil.tasks.plugins import PluginLoader, is_import_path

DATASETS: dict[str, Callable[[], DatasetSource]] = {
    "adult": load_adult,
    "fairface": load_fairface,
    "german": load_german,
    "synthetic": load_synthetic,
}
_FRAME_NAMES = {"path": "DataFrame", "test_path": "the test DataFrame"}


def load_source(
    data: DataConfig,
    plugins: PluginLoader | None = None,
    frames: Mapping[str, pd.DataFrame] | None = None,
) -> DatasetSource:
    """Load the table that the `data` section names, with its default column roles.

    `plugins` imports a data set that is named by an import path. `frames` holds the table for each
    of the keys `path` and `test_path` whose value is `IN_MEMORY_PATH`.
    """
    if data.path:
        return _load_user_tables(data, data.path, frames or {})
    if is_import_path(data.dataset):
        return _load_plugin(str(data.dataset), data, plugins or PluginLoader())
    name = normalize_label(data.dataset)
    if name not in DATASETS:
        raise UserError(
            f"data.dataset: {name!r} is unknown. {suggest_name(name, DATASETS)} A data set of your "
            "own is named as package.module:function."
        )
    load, target = DATASETS[name], normalize_label(data.target or FAIRFACE_TARGET)
    if load is load_fairface and data.task == "multiclass" and target == FAIRFACE_TARGET:
        load = partial(load_fairface, keeps_age_bands=True)
    return replace(load(), is_public=True)


def _load_user_tables(
    data: DataConfig, path: Path, frames: Mapping[str, pd.DataFrame]
) -> DatasetSource:
    """Concatenate the tables of `data.path`, `data.pretrain_path` and `data.test_path`.

    Each row keeps its number in its own file, so the result's index may have duplicates.
    """
    original = frames.get("path") if path == IN_MEMORY_PATH else None
    name = path.name if original is None else _FRAME_NAMES["path"]
    file, row_counts = _load_table(data, "path", frames), {"pretrain_path": 0, "test_path": 0}
    table, inferred, message = file.table, file.inferred, file.describe_skipped_row(name)
    if isinstance(data.missing_values, dict):
        find_columns(table.columns, data.missing_values, f"{name}, data.missing_values")
    for key in filter(partial(getattr, data), row_counts):
        other_file, other_path = _load_table(data, key, frames), getattr(data, key)
        inferred = dict(item for item in inferred.items() if item in other_file.inferred.items())
        message = message or other_file.describe_skipped_row(other_path.name)
        names = find_columns(other_file.table.columns, table.columns, f"data.{key}, {other_path}")
        other = other_file.table[names].set_axis(table.columns, axis=1)
        row_counts[key] = len(other)
        # A column that has another type or other categories in each table is compared as text.
        as_text = {column: "str" for column in table if table[column].dtype != other[column].dtype}
        table = pd.concat([table.astype(as_text), other.astype(as_text)])
    image_column = data.images and find_column(table.columns, data.images, name)
    return DatasetSource(
        name,
        table,
        test_row_count=row_counts["test_path"],
        pretrain_row_count=row_counts["pretrain_path"],
        image_column=image_column,
        original=original,
        nominal=file.nominal,
        inferred=inferred,
        skipped_row_message=message,
    )


def _load_table(data: DataConfig, key: str, frames: Mapping[str, pd.DataFrame]) -> TableFile:
    """Load and normalize the file or DataFrame that `data` names under `key`, such as `path`."""
    path = getattr(data, key)
    if path != IN_MEMORY_PATH:
        expected = list_expression_columns(data.target, data.sensitive, data.images)
        file = read_table_file(
            path,
            data,
            _create_column_filter(data),
            expected=expected,
            settings=list_study_settings(data),
        )
        if data.drop_incomplete and not (data.images or data.time_column):  # a row must have those
            file = _restore_skipped_rows(file)
    elif key in frames:
        table = normalize_frame(
            frames[key],
            _FRAME_NAMES[key],
            data,
            _create_column_filter(data),
            list_study_settings(data),
        )
        file = TableFile(table, table.index, {})
    else:
        raise UserError(
            f"data.{key} was a DataFrame, which fairveil does not store. Pass it again with this "
            f"study to `fairveil.run`, or add data.{key}=FILE."
        )
    if data.images:
        column = find_column(file.table.columns, data.images, f"{path.name}, data.images")
        file.table[column] = resolve_image_paths(file.table[column], path)
    return file


def _restore_skipped_rows(file: TableFile) -> TableFile:
    """Insert missing values for each skipped row except notes, so that the split counts it."""
    notes = {number: cause for number, cause in file.skipped.items() if cause == NOTE}
    if not (row_numbers := sorted(file.skipped.keys() - notes.keys())):
        return file
    return replace(
        file, table=file.table.reindex(file.table.index.union(row_numbers)), skipped=notes
    )


def _load_plugin(path: str, data: DataConfig, plugins: PluginLoader) -> DatasetSource:
    """Call the function at the import path `path`, and normalize the table that it returns."""
    load = plugins.load(path, "data.dataset")
    try:
        source = convert_to_pandas(load())
    except Exception as error:
        raise UserError(f"data.dataset: {path} raised {error!r}.") from error
    if isinstance(source, pd.DataFrame):
        source = DatasetSource(path, source)
    if not isinstance(source, DatasetSource):
        raise UserError(
            f"data.dataset: {path} returned a {type(source).__name__}. It must return a DataFrame "
            "or a fairveil.DatasetSource."
        )
    table = normalize_frame(
        source.table, source.name, data, _create_column_filter(data), list_study_settings(data)
    )
    return replace(source, table=table, original=source.table)


def _create_column_filter(data: DataConfig) -> Callable[[str], bool]:
    """Return a predicate on column names that is true for the columns to normalize.

    Dropped columns and people's identifiers stay as they are written.
    """
    excluded = set(map(normalize_label, [*data.drop, *data.subject_id]))
    return lambda name: normalize_label(name) not in excluded
