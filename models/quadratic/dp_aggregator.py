"""Differential privacy for the quadratic network, without clipping.

Clipping needs a comparison, which CKKS cannot afford. But each row has a norm of at most 1 and the
key holder knows the weights, so it can bound what any one row adds to the sums, and add Gaussian
noise of that size as it decrypts them. docs/privacy.md derives the bounds.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import minimize_scalar

from fairveil.models.linear.moments import release_moments
from fairveil.models.privacy.budget import Budget, PrivacyBudget
from fairveil.models.privacy.row_sums import RowSums
from fairveil.models.quadratic.aggregator import AggregatorWrapper, GradientAggregator
from fairveil.models.quadratic.weights import BatchSums, QuadraticWeights
from fairveil.models.target import BINARY_TARGET, Target

MOMENTS_FRACTION = 0.8


def compute_moments_allowance(row_count: int, width: int) -> float:
    """Return the fraction by which the moments' sensitivity is widened for CKKS error.

    Neighboring data sets are compared under the same encryption randomness. Their errors then
    cancel, except for the changed row's share and the rounding of whatever depends on that row.
    """
    return float(0.02 + 1e-4 * np.sqrt(width) * max(1, row_count / 4096) ** (5 / 6))


def compute_step_allowance(
    weights: QuadraticWeights, constant: float, row_count: int, max_error: float
) -> float:
    """Return the fraction by which a step's sensitivity is widened for CKKS error.

    `max_error` bounds ‖δ‖. The result is over ten times the error that was measured.

    The error is inversely proportional to the scaled size of z, which the key holder chooses by the
    cube root below. A unit's sums are divided by the root of its outgoing weight, error included.
    Units that cancel in the output shrink δ, and not its error.
    """
    strengths = np.linalg.norm(weights.w2, axis=1)
    imbalance = np.clip(strengths.max() / strengths.min().clip(1e-300), 1, 1e6)
    max_hidden = max((np.linalg.norm(weights.w1, axis=0) * np.sqrt(strengths)).max(), 2.0**-20)
    block_count, uncancelled_error = max(1, row_count / 4096), weights.compute_error_bound()
    inverse_scale = np.cbrt(block_count * uncancelled_error * constant / max_hidden**2)
    cancellation = max(1, uncancelled_error / max_error)
    return float(
        0.02 + 1.5e-3 * np.sqrt(len(weights.w1) * imbalance) * inverse_scale * cancellation
    )


def bound_quadratic_form(form: np.ndarray, constant: float) -> float:
    """Return an upper bound on xᵀ·form·x over the rows x of norm ≤ 1 that end in `constant`.

    Adding t·(x_last² − constant²), which is zero, gives a bound for every t. The least is tight.
    """

    def compute_bound(t: float) -> float:
        shifted = form.copy()
        shifted[-1, -1] += t
        return max(np.linalg.eigvalsh(shifted)[-1], 0) - t * constant**2

    search_radius = 4 * np.linalg.norm(form) / constant**2 + 1e-12
    solution = minimize_scalar(
        compute_bound,
        bounds=(-search_radius, search_radius),
        options={"xatol": 1e-5 * search_radius},
    )
    return compute_bound(solution.x)


def compute_row_bounds(weights: QuadraticWeights, constant: float) -> tuple[float, float]:
    """Return the largest output error ‖δ‖ and pre-activation ‖z‖ that any row can have."""
    max_errors = []
    for outgoing, bias in zip(weights.w2.T, weights.bias, strict=True):
        form = weights.w1 * outgoing @ weights.w1.T
        highest, lowest = (
            bias + sign * bound_quadratic_form(sign * form, constant) for sign in (1, -1)
        )
        max_errors.append(max(highest, 1 - lowest))  # against any label from 0 to 1
    return float(np.hypot(*max_errors)), float(
        np.sqrt(bound_quadratic_form(weights.w1 @ weights.w1.T, constant))
    )


@dataclass(frozen=True)
class DPAggregator(AggregatorWrapper):
    """A `GradientAggregator` that adds Gaussian noise to the sums of `inner`."""

    constant: float
    moments_mechanism: RowSums
    batch_mechanisms: list[RowSums]
    target: Target

    @property
    def moment_noise_std(self) -> float:
        own = self.moments_mechanism.noise_multiplier * self._moments_sensitivity
        return float(np.hypot(own, self.inner.moment_noise_std))

    def aggregate_moments(self) -> np.ndarray:
        return self._moments

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        max_error, max_hidden = compute_row_bounds(weights, self.constant)
        error_weight = 0.25 * max_hidden  # of Σ δ in the joint release; it adds little sensitivity
        allowance = compute_step_allowance(
            weights, self.constant, self.batch_sizes[batch_index], max_error
        )
        sensitivity = (1 + allowance) * max_error * np.hypot(max_hidden, error_weight)
        exact = self.inner.aggregate_batch(weights, batch_index)
        joint = np.append(exact.products, error_weight * exact.errors)
        noised = self.batch_mechanisms[batch_index].release(joint, sensitivity=sensitivity)
        products = noised[:-2].reshape(exact.products.shape)
        return BatchSums(products, noised[-2:] / error_weight, exact.row_count)

    @property
    def _moments_sensitivity(self) -> float:
        return 1 + compute_moments_allowance(sum(self.batch_sizes), self.width)

    @cached_property
    def _moments(self) -> np.ndarray:
        return release_moments(
            self.inner.aggregate_moments(),
            self.constant,
            None if self.has_null_rows else sum(self.batch_sizes),
            self.moments_mechanism,
            self._moments_sensitivity,
            self.target,
        )


def protect_aggregator(
    inner: GradientAggregator,
    constant: float,
    epoch_count: int,
    budget: Budget,
    target: Target = BINARY_TARGET,
) -> GradientAggregator:
    """Reserve the rest of `budget` for the sums of `inner`. Exact rows need no wrapper.

    Fixed batches earn no amplification by sampling, so a row pays once for each epoch.
    """
    if not isinstance(budget, PrivacyBudget):
        return inner
    moment_sums = budget.reserve(fraction=MOMENTS_FRACTION if epoch_count else 1)
    batch_sums = (
        budget.reserve_disjoint(inner.batch_sizes, steps=epoch_count) if epoch_count else []
    )
    return DPAggregator(inner.without_rounding(), constant, moment_sums, batch_sums, target)
