"""A fit's budgets: one each for its training, validation and test rows."""

from dataclasses import dataclass
from typing import Self

from fairveil.models.config import MethodTags, get_default_delta
from fairveil.models.errors import UserError
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.ledger import PrivacyLedger


@dataclass(frozen=True)
class PrivacyBudgets:
    """The parts are disjoint, so each budget has the whole ε. Public rows have no budget."""

    training: PrivacyBudget
    validation: PrivacyBudget | None
    test: PrivacyBudget | None

    @classmethod
    def from_tags(
        cls,
        tags: MethodTags,
        train_count: int,
        validation_count: int,
        test_count: int = 0,
        *,
        has_public_holdout: bool = False,
    ) -> Self | None:
        """None without `epsilon`. Raises `UserError` for an ε or δ that cannot be met."""
        if not tags.epsilon:
            return None
        row_count = train_count + (0 if has_public_holdout else validation_count + test_count)
        delta = tags.delta or get_default_delta(row_count)
        try:
            budget = PrivacyBudget(epsilon=tags.epsilon, delta=delta, row_count=train_count)
        except ValueError as error:
            raise UserError(f"method.epsilon and method.delta: {error}.") from None
        if has_public_holdout:
            return cls(budget, None, None)
        validation, test = (
            PrivacyBudget(epsilon=tags.epsilon, delta=delta, row_count=count)
            for count in (validation_count, test_count)
        )
        return cls(budget, validation, test)

    def get_ledger(self) -> PrivacyLedger | None:
        """None if the guarantee is forfeited."""
        if self.training.is_forfeited:
            return None
        return PrivacyLedger(
            training=self.training.events,
            validation=self.validation.events if self.validation else (),
            test=self.test.events if self.test else (),
            delta=self.training.delta,
        )
