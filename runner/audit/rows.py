"""Read a plaintext table into the rows that an audit measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import find_column
from fairveil.core.parsing.normalization import normalize_frame
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import factorize_labels, normalize_label
from fairveil.models.data import Predictions
from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.goals import Task
from fairveil.models.target import BINARY_TARGET, Target
from fairveil.runner.analysis.wording import TargetNames, shorten_name
from fairveil.runner.audit.decisions import read_unlabeled_decisions, select_top_scores
from fairveil.runner.audit.periods import Periods, read_periods
from fairveil.runner.audit.settings import TableOptions
from fairveil.runner.audit.targets import (
    TASK_HINT,
    ModelOutputs,
    OutputExpressions,
    evaluate_outputs,
    has_third_label,
    infer_audit_task,
    list_class_score_names,
    read_task_outputs,
)
from fairveil.tasks.expressions import THRESHOLD_PATTERN, list_expression_columns
from fairveil.tasks.io.column_settings import list_group_settings, list_thresholds
from fairveil.tasks.io.tables import read_table_file
from fairveil.tasks.splits.extra_columns import OutputColumns, read_numbers, read_weights
from fairveil.tasks.splits.roles import (
    ColumnExpression,
    cross_group_mappings,
    encode_sensitive,
    encode_target,
    evaluate_expression,
    merge_groups,
)


@dataclass(frozen=True)
class AuditRows:
    """Arrays with one entry for each audited row, and the attributes that partition its groups."""

    attributes: tuple[Attribute, ...]
    group_ids: np.ndarray
    target: Target
    labels: np.ndarray  # class indices or amounts; any valid value where the outcome is pending
    is_labeled: np.ndarray
    decisions: np.ndarray
    scores: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray) -> Self:
        arrays = {name: v[indices] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    @property
    def metrics(self) -> TaskMetrics:
        return get_task_metrics(self.target)

    def drop_probabilities(self) -> Self:
        """Return the rows without scores, whose AUC is slow, unless those are predicted amounts."""
        return self if self.target.task == "regression" else replace(self, scores=None)


@dataclass(frozen=True)
class AuditTable:
    rows: AuditRows
    unmerged_rows: AuditRows | None  # the same rows by their original values, if any were merged
    periods: Periods | None
    sensitive_columns: tuple[str, ...]
    subject: str  # says what is audited
    notes: list[str]  # sentences on how the rows were read
    names: TargetNames


class _Outcomes(NamedTuple):
    """The target of the rows whose outcome is known."""

    is_known: np.ndarray
    target: ColumnExpression
    labels: np.ndarray
    names: tuple[str, ...]


def read_audit_table(
    data: pd.DataFrame | Path,
    options: TableOptions,
    parser_options: ParserOptions,
    class_score_names: Sequence[str] | None = None,
) -> AuditTable:
    """Read the rows that `options` describe from the frame or the file `data`.

    Each class's column of scores is named after the class, so a table that has them is read a
    second time, with those columns in `class_score_names`.
    """
    options.validate_task(options.task or "binary")
    outputs = _validate_outputs(options)
    source = data.name if isinstance(data, Path) else "the table"
    table, notes = _load_table(
        data, source, options, outputs, parser_options, class_score_names or ()
    )
    original = evaluate_expression(table, options.sensitive, f"{source}, --sensitive")
    groups = cross_group_mappings(table, options.sensitive, options.groups, f"{source}, --groups")
    sensitive, is_listed = merge_groups(original, groups, f"{source}, --groups")
    if not is_listed.all():
        table, sensitive = table[is_listed], replace(sensitive, values=sensitive.values[is_listed])
        notes.append(f"{(~is_listed).sum():,} rows are in no group of --groups, and are left out.")
    group_ids, group_names = encode_sensitive(sensitive, source, min_size=1, groups_key="--groups")
    weights = periods = None
    if options.sample_weight:
        weights = read_weights(table, options.sample_weight, f"{source}, --sample-weight")
    if options.period:
        location = f"{source}, --period"
        periods = read_periods(table[find_column(table, options.period, location)], location)
    expressions = evaluate_outputs(table, source, options)
    options.validate_task(task := infer_audit_task(expressions, options))
    if task == "multiclass" and options.score and class_score_names is None:
        names = list_class_score_names(expressions, options.score)
        return read_audit_table(data, options, parser_options, names)
    if task == "binary":
        read = _read_binary_outputs(table, source, options, expressions, outputs, weights)
    else:
        read = read_task_outputs(table, source, options, expressions, task)
    attributes = list_attributes(str(sensitive.values.name), group_names)
    rows = AuditRows(
        attributes, group_ids, read.target, read.labels, read.is_labeled, *read.predictions, weights
    )
    has_outcomes, outcome_note = read.is_labeled.any(), _describe_pending(expressions.target, read)
    subject = f"{shorten_name(str(options.prediction or options.score))!r} in {source}"
    subject += f", for {shorten_name(str(options.target))}" if has_outcomes else ""
    return AuditTable(
        rows,
        _restore_groups(rows, original.values[is_listed]) if options.groups else None,
        periods,
        sensitive.columns,
        f"{subject}, on {len(rows):,} rows, by {shorten_name(attributes[0].name)}",
        list(filter(None, [read.rule, *notes, outcome_note, periods.note if periods else ""])),
        TargetNames(str(options.target) if has_outcomes else "", read.label_names),
    )


def _validate_outputs(options: TableOptions) -> OutputColumns:
    outputs = OutputColumns(options.prediction, options.score, options.threshold)
    if options.selection_rate and (options.prediction or options.threshold is not None):
        other = "--prediction" if options.prediction else "--threshold"
        raise UserError(
            f"--selection-rate derives the decisions from --score, and {other} gives them too. "
            "Remove one."
        )
    is_threshold = not options.prediction or THRESHOLD_PATTERN.fullmatch(options.prediction)
    if options.positive is not None and is_threshold and not options.target:
        raise UserError(
            "--positive names a label of --target or a value of --prediction, and has no effect "
            "on a threshold. Remove it, or reverse the threshold, as in --prediction 'risk < 7'."
        )
    return outputs


def _load_table(
    data: pd.DataFrame | Path,
    source: str,
    options: TableOptions,
    outputs: OutputColumns,
    parser_options: ParserOptions,
    class_score_names: Sequence[str],
) -> tuple[pd.DataFrame, list[str]]:
    """Return the normalized table, and a note on the incomplete rows that were dropped."""
    required = list_expression_columns(
        options.sensitive, options.prediction, options.score, options.sample_weight, options.period
    )
    names = [*list_expression_columns(options.target), *required]
    used_forms, required_forms = (
        set(map(normalize_label, [*group, *class_score_names])) for group in (names, required)
    )
    settings = [
        *list_thresholds(options.target, options.sensitive),
        *list_group_settings(options.sensitive, options.groups),
        *outputs.list_settings(),
    ]

    def is_used(name: str) -> bool:
        return normalize_label(name) in used_forms

    if isinstance(data, Path):
        file = read_table_file(data, parser_options, is_used, expected=names, settings=settings)
        table = file.table
    elif data.empty:
        raise UserError(f"{source} has no rows.")
    else:
        frame = data if data.index.is_unique else data.reset_index(drop=True)
        table = normalize_frame(frame, source, parser_options, is_used, settings)
    if not options.drop_incomplete:
        return table, []
    complete = table.dropna(subset=[n for n in table if normalize_label(n) in required_forms])
    if complete.empty:
        raise UserError(f"{source}: every row lacks a value, so --drop-incomplete leaves no rows.")
    dropped_count = len(table) - len(complete)
    return complete, [f"{dropped_count:,} incomplete rows are left out."] if dropped_count else []


def _describe_pending(target: ColumnExpression | None, read: ModelOutputs) -> str:
    """Return a note on the rows whose outcome is pending, or an empty string if there are none."""
    is_amount = read.target.task == "regression"
    needing_labels = "the figures that need true " + (
        "amounts, such as the errors" if is_amount else "labels, such as accuracy"
    )
    if not target:
        return f"There is no --target, so {needing_labels}, are left out."
    if read.is_labeled.all():
        return ""
    pending_count, row_count = target.values.isna().sum(), len(target.values)
    note = f"{target.values.name!r} is empty in {pending_count:,} of {row_count:,} rows"
    if not read.is_labeled.any():
        note += ", and the others all have one label" if pending_count < row_count else ""
        return f"{note}. The outcomes are taken as pending, so {needing_labels}, are left out."
    measured = "the distributions of predictions" if is_amount else "the rates of decisions"
    return (
        f"{note}, whose outcomes are taken as pending. They count for {measured}, and not for "
        f"{needing_labels}."
    )


def _read_binary_outputs(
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
        decisions, scores, rule = _read_outputs(table, source, options, outputs, outcomes, weights)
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


def _read_outputs(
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


def _restore_groups(rows: AuditRows, values: pd.Series) -> AuditRows | None:
    """Return `rows` grouped by their original `values`, or None if no two values were merged."""
    value_ids, forms = factorize_labels(values)
    if len(forms) == len(rows.attributes[0].values):
        return None
    attributes = list_attributes(str(values.name), values.groupby(value_ids).first().tolist())
    return replace(rows.drop_probabilities(), attributes=attributes, group_ids=value_ids)
