"""The layers that follow the frozen ones, in both architectures of Franco et al. (Figure 1)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from fairveil.core.errors import UserError
from fairveil.core.system.devices import create_autocast
from fairveil.models.vision.backbone import Backbone, BackboneSpec, load_backbone

Pooling = Literal["average", "flatten"]

BOTTLENECK_SIZE = 32
PROJECTION_SIZE, PROJECTION_GAIN = 128, 2.0
INFERENCE_BATCH_SIZE = 32
_STORED_NAMES = {"trainable_layers": "tail", "center": "centre", "scale": "spread"}


class FeatureStore(Protocol):
    """The frozen layers' outputs, by row: a tensor, or a cache that reads them from disk."""

    def __len__(self) -> int:
        """Return the number of images."""

    def __getitem__(self, indices: Tensor, /) -> Tensor:
        """Read the frozen layers' outputs for some of the images.

        Args:
            indices: The images' row indices.

        Returns:
            A tensor [image, feature], in the order of `indices`.
        """


class ImageNetwork(nn.Module):
    """The trainable layers, pooling, an optional sigmoid bottleneck, and a logit for each class.

    Without a bottleneck this is the classical architecture. With one it pretrains the proposed
    architecture, whose encrypted head then replaces `classifier`. Pooling either
    averages each channel of the last feature map or flattens it, which gives VGG-16's 25,088.
    """

    center: Tensor
    scale: Tensor

    def __init__(
        self,
        backbone: Backbone,
        pooling: Pooling = "average",
        bottleneck: int | None = None,
        *,
        is_projection: bool = False,
        class_count: int = 2,
    ) -> None:
        super().__init__()
        self.description: dict[str, Any] = {
            "backbone": asdict(backbone.spec),
            "fingerprint": backbone.fingerprint,
            "pooling": pooling,
            "bottleneck": bottleneck,
        } | ({"is_projection": True} if is_projection else {})
        self.pooling, self.is_projection = pooling, is_projection
        self.trainable_layers = backbone.copy_trainable_layers()
        width = backbone.map_shape[0] if pooling == "average" else math.prod(backbone.map_shape)
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.bottleneck = nn.Sequential()
        if bottleneck is not None:
            self.bottleneck.extend([nn.Linear(width, bottleneck), nn.Sigmoid()])
        self.classifier = nn.Linear(bottleneck or width, class_count)
        for parameter in self.classifier.parameters():
            nn.init.zeros_(parameter)

    def compute_feature_map(self, features: Tensor) -> Tensor:
        """Return the output of the last convolution, which may be in bfloat16."""
        device = self.center.device
        with create_autocast(device):
            dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
            return self.trainable_layers(features.to(device, dtype))

    def pool(self, feature_map: Tensor) -> Tensor:
        """Reduce each image's feature map to one standardized vector.

        A projection standardizes each vector by its own mean and variance. Any other network uses
        the statistics from `calibrate`.
        """
        positions = feature_map.movedim(1, -1).flatten(1, 2)
        if self.pooling == "flatten":
            pooled = positions.flatten(1).float()
        else:
            pooled = positions.sum(dim=1).float() / positions.shape[1]
        if self.is_projection:
            return nn.functional.layer_norm(pooled, pooled.shape[1:])
        return (pooled - self.center) / self.scale

    def represent(self, feature_map: Tensor) -> Tensor:
        """Return a head's input: the bottleneck's output if there is one, else the pooled map."""
        return self.bottleneck(self.pool(feature_map))

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(self.represent(self.compute_feature_map(features)))

    @torch.no_grad()
    def calibrate(self, features: FeatureStore, indices: Tensor) -> None:
        """Standardize the pooled map on these rows, so that one step size suits any backbone."""
        batches = indices.split(INFERENCE_BATCH_SIZE)
        pooled = torch.cat(
            [self.pool(self.compute_feature_map(features[batch])) for batch in batches]
        )
        variance = pooled.var(dim=0, correction=0)
        self.center += self.scale * pooled.mean(dim=0)
        # The floor keeps a feature that is rarely active from being amplified.
        self.scale *= (variance + 0.1 * variance.mean() + 1e-12).sqrt()

    @torch.no_grad()
    def map_feature_maps(
        self, features: FeatureStore, function: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Apply `function` to every row's last feature map in batches, and return a CPU tensor."""
        batches = torch.arange(len(features)).split(INFERENCE_BATCH_SIZE)
        outputs = (
            (indices, function(self.compute_feature_map(features[indices])).cpu())
            for indices in batches
        )
        _, first = next(outputs)
        # One tensor is filled in place, as many small ones among the freed maps fragment the heap.
        results = first.new_empty(len(features), *first.shape[1:])
        results[batches[0]] = first
        for indices, values in outputs:
            results[indices] = values
        return results

    def compute_representations(self, features: FeatureStore) -> Tensor:
        return self.map_feature_maps(features, self.represent)

    def get_state(self) -> "ImageNetworkState":
        items = self.state_dict().items()
        return ImageNetworkState(
            self.description,
            {_to_stored_name(key): value.cpu().contiguous() for key, value in items},
        )


@dataclass(frozen=True)
class ImageNetworkState:
    """An `ImageNetwork` as JSON values and tensors. The frozen layers are named, and not held."""

    description: dict[str, Any]
    tensors: dict[str, Tensor]

    def build_network(self) -> ImageNetwork:
        backbone = load_described_backbone(self.description)
        network = ImageNetwork(
            backbone,
            self.description["pooling"],
            self.description["bottleneck"],
            is_projection=self.description.get("is_projection", False),
            class_count=len(self.tensors["classifier.bias"]),
        )
        network.load_state_dict(
            {key: self.tensors[_to_stored_name(key)] for key in network.state_dict()}
        )
        return network.requires_grad_(False)


def create_random_projection(backbone: Backbone, pooling: Pooling, seed: int) -> ImageNetwork:
    """Create a bottleneck that reads no training image.

    It consists of the pretrained layers and a random orthogonal map.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = ImageNetwork(backbone, pooling, PROJECTION_SIZE, is_projection=True)
        weight, bias = network.bottleneck.parameters()
        nn.init.orthogonal_(weight, PROJECTION_GAIN)
        nn.init.zeros_(bias)
    return network.requires_grad_(False)


def _to_stored_name(key: str) -> str:
    module, dot, suffix = key.partition(".")
    return _STORED_NAMES.get(module, module) + dot + suffix


def load_described_backbone(description: Mapping[str, Any]) -> Backbone:
    """Load the backbone that a network was trained on, and refuse it if its weights differ."""
    spec = BackboneSpec(**description["backbone"])
    backbone = load_backbone(spec)
    if backbone.fingerprint != description["fingerprint"]:
        raise UserError(
            f"The weights of {spec.weights or spec.name} are not those that this model was "
            "trained on. Restore them, or train the model again."
        )
    return backbone
