"""Summarize a study: which model to take, how sure that is, what it cost, and its privacy."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.bounds import Bound
from fairveil.models.fairness.checks import check_bound
from fairveil.runner.analysis.disparity import restore_counts
from fairveil.runner.analysis.findings import GroupFindings, SelectionFindings, create_findings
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
    describe_check,
    describe_leak,
    describe_limit,
    describe_measurement,
    format_count,
)
from fairveil.tasks.output import ConstraintStatus, TrialOutput

MAX_ERROR_LENGTH = 400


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
        facts.append(Fact("Cost", _describe_costs(recommendation, trial, output)))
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
        f"For {recommendation.subject}. {trial.wording.describe_prediction()}",
        recommendation.headline,
        facts,
        protections,
        details,
        [*recommendation.warnings, *(output.unmerged.warnings if output.unmerged else [])],
        recommendation.model,
    )


def create_trial_findings(trial: RecordedTrial, output: TrialOutput) -> GroupFindings:
    """Return the findings on the groups of a finished trial's test rows."""
    attribute = list_attributes(trial.dataset.sensitive, trial.dataset.group_names)[0]
    return create_findings(
        output.evaluation, restore_counts(output), attribute, trial.wording.names
    )


def _describe_costs(
    recommendation: Recommendation, trial: RecordedTrial, output: TrialOutput
) -> str:
    """Join the sentences on the costs, with a caveat if they set noised figures against exact."""
    sentences, comparison = list(recommendation.costs), recommendation.comparison
    epsilons = comparison.get("epsilon_spent") if comparison is not None else None
    if output.noise_stds and epsilons is not None and epsilons.isna().any():
        sentences.append(trial.wording.describe_private_figures())
    return " ".join(filter(None, sentences))


def _list_test_facts(
    recommendation: Recommendation, trial: RecordedTrial, output: TrialOutput
) -> Iterator[Fact]:
    wording, evaluation = trial.wording, output.evaluation
    if output.is_collapsed:
        yield Fact("Fairness", wording.describe_constant_model(evaluation))
    else:
        yield from _list_fairness_facts(recommendation, trial, output)
    is_balanced = recommendation.metric == "balanced_accuracy"
    performance = wording.describe_performance(evaluation, is_balanced=is_balanced)
    yield Fact(wording.performance_label, performance)


def _list_fairness_facts(
    recommendation: Recommendation, trial: RecordedTrial, output: TrialOutput
) -> Iterator[Fact]:
    """Yield the answer on each bound, and the widest clear gap that no bound limits."""
    findings, goal = create_trial_findings(trial, output), trial.configuration.fairness
    comparison, wording, sentences = findings.comparison, findings.wording, []
    bounds = [replace(bound, metrics=comparison.metrics) for bound in recommendation.bounds]
    for bound in bounds:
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
    criterion = bounds[0].criterion
    compared_rates, free_rates = wording.rates[criterion]
    sentences.append(wording.describe_gap(criterion, output.evaluation))
    sentences += _describe_bounded_rates(findings, bounds, compared_rates)
    yield Fact("Fairness", " ".join(filter(None, sentences)))
    if text := _describe_widest_gap(findings, free_rates, DEFAULT_ACCEPTABLE_GAP):
        yield Fact("Side effect" if goal.is_fair else "Other gap", text)
    yield from findings.list_group_facts()


def _describe_bounded_rates(
    findings: GroupFindings, bounds: Sequence[Bound], rates: Sequence[RateName]
) -> Iterator[str]:
    """Yield the groups' `rates` behind the gap of each of `bounds`.

    For two labels, they are given only if there are two groups. For classes or an amount, they also
    say at which class or amount the gap is measured.
    """
    if isinstance(findings, SelectionFindings):
        if len(findings.comparison.attribute.values) == 2:
            yield _describe_widest_gap(findings, rates, None)
        return
    for bound in bounds:
        comparison = replace(findings.comparison.include_small_groups(), attribute=bound.attribute)
        if widest := comparison.find_widest_disparity(rates[0]):
            yield findings.wording.describe_disparity(widest, findings.evaluation)


def _describe_widest_gap(
    findings: GroupFindings, rates: Sequence[RateName], min_gap: float | None
) -> str:
    """Describe the widest disparity in `rates`, or return an empty string if there is none.

    If `min_gap` is set, only a disparity that is clear and wider than it counts.
    """
    disparities = filter(
        None, (findings.comparison.find_disparity(rate, is_high_worse=False) for rate in rates)
    )
    shown = (
        disparity
        for disparity in disparities
        if min_gap is None or (disparity.is_clear and disparity.gap.value > min_gap)
    )
    widest = max(shown, key=lambda disparity: disparity.gap.value, default=None)
    return findings.wording.describe_disparity(widest, findings.evaluation) if widest else ""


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
