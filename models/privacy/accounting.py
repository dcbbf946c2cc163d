"""Compose and calibrate Gaussian releases.

Releases over all rows compose to one Gaussian mechanism, whose ε is exact (Dong et al., 2022).
Releases over Poisson samples go through Opacus's PRV accountant (Gopi et al., 2021), to
within `PRV_TOLERANCE`. Beyond its numerical range, the looser Rényi bound applies.
"""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fairveil.models.privacy.opacus_modules import import_opacus

# Below this multiplier the accounting depends on tails beyond 9 standard deviations, near the
# limit of what `SecureRandom` reaches. A very large ε is therefore left partly unspent.
MIN_NOISE_MULTIPLIER = 0.3
PRV_TOLERANCE = 0.01  # relative to ε
MAX_EXACT_EPSILON = 500  # exp(ε) overflows soon after
MAX_PRV_EPSILON, MIN_PRV_DELTA, MAX_PRV_EVENT_COUNT = 150, 1e-8, 32
_MAX_CALIBRATION_STEP_COUNT = 24

# Opacus's binomial coefficients overflow above order 1,029.
_ORDERS = (
    *(1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2.25, 2.5, 2.75, 3.5, 4.5),
    *range(2, 12),
    *(12, 14, 16, 18, 20, 24, 28, 32, 40, 48, 64, 80, 96, 128, 192, 256, 512, 1024),
)


@dataclass(frozen=True, order=True)
class GaussianDpEvent:
    """A series of `steps` Gaussian releases, each of a sum over its own Poisson sample.

    `selection_delta` is the probability that one `select_keys` call returns a key that a single row
    holds. It is subtracted from δ for each step.
    """

    noise_multiplier: float
    sample_rate: float
    steps: int
    selection_delta: float = 0.0

    @property
    def squared_mu(self) -> float:
        """The μ² of Gaussian differential privacy.

        It is exact without sampling. With sampling it is an estimate, which is used for
        calibration.
        """
        precision = self.noise_multiplier**-2
        scale = self.steps * self.sample_rate**2
        return scale * (precision if self.sample_rate == 1 else math.expm1(precision))

    def with_squared_mu(self, squared_mu: float) -> Self:
        ratio = squared_mu / (self.steps * self.sample_rate**2)
        precision = ratio if self.sample_rate == 1 else math.log1p(ratio)
        return replace(self, noise_multiplier=max(MIN_NOISE_MULTIPLIER, precision**-0.5))


def compute_epsilon(events: Iterable[GaussianDpEvent], *, delta: float) -> float:
    """Return the ε at `delta` of the composition of all `events` on the same rows."""
    events = list(events)
    delta -= sum(event.steps * event.selection_delta for event in events)
    if not events or delta <= 0:
        return math.inf if events else 0.0
    counts = Counter(event for event in events if event.sample_rate < 1)
    merged = sorted(replace(event, steps=count * event.steps) for event, count in counts.items())
    if squared_mu := sum(event.squared_mu for event in events if event.sample_rate == 1):
        merged.append(GaussianDpEvent(squared_mu**-0.5, 1, 1))
    return _compute_merged_epsilon(tuple(merged), delta)


@lru_cache(maxsize=1024)
def compute_mu(epsilon: float, delta: float) -> float:
    """Return the μ of a single Gaussian release that has exactly this `epsilon` and `delta`."""
    from scipy.optimize import brentq

    epsilon = min(epsilon, MAX_EXACT_EPSILON)
    return float(brentq(lambda mu: _compute_gaussian_delta(epsilon, mu) - delta, 1e-300, 100))


@lru_cache(maxsize=1024)
def calibrate_noise(
    events: tuple[GaussianDpEvent, ...], template: GaussianDpEvent, epsilon: float, delta: float
) -> GaussianDpEvent | None:
    """Return `template` with the least noise that keeps it and `events` within `epsilon`.

    The search aims to spend `epsilon` to within 1%, and returns None if it finds no sufficient
    noise. Each step solves for the noise by μ, and corrects the target by what the accountant
    certifies. Where that estimate is poor, as with few sampled steps, it bisects.
    """
    is_sampled = any(event.sample_rate < 1 for event in (*events, template))
    target, best = epsilon * (1 - (2 * PRV_TOLERANCE if is_sampled else 1e-5)), None
    low, high = 0.0, math.inf  # noise multipliers: too small, and sufficient
    for _ in range(_MAX_CALIBRATION_STEP_COUNT):
        available = compute_mu(target, delta) ** 2 - sum(event.squared_mu for event in events)
        event = template.with_squared_mu(available) if available > 0 else template
        if not low < event.noise_multiplier < high:
            midpoint = math.sqrt(max(low, MIN_NOISE_MULTIPLIER) * high)
            event = replace(template, noise_multiplier=midpoint if best else max(2 * low, 1))
        actual = compute_epsilon([*events, event], delta=delta)
        if actual > epsilon:
            low = event.noise_multiplier
        else:
            best, high = event, event.noise_multiplier
            if actual > 0.99 * epsilon or high < 1.002 * max(low, MIN_NOISE_MULTIPLIER):
                break
        target *= float(np.clip(0.997 * epsilon / max(actual, 1e-300), 0.5, 2))
    return best


