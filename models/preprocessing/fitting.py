"""Fit a schema to the training rows, by the algorithm that their budget allows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from fairveil.models.goals import PrivacyGoal
from fairveil.models.preprocessing.amounts import derive_amount
from fairveil.models.preprocessing.derivation import derive_schema
from fairveil.models.preprocessing.private_schema import estimate_schema, get_reservation
from fairveil.models.preprocessing.schema import Schema, SchemaHints, ScoreColumn
from fairveil.models.privacy.budget import Budget, PrivacyBudget
from fairveil.models.target import AmountHint, AmountTarget


def fit_schema(
    table: pd.DataFrame,
    labels: np.ndarray,
    hints: SchemaHints,
    budget: Budget,
    subject_ids: np.ndarray | None = None,
) -> Schema:
    """Derive the undeclared columns and an amount's range, or estimate them within a budget.

    `labels` are class indices, or amounts in their own unit.
    """
    if isinstance(budget, PrivacyBudget):
        return _set_score_range(estimate_schema(table, labels, hints, budget))
    hint = hints.target
    target = derive_amount(labels, hint) if isinstance(hint, AmountHint) else hint
    labels = target.encode_labels(labels)
    ideal_scores = target.compute_class_weights(labels) if target.score_shape else labels
    columns = derive_schema(
        table, ideal_scores, hints.declared, hints.nominal, hints.segment_count, subject_ids
    ).columns
    return _set_score_range(Schema(columns=columns, target=target))


def _set_score_range(schema: Schema) -> Schema:
    """Give a column of another model's predicted amounts the range of the target."""
    if not isinstance(target := schema.target, AmountTarget):
        return schema
    scale = {"low": target.low, "high": target.high, "fill": (target.low + target.high) / 2}
    columns = (
        c.model_copy(update=scale) if isinstance(c, ScoreColumn) else c for c in schema.columns
    )
    return Schema(columns=tuple(columns), target=target)


@dataclass(frozen=True)
class SchemaCost:
    """The number of a schema's columns that were fitted to the rows, and the (ε, δ) used."""

    column_count: int = 0
    epsilon: float | None = None
    delta: float | None = None

    @classmethod
    def from_goal(cls, column_count: int, goal: PrivacyGoal) -> Self:
        return cls(column_count, goal.epsilon, goal.delta) if column_count else cls()

    def charge(self, goal: PrivacyGoal, budget: Budget) -> None:
        """Charge the schema's whole cost to `budget`, even if other fits share the schema.

        Raises:
            ValueError: `budget` is private, and the schema's ε and δ differ from those of `goal`.
        """
        if not (self.column_count and isinstance(budget, PrivacyBudget)):
            return
        if self != self.from_goal(self.column_count, goal):
            raise ValueError(
                "a private fit needs a schema that is declared, or estimated within its ε"
            )
        budget.charge(**get_reservation(self.column_count))
