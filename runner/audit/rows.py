"""Read a plaintext table into the rows that an audit measures."""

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
from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.runner.analysis.wording import TargetNames, shorten_name
from fairveil.runner.audit.decisions import read_unlabeled_decisions, select_top_scores
from fairveil.runner.audit.periods import Periods, read_periods
from fairveil.runner.audit.settings import TableOptions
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

PENDING = -1  # the label of a row whose outcome is not known


@dataclass(frozen=True)
class AuditRows:
    """Arrays with one entry for each audited row, and the attributes that partition its groups."""

    attributes: tuple[Attribute, ...]
    group_ids: np.ndarray
    labels: np.ndarray  # 0, 1 or `PENDING`
    decisions: np.ndarray
    scores: np.ndarray | None = None
    weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray) -> Self:
        arrays = {name: v[indices] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)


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
    data: pd.DataFrame | Path, options: TableOptions, parser_options: ParserOptions
) -> AuditTable:
    """Read the rows that `options` describe from the frame or the file `data`."""
    outputs = _validate_outputs(options)
    source = data.name if isinstance(data, Path) else "the table"
    table, notes = _load_table(data, source, options, outputs, parser_options)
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
    outcomes, outcome_note = _read_outcomes(table, source, options)
    labels = np.full(len(table), PENDING)
    if outcomes:
        labels[outcomes.is_known] = outcomes.labels
    decisions, scores, rule = _read_outputs(table, source, options, outputs, outcomes, weights)
    attributes = list_attributes(str(sensitive.values.name), group_names)
    rows = AuditRows(attributes, group_ids, labels, decisions, scores, weights)
    subject = f"{shorten_name(str(options.prediction or options.score))!r} in {source}"
    subject += f", for {shorten_name(str(options.target))}" if outcomes else ""
    return AuditTable(
        rows,
        _restore_groups(rows, original.values[is_listed]) if options.groups else None,
        periods,
        sensitive.columns,
        f"{subject}, on {len(rows):,} rows, by {shorten_name(attributes[0].name)}",
        list(filter(None, [rule, *notes, outcome_note, periods.note if periods else ""])),
        TargetNames(str(options.target), outcomes.names) if outcomes else TargetNames(),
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
) -> tuple[pd.DataFrame, list[str]]:
    """Return the normalized table, and a note on the incomplete rows that were dropped."""
    required = list_expression_columns(
        options.sensitive, options.prediction, options.score, options.sample_weight, options.period
    )
    names = [*list_expression_columns(options.target), *required]
    used_forms, required_forms = (set(map(normalize_label, group)) for group in (names, required))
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


def _read_outcomes(
    table: pd.DataFrame, source: str, options: TableOptions
) -> tuple[_Outcomes | None, str]:
    """Return the known outcomes, if there are any to compare, and a note on the pending ones."""
    omitted = "so the figures that need true labels, such as accuracy, are left out."
    if not options.target:
        return None, f"There is no --target, {omitted}"
    target = evaluate_expression(table, options.target, f"{source}, --target")
    is_known, note = target.values.notna().to_numpy(), ""
    if pending_count := np.count_nonzero(~is_known):
        target = replace(target, values=target.values[is_known])
        note = f"{options.target!r} is empty in {pending_count:,} of {len(table):,} rows"
        if len(factorize_labels(target.values)[1]) < 2:
            others = ", and the others all have one label" if is_known.any() else ""
            return None, f"{note}{others}. The outcomes are taken as pending, {omitted}"
        note += (
            ", whose outcomes are taken as pending. They count for the rates of decisions, and not "
            "for the figures that need true labels, such as accuracy."
        )
    labels, names = encode_target(target, options.positive, source, "--positive")
    return _Outcomes(is_known, target, labels, names), note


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
    return replace(rows, attributes=attributes, group_ids=value_ids, scores=None)
