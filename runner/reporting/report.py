"""A study's report: one HTML page that needs no other file."""

from collections import defaultdict
from functools import partial

import pandas as pd

from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.metrics.regression import is_amount_metric
from fairveil.runner.analysis.protections import describe_image_stages
from fairveil.runner.analysis.published import compare_with_published
from fairveil.runner.analysis.requirements import Recommendation
from fairveil.runner.analysis.results import RecordedTrial, StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.analysis.summary import create_trial_findings, summarize_recommendation
from fairveil.runner.analysis.wording import format_amount, join_phrases
from fairveil.runner.reporting.calibration_plots import plot_calibration
from fairveil.runner.reporting.comparison_plots import plot_comparisons
from fairveil.runner.reporting.explanation_plots import plot_explanations
from fairveil.runner.reporting.group_tables import (
    format_amount_columns,
    format_classes,
    format_groups,
)
from fairveil.runner.reporting.page import render_page
from fairveil.runner.reporting.rate_plots import plot_group_rates
from fairveil.runner.reporting.style import Plot
from fairveil.runner.storage.directory import STUDY_FILE
from fairveil.tasks.explainability.summary import describe_main_inputs
from fairveil.tasks.output import TrialOutput

MAX_DETAILED_COUNT = 9  # how many configurations get explanations and a row of differences
MAX_GROUP_TABLE_COUNT, MAX_FAILURE_COUNT = 3, 20


def render_report(results: StudyResults) -> tuple[str, list[Plot]]:
    """Return the report's HTML page, and the plots that it embeds."""
    manifest = results.manifest
    dataset, wording = results.trials[0].dataset, results.trials[0].wording
    recommendations = list_recommendations(results)
    outputs = {name: output for name, (_, output) in results.first_finished.items()}
    configurations = {record.name: record for record in manifest.configurations}
    existing = [name for name in outputs if configurations[name].is_existing]
    compared = (
        name
        for recommendation in recommendations
        if recommendation.comparison is not None
        for name in recommendation.comparison["configuration"]
    )
    closest = (
        recommendation.closest for recommendation in recommendations if recommendation.closest
    )
    ranked = [*dict.fromkeys(n for n in (*closest, *existing, *compared, *outputs) if n in outputs)]
    names = [name for name in outputs if name in ranked[:MAX_DETAILED_COUNT]]
    plots, group_plots = [], []
    if outputs and dataset.test_count:
        plots = plot_comparisons(results, recommendations[0]) + plot_calibration(
            {name: outputs[name].evaluation for name in ranked}
        )
        group_plots = _plot_groups(*results.first_finished[ranked[0]])
    explanations = {
        name: explanation for name in names if (explanation := outputs[name].explanation)
    }
    recommended = [item.name for item in recommendations if item.name in explanations]
    explanation_plots = plot_explanations(explanations, recommended)
    published_source, published = compare_with_published(results)
    page = render_page(
        "report.html",
        wording.definitions,
        wording=wording,
        manifest=manifest,
        dataset=dataset,
        has_models=bool(outputs),
        recommendations=recommendations,
        format_comparison=partial(_format_comparison, results),
        summaries=[summarize_recommendation(results, item) for item in recommendations],
        audits={name: create_trial_findings(*results.first_finished[name]) for name in existing},
        published_source=published_source,
        published=published,
        plots=plots,
        group_plots=group_plots,
        explanation_plots=explanation_plots,
        main_inputs={name: describe_main_inputs(explanations[name]) for name in recommended},
        verdicts=[
            (name, verdict)
            for name, output in outputs.items()
            for verdict in [output.verdict, *(output.unmerged.warnings if output.unmerged else [])]
            if verdict
        ],
        privacy=_list_privacy_totals(results, recommendations),
        guarantees=_group_guarantees(results),
        groups={
            name: _list_group_tables(*results.first_finished[name])
            for name in ranked[:MAX_GROUP_TABLE_COUNT]
            if dataset.test_count
        },
        classes={
            name: format_classes(outputs[name].evaluation)
            for name in ranked[:MAX_GROUP_TABLE_COUNT]
        },
        is_abridged=len(names) < len(outputs),
        failures=_group_failures(results),
        missing_count=len(manifest.trials) - len(results.trials),
        study_file=STUDY_FILE,
        **(_build_tables(results, recommendations[0], ranked) if outputs else {}),
    )
    return page, plots + group_plots + explanation_plots


def _plot_groups(trial: RecordedTrial, output: TrialOutput) -> list[Plot]:
    """Plot the groups of a model of classes or of an amount. Two labels need only their table."""
    if trial.dataset.task == "binary":
        return []
    return plot_group_rates(output.evaluation, create_trial_findings(trial, output))


