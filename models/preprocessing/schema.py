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
    factorize_values,
    factorize_labels,
    normalize_label,
    parse_numeric,
    round_number,
)
from fairveil.core.settings import create_optional_field
from fairveil.core.system.threads import map_in_threads
from fairveil.models.config import MAX_DECLARED_SEGMENT_COUNT

_TRANSPOSE_ROW_COUNT = 512  # of a block that stays in the cache


class NumericColumn(BaseModel, frozen=True, extra="forbid"):
    """A number or a date, clipped to its bounds, in a piecewise-linear basis.

    Each knot, and then `high`, has a feature that is 1 there and falls to 0 at its neighbors.
    Indicators follow: of a missing value, and of each code and word. With knots, a row that sets an
    indicator sets nothing else. Any other row without a number counts as `fill`.
    """

    name: str
    low: float
    high: float
    fill: float
    flag_missing: bool = False
    knots: tuple[float, ...] = create_optional_field(())
    codes: tuple[float, ...] = create_optional_field(())  # numbers that are no amounts
    words: tuple[str, ...] = create_optional_field(())
    accepts_text: bool = create_optional_field(False)  # other text is missing, and not refused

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
        special = (
            ["missing"] * self.flag_missing + [f"{code:g}" for code in self.codes] + [*self.words]
        )
        return hats + [f"{self.name} is {value}" for value in special]

    @property
    def missing_index(self) -> int | None:
        """The feature that marks a missing value."""
        return self.segment_count if self.flag_missing else None

    @property
    def max_squared_norm(self) -> int:
        return 1 + (not self.knots and len(self.feature_names) > 1)

    @property
    def scaled_edges(self) -> np.ndarray:
        """The weights that sum the features to the number, scaled to [0, 1]."""
        scaled = (np.array(self.edges[1:]) - self.low) / (self.high - self.low)
        return np.pad(scaled, (0, len(self.feature_names) - len(scaled)))

    def with_knots(self, knots: Iterable[float]) -> Self:
        inner = sorted({float(knot) for knot in knots if self.low < knot < self.high})
        return self.model_copy(update={"knots": tuple(inner)})

    def parse(self, cells: pd.Series) -> tuple[np.ndarray, list[np.ndarray]]:
        """The amounts, NaN where a cell has none, and the indicators."""
        values = parse_numeric(cells)
        is_absent, indicators = np.isnan(values), [values == code for code in self.codes]
        if self.words:
            ids, forms = factorize_labels(cells.where(is_absent))
            indicators += [np.array([f == word for f in forms], bool)[ids] for word in self.words]
        is_missing = is_absent
        if indicators:
            is_special = np.logical_or.reduce(indicators)
            values, is_missing = np.where(is_special, np.nan, values), is_absent & ~is_special
        if not self.accepts_text and is_missing.any():
            _reject_text(cells[is_missing])
        return values, [is_missing] * self.flag_missing + indicators

    def encode(self, cells: pd.Series, out: np.ndarray) -> None:
        """Fill `out`, which is float32 [feature, row]."""
        values, indicators = self.parse(cells)
        values = np.where(np.isnan(values), self.fill, values)
        values.clip(self.low, self.high, out=values)
        hats = out[: self.segment_count]
        if indicators:
            out[self.segment_count :] = indicators
        if not self.knots:
            values -= self.low
            np.divide(values, self.high - self.low, out=hats[0], casting="same_kind")
            return
        indices = np.arange(len(self.edges), dtype=np.float32)
        positions = np.interp(values, self.edges, indices).astype(np.float32)
        for indicator in indicators:
            positions[indicator] = 0
        for hat, index in zip(hats, indices[1:], strict=True):
            np.maximum(1 - np.abs(positions - index), 0, out=hat)

    def find_out_of_domain(self, cells: pd.Series) -> np.ndarray:
        values = parse_numeric(cells)
        return ((values < self.low) | (values > self.high)) & ~np.isin(values, self.codes)


class CategoricalColumn(BaseModel, frozen=True, extra="forbid"):
    """One feature a category, "" being a missing value, and then one for each of `pools`.

    Any other value sets none of them.
    """

    name: str
    categories: tuple[str, ...]
    pools: tuple[tuple[str, ...], ...] = create_optional_field(())  # each has many categories

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. One from release 0.2 has no `pools`."""
        super().__setstate__(state | {"__dict__": {"pools": ()} | state["__dict__"]})

    @property
    def feature_names(self) -> list[str]:
        own = [f"{self.name} = {category or 'missing'}" for category in self.categories]
        return own + [f"{self.name} in pool {number + 1}" for number in range(len(self.pools))]

    @property
    def missing_index(self) -> int | None:
        return self.categories.index("") if "" in self.categories else None

    def find_indices(self, cells: pd.Series) -> np.ndarray:
        """Return the index of each cell's feature, or -1."""
        codes, texts = factorize_values(cells)
        members = [*zip(self.categories), *self.pools]
        indices = {category: index for index, pool in enumerate(members) for category in pool}
        # Formats 1 and 2 stored a long number rounded.
        table = [
            indices[form] if form in indices else indices.get(round_number(form), -1)
            for form in [*map(normalize_label, texts), ""]
        ]
        return np.array(table, np.min_scalar_type(-1 - len(members))).take(codes)

    def encode(self, cells: pd.Series, out: np.ndarray) -> None:
        """Fill `out`, which is float32 [feature, row]."""
        indices = self.find_indices(cells)
        np.equal(indices, np.arange(len(out), dtype=indices.dtype)[:, None], out=out)

    def find_out_of_domain(self, cells: pd.Series) -> np.ndarray:
        return (self.find_indices(cells) < 0) & cells.notna().to_numpy()


