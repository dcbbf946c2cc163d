"""Label a row's columns with their values, as in `age = 39`."""

import numpy as np

from fairveil.models.preprocessing.schema import CategoricalColumn, Column, NumericColumn, Schema

# The digits of a number, relative to its segment's width. float32 features determine about five.
REAL_DIGIT_COUNT, SYNTHETIC_DIGIT_COUNT = 5, 3


def format_value_label(name: str, value: str | None) -> str:
    """Return the label of the column `name`, whose `value` is None if it is missing."""
    return f"{name} is missing" if value is None else f"{name} = {value.removesuffix('T00:00:00')}"


def format_amount(amount: float, digit_count: int = 4) -> str:
    """Format `amount` to `digit_count` significant digits, or all those before the point."""
    is_whole = 10 ** (digit_count - 1) <= abs(amount) < 1e12
    return f"{amount:,.0f}" if is_whole else f"{amount:z.{digit_count}g}"


def decode_value_labels(
    schema: Schema, features: np.ndarray, *, is_synthetic: bool = False
) -> list[str]:
    """Return each column's label for one encoded row. A number is clipped to its bounds."""
    digit_count = SYNTHETIC_DIGIT_COUNT if is_synthetic else REAL_DIGIT_COUNT
    return [
        format_value_label(column.name, _decode_value(column, block, digit_count))
        for column, block in zip(schema.columns, schema.split_by_column(features), strict=True)
    ]


def _decode_value(column: Column, block: np.ndarray, digit_count: int) -> str | None:
    if isinstance(column, CategoricalColumn):
        if not block.any():
            return "(another value)"
        pools = (f"one of {', '.join(pool)}" for pool in column.pools)
        return [*column.categories, *pools][block.argmax()] or None
    indicators = block[column.segment_count :]
    if not indicators.any():
        return _decode_number(column, block[: column.segment_count], digit_count)
    missing = [None] if column.flag_missing else []
    return [*missing, *(f"{code:.15g}" for code in column.codes), *column.words][
        indicators.argmax()
    ]


def _decode_number(column: NumericColumn, hats: np.ndarray, digit_count: int) -> str:
    edge_ids = np.arange(len(hats) + 1)
    position = hats @ edge_ids[1:]
    width = np.diff(column.edges)[min(int(position), len(hats) - 1)]
    decimal_count = digit_count - 1 - int(np.floor(np.log10(width)))
    number = round(np.interp(position, edge_ids, column.edges), decimal_count)
    return f"{number + 0.0:.10g}"
