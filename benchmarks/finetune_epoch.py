"""A fine-tuning epoch from the feature cache, against a plain float32 loop over the JPEG files.

    python benchmarks/finetune_epoch.py [--backbone NAME] [--images N]

Both train the same layers on the first N training images of FairFace, under FAIRVEIL_DATA.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import v2

from fairveil.core.system.devices import get_default_device
from fairveil.models.vision.backbone import Backbone, BackboneSpec, load_backbone
from fairveil.models.vision.config import DEFAULT_BACKBONE, FinetuneConfig
from fairveil.models.vision.feature_cache import fill_chunk, open_cache
from fairveil.models.vision.images import load_image_files
from fairveil.models.vision.network import ImageNetwork
from fairveil.models.vision.training import train_image_network
from fairveil.tasks.datasets.fairface import IMAGE, POSITIVE, TARGET, read_fairface
from fairveil.tasks.datasets.source import get_data_directory

TARGET_SPEEDUP = 3


def run_plain_epoch(
    backbone: Backbone, paths: Sequence[str], labels: torch.Tensor, batch_size: int
) -> None:
    device, expected = get_default_device(), backbone.preprocessing
    transform = v2.Compose(
        [
            v2.Resize(expected.size),
            v2.CenterCrop(expected.size),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(expected.mean, expected.std),
        ]
    )
    frozen_layers, network = backbone.frozen_layers.to(device), ImageNetwork(backbone).to(device)
    optimizer = torch.optim.Adam(network.parameters())
    for rows in torch.randperm(len(paths)).split(batch_size):
        images = torch.stack([transform(Image.open(paths[row]).convert("RGB")) for row in rows])
        outputs = network.classifier(
            network.represent(network.trainable_layers(frozen_layers(images.to(device))))
        )
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(outputs, labels[rows].to(device)).backward()
        optimizer.step()


def measure_seconds(name: str, images: int, work: Callable[[], object]) -> float:
    """Processor time on a CPU, which other programs disturb less; wall time on a GPU."""
    clock = time.process_time if get_default_device().type == "cpu" else time.perf_counter
    started = clock()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = clock() - started
    print(f"{name:<44}{seconds:8.2f} s{images / seconds:9.0f} images/s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--images", type=int, default=256)
    arguments = parser.parse_args()

    table = read_fairface(get_data_directory() / "fairface")[0].head(arguments.images)
    paths, count = table[IMAGE].tolist(), len(table)
    labels = torch.tensor((table[TARGET] == POSITIVE).tolist()).long()
    groups = torch.tensor(table["gender"].factorize()[0])
    backbone = load_backbone(BackboneSpec(arguments.backbone))
    training = FinetuneConfig(epochs=1, fairness_weight=1)

    print(f"{arguments.backbone}, {count} images, {torch.get_num_threads()} thread(s)")
    with tempfile.TemporaryDirectory() as directory:
        cache = open_cache(backbone, load_image_files(paths), Path(directory))
        measure_seconds(
            "filling the cache, once", count, lambda: fill_chunk(cache, get_default_device().type)
        )
        plain = measure_seconds(
            "a plain epoch over the JPEG files",
            count,
            lambda: run_plain_epoch(backbone, paths, labels, training.batch_size),
        )
        cached = measure_seconds(
            "an epoch from the cache, with its set-up",
            count,
            lambda: train_image_network(
                backbone, cache, labels, groups, training, device=get_default_device()
            ),
        )
    print(f"speed-up {plain / cached:.1f}× (target: at least {TARGET_SPEEDUP}×)")


if __name__ == "__main__":
    main()
