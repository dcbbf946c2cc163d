"""Load a pretrained convolutional network, split into frozen and trainable layers."""

import copy
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from fairveil.core.errors import UserError
from fairveil.models.vision.config import DEFAULT_BACKBONE, BackboneConfig
from fairveil.models.vision.splitting import FrozenLayers, Shape, TrainableLayers, split_backbone

TORCHVISION_PREFIX = "torchvision:"


@dataclass(frozen=True)
class BackboneSpec:
    """The name of a pretrained network, and the point at which to split it.

    `name` is a timm model, or `torchvision:` and a torchvision model. `weights` is a safetensors or
    PyTorch state-dict file to use in place of the published weights. `convolutions` is the number
    of trainable convolutions; a linear layer applied at each position is a 1×1 convolution and
    counts. `mean` and `std` replace the published normalization of pixels in [0, 1].
    """

    name: str = DEFAULT_BACKBONE
    weights: str | None = None
    convolutions: int = 1
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    @classmethod
    def from_config(cls, config: BackboneConfig) -> "BackboneSpec":
        weights = str(config.backbone_weights) if config.backbone_weights else None
        return cls(
            config.backbone, weights, config.convolutions, config.pixel_mean, config.pixel_std
        )


@dataclass(frozen=True)
class Preprocessing:
    """The input that a network expects: the side of a square image, and its normalization.

    Its `repr` is part of the fingerprint that saved models hold.
    """

    size: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Backbone:
    """A pretrained network, split into frozen and trainable layers.

    Its callers share one instance, and must never modify it. `fingerprint` identifies the function
    that the layers compute.
    """

    spec: BackboneSpec
    preprocessing: Preprocessing
    frozen_layers: FrozenLayers
    trainable_layers: TrainableLayers
    map_shape: Shape
    fingerprint: str

    @property
    def width(self) -> int:
        """The length of the frozen layers' output for one image."""
        return sum(math.prod(shape) for shape in self.trainable_layers.shapes)

    def copy_trainable_layers(self) -> TrainableLayers:
        return copy.deepcopy(self.trainable_layers).requires_grad_(True)


def load_backbone(spec: BackboneSpec) -> Backbone:
    """Build, load and split a network. The last result is cached until its weights file changes."""
    file_version = None
    if spec.weights is not None:
        if not Path(spec.weights).is_file():
            raise UserError(f"The weights file {spec.weights} does not exist. Check its path.")
        status = Path(spec.weights).stat()
        file_version = (status.st_mtime_ns, status.st_size)
    mean, std = (None if values is None else tuple(values) for values in (spec.mean, spec.std))
    return _load_cached(
        BackboneSpec(spec.name, spec.weights, spec.convolutions, mean, std), file_version
    )


@lru_cache(maxsize=1)
def _load_cached(spec: BackboneSpec, file_version: tuple[int, int] | None) -> Backbone:
    with torch.random.fork_rng(devices=[]):
        build = (
            _build_torchvision_model
            if spec.name.startswith(TORCHVISION_PREFIX)
            else _build_timm_model
        )
        model, config = build(spec)
    preprocessing = Preprocessing(
        size=config["input_size"][-1],
        interpolation=config["interpolation"],
        mean=tuple(spec.mean or config["mean"]),
        std=tuple(spec.std or config["std"]),
    )
    model.eval().requires_grad_(False)
    frozen_layers, trainable_layers, map_shape = split_backbone(
        model, spec.name, preprocessing.size, spec.convolutions
    )
    if spec.weights is not None:
        used_keys = [*frozen_layers.layers.state_dict(), *trainable_layers.layers.state_dict()]
        _load_weights(model, used_keys, spec)
    digest = hashlib.sha256(repr((spec.name, preprocessing, trainable_layers.shapes)).encode())
    for layers in (frozen_layers, trainable_layers):
        digest.update(b"|")
        for _, tensor in sorted(layers.state_dict().items()):
            digest.update(tensor.numpy().tobytes())
        layers.to(memory_format=torch.channels_last)
    return Backbone(
        spec,
        preprocessing,
        frozen_layers.eval(),
        trainable_layers.eval(),
        map_shape,
        digest.hexdigest(),
    )


def _build_timm_model(spec: BackboneSpec) -> tuple[nn.Module, dict[str, Any]]:
    try:
        model = timm.create_model(spec.name, pretrained=spec.weights is None)
    except Exception as error:
        raise _create_load_error(spec, error) from error
    return model, timm.data.resolve_model_data_config(model)


def _build_torchvision_model(spec: BackboneSpec) -> tuple[nn.Module, dict[str, Any]]:
    name = spec.name.removeprefix(TORCHVISION_PREFIX)
    try:
        default_weights = torchvision.models.get_model_weights(name).DEFAULT
        model = torchvision.models.get_model(
            name, weights=None if spec.weights else default_weights
        )
        preset = default_weights.transforms()
        config = {
            "input_size": preset.crop_size,
            "interpolation": preset.interpolation.value,
            "mean": preset.mean,
            "std": preset.std,
        }
    except Exception as error:
        raise _create_load_error(spec, error) from error
    if hasattr(model, "features"):
        model.classifier = nn.Identity()
    return model, config


def _create_load_error(spec: BackboneSpec, error: Exception) -> UserError:
    return UserError(
        f"The backbone {spec.name!r} could not be loaded ({error}). Name a timm model such as "
        f"{DEFAULT_BACKBONE!r} or a torchvision one such as '{TORCHVISION_PREFIX}resnet50'. "
        "Without access to its hub, give a weights file too."
    )


def _load_weights(model: nn.Module, used_keys: Iterable[str], spec: BackboneSpec) -> None:
    """Load the `used_keys` entries of the state dict; a file's classifier is ignored."""
    path = str(spec.weights)
    try:
        state = timm.models.load_state_dict(path, use_ema=False, weights_only=True)
    except Exception as error:
        raise UserError(
            f"{path} is not a file of plain tensors, and code in a weights file is never run. "
            "Save the model's state_dict() with safetensors or torch.save."
        ) from error
    expected = model.state_dict()
    required = [key for key in used_keys if key in expected and expected[key].is_floating_point()]
    mismatched = [
        key for key in required if getattr(state.get(key), "shape", None) != expected[key].shape
    ]
    if mismatched:
        raise UserError(
            f"{path} does not fit {spec.name!r}: {len(mismatched)} of {len(required)} tensors are "
            f"missing or of another shape, such as {mismatched[0]!r}. Name the architecture that "
            "the file was saved from, or rename its tensors."
        )
    expected.update({key: state[key] for key in required})
    model.load_state_dict(expected)
