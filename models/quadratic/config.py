"""The hyperparameters of the quadratic network's training loop."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fairveil.core.settings import NonNegative, declare_parameters
from fairveil.models.config import AUTO, FairnessConfig


@declare_parameters
class QuadraticConfig(FairnessConfig):
    DEFAULT_FAIRNESS_WEIGHT: ClassVar[float] = 3.0

    penalty: Literal["weighted", "literal", "preactivation", "decisions"] = "weighted"
    epochs: Annotated[int, Field(ge=0, strict=True)] = AUTO  # 0 is the linear fit to the moments
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 0.08
    precondition: bool = True
    curvature_decay: NonNegative = 0.5
