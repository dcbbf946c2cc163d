"""Find the most accurate adjustment for which `max_gap` and `min_ratio` hold on new rows.

The candidates are score adjustments of one fit, so the search trains nothing. It is Newton's method
on the Lagrange multipliers: each measured candidate corrects the estimate of where the bounds are
met. Each group's rate is kept inside them by a multiple of its own standard error.
"""

from dataclasses import dataclass

import numpy as np

from fairveil.models.fairness.adjustment import ScoreAdjustment, solve_multipliers
from fairveil.models.fairness.candidates import Candidate, choose_candidate, create_candidate
from fairveil.models.fairness.confidence import BoundSystem, RateEstimate, inflate_noise
from fairveil.models.fairness.counters import DecisionCounter
from fairveil.models.fairness.decision_rule import DecisionRule

CANDIDATE_COUNT, PRIVATE_CANDIDATE_COUNT = 20, 7
# The search ends at a candidate that leaves at most this fraction of the allowed gap unused, and
# misses `selection_rate` by at most this fraction of it.
GAP_TOLERANCE, RATE_TOLERANCE = 0.03, 0.01
MAX_RADIUS = 7 / 16  # as a fraction of the allowed gap, so that a measured gap stays under it
_MARGIN_STEP_COUNT = 3


@dataclass
class _Planner:
    """Chooses the next multipliers, with the rates modeled as unadjusted − response·μ."""

    system: BoundSystem
    response: np.ndarray
    margin: float = 1.0  # in standard errors

    def plan_multipliers(
        self, unadjusted: np.ndarray, last: RateEstimate, aim: float
    ) -> np.ndarray:
        """Return the μ whose predicted rates support the factor `aim` on the allowed gaps."""
        system, stds = self.system, last.errors.std(axis=0)
        allowed, weights = system.compute_allowed_gaps(last.rates).clip(1e-6), stds**-2
        for _ in range(_MARGIN_STEP_COUNT):
            radii = (allowed / 2 - self.margin * stds).clip(0, MAX_RADIUS * allowed)
            mu = solve_multipliers(unadjusted, self.response, radii, system.family_ids)
            rates = unadjusted - self.response @ mu
            rates += system.compute_family_means(last.rates - rates, weights)
            excess = system.compute_supported_factor(rates, last.errors) - aim
            # A set at radius 0 cannot move further in, so only the others give the slope.
            slopes = (stds / allowed)[radii > 0] if radii.any() else stds / allowed
            max_margin = (allowed / 2 / stds).max()
            self.margin = float(np.clip(self.margin + excess / 2 / slopes.max(), 0, max_margin))
        return mu


def search_candidates(
    adjustment: ScoreAdjustment,
    counter: DecisionCounter,
    system: BoundSystem,
    rule: DecisionRule,
    *,
    selection_rate: float | None = None,
    density: float = 1,
) -> Candidate:
    """Score candidates one at a time, and return the one that `choose_candidate` prefers.

    With a `selection_rate`, `density` is the density of the raw scores at the threshold.
    """
    threshold = rule.raw_threshold
    directions, response = adjustment.compute_directions(system.sets)
    optimism, planner = adjustment.compute_optimism(system.sets), _Planner(system, response)
    # The gain is how far a unit shift moves a rate. It is larger for a rare label, whose scores are
    # dense near the threshold.
    initial_gain = density if selection_rate else 0.25 / max(threshold * (1 - threshold), 1e-3)
    mu, gain, offset, caution = np.zeros(len(directions)), initial_gain, 0.0, GAP_TOLERANCE / 2
    candidates: list[Candidate] = []
    predicted, measured = [], []
    while True:
        shift = -mu @ directions
        shift[-1] += offset
        predictor = adjustment.apply_shift(shift, threshold)
        counts = counter.count_decisions(predictor, shift, rule)
        noise = inflate_noise(counts.noise_multiplier, PRIVATE_CANDIDATE_COUNT)
        estimate = system.estimate_rates(counts.total, noise)
        precisions = 1 / estimate.errors.var(axis=0)
        training_fraction = 1 - counts.held_out.sum() / max(counts.total.sum(), 1e-9)
        bias = training_fraction * gain * optimism @ mu
        corrected = estimate._replace(rates=estimate.rates + bias)
        candidates.append(create_candidate(predictor, counts, corrected, system, rule, candidates))
        last = candidates[-1]
        max_count = PRIVATE_CANDIDATE_COUNT if noise else CANDIDATE_COUNT
        if len(candidates) == max_count or _is_final(last, selection_rate):
            return choose_candidate(candidates, selection_rate)

        if selection_rate:
            offset += 0.7 * (selection_rate - last.positive_rate) / density
        for history, values in [(predicted, response @ mu), (measured, estimate.rates)]:
            history.append(values - system.compute_family_means(values, precisions))
        reduction = np.sum((measured[0] - measured[-1]) * predicted[-1])
        damping = 1e-4 / initial_gain**2
        gain = (reduction + damping * gain) / (np.sum(predicted[-1] ** 2) + damping)
        gain = float(np.clip(gain, 0.2 * initial_gain, 10 * initial_gain))
        weights = np.arange(1, len(predicted) + 1) ** (3 if noise else 6)  # late ones count most
        unadjusted = np.average(np.array(measured) + gain * np.array(predicted), 0, weights)
        if len(candidates) > 2:  # with many groups, the rates' scatter always widens the gap
            excess = last.supported_factor / last.target_factor - 1 + GAP_TOLERANCE / 2
            caution = max(GAP_TOLERANCE / 2, caution + np.clip(excess / 3, -0.03, 0.03))
        aim = (1 - caution) * last.target_factor
        mu = planner.plan_multipliers(unadjusted + bias, corrected, aim) / gain


def _is_final(candidate: Candidate, selection_rate: float | None) -> bool:
    if not candidate.unadjusted:
        return candidate.meets_bounds
    unused = 1 - candidate.supported_factor / candidate.target_factor
    rate_error = abs(candidate.positive_rate / selection_rate - 1) if selection_rate else 0
    is_close = 0 <= unused <= GAP_TOLERANCE and rate_error <= RATE_TOLERANCE
    return is_close and candidate.measured_factor <= 1
