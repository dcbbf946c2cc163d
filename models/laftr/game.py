"""The rows, networks and objective of one fit, and the interface that sums their gradients.

The learner (encoder, classifier and optional decoder) minimizes

    α·BCE(label) + β·MSE(features) − γ·CE(group) + the decision adversary's penalty,

and the adversary, which reads the latent, minimizes CE(group). For odds it reads the label too,
and for opportunity it trains on the positive rows alone. Group 0's logit is fixed at zero, so that
two groups give the paper's BCE.

A row's gradient for a linear layer is the outer product of the layer's input and its output
gradient. Its squared norm, bias included, is (‖input‖² + 1)·‖output gradient‖², and the clipped
sum is one matrix product, so no row's gradient is ever formed.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import nn

DECISION_SHARPNESS = 1.5  # of the sigmoid that stands in for a decision
NORM_MARGIN = 1e-6  # added to a norm before a clipping bound is divided by it


class Objective(NamedTuple):
    """A clipping bound of 0 means that there is none."""

    classifier_weight: float
    reconstruction_weight: float
    learner_clip: float
    adversary_clip: float
    reversal_clip: float  # on the adversary's term in a row's latent gradient
    adversary_reads_label: bool
    adversary_skips_negatives: bool


class Networks(NamedTuple):
    """From `build_mlp`. Only the encoder's output is activated, and an unused network is empty."""

    encoder: nn.Sequential
    classifier: nn.Sequential
    decoder: nn.Sequential
    adversary: nn.Sequential


class SparseFeatures(NamedTuple):
    """A factorization of the features: [1, features] = [1, `unscaled`] · `transform`."""

    unscaled: np.ndarray  # mostly zeros
    transform: np.ndarray  # square, and mostly zeros


@dataclass(frozen=True)
class Game:
    """The arrays are float32 and contiguous, except for the int64 `groups`."""

    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    weights: np.ndarray  # of the rows
    group_count: int
    networks: Networks
    parameters: np.ndarray  # the memory of all the networks' parameters, in their order
    objective: Objective
    sparse_features: SparseFeatures | None = None


class GameSums(NamedTuple):
    """In float64, without noise."""

    gradient: np.ndarray  # of each player's own loss, in the layout of `Game.parameters`
    counts: np.ndarray  # the rows' weights by label, group and decision


class GradientBackend(Protocol):
    def compute_sums(
        self, batch: np.ndarray, fairness_weight: float, penalties: np.ndarray, threshold: float
    ) -> GameSums:
        """Sum over the rows `batch` at the game's current parameters, each clipped once a player.

        `penalties`, by label and group, are the decision adversary's on a logit over `threshold`.
        """


def list_linear_layers(network: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in network if isinstance(layer, nn.Linear)]
