"""Encoded rows, and the interface of a fitted model that predicts from them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from fairveil.models.target import BINARY_TARGET, Target

MAX_GROUP_COUNT = 32
MIN_THRESHOLD = 1e-4  # how close to 0 or 1 a threshold may get when `max_gap` moves it for a row


@dataclass(frozen=True)
class EncodedDataset:
    """Encoded rows with their labels and groups.

    `features` are float32 in [0, 1], or cached backbone outputs for a method that reads images.
    `labels` are class indices, which are 0 or 1 for a binary `target`. For an amount they are
    fractions of its range, in [0, 1]. `sensitive_features` are group indices below `group_count`.
    """

    features: Any
    labels: np.ndarray
    sensitive_features: np.ndarray
    group_count: int
    weights: np.ndarray | None = None  # normalized to sum to the effective number of rows
    # Set under ε if a filter depends on the rows' values. It marks which of the split's rows the
    # arrays above hold. The others are null rows. Its length is public, and `len(self)` is not.
    is_included: np.ndarray | None = None
    remote_row_count: int = 0  # the rows of the same split that other sites hold
    target: Target = BINARY_TARGET
    amounts: np.ndarray | None = None  # an amount's values before clipping, for exact metrics alone

    @property
    def public_row_count(self) -> int:
        """The number of rows in the split: those here, null rows, and those of other sites."""
        return self.local_row_count + self.remote_row_count

    @property
    def local_row_count(self) -> int:
        """The number of the split's rows at this site, null rows included."""
        return len(self) if self.is_included is None else len(self.is_included)

    def with_target(self, target: Target) -> "EncodedDataset":
        """Return these rows with their `labels`, which a table gave, encoded for `target`."""
        labels = target.encode_labels(self.labels)
        amounts = None if labels is self.labels else self.labels
        return replace(self, labels=labels, target=target, amounts=amounts)

    def with_groups(self, group_ids: np.ndarray, group_count: int) -> "EncodedDataset":
        """Return these rows, divided among `group_count` other groups by `group_ids`."""
        return replace(self, sensitive_features=group_ids, group_count=group_count)

    def with_features(self, features: Any) -> "EncodedDataset":
        """Return these rows with `features`, and with their weights normalized among them."""
        weights = None if self.weights is None else normalize_weights(self.weights)
        return replace(self, features=features, weights=weights)

    def insert_null_rows(self, values: np.ndarray) -> np.ndarray:
        """Spread `values`, which has an entry for each row, over the split. Null rows get zeros."""
        if self.is_included is None:
            return values
        padded = np.zeros((len(self.is_included), *values.shape[1:]), values.dtype)
        padded[self.is_included] = values
        return padded

    def sample_rows(self, max_count: int) -> "EncodedDataset":
        """Draw up to `max_count` of the split's rows. No row's values change which are drawn.

        If other sites hold some of the rows, this site draws its share of `max_count`.
        """
        total_count = min(max_count, self.public_row_count)
        count = math.ceil(total_count * self.local_row_count / max(1, self.public_row_count))
        is_drawn = np.zeros(self.local_row_count, bool)
        is_drawn[np.random.default_rng(0).permutation(len(is_drawn))[:count]] = True
        mask = self.is_included
        return replace(
            self[np.flatnonzero(is_drawn if mask is None else is_drawn[mask])],
            is_included=None if mask is None else mask[is_drawn],
            remote_row_count=total_count - count,
        )

    def concatenate(self, other: "EncodedDataset") -> "EncodedDataset":
        """Return these rows and then those of `other`. Neither may have null rows."""
        arrays: dict[str, Any] = {
            name: np.concatenate([values, getattr(other, name)])
            for name, values in self._get_row_arrays().items()
        }
        rows = EncodedDataset(**arrays, group_count=self.group_count, target=self.target)
        return rows.with_features(rows.features)

    @property
    def unit_weights(self) -> np.ndarray | None:
        """The row weights scaled to a mean of 1, as a loss needs them, or None if unweighted."""
        return None if self.weights is None else self.weights / self.weights.mean()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def stratum_ids(self) -> np.ndarray:
        """The index of each row's stratum, which is its pair of group and label."""
        return self.target.get_stratum_ids(self.labels, self.sensitive_features)

    @property
    def stratum_count(self) -> int:
        return self.target.count_strata(self.group_count)

    def sum_by_stratum(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` [row, column] over each stratum, as [stratum, column].

        A row counts by its class weights, and not by `weights`.
        """
        class_weights = self.target.compute_class_weights(self.labels)
        masks = (self.sensitive_features == index for index in range(self.group_count))
        return np.vstack([class_weights[mask].T @ values[mask] for mask in masks])

    def compute_moments(self, x: np.ndarray) -> np.ndarray:
        """Return the sum of x·xᵀ over each stratum, where `x` has a vector for each row."""
        groups = self.sensitive_features
        return self.target.compute_moments(x, self.labels, groups, self.group_count)

    def __getitem__(self, indices: np.ndarray | slice) -> "EncodedDataset":
        arrays = {name: values[indices] for name, values in self._get_row_arrays().items()}
        return EncodedDataset(**arrays, group_count=self.group_count, target=self.target)

    def _get_row_arrays(self) -> dict[str, Any]:
        names = "features", "labels", "sensitive_features", "weights", "amounts"
        return {name: values for name in names if (values := getattr(self, name)) is not None}


class Predictions(NamedTuple):
    """The decisions and scores that a predictor's `predict` returns.

    Args:
        decisions: An entry for each row. For two labels it is true for the positive one, and for
            several classes it is the class's index. For an amount, a `DecisionRule` sets it to the
            score's bin, so a predictor may return any values.
        scores: Each row's score in [0, 1], or None if the model gives only decisions. It is the
            positive label's probability, an array [row, class] of probabilities, or the predicted
            amount as a fraction of its range.
    """

    decisions: np.ndarray
    scores: np.ndarray | None = None

    def select(self, indices: np.ndarray | slice) -> "Predictions":
        """Select some of the rows.

        Args:
            indices: Their indices, a mask or a slice.

        Returns:
            Those rows' decisions and scores.
        """
        scores = None if self.scores is None else self.scores[indices]
        return Predictions(self.decisions[indices], scores)


def decide_by_scores(scores: np.ndarray) -> Predictions:
    """Return `scores` with the most probable label or class as each row's decision."""
    return Predictions(scores > 0.5 if scores.ndim == 1 else scores.argmax(axis=1), scores)


class Predictor(Protocol):
    """A fitted model that predicts from encoded features."""

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        """Predict a decision for each row, and a score if the model has one.

        Args:
            features: The model's inputs, as an array [row, feature].
            sensitive_features: Each row's group index. Only a model whose decisions depend on the
                group reads it.

        Returns:
            The decisions and the scores, in the order of the rows.
        """


def normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Scale `weights` to sum to Kish's effective row count, which confidence intervals use."""
    return weights * weights.sum() / max(weights @ weights, 1e-300)
