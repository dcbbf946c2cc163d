"""Audit a plaintext table: over all rows, by period, and by the values that were merged."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import normalize_label
from fairveil.models.fairness.bounds import Bound, resolve_bounds
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.goals import CROSS, Criterion, Limits
from fairveil.runner.audit.figures import count_decisions, evaluate_rows, measure_gaps
from fairveil.runner.audit.result import (
    AuditResult,
    build_result,
    validate_audit_directory,
    write_audit,
)
from fairveil.runner.audit.rows import AuditRows, AuditTable, read_audit_table
from fairveil.runner.audit.settings import BoundOptions, TableOptions
from fairveil.runner.audit.verdicts import check_bounds
from fairveil.runner.reporting.audit_report import AuditPage
from fairveil.runner.reporting.group_tables import format_with_interval
from fairveil.runner.reporting.period_plots import OVERALL_FIGURES
from fairveil.tasks.output import Evaluation

MAX_UNMERGED_COUNT = 100
# The unmerged gap is clearly wider if its whole interval exceeds the merged gap by this much.
MIN_HIDDEN_GAP = 0.01


def run_audit(
    data: pd.DataFrame | Path,
    options: TableOptions,
    bound_options: BoundOptions,
    parser_options: ParserOptions,
    directory: Path | None,
    *,
    overwrite: bool,
) -> AuditResult:
    """Audit the frame or the file `data`, and write the outputs to any `directory`."""
    criterion = bound_options.fairness
    bound_options.validate_task(options.task or "binary")
    if criterion != "parity" and not options.target:
        raise UserError(
            f"--fairness {criterion} compares rows by their true labels. Name those in --target, "
            "or use --fairness parity."
        )
    if directory:
        inputs = [data] if isinstance(data, Path) else []
        validate_audit_directory(directory, inputs, overwrite=overwrite)
    table = read_audit_table(data, options, parser_options)
    bound_options.validate_task(table.rows.target.task)
    bounds, rows = _resolve_table_bounds(bound_options, options, table), table.rows
    counts, evaluation = count_decisions(rows), evaluate_rows(rows, criterion)
    page = AuditPage(
        evaluations={str(options.prediction or options.score): evaluation},
        subject=table.subject,
        privacy="The figures are exact, and have no privacy guarantee.",
        attributes=rows.attributes,
        gaps=_collect_gaps(rows, counts, evaluation),
        counts=counts,
        names=table.names,
        positive_effect=bound_options.positive_is,
        notes=table.notes,
    )
    if table.unmerged_rows:
        page = _add_unmerged_groups(page, table.unmerged_rows, criterion)
    period_counts = {}
    if table.periods:
        period_rows = {
            name: rows[indices]
            for name, indices in zip(
                table.periods.names, table.periods.list_row_indices(), strict=True
            )
        }
        period_counts = {name: count_decisions(subset) for name, subset in period_rows.items()}
        page = _add_periods(page, period_rows, period_counts)
    result = build_result(page, check_bounds(bounds, counts, period_counts))
    if directory:
        write_audit(result, directory)
    return result


def _collect_gaps(
    rows: AuditRows, counts: WeightedCounts, evaluation: Evaluation
) -> dict[str, float]:
    """Return each attribute's gaps, and for an amount also its `mean_gap`."""
    mean_gaps = {name: v for name, v in evaluation.metrics.items() if name.startswith("mean_gap")}
    return measure_gaps(counts, rows.attributes, rows.metrics) | mean_gaps


def _resolve_table_bounds(
    bound_options: BoundOptions, options: TableOptions, table: AuditTable
) -> tuple[Bound, ...]:
    """Resolve the bounds. One on `age >= 30` may be keyed by `age`, or spelled as `age>=30`."""
    attributes, goal = table.rows.attributes, bound_options.get_goal()
    part_names = attributes[0].name.split(CROSS)
    aliases = {
        normalize_label(alias): name
        for spellings in (table.sensitive_columns, options.sensitive)
        if len(set(spellings)) == len(part_names)
        for alias, name in zip(spellings, part_names, strict=False)
    }

    def rename_keys(limits: Limits | None) -> Limits | None:
        if not isinstance(limits, dict):
            return limits
        renamed = {aliases.get(normalize_label(key), key): limit for key, limit in limits.items()}
        if len(renamed) < len(limits):
            raise UserError(f"two of the bounds {format_names(limits)} are on one attribute.")
        if len(part_names) > len(attributes) and set(renamed) & set(part_names):
            raise UserError(
                f"--groups merges values across {format_names(part_names)}, so they cannot be "
                f"bounded apart. Name each group as {attributes[0].name!r}, or give one number."
            )
        return renamed

    goal = replace(goal, max_gap=rename_keys(goal.max_gap), min_ratio=rename_keys(goal.min_ratio))
    return resolve_bounds(goal, attributes, table.rows.metrics)


