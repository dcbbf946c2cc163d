"""What a trial may publish, and which rows it may read exactly.

The code that prepares a table asks `protects_people` too: `tasks.splits.partition` keeps null rows
and one row of each person, and it and `models.base` refuse undeclared copies.

A trial learns from its rows in one of two ways. It releases a sum through the `RowSums` of a
`Budget`, which adds noise if the rows are protected. Or it reads rows directly, after one of the
`filter_*` methods here or `Budget.filter_exact_rows` has returned them. A filter returns no rows if
they are protected, so the code that follows has nothing to publish.

| rows | without ε | under ε | under ε, holdout declared public | under ε, public data set |
|---|---|---|---|---|
| training | exact | noised | noised | noised; probes and pretraining read them |
| held out | exact | noised | exact | exact |
| shown singly | only if declared public | never | test rows | test rows |
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fairveil.core.errors import UserError, format_setting
from fairveil.models.goals import PrivacyGoal, get_default_delta
from fairveil.models.privacy.budget import Budget, ExactBudget, PrivacyBudget
from fairveil.models.privacy.fit_budgets import FitBudgets

# The rows that the user, or a data set's publisher, has declared to need no protection.
PublicRows = Literal["none", "holdout", "all"]
# It takes the arguments of `PrivacyBudget`. A site's factory creates budgets that sum over sites.
BudgetFactory = Callable[..., PrivacyBudget]
LOCAL_BUDGETS: BudgetFactory = PrivacyBudget


def resolve_public_rows(public_holdout: bool | None, *, is_public_dataset: bool) -> PublicRows:
    """Return which rows are public, given the study's `data.public_holdout`.

    All rows of a published data set are public, unless `public_holdout` is false.
    """
    if is_public_dataset and public_holdout is not False:
        return "all"
    return "holdout" if public_holdout else "none"


@dataclass(frozen=True)
class DisclosurePolicy:
    """The rule for which rows may be read exactly, given a privacy goal and the public rows."""

    goal: PrivacyGoal
    public_rows: PublicRows = "none"

    @property
    def protects_people(self) -> bool:
        """Whether no exact output may depend on one person's values.

        If so, each person contributes one row, an excluded row stays as a null row, a label's name
        does not reveal rare labels, counts of excluded rows are not printed, and digests of a table
        are keyed.
        """
        return bool(self.goal.epsilon)

    def open_budgets(
        self,
        train_count: int,
        validation_count: int,
        test_count: int,
        create_budget: BudgetFactory = LOCAL_BUDGETS,
    ) -> FitBudgets:
        """Create a fit's budgets for parts with these public row counts.

        `create_budget` is called for each protected part, in the order of the counts.

        Raises:
            UserError: If the goal's ε or δ cannot be met.
        """
        counts = train_count, validation_count, test_count
        protected_count = 0 if not self.goal.epsilon else 3 if self._protects_holdout else 1
        budgets: list[Budget] = [ExactBudget(count) for count in counts]
        for index, count in enumerate(counts[:protected_count]):
            budgets[index] = self._open_budget(create_budget, count, sum(counts[:protected_count]))
        return FitBudgets(*budgets)

    def filter_training_rows(self, rows: Any) -> Any:
        """Return the training `rows` if an exact statistic may read them, and else no rows.

        A digest and a search for leaking columns are such statistics.
        """
        return rows[:0] if self.protects_people else rows

    def filter_holdout_rows(self, rows: Any) -> Any:
        """Return the held-out `rows` if an exact statistic may read them, and else no rows."""
        return rows[:0] if self._protects_holdout else rows

    def filter_auxiliary_rows(self, rows: Any) -> Any:
        """Return the training `rows` if an auxiliary model may read them, and else no rows.

        An auxiliary model is fitted without noise, in addition to the trial's own model. The
        papers' probes and the bottleneck for images are such models.
        """
        return rows if self.public_rows == "all" else self.filter_training_rows(rows)

    def filter_displayed_rows(self, rows: Any) -> Any:
        """Return the test `rows` if a figure may show individual people, and else no rows.

        Only public rows are shown, even in a trial without ε.
        """
        return rows[:0] if self.public_rows == "none" else rows

    def validate_weights(self) -> None:
        """Refuse row weights under ε, where one heavy row would exceed every sensitivity."""
        if self.protects_people:
            raise UserError(
                f"{format_setting('data.sample_weight')} cannot be used under "
                f"{format_setting('method.epsilon')}. Remove one of the two."
            )

    def validate_fitted_scorer(self) -> None:
        """Refuse to train a wrapped model under ε, where each row would move every row's score."""
        if self.protects_people:
            raise UserError(
                "epsilon covers only the adjustment, so the wrapped model cannot be trained on the "
                "same rows. Fit it on other rows, and set prefit=True."
            )

    def validate_resplit(self) -> None:
        """Refuse a new split in each repeat if that would make nearly every row public."""
        if self.protects_people and self.public_rows == "holdout":
            raise UserError(
                "With resplit, nearly every row is held out in some repeat, so "
                "data.public_holdout would leave method.epsilon nobody to protect. Remove one of "
                "the two."
            )

    def validate_attention_images(self) -> None:
        """Refuse a separate table of images to explain, unless it may be read exactly."""
        if self._protects_holdout:
            raise UserError(
                "data.attention_path may hold training images, which method.epsilon would then "
                "not protect. Remove it, or set data.public_holdout if its images and the "
                "held-out ones are public."
            )

    @property
    def _protects_holdout(self) -> bool:
        return self.protects_people and self.public_rows == "none"

    def _open_budget(
        self, create_budget: BudgetFactory, row_count: int, protected_row_count: int
    ) -> PrivacyBudget:
        assert self.goal.epsilon
        delta = self.goal.delta or get_default_delta(protected_row_count)
        try:
            return create_budget(epsilon=self.goal.epsilon, delta=delta, row_count=row_count)
        except ValueError as error:
            names = " and ".join(map(format_setting, ["method.epsilon", "method.delta"]))
            raise UserError(f"{names}: {error}.") from None


NO_GUARANTEE = DisclosurePolicy(PrivacyGoal())
