"""Recommend a configuration by its validation metrics, if any meets the requirements."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.runner.analysis.costs import compare_costs
from fairveil.runner.analysis.privacy import compute_total_privacy
from fairveil.runner.analysis.requirements import (
    NO_RECOMMENDATION,
    Recommendation,
    define_recommendation,
    is_contradicted,
    list_test_warnings,
    score_on_validation,
)
from fairveil.runner.analysis.results import OPTIONAL_COLUMNS, StudyResults
from fairveil.runner.analysis.task_wording.base import TaskWording
from fairveil.runner.analysis.task_wording.lookup import get_task_wording
from fairveil.runner.analysis.wording import format_count, format_metric, quote_name, shorten_name
from fairveil.runner.storage.records import ConfigurationRecord, DatasetRecord, TrialStatus

SCORE_TOLERANCE = 0.01  # a more private model is preferred if it loses at most this accuracy or R²
MAX_ERROR_RATIO = 1.5  # the largest ratio of the validation gap's standard error to the bound
MAX_LISTED_GROUP_COUNT = 4


def list_recommendations(results: StudyResults) -> list[Recommendation]:
    """Recommend a model for each table, target, set of groups and selection rate."""
    datasets: dict[tuple, DatasetRecord] = {}
    candidates_by_data: dict[tuple, dict[str, ConfigurationRecord]] = defaultdict(dict)
    for trial in results.trials:
        dataset, data = trial.dataset, trial.configuration.data
        files = str([data[key] for key in ("path", "test_path", "sheet", "encrypted")])
        columns = dataset.target, dataset.label_names[1:], dataset.sensitive, dataset.group_names
        key = dataset.name, files, *columns
        datasets[key] = dataset
        candidates_by_data[key][trial.configuration.name] = trial.configuration
    return [
        _add_selection_cost(
            select_model(
                subject,
                list_attributes(dataset.sensitive, dataset.group_names),
                candidates,
                results.trial_table,
                results.manifest.acceptable_gap,
                get_task_wording(dataset.create_target()),
            ),
            candidates,
            results,
        )
        for key, dataset in datasets.items()
        for subject, candidates in _split_by_selection_rate(
            _describe_subject(dataset), candidates_by_data[key]
        )
    ]


def _describe_subject(dataset: DatasetRecord) -> str:
    groups = f"{len(dataset.group_names)} groups"
    if len(dataset.group_names) <= MAX_LISTED_GROUP_COUNT:
        groups = ", ".join(map(quote_name, dataset.group_names))
    target, name, sensitive = map(shorten_name, (dataset.target, dataset.name, dataset.sensitive))
    return f"{target} in {name}, by {sensitive} ({groups})"


def _split_by_selection_rate(
    subject: str, candidates: dict[str, ConfigurationRecord]
) -> Iterator[tuple[str, dict[str, ConfigurationRecord]]]:
    """Yield a subject and its candidates for each `method.selection_rate` that the study varies.

    One ranking across all rates would choose the rate for the user. An existing model that has no
    rate of its own is a candidate at every rate.
    """
    rates = {
        name: record.varied.get("method.selection_rate") for name, record in candidates.items()
    }
    shared = {name for name, record in candidates.items() if record.is_existing and not rates[name]}
    for rate in dict.fromkeys(rates[name] for name in rates if name not in shared) or [None]:
        yield (
            f"{subject}, selecting {100 * rate:g}%" if rate else subject,
            {name: candidates[name] for name in rates if rates[name] == rate or name in shared},
        )


def build_results_table(results: StudyResults) -> pd.DataFrame:
    """Return the content of `results.csv`: the trials, with the recommended ones marked."""
    table = results.trial_table
    names = [recommendation.name for recommendation in list_recommendations(results)]
    columns = list(dict.fromkeys([*table, *results.columns.optional, *OPTIONAL_COLUMNS]))
    return table.reindex(columns=columns).assign(
        recommended=table["configuration"].isin(names) & ~table["configuration"].duplicated()
    )


def select_model(
    subject: str,
    attributes: Sequence[Attribute],
    candidates: Mapping[str, ConfigurationRecord],
    trial_table: pd.DataFrame,
    acceptable_gap: float | None,
    wording: TaskWording[Any],
) -> Recommendation:
    """Return the recommendation among `candidates`, whose results are in `trial_table`.

    The recommended model is the first repeat of its configuration. If a configuration's figures
    have an ε, the selection reads none of its other repeats.
    """
    trials = trial_table[trial_table["configuration"].isin(candidates)]
    is_noised = trials["configuration"].isin(
        [name for name, record in candidates.items() if record.privacy.covers_figures]
    )
    considered = trials[trials["repeat"].eq(0) | ~is_noised]
    recommendation = define_recommendation(
        subject,
        attributes,
        [record.fairness for record in candidates.values()],
        considered[is_noised[considered.index]] if is_noised.any() else considered,
        acceptable_gap,
        wording.metrics,
    )
    recommendation = replace(recommendation, candidate_names=tuple(candidates))
    scores = score_on_validation(considered, recommendation, candidates)
    if not scores["is_usable"].any():
        reasons = _list_exclusions(considered, scores, candidates, wording)
        return replace(recommendation, reasons=reasons)
    recommendation = _choose_configuration(recommendation, scores, candidates, wording)
    assert recommendation.closest
    chosen = candidates[recommendation.closest]
    if recommendation.name:
        first_repeat = trials[trials["configuration"] == recommendation.name].iloc[0]
        has_bounds = any(record.fairness.has_bound for record in candidates.values())
        if has_bounds and is_contradicted(recommendation, first_repeat, chosen.fairness):
            reason = (
                f"The validation rows chose {recommendation.name}, but the test rows contradict "
                f"its claim to be useful within {recommendation.condition}. Choosing another model "
                "now would tune on the test rows."
            )
            warnings = list(list_test_warnings(first_repeat, chosen.fairness))
            return replace(
                recommendation,
                name=None,
                headline=NO_RECOMMENDATION,
                reasons=[reason],
                warnings=warnings,
            )
        recommendation = replace(
            recommendation,
            model=None if chosen.is_existing else first_repeat["model"],
            warnings=[
                *list_test_warnings(first_repeat, chosen.fairness),
                *recommendation.warnings,
            ],
        )
    columns = wording.columns
    names = [*columns.required, *columns.scores, "epsilon_spent", "encrypted_steps"]
    means = (
        trials.reindex(columns=list(dict.fromkeys(names)))
        .astype(float)
        .groupby(trials["configuration"], sort=False)
        .mean()
    )
    scored = [candidates[other] for other in means.dropna(subset=columns.names.main).index]
    if chosen not in scored or not (
        recommendation.name or any(record.is_existing for record in scored)
    ):
        return recommendation
    comparison, costs, cost_hints = compare_costs(
        chosen, scored, means, recommendation.metric, recommendation.gap, wording
    )
    if not recommendation.name:
        comparison.loc[0, "role"] = "the closest"
    return replace(recommendation, comparison=comparison, costs=costs, cost_hints=cost_hints)


def _list_exclusions(
    trials: pd.DataFrame,
    scores: pd.DataFrame,
    candidates: Mapping[str, ConfigurationRecord],
    wording: TaskWording[Any],
) -> list[str]:
    """Return a sentence on each cause that left none of `candidates` usable."""
    statuses = trials["status"]
    if statuses.eq(TrialStatus.FAILED).all():
        return ["Every trial failed."]
    reasons = [
        f"{format_count(count, 'trial')} of {len(trials):,} {outcome}."
        for status, outcome in [
            (TrialStatus.FAILED, "failed"),
            (TrialStatus.STOPPED, "stopped early"),
            (TrialStatus.WAITING, "must wait for the owners' scores"),
        ]
        if (count := statuses.eq(status).sum())
    ]
    is_finished = statuses.eq(TrialStatus.FINISHED).groupby(trials["configuration"]).all()
    if not (finished := [candidates[name] for name in is_finished.index[is_finished]]):
        return reasons
    if scores["score"].isna().all():
        return [*reasons, "There are no validation rows to compare the models on. Hold some out."]
    hints = ["more rows", "more predictive columns", "a larger data.validation_share"]
    if any(record.privacy.epsilon for record in finished):
        hints.append("a larger method.epsilon")
    if any(record.fairness.is_fair for record in finished):
        hints.append("less fairness")
    return [
        *reasons,
        f"Of the models that finished, none is clearly better than {wording.baseline_phrase}. "
        f"Try {', '.join(hints[:-1])} or {hints[-1]}.",
    ]


def _choose_configuration(
    recommendation: Recommendation,
    scores: pd.DataFrame,
    candidates: Mapping[str, ConfigurationRecord],
    wording: TaskWording[Any],
) -> Recommendation:
    """Return `recommendation` completed with the best configuration by the validation `scores`.

    If a private model is usable, only private models and the user's existing model are eligible.
    """
    usable = scores[scores["is_usable"]]
    is_private = usable["epsilon"].notna()
    eligible, qualifier = usable, ""
    if is_private.any():
        eligible = usable[is_private | usable["is_existing"]]
        qualifier = "differentially private "
        if eligible["is_existing"].any():
            qualifier = f"existing or {qualifier}"
    within_bound = eligible[eligible["excess"] <= 0]
    if within_bound.empty:
        name = eligible["excess"].idxmin()
    else:
        near_best = within_bound[
            within_bound["score"] >= within_bound["score"].max() - SCORE_TOLERANCE
        ]
        name = near_best.sort_values(
            ["epsilon", "is_plaintext", "score"], ascending=[True, True, False]
        ).index[0]
    chosen, recommendation = scores.loc[name], replace(recommendation, closest=name)
    metric_name, condition = format_metric(recommendation.metric), recommendation.condition
    if within_bound.empty and chosen["supported"]:
        reason = (
            f"No useful {qualifier}configuration is shown to meet {condition}. The closest can "
            f"promise only {chosen['supported']}. Add rows, lower method.confidence, or loosen the "
            "limit to that."
        )
        return replace(recommendation, reasons=[reason])
    if not chosen["supported"] and chosen["gap_error"] > MAX_ERROR_RATIO * chosen["bound"]:
        epsilon_hint = " or epsilon" if candidates[name].privacy.covers_figures else ""
        reason = (
            f"The validation rows are too few to judge {condition}: chance alone moves their gap "
            f"by about {100 * chosen['gap_error']:.1f} points. Add rows, raise "
            f"data.validation_share{epsilon_hint}, or loosen the limit."
        )
        return replace(recommendation, reasons=[reason])
    if within_bound.empty:
        weight_hint = ""
        if "fairness_weight" in candidates[name].method:
            weight_hint = " or a larger method.fairness_weight"
        reason = (
            f"No useful {qualifier}configuration meets {condition} on the validation rows. Try "
            f"method.max_gap{weight_hint}, or set the limit with acceptable_gap."
        )
        if len(eligible) < len(usable):
            reason += " Models without an ε are not recommended over a useful private one."
        return replace(recommendation, reasons=[reason])

    limits = "the limits" if len(recommendation.bounds) > 1 else "the limit"
    rank = f"had the highest {metric_name} of the {len(within_bound)} {qualifier}configurations"
    if len(within_bound) == 1:
        rank = f"was the only useful {qualifier}configuration"
    elif chosen["score"] < within_bound["score"].max():
        rank = (
            f"was the most private one within {wording.format_tolerance(SCORE_TOLERANCE)} of the "
            f"highest {metric_name}, among the {len(within_bound)} {qualifier}configurations"
        )
    reasons = [f"On the validation rows, it {rank} within {limits}."]
    if excluded_count := len(scores) - len(usable):
        reasons.append(
            f"That leaves out {format_count(excluded_count, 'configuration')} with a repeat that "
            "gave no useful model."
        )
    warnings = []
    if not is_private[name] and any(record.privacy.covers_model for record in candidates.values()):
        warnings.append(
            "This study gives it no differential privacy."
            if is_private.any()
            else "It has no differential privacy: no model with a guarantee was usable."
        )
    headline = "Keep your existing model." if chosen["is_existing"] else f"Take {name}."
    return replace(recommendation, headline=headline, reasons=reasons, warnings=warnings, name=name)


def _add_selection_cost(
    recommendation: Recommendation,
    candidates: Mapping[str, ConfigurationRecord],
    results: StudyResults,
) -> Recommendation:
    """Return `recommendation` with the privacy cost of publishing its model, if that is private.

    The selection is a function of the noised trials that it read, so it costs their total.
    """
    manifest = results.manifest
    if not (recommendation.name and candidates[recommendation.name].privacy.covers_model):
        return recommendation
    indices = {
        trial.index
        for trial in results.trials
        if trial.repeat == 0
        and trial.configuration.name in candidates
        and trial.configuration.privacy.covers_figures
    }
    total = compute_total_privacy(manifest, results.records, results.attempt_counts, indices)
    subject = f"its selection among {len(indices)} configurations" if len(indices) > 1 else ""
    if manifest.has_scheduler or manifest.proposed_points:
        total, subject = results.total_privacy, "the whole search"
    assert total
    text = f"Publishing the recommended model costs {total.format_cost()}"
    text += (
        f", with {subject} included."
        if subject
        else ". It was compared with no other private model."
    )
    if not manifest.has_one_split:
        text += " The splits differ, so its training and held-out releases are charged together."
    if total.unprotected_count:
        text = "The search also read trials that have no guarantee, so no ε holds for this choice."
        return replace(recommendation, privacy=text)
    return replace(recommendation, privacy=text, publishing_cost=total)
