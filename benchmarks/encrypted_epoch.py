"""An encrypted epoch on Ray actors beside the two TenSEAL baselines, in one run.

    python benchmarks/encrypted_epoch.py

An epoch is the median wall time of a full-batch step of the real training loop, fairness on: it
includes encrypting the weights, transfer, summing, decryption and the optimizer. Encrypting the
rows happens once for a study, and is printed apart.
"""

import process_setup  # noqa: F401

# isort: split
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from threading import Event, Thread

import psutil
import tenseal_baselines as baselines
from head_epochs import FEATURE_COUNT, EpochMeasurement, make_rows, measure_epochs, prepare_rows

from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.planning import WorkerRequest, plan_sharding
from fairveil.runner.backends.encryption import encrypt_on_actors
from fairveil.runner.cluster.session import RaySession

SMALL, LARGE, WIDE_FEATURE_COUNT = 1_000, 86_744, 300


@dataclass(frozen=True)
class Measurement:
    epoch: EpochMeasurement
    setup_seconds: float
    gigabytes: float


@contextmanager
def sample_memory() -> Iterator[list[float]]:
    """The proportional set size in GB of this process and Ray's, so shared pages count once."""
    samples, stop = [], Event()

    def sample() -> None:
        while not stop.wait(0.2):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            with suppress(psutil.Error):
                samples.append(sum(process.memory_full_info().pss for process in processes) / 1e9)

    sampler = Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        stop.set()
        sampler.join()


def measure_configuration(
    available: ComputeResources,
    row_count: int,
    epoch_count: int,
    feature_count: int = FEATURE_COUNT,
    workers: int | None = None,
) -> Measurement:
    """Sampling memory takes time, so it has a fit of its own."""
    rows = make_rows(row_count, feature_count)
    owned, layout = prepare_rows(rows)
    plan = plan_sharding(layout, available, WorkerRequest(epoch_count, workers, "cpu"))
    with sample_memory() as samples, encrypt_on_actors(owned, plan) as key_holder:
        measure_epochs(key_holder, rows, 2)
    start = time.perf_counter()
    with encrypt_on_actors(owned, plan) as key_holder:
        key_holder.workers.get_memory_bytes()  # returns once the workers have stored the rows
        setup_seconds = time.perf_counter() - start
        result = Measurement(
            measure_epochs(key_holder, rows, epoch_count), setup_seconds, max(samples)
        )
    shape = f"{plan.worker_count} worker(s) × {plan.resources.thread_count} thread(s)"
    print(f"{row_count:,} × {feature_count}, {shape}, {plan.layout.view_count} views: {result}")
    return result


def main() -> None:
    with RaySession() as session:
        measure = partial(measure_configuration, session.get_resources())
        session.start()
        small, large = measure(SMALL, 30), measure(LARGE, 8)
        wide = measure(SMALL, 4, WIDE_FEATURE_COUNT)
        one, two = (measure(LARGE, 4, workers=count) for count in (1, 2))
        double = measure(2 * LARGE, 3)
    epochs = [result.epoch for result in (small, large, wide, one, two, double)]
    per_sample = baselines.per_sample().seconds(SMALL)
    columns = {rows: baselines.columns(rows).seconds(rows) for rows in (SMALL, LARGE)}
    print(f"per-sample, {SMALL} rows: {per_sample:.0f} s; columns: {columns}")
    for name, value, target in [
        (f"{SMALL} rows, speed-up over columns", columns[SMALL] / small.epoch.seconds, "≥ 200"),
        (f"{SMALL} rows, speed-up over per-sample", per_sample / small.epoch.seconds, "≥ 10000"),
        (f"{LARGE} rows, speed-up over columns", columns[LARGE] / large.epoch.seconds, "≥ 100"),
        (f"{LARGE} rows, two workers over one", one.epoch.seconds / two.epoch.seconds, "≥ 1.6"),
        (f"{LARGE} rows, GB in all processes", large.gigabytes, "≤ 3"),
        (f"{WIDE_FEATURE_COUNT} features, GB in all processes", wide.gigabytes, "≤ 3"),
        ("memory ratio for twice the rows", double.gigabytes / large.gigabytes, "≤ 2"),
        ("last gradient's relative error", max(e.gradient_error for e in epochs), "≤ 1e-4"),
        (
            "the same for W1, W2 or the bias alone",
            max(e.worst_part_error for e in epochs),
            "≤ 1e-4",
        ),
    ]:
        print(f"{name:<48}{value:>10.5g}   target {target}")


if __name__ == "__main__":
    main()
