"""The hyperparameters that methods share, their validation, and the tags that describe a method.

A method declares its hyperparameters once, in a dataclass that its estimator inherits. This module
and those dataclasses import neither PyTorch nor scikit-learn, so `fairveil check` starts quickly.
"""

import copy
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
)

from fairveil.core.errors import UserError, format_setting
from fairveil.core.settings import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    declare_parameters,
)
from fairveil.models.goals import (
    ALL_TASKS,
    DEFAULT_CONFIDENCE,
    Criterion,
    FairnessGoal,
    PrivacyGoal,
    Task,
)

# "scores" is an existing model's outputs alone, and "scored_table" is a table with its score added.
InputType = Literal["tabular", "image", "ciphertext", "scores", "scored_table"]
GapBound = Annotated[float, Field(gt=0, le=1)]
GapLimits = GapBound | Annotated[dict[str, GapBound], Field(min_length=1)]
RatioLimits = Fraction | Annotated[dict[str, Fraction], Field(min_length=1)]
MAX_DECLARED_SEGMENT_COUNT = 64
SegmentCount = Annotated[Count, Field(le=MAX_DECLARED_SEGMENT_COUNT)]

# The default of a hyperparameter that follows from the others, or from the number of rows.
AUTO: Any = None
DEFAULT_KEY_HOLDER_EPSILON = 8.0
DEFAULT_VALIDATION_SHARE = 0.25  # under `max_gap`, which is only as good as its estimate of the gap
TARGET_DESCRIPTIONS = {
    "binary": "two labels",
    "multiclass": "several classes",
    "regression": "amounts",
}
TASK_CRITERIA = {"multiclass": ("parity", "opportunity"), "regression": ("parity",)}


@dataclass(frozen=True)
class MethodTags:
    """What a method can do, and its role in a study's comparison.

    Attributes:
        role: A `baseline` is the unfair linear model, a `reference` is the plaintext model that
            privacy is priced against, and an `existing` model is the user's own.
        input_types: What `EncodedDataset.features` may be.
        uses_gpu: Whether the fit can run on `FitContext.device`.
        accepts_weights: Whether the fit reads `EncodedDataset.weights`.
        learns_representation: Whether others may train on its encoder's output.
    """

    role: Literal["candidate", "baseline", "reference", "existing"] = "candidate"
    input_types: frozenset[InputType] = frozenset({"tabular"})
    uses_gpu: bool = False
    accepts_weights: bool = False
    learns_representation: bool = False

    @property
    def is_encrypted(self) -> bool:
        return "ciphertext" in self.input_types


@dataclass(frozen=True)
class EncryptionOptions:
    """How a method needs its encrypted training rows."""

    batch_count: int
    epoch_count: int
    workers: int | None
    needs_moments: bool
    width: int  # of a row that its owner encrypts for this fit: the hidden inputs and a constant


