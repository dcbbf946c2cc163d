"""The report of `fairveil audit`, and the sentences on one model that a study's report shares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from importlib.metadata import version
from typing import Any

import pandas as pd

from fairveil.models.fairness.attributes import Attribute
from fairveil.runner.reporting.calibration_plots import plot_calibration
from fairveil.runner.reporting.page import render_page
from fairveil.runner.reporting.period_plots import GAP_FIGURES, plot_bounds, plot_periods
from fairveil.tasks.output import Evaluation

FOUR_FIFTHS = 0.8
GROUP_COLUMNS = ["positive_rate", "accuracy", "precision", "tpr", "fpr", "auc"]
OVERALL_ROWS = [
    "accuracy",
    "majority_accuracy",
    "balanced_accuracy",
    "auc",
    "calibration_error",
    "precision",
    "positive_rate",
]
PERIOD_COLUMNS = ["positive_rate", "dp_gap", "selection_rate_ratio", "eo_gap", "accuracy", "auc"]


@dataclass(frozen=True)
class AuditPage:
    """The figures and the sentences of an audit's report, apart from those on its bounds."""

    # The first entry covers all rows, and each other entry covers one owner's rows.
    evaluations: Mapping[str, Evaluation]
    subject: str  # says what was audited
    privacy: str  # states the guarantee of the figures
    attributes: tuple[Attribute, ...]
    gaps: dict[str, float]  # each attribute's `GAP_FIGURES` on all rows, with their intervals
    notes: Sequence[str] = ()  # on how the rows were read
    warnings: Sequence[str] = ()
    unmerged: Evaluation | None = None  # by the original values of groups that were merged
    periods: pd.DataFrame = field(default_factory=pd.DataFrame)
    period_groups: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def overall(self) -> Evaluation:
        return next(iter(self.evaluations.values()))


def render_audit_report(page: AuditPage, verdicts: Sequence[str], bounds: pd.DataFrame) -> str:
    """Return the HTML of an audit. `verdicts` are sentences on the checks in the table `bounds`."""
    evaluation = page.overall
    overall = [
        (name, text)
        for name in OVERALL_ROWS
        if (text := format_with_interval(evaluation.metrics, name))
    ]
    gaps = (
        {"attribute": attribute.name}
        | {
            name: format_with_interval(page.gaps, attribute.name_metric(name))
            for name in GAP_FIGURES
        }
        for attribute in page.attributes
    )
    periods = (
        {"period": row["period"], "rows": f"{row['rows']:,}"}
        | {name: format_with_interval(row, name) for name in PERIOD_COLUMNS}
        for row in page.periods.to_dict("records")
    )
    return render_page(
        "audit.html",
        page=page,
        verdicts=verdicts,
        owners=[
            (name, list_findings(owner_evaluation), format_groups(owner_evaluation))
            for name, owner_evaluation in list(page.evaluations.items())[1:]
        ],
        findings=list_findings(evaluation),
        overall=pd.DataFrame(overall, columns=["figure", "value"]),
        gaps=_drop_empty_columns(pd.DataFrame(gaps)),
        groups=format_groups(evaluation),
        unmerged=format_groups(page.unmerged) if page.unmerged else None,
        checks=_format_period_checks(bounds),
        periods=_drop_empty_columns(pd.DataFrame(periods)),
        plots=plot_calibration({"": evaluation}),
        bound_plots=plot_bounds(bounds),
        period_plots=plot_periods(page.periods, page.period_groups, page.attributes),
        date=date.today().isoformat(),
        version=version("fairveil"),
    )


def _format_period_checks(bounds: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each period, with each bound's value, interval and verdict."""
    rows: dict[str, dict[str, str]] = {}
    for check in bounds.itertuples():
        if pd.notna(check.period):
            figure = f"{check.value:.3f} ({check.low:.3f} to {check.high:.3f}): "
            row = rows.setdefault(check.period, {"period": check.period})
            row[check.bound] = ("" if math.isnan(check.value) else figure) + check.verdict
    return pd.DataFrame(rows.values())


def _drop_empty_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, table.ne("").any()]


def list_findings(evaluation: Evaluation) -> list[str]:
    """Return sentences on the accuracy, if any true labels are known, and the selection rates."""
    metrics = evaluation.metrics
    rates = {
        group: group_metrics["positive_rate"]
        for group, group_metrics in evaluation.group_rates.items()
        if group_metrics["rows"]
    }
    findings = [] if math.isnan(metrics["accuracy"]) else _describe_accuracy(metrics)
    if math.isnan(ratio := metrics["selection_rate_ratio"]):
        return [*findings, "Too few groups get a positive decision to compare them."]
    lowest, highest = (choose(rates, key=rates.__getitem__) for choose in (min, max))
    status = "meets" if ratio >= FOUR_FIFTHS else "fails"
    is_clear = (
        not metrics["selection_rate_ratio_low"] < FOUR_FIFTHS < metrics["selection_rate_ratio_high"]
    )
    return [
        *findings,
        f"It gives a positive decision to {metrics['positive_rate']:.1%}: from "
        f"{rates[lowest]:.1%} of {lowest} to {rates[highest]:.1%} of {highest}. That ratio, "
        f"{format_with_interval(metrics, 'selection_rate_ratio')}, {status} the four-fifths rule"
        + ("." if is_clear else ", but the rows are too few to be sure."),
    ]


def _describe_accuracy(metrics: Mapping[str, float]) -> list[str]:
    findings = [
        f"It is right for {metrics['accuracy']:.1%} of the rows, where always giving the majority "
        f"label is right for {metrics['majority_accuracy']:.1%}. Its balanced accuracy is "
        f"{format_with_interval(metrics, 'balanced_accuracy')}"
        + (
            "."
            if math.isnan(metrics["auc"])
            else f", and its AUC {format_with_interval(metrics, 'auc')}."
        )
    ]
    if metrics["auc_high"] < 0.5:
        findings.append(
            "That AUC is under 0.5, so higher scores go with the other label. For scores that "
            f"rise with the positive label it would be {1 - metrics['auc']:.3f}."
        )
    return findings


def format_groups(evaluation: Evaluation) -> pd.DataFrame:
    table = pd.DataFrame(
        {"group": row["group"], "rows": f"{row['rows']:,}"}
        | {
            name: format_with_interval(row, name)
            for name in (*GROUP_COLUMNS, "calibration_error")
            if name in row
        }
        for row in evaluation.list_group_rows()
    ).fillna("")
    return _drop_empty_columns(table)


def format_with_interval(figures: Mapping[Any, float], name: str) -> str:
    """Format the figure `name`. The interval of `dp_gap[sex]` starts at `dp_gap_low[sex]`."""
    if math.isnan(figures[name]):
        return ""
    metric, bracket, attribute = name.partition("[")
    low, high = (figures.get(f"{metric}_{end}{bracket}{attribute}") for end in ("low", "high"))
    return f"{figures[name]:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")
