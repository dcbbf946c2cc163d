"""The hyperparameters of backbones, of the bottleneck's pretraining, and of fine-tuning."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fairveil.core.settings import Count, Positive, declare_parameters
from fairveil.models.config import FairnessConfig, MethodTags

DEFAULT_BACKBONE = "convnext_tiny.fb_in22k"
Optimizer = Literal["adam", "adadelta", "sgd"]


@declare_parameters
class BackboneConfig:
    backbone: str = DEFAULT_BACKBONE
    backbone_weights: Path | None = None
    convolutions: Count = 1
    pooling: Literal["average", "flatten"] = "average"
    pixel_mean: tuple[float, float, float] | None = None
    pixel_std: tuple[Positive, Positive, Positive] | None = None


@declare_parameters
class ImageConfig(BackboneConfig):
    """The `method` keys that say how a study's images become features. Tables ignore them."""

    pretrain_epochs: Count = 2
    pretrain_batch_size: Count = 128
    pretrain_optimizer: Optimizer = "adam"
    pretrain_literal: bool = False


@declare_parameters
class FinetuneConfig(BackboneConfig, FairnessConfig):
    TASKS = frozenset({"binary", "multiclass"})
    DEFAULT_FAIRNESS_WEIGHT: ClassVar[float] = 2.0

    divergence: Literal["avg", "mmd", "sinkhorn"] = "avg"
    penalty: Literal["weighted", "literal"] = "weighted"
    epochs: Count = 2
    batch_size: Annotated[Count, Field(ge=2)] | Literal["full"] = 128
    optimizer: Optimizer = "adam"
    learning_rate: Positive | None = None

    @property
    def is_literal(self) -> bool:
        return self.penalty == "literal"

    def get_method_tags(self) -> MethodTags:
        return replace(super().get_method_tags(), input_types=frozenset({"image"}), uses_gpu=True)
