"""The interface through which training reads its rows, and its plaintext implementation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.linear.inputs import transform_inputs
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.labels import encode_outputs
from fairveil.models.quadratic.weights import BatchSums, QuadraticWeights
from fairveil.models.target import BINARY_TARGET, Target


class GradientAggregator(Protocol):
    """Sums over the training rows: in plaintext, under CKKS, with noise, or replayed."""

    @property
    def width(self) -> int:
        """The number of a row's entries: its features and a constant."""

    @property
    def batch_sizes(self) -> Sequence[int]:
        """The number of rows in each of the fixed, disjoint batches."""

    @property
    def group_count(self) -> int:
        """The number of groups. The moments have two further strata if some people have none."""

    @property
    def has_null_rows(self) -> bool:
        """Whether `batch_sizes` may count rows that a filter has replaced by zeros."""

    @property
    def moment_noise_std(self) -> float:
        """The standard deviation of the privacy noise in the release of the moments."""

    def aggregate_moments(self) -> np.ndarray:
        """Return Σ x·xᵀ as [stratum, width, width]. Every call returns the same values."""

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        """Sum the terms of the gradient over one batch.

        Args:
            weights: The point at which the gradient is taken.
            batch_index: An index into `batch_sizes`.

        Returns:
            The sums from which `compute_gradient` gives the gradient.

        Raises:
            OverflowError: If the weights would overflow a ciphertext.
        """

    def with_epoch_count(self, epoch_count: int) -> "GradientAggregator":
        """Return a copy that spreads any noise budget of a cluster over `epoch_count` epochs."""

    def without_rounding(self) -> "GradientAggregator":
        """Return a copy to add privacy noise to. Rounding first would raise a sum's sensitivity."""


@dataclass(frozen=True)
class PlaintextAggregator:
    """A `GradientAggregator` over the network's inputs `x`. `batches` has each batch's indices."""

    x: np.ndarray
    labels: np.ndarray
    sensitive_features: np.ndarray
    group_count: int
    batches: Sequence[np.ndarray]
    has_null_rows: bool = False
    target: Target = BINARY_TARGET
    moment_noise_std = 0.0

    @property
    def width(self) -> int:
        return self.x.shape[1]

    @property
    def constant(self) -> float:
        """The last entry of every row that is not null."""
        return float(self.x[:, -1].max())

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.batches))

    def with_epoch_count(self, epoch_count: int) -> "PlaintextAggregator":
        return self

    def without_rounding(self) -> "PlaintextAggregator":
        return self

    def aggregate_moments(self) -> np.ndarray:
        return self._moments

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        indices = self.batches[batch_index]
        x = self.x[indices]
        z = x @ weights.w1
        # A null row, which differential privacy compares with, has no constant and no error.
        expected = encode_outputs(self.target, self.labels[indices])
        errors = (weights.compute_outputs(x) - expected) * (x[:, -1:] > 0)
        products = np.stack([x.T @ (z * error[:, None]) for error in errors.T])
        return BatchSums(products, errors.sum(axis=0), len(x))

    def compute_moments(self, indices: np.ndarray | slice) -> np.ndarray:
        """Return Σ x·xᵀ for each stratum of the rows at `indices`."""
        x, labels, groups = self.x[indices], self.labels[indices], self.sensitive_features[indices]
        return self.target.compute_moments(x, labels, groups, self.group_count)

    @cached_property
    def _moments(self) -> np.ndarray:
        return self.compute_moments(slice(None))


@dataclass(frozen=True)
class AggregatorWrapper:
    """A `GradientAggregator` that forwards to `inner` what a subclass does not override."""

    inner: GradientAggregator

    @property
    def width(self) -> int:
        return self.inner.width

    @property
    def batch_sizes(self) -> Sequence[int]:
        return self.inner.batch_sizes

    @property
    def group_count(self) -> int:
        return self.inner.group_count

    @property
    def has_null_rows(self) -> bool:
        return self.inner.has_null_rows

    @property
    def moment_noise_std(self) -> float:
        return self.inner.moment_noise_std

    def with_epoch_count(self, epoch_count: int) -> GradientAggregator:
        raise TypeError("the epoch count must be given to the innermost aggregator")

    def without_rounding(self) -> GradientAggregator:
        raise TypeError("privacy noise must be added to the innermost aggregator")


def create_plaintext_aggregator(
    dataset: EncodedDataset, schema: Schema, batch_sizes: Sequence[int]
) -> PlaintextAggregator:
    """Divide `dataset` into consecutive batches. The sums of overlapping ones would reveal rows."""
    batches = np.split(np.arange(dataset.public_row_count), np.cumsum(batch_sizes)[:-1])
    x, labels, groups = map(
        dataset.insert_null_rows,
        (transform_inputs(dataset.features, schema), dataset.labels, dataset.sensitive_features),
    )
    has_null_rows = dataset.is_included is not None
    return PlaintextAggregator(
        x, labels, groups, dataset.group_count, batches, has_null_rows, dataset.target
    )
