"""Generated images and the one backbone that the image tests download."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fairveil.models.vision.backbone import BackboneSpec
from fairveil.models.vision.images import normalize_pixels, read_image

RESNET = BackboneSpec("resnet18.a1_in1k")


def write_images(directory: Path, count: int, seed: int = 0) -> list[Path]:
    """JPEG files of smooth random colors, all different."""
    random = np.random.default_rng(seed)
    paths = [directory / f"{seed}-{index}.jpg" for index in range(count)]
    for path in paths:
        colors = random.integers(0, 256, (6, 6, 3), dtype=np.uint8)
        Image.fromarray(colors).resize((224, 224), Image.Resampling.BICUBIC).save(path)
    return paths


def read_image_batch(files, preprocessing):
    """Return a network's input, as normalized float32 (images, 3, size, size)."""
    pixels = torch.stack([read_image(file, preprocessing) for file in files])
    return normalize_pixels(pixels, preprocessing)
