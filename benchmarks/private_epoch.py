"""The cost of one private, full-batch LAFTR epoch of Adult's size: the fused step and Opacus's.

    python benchmarks/private_epoch.py [--avx2] [--hooks] [--one-hot] [--rounds 5]

Each measurement has a fresh process and one thread, and gives the median time of its epochs. The
variants take turns, and each figure is the median and the range over the rounds. `fused` is the
trainer's loop in processor time, as Opacus's is. `command` is the `epoch_seconds` of
`fairveil run`, in wall time and with each epoch's validation. The features are dense, or with
--one-hot those of 12 categorical columns. The exit code is 1 if a median misses its target.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from timing import format_range, print_outcome
from torch import nn

from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.config import LAFTRConfig, parse_architecture
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.nn.mlp import build_mlp
from fairveil.models.privacy.budget import PrivacyBudget

ROW_COUNT, FEATURES, CATEGORY_COUNT = 34_189, 96, 8
ADVERSARIES = ["2x32", "4x64"]
EPOCHS = {"fused": 31, "command": 31, "ghost": 9, "hooks": 3}
TARGET_SPEEDUPS = {"ghost": 6, "hooks": 45}
TARGET_MEGABYTES = 100
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

Table = tuple[np.ndarray, np.ndarray, np.ndarray]


def run_fused_epochs(table: Table, config: LAFTRConfig, tick: Callable[[], None]) -> None:
    """The product's own loop, with its decision adversary and its cryptographic noise."""
    mechanisms = LAFTRMechanisms.from_budget(
        PrivacyBudget(epsilon=1, delta=1e-5, row_count=ROW_COUNT), config
    )
    train, is_sparse = EncodedDataset(*table, 2), not table[0].all(axis=1).any()
    tick()
    for _ in LAFTRTrainer(train, config, 0, mechanisms, is_sparse=is_sparse).train_epochs():
        tick()


def create_opacus_step(network: nn.Module, variant: str) -> Callable[[torch.Tensor], None]:
    """A function that takes one private step for `network` from each row's loss."""
    ghost = variant == "ghost"
    hooked = (
        GradSampleModuleFastGradientClipping(network, max_grad_norm=10)
        if ghost
        else GradSampleModule(network)
    )
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.NAdam(network.parameters()),
        noise_multiplier=50,
        max_grad_norm=10,
        expected_batch_size=ROW_COUNT,
    )

    def step(losses: torch.Tensor) -> None:
        loss = DPTensorFastGradientClipping(hooked, optimizer, losses) if ghost else losses.mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run_opacus_epochs(
    table: Table, config: LAFTRConfig, tick: Callable[[], None], variant: str
) -> None:
    """The paper's alternating steps, clipped by Opacus's default hooks or by its ghost clipping."""
    x, y, group = (torch.as_tensor(part, dtype=torch.float32) for part in table)
    encoder = build_mlp(
        [FEATURES, *parse_architecture(config.encoder), config.latent], activate_output=True
    )
    classifier = build_mlp([config.latent, *parse_architecture(config.classifier), 1])
    # The learner plays against a frozen copy, which carries none of Opacus's hooks.
    adversary, frozen = (
        build_mlp([config.latent, *parse_architecture(config.adversary), 1]) for _ in range(2)
    )
    frozen.requires_grad_(False)
    step_learner = create_opacus_step(nn.Sequential(encoder, classifier), variant)
    step_adversary = create_opacus_step(adversary, variant)
    bce = nn.BCEWithLogitsLoss(reduction="none")
    tick()
    for _ in range(config.epochs):
        frozen.load_state_dict(adversary.state_dict())
        latent = encoder(x)
        step_learner(bce(classifier(latent)[:, 0], y) - bce(frozen(latent)[:, 0], group))
        with torch.no_grad():
            latent = encoder(x)
        step_adversary(bce(adversary(latent)[:, 0], group))
        tick()


