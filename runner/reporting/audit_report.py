"""The report of `fairveil audit`, and the sentences on one model that a study's report shares."""

import math
from collections.abc import Mapping
from datetime import date
from importlib.metadata import version

import pandas as pd

from fairveil.runner.reporting.calibration_plots import plot_calibration
from fairveil.runner.reporting.page import render_page
from fairveil.tasks.output import Evaluation

FOUR_FIFTHS = 0.8
GROUP_COLUMNS = ["positive_rate", "accuracy", "precision", "tpr", "fpr", "auc"]


def render_audit_report(
    evaluations: Mapping[str, Evaluation], subject: str, privacy: str
) -> tuple[str, list[str]]:
    """Return the HTML page of an audit, and its findings for all rows together.

    The first entry of `evaluations` covers all rows, and each other entry covers one owner's rows.
    """
    (_, evaluation), *owners = evaluations.items()
    findings, metrics = list_findings(evaluation), evaluation.metrics
    names = [
        "accuracy",
        "majority_accuracy",
        "balanced_accuracy",
        "auc",
        "calibration_error",
        "precision",
        "positive_rate",
    ]
    names += ["selection_rate_ratio", "dp_gap", "tpr_gap", "fpr_gap"]
    overall = [
        (name, format_with_interval(metrics, name))
        for name in names
        if not math.isnan(metrics[name])
    ]
    page = render_page(
        "audit.html",
        subject=subject,
        privacy=privacy,
        owners=[
            (name, list_findings(owner_evaluation), format_groups(owner_evaluation))
            for name, owner_evaluation in owners
        ],
        findings=findings,
        overall=pd.DataFrame(overall, columns=["figure", "value"]),
        groups=format_groups(evaluation),
        plots=plot_calibration({"": evaluation}),
        date=date.today().isoformat(),
        version=version("fairveil"),
    )
    return page, findings


def list_findings(evaluation: Evaluation) -> list[str]:
    metrics = evaluation.metrics
    rates = {
        group: group_metrics["positive_rate"]
        for group, group_metrics in evaluation.group_rates.items()
        if group_metrics["rows"]
    }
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
    return table.loc[:, table.ne("").any()]


def format_with_interval(figures: dict[str, float], name: str) -> str:
    if math.isnan(figures[name]):
        return ""
    low, high = (figures.get(f"{name}_{end}") for end in ("low", "high"))
    return f"{figures[name]:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")
