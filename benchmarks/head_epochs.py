"""The training problem that the encrypted benchmarks share, and how they time its epochs."""

import time
from dataclasses import dataclass

import numpy as np

from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.owning_key_holder import OwnedRows
from fairveil.models.preprocessing.schema import Schema, declare_numeric
from fairveil.models.quadratic.aggregator import GradientAggregator, PlaintextAggregator
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.training import train_network
from fairveil.models.quadratic.weights import compute_gradient

FEATURE_COUNT = 32


@dataclass(frozen=True)
class EpochMeasurement:
    seconds: float  # the median, without the first epoch
    gradient_error: float  # relative, at the last epoch's weights
    worst_part_error: float  # the same for W1, W2 or the bias by itself


def make_rows(row_count: int, feature_count: int = FEATURE_COUNT) -> PlaintextAggregator:
    """Return one batch of rows whose label depends on four features and on the group."""
    rng = np.random.default_rng(row_count)
    features, group = rng.random((row_count, feature_count)), rng.integers(2, size=row_count)
    y = (features[:, :4].sum(axis=1) + group / 4 + rng.normal(0, 0.3, row_count) > 2).astype(int)
    x = np.column_stack([2 * features - 1, np.ones(row_count)]) / np.sqrt(feature_count + 1)
    return PlaintextAggregator(x, y, group, 2, [np.arange(row_count)])


def create_schema(rows: PlaintextAggregator) -> Schema:
    return Schema(columns=tuple(declare_numeric(f"x{i}", 0, 1) for i in range(rows.width - 1)))


def prepare_rows(rows: PlaintextAggregator) -> tuple[OwnedRows, Layout]:
    """Return the rows with all their features, and their layout as one batch."""
    layout = Layout.from_own_rows(rows.width, rows.group_count, len(rows.x), 1)
    return OwnedRows.project(rows, create_schema(rows), rows.width), layout


def measure_epochs(
    key_holder: GradientAggregator, rows: PlaintextAggregator, epoch_count: int
) -> EpochMeasurement:
    """Time the real training loop, fairness on, and compare its last gradient with plaintext."""
    config = QuadraticConfig(fairness_weight=10, epochs=epoch_count, hidden_inputs="all")
    timestamps = []
    for epoch in train_network(key_holder, create_schema(rows), config, seed=0):
        timestamps.append(time.perf_counter())
        weights = epoch.weights
    actual, expected = (
        compute_gradient(weights, aggregator.aggregate_batch(weights, 0))
        for aggregator in (key_holder, rows)
    )
    errors = np.array([np.linalg.norm(a - b) for a, b in zip(actual, expected, strict=True)])
    norms = np.array([np.linalg.norm(part) for part in expected])
    return EpochMeasurement(
        float(np.median(np.diff(timestamps))),
        float(np.linalg.norm(errors) / np.linalg.norm(norms)),
        float(max(errors / norms)),
    )
