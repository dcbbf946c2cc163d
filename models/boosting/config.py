"""The hyperparameters of the `boosting` method."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from fairveil.core.settings import Count, Positive, declare_parameters
from fairveil.models.config import AUTO, ConstraintConfig, MethodTags
from fairveil.models.goals import ALL_TASKS


@declare_parameters
class BoostingConfig(ConstraintConfig):
    """The `boosting` method's keys, named as in `HistGradientBoostingClassifier`."""

    TASKS = ALL_TASKS

    learning_rate: Positive = 0.08
    max_iter: Count = 500  # training stops early, by the loss on a tenth of the training rows
    max_leaf_nodes: Annotated[Count, Field(ge=2)] = AUTO

    def get_method_tags(self) -> MethodTags:
        return replace(super().get_method_tags(), role="reference", accepts_weights=True)

    def estimate_fit_seconds(self, row_count: int, feature_count: int) -> float:
        return 0.5 + 6e-7 * row_count * feature_count * (3 if self.has_bound else 1)
