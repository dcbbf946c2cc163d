"""What a trial measured, in a form that is stored as JSON. It does not import PyTorch."""

import io
from base64 import b64decode, b64encode
from enum import StrEnum
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from fairveil.models.goals import Task
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.models.target import BINARY_TARGET, Target


def _dump_array(array: np.ndarray) -> str:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return b64encode(buffer.getvalue()).decode()


def _load_array(value: np.ndarray | str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    return np.load(io.BytesIO(b64decode(value)), allow_pickle=False)


Array = Annotated[
    np.ndarray, PlainValidator(_load_array), PlainSerializer(_dump_array, when_used="json")
]


class StoredModel(BaseModel):
    """A record whose JSON keeps NaN and infinity."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class ConstraintStatus(StrEnum):
    MET = "met"
    MISSED = "missed"
    UNCLEAR = "unclear"


class LocalExplanation(StoredModel):
    """One decision: an attention map over `image`, or else each column's contribution."""

    title: str
    values: Array
    image: Array | None = None
    labels: list[str] = []  # each column's name and value
    base_score: float | None = None  # the background's mean score, from which `values` count
    task: Task = "binary"  # whose score is the positive label's, the predicted class's or an amount


class Explanation(StoredModel):
    columns: list[str]  # empty for images
    examples: list[LocalExplanation]
    has_real_examples: bool
    is_noised: bool
    # Each column's mean absolute contribution. It is None for images, and in formats 1 and 2.
    importances: Array | None = None
    averages: dict[str, Array]  # by group
    embeddings: dict[str, Array]  # by group: t-SNE of the representation, if the model has one
    distances: dict[str, float]
    task: Task = "binary"


class Evaluation(StoredModel):
    """A model's metrics on labeled rows."""

    metrics: dict[str, float]
    group_rates: dict[str, dict[str, float]]
    calibration_curves: dict[str, Array]  # by group: [bin, (mean score, rate of the label)]
    errors: dict[str, list[float]]  # by metric: its standard error, or each fold's contribution
    # Formats 1 and 2 lack the rest. The counts are those of the target's `TaskMetrics`.
    target: Target = BINARY_TARGET
    counts: Array | None = None
    count_noise: float = 0
    edges: tuple[float, ...] = ()  # the scores between the bins of an amount's counts

    def list_group_rows(self) -> list[dict[str, Any]]:
        return [
            {"group": group} | rates | {"rows": round(rates["rows"])}
            for group, rates in self.group_rates.items()
        ]


class UnmergedEvaluation(StoredModel):
    """A model's metrics by the values that `data.groups` merged."""

    evaluation: Evaluation
    gaps: dict[str, float]  # by their names in results
    warnings: list[str]  # one for each gap that is clearly wider than the merged groups'


class TrialOutput(StoredModel):
    evaluation: Evaluation  # on the test rows
    other_metrics: dict[str, float]
    noise_stds: dict[str, float]  # the privacy noise in the main metrics, if there is any
    is_collapsed: bool
    constraint_status: ConstraintStatus | None
    verdict: str  # on `max_gap`, or on a model that does not beat a constant prediction
    settings: dict[str, Any]  # the method's settings, with every default resolved
    guarantees: list[str]
    explanation: Explanation | None
    unmerged: UnmergedEvaluation | None = None

    @property
    def metrics(self) -> dict[str, float]:
        return self.evaluation.metrics | self.other_metrics


class TrainingProgress(StoredModel):
    """The state of a trial that is recorded from its first epoch on, even if it never ends."""

    curves: list[dict[str, float]] = []  # the metrics of each epoch
    ledger: PrivacyLedger | None = None
