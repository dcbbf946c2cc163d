"""The adjusted models that a search tries, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairveil.models.data import Predictor
from fairveil.models.fairness.bounds import Bound
from fairveil.models.fairness.confidence import BoundSystem, RateEstimate
from fairveil.models.fairness.counters import DecisionCounts
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD, DecisionRule

# A candidate is useful only if it keeps this fraction of the unadjusted model's margin over the
# best constant prediction.
MIN_MARGIN_FRACTION = 1 / 3
# A search cannot make the rates exactly equal. So it attempts the bounds only if equal rates would
# support the first factor on them, and otherwise aims at the second times what those support.
MAX_EQUAL_RATE_FACTOR, FALLBACK_RATIO = 0.97, 1.15
_RATE_ERROR_WEIGHT = 5  # the cost of missing `selection_rate`, relative to a loss of accuracy


@dataclass(frozen=True)
class Candidate:
    """A score adjustment of the fitted model, and its results.

    Attributes:
        predictor: The adjusted model, before the decision rule.
        counts: Its counts by group, without the people who have no group.
        system: The bounds that it should meet.
        measured_factor: The largest ratio of a measured gap to the allowed one.
        supported_factor: The factor on the allowed gaps at which they hold on new rows.
        separate_factors: Such a factor for each bound apart, which is computed only if they fail.
        target_factor: The `supported_factor` to aim at. It is over 1 if the rows are too few.
        baseline_margin: See `TaskMetrics.compute_baseline_margin`.
        unadjusted: The first candidate of the search, or None for that one itself.
    """

    predictor: Predictor
    counts: DecisionCounts
    system: BoundSystem
    measured_factor: float
    supported_factor: float
    separate_factors: tuple[float, ...]
    target_factor: float
    baseline_margin: float
    unadjusted: "Candidate | None"

    @property
    def meets_bounds(self) -> bool:
        """Whether the bounds hold on new rows, at the confidence that was asked for."""
        return self.supported_factor <= 1

    @property
    def unadjusted_margin(self) -> float:
        return (self.unadjusted or self).baseline_margin

    @property
    def exceeds_baseline(self) -> bool:
        return self.baseline_margin > max(0, MIN_MARGIN_FRACTION * self.unadjusted_margin)

    @property
    def supported_bounds(self) -> list[Bound]:
        """The bounds that hold on new rows: those of `system` or tighter, if it meets them."""
        bounds = self.system.bounds
        if not self.meets_bounds:
            return [b.scale_gap(f) for b, f in zip(bounds, self.separate_factors, strict=True)]
        pairs = ((bound, bound.scale_gap(self.supported_factor)) for bound in bounds)
        return [new if old.is_met_by(new.limit) else old for old, new in pairs]  # despite rounding

    @property
    def positive_rate(self) -> float:
        """The rate of positive decisions among all rows, which only two labels have a use for."""
        events = self.system.metrics.count_events(self.counts.total, "parity")[0]
        return float(events[:, 1].sum() / max(events.sum(), 1))

    def describe_shortfall(self) -> str:
        """Return a clause that explains why the bounds may fail on new rows, and which hold."""
        supported = " and ".join(bound.format_condition() for bound in self.supported_bounds)
        confidence = f"with {100 * self.system.confidence:g}% confidence"
        if self.target_factor > 1 or (self.counts.noise_multiplier and self.measured_factor <= 1):
            return (
                f"the rows are too few to promise it {confidence}. The tightest bound that they "
                f"support is {supported}"
            )
        return (
            f"no useful model was found that holds it {confidence}. The closest holds {supported}"
        )


def create_candidate(
    predictor: Predictor,
    counts: DecisionCounts,
    estimate: RateEstimate,
    system: BoundSystem,
    rule: DecisionRule,
    earlier: Sequence[Candidate],
) -> Candidate:
    """Create the candidate of `predictor`, from its `counts` and the `estimate` of its rates.

    `earlier` has the previous candidates, of which the first is the unadjusted model. Any matrix
    after the groups' counts the people without a group, who are in no gap.
    """
    is_balanced, group_count = rule.threshold != DEFAULT_THRESHOLD, system.group_count
    rates, errors = estimate
    equal_rates = system.compute_family_means(rates, 1 / errors.var(axis=0))
    floor = system.compute_supported_factor(equal_rates, errors - errors.mean(axis=0))
    return Candidate(
        predictor,
        counts._replace(held_out=counts.held_out[:group_count], total=counts.total[:group_count]),
        system,
        float(system.compute_gap_factors(rates).max()),
        supported := system.compute_supported_factor(rates, errors),
        system.compute_separate_factors(rates, errors) if supported > 1 else (),
        1 if floor <= MAX_EQUAL_RATE_FACTOR else FALLBACK_RATIO * floor,
        float(system.metrics.compute_baseline_margin(counts.held_out, is_balanced=is_balanced)),
        earlier[0] if earlier else None,
    )


def choose_candidate(candidates: Sequence[Candidate], selection_rate: float | None) -> Candidate:
    """Return the most accurate candidate that meets the bounds, or else the closest one.

    A candidate's unused gap counts against it, since that is measured better than its accuracy. One
    that the adjustment has made nearly constant is not chosen.
    """

    def compute_rate_penalty(candidate: Candidate) -> float:
        error = abs(candidate.positive_rate - selection_rate) if selection_rate else 0
        return _RATE_ERROR_WEIGHT * error

    def compute_merit(candidate: Candidate) -> float:
        unused = gap * abs(candidate.target_factor - candidate.supported_factor)
        return candidate.baseline_margin - unused - compute_rate_penalty(candidate)

    first = candidates[0]
    rates = np.full(len(first.system.sets), first.positive_rate)
    gap = first.system.compute_allowed_gaps(rates).min()
    is_collapsed = first.system.metrics.is_collapsed
    is_rare = selection_rate or is_collapsed(first.counts.total)
    usable = [c for c in candidates if is_rare or not is_collapsed(c.counts.total)]
    feasible = [c for c in usable if c.meets_bounds] or [
        c for c in usable if c.measured_factor <= 1 and c.supported_factor <= c.target_factor
    ]
    if feasible:
        return max(feasible, key=compute_merit)
    return min(usable, key=lambda c: gap * c.supported_factor + compute_rate_penalty(c))
