"""Centering and scaling of features for training, folded into the first layer afterwards."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fairveil.models.privacy.row_sums import RowSums

SCALING_FRACTION = 0.03  # of the remaining privacy budget, for the release of `scale_features`
_VARIANCE_FLOOR = 0.02
_TARGET_STD = 1 / 3
_CHUNK_SIZE = 2**16  # a number of values that fits in the CPU's cache


@dataclass(frozen=True)
class FeatureScaling:
    """The map from x to (x·basis − center)·scale."""

    basis: torch.Tensor | None
    center: torch.Tensor
    scale: torch.Tensor

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        return ((x if self.basis is None else x @ self.basis) - self.center) * self.scale

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight and bias that apply this scaling and then `layer` in one step."""
        weight = layer.weight * self.scale.to(layer.weight)
        bias = layer.bias - weight @ self.center.to(weight)
        return weight if self.basis is None else weight @ self.basis.T.to(weight), bias

    def build_affine_matrix(self) -> np.ndarray:
        """Return the matrix that maps the row vector [1, x] to [1, the scaled x]."""
        matrix = torch.eye(1 + len(self.center))
        if self.basis is not None:
            matrix[1:, 1:] = self.basis
        matrix[0, 1:] = -self.center
        matrix[:, 1:] *= self.scale
        return matrix.numpy()


def scale_features(
    features: np.ndarray, sums: RowSums, ramps: np.ndarray | None = None
) -> tuple[FeatureScaling, np.ndarray]:
    """Center features in [0, 1] and give them similar variances, with one release from `sums`.

    Returns the scaling, and a contiguous float32 copy of the scaled features.
    """
    feature_count = features.shape[1]
    x, basis = torch.from_numpy(np.array(features, np.float32, order="C")), None
    chunks = x.split(max(1, _CHUNK_SIZE // feature_count))
    if ramps is not None and ramps.sum() > feature_count:
        basis = torch.from_numpy(ramps).to(x)
        for chunk in chunks:
            chunk.copy_(chunk @ basis)
    totals = torch.zeros(2, feature_count, dtype=torch.float64)
    for chunk in chunks:
        offset = chunk.clamp(0, 1).double().sub_(1 / 2)
        totals[0] += offset.sum(0)
        totals[1] += offset.square_().sum(0) - len(chunk) / 8
    # A row adds at most 1/2 to a feature's first sum and 1/8 to its second.
    sensitivity = math.sqrt(feature_count * (1 / 4 + 1 / 64))
    released = sums.release(totals.numpy(), sensitivity=sensitivity)
    first, second = torch.from_numpy(released) / sums.row_count
    mean = (first + 1 / 2).clamp(0, 1)
    noise_std = sums.noise_multiplier * sensitivity / sums.row_count
    variance = (second + 1 / 8 - first.square()).clamp(min=0).add(noise_std).clamp(max=1 / 4)
    scale = _TARGET_STD * torch.rsqrt(variance + _VARIANCE_FLOOR)
    scaling = FeatureScaling(basis, mean.float(), scale.float())
    return scaling, x.sub_(scaling.center).mul_(scaling.scale).numpy()
