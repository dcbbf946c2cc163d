"""Infer an audit's task, and read predicted classes or amounts with their true values."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.values import count_labels, normalize_label, parse_numeric
from fairveil.models.data import Predictions
from fairveil.models.goals import Task
from fairveil.models.target import (
    MAX_AMOUNT,
    MAX_CLASS_COUNT,
    AmountTarget,
    MulticlassTarget,
    Target,
)
from fairveil.runner.audit.settings import TableOptions
from fairveil.tasks.splits.extra_columns import read_numbers
from fairveil.tasks.splits.roles import (
    MIN_LABEL_COUNT,
    ColumnExpression,
    encode_values,
    evaluate_expression,
)
from fairveil.tasks.splits.targets import order_class_names
from fairveil.tasks.splits.task_inference import infer_task, is_mostly_numeric

TASK_HINT = (
    "If the model predicts several classes or an amount, add --task multiclass or --task "
    "regression."
)


class ModelOutputs(NamedTuple):
    """A model's predictions, and the true values that they are compared with."""

    target: Target
    label_names: tuple[str, ...]
    labels: np.ndarray  # class indices or amounts; any valid value where the outcome is pending
    is_labeled: np.ndarray
    predictions: Predictions
    rule: str  # a sentence on how the predictions were read


class OutputExpressions(NamedTuple):
    """The evaluated options `--prediction` and `--target`. Each is None if it is not given."""

    prediction: ColumnExpression | None
    target: ColumnExpression | None


def evaluate_outputs(table: pd.DataFrame, source: str, options: TableOptions) -> OutputExpressions:
    """Evaluate the options `--prediction` and `--target` on `table`."""

    def evaluate_option(expression: str | None, option: str) -> ColumnExpression | None:
        return evaluate_expression(table, expression, f"{source}, {option}") if expression else None

    target = evaluate_option(options.target, "--target")
    return OutputExpressions(evaluate_option(options.prediction, "--prediction"), target)


def infer_audit_task(expressions: OutputExpressions, options: TableOptions) -> Task:
    """Return `options.task`, or else the task that the columns show, or "binary" if in doubt.

    No table that can be audited as two labels gets another task.
    """
    if options.task or options.positive is not None or not expressions.prediction:
        return options.task or "binary"
    predicted = expressions.prediction.values.dropna()
    predicted_task, is_numeric = infer_task(predicted), is_mostly_numeric(predicted)
    if not (expressions.target and len(known := expressions.target.values.dropna())):
        if not is_numeric:
            return predicted_task
        # A few numbers may be classes or amounts, and fractions may be probabilities.
        numbers = parse_numeric(predicted)
        is_amount = predicted.nunique() > MAX_CLASS_COUNT and np.nanmax(np.abs(numbers)) > 1
        return "regression" if is_amount else "binary"
    if predicted.empty:  # the reader of that task reports the empty column
        return infer_task(known)
    if not has_third_label(predicted):
        return "binary"
    if "regression" not in (predicted_task, known_task := infer_task(known)):
        return known_task
    is_amount = known_task != "binary" and is_numeric and is_mostly_numeric(known)
    return "regression" if is_amount else "binary"


def has_third_label(values: pd.Series) -> bool:
    """Return whether `values` has over two distinct labels, apart from their spellings."""
    distinct = values.dropna().drop_duplicates()
    return len(distinct) > 8 * MAX_CLASS_COUNT or len(count_labels(distinct)) > 2


def list_class_score_names(expressions: OutputExpressions, prefix: str) -> list[str]:
    """Return the name of each class's column of scores, in every spelling of the class."""
    columns = (expression.values.dropna().unique() for expression in expressions if expression)
    spellings = {name for names in columns for name in names}
    return sorted(f"{prefix}_{name}" for name in {*spellings, *map(normalize_label, spellings)})


def read_task_outputs(
    table: pd.DataFrame,
    source: str,
    options: TableOptions,
    expressions: OutputExpressions,
    task: Task,
) -> ModelOutputs:
    """Read the predicted classes or amounts of `table`, for a `task` that is not binary."""
    prediction, target = expressions
    assert prediction
    for expression in expressions:
        if expression and expression.satisfied_label:
            raise UserError(
                f"{source}: the task is {task}, and {expression.satisfied_label!r} is a threshold, "
                "which gives two labels. Name the column alone, or remove --task."
            )
    is_labeled = target.values.notna().to_numpy() if target else np.zeros(len(table), bool)
    read_outputs = _read_classes if task == "multiclass" else _read_amounts
    return read_outputs(table, source, options, prediction.values, target, is_labeled)


