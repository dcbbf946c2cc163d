"""PyTorch's SGD, AdamW and NAdam, as one pass over a flat vector.

For networks this small, a step of `torch.optim` takes about as long as the batch's gradient.
"""

import math
from typing import Literal

import numpy as np

from fairveil.models.kernels.jit import compile_cached

_SQUARE_DECAY, _DENOMINATOR_MARGIN = 0.999, 1e-8  # Adam's β₂ and ε
_MOMENTUM_DECAY = 4e-3  # NAdam's ψ


class Optimizer:
    """An optimizer that updates the float32 vector `parameters` in place.

    The weight decay is decoupled from the gradient for Adam and NAdam, and not for SGD.
    """

    def __init__(
        self,
        kind: Literal["nadam", "adam", "sgd"],
        parameters: np.ndarray,
        *,
        momentum: float,
        weight_decay: float,
    ) -> None:
        self._kind, self._parameters = kind, parameters
        self._momentum, self._weight_decay = momentum, weight_decay
        self._mean, self._mean_square = np.zeros((2, len(parameters)), np.float32)
        self._step_count, self._momentum_product = 0, 1.0

    def step(self, gradient: np.ndarray, learning_rate: float) -> None:
        """Update the parameters by one step along `gradient`, which must be float64."""
        self._step_count += 1
        step, momentum = self._step_count, self._momentum
        if self._kind == "sgd":
            with np.errstate(over="ignore", invalid="ignore"):  # the caller detects divergence
                self._mean[:] = momentum * self._mean + gradient
                self._mean += self._weight_decay * self._parameters
                self._parameters -= learning_rate * self._mean
            return
        gradient_weight, mean_weight = 0.0, 1 / (1 - momentum**step)
        if self._kind == "nadam":
            current, following = (
                momentum * (1 - 0.5 * 0.96 ** (_MOMENTUM_DECAY * t)) for t in (step, step + 1)
            )
            self._momentum_product *= current
            gradient_weight = (1 - current) / (1 - self._momentum_product)
            mean_weight = following / (1 - self._momentum_product * following)
        _apply_adaptive_step(
            self._parameters,
            self._mean,
            self._mean_square,
            gradient,
            momentum,
            1 - learning_rate * self._weight_decay,
            learning_rate * gradient_weight,
            learning_rate * mean_weight,
            1 / (1 - _SQUARE_DECAY**step),
        )


@compile_cached("(f4[::1], f4[::1], f4[::1], f8[::1], f4, f4, f4, f4, f4)")
def _apply_adaptive_step(
    parameters: np.ndarray,
    mean: np.ndarray,
    mean_square: np.ndarray,
    gradient: np.ndarray,
    momentum: float,
    shrinkage: float,
    gradient_weight: float,
    mean_weight: float,
    square_correction: float,
) -> None:
    for index in range(len(parameters)):
        value = np.float32(gradient[index])
        mean[index] = value + momentum * (mean[index] - value)
        mean_square[index] += np.float32(1 - _SQUARE_DECAY) * (value * value - mean_square[index])
        scale = math.sqrt(square_correction * mean_square[index]) + np.float32(_DENOMINATOR_MARGIN)
        change = (gradient_weight * value + mean_weight * mean[index]) / scale
        parameters[index] = shrinkage * parameters[index] - change
