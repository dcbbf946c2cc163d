"""Detect columns of new rows that are empty, misspelled or in other units."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fairveil.core.parsing.columns import select_columns
from fairveil.models.preprocessing.schema import CategoricalColumn, NumericColumn, Schema

SHIFT_MARGIN = 0.2  # a fraction of the rows
# The allowed fraction of missing or unknown values, if the training rows' fraction is not known.
UNRECORDED_FRACTION = 0.5
MAX_MEAN_RATIO = 4
# By Chernoff's bound, rows like the training rows then raise a warning with a probability under
# 1e-5.
MIN_LOG_EVIDENCE = 12
MIN_SPAN, MIN_DISTINCT_COUNT = 0.012, 20  # a unit that is 100 times larger leaves a span of 0.01


def detect_distribution_shift(
    schema: Schema, table: pd.DataFrame, features: np.ndarray, means: np.ndarray, mean_error: float
) -> Iterator[str]:
    """Yield a warning for each column of `table` that differs greatly from the training rows.

    `features` is the encoded `table`. `means` has each feature's mean over the training rows, to
    within `mean_error`. A `mean_error` of 1 marks the means as unknown.
    """
    if not (len(table) and schema.columns):
        return
    margin = SHIFT_MARGIN + 1 / len(table)
    for column, values, block, expected in zip(
        schema.columns,
        select_columns(table, schema.column_names, "the table"),
        schema.split_by_column(features),
        schema.split_by_column(means),
        strict=True,
    ):
        missing_fraction, index = values.isna().mean(), column.missing_index
        is_known = mean_error < 1
        allowed = (
            expected[index] + mean_error if is_known and index is not None else UNRECORDED_FRACTION
        )
        if missing_fraction > allowed + margin:
            yield f"{missing_fraction:.0%} of {column.name!r} is empty. Check that column."
        elif isinstance(column, CategoricalColumn):
            unknown_fraction = np.mean(column.find_indices(values) < 0)
            allowed = 1 - expected.sum() + mean_error * len(expected) ** 0.5
            if (
                unknown_fraction
                > min(allowed, max(UNRECORDED_FRACTION, 1 - expected.sum())) + margin
            ):
                hint = "Check its spelling."
                if not mean_error and 1 - expected.sum() > SHIFT_MARGIN:
                    hint = "Many of its values were too rare in the training rows to become one."
                yield (
                    f"{unknown_fraction:.0%} of {column.name!r} is of no category that the model "
                    f"knows. {hint}"
                )
        elif message := _describe_numeric_shift(
            column,
            values,
            np.einsum("rf,f->r", block, column.scaled_edges.astype(block.dtype)),
            expected @ column.scaled_edges,
            min(1, mean_error * float(np.linalg.norm(column.scaled_edges))),
            margin,
        ):
            yield message


def _describe_numeric_shift(
    column: NumericColumn,
    values: pd.Series,
    scaled: np.ndarray,
    mean: float,
    error: float,
    margin: float,
) -> str:
    """Return a warning if the column's `values` differ greatly from the training rows, or else "".

    Args:
        column: The column's encoding.
        values: The column in the new rows.
        scaled: Each of `values`, scaled from the column's bounds to [0, 1].
        mean: The mean of the training rows on that scale.
        error: The largest error of `mean`. 1 marks `mean` as unknown.
        margin: The fraction of the rows that may be out of bounds, beyond the expected fraction.
    """

    def format_warning(problem: str) -> str:
        return f"{column.name!r} {problem}. Check its units."

    bounds, actual = f"({column.low:g} to {column.high:g})", float(scaled.mean(dtype=float))
    low, high = max(mean - error, 0), min(mean + error, 1)
    span = column.high - column.low
    if (
        actual > MAX_MEAN_RATIO * high
        or MAX_MEAN_RATIO * actual < low
        or MAX_MEAN_RATIO * (1 - actual) < 1 - high
    ):
        from scipy.special import rel_entr  # slow to import

        nearest = np.clip(actual, low, high)
        divergence = rel_entr(actual, nearest) + rel_entr(1 - actual, 1 - nearest)
        if len(scaled) * divergence > MIN_LOG_EVIDENCE:
            numbers, _ = column.parse(values)
            if np.isnan(numbers).all():
                return f"{column.name!r} has only missing values and codes. Check that column."
            return format_warning(
                f"averages {np.nanmean(numbers):.4g}, and the training rows averaged "
                f"{column.low + mean * span:.4g}"
            )
    if np.mean((scaled == 0) | (scaled == 1)) > margin:  # only then is the column parsed again
        numbers, _ = column.parse(values)
        for is_beyond, fraction in [
            (numbers > column.high, mean),
            (numbers < column.low, 1 - mean),
        ]:
            if is_beyond.mean() > min(fraction + error, UNRECORDED_FRACTION) + margin:
                return format_warning(
                    f"is beyond the model's bounds {bounds} in {is_beyond.mean():.0%} of the rows"
                )
    is_narrow = np.ptp(scaled) < MIN_SPAN and (error >= 1 or abs(actual - mean) > 2 * MIN_SPAN)
    if is_narrow and values.nunique() >= MIN_DISTINCT_COUNT:
        return format_warning(f"spans only {np.ptp(scaled):.2%} of the model's bounds {bounds}")
    return ""
