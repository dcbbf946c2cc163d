"""The fairness and privacy goals of a configuration. This module imports no third-party library."""

from dataclasses import dataclass
from typing import Literal

from fairveil.core.errors import UserError, format_setting

Task = Literal["binary", "multiclass", "regression"]
ALL_TASKS: frozenset[Task] = frozenset({"binary", "multiclass", "regression"})
Criterion = Literal["parity", "opportunity", "odds"]
Limits = float | dict[str, float]  # one for the crossed groups, or one for each named attribute
CROSS = " × "  # joins the names of crossed attributes, and those of their values
DEFAULT_CONFIDENCE = 0.9
DEFAULT_DELTA = 1e-5


@dataclass(frozen=True)
class FairnessGoal:
    """The fairness criterion, bounds and selection rate that a model's decisions must meet."""

    is_fair: bool = False  # the method has a fairness term or a bound
    criterion: Criterion | None = None  # None for a method that has no such setting
    max_gap: Limits | None = None
    min_ratio: Limits | None = None
    selection_rate: float | None = None
    confidence: float = DEFAULT_CONFIDENCE  # the probability that the bounds hold on new rows

    @property
    def has_bound(self) -> bool:
        return bool(self.max_gap or self.min_ratio)

    @property
    def measured_criterion(self) -> Criterion:
        return self.criterion or "parity"

    def format_bound(self) -> str:
        bounds = {"max_gap": self.max_gap, "min_ratio": self.min_ratio}
        return " and ".join(f"{key} {format_limits(v)}" for key, v in bounds.items() if v)


@dataclass(frozen=True)
class PrivacyGoal:
    """The (ε, δ) that a fit's noise is calibrated to. Without `epsilon`, there is no noise.

    `coverage` says what the guarantee covers. "model" is the model and its metrics. "figures" is
    only the metrics of a model that was trained elsewhere. "nothing" applies if part of the
    training reads the rows without noise.
    """

    epsilon: float | None = None
    delta: float | None = None
    coverage: Literal["model", "figures", "nothing"] = "model"

    @property
    def covers_model(self) -> bool:
        return bool(self.epsilon) and self.coverage == "model"

    @property
    def covers_figures(self) -> bool:
        return bool(self.epsilon) and self.coverage != "nothing"

    def validate_delta(self) -> None:
        if self.delta and not self.epsilon:
            raise UserError(
                f"{format_setting('method.delta')}={self.delta:g} requires "
                f"{format_setting('method.epsilon')} to be set."
            )


def format_limits(limits: Limits) -> str:
    if not isinstance(limits, dict):
        return f"{limits:g}"
    return "{" + ", ".join(f"{name}: {limit:g}" for name, limit in limits.items()) + "}"


def get_default_delta(row_count: int) -> float:
    return min(DEFAULT_DELTA, 0.5 / row_count)
