"""The releases that a fit reserved on each part of the rows, and their ε."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from fairveil.models.privacy.accounting import MAX_EXACT_EPSILON, GaussianDpEvent, compute_epsilon


@dataclass(frozen=True, kw_only=True)
class PrivacyLedger:
    """The Gaussian releases that a fit reserved on each part of the rows.

    A row is in one part only, so the fit's ε is the largest ε of any part.
    """

    training: tuple[GaussianDpEvent, ...]
    validation: tuple[GaussianDpEvent, ...] = ()
    test: tuple[GaussianDpEvent, ...] = ()
    delta: float

    @property
    def parts(self) -> tuple[tuple[GaussianDpEvent, ...], ...]:
        return self.training, self.validation, self.test

    @property
    def epsilon(self) -> float:
        """The ε at `delta`, for tables that differ by replacing one row with a null row."""
        return compose_ledgers([self], has_one_split=True)

    @property
    def replacement_epsilon(self) -> float:
        """The ε at `delta`, for tables that differ by replacing one row's values with any others.

        Such a replacement is two changes, by way of the null row. So (ε, δ') gives (2·ε, (1 +
        exp(ε))·δ'). The selection of a rare key can happen in either table, and is charged to δ
        beforehand.
        """
        parts = [[replace(event, selection_delta=0.0) for event in part] for part in self.parts]
        events = chain.from_iterable(self.parts)
        delta = self.delta - 2 * sum(event.steps * event.selection_delta for event in events)
        bound = 1.2 * self.epsilon
        while bound < MAX_EXACT_EPSILON:
            epsilon = max(
                compute_epsilon(part, delta=delta / (1 + math.exp(bound))) for part in parts
            )
            if epsilon <= bound:
                return 2 * epsilon
            bound = 1.1 * epsilon
        return math.inf


def compose_ledgers(ledgers: Sequence[PrivacyLedger], *, has_one_split: bool) -> float:
    """Return the ε of publishing all the fits in `ledgers`, at the largest of their δ.

    With `has_one_split`, a row is in the same part in every fit. Otherwise each fit is charged for
    its training rows and for the costlier of its held-out parts.
    """
    if has_one_split:
        by_part = zip(*(ledger.parts for ledger in ledgers), strict=True)
        parts = [list(chain(*ledger_events)) for ledger_events in by_part]
    else:
        parts = [
            [
                event
                for ledger in ledgers
                for event in (*ledger.training, *_get_costlier_holdout(ledger))
            ]
        ]
    delta = max(ledger.delta for ledger in ledgers)
    return max(compute_epsilon(events, delta=delta) for events in parts)


def _get_costlier_holdout(ledger: PrivacyLedger) -> tuple[GaussianDpEvent, ...]:
    """Return the events of the validation or the test part, whichever costs more privacy.

    μ orders only Gaussian releases without sampling or selection. If either part has another kind,
    the events of both parts are returned.
    """
    both = ledger.validation + ledger.test
    if any(event.sample_rate < 1 or event.selection_delta for event in both):
        return both
    return max(ledger.validation, ledger.test, key=lambda part: sum(e.squared_mu for e in part))