def _read_amounts(
    table: pd.DataFrame,
    source: str,
    options: TableOptions,
    prediction: pd.Series,
    target: ColumnExpression | None,
    is_labeled: np.ndarray,
) -> ModelOutputs:
    """Read amounts. Their range holds every value, so that none is clipped."""
    predicted = read_numbers(
        table, str(options.prediction), f"{source}, --prediction", -MAX_AMOUNT, MAX_AMOUNT
    )
    amounts = predicted.copy()
    if target:
        column = table.loc[is_labeled, [target.columns[0]]]
        amounts[is_labeled] = read_numbers(
            column, target.columns[0], f"{source}, --target", -MAX_AMOUNT, MAX_AMOUNT
        )
    low, high = min(amounts.min(), predicted.min()), max(amounts.max(), predicted.max())
    high = high if high > low else low + max(1, abs(low))
    fractions = (amounts - low) / (high - low)
    amount = AmountTarget(float(low), float(high), float(fractions.mean()), float(fractions.std()))
    predictions = Predictions(np.zeros(len(table), int), amount.scale_amounts(predicted))
    rule = f"{prediction.name!r} is read as an amount (--task regression)."
    return ModelOutputs(amount, (), amounts, is_labeled, predictions, rule)


def _read_classes(
    table: pd.DataFrame,
    source: str,
    options: TableOptions,
    prediction: pd.Series,
    target: ColumnExpression | None,
    is_labeled: np.ndarray,
) -> ModelOutputs:
    """Read classes. They are the values that are predicted or that are true in some row."""
    values = pd.concat([prediction, target.values[is_labeled]]) if target else prediction
    codes, classes = encode_values(values.rename(prediction.name), "prediction", source)
    names = np.array(list(classes.values()), object)
    if not 2 <= len(names) <= MAX_CLASS_COUNT:
        raise UserError(
            f"{source}: an audit compares 2 to {MAX_CLASS_COUNT} classes, but there are "
            f"{len(names):,}: {format_names(names)}. Name another column in --prediction or, for "
            "amounts, set --task regression."
        )
    order = order_class_names(names)
    decisions, known = np.split(order.argsort()[codes], [len(table)])
    class_names = tuple(names[order])
    _validate_classes(decisions, known, class_names, source, is_inferred=not options.task)
    labels, scores = np.zeros(len(table), int), None
    labels[is_labeled] = known
    if options.score:
        location = f"{source}, --score (the prefix of each class's column of probabilities)"
        columns = (f"{options.score}_{name}" for name in class_names)
        scores = np.column_stack([read_numbers(table, column, location) for column in columns])
    rule = (
        f"{prediction.name!r} is read as {len(names)} classes (--task multiclass): "
        f"{format_names(class_names, MAX_CLASS_COUNT)}."
    )
    predictions = Predictions(decisions, scores)
    return ModelOutputs(
        MulticlassTarget(class_names), class_names, labels, is_labeled, predictions, rule
    )


def _validate_classes(
    decisions: np.ndarray,
    labels: np.ndarray,
    names: tuple[str, ...],
    source: str,
    *,
    is_inferred: bool,
) -> None:
    """Refuse two codings of the classes and, if the task `is_inferred`, a likely typing error."""
    predicted, known = (np.bincount(part, minlength=len(names)) for part in (decisions, labels))
    only_predicted = np.compress((predicted >= MIN_LABEL_COUNT) & (known == 0), names).tolist()
    only_known = np.compress((known >= MIN_LABEL_COUNT) & (predicted == 0), names).tolist()
    if only_predicted and only_known:
        raise UserError(
            f"{source}: only --prediction has {format_names(only_predicted)}, and only --target "
            f"has {format_names(only_known)}. Spell the classes alike in both columns."
        )
    if is_inferred and (sizes := predicted + known).min() < MIN_LABEL_COUNT:
        raise UserError(
            f"{source}: the class {names[sizes.argmin()]!r} occurs {sizes.min()} time(s). If it is "
            "a typing error, correct it. If it is a class, add --task multiclass."
        )
