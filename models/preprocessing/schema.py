"""The schema: which columns a model reads, and how each becomes features in [0, 1]."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from fairveil.core.errors import UserError, select_hint
from fairveil.core.parsing.columns import find_columns, select_columns
from fairveil.core.parsing.values import (
    factorize_labels,
    factorize_values,
    normalize_label,
    parse_numeric,
    round_number,
)
from fairveil.core.settings import create_optional_field
from fairveil.core.system.threads import map_in_threads
from fairveil.models.config import MAX_DECLARED_SEGMENT_COUNT
from fairveil.models.target import BINARY_TARGET, AmountHint, Target, TargetHint

_TRANSPOSE_ROW_COUNT = 512  # the rows of a block that fits in the CPU's cache


class NumericColumn(BaseModel, frozen=True, extra="forbid"):
    """A number or a date, clipped to its bounds, in a piecewise-linear basis.

    Each knot, and then `high`, has a hat feature that is 1 there and falls to 0 at the neighboring
    edges. Indicator features follow: one for a missing value if `flag_missing` is set, and one for
    each code and word. With knots, a row that sets an indicator sets no other feature. Any other
    row without a number counts as `fill`.
    """

    name: str
    low: float
    high: float
    fill: float
    flag_missing: bool = False
    knots: tuple[float, ...] = create_optional_field(())
    # Numbers such as 9999 that are not amounts.
    codes: tuple[float, ...] = create_optional_field(())
    words: tuple[str, ...] = create_optional_field(())
    # Whether other text counts as missing, and is not refused.
    accepts_text: bool = create_optional_field(False)

    @property
    def edges(self) -> tuple[float, ...]:
        return self.low, *self.knots, self.high

    @property
    def segment_count(self) -> int:
        return len(self.knots) + 1

    @property
    def feature_names(self) -> list[str]:
        hats = (
            [f"{self.name} near {edge:g}" for edge in self.edges[1:]] if self.knots else [self.name]
        )
        special = ["missing"] if self.flag_missing else []
        special += [*(f"{code:g}" for code in self.codes), *self.words]
        return hats + [f"{self.name} is {value}" for value in special]

    @property
    def missing_index(self) -> int | None:
        """The index of the feature that marks a missing value, or None if there is none."""
        return self.segment_count if self.flag_missing else None

    @property
    def max_squared_norm(self) -> int:
        """An upper bound on the sum of squares of this column's features in any row."""
        return 1 + (not self.knots and len(self.feature_names) > 1)

    @property
    def scaled_edges(self) -> np.ndarray:
        """The weights whose dot product with the features is the number, scaled to [0, 1]."""
        scaled = (np.array(self.edges[1:]) - self.low) / (self.high - self.low)
        return np.pad(scaled, (0, len(self.feature_names) - len(scaled)))

    def with_knots(self, knots: Iterable[float]) -> Self:
        """Return a copy whose knots are the distinct `knots` strictly within its bounds."""
        inner = sorted({float(knot) for knot in knots if self.low < knot < self.high})
        return self.model_copy(update={"knots": tuple(inner)})

    def parse(self, values: pd.Series) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return each row's amount, or NaN if it has none, and a mask for each indicator.

        Raises:
            UserError: If a value is unknown text, and `accepts_text` is false.
        """
        numbers = parse_numeric(values)
        is_absent, indicators = np.isnan(numbers), [numbers == code for code in self.codes]
        if self.words:
            ids, forms = factorize_labels(values.where(is_absent))
            indicators += [np.array([f == word for f in forms], bool)[ids] for word in self.words]
        is_missing = is_absent
        if indicators:
            is_special = np.logical_or.reduce(indicators)
            numbers, is_missing = np.where(is_special, np.nan, numbers), is_absent & ~is_special
        if not self.accepts_text and is_missing.any():
            _reject_text(values[is_missing])
        return numbers, ([is_missing, *indicators] if self.flag_missing else indicators)

    def encode(self, values: pd.Series, out: np.ndarray) -> None:
        """Write the features of `values` to `out`, which is float32 [feature, row]."""
        numbers, indicators = self.parse(values)
        numbers = np.where(np.isnan(numbers), self.fill, numbers)
        numbers.clip(self.low, self.high, out=numbers)
        hats = out[: self.segment_count]
        if indicators:
            out[self.segment_count :] = indicators
        if not self.knots:
            numbers -= self.low
            np.divide(numbers, self.high - self.low, out=hats[0], casting="same_kind")
            return
        indices = np.arange(len(self.edges), dtype=np.float32)
        positions = np.interp(numbers, self.edges, indices).astype(np.float32)
        for indicator in indicators:
            positions[indicator] = 0
        for hat, index in zip(hats, indices[1:], strict=True):
            np.maximum(1 - np.abs(positions - index), 0, out=hat)

    def find_out_of_domain(self, values: pd.Series) -> np.ndarray:
        """Return a mask of the `values` that are beyond the bounds and are not codes."""
        numbers = parse_numeric(values)
        return ((numbers < self.low) | (numbers > self.high)) & ~np.isin(numbers, self.codes)


class ScoreColumn(NumericColumn, frozen=True):
    """Another model's probability of a label or a class, or its amount, which no row may lack.

    An amount gets the target's range when the schema is fitted, so its feature is its fraction.
    """

    is_score: Literal[True]
    is_amount: bool = create_optional_field(False)

    def with_knots(self, knots: Iterable[float]) -> Self:
        """Return the column unchanged, since its one feature must be the score itself."""
        return self

    def parse(self, values: pd.Series) -> tuple[np.ndarray, list[np.ndarray]]:
        numbers = parse_numeric(values)
        is_valid = np.isfinite(numbers) if self.is_amount else (numbers >= 0) & (numbers <= 1)
        if len(invalid := values[~is_valid].astype("str").fillna("")):
            expected = "a predicted amount" if self.is_amount else "a score from 0 to 1"
            raise UserError(
                f"column {values.name!r} must hold {expected}, but row {invalid.index[0]} "
                f"has {str(invalid.iloc[0])!r}. Correct or remove that row."
            )
        return numbers, []


class CategoricalColumn(BaseModel, frozen=True, extra="forbid"):
    """A column with one feature for each category, and then one for each of `pools`.

    The category "" stands for a missing value. A value that is not listed sets no feature.
    """

    name: str
    categories: tuple[str, ...]
    # Each pool's categories share one feature.
    pools: tuple[tuple[str, ...], ...] = create_optional_field(())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled column. One from release 0.2 has no `pools`."""
        super().__setstate__(state | {"__dict__": {"pools": ()} | state["__dict__"]})

    @property
    def feature_names(self) -> list[str]:
        own = [f"{self.name} = {category or 'missing'}" for category in self.categories]
        return own + [f"{self.name} in pool {number + 1}" for number in range(len(self.pools))]

    @property
    def missing_index(self) -> int | None:
        return self.categories.index("") if "" in self.categories else None

    def find_indices(self, values: pd.Series) -> np.ndarray:
        """Return the index of each value's feature, or -1 if it has none."""
        codes, texts = factorize_values(values)
        members = [*zip(self.categories), *self.pools]
        indices = {category: index for index, pool in enumerate(members) for category in pool}
        # Formats 1 and 2 stored a long number rounded.
        table = [
            indices[form] if form in indices else indices.get(round_number(form), -1)
            for form in [*map(normalize_label, texts), ""]
        ]
        return np.array(table, np.min_scalar_type(-1 - len(members))).take(codes)

    def encode(self, values: pd.Series, out: np.ndarray) -> None:
        """Write the features of `values` to `out`, which is float32 [feature, row]."""
        indices = self.find_indices(values)
        np.equal(indices, np.arange(len(out), dtype=indices.dtype)[:, None], out=out)

    def find_out_of_domain(self, values: pd.Series) -> np.ndarray:
        """Return a mask of the non-missing `values` that have no feature."""
        return (self.find_indices(values) < 0) & values.notna().to_numpy()


