"""The options of an audit, which the command and the Python call share."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field

from fairveil.core.settings import ConfigSection, Fraction, Label, validate_settings
from fairveil.models.config import GapLimits, RatioLimits
from fairveil.models.goals import Criterion, FairnessGoal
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


class BoundOptions(_Options):
    """How an audit judges its figures, on a table or on encrypted files."""

    fairness: Criterion = "parity"
    max_gap: GapLimits | None = None
    min_ratio: RatioLimits | None = None
    positive_is: PositiveEffect | None = None

    def get_goal(self) -> FairnessGoal:
        return FairnessGoal(criterion=self.fairness, max_gap=self.max_gap, min_ratio=self.min_ratio)


class TableOptions(_Options):
    """The columns of a plaintext table that an audit reads, and how they are interpreted."""

    sensitive: Annotated[Names, Field(min_length=1)]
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