def _compute_gaussian_delta(epsilon: float, mu: float) -> float:
    """Return the δ at `epsilon` of a μ-Gaussian mechanism (Dong et al., 2022)."""
    from scipy.special import ndtr

    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon) * ndtr(-mu / 2 - epsilon / mu))


@lru_cache(maxsize=1024)
def _compute_merged_epsilon(events: tuple[GaussianDpEvent, ...], delta: float) -> float:
    from scipy.optimize import brentq

    if len(events) == 1 and events[0].sample_rate == 1:
        get_delta = partial(_compute_gaussian_delta, mu=1 / events[0].noise_multiplier)
        if get_delta(0) <= delta:
            return 0.0
        if get_delta(MAX_EXACT_EPSILON) < delta:
            return float(brentq(lambda epsilon: get_delta(epsilon) - delta, 0, MAX_EXACT_EPSILON))
    bound = _compute_renyi_epsilon(events, delta)
    if bound > MAX_PRV_EPSILON or delta < MIN_PRV_DELTA or len(events) > MAX_PRV_EVENT_COUNT:
        return bound
    return min(bound, _compute_prv_epsilon(events, delta, PRV_TOLERANCE * max(bound, 0.1)))


def _compute_prv_epsilon(events: tuple[GaussianDpEvent, ...], delta: float, error: float) -> float:
    """Compute ε as Opacus's `PRVAccountant` does, but on a domain that has a fast FFT.

    That class sizes its domain from Rényi bounds at 151 orders, which takes most of its time.
    `error` is the tolerance on ε, and the result is the upper estimate.
    """
    from scipy.fft import next_fast_len

    prv, delta_error = import_opacus("accountants.analysis.prv"), delta / 1000
    step_count = sum(event.steps for event in events)
    # Remark 5.6 and Theorem 5.5 of Gopi et al. give the radius and the mesh.
    single_delta = delta_error / (8 * step_count)
    radius = 3 + max(
        _compute_renyi_epsilon(events, delta_error / 4),
        *(_compute_renyi_epsilon([replace(event, steps=1)], single_delta) for event in events),
    )
    mesh = error / math.sqrt(step_count * math.log(12 / delta_error) / 2)
    half_size = next_fast_len(math.ceil(radius / mesh) + 1, real=True)
    domain = prv.Domain(-(half_size - 1) * mesh, half_size * mesh, 2 * half_size)
    with np.errstate(divide="ignore"):  # the logarithm of 1 − sample_rate
        variables = [
            prv.discretize(
                prv.TruncatedPrivacyRandomVariable(
                    prv.PoissonSubsampledGaussianPRV(event.sample_rate, event.noise_multiplier),
                    domain.t_min,
                    domain.t_max,
                ),
                domain,
            )
            for event in events
        ]
    composed = prv.compose_heterogeneous(variables, [event.steps for event in events])
    return max(0.0, float(composed.compute_epsilon(delta, delta_error, error)[2]))


def _compute_renyi_epsilon(events: Iterable[GaussianDpEvent], delta: float) -> float:
    divergences = sum(
        event.steps * _compute_divergences(event.noise_multiplier, event.sample_rate)
        for event in events
    )
    with warnings.catch_warnings():
        # The bound is valid at every order, including the first and the last.
        warnings.filterwarnings("ignore", message="Optimal order is the")
        epsilon, _ = import_opacus("accountants.analysis.rdp").get_privacy_spent(
            orders=list(_ORDERS), rdp=divergences, delta=delta
        )
    return max(float(epsilon), 0.0)


@lru_cache(maxsize=4096)
def _compute_divergences(noise_multiplier: float, sample_rate: float) -> NDArray[np.float64]:
    # Here Opacus takes up to a second for fractional orders. The divergence grows with the order,
    # so that of the next whole order bounds it.
    is_slow = 0.4 < sample_rate < 1 and noise_multiplier > 2
    divergences = import_opacus("accountants.analysis.rdp").compute_rdp(
        q=sample_rate,
        noise_multiplier=noise_multiplier,
        steps=1,
        orders=[math.ceil(order) if is_slow else order for order in _ORDERS],
    )
    return np.asarray(divergences, dtype=np.float64)