def _add_unmerged_groups(page: AuditPage, rows: AuditRows, criterion: Criterion) -> AuditPage:
    """Add the figures of the original values, and a warning for each gap that merging hides."""
    if (value_count := len(rows.attributes[0].values)) > MAX_UNMERGED_COUNT:
        warning = f"--groups merges {value_count:,} values, which are too many to report apart."
        return replace(page, warnings=[*page.warnings, warning])
    gaps = measure_gaps(count_decisions(rows), rows.attributes, rows.metrics)
    metric, warnings = GAP_NAMES[criterion], list(page.warnings)
    for attribute in page.attributes:
        name = attribute.name_metric(metric)
        if gaps.get(attribute.name_metric(f"{metric}_low"), 0) > page.gaps[name] + MIN_HIDDEN_GAP:
            warnings.append(
                f"Merging hides a wider gap: {name} is {page.gaps[name]:.3f} among the groups of "
                f"--groups, but {format_with_interval(gaps, name)} among the unmerged values."
            )
    return replace(page, unmerged=evaluate_rows(rows, criterion), warnings=warnings)


def _add_periods(
    page: AuditPage, rows: Mapping[str, AuditRows], counts: Mapping[str, WeightedCounts]
) -> AuditPage:
    """Add each period's figures, and a warning for each cause that leaves some undefined."""
    periods, groups, names_by_cause = [], [], defaultdict[str, list[str]](list)
    has_labels = any(subset.is_labeled.any() for subset in rows.values())
    for name, subset in rows.items():
        evaluation = evaluate_rows(subset, "parity")
        labeled_count = np.count_nonzero(subset.is_labeled)
        periods.append(
            {"period": name, "rows": len(subset), "labeled_rows": labeled_count}
            | {
                column: evaluation.metrics[column]
                for figure in ("positive_rate", *OVERALL_FIGURES)
                for column in (figure, f"{figure}_low", f"{figure}_high")
                if column in evaluation.metrics
            }
            | _collect_gaps(subset, counts[name], evaluation)
        )
        groups += [{"period": name} | row for row in evaluation.list_group_rows()]
        for cause in _list_period_problems(counts[name].weights, subset):
            names_by_cause[cause].append(name)
        if has_labels and not labeled_count:
            names_by_cause["no outcome is known, so only the decisions are measured"].append(name)
    warnings = [
        f"In {'period' if len(names) == 1 else 'the periods'} {format_names(names)}, {cause}."
        for cause, names in names_by_cause.items()
    ]
    return replace(
        page,
        periods=pd.DataFrame(periods),
        period_groups=pd.DataFrame(groups),
        warnings=[*page.warnings, *warnings],
    )


def _list_period_problems(weights: np.ndarray, rows: AuditRows) -> Iterator[str]:
    """Yield each cause for which a period's gaps are undefined, or omit a group."""
    if not weights.any():
        yield "every weight is 0, so nothing can be measured"
        return
    for attribute in rows.attributes:
        is_present = attribute.sum_counts(weights).any(axis=(1, 2))
        if is_present.sum() == 1:
            group = attribute.values[is_present.argmax()]
            yield (
                f"{attribute.name!r} has only one group, {group!r}, so its gaps cannot be measured"
            )
        elif not (is_present.all() or attribute.is_part):
            absent = np.compress(~is_present, attribute.values)
            yield f"there are no rows of {format_names(absent)}, so the gaps compare the others"
    if rows.target.task == "binary" and not weights[..., 1].any():
        yield "there are no positive decisions, so selection_rate_ratio is undefined"
