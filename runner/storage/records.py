"""The stored description of a study and of each trial, from which its outputs are built."""

from enum import StrEnum
from typing import Any

from pydantic import model_validator

from fairveil.models.config import MethodTags
from fairveil.models.goals import FairnessGoal, PrivacyGoal, Task
from fairveil.models.target import BINARY_TARGET, AmountTarget, MulticlassTarget, Target
from fairveil.tasks.output import StoredModel, TrainingProgress, TrialOutput

FORMAT_VERSION = 3  # an output directory of format 1 has no records


class TrialStatus(StrEnum):
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"  # by the search's scheduler
    WAITING = "waiting"  # for owners to score its candidates


class TrialRecord(StoredModel):
    status: TrialStatus
    seconds: float
    output: TrialOutput | None = None  # set only for a finished trial
    progress: TrainingProgress = TrainingProgress()
    costs: dict[str, float] = {}
    error: str = ""
    traceback: str = ""
    is_user_error: bool = False  # another attempt would fail in the same way

    @property
    def is_terminal(self) -> bool:
        return self.status in (TrialStatus.FINISHED, TrialStatus.STOPPED) or self.is_user_error

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of a finished trial, or the last validation metrics of a stopped trial."""
        if self.output:
            return self.output.metrics
        if self.status != TrialStatus.STOPPED or not self.progress.curves:
            return {}
        last = {
            name: value
            for name, value in self.progress.curves[-1].items()
            if name.startswith("validation_")
        }
        return last | {"stopped_epoch": len(self.progress.curves)}


class ConfigurationRecord(StoredModel):
    key: str
    name: str
    varied: dict[str, Any]
    data: dict[str, Any]
    method: dict[str, Any]
    tags: MethodTags
    fairness: FairnessGoal
    privacy: PrivacyGoal
    source_digest: str | None
    data_fingerprint: str

    @property
    def kind(self) -> str:
        return self.method["kind"]

    @property
    def is_existing(self) -> bool:
        return self.tags.role == "existing"

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_2(cls, stored: Any) -> Any:
        """Split the tags of format 2, which also held both goals."""
        if not (isinstance(stored, dict) and "privacy" not in stored):
            return stored
        tags = stored["tags"]
        roles = [role for role in ("baseline", "reference", "existing") if tags[f"is_{role}"]]
        coverage = (
            "model" if tags["is_private"] else "figures" if tags["is_existing"] else "nothing"
        )
        return stored | {
            "tags": tags | {"role": roles[0] if roles else "candidate"},
            "fairness": tags,
            "privacy": tags | {"coverage": coverage},
        }


class DatasetRecord(StoredModel):
    """One partition of one `data` section."""

    name: str
    label_names: tuple[str, ...]
    target: str = ""
    sensitive: str = ""
    group_names: tuple[str, ...]
    train_count: int
    validation_count: int
    test_count: int
    test_key: str = ""  # a digest that is equal for data sets with the same test rows
    has_public_holdout: bool
    is_public: bool
    has_subjects: bool  # whether `data.subject_id` or `data.copies` groups rows into people
    key_holder_epsilon: float | None = None
    server_max_epsilon: float | None = None
    is_remote: bool = False
    sites: tuple[str, ...] = ()  # the sites that hold the rows, in a federated study
    honest_site_count: int = 1
    task: Task = "binary"

    def create_target(self) -> Target:
        """Return a target of this task. An amount's true range is in each trial's `Evaluation`."""
        if self.task == "regression":
            return AmountTarget(0, 1)
        return MulticlassTarget(self.label_names) if self.task == "multiclass" else BINARY_TARGET


class TrialEntry(StoredModel):
    index: int
    configuration: str  # the configuration's key
    repeat: int
    dataset: str
    extension: int  # how often the study had been extended when it gained this trial


class StudyManifest(StoredModel):
    format: int = FORMAT_VERSION
    version: str  # the version of fairveil
    date: str
    study_id: str
    fingerprint_key_id: str | None
    study_yaml: str
    name: str
    repeats: int
    resplit: bool
    acceptable_gap: float | None
    custom_metrics: list[str]
    metrics_digest: str | None
    uses_frames: bool
    has_scheduler: bool
    proposed_points: list[dict[str, Any]]  # the proposals of an adaptive search, in order
    has_one_split: bool  # whether all trials that have an `epsilon` share one split
    configurations: list[ConfigurationRecord]
    datasets: dict[str, DatasetRecord]
    trials: list[TrialEntry]

    @property
    def has_exact_decryptions(self) -> bool:
        """Whether a trial reads owners' rows with `data.key_holder_epsilon` turned off."""
        return any(
            record.data.get("key_holder_epsilon") == "none" and record.data.get("secret_key")
            for record in self.configurations
        )
