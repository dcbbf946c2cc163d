"""Recommend a configuration by its validation metrics, if any meets the requirements."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.fairness.bounds import RATIO_NAME, Bound, MaxGap, MinRatio, resolve_bounds
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.goals import Criterion, FairnessGoal
from fairveil.runner.analysis.costs import GAP_METRICS, compare_costs
from fairveil.runner.analysis.privacy import compute_total_privacy
from fairveil.runner.analysis.results import OPTIONAL_COLUMNS, StudyResults
from fairveil.runner.storage.records import ConfigurationRecord, TrialStatus
from fairveil.tasks.output import ConstraintStatus

DEFAULT_ACCEPTABLE_GAP = 0.05
ACCURACY_TOLERANCE = 0.01  # a more private model is preferred if it loses at most this accuracy
MAX_ERROR_RATIO = 1.5  # the largest ratio of the validation gap's standard error to the bound
MAX_PLAUSIBLE_AUC = 0.99
MAX_RATE_ERROR = 0.01  # the largest deviation of the test positive rate from `selection_rate`
NO_RECOMMENDATION = "No configuration can be recommended."
_TEST_METRICS = [
    "accuracy",
    "balanced_accuracy",
    "auc",
    "positive_rate",
    "selection_rate_ratio",
    *GAP_METRICS,
    "eo_gap",
]


@dataclass(frozen=True)
class Recommendation:
    subject: str
    metric: str  # accuracy, or balanced accuracy where a threshold is not 0.5
    gap: str
    bounds: tuple[Bound, ...]  # that the recommended model must meet
    headline: str = NO_RECOMMENDATION
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    name: str | None = None  # the name of the recommended configuration
    closest: str | None = None  # `name`, or else the configuration that came closest to qualifying
    model: str | None = None
    comparison: pd.DataFrame | None = None  # test metrics of the choice and of its counterparts
    costs: tuple[str, ...] = ()
    privacy: str = ""  # a sentence on the privacy cost of publishing `model`, if it is private

    @property
    def condition(self) -> str:
        return " and ".join(bound.format_condition() for bound in self.bounds)

    @property
    def limits(self) -> dict[str, float]:
        """The limit on each bounded metric."""
        return {bound.metric: bound.limit for bound in self.bounds}


def get_acceptable_gap(configured: float | None, goals: Iterable[FairnessGoal]) -> float:
    """Return `configured`, or else the crossed groups' smallest `max_gap`, or else the default."""
    gaps = (goal.max_gap for goal in goals if isinstance(goal.max_gap, float))
    return configured or min(gaps, default=DEFAULT_ACCEPTABLE_GAP)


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
    recommendation = _define_recommendation(
        subject,
        attributes,
        [record.fairness for record in candidates.values()],
        considered[is_noised[considered.index]] if is_noised.any() else considered,
        acceptable_gap,
    )
    recommendation = _choose_configuration(
        recommendation, _score_on_validation(considered, recommendation, candidates), candidates
    )
    if not recommendation.closest:
        return recommendation
    chosen = candidates[recommendation.closest]
    if recommendation.name:
        first_repeat = trials[trials["configuration"] == recommendation.name].iloc[0]
        has_bounds = any(record.fairness.has_bound for record in candidates.values())
        if has_bounds and _is_contradicted(recommendation, first_repeat, chosen.fairness):
            reason = (
                f"The validation rows chose {recommendation.name}, but the test rows contradict "
                f"its claim to {recommendation.condition}, or show it to be of no use. No other "
                "model is chosen in its place, since that would tune on the test rows."
            )
            warnings = list(_list_test_warnings(recommendation, first_repeat, chosen.fairness))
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
                *_list_test_warnings(recommendation, first_repeat, chosen.fairness),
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


def _is_contradicted(recommendation: Recommendation, trial: pd.Series, goal: FairnessGoal) -> bool:
    """Tell whether the test rows of `trial` rule out its own bounds or the recommendation's."""

    def is_ruled_out(bound: Bound) -> bool:
        best_case = f"{RATIO_NAME}_high" if isinstance(bound, MinRatio) else "gap_low"
        value = trial.get(bound.attribute.name_metric(best_case), np.nan)
        is_measured = isinstance(bound, MinRatio) or bound.criterion == goal.measured_criterion
        return is_measured and pd.notna(value) and not bound.is_met_by(value)

    is_missed = str(trial.get("verdict")).startswith(ConstraintStatus.MISSED)
    return is_missed or any(map(is_ruled_out, recommendation.bounds))


