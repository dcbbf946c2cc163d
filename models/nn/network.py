"""The form of every built-in method's fitted model: an encoder, then a classifier."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fairveil.models.data import MIN_THRESHOLD, Predictions
from fairveil.models.nn.array_network import BATCH_SIZE, ArrayNetwork, LayerName, convert_outputs

_PART_NAMES = ("encoder", "classifier", "shift", "quantizer")


class Square(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return z.square()


class Step(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        return (z > 0).to(z.dtype)


_LAYERS: dict[LayerName, type[nn.Module]] = {
    "linear": nn.Linear,
    "leaky_relu": nn.LeakyReLU,
    "square": Square,
    "step": Step,
}


class Network(nn.Module):
    """A `Predictor` that consists of an encoder and a classifier.

    The classifier's outputs are those that `convert_outputs` takes. `shift` is empty, or is a
    linear function of the inputs by which `max_gap` lowers each row's threshold on one logit. The
    network computes in double precision, so that a decision does not depend on its batch.

    `quantizer` is empty, or maps a row's output and inputs to the representation that is published
    in place of the encoder's output. No prediction depends on it. If there are several outputs, it
    reads the scores in their place.
    """

    def __init__(
        self,
        encoder: nn.Sequential,
        classifier: nn.Sequential,
        shift: nn.Sequential | None = None,
        quantizer: nn.Sequential | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.classifier = encoder, classifier
        self.shift = shift or nn.Sequential()
        self.quantizer = quantizer or nn.Sequential()
        self.to("cpu", torch.float64).requires_grad_(False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled network. One from release 0.2 has no `quantizer`."""
        state["_modules"].setdefault("quantizer", nn.Sequential())
        super().__setstate__(state)

    @classmethod
    def from_state(cls, layer_names: dict[str, list[LayerName]], state: dict[str, Tensor]) -> Self:
        """Rebuild a network from the results of `get_layer_names` and `state_dict`."""

        def build_layer(key: str, name: LayerName) -> nn.Module:
            if name == "linear":
                return create_linear(state[f"{key}.weight"], state[f"{key}.bias"])
            return _LAYERS[name]()

        parts = (
            nn.Sequential(
                *(
                    build_layer(f"{part}.{i}", name)
                    for i, name in enumerate(layer_names.get(part, []))
                )
            )
            for part in _PART_NAMES
        )
        return cls(*parts)

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.classifier(self.encoder(x.double()))
        return (
            outputs - (0.5 - self.shift(x.double())).logit(MIN_THRESHOLD) if self.shift else outputs
        )

    def compute_margin(self, x: Tensor) -> Tensor:
        """Return each row's margin, which is above zero where the decision is positive."""
        outputs = self(x)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs[:, 1] - outputs[:, 0]

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        return self.to_arrays().predict(features)

    def to_arrays(self) -> ArrayNetwork:
        state = {name: tensor.numpy(force=True) for name, tensor in self.state_dict().items()}
        return ArrayNetwork(self.get_layer_names(), state)

    def compute_representation(self, features: np.ndarray) -> np.ndarray:
        if self.quantizer:
            return map_batches(self._quantize, features)
        return map_batches(self.encoder, features)

    def get_layer_names(self) -> dict[str, list[LayerName]]:
        names = {layer: name for name, layer in _LAYERS.items()}
        return {part: [names[type(layer)] for layer in getattr(self, part)] for part in _PART_NAMES}

    def _quantize(self, x: Tensor) -> Tensor:
        if (outputs := self(x)).shape[1] > 1:
            outputs = torch.from_numpy(convert_outputs(outputs.numpy()).scores)
        return self.quantizer(torch.column_stack([outputs, x]))


def map_batches(function: Callable[[Tensor], Tensor], features: np.ndarray) -> np.ndarray:
    """Apply `function` to `features` in double precision, one batch of rows at a time."""
    batches = np.split(features, range(BATCH_SIZE, len(features), BATCH_SIZE))
    return torch.cat([function(torch.tensor(batch).double()) for batch in batches]).numpy()


def create_linear(weight: np.ndarray | Tensor, bias: np.ndarray | Tensor) -> nn.Linear:
    """Create a layer with these parameters, without advancing PyTorch's global generator."""
    with torch.random.fork_rng(devices=[]):  # the meta device would import SymPy
        layer = nn.Linear(weight.shape[1], len(weight))
    layer.weight, layer.bias = (
        nn.Parameter(torch.as_tensor(p).contiguous()) for p in (weight, bias)
    )
    return layer


def create_linear_network(weight: np.ndarray | Tensor, bias: np.ndarray | Tensor) -> Network:
    """Create a network of one layer, from `weight` [output, feature] and `bias` [output]."""
    return Network(nn.Sequential(), nn.Sequential(create_linear(weight, bias)))


def create_linear_scorer(weights: np.ndarray) -> Network:
    """Return the network whose score is weights[:-1]·features + weights[-1], within [0, 1]."""
    outputs = np.outer([-1.0, 1.0], weights)
    outputs[0, -1] += 1
    return create_linear_network(outputs[:, :-1], outputs[:, -1])
