"""Predict how the groups' rates respond to the Lagrange multipliers, and choose the next ones.

A point is a multiplier for each compared set of rows, and then one that lowers every score. The
rates are the gradient of the dual problem, so their response is a symmetric matrix, which BFGS
corrects by each measured point.
"""

import numpy as np
from scipy.linalg import block_diag

from fairveil.models.fairness.adjustment import solve_multipliers
from fairveil.models.fairness.confidence import BoundSystem

MAX_RADIUS = 7 / 16  # as a fraction of the allowed gap, so that a measured gap stays under it
MIN_CURVATURE_RATIO = 0.3  # Powell's damping: a step shrinks the response by at most this factor
_MARGIN_STEP_COUNT = 3


class ResponseModel:
    """A linear model of the rates around a base point.

    Rates are arrays with one for each set of `system`, and then the rate of all rows.
    """

    def __init__(
        self, system: BoundSystem, response: np.ndarray, gain: float, rates: np.ndarray
    ) -> None:
        """Start from the unadjusted `rates`, and the `response` of the sets' mean scores."""
        membership = np.eye(system.family_ids.max() + 1)[system.family_ids]
        centering = np.eye(len(response)) - membership / membership.sum(axis=0) @ membership.T
        self._system, self._centering = system, block_diag(centering, 1)
        self._response = gain * block_diag(centering @ response @ centering, 1)
        self._point, self._rates = np.zeros(len(rates)), rates
        self._margin = 1.0  # in standard errors
        self._is_scaled, self._score_response = False, response

    def estimate_gain(self, mu: np.ndarray) -> float:
        """Estimate how far a unit shift of the scores now moves a rate, along the multipliers."""
        return mu @ self._response[:-1, :-1] @ mu / max(mu @ self._score_response @ mu, 1e-12)

    def plan_point(
        self, errors: np.ndarray, aim: float, selection_rate: float | None
    ) -> np.ndarray:
        """Return the point whose predicted rates support the factor `aim` on the allowed gaps.

        Each set's rate is kept inside its bound by a multiple of the standard deviation of its
        `errors` [sample, set].
        """
        system, mu, stds = self._system, self._point[:-1], errors.std(axis=0)
        response, rates = self._response[:-1, :-1], self._rates[:-1]
        coupling, offset_step = np.zeros(len(mu)), 0.0
        if selection_rate:  # the last multiplier then follows the others, to keep that rate
            coupling = self._response[-1, :-1] / self._response[-1, -1]
            excess_rate = self._rates[-1] - selection_rate
            offset_step = excess_rate / self._response[-1, -1]
            response = response - np.outer(coupling, self._response[-1, :-1])
            rates = rates - (1 + coupling) * excess_rate
        planned, predicted = mu, rates
        for _ in range(_MARGIN_STEP_COUNT):
            allowed = system.compute_allowed_gaps(predicted).clip(1e-6)
            radii = (allowed / 2 - self._margin * stds).clip(0, MAX_RADIUS * allowed)
            planned = solve_multipliers(rates + response @ mu, response, radii, system.family_ids)
            change = response @ (planned - mu)
            predicted = rates - change + system.compute_family_means(change, stds**-2)
            excess = system.compute_supported_factor(predicted, errors) - aim
            # A set at radius 0 cannot move further in, so only the others give the slope.
            slopes = (stds / allowed)[radii > 0] if radii.any() else stds / allowed
            max_margin = (allowed / 2 / stds).max()
            self._margin = float(np.clip(self._margin + excess / 2 / slopes.max(), 0, max_margin))
        return np.append(planned, self._point[-1] + offset_step - coupling @ (planned - mu))

    def add_measurement(
        self, point: np.ndarray, rates: np.ndarray, jitter: float, *, is_new_base: bool
    ) -> None:
        """Correct the model by the `rates` that were measured at `point`.

        `jitter` is the norm of a change in the rates that may be chance alone.
        """
        step = point - self._point
        predicted, measured = self._response @ step, self._centering @ (self._rates - rates)
        surprise = measured - predicted
        trust = (size := np.maximum(predicted**2, measured**2).sum()) / (size + jitter**2)
        if (curvature := step @ predicted) > 1e-12:
            change = predicted + trust * surprise
            if (ratio := step @ change / curvature) < MIN_CURVATURE_RATIO:
                change = predicted + (change - predicted) * (1 - MIN_CURVATURE_RATIO) / (1 - ratio)
                ratio = MIN_CURVATURE_RATIO
            if not self._is_scaled:
                self._response *= ratio
                predicted, curvature, self._is_scaled = ratio * predicted, ratio * curvature, True
            self._response += np.outer(change, change) / (step @ change)
            self._response -= np.outer(predicted, predicted) / curvature
        if is_new_base:
            self._point, self._rates = point, rates + (1 - trust) / 2 * surprise
