"""Recommend a configuration by its validation metrics, if any meets the requirements."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.runner.analysis.costs import GAP_METRICS, compare_costs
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
from fairveil.runner.storage.records import ConfigurationRecord

ACCURACY_TOLERANCE = 0.01  # a more private model is preferred if it loses at most this accuracy
MAX_ERROR_RATIO = 1.5  # the largest ratio of the validation gap's standard error to the bound
_TEST_METRICS = [
    "accuracy",
    "balanced_accuracy",
    "auc",
    "positive_rate",
    "selection_rate_ratio",
    *GAP_METRICS,
    "eo_gap",
]


def list_recommendations(results: StudyResults) -> list[Recommendation]:
    """Recommend a model for each table, target, set of groups and selection rate."""
    attributes: dict[str, tuple[Attribute, ...]] = {}
    candidates_by_data: dict[tuple[str, str], dict[str, ConfigurationRecord]] = defaultdict(dict)
    for trial in results.trials:
        dataset, data = trial.dataset, trial.configuration.data
        subject = (
            f"{dataset.target} = {dataset.label_names[1]!r} in {dataset.name}, by "
            f"{dataset.sensitive} ({', '.join(dataset.group_names)})"
        )
        attributes[subject] = list_attributes(dataset.sensitive, dataset.group_names)
        files = str([data[key] for key in ("path", "test_path", "sheet", "encrypted")])
        candidates_by_data[subject, files][trial.configuration.name] = trial.configuration
    return [
        _add_selection_cost(
            select_model(
                subject,
                attributes[base_subject],
                candidates,
                results.trial_table,
                results.manifest.acceptable_gap,
            ),
            candidates,
            results,
        )
        for (base_subject, _), data_candidates in candidates_by_data.items()
        for subject, candidates in _split_by_selection_rate(base_subject, data_candidates)
    ]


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
    columns = list(dict.fromkeys([*table, *OPTIONAL_COLUMNS]))
    return table.reindex(columns=columns).assign(
        recommended=table["configuration"].isin(names) & ~table["configuration"].duplicated()
    )


def select_model(
    subject: str,
    attributes: Sequence[Attribute],
    candidates: Mapping[str, ConfigurationRecord],
    trial_table: pd.DataFrame,
    acceptable_gap: float | None,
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
    )
    recommendation = _choose_configuration(
        recommendation, score_on_validation(considered, recommendation, candidates), candidates
    )
    if not recommendation.closest:
        return recommendation
    chosen = candidates[recommendation.closest]
    if recommendation.name:
        first_repeat = trials[trials["configuration"] == recommendation.name].iloc[0]
        has_bounds = any(record.fairness.has_bound for record in candidates.values())
        if has_bounds and is_contradicted(recommendation, first_repeat, chosen.fairness):
            reason = (
                f"The validation rows chose {recommendation.name}, but the test rows contradict "
                f"its claim to {recommendation.condition}, or show it to be of no use. No other "
                "model is chosen in its place, since that would tune on the test rows."
            )
            warnings = list(list_test_warnings(recommendation, first_repeat, chosen.fairness))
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
                *list_test_warnings(recommendation, first_repeat, chosen.fairness),
                *recommendation.warnings,
            ],
        )
    means = (
        trials.reindex(columns=[*_TEST_METRICS, "epsilon_spent"])
        .astype(float)
        .groupby(trials["configuration"], sort=False)
        .mean()
    )
    scored = [candidates[other] for other in means.dropna(subset="accuracy").index]
    if chosen not in scored or not (
        recommendation.name or any(record.is_existing for record in scored)
    ):
        return recommendation
    comparison, costs = compare_costs(
        chosen, scored, means, recommendation.metric, recommendation.gap
    )
    if not recommendation.name:
        comparison.loc[0, "role"] = "the closest"
    return replace(recommendation, comparison=comparison, costs=costs)


def _choose_configuration(
    recommendation: Recommendation,
    scores: pd.DataFrame,
    candidates: Mapping[str, ConfigurationRecord],
) -> Recommendation:
    """Return `recommendation` completed with the best configuration by the validation `scores`.

    If a private model is usable, only private models and the user's existing model are eligible.
    """
    usable = scores[scores["is_usable"]]
    if scores["score"].isna().all() and scores["gap_error"].notna().any():
        reason = "There are no validation rows to compare the models on. Hold some rows out."
        return replace(recommendation, reasons=[reason])
    if usable.empty:
        reason = (
            "On the validation rows, none is clearly better than always giving the majority "
            "label, or each failed or was stopped. A larger data.validation_share can show a small "
            "gain. More rows or predictive columns, and less privacy or fairness, make it larger."
        )
        return replace(recommendation, reasons=[reason])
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
            within_bound["score"] >= within_bound["score"].max() - ACCURACY_TOLERANCE
        ]
        name = near_best.sort_values(
            ["epsilon", "is_plaintext", "score"], ascending=[True, True, False]
        ).index[0]
    chosen, recommendation = scores.loc[name], replace(recommendation, closest=name)
    metric_name, condition = recommendation.metric.replace("_", " "), recommendation.condition
    measured = f"{metric_name} {chosen['score']:.3f}, {recommendation.gap} {chosen['gap']:.3f}"
    if within_bound.empty and chosen["supported"]:
        reason = (
            f"No useful {qualifier}configuration is known to hold {condition} on new rows. Closest "
            f"is {name} ({measured}), which holds {chosen['supported']}. Add rows, lower "
            "method.confidence, or set a bound that is as loose as that."
        )
        return replace(recommendation, reasons=[reason])
    if not chosen["supported"] and chosen["gap_error"] > MAX_ERROR_RATIO * chosen["bound"]:
        epsilon_hint = " or epsilon" if candidates[name].privacy.covers_figures else ""
        reason = (
            f"The validation rows are too few to judge {condition}: that allows a gap of "
            f"{chosen['bound']:.3f}, and the gap of {name} has a standard error of "
            f"{chosen['gap_error']:.3f}. Add rows, raise data.validation_share"
            f"{epsilon_hint}, or loosen the bound."
        )
        return replace(recommendation, reasons=[reason])
    if within_bound.empty:
        reason = (
            f"No useful {qualifier}configuration has {condition} on the validation rows. "
            f"Closest is {name} ({measured}). Try method.max_gap or a larger "
            "method.fairness_weight, or set acceptable_gap."
        )
        if len(eligible) < len(usable):
            reason += " Models without an ε are not recommended over a useful private one."
        return replace(recommendation, reasons=[reason])

    reasons = [
        f"On the validation rows ({measured}), it is the most accurate {qualifier}configuration "
        f"with {condition}, or a more private one within {ACCURACY_TOLERANCE} of that."
    ]
    if excluded_count := len(scores) - len(usable):
        reasons.append(
            f"{excluded_count} configuration(s) were ruled out, as a repeat was of no use, failed "
            "or was stopped early."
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
