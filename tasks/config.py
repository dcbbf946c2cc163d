"""The `data` section of a study file. It imports neither PyTorch nor pandas."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fairveil.core.parsing.options import ParserOptions
from fairveil.core.settings import Count, Fraction, Label, Labels, create_optional_field
from fairveil.models.config import DEFAULT_KEY_HOLDER_EPSILON, SegmentCount
from fairveil.models.goals import Task

Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def format_label(label: object) -> str:
    return ("yes" if label else "no") if isinstance(label, bool) else str(label)


def _name_groups(groups: object) -> object:
    """Convert a list of groups to a mapping from each group's name to its values.

    An item of the list is one value, or a list of values to merge. Any other input is unchanged.
    """
    if not isinstance(groups, list | tuple):
        return groups
    members = (group if isinstance(group, list | tuple) else [group] for group in groups)
    return {" or ".join(map(format_label, values)): values for values in members}


Groups = Annotated[dict[str, Labels], BeforeValidator(_name_groups)]

GroupsByAttribute = dict[str, dict[str, Labels]]


def list_group_mappings(groups: Mapping[str, Any]) -> list[Mapping[str, Sequence[Label]]]:
    """List the mappings in `groups`: one for each attribute that it names, or itself."""
    nested = [mapping for mapping in groups.values() if isinstance(mapping, Mapping)]
    return nested if nested or not groups else [groups]


# Stands for a table that the Python interface was given, and that is never written to disk.
IN_MEMORY_PATH = Path("<DataFrame>")
SITE_PATH = Path("<each site's table>")  # stands for the tables of a federated study
_OWNER_KEYS = {"encrypted", "cluster", "certificate", "secret_key", "holdout", "key_holder_epsilon"}


class DataConfig(ParserOptions):
    path: Path | None = None
    dataset: str | None = None
    test_path: Path | None = None
    images: str | None = None
    attention_path: Path | None = None
    pretrain_path: Path | None = None
    target: str | None = None
    task: Task = create_optional_field("binary")
    positive: Label | Annotated[tuple[Label, ...], Field(min_length=1)] | None = None
    sensitive: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    groups: Groups | GroupsByAttribute = create_optional_field({})
    sensitive_as_input: bool = False
    subject_id: Names = ()
    time_column: str | None = create_optional_field(None)
    sample_weight: str | None = None
    # This and the next key name the user's own model's columns. Each class has its own score.
    baseline_score: str | tuple[str, ...] | dict[Label, str] | None = None
    baseline_prediction: str | None = None
    copies: bool | None = None  # whether equal rows are one person; by default, that is inferred
    public_holdout: bool | None = None  # by default, only a named data set's holdout is public
    drop: Names = ()
    drop_incomplete: bool = False
    categorical: Names = ()
    bounds: dict[str, tuple[float, ...]] = {}
    segments: SegmentCount | None = None
    categories: dict[str, tuple[Label, ...]] = {}
    train_rows: Count | None = None
    pretrain_rows: Count | None = None
    test_share: Fraction = 0.3
    validation_share: Fraction = 0.1
    # The keys for separate owners: their files or the cluster that serves them, and the key
    # holder's own files.
    encrypted: tuple[Path, ...] = ()
    cluster: str | None = None
    certificate: Path | None = None
    secret_key: Path | None = None
    holdout: Path | None = None
    key_holder_epsilon: Annotated[float, Field(ge=0.01)] | Literal["none"] = (
        DEFAULT_KEY_HOLDER_EPSILON
    )
    # The owners' score files arrive after training, so they are excluded from a trial's key.
    scores: tuple[Path, ...] = Field(default=(), exclude=True)

    @property
    def has_owners(self) -> bool:
        return bool(self.encrypted or self.cluster)

    def get_key_holder_epsilon(self) -> float | None:
        epsilon = self.key_holder_epsilon
        return epsilon if self.has_owners and epsilon != "none" else None

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if sum(map(bool, (self.path, self.dataset, self.encrypted, self.cluster))) != 1:
            raise ValueError("give either `path` or `dataset`, or owners' `encrypted` or `cluster`")
        self._validate_owner_keys()
        if self.dataset and (self.test_path or self.images):
            raise ValueError(
                "`test_path` and `images` require `path`, and cannot be used with `dataset`"
            )
        if self.task != "binary" and self.positive is not None:
            raise ValueError(
                f"`positive` names one of two labels, and `task` is {self.task}. Remove one of them"
            )
        if self.baseline_score and isinstance(self.baseline_score, str) == (
            self.task == "multiclass"
        ):
            expected = (
                "a list or a mapping of one column for each class"
                if self.task == "multiclass"
                else "one column"
            )
            raise ValueError(f"`task` is {self.task}, so `baseline_score` must be {expected}")
        if self.pretrain_path and not self.images:
            raise ValueError("`pretrain_path` is a table of images, and requires `images`")
        return self

    def _validate_owner_keys(self) -> None:
        given = set(self.model_dump(exclude_defaults=True))
        if not self.has_owners and (invalid := given & _OWNER_KEYS):
            raise ValueError(f"`{min(invalid)}` requires `encrypted` or `cluster`. Remove it")
        holdout_keys = {
            "test_share",
            "validation_share",
            "public_holdout",
            "copies",
            *ParserOptions.model_fields,
        }
        if self.has_owners and self.task != "binary":
            raise ValueError(
                f"owners' encrypted rows have two labels, so `task` cannot be {self.task}"
            )
        if self.has_owners and (invalid := given - _OWNER_KEYS - holdout_keys):
            raise ValueError(f"`{min(invalid)}` cannot change rows that are encrypted. Remove it")
        if self.has_owners and not self.secret_key:
            raise ValueError("give `secret_key`, the file that `fairveil keys` wrote")
        if self.scores and not self.encrypted:
            raise ValueError("`scores` requires `encrypted`. A cluster serves the scores itself")
        if self.has_owners and self.public_holdout and not self.holdout:
            raise ValueError("with owners' rows, `public_holdout` requires `holdout`. Remove it")
        if bool(self.cluster) != bool(self.certificate):
            raise ValueError("`cluster` and `certificate` must be set together")
