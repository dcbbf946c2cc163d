"""The report of `fairveil audit`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from importlib.metadata import version

import pandas as pd

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.runner.analysis.findings import GroupFindings, create_findings
from fairveil.runner.analysis.wording import PositiveEffect, Summary, TargetNames
from fairveil.runner.reporting.calibration_plots import plot_calibration
from fairveil.runner.reporting.group_tables import (
    drop_empty_columns,
    format_classes,
    format_groups,
    format_with_interval,
)
from fairveil.runner.reporting.page import render_page
from fairveil.runner.reporting.period_plots import GAP_FIGURES, plot_bounds, plot_periods
from fairveil.runner.reporting.rate_plots import plot_group_rates
from fairveil.tasks.output import Evaluation

OVERALL_ROWS = [
    "accuracy",
    "majority_accuracy",
    "balanced_accuracy",
    "auc",
    "calibration_error",
    "precision",
    "positive_rate",
    "r2",
    "rmse",
    "mae",
]


@dataclass(frozen=True)
class AuditPage:
    """The figures and the sentences of an audit's report, apart from those on its bounds."""

    # The first entry covers all rows, and each other entry covers one owner's rows.
    evaluations: Mapping[str, Evaluation]
    subject: str  # says what was audited
    privacy: str  # states the guarantee of the figures
    attributes: tuple[Attribute, ...]
    gaps: dict[str, float]  # each attribute's `GAP_FIGURES` on all rows, with their intervals
    counts: WeightedCounts  # of all rows
    names: TargetNames
    positive_effect: PositiveEffect | None
    notes: Sequence[str] = ()  # on how the rows were read
    warnings: Sequence[str] = ()
    unmerged: Evaluation | None = None  # by the original values of groups that were merged
    periods: pd.DataFrame = field(default_factory=pd.DataFrame)
    period_groups: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def overall(self) -> Evaluation:
        return next(iter(self.evaluations.values()))

    @cached_property
    def findings(self) -> GroupFindings:
        return create_findings(
            self.overall, self.counts, self.attributes[0], self.names, self.positive_effect
        )


def render_audit_report(
    page: AuditPage, summary: Summary, verdicts: Sequence[str], bounds: pd.DataFrame
) -> str:
    """Return the HTML of an audit. `verdicts` are sentences on the checks in the table `bounds`."""
    evaluation, target, wording = page.overall, page.overall.target, page.findings.wording
    overall = [
        (name, text)
        for name in OVERALL_ROWS
        if name in evaluation.metrics
        and (text := format_with_interval(evaluation.metrics, name, target))
    ]
    gaps = (
        {"attribute": attribute.name}
        | {
            name: format_with_interval(page.gaps, attribute.name_metric(name), target)
            for name in GAP_FIGURES
            if name in page.gaps
        }
        for attribute in page.attributes
    )
    periods = (
        {"period": row["period"], "rows": f"{row['rows']:,}"}
        | {name: format_with_interval(row, name, target) for name in wording.columns.by_period}
        for row in page.periods.to_dict("records")
    )
    groups = format_groups(evaluation)
    is_small = groups["group"].isin(page.findings.comparison.small_groups)
    return render_page(
        "audit.html",
        wording.definitions,
        summary=summary,
        page=page,
        verdicts=verdicts,
        owners=[
            (name, wording.describe_performance(owner), format_groups(owner))
            for name, owner in list(page.evaluations.items())[1:]
        ],
        overall=pd.DataFrame(overall, columns=["figure", "value"]),
        gaps=drop_empty_columns(pd.DataFrame(gaps)),
        groups=groups[~is_small],
        small_groups=groups[is_small],
        classes=format_classes(evaluation),
        rate_plots=plot_group_rates(evaluation, page.findings),
        unmerged=format_groups(page.unmerged) if page.unmerged else None,
        checks=_format_period_checks(bounds),
        periods=drop_empty_columns(pd.DataFrame(periods)),
        plots=plot_calibration({"": evaluation}),
        bound_plots=plot_bounds(bounds),
        period_plots=plot_periods(page.periods, page.period_groups, page.attributes, wording),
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