def _list_test_warnings(
    recommendation: Recommendation, trial: pd.Series, goal: FairnessGoal
) -> Iterator[str]:
    for bound in recommendation.bounds:
        if pd.notna(value := trial.get(bound.metric)) and not bound.is_met_by(value):
            yield (
                f"On the test rows its {bound.metric} is {value:.3f}, which misses "
                f"{bound.format_condition()}."
            )
    rate = trial.get("positive_rate", goal.selection_rate)
    if goal.selection_rate and abs(rate - goal.selection_rate) > MAX_RATE_ERROR:
        yield f"It selects {rate:.1%} of the test rows, where {goal.selection_rate:.1%} was set."
    if (auc := trial.get("auc", 0)) > MAX_PLAUSIBLE_AUC:
        yield f"Its AUC is {auc:.3f}, so a column may leak the target. `fairveil check` names one."


def _define_recommendation(
    subject: str,
    attributes: Sequence[Attribute],
    goals: list[FairnessGoal],
    trials: pd.DataFrame,
    acceptable_gap: float | None,
) -> Recommendation:
    """Return a `Recommendation` that has its metric and bounds, and no configuration yet.

    It requires the tightest of the configurations' bounds on each metric. `acceptable_gap` replaces
    those on the crossed groups' gap.
    """
    criterion: Criterion = next((goal.criterion for goal in goals if goal.criterion), "parity")
    bounds: dict[str, Bound] = {}
    for goal in goals:
        for bound in resolve_bounds(replace(goal, criterion=criterion), attributes):
            if bounds.setdefault(bound.metric, bound).is_met_by(bound.limit):
                bounds[bound.metric] = bound
    if acceptable_gap or not bounds:
        bound = MaxGap(attributes[0], criterion, acceptable_gap or DEFAULT_ACCEPTABLE_GAP)
        bounds[bound.metric] = bound
    thresholds = trials.reindex(columns=["threshold"])["threshold"].dropna()
    return Recommendation(
        subject,
        "balanced_accuracy" if thresholds.ne(DEFAULT_THRESHOLD).any() else "accuracy",
        GAP_NAMES[criterion],
        tuple(bounds.values()),
    )


def _score_on_validation(
    trials: pd.DataFrame,
    recommendation: Recommendation,
    candidates: Mapping[str, ConfigurationRecord],
) -> pd.DataFrame:
    """Return each configuration's mean validation scores. No test metric is read.

    The column `bound` is the smallest gap that a bound of `recommendation` allows, and `excess` is
    the most by which a gap exceeds its bound. A configuration that was fitted to a bound is judged
    by the limit that it holds on new rows, which `supported` words. Beside such configurations, any
    other must clear the bound by a margin for its sampling error.
    """

    def compute_means(column: str) -> pd.Series:
        values = trials.reindex(columns=[column])[column].astype(float)
        return values.groupby(trials["configuration"], sort=False).mean()

    is_useful = trials.reindex(columns=["validation_useful"])["validation_useful"].eq(1)
    is_useful &= trials["status"].eq(TrialStatus.FINISHED)
    scores = pd.DataFrame(
        {
            "score": compute_means(f"validation_{recommendation.metric}"),
            "gap": compute_means(f"validation_{recommendation.gap}"),
            "gap_error": compute_means("validation_gap_error"),
            "epsilon": compute_means("epsilon_spent").round(2),
        }
    )
    highest_rate = compute_means("validation_dp_gap") / (
        1 - compute_means(f"validation_{RATIO_NAME}")
    ).clip(1e-9)
    highest_rate = highest_rate.mask(highest_rate == 0, 1)
    margin = pd.Series(0.0, scores.index)
    if trials.columns.str.startswith("supported_").any():
        confidence = max(record.fairness.confidence for record in candidates.values())
        margin = NormalDist().inv_cdf(confidence) * scores["gap_error"]
    allowed, excesses, claims = [], [], []
    for bound in recommendation.bounds:
        supported = compute_means(f"supported_{bound.metric}").round(9)
        value = supported.fillna(compute_means(f"validation_{bound.metric}"))
        slope = -highest_rate if isinstance(bound, MinRatio) else 1  # of the gap, by the metric
        excesses.append(slope * (value - bound.limit) + margin.where(supported.isna(), 0))
        allowed.append(bound.compute_allowed_gaps(highest_rate.to_numpy()[:, None]))
        claims.append(
            [
                replace(bound, limit=round(limit, 3)).format_condition() if pd.notna(limit) else ""
                for limit in supported
            ]
        )
    return scores.assign(
        bound=np.min(allowed, axis=0),
        excess=pd.concat(excesses, axis=1).max(axis=1),
        supported=[" and ".join(filter(None, texts)) for texts in zip(*claims, strict=True)],
        is_usable=is_useful.groupby(trials["configuration"]).all()
        & scores[["score", "gap"]].notna().all(axis=1),
        is_existing=[candidates[name].is_existing for name in scores.index],
        is_plaintext=[not candidates[name].tags.is_encrypted for name in scores.index],
    )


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
