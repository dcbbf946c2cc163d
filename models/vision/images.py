"""Image files to tensors, and their validation before training.

Files are opened by Pillow, torchvision's image backend, and transformed by torchvision.
"""

import hashlib
import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from fairveil.core.errors import UserError
from fairveil.models.vision.backbone import Preprocessing

MAX_LISTED_ERRORS = 20


@dataclass(frozen=True)
class ImageFile:
    """A file that was found to decode, and the SHA-256 of its bytes at that time."""

    path: str
    digest: str


def load_image_files(paths: Iterable[str | Path]) -> list[ImageFile]:
    """Decode and digest every file. One error names all that are missing or broken."""
    files, errors = [], []
    for path in paths:
        try:
            data = _read_file(path)
            _decode_image(path, data, min_side=1)
        except UserError as error:
            errors.append(str(error))
        else:
            files.append(ImageFile(str(Path(path).absolute()), _compute_digest(data)))
    if errors:
        listed = errors[:MAX_LISTED_ERRORS]
        if len(errors) > MAX_LISTED_ERRORS:
            listed.append(f"and {len(errors) - MAX_LISTED_ERRORS:,} more")
        raise UserError(
            f"{len(errors):,} of {len(errors) + len(files):,} images cannot be used. Restore "
            "the files, or remove their rows from the table of labels:\n  " + "\n  ".join(listed)
        )
    return files


def read_image(file: ImageFile, preprocessing: Preprocessing) -> Tensor:
    """Return the central square of the image in `file`, as upright 8-bit RGB (3, size, size)."""
    data = _read_file(file.path)
    if _compute_digest(data) != file.digest:
        raise UserError(f"{file.path} changed while the study was running. Run the study again.")
    size = preprocessing.size
    image = _decode_image(file.path, data, min_side=2 * size)
    image = transforms.center_crop(image, [min(image.size)] * 2)
    image = transforms.resize(image, [size, size], InterpolationMode(preprocessing.interpolation))
    return transforms.pil_to_tensor(image)


def normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Turn stacked results of `read_image` into a network's input, on their device."""
    scaled = transforms.to_dtype(pixels, torch.float32, scale=True)
    return transforms.normalize(scaled, list(preprocessing.mean), list(preprocessing.std))


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_file(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing") from error
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error})") from error


def _decode_image(path: str | Path, data: bytes, min_side: int) -> Image.Image:
    """Decode to upright RGB. A large JPEG is decoded at a reduced size, down to `min_side`."""
    try:
        image = Image.open(io.BytesIO(data))
        image.draft(None, (min_side, min_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _convert_to_rgb(image)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image in a known format") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large to decode safely: scale it down") from error
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise UserError(f"{path} is broken ({error})") from error


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB. 16-bit gray keeps its range, and what is transparent becomes white."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