def measure(variant: str, adversary: str, is_one_hot: bool) -> tuple[float, float]:
    """Milliseconds an epoch, and the rise of the peak memory in megabytes."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.NAdam([torch.zeros(1)])  # the first optimizer imports much of PyTorch
    rng = np.random.default_rng(0)
    features = rng.random((ROW_COUNT, FEATURES), np.float32)
    if is_one_hot:
        codes = features.reshape(ROW_COUNT, -1, CATEGORY_COUNT).argmax(axis=2)
        features = np.eye(CATEGORY_COUNT, dtype=np.float32)[codes].reshape(ROW_COUNT, -1)
    table = features, *rng.integers(0, 2, (2, ROW_COUNT))
    config = LAFTRConfig(
        encoder="2x32",
        classifier="2x32",
        adversary=adversary,
        epochs=EPOCHS[variant],
        batch_size="full",
    ).resolve(ROW_COUNT)
    before = psutil.Process().memory_info().rss
    ticks: list[float] = []

    def tick() -> None:
        ticks.append(time.process_time())

    if variant == "fused":
        run_fused_epochs(table, config, tick)
    else:
        run_opacus_epochs(table, config, tick, variant)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1e3 * statistics.median(np.diff(ticks)[1:]), (peak - before) / 1e6


def measure_command(adversary: str, is_one_hot: bool) -> float:
    """Milliseconds an epoch, as a study of one trial reports them."""
    rng, names = np.random.default_rng(0), [f"x{index}" for index in range(FEATURES)]
    row_count = round(ROW_COUNT / 0.6)
    frame = pd.DataFrame(rng.random((row_count, FEATURES)), columns=names)
    declared = {"bounds": {name: [0, 1] for name in names}}
    if is_one_hot:
        frame = (CATEGORY_COUNT * frame.iloc[:, ::CATEGORY_COUNT]).astype(int)
        declared = {"categories": {name: list(range(CATEGORY_COUNT)) for name in frame}}
    frame["label"], frame["group"] = rng.integers(0, 2, (2, row_count))
    data = {"path": "rows.parquet", "target": "label", "sensitive": "group", "segments": 1}
    data |= declared | {"train_rows": ROW_COUNT, "public_holdout": True}
    method = {"kind": "laftr", "epsilon": 1, "epochs": EPOCHS["command"], "batch_size": "full"}
    method |= {"encoder": "2x32", "classifier": "2x32", "adversary": adversary, "device": "cpu"}
    study = {"name": "epoch", "data": data, "method": method, "explain": False}
    with TemporaryDirectory() as name:
        frame.to_parquet(Path(name, "rows.parquet"))
        Path(name, "study.yaml").write_text(json.dumps(study))
        command = [sys.executable, "-m", "fairveil", "run", "study.yaml", "--out", "results"]
        stdout = subprocess.check_output(command, cwd=name, text=True)
        for size in (f"{ROW_COUNT:,} training", f"{FEATURES} features"):
            if size not in " ".join(stdout.split()):
                raise RuntimeError(f"the study's size differs from Opacus's, {size}:\n{stdout}")
        return 1e3 * pd.read_csv(Path(name, "results", "results.csv"))["epoch_seconds"].item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="keep both sides from AVX-512")
    parser.add_argument("--hooks", action="store_true", help="also time Opacus's default mode")
    parser.add_argument("--one-hot", action="store_true", help="features of categorical columns")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.update(AVX2_ENVIRONMENT if options.avx2 else {})
    baselines, outcomes = ["ghost", "hooks"] if options.hooks else ["ghost"], []

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        pool.submit(measure, "fused", ADVERSARIES[0], False).result()  # fills Numba's cache
        for adversary in ADVERSARIES:
            times: dict[str, list[float]] = {name: [] for name in ["fused", "command", *baselines]}
            megabytes: dict[str, list[float]] = {name: [] for name in ["fused", *baselines]}
            for _ in range(options.rounds):
                for variant in megabytes:
                    milliseconds, memory = pool.submit(
                        measure, variant, adversary, options.one_hot
                    ).result()
                    times[variant].append(milliseconds)
                    megabytes[variant].append(memory)
                times["command"].append(measure_command(adversary, options.one_hot))
            print(f"adversary {adversary}")
            for variant, values in times.items():
                note = (
                    f", {format_range(megabytes[variant], ' MB')}" if variant in megabytes else ""
                )
                print(f"  {variant:8}{format_range(values, ' ms')}{note}")
            for baseline, variant in product(baselines, ["fused", "command"]):
                speedups = np.divide(times[baseline], times[variant]).tolist()
                target = TARGET_SPEEDUPS[baseline]
                text = f"{variant} against {baseline}: {format_range(speedups, '×')}"
                is_met = statistics.median(speedups) >= target
                outcomes.append(print_outcome(f"{text}, target ≥ {target}×", is_met))
            is_met = statistics.median(megabytes["fused"]) <= TARGET_MEGABYTES
            outcomes.append(print_outcome(f"fused memory, target ≤ {TARGET_MEGABYTES} MB", is_met))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
