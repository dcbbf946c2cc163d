"""A fit's budgets: one each for its training, validation and test rows."""

from dataclasses import dataclass

from fairveil.core.errors import UserError
from fairveil.models.data import EncodedDataset
from fairveil.models.privacy.budget import Budget, PrivacyBudget
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.models.privacy.recorder import StepRecorder


@dataclass(frozen=True)
class FitBudgets:
    """The budgets of a fit's training, validation and test rows.

    These parts are disjoint, so each part's budget has the whole ε. The object is false if the fit
    has no ε. Its budgets then give exact sums.
    """

    training: Budget
    validation: Budget
    test: Budget

    def __bool__(self) -> bool:
        return isinstance(self.training, PrivacyBudget)

    def estimate_included_rows(
        self, train: EncodedDataset, validation: EncodedDataset, recorder: StepRecorder
    ) -> None:
        """Release the counts by which sums are divided, in the parts that may have null rows."""
        for budget, rows in [(self.training, train), (self.validation, validation)]:
            if isinstance(budget, PrivacyBudget) and rows.is_included is not None:
                budget.estimate_included_rows(len(rows), recorder)

    def validate_exhausted(self, estimator_name: str) -> None:
        """Raise `UserError` if a fit under ε has not reserved all of its training budget."""
        if isinstance(self.training, PrivacyBudget) and not self.training.is_exhausted:
            raise UserError(
                f"{estimator_name} left part of its training budget unreserved, so its ledger may "
                "not cover the fit. Its last `reserve` must have fraction=1."
            )

    def get_ledger(self) -> PrivacyLedger | None:
        """Return the releases that are reserved so far, or None if no guarantee holds."""
        if not isinstance(self.training, PrivacyBudget) or self.training.is_invalidated:
            return None
        training, validation, test = (
            budget.events if isinstance(budget, PrivacyBudget) else ()
            for budget in (self.training, self.validation, self.test)
        )
        return PrivacyLedger(
            training=training, validation=validation, test=test, delta=self.training.delta
        )

    def get_final_ledger(self) -> PrivacyLedger | None:
        """Return the ledger once the whole training budget is reserved, and None until then."""
        is_final = isinstance(self.training, PrivacyBudget) and self.training.is_exhausted
        return self.get_ledger() if is_final else None
