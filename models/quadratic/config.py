"""The hyperparameters of the quadratic network's training loop."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fairveil.core.errors import UserError
from fairveil.core.settings import NonNegative, declare_parameters
from fairveil.models.config import AUTO, FairnessConfig

# The default number of hidden inputs leaves about 20 rows for each product of two of them.
INPUTS_PER_ROOT_ROW, MIN_INPUT_COUNT, MAX_INPUT_COUNT = 0.32, 16, 64


@declare_parameters
class QuadraticConfig(FairnessConfig):
    DEFAULT_FAIRNESS_WEIGHT: ClassVar[float] = 3.0

    penalty: Literal["weighted", "literal", "preactivation", "decisions"] = "weighted"
    epochs: Annotated[int, Field(ge=0, strict=True)] = AUTO  # 0 is the linear fit to the moments
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 0.08
    precondition: bool = True
    curvature_decay: NonNegative = 0.5
    hidden_inputs: Annotated[int, Field(ge=2, strict=True)] | Literal["all"] = AUTO

    def validate_combination(self) -> None:
        super().validate_combination()
        if not self.precondition and isinstance(self.hidden_inputs, int):
            raise UserError(
                f"hidden_inputs={self.hidden_inputs} selects inputs by the linear fit, and so "
                "needs precondition to be true."
            )

    def count_hidden_inputs(self, row_count: int, feature_count: int, *, is_noised: bool) -> int:
        """Count the inputs of the hidden layer. Noised moments are too uncertain to select them."""
        if isinstance(self.hidden_inputs, int):
            return min(feature_count, self.hidden_inputs)
        if self.hidden_inputs == "all" or is_noised or not self.precondition:
            return feature_count
        supported_count = round(INPUTS_PER_ROOT_ROW * row_count**0.5)
        return min(feature_count, MAX_INPUT_COUNT, max(MIN_INPUT_COUNT, supported_count))
