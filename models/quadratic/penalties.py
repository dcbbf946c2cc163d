"""The fairness terms of the quadratic network, computed from each stratum's second moments."""

import torch
from torch import Tensor

from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.divergences import compute_avg
from fairveil.models.goals import Criterion
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.target import BINARY_TARGET


def compute_hidden_avg(
    w1: Tensor, w2: Tensor, moments: Tensor, config: QuadraticConfig, class_count: int = 2
) -> Tensor:
    """Compute AVG (Eq. 6) on the hidden layer.

    A stratum's sum of (x·w)² is wᵀ·M·w, where M is its entry of `moments`.

    The literal form shrinks with W1, and W2 can grow to undo that at no cost. Weighing each unit by
    the norm of its outgoing weights makes the term invariant to such a rescaling.
    """
    sums = torch.einsum("cij,ih,jh->ch", moments, w1, w1)
    if config.penalty == "preactivation":  # as in the authors' code: before the square
        sums = moments[:, -1] @ w1
    elif config.penalty == "weighted":
        sums = sums * w2.norm(dim=1)
    return compute_avg(
        sums,
        moments[:, -1, -1],
        build_comparisons(config.fairness, len(moments) // class_count, class_count),
    )


def compute_decision_avg(
    w1: Tensor, w2: Tensor, bias: Tensor, moments: Tensor, fairness: Criterion
) -> Tensor:
    """Compute AVG on the groups' rates of positive decisions, which may differ at equal means.

    The margin is xᵀ·A·x plus a constant, so a stratum's moments give its mean, and its variance if
    the rows are Gaussian. That suits a bottleneck's features better than one-hot columns.
    """
    counts = moments[:, -1, -1]
    second = moments / counts.clamp(min=1)[:, None, None]
    means = second[:, -1]
    covariances = second - means[:, :, None] * means[:, None]
    form = (w1 * (w2[:, 1] - w2[:, 0])) @ w1.T
    margins = (second * form).sum(dim=(1, 2)) + bias[1] - bias[0]
    slopes, curvature = 2 * means @ form, form @ covariances
    variances = torch.einsum("ci,cij,cj->c", slopes, covariances, slopes)
    variances = variances + 2 * (curvature * curvature.mT).sum(dim=(1, 2))
    rates = torch.special.ndtr(margins / variances.clamp(min=1e-9).sqrt())
    return compute_avg(
        (counts * rates)[:, None],
        counts,
        build_comparisons(fairness, len(BINARY_TARGET.unstack_strata(counts))),
    )
