"""One differential-privacy budget for one fit, from which Gaussian mechanisms are reserved.

The unit of privacy is a row. Two tables are neighbors when one row of either is replaced by a
null row, which adds nothing to any sum, count or gradient (the zero-out relation). Its accounting
is that of adding or removing a row, but the number of rows is the same in both tables and so is
public: sampling rates, step counts and divisors may depend on it. Every other number read from
the rows must pass through a `GaussianMechanism`.

A row that a filter excludes is a null row too. The number of the other rows is then private.
"""

import math

import numpy as np

from fairveil.models.errors import UserError
from fairveil.models.privacy.accounting import (
    GaussianDpEvent,
    calibrate_noise,
    compute_epsilon,
    compute_mu,
)
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.recorder import StepRecorder

MIN_EPSILON = 0.01
ROW_COUNT_FRACTION = 0.02
_SELECTION_DELTA_FRACTION = 1e-7


class PrivacyBudget:
    """An (ε, δ) guarantee over a table of `row_count` rows, divided among Gaussian mechanisms.

    Releases are reserved before they are made, and unused ones are not refunded. The guarantee
    holds if the calls to `reserve` depend on public values alone, so reserve every possible retry.
    """

    def __init__(self, *, epsilon: float, delta: float, row_count: int) -> None:
        if not MIN_EPSILON <= epsilon < math.inf:
            raise ValueError(f"epsilon must be finite and at least {MIN_EPSILON}, not {epsilon}")
        if not 0 < delta <= 1 / max(1, row_count) or delta == 1:
            raise ValueError(
                f"delta must be above 0 and at most 1/rows = {1 / row_count:.3g}, not {delta:g}: a "
                f"larger one allows whole rows to be published. Try delta: {0.1 / row_count:.1e}"
            )
        self.epsilon, self.delta, self.row_count = epsilon, delta, row_count
        self.included_row_count: float = row_count  # exact, or an estimate within the budget
        self.events: tuple[GaussianDpEvent, ...] = ()
        self._remaining = 1.0
        self.is_forfeited = False

    def reserve(
        self,
        *,
        fraction: float = 1.0,
        sample_rate: float = 1.0,
        steps: int = 1,
        selects: bool = False,
    ) -> GaussianMechanism:
        """Reserve `steps` releases with `fraction` of the remaining budget; by default, all of it.

        Gaussian releases compose in quadrature, so fractions are of μ², or roughly of ε²: after a
        first fraction of 0.1, the rest still gets about 95% of ε. With `selects`, any of the
        releases may be a `select_keys`.
        """
        if not (0 < fraction <= 1 and 0 < sample_rate <= 1 and steps >= 1):
            raise ValueError("fraction and sample_rate must lie in (0, 1], and steps be at least 1")
        if self.is_exhausted:
            raise RuntimeError("the privacy budget is exhausted")
        remaining = self._remaining * (1 - fraction)
        selection_delta = selects * _SELECTION_DELTA_FRACTION * self.delta
        template = GaussianDpEvent(math.inf, sample_rate, steps, selection_delta)
        event: GaussianDpEvent | None
        if remaining:
            total = compute_mu(self.epsilon, self.delta) ** 2
            event = template.with_squared_mu(fraction * self._remaining * total)
        else:  # the last reservation is the one that the accountant certifies
            event = calibrate_noise(self.events, template, self.epsilon, self.delta)
        if event is None:
            raise UserError(
                f"epsilon = {self.epsilon:g} is too small: at delta = {self.delta:g} the "
                "accountant cannot certify it with any amount of noise. Raise epsilon or delta"
            )
        self._remaining, self.events = remaining, (*self.events, event)
        return GaussianMechanism(event, self.included_row_count)

    def estimate_included_rows(self, exact_count: int, recorder: StepRecorder) -> None:
        """Release the number of rows that are not null, for the mechanisms that follow.

        An estimate that noise alone could explain is replaced by `row_count`.
        """
        mechanism = self.reserve(fraction=ROW_COUNT_FRACTION)
        (noised,) = recorder.release(mechanism, np.array([exact_count]), sensitivity=1)
        if noised < self.row_count - 2 * mechanism.event.noise_multiplier:
            self.included_row_count = max(1.0, float(noised))

    def estimate_noise_multiplier(self, fraction: float) -> float:
        """Of one release over all rows, with `fraction` of the whole budget."""
        return 1 / (compute_mu(self.epsilon, self.delta) * math.sqrt(fraction))

    def close(self) -> None:
        """Record that no further release is made."""
        self._remaining = 0

    def forfeit(self) -> None:
        """Record that the rows were also used without noise, so that no ε can be claimed."""
        self.is_forfeited = True

    @property
    def is_exhausted(self) -> bool:
        return self._remaining == 0

    @property
    def epsilon_spent(self) -> float | None:
        """The ε of everything reserved, at most `epsilon`; None once the guarantee is forfeited."""
        return None if self.is_forfeited else compute_epsilon(self.events, delta=self.delta)
