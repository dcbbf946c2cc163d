"""A GPU's `GradientBackend`, in PyTorch. It runs on any device.

Every chunk has the same shape, and reads and writes the same tensors. So its hundreds of small
kernels are captured once as a CUDA graph, and then cost one launch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from fairveil.models.laftr.game import (
    AMOUNT_CURVATURE,
    DECISION_SHARPNESS,
    NORM_MARGIN,
    Game,
    GameSums,
    list_linear_layers,
)
from fairveil.models.nn.mlp import NEGATIVE_SLOPE

MAX_CHUNK_SIZE = 131_072
_BATCH_SIZE_STDS = 4  # a Poisson sample that is further above its mean takes another chunk


@dataclass(frozen=True)
class _Layer:
    weight: Tensor
    bias: Tensor
    weight_sum: Tensor
    bias_sum: Tensor


@dataclass
class _Pass:
    """One network's pass over a chunk. Its tensors are [rows, width]."""

    layers: Sequence[_Layer]
    activate_output: bool = False
    activations: list[Tensor] = field(default_factory=list)
    output_gradients: list[Tensor] = field(default_factory=list)

    def forward(self, inputs: Tensor) -> Tensor:
        self.activations = [inputs]
        for index, layer in enumerate(self.layers):
            output = F.linear(self.activations[-1], layer.weight, layer.bias)
            is_activated = self._is_activated(index)
            self.activations.append(
                F.leaky_relu(output, NEGATIVE_SLOPE) if is_activated else output
            )
        return self.activations[-1]

    def backward(self, gradient: Tensor) -> None:
        """Propagate each row's gradient from the output to the first layer's output."""
        for index in reversed(range(len(self.layers))):
            if self._is_activated(index):
                gradient = gradient.where(
                    self.activations[index + 1] > 0, NEGATIVE_SLOPE * gradient
                )
            self.output_gradients.insert(0, gradient)
            if index:
                gradient = gradient @ self.layers[index].weight

    def compute_input_gradient(self, gradient: Tensor) -> Tensor:
        self.backward(gradient)
        return self.output_gradients[0] @ self.layers[0].weight

    def _is_activated(self, index: int) -> bool:
        return self.activate_output or index + 1 < len(self.layers)


