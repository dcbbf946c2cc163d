"""A fitted network's predictions in NumPy. Importing PyTorch takes longer than most predictions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fairveil.core.system.threads import map_in_threads
from fairveil.models.data import MIN_THRESHOLD, Predictions, decide_by_scores

LayerName = Literal["linear", "leaky_relu", "square", "step"]
NEGATIVE_SLOPE = 0.01  # PyTorch's default
BATCH_SIZE = 1024


@dataclass(frozen=True)
class ArrayNetwork:
    """A `Predictor`, from the layer names and the state of a `Network`."""

    layer_names: dict[str, list[LayerName]]
    state: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        """Raise `KeyError` if `state` lacks the parameters of a linear layer."""
        for part, names in self.layer_names.items():
            for index, name in enumerate(names):
                if name == "linear":
                    self.get_parameters(part, index)

    def predict(
        self, features: np.ndarray, sensitive_features: np.ndarray | None = None
    ) -> Predictions:
        batches = np.split(features, range(BATCH_SIZE, len(features), BATCH_SIZE))
        outputs = map_in_threads(self._compute_outputs, batches, row_count=len(features))
        return convert_outputs(np.concatenate(outputs))

    def _compute_outputs(self, features: np.ndarray) -> np.ndarray:
        x = np.asarray(features, float)
        outputs = self._apply_part("classifier", self._apply_part("encoder", x))
        if not self.layer_names.get("shift"):
            return outputs
        thresholds = (0.5 - self._apply_part("shift", x)).clip(MIN_THRESHOLD, 1 - MIN_THRESHOLD)
        return outputs - np.log(thresholds / (1 - thresholds))

    def _apply_part(self, part: str, x: np.ndarray) -> np.ndarray:
        for index, name in enumerate(self.layer_names.get(part, [])):
            if name == "linear":
                weight, bias = self.get_parameters(part, index)
                x = x @ weight.T + bias
            else:
                x = x * x if name == "square" else np.maximum(x, NEGATIVE_SLOPE * x)
        return x

    def get_parameters(self, part: str, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.state[f"{part}.{index}.weight"], self.state[f"{part}.{index}.bias"]


def convert_outputs(outputs: np.ndarray) -> Predictions:
    """Convert a network's outputs to scores in [0, 1], and to the most probable decisions.

    One output is a logit. Two were fitted to 1 − y and y, where y is a label or an amount's
    fraction. More are the classes' logits.
    """
    if outputs.shape[1] == 1:
        with np.errstate(over="ignore"):
            scores = 1 / (1 + np.exp(-outputs[:, 0]))
    elif outputs.shape[1] == 2:
        scores = ((1 + outputs[:, 1] - outputs[:, 0]) / 2).clip(0, 1)
    else:
        scores = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    return decide_by_scores(scores)
