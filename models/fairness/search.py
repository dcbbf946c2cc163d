"""Find the most accurate adjustment for which `max_gap` and `min_ratio` hold on new rows.

The candidates are score adjustments of one fit, so the search trains nothing. It is a quasi-Newton
method on the Lagrange multipliers: each measured candidate corrects the estimate of where the
bounds are met.
"""

import numpy as np

from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.fairness.candidates import Candidate, choose_candidate, create_candidate
from fairveil.models.fairness.confidence import BoundSystem, RateEstimate, inflate_noise
from fairveil.models.fairness.counters import DecisionCounter
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.response_model import ResponseModel

CANDIDATE_COUNT, PRIVATE_CANDIDATE_COUNT = 20, 7
# The search ends at a candidate that leaves at most this fraction of the allowed gap unused, and
# misses `selection_rate` by at most this fraction of it.
GAP_TOLERANCE, RATE_TOLERANCE = 0.03, 0.01
_MAX_SETBACK = 0.3  # the search steps back from a candidate that is this much further from its goal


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
    threshold, candidates, metrics = rule.raw_threshold, list[Candidate](), system.metrics
    # Each controlled set has a multiplier. An amount's other sets lie between two of those.
    shift_ids = metrics.list_shift_ids(system.set_comparison_ids.max() + 1)
    is_controlled = shift_ids[system.set_comparison_ids] >= 0
    controlled = system if is_controlled.all() else system.select_comparisons(shift_ids >= 0)
    shift_ids = shift_ids[system.set_comparison_ids][is_controlled]
    directions, response = adjustment.compute_directions(controlled.sets)
    optimism = adjustment.compute_optimism(system.sets)[:, is_controlled]

    def measure_point(point: np.ndarray, gain: float) -> tuple[np.ndarray, np.ndarray]:
        """Add the candidate at `point`, and return the controlled sets' rates and their errors."""
        shift = np.squeeze(-np.eye(shift_ids.max() + 1)[shift_ids].T * point[:-1] @ directions)
        shift[..., -1] -= point[-1]
        predictor = adjustment.apply_shift(shift, rule)
        counts = counter.count_decisions(predictor, shift, rule)
        noise = inflate_noise(counts.noise_multiplier, PRIVATE_CANDIDATE_COUNT)
        rates, errors = system.estimate_rates(counts.total, noise)
        held_out_count, total_count = (metrics.count_rows(part).sum() for part in counts[:2])
        training_fraction = 1 - held_out_count / max(total_count, 1e-9)
        estimate = RateEstimate(rates + training_fraction * gain * optimism @ point[:-1], errors)
        candidates.append(create_candidate(predictor, counts, estimate, system, rule, candidates))
        rates = np.append(estimate.rates[is_controlled], candidates[-1].positive_rate)
        return rates, errors[:, is_controlled]

    rates, errors = measure_point(np.zeros(len(directions) + 1), 0)
    if (base := candidates[0]).meets_bounds:
        return base
    gains = metrics.compute_shift_gains(base.counts.total, system.bounds[0].criterion, rule.edges)
    gains = gains[np.ix_(system.set_comparison_ids, shift_ids)]
    response, optimism = response * gains[is_controlled], optimism * gains
    # A rare label's scores are dense near the threshold.
    gain = density if selection_rate else 0.25 / max(threshold * (1 - threshold), 1e-3)
    model, caution = ResponseModel(controlled, response, gain, rates), GAP_TOLERANCE / 2
    noise = base.counts.noise_multiplier
    sizes = controlled.count_set_rows(base.counts.total).clip(1)
    jitter = float(np.hypot(2, noise) * np.linalg.norm(1 / sizes))
    uncontrolled_excess = 0.0
    for index in range(1, PRIVATE_CANDIDATE_COUNT if noise else CANDIDATE_COUNT):
        aim = (1 - caution) * base.target_factor - uncontrolled_excess
        point = model.plan_point(errors, aim, selection_rate)
        rates, new_errors = measure_point(point, model.estimate_gain(point[:-1]))
        last = candidates[-1]
        if _is_final(last, selection_rate):
            break
        distances = [_compute_distance(c, selection_rate) for c in (base, last)]
        is_new_base = distances[1] <= distances[0] + _MAX_SETBACK
        model.add_measurement(point, rates, jitter, is_new_base=is_new_base)
        if is_new_base:
            base, errors = last, new_errors
            controlled_factor = controlled.compute_supported_factor(rates[:-1], errors)
            uncontrolled_excess = last.supported_factor - controlled_factor
        if index > 1:  # with many groups, the rates' scatter always widens the gap
            excess = last.supported_factor / last.target_factor - 1 + GAP_TOLERANCE / 2
            caution = max(GAP_TOLERANCE / 2, caution + np.clip(excess / 3, -0.02, 0.02))
    return choose_candidate(candidates, selection_rate)


def _compute_rate_error(candidate: Candidate, selection_rate: float | None) -> float:
    return abs(candidate.positive_rate / selection_rate - 1) if selection_rate else 0


def _compute_distance(candidate: Candidate, selection_rate: float | None) -> float:
    excess = max(0, candidate.supported_factor - candidate.target_factor)
    return excess + _compute_rate_error(candidate, selection_rate)


def _is_final(candidate: Candidate, selection_rate: float | None) -> bool:
    unused = 1 - candidate.supported_factor / candidate.target_factor
    is_at_rate = _compute_rate_error(candidate, selection_rate) <= RATE_TOLERANCE
    return 0 <= unused <= GAP_TOLERANCE and is_at_rate and candidate.measured_factor <= 1
