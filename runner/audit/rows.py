"""Read a plaintext table into the rows that an audit measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import find_column
from fairveil.core.parsing.normalization import normalize_frame
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import factorize_labels, normalize_label
from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.target import Target
from fairveil.runner.analysis.wording import TargetNames, shorten_name
from fairveil.runner.audit.decisions import read_binary_outputs
from fairveil.runner.audit.periods import Periods, read_periods
from fairveil.runner.audit.settings import TableOptions
from fairveil.runner.audit.targets import (
    ModelOutputs,
    evaluate_outputs,
    infer_audit_task,
    list_class_score_names,
    read_task_outputs,
)
from fairveil.tasks.expressions import THRESHOLD_PATTERN, list_expression_columns
from fairveil.tasks.io.column_settings import list_group_settings, list_thresholds
from fairveil.tasks.io.tables import read_table_file
from fairveil.tasks.splits.extra_columns import OutputColumns, read_weights
from fairveil.tasks.splits.roles import (
    ColumnExpression,
    cross_group_mappings,
    encode_sensitive,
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
    outputs = _create_output_columns(options)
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
        model_outputs = read_binary_outputs(table, source, options, expressions, outputs, weights)
    else:
        model_outputs = read_task_outputs(table, source, options, expressions, task)
    attributes = list_attributes(str(sensitive.values.name), group_names)
    rows = AuditRows(
        attributes,
        group_ids,
        model_outputs.target,
        model_outputs.labels,
        model_outputs.is_labeled,
        *model_outputs.predictions,
        weights,
    )
    has_outcomes = model_outputs.is_labeled.any()
    notes = [model_outputs.rule, *notes, _describe_pending(expressions.target, model_outputs)]
    notes += [periods.note] if periods else []
    subject = f"{shorten_name(str(options.prediction or options.score))!r} in {source}"
    subject += f", for {shorten_name(str(options.target))}" if has_outcomes else ""
    return AuditTable(
        rows,
        _restore_groups(rows, original.values[is_listed]) if options.groups else None,
        periods,
        sensitive.columns,
        f"{subject}, on {len(rows):,} rows, by {shorten_name(attributes[0].name)}",
        list(filter(None, notes)),
        TargetNames(str(options.target) if has_outcomes else "", model_outputs.label_names),
    )


def _create_output_columns(options: TableOptions) -> OutputColumns:
    """Return the columns of decisions and scores. Raise `UserError` if their options conflict."""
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


def _describe_pending(target: ColumnExpression | None, model_outputs: ModelOutputs) -> str:
    """Return a note on the rows whose outcome is pending, or an empty string if there are none."""
    is_amount = model_outputs.target.task == "regression"
    needing_labels = "the figures that need true " + (
        "amounts, such as the errors" if is_amount else "labels, such as accuracy"
    )
    if not target:
        return f"There is no --target, so {needing_labels}, are left out."
    if model_outputs.is_labeled.all():
        return ""
    pending_count, row_count = target.values.isna().sum(), len(target.values)
    note = f"{target.values.name!r} is empty in {pending_count:,} of {row_count:,} rows"
    if not model_outputs.is_labeled.any():
        note += ", and the others all have one label" if pending_count < row_count else ""
        return f"{note}. The outcomes are taken as pending, so {needing_labels}, are left out."
    measured = "the distributions of predictions" if is_amount else "the rates of decisions"
    return (
        f"{note}, whose outcomes are taken as pending. They count for {measured}, and not for "
        f"{needing_labels}."
    )


def _restore_groups(rows: AuditRows, values: pd.Series) -> AuditRows | None:
    """Return `rows` grouped by their original `values`, or None if no two values were merged."""
    value_ids, forms = factorize_labels(values)
    if len(forms) == len(rows.attributes[0].values):
        return None
    attributes = list_attributes(str(values.name), values.groupby(value_ids).first().tolist())
    return replace(rows.drop_probabilities(), attributes=attributes, group_ids=value_ids)
