"""A key holder that owns the rows, and so leaves only the gradient steps to the workers."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import WorkerPool
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.hidden_inputs import select_hidden_inputs
from fairveil.models.quadratic.training import fit_moments
from fairveil.models.quadratic.weights import BatchSums, QuadraticWeights


@dataclass(frozen=True)
class OwningKeyHolder(KeyHolder):
    """A key holder that has the moments in plaintext. The workers hold each row·`projection`."""

    moments: np.ndarray = field(kw_only=True, repr=False)
    projection: np.ndarray = field(kw_only=True, repr=False)

    @property
    def width(self) -> int:
        return len(self.projection)

    def aggregate_moments(self) -> np.ndarray:
        return self.moments

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        """Return a batch's sums, projected onto the column space of `projection`.

        Raises:
            ValueError: If `weights.w1` is not within that space.
        """
        inverse = np.linalg.pinv(self.projection)
        w1 = inverse @ weights.w1
        if np.linalg.norm(self.projection @ w1 - weights.w1) > 1e-6 * np.linalg.norm(weights.w1):
            raise ValueError("the weights read a feature that the encrypted rows do not have")
        sums = super().aggregate_batch(weights._replace(w1=w1), batch_index)
        return sums._replace(products=inverse.T @ sums.products)


@dataclass(frozen=True)
class OwnedRows:
    """What an owner prepares in plaintext: the moments, and the `projected` rows to encrypt."""

    moments: np.ndarray
    projection: np.ndarray
    projected: PlaintextAggregator

    @classmethod
    def project(cls, rows: PlaintextAggregator, schema: Schema, width: int) -> Self:
        """Project `rows` onto `width` columns: the hidden layer's inputs, and the constant."""
        moments = rows.aggregate_moments()
        if width == rows.width:
            return cls(moments, np.eye(width), rows)
        projection = np.zeros((rows.width, width))
        projection[:-1, :-1] = select_hidden_inputs(fit_moments(rows, schema), width - 1)
        projection[-1, -1] = 1
        x = rows.x @ projection
        # No entry may exceed the constant, and no row's norm may exceed 1.
        factors = 1 / np.abs(x).max(axis=0).clip(1e-3 * rows.constant)
        factors /= np.linalg.norm(x * factors, axis=1).max()
        return cls(moments, projection * factors, replace(rows, x=x * factors))

    def create_key_holder(
        self, secret_key: SecretKey, layout: Layout, workers: WorkerPool
    ) -> OwningKeyHolder:
        """Return the key holder for `workers` that hold `projected` under `secret_key`."""
        return OwningKeyHolder(
            secret_key,
            layout,
            self.projected.constant,
            workers,
            self.projected.has_null_rows,
            moments=self.moments,
            projection=self.projection,
        )
