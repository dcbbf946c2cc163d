"""How far apart the groups' representations are in a batch: AVG, MMD or Sinkhorn."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np
import torch
from torch import Tensor


def compute_avg(sums: Tensor, counts: Tensor, comparisons: np.ndarray) -> Tensor:
    """Compute AVG, the squared distance between group means (Franco et al., Eq. 6).

    It is averaged over the pairs of groups and summed over the comparisons. `sums` [stratum, width]
    is the representation summed over each stratum, and `counts` [stratum] is each stratum's number
    of rows. A group with no rows is skipped.
    """
    # Masks stand in for branches, which would make each step wait for a GPU.
    members = torch.as_tensor(comparisons).to(sums, non_blocking=True)
    sizes = (members @ counts.to(sums))[..., None]
    is_present = sizes > 0.5
    means, group_counts = members @ sums / sizes.clamp(min=0.5), is_present.sum(1, keepdim=True)
    centers = (is_present * means).sum(1, keepdim=True) / group_counts.clamp(min=1)
    return 2 * (is_present * (means - centers).square() / (group_counts - 1).clamp(min=1)).sum()


def compute_group_divergence(
    divergence: str, representation: Tensor, stratum_ids: Tensor, comparisons: np.ndarray
) -> Tensor:
    """Compute `divergence`, averaged over the pairs of groups and summed over the comparisons.

    `comparisons` is from `build_comparisons`. A group with no rows is skipped.
    """
    strata = torch.arange(comparisons.shape[-1], device=stratum_ids.device)
    indicators = (stratum_ids[:, None] == strata).to(representation)
    if divergence == "avg":
        return compute_avg(indicators.T @ representation, indicators.sum(dim=0), comparisons)
    compute_divergence = _SAMPLE_DIVERGENCES[divergence]
    total = representation.new_zeros(())
    for members in torch.tensor(comparisons, device=stratum_ids.device):
        samples = [representation[rows] for rows in members[:, stratum_ids] > 0 if rows.any()]
        if len(samples) > 1:
            divergences = [compute_divergence(*pair) for pair in combinations(samples, 2)]
            total = total + torch.stack(divergences).mean()
    return total


def normalize_scale(representation: Tensor) -> Tensor:
    """Center the rows and scale them to a mean squared length of one.

    The gradient flows through the scale, so shrinking a representation lowers no divergence.
    """
    centered = representation - representation.mean(dim=0)
    return centered * (centered.square().sum(dim=1).mean() + 1e-6).rsqrt()


def compute_mmd(first: Tensor, second: Tensor) -> Tensor:
    """Compute the squared maximum mean discrepancy, with the kernel exp(−‖x − y‖² / 2)."""

    def compute_similarity(x: Tensor, y: Tensor) -> Tensor:
        return torch.exp(-_compute_squared_distances(x, y) / 2).mean()

    return (
        compute_similarity(first, first)
        + compute_similarity(second, second)
        - 2 * compute_similarity(first, second)
    )


def compute_sinkhorn(
    first: Tensor, second: Tensor, blur: float = 0.5, step_count: int = 20
) -> Tensor:
    """Compute the Sinkhorn divergence for the cost ‖x − y‖², with the entropy weight `blur`."""

    def compute_transport(x: Tensor, y: Tensor) -> Tensor:
        return _compute_entropic_transport(_compute_squared_distances(x, y), blur, step_count)

    return (
        compute_transport(first, second)
        - (compute_transport(first, first) + compute_transport(second, second)) / 2
    )


def _compute_entropic_transport(cost: Tensor, blur: float, step_count: int) -> Tensor:
    """Return the entropic optimal transport cost, by Sinkhorn iterations on its dual.

    Only the last iteration is differentiated, which gives the exact gradient at convergence.
    """

    def compute_soft_minimum(cost: Tensor, potential: Tensor) -> Tensor:
        return blur * (math.log(len(potential)) - ((potential - cost) / blur).logsumexp(dim=1))

    with torch.no_grad():
        potential = cost.new_zeros(cost.shape[1])
        for _ in range(step_count):
            potential = compute_soft_minimum(cost.T, compute_soft_minimum(cost, potential))
    return compute_soft_minimum(cost, potential).mean() + potential.mean()


def _compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return x.square().sum(dim=1, keepdim=True) + y.square().sum(dim=1) - 2 * x @ y.T


_SAMPLE_DIVERGENCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mmd": compute_mmd,
    "sinkhorn": compute_sinkhorn,
}
