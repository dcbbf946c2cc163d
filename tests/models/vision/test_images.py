import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from fairveil.core.errors import UserError
from fairveil.models.vision.backbone import Preprocessing
from fairveil.models.vision.images import load_image_files, read_image
from tests.support.images import read_image_batch, write_images

SMALL = Preprocessing(32, "bicubic", mean=(0.5, 0.5, 0.5), std=(0.5, 0.25, 0.5))
RED, BLUE = (255, 0, 0), (0, 0, 255)


def save_and_read(image, path, **options):
    image.save(path, **options)
    pixels = read_image(load_image_files([path])[0], SMALL)
    assert (pixels.shape, pixels.dtype) == ((3, 32, 32), torch.uint8)
    return pixels.permute(1, 2, 0).numpy().astype(int)


def is_color(pixels, color):
    return np.abs(pixels - color).max() <= 4


@pytest.mark.parametrize(
    ("mode", "fill", "name", "color"),
    [
        ("L", 90, "grey.jpg", (90, 90, 90)),
        ("1", 1, "bits.png", (255, 255, 255)),
        ("I;16", 90 * 257, "deep.png", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "print.jpg", RED),
        ("RGBA", (0, 0, 255, 0), "clear.png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "veiled.png", (127, 127, 255)),
        ("LA", (0, 0), "clear-grey.png", (255, 255, 255)),
        ("RGB", BLUE, "web.webp", BLUE),
    ],
)
def test_every_color_mode_converts_to_rgb(mode, fill, name, color, tmp_path):
    assert is_color(save_and_read(Image.new(mode, (50, 50), fill), tmp_path / name), color)


def test_exif_orientation_is_applied(tmp_path):
    image = Image.new("RGB", (64, 64), BLUE)
    image.paste(RED, (0, 0, 32, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Shown turned clockwise, so that left becomes top.
    pixels = save_and_read(image, tmp_path / "sideways.jpg", exif=exif)
    assert is_color(pixels[:8], RED)
    assert is_color(pixels[-8:], BLUE)


@pytest.mark.parametrize("size", [(300, 100), (100, 300), (8_000, 4_000), (9, 3)])
def test_image_is_cropped_to_its_central_square(size, tmp_path):
    image = Image.new("L", size, 0)
    side = min(size)
    left, top = ((length - side) // 2 for length in size)
    image.paste(200, (left, top, left + side, top + side))
    assert is_color(save_and_read(image, tmp_path / "photo.jpg", quality=100), 200)


def test_batch_is_normalized(tmp_path):
    Image.new("RGB", (32, 32), RED).save(tmp_path / "red.png")
    batch = read_image_batch(load_image_files([tmp_path / "red.png"]), SMALL)
    assert batch.mean(dim=(0, 2, 3)).tolist() == pytest.approx([1, -2, -1])


def test_one_error_names_every_missing_and_broken_file(tmp_path):
    good, cut, empty, text = write_images(tmp_path, 4)
    cut.write_bytes(cut.read_bytes()[:2_000])
    empty.write_bytes(b"")
    text.write_text("<html>Not found</html>")
    with pytest.raises(UserError, match="5 of 6 images") as caught:
        load_image_files([good, cut, empty, text, tmp_path / "gone.jpg", tmp_path])
    message = str(caught.value)
    for problem in [f"{cut} is broken", f"{empty} is not", f"{text} is not", "gone.jpg is missing"]:
        assert problem in message
    assert str(good) not in message


def test_file_that_changes_after_validation_is_rejected(tmp_path):
    first, second = write_images(tmp_path, 2)
    (file,) = load_image_files([first])
    shutil.copy(second, first)
    with pytest.raises(UserError, match="changed while"):
        read_image(file, SMALL)
