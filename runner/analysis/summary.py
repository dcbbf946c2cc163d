"""Summarize a study: which model to take, how sure that is, what it cost, and its privacy."""

import math
from collections import Counter
from collections.abc import Iterator

from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.checks import check_bound
from fairveil.runner.analysis.disparity import GroupComparison, restore_counts
from fairveil.runner.analysis.findings import GroupFindings
from fairveil.runner.analysis.protections import (
    describe_image_stages,
    describe_report_protection,
    list_protections,
)
from fairveil.runner.analysis.requirements import DEFAULT_ACCEPTABLE_GAP, Recommendation
from fairveil.runner.analysis.results import RecordedTrial, StudyResults
from fairveil.runner.analysis.wording import (
    Fact,
    RateName,
    Summary,
    TargetNames,
    describe_accuracy,
    describe_check,
    describe_constant_model,
    describe_leak,
    describe_limit,
    describe_measurement,
    format_count,
)
from fairveil.tasks.output import ConstraintStatus, TrialOutput

MAX_ERROR_LENGTH = 400
# Maps a criterion to the rates that it compares, and to those that it leaves free.
_RATES: dict[str, tuple[list[RateName], list[RateName]]] = {
    "parity": (["positive_rate"], ["tpr", "fpr"]),
    "opportunity": (["tpr"], ["positive_rate", "fpr"]),
    "odds": (["tpr", "fpr"], ["positive_rate"]),
}


def summarize_recommendation(results: StudyResults, recommendation: Recommendation) -> Summary:
    """Return the summary of `recommendation`.

    Every figure of the model is that of its configuration's first repeat, on the test rows.
    """
    name = recommendation.closest or next(
        (name for name in recommendation.candidate_names if name in results.first_finished), None
    )
    reasons = " ".join(recommendation.reasons)
    if name not in results.first_finished:
        errors = Counter(
            trial.record.error
            for trial in results.failed
            if trial.configuration.name in recommendation.candidate_names
        )
        facts = [Fact("Why", reasons)] + [
            Fact("Error", f"In {format_count(count, 'trial')}: {error[:MAX_ERROR_LENGTH]}")
            for error, count in errors.most_common(1)
        ]
        protections = [describe_report_protection(results)] if results.finished else []
        return Summary(
            f"For {recommendation.subject}.", recommendation.headline, facts, protections
        )

    trial, output = results.first_finished[name]
    facts, details = [], list(_list_model_details(trial, output))
    if trial.dataset.test_count:
        facts = list(_list_test_facts(recommendation, trial, output))
    if recommendation.costs:
        facts.append(Fact("Cost", " ".join(recommendation.costs)))
    elif recommendation.model and trial.dataset.test_count:
        facts.append(Fact("Cost", "The study has no other kind of model to compare it with."))
    if recommendation.name:
        protections = list_protections(results, trial, recommendation.publishing_cost)
        details.append(Fact("Why this one", reasons))
    else:
        protections = [describe_report_protection(results)]
        role = "Closest" if recommendation.closest else "First model"
        facts = [Fact("Why", reasons), Fact(role, name), *facts]
    return Summary(
        f"For {recommendation.subject}. {get_target_names(trial).describe_selection()}",
        recommendation.headline,
        facts,
        protections,
        details,
        [*recommendation.warnings, *(output.unmerged.warnings if output.unmerged else [])],
        recommendation.model,
    )


def get_target_names(trial: RecordedTrial) -> TargetNames:
    return TargetNames(trial.dataset.target, trial.dataset.label_names)


def create_findings(trial: RecordedTrial, output: TrialOutput) -> GroupFindings:
    """Return the findings on the groups of a finished trial's test rows."""
    attribute = list_attributes(trial.dataset.sensitive, trial.dataset.group_names)[0]
    comparison = GroupComparison(restore_counts(output), attribute)
    return GroupFindings(comparison, output.metrics, get_target_names(trial))


def _list_test_facts(
    recommendation: Recommendation, trial: RecordedTrial, output: TrialOutput
) -> Iterator[Fact]:
    if output.is_collapsed:
        yield Fact("Fairness", describe_constant_model(output.metrics))
    else:
        yield from _list_fairness_facts(recommendation, trial, output)
    is_balanced = recommendation.metric == "balanced_accuracy"
    yield Fact("Accuracy", describe_accuracy(output.metrics, is_balanced=is_balanced))


def _list_fairness_facts(
    recommendation: Recommendation, trial: RecordedTrial, output: TrialOutput
) -> Iterator[Fact]:
    """Yield the answer on each bound, and the widest clear gap that no bound limits."""
    findings, goal = create_findings(trial, output), trial.configuration.fairness
    comparison, sentences = findings.comparison, []
    for bound in recommendation.bounds:
        check = check_bound(bound, comparison.counts)
        supported = round(output.metrics.get(f"supported_{bound.metric}", math.nan), 9)
        is_promised = output.constraint_status == ConstraintStatus.MET and bound.is_met_by(
            supported
        )
        if recommendation.name or math.isnan(check.value):
            sentences.append(describe_check(check, "", goal.confidence if is_promised else None))
        else:  # the reason for recommending no model is the answer on the bound
            limit, measurement = describe_limit(bound), describe_measurement(check)
            sentences.append(f"On the test rows, against {limit}, {measurement}.")

    def describe_widest_gap(rates: list[RateName], min_gap: float | None) -> str:
        disparities = filter(
            None, (comparison.find_disparity(rate, is_high_worse=False) for rate in rates)
        )
        shown = (
            d for d in disparities if min_gap is None or (d.is_clear and d.gap.value > min_gap)
        )
        widest = max(shown, key=lambda disparity: disparity.gap.value, default=None)
        return findings.names.describe_rates(widest.rate, widest.values) if widest else ""

    compared_rates, free_rates = _RATES[recommendation.bounds[0].criterion]
    if len(comparison.attribute.values) == 2:  # else the pair may not be the bound's own
        sentences.append(describe_widest_gap(compared_rates, None))
    yield Fact("Fairness", " ".join(filter(None, sentences)))
    if text := describe_widest_gap(free_rates, DEFAULT_ACCEPTABLE_GAP):
        yield Fact("Side effect" if goal.is_fair else "Other gap", text)


def _list_model_details(trial: RecordedTrial, output: TrialOutput) -> Iterator[Fact]:
    if stages := describe_image_stages(trial):
        yield Fact("Images", stages)
    if (leak_auc := output.metrics.get("leak_auc", math.nan)) >= 0:
        yield Fact("Latent", describe_leak(leak_auc))
    elif trial.configuration.tags.learns_representation and output.noise_stds:
        yield Fact(
            "Latent",
            "How well an attacker reads the group from the model's inner representation is not "
            "measured, as that needs exact rows. To measure it, run the study on public rows with "
            "data.public_holdout: true.",
        )
