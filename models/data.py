"""Encoded rows, and the interface of a fitted model that predicts from them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from fairveil.models.target import BINARY_TARGET

MAX_GROUP_COUNT = 32
MIN_THRESHOLD = 1e-4  # on a probability, as `max_gap` moves it row by row


@dataclass(frozen=True)
class EncodedDataset:
    """`features` are float32 in [0, 1], or cached backbone outputs for a method that reads images.

    `labels` are 0 or 1, and `sensitive_features` are group indices below `group_count`.
    """

    features: Any
    labels: np.ndarray
    sensitive_features: np.ndarray
    group_count: int
    weights: np.ndarray | None = None  # they sum to the effective number of rows
    # Under ε, with a filter on the rows' values: which of the split's rows are those above. The
    # others are null rows. The length of this mask is public, and `len(self)` is not.
    is_included: np.ndarray | None = None

    @property
    def public_row_count(self) -> int:
        """The number of rows in the split, null rows included."""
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
        """Draw up to `max_count` of the split's rows. No row's values change which are drawn."""
        is_drawn = np.zeros(self.public_row_count, bool)
        is_drawn[np.random.default_rng(0).permutation(len(is_drawn))[:max_count]] = True
        if self.is_included is None:
            return self[np.flatnonzero(is_drawn)]
        sample = self[np.flatnonzero(is_drawn[self.is_included])]
        return replace(sample, is_included=self.is_included[is_drawn])

    @property
    def unit_weights(self) -> np.ndarray | None:
        """With a mean of 1, for a loss."""
        return None if self.weights is None else self.weights / self.weights.mean()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def stratum_ids(self) -> np.ndarray:
        """Each row's pair of group and label, as `TargetSpec` numbers it."""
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
    """What a `Predictor` returns for each row."""

    decisions: np.ndarray  # True for the positive label
    scores: np.ndarray | None = None  # in [0, 1]; None if the model gives decisions only


class Predictor(Protocol):
    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions: ...


def normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Scale the weights to sum to Kish's effective number of rows, on which intervals rest."""
    return weights * weights.sum() / max(weights @ weights, 1e-300)


def compute_moments(x: np.ndarray, stratum_ids: np.ndarray, group_count: int) -> np.ndarray:
    """Σ x·xᵀ over each stratum: [stratum, width, width]."""
    strata = (x[stratum_ids == index] for index in range(BINARY_TARGET.count_strata(group_count)))
    return np.stack([rows.T @ rows for rows in strata])