Column = NumericColumn | CategoricalColumn


class Schema(BaseModel, frozen=True, extra="forbid"):
    """Encodes each row independently, so that no row influences another's features."""

    columns: tuple[Column, ...]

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
        """No row's features have a larger sum of squares."""
        return sum(c.max_squared_norm if isinstance(c, NumericColumn) else 1 for c in self.columns)

    @property
    def center(self) -> list[float]:
        """Features that stand in for the mean row where the rows cannot be read."""
        return [1 / max(2, len(c.feature_names)) for c in self.columns for _ in c.feature_names]

    def build_ramp_basis(self) -> np.ndarray:
        """The matrix that turns each column's hats into ramps, which rise over a segment and stay.

        Small weights on ramps make a smooth function, so it is the basis to regularize in.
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
        """Views of each column's features, which are on the last axis."""
        ends = np.cumsum([len(column.feature_names) for column in self.columns])
        return np.split(features, ends[:-1], axis=-1)

    def encode(
        self, table: pd.DataFrame, source: str, order: Literal["C", "F"] = "C"
    ) -> np.ndarray:
        """The rows of `table` as float32 [row, feature]. Columns may come in any order.

        `order` is that of NumPy. "F" spares a copy.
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
            for column, cells in pairs:
                if isinstance(column, NumericColumn):
                    column.parse(cells)

    def compute_out_of_domain_fractions(self, table: pd.DataFrame, source: str) -> dict[str, float]:
        """For each column, the fraction of cells beyond its bounds or of an unknown category."""
        pairs = self._pair_columns(table, source)
        return {
            column.name: float(column.find_out_of_domain(cells).mean()) for column, cells in pairs
        }

    def _pair_columns(self, table: pd.DataFrame, source: str) -> list[tuple[Column, pd.Series]]:
        selected = select_columns(table, self.column_names, source)
        return list(zip(self.columns, selected, strict=True))


@dataclass(frozen=True)
class SchemaHints:
    """What is known of a table's columns without reading its rows."""

    declared: Sequence[Column] = ()
    nominal: Collection[str] = ()  # the columns whose numbers are categories
    segment_count: int | None = None


@contextmanager
def _prefix_errors(source: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def declare_numeric(name: str, *edges: float) -> NumericColumn:
    """`edges` are the bounds, and any knots between them."""
    low, *knots, high = edges
    return NumericColumn(
        name=name, low=low, high=high, fill=float(np.median(edges)), knots=tuple(knots)
    )


def declare_categorical(name: str, categories: Iterable[object]) -> CategoricalColumn:
    return CategoricalColumn(
        name=name, categories=tuple(dict.fromkeys(map(normalize_label, categories)))
    )


def declare_columns(
    names: Collection[str],
    bounds: Mapping[str, tuple[float, ...]],
    categories: Mapping[str, Iterable[object]],
    location: str,
) -> list[Column]:
    """The columns that `bounds` and `categories` declare, spelled as in `names`."""
    for name, edges in bounds.items():
        if not 2 <= len(edges) <= MAX_DECLARED_SEGMENT_COUNT + 1 or np.diff(edges).min() <= 0:
            raise UserError(
                f"{location}: the bounds of {name!r} must be [lowest, highest], with any knots in "
                "rising order between them."
            )
    numeric = zip(find_columns(names, bounds, f"{location}, bounds"), bounds.values(), strict=True)
    nominal = find_columns(names, categories, f"{location}, categories")
    return [
        *(declare_numeric(name, *edges) for name, edges in numeric),
        *map(declare_categorical, nominal, categories.values()),
    ]


def parse_numeric_strictly(cells: pd.Series) -> np.ndarray:
    """A column that must hold numbers or dates. Only its empty cells become NaN."""
    values = parse_numeric(cells)
    _reject_text(cells[np.isnan(values)])
    return values


def _reject_text(cells: pd.Series) -> None:
    if len(invalid := cells.dropna()):
        study_hint = "list its text in data.missing_values, or list the column in data.categorical"
        estimator_hint = "replace it by NaN, or give the column the dtype `category`"
        raise UserError(
            f"column {cells.name!r} holds numbers, but row {invalid.index[0]} has "
            f"{str(invalid.iloc[0])!r}. Correct that cell, "
            f"{select_hint(study_hint, estimator_hint)}."
        )