@declare_parameters
class MethodConfig:
    TASKS: ClassVar[frozenset[Task]] = frozenset({"binary"})  # the targets that the method can fit

    device: Literal["auto", "cpu", "cuda"] = "auto"
    threshold: Fraction | Literal["auto", "balanced"] = "auto"
    selection_rate: Fraction | None = None

    def get_method_tags(self) -> MethodTags:
        """Describe what the method can do with these hyperparameters."""
        return MethodTags()

    def get_fairness_goal(self) -> FairnessGoal:
        """Return what these hyperparameters require of the model's decisions."""
        return FairnessGoal(selection_rate=self.selection_rate)

    def get_privacy_goal(self) -> PrivacyGoal:
        """Return the guarantee that these hyperparameters ask for."""
        return PrivacyGoal()

    def validate_combination(self) -> None:
        """Raise `UserError` if keys contradict each other."""
        goal = self.get_fairness_goal()
        if self.selection_rate and self.threshold != "auto":
            raise UserError(
                "threshold and selection_rate both set the operating point. Remove one."
            )
        if goal.min_ratio and goal.criterion != "parity":
            raise UserError("min_ratio compares selection rates, and so needs `fairness: parity`.")

    def validate_task(self, task: Task) -> None:
        """Raise `UserError` if the method cannot fit `task`, or a key has no meaning for it."""
        target = TARGET_DESCRIPTIONS[task]
        if task not in self.TASKS:
            supported = " or ".join(v for k, v in TARGET_DESCRIPTIONS.items() if k in self.TASKS)
            raise UserError(f"the target has {target}, and this method needs {supported}.")
        if task == "binary":
            return
        goal = self.get_fairness_goal()
        is_set = {
            "threshold": self.threshold != "auto",
            "selection_rate": self.selection_rate,
            "min_ratio": goal.min_ratio,
        }
        for key in filter(is_set.get, is_set):
            hint = f"Use {format_setting('method.max_gap')}" if key == "min_ratio" else "Remove it"
            raise UserError(
                f"{format_setting(f'method.{key}')} is about a positive decision, and the target "
                f"has {target}, so there is none. {hint}."
            )
        if goal.measured_criterion not in (criteria := TASK_CRITERIA[task]):
            raise UserError(
                f"{format_setting('method.fairness')} is {goal.criterion!r}, which is not defined "
                f"where the target has {target}. Set it to {' or '.join(map(repr, criteria))}."
            )

    def find_one_sided_setting(self) -> str | None:
        """Return a setting whose meaning would change if the two labels were swapped."""
        goal = self.get_fairness_goal()
        is_set = {
            "min_ratio": goal.min_ratio,
            "selection_rate": self.selection_rate,
            "threshold": isinstance(self.threshold, float) and self.threshold != 0.5,
            'fairness="opportunity"': goal.is_fair and goal.criterion == "opportunity",
        }
        return next((name for name, value in is_set.items() if value), None)

    def needs_calibration(self) -> bool:
        """Return whether the fitted model's raw scores must be calibrated to be probabilities."""
        return False

    def apply_defaults(self) -> Self:
        """Fill in the `AUTO` values that do not depend on the data."""
        return self

    def copy_with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def validate_shape(self, row_count: int, feature_count: int) -> None:
        """Raise `UserError` if the method cannot train on features of this shape."""

    def reads_validation_rows(self) -> bool:
        """Return whether training itself makes choices on the validation rows."""
        return False

    def prefers_gpu(self, row_count: int) -> bool:
        """Return whether `device: auto` selects a GPU, for a method whose tags have `uses_gpu`."""
        return True

    def select_device(self, row_count: int, *, has_gpu: bool) -> str:
        """Return the PyTorch device for a fit. Encrypted workers choose theirs separately."""
        is_requested = self.device == "cuda" or (
            self.device == "auto" and self.prefers_gpu(row_count)
        )
        return "cuda" if has_gpu and is_requested and self.get_method_tags().uses_gpu else "cpu"

    def get_encryption_options(
        self,
        row_count: int,
        feature_count: int,
        *,
        has_owners: bool = False,
        has_cluster_noise: bool = False,
    ) -> EncryptionOptions | None:
        """Return how to encrypt the training rows, or None if the method trains on plaintext."""
        return None

    def estimate_fit_seconds(self, row_count: int, feature_count: int) -> float:
        """Estimate a fit's time on one core, to about a factor of two.

        The time of encrypted workers is not included.
        """
        return 0.3 + 1e-7 * row_count * feature_count


@declare_parameters
class ConstraintConfig(MethodConfig):
    fairness: Criterion = "parity"
    max_gap: GapLimits | None = None
    min_ratio: RatioLimits | None = None
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = DEFAULT_CONFIDENCE

    @property
    def has_bound(self) -> bool:
        return bool(self.max_gap or self.min_ratio)

    def get_fairness_goal(self) -> FairnessGoal:
        goal = super().get_fairness_goal()
        if not self.has_bound:
            return goal
        return replace(
            goal,
            is_fair=True,
            criterion=self.fairness,
            max_gap=self.max_gap,
            min_ratio=self.min_ratio,
            confidence=self.confidence,
        )


@declare_parameters
class FairnessConfig(ConstraintConfig):
    DEFAULT_FAIRNESS_WEIGHT: ClassVar[float] = 1.0

    fairness_weight: NonNegative = AUTO

    def apply_defaults(self) -> Self:
        config = super().apply_defaults()
        if config.fairness_weight is not AUTO:
            return config
        return config.copy_with(
            fairness_weight=0.0 if self.has_bound else self.DEFAULT_FAIRNESS_WEIGHT
        )

    def get_fairness_goal(self) -> FairnessGoal:
        return replace(
            super().get_fairness_goal(),
            is_fair=self.fairness_weight != 0 or self.has_bound,
            criterion=self.fairness,
        )


def _reject_boolean(epsilon: object) -> object:
    if isinstance(epsilon, bool):
        raise ValueError("should be a number, such as 1, or null for no guarantee")
    return epsilon


@declare_parameters
class PrivacyConfig(MethodConfig):
    """A method that inherits this must make every release through the budgets that it is given."""

    epsilon: Annotated[Positive | None, BeforeValidator(_reject_boolean)] = None
    delta: Fraction | None = None

    def get_privacy_goal(self) -> PrivacyGoal:
        """Return `epsilon` and `delta`, as a guarantee for the model."""
        return PrivacyGoal(self.epsilon, self.delta)


@declare_parameters
class ExistingConfig(PrivacyConfig):
    """The user's own model. `epsilon` noises its figures, and says nothing of the model."""

    TASKS = ALL_TASKS

    def get_method_tags(self) -> MethodTags:
        return MethodTags("existing", frozenset({"scores"}), accepts_weights=True)

    def get_privacy_goal(self) -> PrivacyGoal:
        return replace(super().get_privacy_goal(), coverage="figures")
