"""The target of a model: two labels, several classes, or an amount.

A stratum is a pair of group and class, and these types alone know how strata are numbered. An
amount is trained on as a fraction y of its range, which belongs to two classes with the weights
1 − y and y. So every sum over strata has the same form and the same sensitivity for all three.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.goals import Task

MAX_CLASS_COUNT = 16
MAX_STRATUM_COUNT = 128
MAX_AMOUNT = 1e50  # a larger magnitude counts as infinite, since the metrics' sums would overflow
KNOT_COUNT = 16  # the predicted amounts at which a bound adjusts each group's distribution


class _Strata:
    """The methods of every target. A row's label is the index of its class."""

    @property
    def class_count(self) -> int:
        return 2

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one row's score in `Predictions`."""
        return ()

    def count_strata(self, group_count: int) -> int:
        """Return the number of strata of `group_count` groups."""
        return self.class_count * group_count

    def get_stratum_ids(self, labels: Any, groups: Any) -> Any:
        """Return each row's stratum, for arrays or tensors of labels and group indices."""
        return self.class_count * groups + labels

    def split_stratum_ids(self, stratum_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the classes and the groups of these strata."""
        groups, labels = np.divmod(stratum_ids, self.class_count)
        return labels, groups

    def unstack_strata(self, values: Any) -> Any:
        """Reshape an array or tensor from [stratum, ...] to [group, class, ...]."""
        return values.reshape(-1, self.class_count, *values.shape[1:])

    def select_positive(self, values: np.ndarray) -> np.ndarray:
        """Select the last class's strata of an array [stratum, ...], by group."""
        return self.unstack_strata(values)[:, -1]

    def encode_labels(self, values: np.ndarray) -> np.ndarray:
        """Return the labels to train on, given a table's class indices or amounts."""
        return values

    def decode_predictions(self, decisions: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
        """Return the class indices or the amounts that a model's `Predictions` stand for."""
        return decisions.astype(int)

    def compute_class_weights(self, labels: np.ndarray) -> np.ndarray:
        """Return each row's weight in each class, as [row, class]. A row's weights sum to 1."""
        return np.eye(self.class_count)[labels]

    def compute_moments(
        self, x: np.ndarray, labels: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        """Return the sum of x·xᵀ over each stratum's rows, as an array [stratum, width, width]."""
        stratum_ids = self.get_stratum_ids(labels, groups)
        strata = (x[stratum_ids == index] for index in range(self.count_strata(group_count)))
        return np.stack([rows.T @ rows for rows in strata])

    def validate_group_count(self, group_count: int) -> None:
        """Raise `UserError` if `group_count` groups give more than `MAX_STRATUM_COUNT` strata."""
        if self.count_strata(group_count) > MAX_STRATUM_COUNT:
            raise UserError(
                f"{self.class_count} classes × {group_count} groups is over the limit of "
                f"{MAX_STRATUM_COUNT} combinations. Merge some of the groups or of the classes."
            )


@dataclass(frozen=True)
class BinaryTarget(_Strata):
    """Two labels, of which 1 is the positive one. A row's score is that label's probability."""

    task: Literal["binary"] = "binary"


@dataclass(frozen=True)
class MulticlassTarget(_Strata):
    """Three or more unordered classes. A row has a score for each of them."""

    class_names: tuple[str, ...]
    task: Literal["multiclass"] = "multiclass"

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.class_count,)


@dataclass(frozen=True)
class AmountTarget(_Strata):
    """An amount. A row's label and its score are fractions of the range from `low` to `high`.

    Attributes:
        low: The amount that the fraction 0 stands for. Training clips amounts to the range.
        high: The amount that the fraction 1 stands for.
        label_mean: The mean of the training rows' fractions, which is an estimate under ε.
        label_std: Their standard deviation, likewise.
        edge_count: The number of predicted amounts at which the groups' distributions are compared.
    """

    low: float
    high: float
    label_mean: float = 0.5
    label_std: float = 0.25
    edge_count: int = 5 * KNOT_COUNT
    task: Literal["regression"] = "regression"

    def scale_amounts(self, amounts: np.ndarray) -> np.ndarray:
        """Convert `amounts` to fractions of the range, without clipping them."""
        return (amounts - self.low) / (self.high - self.low)

    def restore_amounts(self, fractions: np.ndarray) -> np.ndarray:
        """Convert `fractions` of the range to amounts."""
        return self.low + (self.high - self.low) * fractions

    def encode_labels(self, values: np.ndarray) -> np.ndarray:
        return self.scale_amounts(values.clip(self.low, self.high))

    def decode_predictions(self, decisions: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
        assert scores is not None
        return self.restore_amounts(scores)

    def get_stratum_ids(self, labels: Any, groups: Any) -> Any:
        """Return each row's group, and whether its amount is over the mean, as one index."""
        return 2 * groups + (labels > self.label_mean)

    def compute_class_weights(self, labels: np.ndarray) -> np.ndarray:
        return np.column_stack([1 - labels, labels])

    def compute_moments(
        self, x: np.ndarray, labels: np.ndarray, groups: np.ndarray, group_count: int
    ) -> np.ndarray:
        roots = np.sqrt(self.compute_class_weights(labels))
        masks = (groups == index for index in range(group_count))
        strata = (x[mask] * root[:, None] for mask in masks for root in roots[mask].T)
        return np.stack([rows.T @ rows for rows in strata])


@dataclass(frozen=True)
class AmountHint:
    """An amount whose `AmountTarget` is yet to be fitted, and its declared range if it has one."""

    name: str
    bounds: tuple[float, float] | None = None
    task: ClassVar[Task] = "regression"


Target = BinaryTarget | MulticlassTarget | AmountTarget
TargetHint = BinaryTarget | MulticlassTarget | AmountHint
BINARY_TARGET = BinaryTarget()


def get_knot_slice(edge_count: int) -> slice:
    """Return the slice that selects `KNOT_COUNT` evenly spaced ones of an amount's edges."""
    stride = max(1, edge_count // KNOT_COUNT)
    return slice(stride // 2, None, stride)


def create_class_target(class_names: tuple[str, ...]) -> BinaryTarget | MulticlassTarget:
    """Return the binary target for two `class_names`, and a multiclass one for more."""
    return BINARY_TARGET if len(class_names) == 2 else MulticlassTarget(class_names)


def declare_amount(name: str, bounds: tuple[float, ...] | None, location: str) -> AmountHint:
    """Return the hint for the amount `name`, whose `bounds` the setting `location` may declare."""
    if bounds is None:
        return AmountHint(name)
    if len(bounds) != 2 or not 0 < bounds[1] - bounds[0] < np.inf:
        raise UserError(
            f"{location}: the range of {name!r} must be [lowest, highest]. Found {list(bounds)}."
        )
    return AmountHint(name, (bounds[0], bounds[1]))
