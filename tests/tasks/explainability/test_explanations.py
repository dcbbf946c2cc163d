from dataclasses import replace

import numpy as np
import pytest
import torch
from openTSNE.affinity import PerplexityBasedNN
from scipy.stats import ks_2samp
from sklearn.neighbors import KNeighborsClassifier

from fairveil.models.data import EncodedDataset
from fairveil.models.privacy.row_sums import ExactSums
from fairveil.tasks.explainability.attributions import (
    compute_frobenius_distance,
    scale_to_peak,
)
from fairveil.tasks.explainability.averages import average_by_group
from fairveil.tasks.explainability.embedding import (
    compute_ks_distance,
    compute_tsne,
    select_features,
)
from fairveil.tasks.explainability.tsne_gradient import compute_kl_gradient
from fairveil.tasks.trial import TrialOptions
from tests.support.trials import load_splits, run_method


def average_exactly(values, groups, records):
    return average_by_group(values, groups, records, 6, 1, ExactSums(len(values)))


def test_fro_is_the_largest_distance_between_group_averages():
    spread = np.arange(-5, 6)[:, None, None]
    maps = np.concatenate([spread + mean for mean in ([1, 0], [4, 4], [1, 1])])
    averages = average_exactly(maps, np.repeat([0, 2, 5], 11), maps)
    assert {group: mean.tolist() for group, mean in averages.items()} == {
        0: [[1, 0]],
        2: [[4, 4]],
        5: [[1, 1]],
    }
    assert compute_frobenius_distance(averages) == 5
    assert np.isnan(compute_frobenius_distance(average_exactly(maps, np.zeros(33), maps)))


def test_no_average_is_one_person():
    values = np.append(np.ones(20), np.arange(22))[:, None]  # copies, a pair, and a real group
    assert list(average_exactly(values, np.repeat([0, 1, 2], [20, 2, 20]), values)) == [2]


@pytest.mark.parametrize("public_holdout", [False, True])
def test_examples_are_real_rows_only_if_they_are_public(public_holdout):
    splits = load_splits("synthetic", public_holdout=public_holdout)
    reversed_splits = replace(splits, test=splits.test[np.arange(len(splits.test))[::-1]])
    first, second = (
        run_method(dataset, "logistic", TrialOptions(explain=True)).output.explanation.examples
        for dataset in (splits, reversed_splits)
    )
    assert (
        np.array_equal(*([example.values for example in examples] for examples in (first, second)))
        != public_holdout
    )
    assert len(first) == (4 if public_holdout else 3)


def test_each_map_is_scaled_to_its_peak():
    maps = [[[1, 4]], [[10, 5]], [[0, 0]]]
    assert scale_to_peak(maps).tolist() == [[[0.25, 1]], [[1, 0.5]], [[0, 0]]]


def test_ks_on_a_line_is_scipys_one_dimensional_statistic():
    random = np.random.default_rng(0)
    first, second = random.normal(size=400), random.normal(0.7, size=300)
    line = np.concatenate([first, second])
    actual = compute_ks_distance(np.column_stack([line, line]), [0] * 400 + [1] * 300)
    assert actual == pytest.approx(ks_2samp(first, second).statistic, abs=0.01)


def test_ks_detects_joint_differences_and_takes_the_maximum():
    line = np.linspace(-1, 1, 200)
    rising, falling = np.column_stack([line, line]), np.column_stack([line, -line])
    groups = np.repeat([0, 1, 2], 200)
    assert compute_ks_distance(np.vstack([rising, rising, rising]), groups) == 0
    crossed = compute_ks_distance(np.vstack([rising, rising, falling]), groups)
    assert crossed == pytest.approx(0.5, abs=0.01)
    assert np.isnan(compute_ks_distance(rising, np.zeros(200)))


def make_wide_representation():
    """Generate 2,500 features, of which only the last five predict the label."""
    labels = np.arange(300) % 2
    points = np.random.default_rng(0).normal(size=(300, 2_500))
    points[:, -5:] += 2 * labels[:, None]
    return points, labels


def test_l1_selection_keeps_the_features_that_carry_the_label():
    kept = select_features(*make_wide_representation())
    assert set(range(2_495, 2_500)) <= set(kept)
    assert len(kept) < 100


@pytest.mark.parametrize("spread", [1e-4, 1, 50])
def test_tsne_gradient_matches_autograd(spread):
    rng = np.random.default_rng(0)
    affinities = PerplexityBasedNN(rng.normal(size=(203, 5)), perplexity=10, method="exact").P
    points = torch.tensor(rng.normal(0, spread, (203, 2)), requires_grad=True)
    kernel = 1 / (1 + (points[:, None] - points).square().sum(dim=2))
    similarities = kernel / (kernel.sum() - len(points))
    (-torch.tensor(affinities.toarray()) * similarities.log()).sum().backward()
    _, actual = compute_kl_gradient(points.detach().numpy(), affinities)
    assert np.linalg.norm(4 * actual - points.grad.numpy()) < 1e-4 * points.grad.norm()


def test_tsne_separates_labels_and_is_deterministic():
    points, labels = make_wide_representation()
    plane = compute_tsne(points, labels)
    neighbors = KNeighborsClassifier().fit(plane[:200], labels[:200])
    assert neighbors.score(plane[200:], labels[200:]) > 0.9
    np.testing.assert_array_equal(plane, compute_tsne(points, labels))


@pytest.mark.parametrize(
    "points",
    [np.ones((20, 16)), np.ones((20, 80)), np.eye(2), np.eye(5, 80), np.arange(20.0)[:, None]],
    ids=["constant", "constant and wide", "two rows", "five wide rows", "one feature"],
)
def test_tsne_of_a_degenerate_representation_is_finite(points):
    plane = compute_tsne(points, np.arange(len(points)) % 2)
    assert plane.shape == (len(points), 2)
    assert np.isfinite(plane).all()


def test_sample_has_at_most_max_count_rows_and_a_null_row_displaces_no_other():
    dataset = EncodedDataset(np.arange(4_000), *np.zeros((2, 4_000), int), 2)
    rows = dataset.sample_rows(3_000).features
    assert (len(set(rows)), rows.max() > 3_000, len(dataset.sample_rows(5_000))) == (
        3_000,
        True,
        4_000,
    )
    is_included = dataset.features != rows[7]
    neighbor = replace(dataset[is_included], is_included=is_included)
    assert list(neighbor.sample_rows(3_000).features) == list(np.delete(rows, 7))
