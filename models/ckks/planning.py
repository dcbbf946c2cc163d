"""Choose the workers' device, number and layout, and validate them against the machines."""

import tempfile
from typing import NamedTuple

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.sharding import (
    GPU_VIEW_BYTES,
    ROW_BYTES_PER_THREAD,
    ShardingPlan,
    WorkerResources,
)

# A step of one block has too few independent ciphertexts for more threads.
MAX_THREAD_COUNT = 8
WORKER_OVERHEAD_BYTES = 2**29  # Python, Ray, Numba, the evaluation keys and a shard's results
MAX_MEMORY_FRACTION, ROW_MEMORY_FRACTION = 0.8, 0.35
# A GPU worker compiles its kernels first, and its step takes at least the time of their launches.
GPU_STARTUP_SECONDS, GPU_STEP_SECONDS = 12, 0.08
# The passes over rows that a study's trials share. It is a constant, so that their plans are equal.
SHARED_PASS_COUNT = 24


class WorkerRequest(NamedTuple):
    """What a fit asks of its workers. `workers` and `device` are the method's keys."""

    epoch_count: int
    workers: int | None = None
    device: str = "auto"
    pass_count: int = SHARED_PASS_COUNT  # over the rows, by all the fits that share them


def plan_workers(
    layout: Layout, available: ComputeResources, request: WorkerRequest, *, spools_rows: bool
) -> ShardingPlan:
    """Return a plan that has passed `validate_resources`."""
    plan = plan_sharding(layout, available, request)
    validate_resources(plan, available, spools_rows=spools_rows)
    return plan


def plan_sharding(
    layout: Layout, available: ComputeResources, request: WorkerRequest
) -> ShardingPlan:
    """Return the fastest plan for `layout`, or raise `UserError` if its device is missing."""
    plan, device = _plan_on_cpus(layout, available, request), request.device
    worker_count = request.workers or available.gpu_count
    if device == "cuda" and not available.can_compile_for_gpus:
        raise UserError(
            "method.device is cuda, and a node with a GPU cannot compile Triton kernels. It needs "
            "Triton, a C compiler and compute capability 8.0. Or set method.device to auto."
        )
    has_enough_gpus = available.can_compile_for_gpus and 0 < worker_count <= available.gpu_count
    if device == "cuda" and not has_enough_gpus:
        raise UserError(
            f"method.device is cuda, and the workers' nodes have {available.gpu_count} GPU(s) for "
            f"{max(1, worker_count)} worker(s). Set method.device to auto."
        )
    epoch_saving = plan.estimate_epoch_seconds() - GPU_STEP_SECONDS * len(layout.batch_sizes)
    is_gpu_faster = has_enough_gpus and request.epoch_count * epoch_saving > GPU_STARTUP_SECONDS
    if device == "cuda" or (device == "auto" and is_gpu_faster):
        resources = WorkerResources("cuda", row_memory_bytes=GPU_VIEW_BYTES)
        return ShardingPlan.create(layout, worker_count, resources, request.pass_count)
    return plan


def validate_resources(
    plan: ShardingPlan, available: ComputeResources, *, spools_rows: bool
) -> None:
    """Raise `UserError` if `plan` needs more cores, GPUs or memory than are `available`.

    With `spools_rows`, the encrypted rows must also fit on the disk.
    """
    layout, is_on_cpus = plan.layout, plan.resources.device == "cpu"
    thread_count = plan.worker_count * plan.resources.thread_count
    if thread_count > (unit_count := available.core_count if is_on_cpus else available.gpu_count):
        raise UserError(
            f"the workers need {thread_count} cores or GPUs, and there are {unit_count}."
        )
    memory_bytes = plan.worker_count * (WORKER_OVERHEAD_BYTES + is_on_cpus * plan.memory_bytes)
    hint = "raise method.batch_size (a batch takes the space of at least 4,096 rows)"
    if memory_bytes > MAX_MEMORY_FRACTION * available.memory_bytes:
        raise UserError(
            f"the workers need {memory_bytes / 2**30:.1f} GB for the encrypted rows, and there "
            f"are {available.memory_bytes / 2**30:.1f} GB in all. Lower method.workers, {hint}, "
            "or use fewer columns."
        )
    spool_bytes = layout.block_count * layout.serialized_block_bytes
    disk_bytes = spool_bytes + is_on_cpus * plan.worker_count * plan.spilled_bytes
    if spools_rows and disk_bytes > available.disk_bytes:
        raise UserError(
            f"the encrypted rows need {disk_bytes / 2**30:.1f} GB in {tempfile.gettempdir()}, and "
            f"{available.disk_bytes / 2**30:.1f} GB are free. Point TMPDIR elsewhere, {hint}, "
            "or lower data.train_rows."
        )


def _plan_on_cpus(
    layout: Layout, available: ComputeResources, request: WorkerRequest
) -> ShardingPlan:
    """Give a node's cores one worker by default, since each worker unpacks all the weights."""
    worker_count = request.workers
    if worker_count and worker_count > available.core_count:
        raise UserError(
            f"method.workers is {worker_count}, but there are {available.core_count} cores. "
            "Lower it, or leave it out."
        )
    thread_count = 1
    if not worker_count:
        node_cores = available.node_core_counts or (available.core_count,)
        thread_count = min(MAX_THREAD_COUNT, *node_cores)
        worker_count = sum(cores // thread_count for cores in node_cores)
    memory_limit = int(ROW_MEMORY_FRACTION * available.memory_bytes / worker_count)
    row_memory_bytes = min(thread_count * ROW_BYTES_PER_THREAD, memory_limit)
    resources = WorkerResources("cpu", thread_count, row_memory_bytes)
    return ShardingPlan.create(layout, worker_count, resources, request.pass_count)
