"""Refuse weights at which some row's gradient could overflow, without reading any row.

An overflow turns a whole sum into NaN, which no noise hides. Whoever can choose the weights could
otherwise make that happen for one person alone.
"""

import math
from itertools import accumulate

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.laftr.game import AMOUNT_STD, Game, list_linear_layers
from fairveil.models.target import AmountTarget

MAX_GRADIENT_NORM = 1e18  # its square is within the range of float32
_MAX_SCALED_FEATURE = 2.5  # `scale_features` maps [0, 1] to within this distance of zero


class OverflowGuard:
    """A bound on the norm of any row's activations and gradient, from the weights alone."""

    def __init__(self, game: Game) -> None:
        self._game = game
        layers = [list_linear_layers(network) for network in game.networks]
        sizes = [layer.weight.numel() + layer.bias.numel() for part in layers for layer in part]
        self._layer_starts = [0, *accumulate(sizes[:-1])]
        self._network_starts = list(accumulate(map(len, layers[:-1])))

    def validate(self, fairness_weight: float) -> None:
        """Raise `UserError` if a gradient could overflow at the game's current parameters."""
        game, objective = self._game, self._game.objective
        squares = np.add.reduceat(np.square(game.parameters, dtype=float), self._layer_starts)
        # A layer multiplies the norm of [input, 1] by at most this, and likewise a gradient's.
        gains = np.split(np.sqrt(1 + squares), self._network_starts)
        encoder, classifier, decoder, adversary = (math.prod(part.tolist()) for part in gains)
        latent = encoder * _MAX_SCALED_FEATURE * math.sqrt(1 + game.features.shape[1])
        label_error = 1.0
        if isinstance(game.target, AmountTarget):  # its error grows with the output
            label_error = latent * classifier + AMOUNT_STD / game.target.label_std
        bound = latent * (
            (1 + objective.classifier_weight * label_error + 10 * fairness_weight)
            * max(classifier, adversary)
            + 4 * objective.reconstruction_weight * latent * decoder * decoder
        )
        if not bound < MAX_GRADIENT_NORM:
            raise UserError(
                "training diverged: the weights are too large to compute with. Lower "
                "learning_rate, or use fewer layers."
            )
