"""Read the outputs of the user's own model, which the `data.baseline_*` keys name."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.columns import find_column, find_columns
from fairveil.core.parsing.values import normalize_label
from fairveil.core.settings import Label
from fairveil.models.target import MAX_CLASS_COUNT
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.extra_columns import read_decisions, read_numbers
from fairveil.tasks.splits.roles import ColumnExpression, encode_known_classes, evaluate_expression

MAX_REORDERING_STDS = 5  # how much better another order of listed scores may fit the classes


class Baseline(NamedTuple):
    """The user's own model's outputs, and the columns that they come from.

    Attributes:
        values: An array [row, output] of the scores and then the decision, which are NaN if they
            are not given. There is a score for each of several classes, and else one. An amount is
            a score in its own unit. It is None if the study has no such model.
        score_columns: The scores' columns, in the same order.
        decision_columns: The columns that the decisions read.
    """

    values: np.ndarray | None = None
    score_columns: tuple[str, ...] = ()
    decision_columns: tuple[str, ...] = ()


def read_baseline(
    table: pd.DataFrame,
    data: DataConfig,
    source: str,
    target: ColumnExpression,
    labels: np.ndarray,
    label_names: Sequence[str],
) -> Baseline:
    """Read the model that `data` names. `labels` are the rows' true ones, from `target`."""
    if not (data.baseline_score or data.baseline_prediction):
        return Baseline()
    if data.task == "regression":
        return _read_amounts(table, data, source)
    is_binary = data.task == "binary"
    values = np.full((len(table), 2 if is_binary else len(label_names) + 1), np.nan)
    baseline = Baseline(values)
    if data.baseline_score:
        location = f"{source}, data.baseline_score"
        names, is_positional = _order_score_columns(data.baseline_score, label_names, location)
        baseline = Baseline(values, tuple(find_columns(table.columns, names, location)))
        for index, name in enumerate(names):
            values[:, index] = read_numbers(table, name, location, 0, 1)
        if is_positional:
            _validate_score_order(values[:, :-1], labels, label_names, location)
    if not (expression := data.baseline_prediction):
        return baseline
    location = f"{source}, data.baseline_prediction"
    if is_binary:
        values[:, -1], decisions = read_decisions(
            table, expression, label_names, location, target, labels
        )
    else:
        decisions = evaluate_expression(table, expression, location)
        values[:, -1] = encode_known_classes(decisions, label_names, location)
    return baseline._replace(decision_columns=decisions.columns)


def _read_amounts(table: pd.DataFrame, data: DataConfig, source: str) -> Baseline:
    """Read predicted amounts, whose column either key may name."""
    locations = {
        find_column(table.columns, name, location): location
        for key in ("baseline_score", "baseline_prediction")
        for name, location in [(getattr(data, key), f"{source}, data.{key}")]
        if name
    }
    if len(locations) > 1:
        raise UserError(
            f"{source}: data.baseline_score and data.baseline_prediction name "
            f"{format_names(locations)}, and a model of an amount has one output. Remove one key."
        )
    ((name, location),) = locations.items()
    amounts = read_numbers(table, name, location)
    return Baseline(np.column_stack([amounts, np.full(len(amounts), np.nan)]), (name,))


def _order_score_columns(
    columns: str | Sequence[str] | Mapping[Label, str], class_names: Sequence[str], location: str
) -> tuple[list[str], bool]:
    """Return `columns` in the order of the classes, and whether only their positions gave it."""
    if isinstance(columns, str):
        return [columns], False
    classes = list(map(normalize_label, class_names))
    if isinstance(columns, Mapping):
        names, keys = list(columns.values()), list(map(normalize_label, columns))
    else:
        names, keys = list(columns), [_find_named_class(name, classes) for name in columns]
    is_distinct = len(set(map(normalize_label, names))) == len(names)
    if is_distinct and sorted(keys) == sorted(classes):
        return [names[keys.index(name)] for name in classes], False
    if is_distinct and len(names) == len(classes) and not isinstance(columns, Mapping):
        return names, True
    raise UserError(
        f"{location}: each of the classes {format_names(class_names, MAX_CLASS_COUNT)} needs one "
        f"column of its own. Found {columns if isinstance(columns, Mapping) else names}."
    )


def _find_named_class(column: str, classes: Sequence[str]) -> str:
    """Return the longest of `classes` that is a run of words in the name `column`, or ""."""

    def join_words(text: str) -> str:
        words = re.findall(r"[^\W\d_]+|\d+", text.casefold())
        return f" {' '.join(words)} "

    named = (name for name in classes if join_words(name) in join_words(column))
    return max(named, key=len, default="")


def _validate_score_order(
    scores: np.ndarray, labels: np.ndarray, class_names: Sequence[str], location: str
) -> None:
    """Refuse `scores` [row, class] whose columns clearly belong to the classes in another order."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    centered, rows = scores - scores.mean(axis=0), np.arange(len(labels))
    _, order = linear_sum_assignment(np.eye(len(class_names))[labels].T @ centered, maximize=True)
    gains = centered[rows, order[labels]] - centered[rows, labels]
    if gains.sum() > MAX_REORDERING_STDS * np.linalg.norm(gains):
        raise UserError(
            f"{location}: a list is read in the order {format_names(class_names, MAX_CLASS_COUNT)}"
            ", and its columns fit the classes better in another. Write a mapping from each class "
            f"to its column, as in {{{class_names[0]}: COLUMN, ...}}."
        )
