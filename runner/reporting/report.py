"""A study's report: one HTML page that needs no other file."""

from collections import defaultdict

import pandas as pd

from fairveil.models.fairness.attributes import ATTRIBUTE_METRICS, list_attributes
from fairveil.runner.analysis.requirements import Recommendation
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.reporting.audit_report import format_groups, list_findings
from fairveil.runner.reporting.calibration_plots import plot_calibration
from fairveil.runner.reporting.comparison_plots import plot_comparisons
from fairveil.runner.reporting.explanation_plots import plot_explanations
from fairveil.runner.reporting.page import render_page
from fairveil.runner.reporting.style import Plot
from fairveil.runner.storage.directory import STUDY_FILE
from fairveil.runner.storage.records import ConfigurationRecord, DatasetRecord
from fairveil.tasks.artifacts.model_card import describe_encrypted_work, describe_key_holder
from fairveil.tasks.explainability.summary import describe_main_inputs
from fairveil.tasks.output import TrialOutput

MAX_DETAILED_COUNT = 9  # how many configurations get explanations and a row in each matrix
MAX_GROUP_TABLE_COUNT, MAX_FAILURE_COUNT = 3, 20
OVERVIEW_METRICS = [
    "auc",
    "positive_rate",
    "selection_rate_ratio",
    "dp_gap",
    "eo_gap",
    "leak_auc",
    "epsilon_spent",
]


def render_report(results: StudyResults) -> tuple[str, list[Plot]]:
    """Return the report's HTML page, and the plots that it embeds."""
    manifest = results.manifest
    dataset = results.trials[0].dataset
    recommendations = list_recommendations(results)
    outputs: dict[str, TrialOutput] = {}
    for trial, output in results.finished:
        outputs.setdefault(trial.configuration.name, output)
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
    ranked = list(dict.fromkeys([*closest, *existing, *compared, *outputs]))
    names = [name for name in outputs if name in ranked[:MAX_DETAILED_COUNT]]
    plots = []
    if dataset.test_count:
        plots = plot_comparisons(results, recommendations[0]) + plot_calibration(
            {name: outputs[name].evaluation for name in ranked}
        )
    explanations = {name: found for name in names if (found := outputs[name].explanation)}
    recommended = [item.name for item in recommendations if item.name in explanations]
    explanation_plots = plot_explanations(explanations, recommended)
    page = render_page(
        "report.html",
        manifest=manifest,
        dataset=dataset,
        recommendations=[
            (
                recommendation,
                _list_guarantees(
                    recommendation,
                    configurations[recommendation.name],
                    outputs[recommendation.name],
                    dataset,
                ),
                list_findings(outputs[recommendation.name].evaluation)
                if dataset.test_count
                else [],
            )
            if recommendation.name
            else (recommendation, [], [])
            for recommendation in recommendations
        ],
        audits=[(name, list_findings(outputs[name].evaluation)) for name in existing],
        overview=results.format_overview(
            [
                *dict.fromkeys(
                    [
                        "accuracy",
                        recommendations[0].metric,
                        *OVERVIEW_METRICS,
                        *recommendations[0].limits,
                    ]
                )
            ]
        ),
        plots=plots,
        explanation_plots=explanation_plots,
        main_inputs={name: describe_main_inputs(explanations[name]) for name in recommended},
        verdicts=[
            (name, verdict)
            for name, output in outputs.items()
            for verdict in [output.verdict, *(output.unmerged.warnings if output.unmerged else [])]
            if verdict
        ],
        guarantees=_group_guarantees(outputs),
        coverage=results.coverage,
        is_covered=results.total_privacy and not results.total_privacy.unprotected_count,
        noise_stds=pd.DataFrame(output.noise_stds for _, output in results.finished)
        .max()
        .to_dict(),
        privacy=results.describe_privacy(),
        pooled=results.pooled_table,
        costs=_format_costs(results.summary),
        groups={
            name: _list_group_tables(outputs[name], dataset)
            for name in ranked[:MAX_GROUP_TABLE_COUNT]
        },
        names=names,
        is_abridged=len(names) < len(outputs),
        tests=_build_matrices(results.t_tests, names, recommendations[0].metric),
        failures=[trial.to_row() for trial in results.failed[:MAX_FAILURE_COUNT]],
        missing_count=len(manifest.trials) - len(results.trials),
        study_file=STUDY_FILE,
    )
    return page, plots + explanation_plots


