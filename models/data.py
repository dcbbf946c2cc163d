"""Encoded rows, and the interface of a fitted model that predicts from them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from fairveil.models.target import BINARY_TARGET

MAX_GROUP_COUNT = 32
MIN_THRESHOLD = 1e-4  # how close to 0 or 1 a threshold may get when `max_gap` moves it for a row


@dataclass(frozen=True)
class EncodedDataset:
    """Encoded rows with their labels and groups.

    `features` are float32 in [0, 1], or cached backbone outputs for a method that reads images.
    `labels` are 0 or 1, and `sensitive_features` are group indices below `group_count`.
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

    @property
    def public_row_count(self) -> int:
        """The number of rows in the split: those here, null rows, and those of other sites."""
        return self.local_row_count + self.remote_row_count

    @property
    def local_row_count(self) -> int:
        """The number of the split's rows at this site, null rows included."""
        return len(self) if self.is_included is None else len(self.is_included)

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
        features, labels, groups = (
            np.concatenate([getattr(rows, name) for rows in (self, other)])
            for name in ("features", "labels", "sensitive_features")
        )
        weights = None
        if self.weights is not None and other.weights is not None:
            weights = normalize_weights(np.concatenate([self.weights, other.weights]))
        return EncodedDataset(features, labels, groups, self.group_count, weights)

    @property
    def unit_weights(self) -> np.ndarray | None:
        """The row weights scaled to a mean of 1, as a loss needs them, or None if unweighted."""
        return None if self.weights is None else self.weights / self.weights.mean()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def stratum_ids(self) -> np.ndarray:
        """The index of each row's stratum, which is its pair of group and label."""
        return BINARY_TARGET.get_stratum_ids(self.labels, self.sensitive_features)

    @property
    def stratum_count(self) -> int:
        return BINARY_TARGET.count_strata(self.group_count)

    def __getitem__(self, indices: np.ndarray | slice) -> "EncodedDataset":
        features, labels = self.features[indices], self.labels[indices]
        weights = None if self.weights is None else self.weights[indices]
        return EncodedDataset(
            features, labels, self.sensitive_features[indices], self.group_count, weights
        )


class Predictions(NamedTuple):
    """The decisions and scores that a predictor's `predict` returns.

    Args:
        decisions: A boolean array with one entry for each row, true for the positive label.
        scores: Each row's score for the positive label, in [0, 1], or None if the model gives only
            decisions.
    """

    decisions: np.ndarray
    scores: np.ndarray | None = None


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


def compute_moments(x: np.ndarray, stratum_ids: np.ndarray, group_count: int) -> np.ndarray:
    """Return the sum of x·xᵀ over each stratum's rows, as an array [stratum, width, width]."""
    strata = (x[stratum_ids == index] for index in range(BINARY_TARGET.count_strata(group_count)))
    return np.stack([rows.T @ rows for rows in strata])
