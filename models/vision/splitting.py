"""Split a convolutional network into frozen and trainable layers.

The split follows the traced graph. The last few convolutions and their descendants are trainable.
Their other inputs, such as a residual connection, are part of the frozen layers' output.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from timm.layers import get_notrace_functions, is_notrace_module
from torch import Tensor, fx, nn

from fairveil.core.errors import UserError

CONVOLUTIONS = (nn.Conv2d, nn.Linear)

Shape = tuple[int, ...]


class FrozenLayers(nn.Module):
    """The layers that map each normalized image to one flat feature vector."""

    def __init__(self, layers: fx.GraphModule) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, images: Tensor) -> Tensor:
        parts = self.layers(images.contiguous(memory_format=torch.channels_last))
        return torch.cat([_flatten_part(part) for part in parts], dim=1)


class TrainableLayers(nn.Module):
    """The layers that map the frozen layers' output to the last feature map.

    That map has the shape (images, channels, height, width).
    """

    def __init__(self, layers: fx.GraphModule, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.layers = layers
        self.shapes = tuple(shapes)

    def forward(self, features: Tensor) -> Tensor:
        parts = features.split([math.prod(shape) for shape in self.shapes], dim=1)
        (feature_map,) = self.layers(*map(_unflatten_part, parts, self.shapes))
        return feature_map

    def train(self, mode: bool = True) -> "TrainableLayers":
        """Stay in evaluation mode, so that an image's output never depends on its batch."""
        return super().train(False)


def split_backbone(
    model: nn.Module, name: str, size: int, convolution_count: int
) -> tuple[FrozenLayers, TrainableLayers, Shape]:
    """Return the frozen layers, the trainable layers and the last feature map's shape.

    The images are squares of side `size`. The last `convolution_count` convolutions are trainable.
    """
    traced, shapes = _trace_model(model, name, size)
    nodes = [node for node in traced.graph.nodes if node.op != "output"]
    from_image = _find_descendants(nodes, nodes[:1])
    spatial = [
        node
        for node in nodes
        if node in from_image and len(shapes.get(node, ())) == 3 and min(shapes[node]) > 1
    ]
    last = spatial[-1]
    layers = [
        node
        for node in spatial
        if node.op == "call_module"
        and any(
            isinstance(layer, CONVOLUTIONS)
            for layer in traced.get_submodule(str(node.target)).modules()
        )
    ]
    if not layers or not _is_feature_map(shapes[last]):
        raise UserError(
            f"The backbone {name!r} does not end in a convolutional feature map. "
            "Choose a convolutional network, or leave the backbone out for the default."
        )
    if not 1 <= convolution_count <= len(layers):
        raise UserError(
            f"{name!r} has {len(layers)} convolutions, so between 1 and {len(layers)} can "
            f"be fine-tuned, not {convolution_count}."
        )
    trained = _find_descendants(nodes, layers[-convolution_count:])
    cached = {node for node in from_image - trained if node in shapes}
    trainable_nodes = _find_ancestors(nodes, [last], stop_at=cached)
    boundary = [node for node in trainable_nodes if node in cached]
    frozen_layers = _build_subgraph(
        traced, nodes[:1], _find_ancestors(nodes, boundary, stop_at=set()), boundary
    )
    trainable_layers = _build_subgraph(traced, boundary, trainable_nodes, [last])
    return (
        FrozenLayers(frozen_layers),
        TrainableLayers(trainable_layers, [shapes[node] for node in boundary]),
        shapes[last],
    )


def _trace_model(
    model: nn.Module, name: str, size: int
) -> tuple[fx.GraphModule, dict[fx.Node, Shape]]:
    """Return the model's graph, and the shape of each tensor in it for one image."""
    try:
        traced = fx.GraphModule(model, _Tracer(model).trace(model)).eval()
        interpreter = fx.Interpreter(traced, garbage_collect_values=False)
        interpreter.run(torch.zeros(1, 3, size, size))
    except Exception as error:
        raise UserError(
            f"The backbone {name!r} cannot be traced by torch.fx ({error}). Choose another."
        ) from error
    values = interpreter.env.items()
    return traced, {node: tuple(v.shape[1:]) for node, v in values if isinstance(v, Tensor)}


class _Tracer(fx.Tracer):
    """A tracer that stops before the model's classifier.

    Convolutions, and the modules that timm marks as untraceable, are leaves.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(autowrap_functions=tuple(get_notrace_functions()))
        if hasattr(model, "forward_features"):
            self.traced_func_name = "forward_features"

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_leaf = isinstance(m, CONVOLUTIONS) or is_notrace_module(type(m))
        return is_leaf or super().is_leaf_module(m, module_qualified_name)


def _find_descendants(nodes: Sequence[fx.Node], sources: Iterable[fx.Node]) -> set[fx.Node]:
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return reached


def _find_ancestors(
    nodes: Sequence[fx.Node], sinks: Iterable[fx.Node], stop_at: set[fx.Node]
) -> list[fx.Node]:
    reached = set(sinks)
    for node in reversed(nodes):
        if node in reached and node not in stop_at:
            reached.update(node.all_input_nodes)
    return [node for node in nodes if node in reached]


def _build_subgraph(
    traced: fx.GraphModule,
    inputs: Sequence[fx.Node],
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(traced, graph)


def _is_feature_map(shape: Sequence[int]) -> bool:
    """Return whether `shape` is (channels, side, side)."""
    return len(shape) == 3 and shape[1] == shape[2]


def _flatten_part(part: Tensor) -> Tensor:
    """Flatten each image's tensor with the channels last, where convolutions are fastest."""
    return (part.movedim(1, -1) if _is_feature_map(part.shape[1:]) else part).flatten(1)


def _unflatten_part(part: Tensor, shape: Shape) -> Tensor:
    if _is_feature_map(shape):
        return part.contiguous().view(-1, *shape[1:], shape[0]).movedim(-1, 1)
    return part.contiguous().view(-1, *shape)
