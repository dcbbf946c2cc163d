"""Centering and scaling of features for training, folded into the first layer afterwards."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fairveil.models.privacy.row_sums import RowSums

_VARIANCE_FLOOR = 0.02
_TARGET_STD = 1 / 3
_CHUNK_SIZE = 2**16  # values, which fit the cache


@dataclass(frozen=True)
class FeatureScaling:
    """The map from x to (x·basis − center)·scale."""

    basis: torch.Tensor | None
    center: torch.Tensor
    scale: torch.Tensor

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight and bias with which a layer that reads scaled features reads unscaled ones."""
        weight = layer.weight * self.scale.to(layer.weight)
        bias = layer.bias - weight @ self.center.to(weight)
        return weight if self.basis is None else weight @ self.basis.T.to(weight), bias

    def build_affine_matrix(self) -> np.ndarray:
        """The matrix that takes [1, x] to [1, the scaled x]."""
        matrix = torch.eye(1 + len(self.center))
        if self.basis is not None:
            matrix[1:, 1:] = self.basis
        matrix[0, 1:] = -self.center
        matrix[:, 1:] *= self.scale
        return matrix.numpy()


def scale_features(
    features: np.ndarray, mechanism: RowSums, ramps: np.ndarray | None = None
) -> tuple[FeatureScaling, np.ndarray]:
    """Give features in [0, 1] a mean of zero and similar variances; in one release.

    Returns the scaling, and a contiguous float32 copy of the scaled features.
    """
    feature_count = features.shape[1]
    x, basis = torch.from_numpy(np.array(features, np.float32, order="C")), None
    chunks = x.split(max(1, _CHUNK_SIZE // feature_count))
    if ramps is not None and ramps.sum() > feature_count:
        basis = torch.from_numpy(ramps).to(x)
        for chunk in chunks:
            chunk.copy_(chunk @ basis)
    sums = torch.zeros(2, feature_count, dtype=torch.float64)
    for chunk in chunks:
        offset = chunk.clamp(0, 1).double().sub_(1 / 2)
        sums[0] += offset.sum(0)
        sums[1] += offset.square_().sum(0) - len(chunk) / 8
    # A row adds at most 1/2 to a feature's first sum and 1/8 to its second.
    sensitivity = math.sqrt(feature_count * (1 / 4 + 1 / 64))
    released = mechanism.release(sums.numpy(), sensitivity=sensitivity)
    first, second = torch.from_numpy(released) / mechanism.row_count
    mean = (first + 1 / 2).clamp(0, 1)
    noise_std = mechanism.noise_multiplier * sensitivity / mechanism.row_count
    variance = (second + 1 / 8 - first.square()).clamp(min=0).add(noise_std).clamp(max=1 / 4)
    scale = _TARGET_STD * torch.rsqrt(variance + _VARIANCE_FLOOR)
    scaling = FeatureScaling(basis, mean.float(), scale.float())
    return scaling, x.sub_(scaling.center).mul_(scaling.scale).numpy()
