"""One row moves each of these releases by at most the sensitivity that it states."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fairveil.models.data import Predictions
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.models.goals import PrivacyGoal
from fairveil.models.linear.regression import MomentRegression
from fairveil.models.nn.mlp import build_mlp
from fairveil.models.nn.network import Network
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.tasks.evaluation.holdout import release_score_histogram
from fairveil.tasks.explainability.averages import release_group_averages
from fairveil.tasks.explainability.explainer import compute_baseline_features
from tests.support.trials import load_splits

ROW_COUNT = 12


@pytest.fixture(scope="module")
def splits():
    """Return splits whose first training row has the largest norm that the schema allows."""
    splits = load_splits("synthetic")
    train = splits.train[np.arange(ROW_COUNT)]
    train.features[0] = [
        index == 0 for column in splits.schema.columns for index in range(len(column.feature_names))
    ]
    return replace(splits, train=train)


def release_validation_counts(splits, network, sums):
    BINARY_METRICS.release_counts(
        Predictions(network.predict(splits.train.features).decisions), splits.train, sums
    )


def release_mean_row(splits, network, sums):
    budgets = DisclosurePolicy(PrivacyGoal(epsilon=1)).open_budgets(ROW_COUNT, 1, 1)
    compute_baseline_features(splits, budgets.training, StepRecorder())


def release_input_moments(splits, network, sums):
    MomentRegression.from_rows(splits.schema, splits.train, sums)


def release_scores(splits, network, sums):
    release_score_histogram(network.predict(splits.train.features).scores, splits.train, sums)


def release_average_explanations(splits, network, sums):
    values = network.compute_representation(splits.train.features)
    release_group_averages(values, splits.train.sensitive_features, 2, 1e-3, sums)


@pytest.mark.parametrize(
    "release",
    [
        release_scores,
        release_average_explanations,
        release_validation_counts,
        release_mean_row,
        release_input_moments,
    ],
)
@pytest.mark.parametrize("weight_scale", [0.01, 100])
def test_removing_a_row_attains_the_sensitivity_and_never_exceeds_it(
    splits, releases, release, weight_scale
):
    generator = torch.Generator().manual_seed(0)
    encoder = build_mlp([splits.schema.feature_count, 5], activate_output=True, generator=generator)
    network = Network(encoder, build_mlp([5, 1], generator=generator))
    network.encoder[0].weight.mul_(weight_scale)
    for removed in (None, *range(ROW_COUNT)):
        neighbor = replace(splits, train=splits.train[np.arange(ROW_COUNT) != removed])
        release(neighbor, network, GaussianMechanism(GaussianDpEvent(1, 1, 1), ROW_COUNT))
    assert len(releases) == ROW_COUNT + 1
    assert np.linalg.norm(np.array(releases[1:]) - releases[0], axis=1).max() == pytest.approx(1)
