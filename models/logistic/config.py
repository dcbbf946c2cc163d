"""The configuration of the `logistic` baseline, which has no hyperparameters of its own."""

from dataclasses import replace

from fairveil.core.settings import declare_parameters
from fairveil.models.config import MethodConfig, MethodTags
from fairveil.models.goals import ALL_TASKS


@declare_parameters
class LogisticConfig(MethodConfig):
    TASKS = ALL_TASKS

    def get_method_tags(self) -> MethodTags:
        return replace(super().get_method_tags(), role="baseline", accepts_weights=True)
