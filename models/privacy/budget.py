"""One differential-privacy budget for one fit, from which Gaussian mechanisms are reserved.

The unit of privacy is a row. Two tables are neighbors when one row of either is replaced by a
null row, which adds nothing to any sum, count or gradient (the zero-out relation). Its accounting
is that of adding or removing a row, but the number of rows is the same in both tables and so is
public: sampling rates, step counts and divisors may depend on it. Every other number read from
the rows must pass through a `GaussianMechanism`.

A row that a filter excludes is a null row too. The number of the other rows is then private.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.privacy.accounting import (
    GaussianDpEvent,
    calibrate_noise,
    compute_epsilon,
    compute_mu,
)
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.privacy.row_sums import ExactSums, PrivateRowSums, ReplayedSums, RowSums

MIN_EPSILON = 0.01
ROW_COUNT_FRACTION = 0.02
_SELECTION_DELTA_FRACTION = 1e-7


class Budget(Protocol):
    """The source of all the `RowSums` over one part of the rows."""

    @property
    def row_count(self) -> int:
        """The public number of rows in the part, null rows included."""

    @property
    def noise_factor(self) -> float:
        """The ratio of a release's noise to what ε requires. It exceeds 1 across sites."""

    def reserve(self, *, fraction: float = 1.0, steps: int = 1) -> RowSums:
        """Reserve releases before they are made.

        Args:
            fraction: The fraction of the remaining budget to spend on them.
            steps: The number of releases.

        Returns:
            The `RowSums` that makes those releases.

        Raises:
            RuntimeError: If the budget is exhausted.
        """

    def estimate_noise_multiplier(self, fraction: float) -> float:
        """Estimate the noise of one release.

        Args:
            fraction: The fraction of the whole budget that the release would take.

        Returns:
            Its noise multiplier, which is 0 if the rows need no protection.
        """

    def filter_exact_rows(self, rows: Any) -> Any:
        """Select the rows that may be read directly, without any `RowSums`.

        Args:
            rows: Rows of this part, in any container that can be sliced.

        Returns:
            All of `rows` if they need no protection, and otherwise an empty slice.
        """


@dataclass(frozen=True)
class ExactBudget:
    """The `Budget` of rows that need no protection."""

    row_count: int
    noise_factor = 1.0

    def reserve(self, *, fraction: float = 1.0, steps: int = 1) -> RowSums:
        return ExactSums(self.row_count)

    def estimate_noise_multiplier(self, fraction: float) -> float:
        return 0.0

    def filter_exact_rows(self, rows: Any) -> Any:
        return rows


class PrivacyBudget:
    """An (ε, δ) guarantee over a table of `row_count` rows, divided among Gaussian mechanisms.

    Releases are reserved before they are made, and unused ones are not refunded. The guarantee
    holds if the calls to `reserve` depend on public values alone, so reserve every possible retry.
    """

    noise_factor = 1.0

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
        self.is_invalidated = False

    def reserve(
        self,
        *,
        fraction: float = 1.0,
        sample_rate: float = 1.0,
        steps: int = 1,
        selects: bool = False,
    ) -> PrivateRowSums:
        """Reserve `steps` releases with `fraction` of the remaining budget; by default, all of it.

        Gaussian releases compose in quadrature, so fractions are of μ², or roughly of ε²: after a
        first fraction of 0.1, the rest still gets about 95% of ε. With `selects`, any of the
        releases may be a `select_keys`.
        """
        event = self.charge(
            fraction=fraction, sample_rate=sample_rate, steps=steps, selects=selects
        )
        return self._create_mechanism(event, self.included_row_count)

    def charge(
        self, *, fraction: float, sample_rate: float = 1.0, steps: int, selects: bool = False
    ) -> GaussianDpEvent:
        """Spend the budget as `reserve` does, for releases that were made elsewhere."""
        if not (0 < fraction <= 1 and 0 < sample_rate <= 1 and steps >= 1):
            raise ValueError(
                f"fraction={fraction} and sample_rate={sample_rate} must lie in (0, 1], and "
                f"steps={steps} must be at least 1"
            )
        if self.is_exhausted:
            raise RuntimeError("the privacy budget is exhausted")
        remaining = self._remaining * (1 - fraction)
        selection_delta = _SELECTION_DELTA_FRACTION * self.delta if selects else 0.0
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
        return event

    def reserve_disjoint(self, batch_sizes: Sequence[int], *, steps: int) -> list[RowSums]:
        """Reserve the rest of the budget for `steps` releases over each of these disjoint batches.

        A row is in one batch only, so all the batches' releases cost as much as one batch's.
        """
        self.reserve(steps=steps)
        return [self._create_mechanism(self.events[-1], size) for size in batch_sizes]

    def filter_exact_rows(self, rows: Any) -> Any:
        return rows[:0]

    def estimate_included_rows(self, exact_count: int, recorder: StepRecorder) -> None:
        """Release the number of rows that are not null, for the mechanisms that follow.

        An estimate that noise alone could explain is replaced by `row_count`.
        """
        sums = ReplayedSums(self.reserve(fraction=ROW_COUNT_FRACTION), recorder)
        (noised,) = sums.release(np.array([exact_count]), sensitivity=1)
        if noised < self.row_count - 2 * sums.noise_multiplier:
            self.included_row_count = max(1.0, float(noised))

    def estimate_noise_multiplier(self, fraction: float) -> float:
        """Return the noise multiplier of one release with `fraction` of the whole budget."""
        return self.noise_factor / (compute_mu(self.epsilon, self.delta) * math.sqrt(fraction))

    def invalidate_guarantee(self) -> None:
        """Record that the rows were also used without noise, so that no ε can be claimed."""
        self.is_invalidated = True

    @property
    def is_exhausted(self) -> bool:
        return self._remaining == 0

    @property
    def epsilon_spent(self) -> float | None:
        """The ε of everything reserved, at most `epsilon`, or None if no guarantee holds."""
        return None if self.is_invalidated else compute_epsilon(self.events, delta=self.delta)

    def _create_mechanism(self, event: GaussianDpEvent, row_count: float) -> PrivateRowSums:
        return GaussianMechanism(event, row_count)
