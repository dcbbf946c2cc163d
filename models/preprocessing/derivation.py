"""Derive a schema from the training rows, without privacy."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from fairveil.core.parsing.values import count_labels, factorize_labels, parse_numeric
from fairveil.core.system.threads import map_in_threads
from fairveil.models.preprocessing.codes import find_codes
from fairveil.models.preprocessing.knots import (
    count_sorted_values,
    list_quantile_knots,
    select_knots,
)
from fairveil.models.preprocessing.pools import MIN_POOLED_COUNT, add_pools
from fairveil.models.preprocessing.schema import CategoricalColumn, Column, NumericColumn, Schema

MAX_CATEGORY_COUNT = 32
MIN_CATEGORY_SIZE = 5
MIN_CATEGORY_FRACTION = 0.002
MAX_WORD_COUNT = 8  # the most words that a numeric column may have besides its numbers
MAX_KNOT_ROW_COUNT, MAX_POOL_ROW_COUNT = 40_000, 200_000
# The largest magnitude of a bound or a knot. Its inverse is the smallest nonzero one.
MAX_MAGNITUDE = 1e150
_LETTER_CODE = re.compile(r"[a-z]\d+(\.\d+)?|\d+[a-z]\d+")


def count_letter_codes(counts: Mapping[str, int]) -> int:
    """Count the rows with a label such as `v58`, from the `counts` of normalized labels.

    Such labels show that a column's numbers are codes too.
    """
    return sum(n for form, n in counts.items() if _LETTER_CODE.fullmatch(form))


def is_row_identifier(values: pd.Series) -> bool:
    """Return whether `values` are unique integers that look like identifiers.

    They do if their range is so narrow that amounts would repeat, or if all have the same length of
    more than seven digits.
    """
    if len(values) < 20 or values.dtype.kind == "f":
        return False
    if len(set(values.array[:200].tolist())) < min(200, len(values)) or not values.is_unique:
        return False
    values = values.astype("str")
    if not values.str.isdigit().all():
        return False
    expected_repeats = len(values) ** 2 / (2 * np.ptp(parse_numeric(values)) + 1)
    lengths = values.str.len()
    return bool(expected_repeats > 7 or lengths.min() == lengths.max() > 7)


def derive_schema(
    table: pd.DataFrame,
    labels: np.ndarray,
    declared: Sequence[Column] = (),
    nominal: Collection[str] = (),
    segment_count: int | None = None,
    subject_ids: np.ndarray | None = None,
) -> Schema:
    """Keep the `declared` columns, and derive the others from the training rows in `table`.

    The numbers in `nominal` columns are categories. A column that gives no feature (a constant, an
    identifier, free text) is left out. A numeric one without declared knots gets `segment_count`
    quantile segments, or else the knots that help to predict `labels`, which are numbers or are
    one-hot [row, class]. With `subject_ids`, a value is common if enough people have it, however
    many rows each of them has.
    """
    declared_by_name = {column.name: column for column in declared}

    def resolve_column(values: pd.Series) -> Column | None:
        if column := declared_by_name.get(str(values.name)):
            return column
        is_nominal = values.name in nominal or is_row_identifier(values)
        if subject_ids is not None:
            pairs = pd.DataFrame({"person": subject_ids, "value": factorize_labels(values)[0]})
            values = values[~pairs.duplicated().to_numpy()]
        return _derive_column(values, is_nominal)

    all_values = [values for _, values in table.items()]
    derived = map_in_threads(resolve_column, all_values, row_count=len(table))
    columns = {
        name: column or CategoricalColumn(name=name, categories=())
        for name, column in zip(table.columns, derived, strict=True)
    }
    undeclared = [column for name, column in columns.items() if name not in declared_by_name]
    columns |= _pool_categories(table, labels, subject_ids, list(columns.values()), undeclared)
    columns = {name: column for name, column in columns.items() if column.feature_names}
    numeric = [c for c in columns.values() if isinstance(c, NumericColumn) and not c.knots]
    if numeric and segment_count != 1:
        indices = _sample_indices(len(table), MAX_KNOT_ROW_COUNT)
        sample, schema = table.iloc[indices], Schema(columns=tuple(columns.values()))
        features = schema.encode(sample, "the table", order="F")
        numbers = [_limit_magnitudes(column.parse(sample[column.name])[0]) for column in numeric]
        if segment_count:
            numeric = list(map(partial(_add_quantile_knots, segment_count), numeric, numbers))
        else:
            numeric = select_knots(numeric, numbers, _compute_residuals(features, labels[indices]))
        columns |= {column.name: column for column in numeric}
    return Schema(columns=tuple(columns.values()))


def _pool_categories(
    table: pd.DataFrame,
    labels: np.ndarray,
    subject_ids: np.ndarray | None,
    columns: Sequence[Column],
    undeclared: Sequence[Column],
) -> dict[str, Column]:
    """Add pools to the `undeclared` columns that have many unlisted categories.

    Returns those columns by name.
    """
    categorical = [column for column in undeclared if isinstance(column, CategoricalColumn)]
    if not categorical:
        return {}
    indices = np.sort(_sample_indices(len(table), MAX_POOL_ROW_COUNT))
    candidates = [
        column
        for column in categorical
        if np.sum(table[column.name].iloc[indices].value_counts() >= MIN_CATEGORY_SIZE)
        >= len(column.categories) + MIN_POOLED_COUNT
    ]
    if not candidates:
        return {}
    if labels.ndim > 1:  # a pool orders its categories by one effect: that on the largest class
        labels = labels[:, labels.sum(axis=0).argmax()]
    sample, residuals = table.iloc[indices], labels[indices].astype(float)
    if encoded := tuple(column for column in columns if column.feature_names):
        features = Schema(columns=encoded).encode(sample, "the table", order="F")
        residuals = _compute_residuals(features, labels[indices])
    people = None if subject_ids is None else subject_ids[indices]
    return {
        column.name: add_pools(column, sample[column.name], residuals, people, MIN_CATEGORY_SIZE)
        for column in candidates
    }


def _sample_indices(row_count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` row indices, in a random order that is the same in every call."""
    return np.random.default_rng(0).permutation(row_count)[:max_count]


