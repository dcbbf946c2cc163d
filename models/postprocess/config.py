"""The hyperparameters of the `postprocess` method."""

from dataclasses import replace

from fairveil.core.settings import declare_parameters
from fairveil.models.config import ConstraintConfig, MethodTags, PrivacyConfig
from fairveil.models.goals import ALL_TASKS


@declare_parameters
class PostprocessConfig(ConstraintConfig, PrivacyConfig):
    TASKS = ALL_TASKS

    def get_method_tags(self) -> MethodTags:
        tags = super().get_method_tags()
        return replace(tags, input_types=frozenset({"scored_table"}), accepts_weights=True)