def _build_tables(
    results: StudyResults, recommendation: Recommendation, ranked: list[str]
) -> dict[str, object]:
    """Return the template's values that need a finished trial."""
    columns = results.columns
    gaps = ["dp_gap", columns.second_gap]
    metrics = [
        *(columns.names.main, recommendation.metric, *columns.scores, *gaps),
        *("leak_auc", "epsilon_spent", *recommendation.limits),
    ]
    noise_stds = pd.DataFrame(output.noise_stds for _, output in results.finished)
    differences = _format_differences(results, ranked, [recommendation.metric, *gaps])
    return {
        "overview": results.format_overview(list(dict.fromkeys(metrics))),
        "noise_stds": {
            name: format_amount(std, 10 * std) if is_amount_metric(str(name)) else f"{std:.2g}"
            for name, std in noise_stds.max().items()
        },
        "pooled": results.pooled_table,
        "costs": _format_costs(results.summary),
        "differences": {ranked[0]: differences} if len(differences) else {},
    }


def _format_comparison(results: StudyResults, comparison: pd.DataFrame) -> pd.DataFrame:
    _, output = results.first_finished[comparison["configuration"].iloc[0]]
    return format_amount_columns(comparison, output.evaluation.target)


def _list_privacy_totals(results: StudyResults, recommendations: list[Recommendation]) -> list[str]:
    """List the sentences that relate each ε of the study to the one in the summary."""
    lines = [recommendation.privacy for recommendation in recommendations]
    if any(recommendation.publishing_cost for recommendation in recommendations):
        lines.append(
            "That is the ε to sign. A model's own ε, below, leaves out its selection, and the "
            "study's total counts every trial."
        )
    return list(filter(None, [*lines, results.coverage, *results.describe_privacy()]))


def _group_failures(results: StudyResults) -> dict[str, str]:
    """Map each of the first `MAX_FAILURE_COUNT` distinct errors to the trials that had it."""
    names_by_error = defaultdict(list)
    for trial in results.failed:
        names_by_error[trial.record.error].append(trial.name)
    pairs = list(names_by_error.items())[:MAX_FAILURE_COUNT]
    return {error: join_phrases(names) for error, names in pairs}


def _list_group_tables(trial: RecordedTrial, output: TrialOutput) -> dict[str, pd.DataFrame]:
    """Return the tables of a model's groups, attributes and unmerged values, by their captions."""
    tables = {"": format_groups(output.evaluation)}
    attributes = list_attributes(trial.dataset.sensitive, trial.dataset.group_names)
    if len(attributes) > 1:
        gaps = pd.DataFrame(
            {"attribute": attribute.name}
            | {
                name: output.metrics.get(attribute.name_metric(name))
                for name in trial.wording.metrics.names.gaps
            }
            for attribute in (*attributes[1:], attributes[0])
        )
        tables["Each attribute's gaps, and their intersection's"] = format_amount_columns(
            gaps, output.evaluation.target
        )
    if output.unmerged:
        tables["The values that data.groups merged"] = format_groups(output.unmerged.evaluation)
    return tables


def _group_guarantees(results: StudyResults) -> dict[str, list[str]]:
    """Map each distinct guarantee statement to the names of the configurations that have it."""
    names_by_statement = defaultdict(list)
    for name, (trial, output) in results.first_finished.items():
        for statement in filter(None, [*output.guarantees, describe_image_stages(trial)]):
            names_by_statement[statement].append(name)
    return dict(sorted(names_by_statement.items()))


def _format_costs(summary: pd.DataFrame) -> pd.DataFrame:
    metrics = ["epoch_seconds", "fit_seconds", "shared_setup_seconds", "memory_gb"]
    wide = summary[summary["metric"].isin(metrics)].pivot_table(
        "mean", "configuration", "metric", sort=False
    )
    return wide.map("{:.3g}".format, na_action="ignore").fillna("").reset_index()


def _format_differences(
    results: StudyResults, ranked: list[str], metrics: list[str]
) -> pd.DataFrame:
    """Return how the main configurations differ from the first of `ranked`, with the p-values."""
    reference, *others = ranked[:MAX_DETAILED_COUNT]
    tests, wording = results.t_tests, results.first_finished[reference][0].wording
    rows: dict[str, dict[str, str]] = {name: {"configuration": name} for name in others}
    shown = tests[tests["a"].eq(reference) | tests["b"].eq(reference)].dropna(subset="p_rows_holm")
    for metric in metrics:
        for test in shown[shown["metric"] == metric].itertuples():
            name, sign = (test.b, -1) if test.a == reference else (test.a, 1)
            p_value = "p < 0.001" if test.p_rows_holm < 0.001 else f"p = {test.p_rows_holm:.3f}"
            answer = "real" if test.p_rows_holm < 0.05 else "not shown"
            if name in rows:
                difference = wording.format_figure(metric, sign * test.difference)
                prefix = "" if difference.startswith("-") else "+"
                rows[name][metric] = f"{prefix}{difference}: {answer}, {p_value}"
    return pd.DataFrame(row for row in rows.values() if len(row) > 1).fillna("")