def _limit_magnitudes(values: np.ndarray) -> np.ndarray:
    """Clip huge `values` and set tiny ones to zero.

    A segment between any two of the results then has a finite width and a finite slope.
    """
    limited = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    limited[np.abs(limited) < 1 / MAX_MAGNITUDE] = 0
    return limited


def _add_quantile_knots(
    segment_count: int, column: NumericColumn, values: np.ndarray
) -> NumericColumn:
    """Return `column` with knots at the quantiles that cut `values` into `segment_count` parts."""
    inner = values[(values > column.low) & (values < column.high)]
    levels = np.arange(1, segment_count) / segment_count
    return column.with_knots(list_quantile_knots(inner, levels) if len(inner) else [])


def _compute_residuals(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the residuals of a ridge regression of `labels` on `features`.

    It solves the smaller of the primal and the dual system, and centers `features` in place.
    """
    x, y = np.subtract(features, features.mean(axis=0), out=features), labels - labels.mean(axis=0)
    if len(x) < x.shape[1]:
        return np.linalg.solve(x @ x.T + np.eye(len(x)), y)
    weights = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), (y.T.astype(x.dtype) @ x).T)
    return y - x @ weights.astype(x.dtype)


def _derive_column(values: pd.Series, is_nominal: bool) -> Column | None:
    """Return the numeric or categorical encoding of `values`, or None if it has no feature."""
    min_count = max(MIN_CATEGORY_SIZE, MIN_CATEGORY_FRACTION * len(values))
    if not is_nominal and (column := _derive_numeric_column(values, min_count)):
        return column
    counts = count_labels(values).items()
    categories = [form for form, count in counts if min_count <= count < len(values)]
    if not categories:
        return None
    return CategoricalColumn(
        name=values.name, categories=tuple(sorted(categories[:MAX_CATEGORY_COUNT]))
    )


def _derive_numeric_column(values: pd.Series, min_count: float) -> NumericColumn | None:
    """Return the numeric encoding of `values`, or None if they are text or are constant.

    A code, a word or the missing value gets an indicator if at least `min_count` rows have it.
    """
    numbers = parse_numeric(values)
    if (is_absent := np.isnan(numbers)).all():
        return None
    present, text_counts = np.sort(numbers[~is_absent]), dict[str, int]()
    if is_absent.any():
        text_counts = count_labels(values[is_absent])
    missing_count = text_counts.pop("", 0)
    words = [w for w, count in list(text_counts.items())[:MAX_WORD_COUNT] if count >= min_count]
    text_count = sum(text_counts.values())
    distinct, counts = count_sorted_values(present)
    # A column of mostly numbers is numeric, so that a typing error is reported and does not become
    # a category.
    is_numeric = len(present) > 9 * text_count or (
        len(present) > 9 * (text_count - sum(text_counts[word] for word in words))
        and len(distinct) > MAX_CATEGORY_COUNT
    )
    if not is_numeric or count_letter_codes(text_counts) >= min_count:
        return None
    codes = find_codes(distinct, counts, min_count)
    amounts = _limit_magnitudes(present[~np.isin(present, codes)] if len(codes) else present)
    for tail in (0.005, 0):
        low, fill, high = np.quantile(amounts, [tail, 0.5, 1 - tail])
        if low < high:
            return NumericColumn(
                name=values.name,
                low=low,
                high=high,
                fill=fill,
                flag_missing=missing_count >= min_count,
                codes=tuple(codes),
                words=tuple(sorted(words)),
            )
    return None
