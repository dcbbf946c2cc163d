"""Read an audited model's decisions between two labels, with or without the true labels."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.labels import CONVENTIONAL_LABELS, find_positive_labels
from fairveil.core.parsing.values import factorize_labels
from fairveil.models.data import Predictions
from fairveil.models.target import BINARY_TARGET
from fairveil.runner.audit.settings import TableOptions, validate_complete
from fairveil.runner.audit.targets import (
    TASK_HINT,
    ModelOutputs,
    OutputExpressions,
    has_third_label,
)
from fairveil.tasks.splits.extra_columns import OutputColumns, read_numbers
from fairveil.tasks.splits.roles import ColumnExpression, encode_target, evaluate_expression


class _Outcomes(NamedTuple):
    """The target of the rows whose outcome is known."""

    is_known: np.ndarray
    target: ColumnExpression
    labels: np.ndarray
    names: tuple[str, ...]


def read_binary_outputs(
    table: pd.DataFrame,
    source: str,
    options: TableOptions,
    expressions: OutputExpressions,
    outputs: OutputColumns,
    weights: np.ndarray | None,
) -> ModelOutputs:
    """Read two labels. An error on a table that has more of them also names `--task`."""
    try:
        outcomes = _read_outcomes(expressions.target, source, options)
        decisions, scores, rule = _read_decisions(
            table, source, options, outputs, outcomes, weights
        )
    except UserError as error:
        columns = (expression.values for expression in expressions if expression)
        if isinstance(options.positive, tuple) or not any(map(has_third_label, columns)):
            raise
        raise UserError(f"{error} {TASK_HINT}") from None
    labels, is_labeled = np.zeros(len(table), int), np.zeros(len(table), bool)
    if outcomes:
        labels[outcomes.is_known], is_labeled = outcomes.labels, outcomes.is_known
    names, predictions = outcomes.names if outcomes else (), Predictions(decisions, scores)
    return ModelOutputs(BINARY_TARGET, names, labels, is_labeled, predictions, rule)


def _read_outcomes(
    target: ColumnExpression | None, source: str, options: TableOptions
) -> _Outcomes | None:
    """Return the known outcomes, or None if they are too few to compare."""
    if not target:
        return None
    is_known = target.values.notna().to_numpy()
    if not is_known.all():
        target = replace(target, values=target.values[is_known])
        if len(factorize_labels(target.values)[1]) < 2:
            return None
    labels, names = encode_target(target, options.positive, source, "--positive")
    return _Outcomes(is_known, target, labels, names)


def _read_decisions(
    table: pd.DataFrame,
    source: str,
    options: TableOptions,
    outputs: OutputColumns,
    outcomes: _Outcomes | None,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray | None, str]:
    """Return the decisions, the scores, and a sentence on the rule that gives the decisions."""
    if outcomes and options.prediction:
        return *outputs.read(table, source, outcomes.names, outcomes.target, outcomes.labels), ""
    scores = read_numbers(table, options.score, f"{source}, --score") if options.score else None
    if options.prediction:
        location = f"{source}, --prediction"
        decisions, rule = read_unlabeled_decisions(
            table, options.prediction, options.positive, location
        )
        return decisions, scores, rule
    assert scores is not None
    if options.selection_rate:
        decisions, rule = select_top_scores(
            scores, weights, options.selection_rate, str(options.score)
        )
        return decisions, scores, rule
    if options.threshold is None and (scores.min() < 0 or scores.max() > 1):
        raise UserError(
            f"{source}: {options.score!r} is no probability. Give --threshold, --selection-rate "
            "or --prediction."
        )
    threshold = 0.5 if options.threshold is None else options.threshold
    return scores > threshold, scores, outputs.describe_rule(scores)


def select_top_scores(
    scores: np.ndarray, weights: np.ndarray | None, rate: float, column: str
) -> tuple[np.ndarray, str]:
    """Return whether each score is in the top fraction `rate`, and a sentence on that rule.

    Rows with equal scores get the same decision, so at most the fraction `rate` is positive.
    """
    level = max(0.0, 1 - rate - 1e-12)  # 1 - 0.7 is slightly over 0.3, which would skip a row
    threshold = np.quantile(scores, level, weights=weights, method="inverted_cdf")
    decisions = scores > threshold
    rule = (
        f"A decision is positive where {column!r} is strictly over {threshold:g}, which selects "
        f"{np.average(decisions, weights=weights):.1%} of all rows (--selection-rate {rate:g})."
    )
    if (tie_count := np.count_nonzero(scores == threshold)) > 1:
        rule += f" {tie_count:,} rows tie at {threshold:g}, and all of them are negative."
    return decisions, rule


def read_unlabeled_decisions(
    table: pd.DataFrame, expression: str, positive: object, location: str
) -> tuple[np.ndarray, str]:
    """Return whether each decision is positive, and a sentence that names the positive decision.

    There are no true labels to compare with, so `positive` or a conventional pair decides.
    """
    decisions = evaluate_expression(table, expression, location)
    values = decisions.values
    validate_complete(values, location)
    if decisions.satisfied_label:
        rule = f"A decision is positive where {decisions.satisfied_label}."
        return (values == decisions.satisfied_label).to_numpy(), rule
    codes, forms = factorize_labels(values)
    if len(forms) > 2 and not isinstance(positive, tuple):
        raise UserError(
            f"{location}: {values.name!r} must have two decisions, but has {len(forms)}: "
            f"{format_names(forms)}. List the positive ones in square brackets, as in --positive "
            "[a, b], or give a column of scores in --score."
        )
    # A model may give one decision of a conventional pair to every row.
    known = next((pair for pair in CONVENTIONAL_LABELS if set(forms) <= pair), set(forms))
    listed = positive if isinstance(positive, tuple) else [] if positive is None else [positive]
    if not (positive_forms := find_positive_labels(known, listed)):
        raise UserError(
            f"{location}: set --positive to one of the decisions {format_names(sorted(known))}."
            if len(known) > 1
            else f"{location}: every row has the decision {forms[0]!r}, so no groups differ. "
            "Name a column with two decisions."
        )
    rule = f"A decision is positive where {values.name!r} is {format_names(positive_forms)}."
    return np.isin(forms, positive_forms)[codes], rule
