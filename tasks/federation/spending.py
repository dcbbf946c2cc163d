"""Check each round against the site's limit, by the accountant, before the round is sent."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from fairveil.models.privacy.federated import (
    FederatedBudget,
    NoiseSharing,
    SiteAccountant,
    SiteLink,
)
from fairveil.models.privacy.fit_budgets import FitBudgets
from fairveil.models.privacy.ledger import PrivacyLedger


class SpendingGuard:
    """The source of the trials' budgets, which charges the site's ledger for what they reserve.

    Args:
        sharing: How the sites divide the noise.
        accountant: Composes the trials' releases.
        charge: Charges the study's total ε so far, or raises `UserError`.
    """

    def __init__(
        self, sharing: NoiseSharing, accountant: SiteAccountant, charge: Callable[[float], None]
    ) -> None:
        self._sharing, self._accountant, self._charge = sharing, accountant, charge
        self._finished: list[PrivacyLedger] = []
        self._budgets: dict[int, list[FederatedBudget]] = defaultdict(list)  # by trial
        self._event_count = 0

    def add_finished(self, ledgers: Iterable[PrivacyLedger | None]) -> None:
        """Include the `ledgers` of the trials that finished before the site was restarted."""
        self._finished += filter(None, ledgers)

    def create_budget(self, link: SiteLink, trial_index: int, **goal: Any) -> FederatedBudget:
        """Create the budget of the next part of a trial's rows: training, validation or test."""
        self._budgets[trial_index].append(budget := FederatedBudget(link, self._sharing, **goal))
        return budget

    def charge_reservations(self) -> None:
        """Charge the total of all that is reserved so far.

        Raises:
            UserError: If the site does not accept that total.
        """
        event_count = sum(len(part.events) for parts in self._budgets.values() for part in parts)
        if event_count != self._event_count:
            running = (FitBudgets(*parts).get_ledger() for parts in self._budgets.values())
            ledgers = [*self._finished, *filter(None, running)]
            self._charge(self._accountant.compute_epsilon(ledgers))
            self._event_count = event_count