def _describe_encryption(
    configuration: ConfigurationRecord, output: TrialOutput, dataset: DatasetRecord
) -> str:
    key_holder = describe_key_holder(dataset.key_holder_epsilon, is_remote=dataset.is_remote)
    if (step_count := output.metrics.get("encrypted_steps")) is None:  # format 2 has no count
        return f"its workers saw only encrypted rows. {key_holder}"
    has_owners = bool(configuration.data["secret_key"])
    work = describe_encrypted_work(output.metrics, has_owners=has_owners)
    if not (step_count or has_owners):
        return f"none was needed. {work}"
    return f"its workers saw only ciphertexts. {work} {key_holder}"


def _list_guarantees(
    recommendation: Recommendation,
    configuration: ConfigurationRecord,
    output: TrialOutput,
    dataset: DatasetRecord,
) -> list[str]:
    """Describe the model's privacy, encryption and fairness guarantees, or their absence."""
    privacy = (
        "Privacy: none. Whoever gets the model may learn about the people that it was trained on."
    )
    if dataset.key_holder_epsilon:
        privacy = "Privacy: only the key holder's ε, which does not hold against the workers."
    if recommendation.privacy:
        epsilon = configuration.privacy.epsilon
        privacy = f"Privacy: differential privacy, at ε = {epsilon:g}. {recommendation.privacy}"
    encryption = "Encryption: none. The machines that trained it saw the rows."
    if configuration.tags.is_encrypted:
        encryption = f"Encryption: {_describe_encryption(configuration, output, dataset)}"
    fairness = "Fairness: it was trained with no bound, so its gaps are only measured."
    if output.constraint_status:
        fairness = (
            f"Fairness: its bound, {configuration.fairness.format_bound()}, is {output.verdict}"
        )
    lines = (
        [fairness, "Privacy and encryption: unknown, as fairveil did not train it."]
        if configuration.is_existing
        else [privacy, encryption, fairness]
    )
    return [
        *lines,
        *(output.unmerged.warnings if output.unmerged else []),
        "These figures were measured on a sample, and guarantee nothing for other populations.",
    ]


def _list_group_tables(output: TrialOutput, dataset: DatasetRecord) -> dict[str, pd.DataFrame]:
    """Return the tables of a model's groups, attributes and unmerged values, by their captions."""
    tables = {"": format_groups(output.evaluation)}
    attributes = list_attributes(dataset.sensitive, dataset.group_names)
    if len(attributes) > 1:
        tables["Each attribute's gaps, and their intersection's"] = pd.DataFrame(
            {"attribute": attribute.name}
            | {name: output.metrics.get(attribute.name_metric(name)) for name in ATTRIBUTE_METRICS}
            for attribute in (*attributes[1:], attributes[0])
        )
    if output.unmerged:
        tables["The values that data.groups merged"] = format_groups(output.unmerged.evaluation)
    return tables


def _group_guarantees(outputs: dict[str, TrialOutput]) -> dict[str, list[str]]:
    """Map each distinct guarantee statement to the names of the configurations that have it."""
    names_by_statement = defaultdict(list)
    for name, output in outputs.items():
        for statement in output.guarantees:
            names_by_statement[statement].append(name)
    return dict(sorted(names_by_statement.items()))


def _format_costs(summary: pd.DataFrame) -> pd.DataFrame:
    metrics = ["epoch_seconds", "fit_seconds", "shared_setup_seconds", "memory_gb"]
    wide = summary[summary["metric"].isin(metrics)].pivot_table(
        "mean", "configuration", "metric", sort=False
    )
    return wide.map("{:.3g}".format, na_action="ignore").fillna("").reset_index()


def _build_matrices(
    tests: pd.DataFrame, names: list[str], first_metric: str
) -> dict[str, dict[tuple[str, str], tuple[float, float]]]:
    """Map each metric and ordered pair of configurations to their difference and its p-value."""
    shown = tests[tests["a"].isin(names) & tests["b"].isin(names)].dropna(subset="p_rows_holm")
    return {
        metric: {
            pair: (sign * row.difference, row.p_rows_holm)
            for row in rows.itertuples()
            for pair, sign in [((row.a, row.b), 1), ((row.b, row.a), -1)]
        }
        for metric in (first_metric, "dp_gap", "eo_gap")
        if len(rows := shown[shown["metric"] == metric])
    }
