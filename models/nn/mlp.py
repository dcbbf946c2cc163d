"""Multilayer perceptrons: linear layers with a LeakyReLU between each two."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from fairveil.models.nn.array_network import NEGATIVE_SLOPE
from fairveil.models.nn.network import create_linear


def build_mlp(
    sizes: Sequence[int],
    *,
    activate_output: bool = False,
    generator: torch.Generator | None = None,
) -> nn.Sequential:
    """Build a network from `sizes[0]` inputs to `sizes[-1]` outputs, with He initialization."""
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        linear = create_linear(torch.empty(output_size, input_size), torch.zeros(output_size))
        nn.init.kaiming_uniform_(linear.weight, NEGATIVE_SLOPE, generator=generator)
        layers += [linear, nn.LeakyReLU(NEGATIVE_SLOPE)]
    return nn.Sequential(*(layers if activate_output else layers[:-1]))
