"""Releases that are summed over sites, each of which adds its own noise before anything leaves.

Every site runs the same fit on its own rows, and gets the same totals. docs/federation.md has the
argument for the guarantee.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.goals import PrivacyGoal
from fairveil.models.privacy.accounting import (
    PRV_TOLERANCE,
    GaussianDpEvent,
    compute_epsilon,
    compute_mu,
)
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.grid import get_grid_spacing
from fairveil.models.privacy.ledger import PrivacyLedger, compose_ledgers
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.row_sums import PrivateRowSums

MAX_SHARED_KEY_COUNT = 256
_MAX_NOISE_STDS = 12


class SiteLink(Protocol):
    """The two ways in which a value leaves a site. All sites must make the same calls."""

    def sum_integers(self, values: np.ndarray, unit: float) -> np.ndarray:
        """Add up one array from each site, so that nobody sees any but the total.

        Args:
            values: This site's noised sums, as a vector of int64.
            unit: The power of two that a value of 1 stands for.

        Returns:
            The total of all sites' `values`.
        """

    def share_counts(self, counts: Mapping[str, float]) -> dict[str, float]:
        """Publish names and their counts to the host and the other sites.

        Args:
            counts: The names that this site has selected within its budget, with noised counts.

        Returns:
            Each name that any site has selected, with the sum of those sites' counts.
        """


@dataclass(frozen=True)
class NoiseSharing:
    """How the sites divide the noise: any `honest_count` of them together add all that ε needs."""

    site_count: int
    honest_count: int = 1

    @property
    def own_factor(self) -> float:
        """The standard deviation of one site's noise, relative to what ε needs."""
        return self.honest_count**-0.5

    @property
    def total_factor(self) -> float:
        """The standard deviation of all sites' noise together, relative to what ε needs."""
        return self.own_factor * math.sqrt(self.site_count)


class FederatedBudget(PrivacyBudget):
    """A `PrivacyBudget` over all sites' rows, which `row_count` counts."""

    def __init__(self, link: SiteLink, sharing: NoiseSharing, **goal: Any) -> None:
        super().__init__(**goal)
        self._link, self._sharing, self.noise_factor = link, sharing, sharing.total_factor

    def _create_mechanism(self, event: GaussianDpEvent, row_count: float) -> PrivateRowSums:
        return FederatedMechanism(event, row_count, self._link, self._sharing, self.row_count)


class FederatedMechanism(GaussianMechanism):
    """The `PrivateRowSums` of all sites' rows, of which there are at most `max_row_count`."""

    def __init__(
        self,
        event: GaussianDpEvent,
        row_count: float,
        link: SiteLink,
        sharing: NoiseSharing,
        max_row_count: int,
    ) -> None:
        super().__init__(event, row_count)
        self._link, self._sharing, self._max_row_count = link, sharing, max_row_count

    @property
    def noise_multiplier(self) -> float:
        return self.event.noise_multiplier * self._sharing.total_factor

    def release(self, total: np.ndarray, *, sensitivity: float) -> np.ndarray:
        """Add this site's noise to its own `total`, and return the sum over all sites."""
        if not np.isfinite(total).all():
            raise FloatingPointError("a sum over this site's rows is not finite")
        noise_std = self.event.noise_multiplier * sensitivity * self._sharing.own_factor
        noised, unit = self._add_noise(total, noise_std), get_grid_spacing(noise_std)
        pooled = unit * self._link.sum_integers((noised / unit).astype(np.int64).ravel(), unit)
        max_noise = _MAX_NOISE_STDS * self.noise_multiplier
        if np.abs(pooled).max(initial=0) > sensitivity * (self._max_row_count + max_noise):
            raise UserError(
                f"a total is larger than {self._max_row_count:,} rows can give, so the host or a "
                "site sent wrong sums."
            )
        return pooled.reshape(noised.shape)

    def select_keys(self, counts: Mapping[str, int]) -> dict[str, float]:
        """Release the keys that are common at any one site, largest noised count first.

        The host sees which site names a key, so each site adds the whole noise here. A key's count
        covers only the sites that selected it.
        """
        own = dict(islice(super().select_keys(counts).items(), MAX_SHARED_KEY_COUNT))
        totals = self._link.share_counts(own)  # one message, so that a replay draws nothing again
        return dict(sorted(totals.items(), key=lambda pair: (-pair[1], pair[0])))


@dataclass(frozen=True)
class SiteAccountant:
    """The cost of a study to the people of one site.

    Attributes:
        delta: The δ at which this site states every ε.
        trusted_fraction: The fraction of the noise's variance that comes from this site, or from
            other sites that it trusts.
        has_one_split: Whether a row is in the same part of the split in every trial.
    """

    delta: float
    trusted_fraction: float
    has_one_split: bool

    def forecast_epsilon(self, goals: Sequence[PrivacyGoal]) -> float:
        """Estimate the total ε of trials with these `goals`, as if no release were sampled.

        Sampled releases compose to about the same, within the accountant's tolerance. They compose
        to more if the batches are very small, or if only a part of their noise is trusted.
        """
        squared_mu = sum(
            compute_mu(goal.epsilon or math.inf, goal.delta or self.delta) ** 2 for goal in goals
        )
        squared_mu *= (1 if self.has_one_split else 2) / self.trusted_fraction
        epsilon = compute_epsilon([GaussianDpEvent(squared_mu**-0.5, 1, 1)], delta=self.delta)
        return epsilon * (1 + 2 * PRV_TOLERANCE if len(goals) > 1 else 1)

    def compute_epsilon(self, ledgers: Iterable[PrivacyLedger]) -> float:
        """Return the total ε of the releases in `ledgers`, counting only the trusted noise."""

        def discount(events: Sequence[GaussianDpEvent]) -> tuple[GaussianDpEvent, ...]:
            factor = math.sqrt(self.trusted_fraction)
            return tuple(replace(e, noise_multiplier=factor * e.noise_multiplier) for e in events)

        discounted = [
            PrivacyLedger(training=training, validation=validation, test=test, delta=self.delta)
            for ledger in ledgers
            for training, validation, test in [map(discount, ledger.parts)]
        ]
        return compose_ledgers(discounted, has_one_split=self.has_one_split) if discounted else 0.0
