"""The options of an audit, which the command and the Python call share."""

from typing import Annotated, Any, Self

import pandas as pd
from pydantic import ConfigDict, Field

from fairveil.core.errors import UserError
from fairveil.core.settings import ConfigSection, Fraction, Label, validate_settings
from fairveil.models.config import TARGET_DESCRIPTIONS, TASK_CRITERIA, GapLimits, RatioLimits
from fairveil.models.goals import Criterion, FairnessGoal, Task
from fairveil.runner.analysis.wording import PositiveEffect
from fairveil.tasks.config import Groups, GroupsByAttribute, Names


def _format_option(name: str) -> str:
    return name.replace("_", "-")


class _Options(ConfigSection):
    model_config = ConfigDict(alias_generator=_format_option)

    @classmethod
    def parse(cls, **values: Any) -> Self:
        """Validate `values`. An error message spells each key as its command-line option."""
        options = {_format_option(name): value for name, value in values.items()}
        return validate_settings(cls, options, "--")

    def _reject_binary_options(self, task: Task, **hints: str) -> None:
        """Raise `UserError` if an option that `hints` names is set, and `task` is not binary."""
        for name, hint in hints.items():
            if task != "binary" and getattr(self, name) is not None:
                raise UserError(
                    f"--{_format_option(name)} is about a positive decision, and the model "
                    f"predicts {TARGET_DESCRIPTIONS[task]} (--task {task}), so there is none. "
                    f"{hint}."
                )


class BoundOptions(_Options):
    """How an audit judges its figures, on a table or on encrypted files."""

    fairness: Criterion = "parity"
    max_gap: GapLimits | None = None
    min_ratio: RatioLimits | None = None
    positive_is: PositiveEffect | None = None

    def get_goal(self) -> FairnessGoal:
        return FairnessGoal(criterion=self.fairness, max_gap=self.max_gap, min_ratio=self.min_ratio)

    def validate_task(self, task: Task) -> None:
        """Raise `UserError` if an option has no meaning for `task`."""
        self._reject_binary_options(task, min_ratio="Use --max-gap", positive_is="Remove it")
        if self.fairness not in (criteria := TASK_CRITERIA.get(task, (self.fairness,))):
            raise UserError(
                f"--fairness {self.fairness} is not defined for {TARGET_DESCRIPTIONS[task]} "
                f"(--task {task}). Set it to {' or '.join(criteria)}."
            )


class TableOptions(_Options):
    """The columns of a plaintext table that an audit reads, and how they are interpreted."""

    sensitive: Annotated[Names, Field(min_length=1)]
    task: Task | None = None
    target: str | None = None
    prediction: str | None = None
    score: str | None = None
    threshold: float | None = None
    selection_rate: Fraction | None = None
    positive: Label | Annotated[tuple[Label, ...], Field(min_length=1)] | None = None
    period: str | None = None
    sample_weight: str | None = None
    groups: Groups | GroupsByAttribute = {}
    drop_incomplete: bool = False

    def validate_task(self, task: Task) -> None:
        """Raise `UserError` if an option has no meaning for `task`, or it needs a missing one."""
        hints = dict.fromkeys(("threshold", "selection_rate", "positive"), "Remove it, or --task")
        self._reject_binary_options(task, **hints)
        if task == "regression" and self.score:
            raise UserError(
                "--score names probabilities, and the model predicts amounts (--task regression). "
                "Remove it, and name the amounts in --prediction."
            )
        if task != "binary" and not self.prediction:
            raise UserError(f"--task {task} needs the model's predictions. Add --prediction.")


def validate_complete(values: pd.Series, location: str) -> None:
    """Raise `UserError` if any of `values` is missing, and point to `--drop-incomplete`."""
    if len(empty := values.index[values.isna()]):
        raise UserError(
            f"{location}: {values.name!r} is empty in {len(empty)} row(s), first in row "
            f"{empty[0]}. Fill them in, or leave them out with --drop-incomplete."
        )
