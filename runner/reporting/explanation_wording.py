"""The words and the number formats of each task's explanations, for plots and for the console."""

from typing import NamedTuple

from fairveil.models.goals import Task
from fairveil.tasks.explainability.value_labels import format_amount
from fairveil.tasks.output import LocalExplanation


class ExplanationWording(NamedTuple):
    """The phrases that say what a task's contributions explain."""

    noun: str  # for an axis label
    quantity: str  # for a caption
    scale: str
    examples: str  # the real rows that are examples
    directions: str


WORDINGS: dict[Task, ExplanationWording] = {
    "binary": ExplanationWording(
        "score",
        "score",
        "Scores run from 0 to 1.",
        "row of each group and true label",
        "right toward the positive label, left away from it",
    ),
    "multiclass": ExplanationWording(
        "score",
        "score for the predicted class",
        "Scores run from 0 to 1.",
        "row of each true class",
        "right toward that class, left away from it",
    ),
    "regression": ExplanationWording(
        "prediction",
        "predicted amount",
        "The numbers are in the amount's own unit.",
        "rows of each group with a true amount under and over the mean",
        "right is higher and left is lower, in the amount's own unit",
    ),
}


def format_contributions(example: LocalExplanation) -> list[str]:
    """Return a line for the base score, and one for each column, from the highest contribution."""
    assert example.base_score is not None
    base = format_size(example.base_score, example.task)
    lines = [f"{base:>6}  the mean {WORDINGS[example.task].quantity} of typical rows"]
    for value, label in sorted(zip(example.values, example.labels, strict=True), reverse=True):
        lines.append(f"{format_change(value, example.task).replace('−', '-'):>6}  {label}")
    return lines


def format_size(value: float, task: Task) -> str:
    """Format a score or an amount, as `task` explains it, with no plus sign."""
    return format_amount(value, 3) if task == "regression" else f"{value:z.3f}"


def format_change(value: float, task: Task) -> str:
    """Format a contribution as `format_size` does, but always with its sign."""
    text = format_size(value, task)
    return (text if text.startswith("-") else f"+{text}").replace("-", "−")
