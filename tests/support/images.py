"""Generated images and the one backbone that the image tests download."""

from pathlib import Path

import numpy as np
from PIL import Image

from fairveil.models.vision.backbone import BackboneSpec

RESNET = BackboneSpec("resnet18.a1_in1k")


def write_images(directory: Path, count: int, seed: int = 0) -> list[Path]:
    """JPEG files of smooth random colors, all different."""
    random = np.random.default_rng(seed)
    paths = [directory / f"{seed}-{index}.jpg" for index in range(count)]
    for path in paths:
        colors = random.integers(0, 256, (6, 6, 3), dtype=np.uint8)
        Image.fromarray(colors).resize((224, 224), Image.Resampling.BICUBIC).save(path)
    return paths
