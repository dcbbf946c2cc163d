"""What a method's `fit_predictor` receives and returns."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

import numpy as np

from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.scorer import HoldoutScorer
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.privacy.fit_budgets import FitBudgets
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import GradientAggregator


class EpochListener(Protocol):
    """Receives a fit's progress, for curves and for early stopping."""

    def __call__(
        self, metrics: dict[str, float], decide: Callable[[Any], np.ndarray] | None = None, /
    ) -> None:
        """Report the end of an epoch.

        Args:
            metrics: Values to record as they are. Under ε, they must be within the budget.
            decide: Maps features to the current model's decisions, for the validation metrics. For
                an amount, it returns the scores.
        """


@dataclass(frozen=True)
class FitContext:
    """What a fit is given besides its training rows.

    Attributes:
        schema: How the table's columns were encoded as features.
        validation: The held-out rows. Under ε, read them only through `budgets.validation`.
        budgets: The source of every release. It is false without ε, and then gives exact sums.
            Reserve all of `budgets.training` before the first epoch ends.
        attributes: The sensitive attributes that a bound may name. By default there is one.
        has_random_split: Whether the training and validation rows are samples of one population.
        seed: The seed of the initial weights, and never of privacy noise.
        device: The PyTorch device to train on.
        threshold: The probability of the positive label at which fairness must hold.
        on_epoch: The listener to call after each epoch, if there is one.
        aggregator: The sums over training rows that are already encrypted, if they are.
        scorer: Counts decisions on the validation rows. By default it reads `validation`.
        recorder: Stores what a fit has read, so that a resumed fit can replay it.
    """

    schema: Schema
    validation: EncodedDataset
    budgets: FitBudgets
    _: KW_ONLY
    attributes: Sequence[Attribute] = ()
    has_random_split: bool = True
    seed: int = 0
    device: str = "cpu"
    threshold: float = DEFAULT_THRESHOLD
    on_epoch: EpochListener | None = None
    aggregator: GradientAggregator | None = None
    scorer: HoldoutScorer | None = None
    recorder: StepRecorder = field(default_factory=StepRecorder)


@dataclass(frozen=True)
class FitResult:
    """What `fit_predictor` returns.

    Attributes:
        predictor: The fitted model, whose `predict` returns `Predictions`.
        adjustment: Shifts its scores along estimates of the group. A bound requires it.
        metrics: Further columns for the trial's results.
        resolved: The values that replaced hyperparameters whose default follows the data.
        base_rate: The positive label's rate in training rows that are encrypted.
        feature_means: The training features' means, if the fit's released moments give them.
    """

    predictor: Predictor
    adjustment: ScoreAdjustment | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)
    base_rate: float | None = None
    feature_means: np.ndarray | None = None
