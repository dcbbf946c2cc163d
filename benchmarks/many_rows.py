"""Owners' encryption, and a training step on up to a million of their rows of 32 features.

    python benchmarks/many_rows.py [ROWS_A_FILE]

Four owners each write a file. One, two and all four are then placed on the workers, which take a
full-batch step, that is, an epoch. The last also computes the moments, which a study needs once.
The workers' and the key holder's times are processor times. It needs 10 GB in TMPDIR.
"""

import process_setup  # noqa: F401

# isort: split
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from encrypted_epoch import sample_memory

from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.layout import split_into_blocks
from fairveil.models.ckks.owner import encrypt_rows
from fairveil.models.ckks.planning import WorkerRequest, plan_sharding
from fairveil.models.data import EncodedDataset
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from fairveil.models.quadratic.weights import HIDDEN_SIZE, QuadraticWeights
from fairveil.runner.backends.actors import ActorPool
from fairveil.runner.backends.owner_rows import open_owner_rows
from fairveil.runner.cluster.session import RaySession
from fairveil.tasks.config import DataConfig
from fairveil.tasks.multiparty.key_files import read_public_bundle, write_key_files
from fairveil.tasks.multiparty.public_schema import SchemaFile, build_public_schema
from fairveil.tasks.multiparty.row_files import BlockLayout, create_row_file, write_row_file

FEATURES, OWNERS = 32, 4
MEMORY_TARGET_GB = 6


@dataclass
class MeteredPool:
    pool: ActorPool
    sent: int = 0
    received: int = 0

    def execute_request(self, request: bytes) -> bytes:
        reply = self.pool.execute_request(request)
        self.sent, self.received = len(request), len(reply)
        return reply


def generate_rows(owner: int, row_count: int) -> EncodedDataset:
    rng = np.random.default_rng(owner)
    return EncodedDataset(
        rng.random((row_count, FEATURES), np.float32), *rng.integers(2, size=(2, row_count)), 2
    )


def get_worker_seconds() -> float:
    return sum(
        sum(child.cpu_times()[:2])
        for child in psutil.Process().children(recursive=True)
        if child.name().startswith("ray::")
    )


def format_error(actual: np.ndarray, exact: np.ndarray) -> str:
    return f"relative error {np.linalg.norm(actual - exact) / np.linalg.norm(exact):.1e}"


def measure(files: list[Path], row_count: int, available: ComputeResources) -> None:
    owner_rows = open_owner_rows(
        DataConfig(encrypted=files, secret_key=files[0].with_name("secret.key"))
    )
    plan = plan_sharding(owner_rows.create_layout(1), available, WorkerRequest(1, device="cpu"))
    rng, inputs = np.random.default_rng(0), owner_rows.keys.public_bundle.schema.inputs
    weights = QuadraticWeights(
        *(rng.normal(0, 0.3, shape) for shape in [(FEATURES + 1, HIDDEN_SIZE), (HIDDEN_SIZE, 2), 2])
    )
    plain = []
    for rows in (generate_rows(owner, row_count) for owner in range(len(files))):
        plain += [create_plaintext_aggregator(rows, inputs, [row_count])]
    products = sum(rows.aggregate_batch(weights, 0).products for rows in plain)
    del plain
    with sample_memory() as memory, owner_rows.open_key_holder(plan, None) as key_holder:
        key_holder.workers.get_memory_bytes()  # returns once the workers have stored their rows
        holder = replace(key_holder, workers=(meter := MeteredPool(key_holder.workers)))
        wall = time.perf_counter()
        own_seconds = time.thread_time()
        worker_seconds = get_worker_seconds()
        actual = holder.aggregate_batch(weights, 0).products
        own_seconds = time.thread_time() - own_seconds
        worker_seconds = get_worker_seconds() - worker_seconds
        total = row_count * len(files)
        print(
            f"{total:,} rows, {plan.layout.view_count} views: workers {worker_seconds:.1f} s "
            f"({1e3 * worker_seconds / total:.3f} ms a row), wall "
            f"{time.perf_counter() - wall:.1f} s; key holder {own_seconds:.2f} s, "
            f"{meter.sent / 1e6:.1f} MB out, {meter.received / 1e6:.2f} MB in; {max(memory):.1f} "
            f"GB (target ≤ {MEMORY_TARGET_GB}); {format_error(actual, products)}",
            flush=True,
        )


def main(directory: Path, row_count: int = 250_000) -> None:
    bounds = {f"x{number}": (0, 1) for number in range(FEATURES)}
    schema = SchemaFile(
        target="y", positive=1, negative=0, sensitive="g", groups=(0, 1), bounds=bounds, segments=1
    )
    write_key_files(*build_public_schema(schema), directory)
    public_bundle, files = read_public_bundle(directory / "public.key"), []
    for owner in range(OWNERS):
        rows = generate_rows(owner, row_count)
        path = directory / f"{owner}.rows"
        start = time.process_time()
        plain = create_plaintext_aggregator(rows, public_bundle.schema.inputs, [row_count])
        layout = BlockLayout(block_rows=list(map(len, split_into_blocks(plain.batches[0]))))
        blocks = encrypt_rows(plain, public_bundle.public_key.create_encryptor())
        write_row_file(path, create_row_file(public_bundle, layout), blocks)
        rate, size = row_count / (time.process_time() - start), path.stat().st_size / row_count
        print(f"owner {owner}: {rate:,.0f} rows a second, {size:,.0f} bytes a row", flush=True)
        files.append(path)
    with RaySession() as session:
        available = session.get_resources()
        session.start()
        for owners in (1, 2, OWNERS):
            measure(files[:owners], row_count, available)


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        main(Path(name), *map(int, sys.argv[1:]))
