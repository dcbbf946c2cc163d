"""The baseline has no hyperparameters of its own."""

from dataclasses import replace

from fairveil.models.config import MethodConfig, MethodTags, declare_parameters


@declare_parameters
class LogisticConfig(MethodConfig):
    def get_method_tags(self) -> MethodTags:
        return replace(super().get_method_tags(), role="baseline", accepts_weights=True)
