"""Read the columns that are not inputs: row weights, times, and an existing model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import find_column
from fairveil.core.parsing.labels import CONVENTIONAL_LABELS
from fairveil.core.parsing.percentages import ColumnSetting
from fairveil.core.parsing.values import (
    normalize_label,
    normalize_labels,
    parse_numeric,
)
from fairveil.models.data import Predictions
from fairveil.tasks.io.column_settings import list_thresholds
from fairveil.tasks.splits.roles import ColumnExpression, encode_known_classes, evaluate_expression


@dataclass(frozen=True)
class OutputColumns:
    """The options `--prediction`, `--score` and `--threshold`."""

    prediction: str | None
    score: str | None
    threshold: float | None

    def __post_init__(self) -> None:
        if not (self.prediction or self.score):
            raise UserError(
                "name the model's decisions in --prediction, its scores in --score, or both."
            )
        if self.prediction and self.threshold is not None:
            raise UserError("--prediction and --threshold both give the decisions. Remove one.")

    def list_settings(self) -> list[ColumnSetting]:
        """Return the thresholds, for the reader to check against a column of percentages."""
        if self.score and self.threshold is not None:
            return [ColumnSetting(self.score, "--threshold", [self.threshold])]
        return list_thresholds(self.prediction)

    def read(
        self,
        table: pd.DataFrame,
        source: str,
        label_names: Sequence[str],
        target: ColumnExpression,
        labels: np.ndarray,
    ) -> Predictions:
        scores = read_numbers(table, self.score, f"{source}, --score") if self.score else None
        if self.prediction:
            location = f"{source}, --prediction"
            decisions, _ = read_decisions(
                table, self.prediction, label_names, location, target, labels
            )
            return Predictions(decisions, scores)
        assert scores is not None
        if self.threshold is None and (scores.min() < 0 or scores.max() > 1):
            raise UserError(
                f"{source}: {self.score!r} is no probability. Give --threshold or --prediction."
            )
        return Predictions(scores > self._get_threshold(), scores)

    def describe_rule(self, scores: np.ndarray | None) -> str:
        """State how a decision follows from a score, and how many rows tie at the threshold."""
        if self.prediction or scores is None:
            return ""
        threshold = self._get_threshold()
        rule = f"A decision is positive where {self.score!r} is strictly over {threshold:g}."
        if not (tie_count := np.count_nonzero(scores == threshold)):
            return rule
        return (
            f"{rule} {tie_count:,} rows ({tie_count / len(scores):.1%}) have exactly {threshold:g} "
            f"and are negative. To count them as positive, replace --threshold by --prediction "
            f"'{self.score} >= {threshold:g}'."
        )

    def _get_threshold(self) -> float:
        return 0.5 if self.threshold is None else self.threshold


def read_numbers(
    table: pd.DataFrame, name: str, location: str, low: float = -np.inf, high: float = np.inf
) -> np.ndarray:
    values = table[find_column(table.columns, name, location)]
    numbers = parse_numeric(values)
    if len(invalid := values[~((numbers >= low) & (numbers <= high))].astype("str").fillna("")):
        limits = f" from {low:g} to {high:g}" if high < np.inf else f" of at least {low:g}"
        limits = limits if low > -np.inf else ""
        raise UserError(
            f"{location}: every {values.name!r} must be a number{limits}, but row "
            f"{invalid.index[0]} has {str(invalid.iloc[0])!r}. Correct or remove that row."
        )
    return numbers


def read_times(values: pd.Series, location: str) -> np.ndarray:
    """Return a number for each date or number in `values`, which rises with time."""
    times = parse_numeric(values)
    if len(invalid := values[np.isnan(times)].astype("str").fillna("")):
        raise UserError(
            f"{location}: every {values.name!r} must be a date or a number, such as 2026-01-31 or "
            f"2026, but row {invalid.index[0]} has {str(invalid.iloc[0])!r}. Correct or remove "
            "that row."
        )
    if len(times) and not np.ptp(times):
        raise UserError(f"{location}: every {values.name!r} is the same, so no row is the latest.")
    return times


def read_weights(table: pd.DataFrame, name: str, location: str) -> np.ndarray:
    weights = read_numbers(table, name, location, low=0)
    if not weights.any():
        raise UserError(f"{location}: every weight is 0. Name another column.")
    return weights


def read_decisions(
    table: pd.DataFrame,
    expression: str,
    label_names: Sequence[str],
    location: str,
    target: ColumnExpression,
    labels: np.ndarray,
) -> tuple[np.ndarray, ColumnExpression]:
    """Return whether each row's decision is positive, and the evaluated `expression`.

    The decisions may be written as the target's own labels, as a conventional pair such as 0 and 1,
    or as a threshold on a column. `labels` are the rows' true labels, into which several values of
    `target` may have been merged.
    """
    decisions = evaluate_expression(table, expression, location)
    forms = set(normalize_labels(decisions.values.drop_duplicates()))
    if decisions.satisfied_label and "" not in forms:
        return (decisions.values == decisions.satisfied_label).to_numpy(), decisions
    if not forms <= set(map(normalize_label, label_names)):
        known = pd.Series(labels, normalize_labels(target.values)).groupby(level=0).first()
        if forms <= set(known.index):
            return known[normalize_labels(decisions.values)].to_numpy() == 1, decisions
        label_names = next(
            (sorted(pair) for pair in CONVENTIONAL_LABELS if forms <= pair), label_names
        )
    return encode_known_classes(decisions, label_names, location) == 1, decisions