Column = NumericColumn | ScoreColumn | CategoricalColumn


class Schema(BaseModel, frozen=True, extra="forbid"):
    """The columns that a model reads and the target that it predicts, with their encoding.

    Each row is encoded independently, so that no row influences another's features.
    """

    columns: tuple[Column, ...]
    target: Target = create_optional_field(BINARY_TARGET)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled schema. One from release 0.2 has no `target`."""
        super().__setstate__(state | {"__dict__": {"target": BINARY_TARGET} | state["__dict__"]})

    @property
    def feature_names(self) -> list[str]:
        return [feature for column in self.columns for feature in column.feature_names]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def feature_count(self) -> int:
        return len(self.feature_names)

    @property
    def max_squared_norm(self) -> int:
        """An upper bound on the sum of squares of any row's features."""
        return sum(c.max_squared_norm if isinstance(c, NumericColumn) else 1 for c in self.columns)

    @property
    def center(self) -> list[float]:
        """A substitute for each feature's mean, which is computed without reading any row."""
        return [1 / max(2, len(c.feature_names)) for c in self.columns for _ in c.feature_names]

    def build_ramp_basis(self) -> np.ndarray:
        """Return the matrix that converts each numeric column's hat features to ramp features.

        A ramp rises from 0 to 1 over one segment, and stays at 1 beyond it. Small weights on ramps
        give a smooth function, so this is the basis to regularize in.
        """
        basis = np.eye(self.feature_count)
        for column, indices in zip(
            self.columns, self.split_by_column(np.arange(len(basis))), strict=True
        ):
            if isinstance(column, NumericColumn):
                hats = indices[: column.segment_count]
                basis[np.ix_(hats, hats)] = np.tri(len(hats))
        return basis

    def split_by_column(self, features: np.ndarray) -> list[np.ndarray]:
        """Split `features` along the last axis into one view for each column."""
        ends = np.cumsum([len(column.feature_names) for column in self.columns])
        return np.split(features, ends[:-1], axis=-1)

    def encode(
        self, table: pd.DataFrame, source: str, order: Literal["C", "F"] = "C"
    ) -> np.ndarray:
        """Encode the rows of `table`, whose columns may be in any order, as [row, feature].

        The result is float32, with the NumPy memory layout `order`. "F" avoids a copy. `source`
        names the table in error messages.
        """
        features = np.empty((len(table), self.feature_count), np.float32, order="F")
        pairs = self._pair_columns(table, source)
        with _prefix_errors(source):
            map_in_threads(
                lambda pair, block: pair[0].encode(pair[1], block.T),
                pairs,
                self.split_by_column(features),
                row_count=len(table),
            )
        if order == "F":
            return features
        rows = np.empty(features.shape, np.float32)
        for start in range(0, len(rows), _TRANSPOSE_ROW_COUNT):
            batch = slice(start, start + _TRANSPOSE_ROW_COUNT)
            rows[batch] = features[batch]
        return rows

    def validate_table(self, table: pd.DataFrame, source: str) -> None:
        """Raise the `UserError` that `encode` would."""
        pairs = self._pair_columns(table, source)
        with _prefix_errors(source):
            for column, values in pairs:
                if isinstance(column, NumericColumn):
                    column.parse(values)

    def compute_out_of_domain_fractions(self, table: pd.DataFrame, source: str) -> dict[str, float]:
        """Return each column's fraction of values that are out of bounds or unknown categories."""
        pairs = self._pair_columns(table, source)
        return {
            column.name: float(column.find_out_of_domain(values).mean()) for column, values in pairs
        }

    def _pair_columns(self, table: pd.DataFrame, source: str) -> list[tuple[Column, pd.Series]]:
        selected = select_columns(table, self.column_names, source)
        return list(zip(self.columns, selected, strict=True))