class TorchBackend:
    """The `GradientBackend` that runs in PyTorch, as a CUDA graph if `device` is a GPU."""

    def __init__(self, game: Game, device: str, expected_batch_size: float) -> None:
        self._game = game
        self._table = [
            torch.from_numpy(column).to(device)
            for column in (game.features, game.labels, game.groups, game.weights)
        ]
        max_size = expected_batch_size + _BATCH_SIZE_STDS * math.sqrt(expected_batch_size)
        chunk_size = math.ceil(max_size / math.ceil(max_size / MAX_CHUNK_SIZE))
        self._indices = torch.zeros(chunk_size, dtype=torch.int64, device=device)  # −1 is padding
        self._group_ids = torch.arange(game.group_count, device=device)
        label_count, _, decision_count = game.count_shape
        self._stratum_ids = torch.arange(label_count * game.group_count, device=device)
        self._decision_ids = torch.arange(decision_count, device=device)
        threshold_count = decision_count - 1 if game.objective.predicts_amount else 1
        penalty_count = (
            len(self._stratum_ids) * math.prod(game.target.score_shape) * threshold_count
        )
        # A step is one transfer to `_inputs`, one of each chunk's indices, and one from `_sums`.
        size = len(game.parameters)
        input_sizes = [size, penalty_count, 1, threshold_count]
        self._inputs = torch.zeros(sum(input_sizes), device=device)
        count_size = math.prod(game.count_shape)
        self._sums = torch.zeros(size + count_size, dtype=torch.float64, device=device)
        _, penalties, self._fairness_weight, self._thresholds = self._inputs.split(input_sizes)
        self._penalties = penalties.view(len(self._stratum_ids), -1)
        self._counts = self._sums[size:].view(-1, decision_count)
        sizes = [
            parameter.numel() for network in game.networks for parameter in network.parameters()
        ]
        parameters, sums = (iter(flat[:size].split(sizes)) for flat in (self._inputs, self._sums))

        def create_layer(linear: nn.Linear) -> _Layer:
            weight, bias = next(parameters).view(linear.weight.shape), next(parameters)
            return _Layer(weight, bias, next(sums).view(weight.shape), next(sums))

        self._layers = [list(map(create_layer, list_linear_layers(n))) for n in game.networks]
        self._run_chunk: Callable[[], None] = self._accumulate_chunk
        if self._inputs.is_cuda:
            self._run_chunk = _capture_graph(self._accumulate_chunk).replay

    def compute_sums(
        self, batch: np.ndarray, fairness_weight: float, penalties: np.ndarray, threshold: ArrayLike
    ) -> GameSums:
        parameters, chunk_size = self._game.parameters, len(self._indices)
        inputs = [parameters, penalties.ravel(), np.append(fairness_weight, threshold)]
        self._inputs.copy_(torch.from_numpy(np.concatenate(inputs, dtype=np.float32)))
        self._sums.zero_()
        padded = np.append(batch, np.full(-len(batch) % chunk_size, -1))
        for indices in padded.reshape(-1, chunk_size):
            self._indices.copy_(torch.from_numpy(indices))
            self._run_chunk()
        gradient, counts = np.split(self._sums.to("cpu", copy=True).numpy(), [len(parameters)])
        return GameSums(gradient, counts.reshape(self._game.count_shape))

    def _accumulate_chunk(self) -> None:
        """Add the gradients and decision counts of the rows in `_indices` to `_sums`.

        This is captured as a CUDA graph. So it must not synchronize with the host, and no shape or
        branch may depend on a tensor's values.
        """
        objective, layers = self._game.objective, self._layers
        indices = self._indices.where(self._indices >= 0, self._indices[:1])
        x, labels, groups, weights = (column.index_select(0, indices) for column in self._table)
        labels, groups = labels[:, None], groups[:, None]
        weights = (weights * (self._indices >= 0))[:, None]
        encoder = _Pass(layers[0], activate_output=True)
        classifier, decoder, adversary = map(_Pass, layers[1:])

        latent = encoder.forward(x)
        stratum_ids = groups
        if not objective.predicts_amount:
            stratum_ids = labels.long() * len(self._group_ids) + groups
        decisions, errors, penalty_gradient = self._differentiate_outputs(
            classifier.forward(latent), labels, self._penalties[stratum_ids[:, 0]]
        )
        stratum_weights = weights * (stratum_ids == self._stratum_ids)
        self._counts.add_(stratum_weights.T.double() @ (decisions == self._decision_ids).double())
        errors = objective.classifier_weight * errors + penalty_gradient
        latent_gradient = classifier.compute_input_gradient(weights * errors)
        if decoder.layers:
            scales = 2 * objective.reconstruction_weight / x.shape[1] * weights
            latent_gradient += decoder.compute_input_gradient(
                scales * (decoder.forward(latent) - x)
            )
        if adversary.layers:
            inputs = torch.cat([latent, labels], 1) if objective.adversary_reads_label else latent
            heads = adversary.forward(inputs).view(len(x), objective.adversary_head_count, -1)
            targets = (groups == self._group_ids).float()[:, None]
            errors = (F.pad(heads, (1, 0)).softmax(2) - targets)[..., 1:]
            if objective.adversary_head_count > 1:
                errors = errors * (labels == self._decision_ids)[..., None]
            errors = weights * errors.flatten(1)
            errors = errors * labels if objective.adversary_skips_negatives else errors
            reversal = adversary.compute_input_gradient(errors)[:, : latent.shape[1]]
            reversal = self._fairness_weight * reversal
            if clip := objective.reversal_clip:
                reversal *= _compute_clip_factors(_compute_squared_norms(reversal), clip)
            latent_gradient -= reversal
            _accumulate_clipped([adversary], objective.adversary_clip)
        encoder.backward(latent_gradient)
        _accumulate_clipped([encoder, classifier, decoder], objective.learner_clip)

    def _differentiate_outputs(
        self, outputs: Tensor, labels: Tensor, penalties: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the decisions, and the gradients of the label's loss and of the penalty."""
        thresholds = self._thresholds
        if self._game.objective.predicts_amount:
            fractions = ((outputs - thresholds[:-1]) / thresholds.diff()).clamp(0, 1)
            return (
                (outputs > thresholds).sum(1, keepdim=True),
                AMOUNT_CURVATURE * (outputs - labels),
                penalties[:, :1] + (fractions * penalties.diff()).sum(1, keepdim=True),
            )
        if outputs.shape[1] > 1:
            soft_decisions = (DECISION_SHARPNESS * outputs).softmax(1)
            mean_penalties = (soft_decisions * penalties).sum(1, keepdim=True)
            return (
                outputs.argmax(1, keepdim=True),
                outputs.softmax(1) - (labels == self._decision_ids).float(),
                4 * soft_decisions * (penalties - mean_penalties),
            )
        soft_decisions = torch.sigmoid(DECISION_SHARPNESS * (outputs - thresholds))
        return (
            (outputs > thresholds).long(),
            outputs.sigmoid() - labels,
            4 * penalties * soft_decisions * (1 - soft_decisions),
        )


def _accumulate_clipped(passes: Sequence[_Pass], clip: float) -> None:
    """Add each row's gradient to the sums, scaled to a norm of at most `clip` over all `passes`."""
    parts = [
        part
        for network_pass in passes
        for part in zip(
            network_pass.layers,
            network_pass.activations[:-1],
            network_pass.output_gradients,
            strict=True,
        )
    ]
    if clip:
        input_norms = torch.stack([_compute_squared_norms(inputs) for _, inputs, _ in parts])
        gradient_norms = torch.stack([_compute_squared_norms(gradient) for *_, gradient in parts])
        factors = _compute_clip_factors(((input_norms + 1) * gradient_norms).sum(0), clip)
        parts = [(layer, inputs, factors * gradient) for layer, inputs, gradient in parts]
    for layer, inputs, gradient in parts:
        layer.weight_sum.add_(gradient.T @ inputs)
        layer.bias_sum.add_(gradient.sum(0))


def _compute_clip_factors(squared_norms: Tensor, clip: float) -> Tensor:
    return (clip / (squared_norms.sqrt() + NORM_MARGIN)).clamp(max=1)


def _compute_squared_norms(rows: Tensor) -> Tensor:
    return rows.square().sum(1, keepdim=True)


def _capture_graph(function: Callable[[], None]) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # cuBLAS allocates its workspace on first use, which a capture does not allow
    torch.cuda.current_stream().wait_stream(stream)
    # By default, another thread's use of the GPU would fail the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph
