"""Every GPU path beside the same machine's CPU. It needs no Ray, no data and no download.

    python benchmarks/gpu.py [encrypted] [laftr] [images]

The encrypted epoch is that of `encrypted_epoch.py`, with the worker in the key holder's process:
it includes encryption, serialization, both transfers and decryption, and leaves out Ray's call.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from head_epochs import make_rows, measure_epochs, prepare_rows
from PIL import Image

from fairveil.models.ckks.owner import encrypt_rows
from fairveil.models.ckks.planning import SHARED_PASS_COUNT
from fairveil.models.ckks.secret_key import generate_keys
from fairveil.models.ckks.sharding import (
    GPU_VIEW_BYTES,
    ShardingPlan,
    WorkerResources,
)
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.ckks.worker import Worker, create_evaluator
from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.vision.backbone import BackboneSpec, load_backbone
from fairveil.models.vision.config import FinetuneConfig
from fairveil.models.vision.feature_cache import fill_chunk, open_cache
from fairveil.models.vision.images import load_image_files
from fairveil.models.vision.training import train_image_network

EPOCH_TARGET_SECONDS = {1_000: None, 86_744: 0.25, 1_000_000: 0.8}
CPU_THREAD_COUNT = 8
WORKERS = [
    WorkerResources("cuda", row_memory_bytes=GPU_VIEW_BYTES),
    WorkerResources("cpu", CPU_THREAD_COUNT, 2**35),  # with all rows in memory
]
IMAGE_COUNT, FINETUNE_EPOCH_COUNT = 512, 3


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_encrypted() -> None:
    secret_key, _, evaluation_keys = generate_keys()
    for row_count, target in EPOCH_TARGET_SECONDS.items():
        rows = make_rows(row_count)
        owned, layout = prepare_rows(rows)
        encrypted = encrypt_rows(rows, secret_key.create_encryptor(), layout.replica_count)
        blocks = [BlockSource(0, "rows", partial(bytes, data)) for data in encrypted]
        for resources in WORKERS:
            start = time.perf_counter()
            layout = ShardingPlan.create(layout, 1, resources, SHARED_PASS_COUNT).layout
            worker = Worker(create_evaluator(evaluation_keys, layout, resources), layout, blocks)
            torch.cuda.synchronize()
            setup_seconds = time.perf_counter() - start
            key_holder = owned.create_key_holder(secret_key, layout, worker)
            epochs = measure_epochs(key_holder, rows, 10 if row_count < 10**5 else 4)
            note = f" (target ≤ {target} s)" if target and resources.device == "cuda" else ""
            print(
                f"encrypted, {row_count:,} rows, {resources.device}, {layout.view_count} views: "
                f"epoch {epochs.seconds:.3f} s{note}, set-up {setup_seconds:.1f} s, "
                f"gradient error {epochs.gradient_error:.1e}",
                flush=True,
            )
            del key_holder, worker


def measure_laftr() -> None:
    """A private fit on one CPU thread, as a trial has, and on the GPU, in interleaved epochs."""

    def create_trainer(config: LAFTRConfig, device: str) -> LAFTRTrainer:
        budget = PrivacyBudget(epsilon=1, delta=1e-6, row_count=len(train))
        return LAFTRTrainer(train, config, 0, LAFTRMechanisms.from_budget(budget, config), device)

    torch.set_num_threads(1)
    rng, row_count = np.random.default_rng(0), 131_072
    features = rng.random((row_count, 96), np.float32)
    train = EncodedDataset(features, *rng.integers(0, 2, (2, row_count)), 2)
    for adversary, batch_size in product(["2x32", "4x64"], [512, 2048, 8192, 32_768, row_count]):
        config = LAFTRConfig(epsilon=1, epochs=6, batch_size=batch_size, adversary=adversary)
        config = config.copy_with(encoder="2x32", classifier="2x32").resolve(row_count)
        trainers = {device: create_trainer(config, device) for device in ("cpu", "cuda")}
        epochs = {device: trainer.train_epochs() for device, trainer in trainers.items()}
        rounds = [
            [1e3 * measure_seconds(partial(next, trainer)) for trainer in epochs.values()]
            for _ in range(config.epochs)
        ]
        times = ", ".join(
            f"{device} {np.median(values):.1f} ms ({min(values):.1f} to {max(values):.1f})"
            for device, values in zip(epochs, np.transpose(rounds[1:]), strict=True)
        )
        trainers["cuda"].game.parameters[:] = trainers["cpu"].game.parameters
        expected, actual = (
            trainer.backend.compute_sums(np.arange(batch_size), 1, np.ones((2, 2)), 0).gradient
            for trainer in trainers.values()
        )
        print(
            f"LAFTR, {row_count:,} × 96, adversary {adversary}, batches of {batch_size:,}: "
            f"an epoch on {times}; "
            f"`auto` takes {'cuda' if config.prefers_gpu(row_count) else 'cpu'}; "
            f"gradient error {np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}"
        )


def measure_images() -> None:
    """ResNet-50 with random weights, on generated images."""

    torch.set_num_threads(1)
    rng, indices = np.random.default_rng(0), torch.arange(IMAGE_COUNT)
    with tempfile.TemporaryDirectory() as name:
        directory, weights_path = Path(name), f"{name}/resnet50.safetensors"
        safetensors.torch.save_file(timm.create_model("resnet50").state_dict(), weights_path)
        backbone = load_backbone(BackboneSpec("resnet50", weights_path))
        paths = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
        for path in paths:
            Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype="u1")).resize((224, 224)).save(
                path
            )
        features, training = {}, FinetuneConfig(epochs=FINETUNE_EPOCH_COUNT, fairness_weight=1)
        for device in ("cpu", "cuda", "cuda"):  # the first GPU round includes its start-up
            cache = open_cache(backbone, load_image_files(paths), Path(tempfile.mkdtemp(dir=name)))
            extraction = measure_seconds(partial(fill_chunk, cache, device))
            arguments = backbone, cache, indices % 2, indices // 2 % 2, training
            epoch = measure_seconds(partial(train_image_network, *arguments, device=device))
            features[device] = cache[indices].float()
            print(
                f"images, {device}: extraction {IMAGE_COUNT / extraction:,.0f} a second, "
                f"fine-tuning {FINETUNE_EPOCH_COUNT * IMAGE_COUNT / epoch:,.0f} a second"
            )
        difference = (features["cuda"] - features["cpu"]).norm() / features["cpu"].norm()
        print(f"images: relative difference of the two devices' features {difference:.1e}")


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    parts = {"encrypted": measure_encrypted, "laftr": measure_laftr, "images": measure_images}
    for part in sys.argv[1:] or parts:
        parts[part]()
