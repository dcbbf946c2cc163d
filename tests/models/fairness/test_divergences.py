import pytest
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.pairwise import rbf_kernel

from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.divergences import (
    compute_group_divergence,
    compute_mmd,
    compute_sinkhorn,
    normalize_scale,
)

every_divergence = pytest.mark.parametrize("name", ["avg", "mmd", "sinkhorn"])


def sample_points(rows, seed=0):
    return torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed)).double() / 2


def test_avg_is_the_mean_squared_distance_between_pairs_of_group_means():
    points = torch.tensor([[-1.0], [1.0], [1.0], [3.0]])
    stratum_ids = torch.tensor([0, 1, 2, 5])
    actual = compute_group_divergence("avg", points, stratum_ids, build_comparisons("parity", 3))
    assert actual.item() == pytest.approx((1 + 9 + 4) / 3)


def test_mmd_matches_scikit_learns_kernel():
    x, y = sample_points(20), sample_points(30, seed=1) + 0.5
    weights = torch.tensor([1 / 20] * 20 + [-1 / 30] * 30).numpy()
    expected = weights @ rbf_kernel(torch.cat([x, y]), gamma=0.5) @ weights
    assert compute_mmd(x, y).item() == pytest.approx(expected, rel=1e-5)


def test_sinkhorn_approaches_the_optimal_assignment():
    x, y = sample_points(12), sample_points(12, seed=1) + 0.5
    cost = torch.cdist(x, y).square().numpy()
    optimum = cost[linear_sum_assignment(cost)].mean()
    assert compute_sinkhorn(x, y, blur=0.01, step_count=1_000).item() == pytest.approx(
        optimum, rel=0.02
    )


def test_sinkhorn_of_a_shift_is_its_squared_length_with_the_gradient_of_that():
    shift = torch.tensor([0.3, -0.4, 0.0], dtype=torch.float64, requires_grad=True)
    divergence = compute_sinkhorn(sample_points(20) + shift, sample_points(20))
    divergence.backward()
    assert divergence.item() == pytest.approx(0.25, abs=1e-3)
    assert shift.grad.tolist() == pytest.approx([0.6, -0.8, 0], abs=1e-3)


@every_divergence
@pytest.mark.parametrize(
    ("moved_label", "detected_by"),
    [(0, {"parity", "odds"}), (1, {"parity", "opportunity", "odds"})],
)
def test_criterion_measures_only_its_strata(name, moved_label, detected_by):
    stratum_ids = torch.arange(4).repeat_interleave(10)
    points = sample_points(10).repeat(4, 1) + (stratum_ids == 2 + moved_label)[:, None]
    for criterion in ("parity", "opportunity", "odds"):
        actual = compute_group_divergence(
            name, points, stratum_ids, build_comparisons(criterion, 2)
        )
        assert actual > 0.05 if criterion in detected_by else abs(actual) < 1e-6


@every_divergence
def test_absent_group_is_skipped(name):
    points, stratum_ids = sample_points(20), torch.arange(20) % 4
    among_two = compute_group_divergence(name, points, stratum_ids, build_comparisons("parity", 2))
    assert (
        compute_group_divergence(name, points, stratum_ids, build_comparisons("parity", 7))
        == among_two
        > 0
    )
    assert (
        compute_group_divergence(name, points, stratum_ids % 2, build_comparisons("odds", 2)) == 0
    )


@every_divergence
def test_normalized_divergence_is_scale_invariant(name):
    stratum_ids = torch.arange(20) % 4
    scale = torch.tensor(1.0, requires_grad=True)
    points = (sample_points(20) + stratum_ids[:, None]) * scale
    actual = compute_group_divergence(
        name, normalize_scale(points), stratum_ids, build_comparisons("parity", 2)
    )
    actual.backward()
    assert actual > 0.5
    assert abs(scale.grad) < 1e-4
