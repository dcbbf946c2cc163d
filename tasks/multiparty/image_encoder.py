"""The pretrained bottleneck, which the key holder publishes so that owners can encode images."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel

from fairveil.core.errors import UserError
from fairveil.models.preprocessing.schema import Schema
from fairveil.tasks.artifacts.saved_model import ImageEncoder, load_model


class ImageEncoderSpec(BaseModel, frozen=True, extra="forbid"):
    """An image encoder's description. The key file stores its weights as a separate part."""

    column: str  # the column of the image files' names
    vision: dict[str, Any]
    weights_digest: str

    def build_encoder(self, weights: bytes) -> ImageEncoder:
        from fairveil.models.vision.network import ImageNetworkState  # slow to import

        return ImageEncoder(
            self.column, ImageNetworkState(self.vision, safetensors.torch.load(weights))
        )


def export_image_encoder(directory: Path) -> tuple[ImageEncoderSpec, Schema, bytes]:
    """Return the bottleneck of the model in `directory`, its output schema, and its weights."""
    model = load_model(directory)
    encoder = model.image_encoder
    if not (encoder and encoder.state.description["bottleneck"]):
        raise UserError(
            f"bottleneck: {directory} has no bottleneck for images. Name a model of "
            "`kind: encrypted` from a study on images of your own."
        )
    weights = safetensors.torch.save(encoder.state.tensors)
    spec = ImageEncoderSpec(
        column=encoder.column,
        vision=encoder.state.description,
        weights_digest=sha256(weights).hexdigest(),
    )
    return spec, model.metadata.inputs, weights