@dataclass(frozen=True)
class SchemaHints:
    """The facts about a table's columns that are known without reading its rows."""

    declared: Sequence[Column] = ()
    nominal: Collection[str] = ()  # the columns whose numbers are categories
    segment_count: int | None = None
    target: TargetHint = BINARY_TARGET

    def count_estimated_columns(self, column_count: int) -> int:
        """Count the columns that are fitted to the rows, among `column_count` and the target."""
        declared_names = {column.name for column in self.declared}
        return column_count - len(declared_names) + isinstance(self.target, AmountHint)


@contextmanager
def _prefix_errors(source: str) -> Iterator[None]:
    """Prefix `source` to the message of any `UserError` that is raised in this context."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def declare_numeric(name: str, *edges: float) -> NumericColumn:
    """Create a numeric column from `edges`: its lower bound, any knots, and its upper bound."""
    low, *knots, high = edges
    return NumericColumn(
        name=name, low=low, high=high, fill=float(np.median(edges)), knots=tuple(knots)
    )


def declare_score(name: str, *, is_amount: bool = False) -> ScoreColumn:
    return ScoreColumn(name=name, low=0, high=1, fill=0.5, is_score=True, is_amount=is_amount)


def declare_categorical(name: str, categories: Iterable[object]) -> CategoricalColumn:
    """Create a column with one feature for each distinct normalized label in `categories`."""
    return CategoricalColumn(
        name=name, categories=tuple(dict.fromkeys(map(normalize_label, categories)))
    )


def declare_columns(
    names: Collection[str],
    bounds: Mapping[str, tuple[float, ...]],
    categories: Mapping[str, Iterable[object]],
    location: str,
) -> list[Column]:
    """Return the columns that `bounds` and `categories` declare, spelled as in `names`."""
    for name, edges in bounds.items():
        if not 2 <= len(edges) <= MAX_DECLARED_SEGMENT_COUNT + 1 or np.diff(edges).min() <= 0:
            raise UserError(
                f"{location}: the bounds of {name!r} must be [lowest, highest], with any knots in "
                f"ascending order between them, and at most {MAX_DECLARED_SEGMENT_COUNT - 1} "
                f"knots. Found {list(edges)}."
            )
    numeric = zip(find_columns(names, bounds, f"{location}, bounds"), bounds.values(), strict=True)
    nominal = find_columns(names, categories, f"{location}, categories")
    return [
        *(declare_numeric(name, *edges) for name, edges in numeric),
        *map(declare_categorical, nominal, categories.values()),
    ]


def parse_numeric_strictly(values: pd.Series) -> np.ndarray:
    """Parse a column of numbers or dates. Missing values become NaN, and text is refused."""
    numbers = parse_numeric(values)
    _reject_text(values[np.isnan(numbers)])
    return numbers


def _reject_text(values: pd.Series) -> None:
    """Raise `UserError` if any of `values`, which did not parse as numbers, is not missing."""
    if len(invalid := values.dropna()):
        study_hint = "list its text in data.missing_values, or list the column in data.categorical"
        estimator_hint = "replace it by NaN, or give the column the dtype `category`"
        raise UserError(
            f"column {values.name!r} holds numbers, but row {invalid.index[0]} has "
            f"{str(invalid.iloc[0])!r}. Correct that value, "
            f"{select_hint(study_hint, estimator_hint)}."
        )
