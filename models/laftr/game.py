"""The rows, networks and objective of one fit, and the interface that sums their gradients.

The learner (encoder, classifier and optional decoder) minimizes

    α·loss(label) + β·MSE(features) − γ·CE(group) + the decision adversary's penalty,

and the adversary, which reads the latent, minimizes CE(group). For odds it reads the label too.
For opportunity it trains on the positive rows alone, or has separate outputs for each of several
classes. Group 0's logit is fixed at zero, so that two groups give the paper's BCE.

The label's loss is the cross-entropy, of one logit or of one for each class. For an amount it is
(output − label)² / 8, where the label has a standard deviation of 2. That is the quadratic
approximation of the BCE of two balanced labels, so the same step sizes and clipping bounds suit it.

A row's gradient for a linear layer is the outer product of the layer's input and its output
gradient. Its squared norm, bias included, is (‖input‖² + 1)·‖output gradient‖², and the clipped
sum is one matrix product, so no row's gradient is ever formed.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from fairveil.models.target import BINARY_TARGET, Target

AMOUNT_STD, AMOUNT_CURVATURE = 2.0, 0.25  # of an amount's label, and of its loss
AMOUNT_THRESHOLD_COUNT = 7  # the outputs at which the groups' distributions are compared
DECISION_SHARPNESS = 1.5  # the slope factor of the sigmoid that approximates a decision
NORM_MARGIN = 1e-6  # added to a norm before a clipping bound is divided by it


class Objective(NamedTuple):
    """The weights and clipping bounds of the losses. A bound of 0 turns that clipping off."""

    classifier_weight: float
    reconstruction_weight: float
    learner_clip: float
    adversary_clip: float
    reversal_clip: float  # a bound on the adversary's term in a row's latent gradient
    adversary_reads_label: bool
    adversary_skips_negatives: bool
    adversary_head_count: int = 1  # if above 1, a row's class selects the outputs that it trains
    predicts_amount: bool = False


class Networks(NamedTuple):
    """The four networks of a fit, as `build_mlp` builds them.

    Only the encoder's output is activated. An unused network has no layers.
    """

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
    """The training rows, the networks and the objective of one fit.

    The arrays are contiguous and float32, except for `groups`, which is int64. `labels` are class
    indices, or amounts with a mean of 0 and a standard deviation of `AMOUNT_STD`.
    """

    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    weights: np.ndarray  # each row's weight
    group_count: int
    networks: Networks
    parameters: np.ndarray  # the memory of all the networks' parameters, in their order
    objective: Objective
    sparse_features: SparseFeatures | None = None
    target: Target = BINARY_TARGET

    @property
    def count_shape(self) -> tuple[int, int, int]:
        """The shape [label, group, decision]. An amount has one label, and bins for decisions."""
        if self.objective.predicts_amount:
            return 1, self.group_count, AMOUNT_THRESHOLD_COUNT + 1
        return self.target.class_count, self.group_count, self.target.class_count


class GameSums(NamedTuple):
    """The sums over one batch, in float64. A backend returns them without noise."""

    gradient: np.ndarray  # each player's gradient of its own loss, laid out as `Game.parameters`
    counts: np.ndarray  # the rows' weights, in the shape `Game.count_shape`


class GradientBackend(Protocol):
    """An implementation of a `Game`'s forward and backward pass on one device."""

    def compute_sums(
        self, batch: np.ndarray, fairness_weight: float, penalties: np.ndarray, threshold: ArrayLike
    ) -> GameSums:
        """Sum the gradients and count the decisions of a batch, at the current parameters.

        Each row's gradient is clipped once for the learner and once for the adversary, to the
        bounds in the game's `Objective`.

        Args:
            batch: The indices of the batch's rows.
            fairness_weight: γ at this step.
            penalties: The decision adversary's penalty on a positive decision, [label, group], or
                on each of several classes, [label, group, class]. For an amount it is the
                penalty's derivative at each threshold, [group, threshold], which is interpolated.
            threshold: The logit above which a decision is positive. An amount has
                `AMOUNT_THRESHOLD_COUNT` increasing ones, and several classes ignore it.

        Returns:
            The exact sums. Under privacy, the caller must add noise before it uses them.
        """


def list_linear_layers(network: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in network if isinstance(layer, nn.Linear)]
