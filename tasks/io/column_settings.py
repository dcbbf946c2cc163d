"""List the settings that the reader must check against a column of percentages."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from fairveil.core.parsing.percentages import ColumnSetting, list_schema_settings
from fairveil.models.preprocessing.schema import NumericColumn, Schema
from fairveil.tasks.config import DataConfig, list_group_mappings
from fairveil.tasks.expressions import THRESHOLD_PATTERN, list_expression_columns


def list_study_settings(data: DataConfig) -> list[ColumnSetting]:
    """Return the bounds, categories, thresholds and groups of the section `data`."""
    return [
        *list_schema_settings(data.bounds, data.categories),
        *list_thresholds(data.target, data.sensitive, data.baseline_prediction),
        *list_group_settings(data.sensitive, data.groups),
    ]


def list_thresholds(*expressions: str | Sequence[str] | None) -> list[ColumnSetting]:
    """Return a setting for each threshold, such as `rate > 10`, in `expressions`."""
    return [
        ColumnSetting(match[1], f"the threshold {match[0]!r}", [match[3]], is_threshold=True)
        for match in map(THRESHOLD_PATTERN.fullmatch, list_expression_columns(*expressions))
        if match
    ]


def list_group_settings(
    sensitive: str | Sequence[str] | None, groups: Mapping[str, Any]
) -> list[ColumnSetting]:
    """Return a setting with the values that `groups` lists, for each column of `sensitive`."""
    values = [v for mapping in list_group_mappings(groups) for v in chain(*mapping.values())]
    return [ColumnSetting(name, "groups", values) for name in list_expression_columns(sensitive)]


def list_input_settings(schema: Schema, key: str, min_bound: float = 0) -> list[ColumnSetting]:
    """Return the bounds of each numeric input that exceed `min_bound` in magnitude."""
    return [
        ColumnSetting(column.name, key, (column.low, column.high), is_range=True)
        for column in schema.columns
        if isinstance(column, NumericColumn) and max(-column.low, column.high) > min_bound
    ]
