"""The interface through which summaries, tables and plots word a task's figures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.goals import Criterion
from fairveil.models.target import Target
from fairveil.runner.analysis.columns import TASK_COLUMNS, TaskColumns
from fairveil.runner.analysis.disparity import Disparity
from fairveil.runner.analysis.wording import Fact, RateName, TargetNames, join_phrases, quote_name
from fairveil.tasks.output import Evaluation


@dataclass(frozen=True)
class TaskWording[T: Target](ABC):
    """The wording of one target's figures. The defaults are those of a classifier."""

    target: T
    names: TargetNames

    # Maps a criterion to the rates that it compares, and to those that it leaves free.
    rates: ClassVar[Mapping[Criterion, tuple[Sequence[RateName], Sequence[RateName]]]]
    axis_names: ClassVar[Mapping[str, str]]  # by metric
    # Definitions that replace or extend the glossary's, by term. None removes a term.
    definitions: ClassVar[Mapping[str, str | None]] = {}
    baseline_phrase: ClassVar[str]  # the constant model, as in "better than ..."
    period_group_note: ClassVar[str]  # a sentence on `list_period_group_figures`
    performance_label: ClassVar[str] = "Accuracy"
    linear_model_name: ClassVar[str] = "logistic regression"
    tradeoff_note: ClassVar[str] = (
        "Where the groups' base rates differ, closing one gap opens another."
    )

    @property
    def metrics(self) -> TaskMetrics:
        return get_task_metrics(self.target)

    @property
    def columns(self) -> TaskColumns:
        return TASK_COLUMNS[self.target.task]

    @abstractmethod
    def describe_prediction(self) -> str:
        """Return a sentence that says what the model predicts."""

    @abstractmethod
    def describe_disparity(self, disparity: Disparity, evaluation: Evaluation) -> str:
        """Return a sentence that sets the first group of `disparity` against the others."""

    @abstractmethod
    def describe_event(self, disparity: Disparity, evaluation: Evaluation) -> str:
        """Return what the groups of `disparity` differ in, as a noun phrase."""

    @abstractmethod
    def describe_constant_model(self, evaluation: Evaluation) -> str:
        """Return a sentence on a model that gives nearly every row the same prediction."""

    @abstractmethod
    def list_period_group_figures(self) -> list[str]:
        """Return the columns of `period_groups.csv` that are plotted with a series per group."""

    def describe_performance(self, evaluation: Evaluation, *, is_balanced: bool = False) -> str:
        """Return sentences on how well the model predicts, beside the constant model."""
        metrics = evaluation.metrics
        return (
            f"It is right for {metrics['accuracy']:.1%} of rows ({metrics['accuracy_low']:.1%} to "
            f"{metrics['accuracy_high']:.1%}), and {self.baseline_phrase} for "
            f"{metrics['majority_accuracy']:.1%}."
        )

    def describe_gap(self, criterion: Criterion, evaluation: Evaluation) -> str:
        """Return sentences that define the gap of `criterion`, if its name does not."""
        return ""

    def describe_private_figures(self) -> str:
        """Return a sentence on how figures with an ε differ from exact ones, apart from noise."""
        return ""

    def list_group_facts(self, evaluation: Evaluation, groups: Sequence[str]) -> list[Fact]:
        """Return the facts on `groups` that are not differences in a rate."""
        return []

    def list_performance_facts(self, evaluation: Evaluation) -> list[Fact]:
        """Return the fact of `describe_performance`, or none if no true label is known."""
        if math.isnan(evaluation.metrics[self.metrics.names.main]):
            return []
        return [Fact(self.performance_label, self.describe_performance(evaluation))]

    def format_figure(self, metric: str, value: float) -> str:
        """Format `value` of the column `metric` for a table."""
        return f"{value:.3f}"

    def format_score_change(self, change: float) -> str:
        """Format a difference in the metric that ranks models. It is empty if it rounds to 0."""
        return f"{100 * abs(change):.1f} points" if round(100 * change, 1) else ""

    def format_tolerance(self, tolerance: float) -> str:
        """Format the difference in that metric within which a more private model is preferred."""
        return f"{100 * tolerance:g} point"


def format_contrast(values: Mapping[str, float]) -> str:
    """Return the groups' rates as a phrase, such as: 30.0% of “a”, against 10.0% of “b”."""
    first, *others = (f"{value:.1%} of {quote_name(group)}" for group, value in values.items())
    return f"{first}, against {join_phrases(others)}"
