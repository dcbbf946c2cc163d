"""Choose the workers' device, number and layout, and validate them against the machines."""

import tempfile
from dataclasses import replace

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
MIN_WIDE_WIDTH = 64
WORKER_OVERHEAD_BYTES = 2**29  # Python, Ray, Numba, the evaluation keys and a shard's results
MAX_MEMORY_FRACTION, ROW_MEMORY_FRACTION = 0.8, 0.35
# A GPU worker takes some seconds longer to start, which shorter steps on the CPU do not repay.
MIN_GPU_STEP_SECONDS = 0.25


def plan_workers(
    layout: Layout,
    available: ComputeResources,
    *,
    workers: int | None,
    device: str,
    spools_rows: bool,
) -> ShardingPlan:
    """A plan that has passed `validate_resources`."""
    plan = plan_sharding(layout, available, workers=workers, device=device)
    validate_resources(plan, available, spools_rows=spools_rows)
    return plan


def plan_sharding(
    layout: Layout, available: ComputeResources, *, workers: int | None = None, device: str = "auto"
) -> ShardingPlan:
    """The fastest plan for the blocks of `layout`. Raises `UserError` if none fits `available`."""
    plan = _plan_on_cpus(layout, workers, available)
    worker_count = workers or available.gpu_count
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
    is_gpu_faster = has_enough_gpus and plan.estimate_step_seconds() > MIN_GPU_STEP_SECONDS
    if device == "cuda" or (device == "auto" and is_gpu_faster):
        resources = WorkerResources("cuda", row_memory_bytes=GPU_VIEW_BYTES)
        return ShardingPlan.create(layout, worker_count, resources)
    return plan


def validate_resources(
    plan: ShardingPlan, available: ComputeResources, *, spools_rows: bool
) -> None:
    """Raise `UserError` if `plan` exceeds the cores or memory. With `spools_rows`, the disk."""
    layout, is_on_cpus = plan.layout, plan.resources.device == "cpu"
    thread_count = plan.worker_count * plan.resources.thread_count
    if thread_count > (unit_count := available.core_count if is_on_cpus else available.gpu_count):
        raise UserError(
            f"the workers need {thread_count} cores or GPUs, and there are {unit_count}."
        )
    memory_bytes = plan.worker_count * (WORKER_OVERHEAD_BYTES + is_on_cpus * plan.memory_bytes)
    hint = "raise method.batch_size (a small batch takes the space of 4,096 rows)"
    if memory_bytes > MAX_MEMORY_FRACTION * available.memory_bytes:
        raise UserError(
            f"the workers need {memory_bytes / 2**30:.1f} GB for the encrypted rows, and there "
            f"are {available.memory_bytes / 2**30:.1f} GB in all. Lower method.workers, {hint}, "
            "or use fewer columns."
        )
    spool_bytes = layout.block_count * replace(layout, view_count=1).block_bytes
    disk_bytes = spool_bytes + is_on_cpus * plan.worker_count * plan.spilled_bytes
    if spools_rows and disk_bytes > available.disk_bytes:
        raise UserError(
            f"the encrypted rows need {disk_bytes / 2**30:.1f} GB in {tempfile.gettempdir()}, and "
            f"{available.disk_bytes / 2**30:.1f} GB are free. Point TMPDIR elsewhere, {hint}, "
            "or lower data.train_rows."
        )


def _plan_on_cpus(
    layout: Layout, worker_count: int | None, available: ComputeResources
) -> ShardingPlan:
    """Each worker rotates all the weights, so by default a node's cores share one worker."""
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
    # Every batch rotates all the weights again, so a wide table needs the views that spare that.
    is_wide = layout.width >= MIN_WIDE_WIDTH and len(layout.batch_sizes) > 1
    row_memory_bytes = min((1 + is_wide) * thread_count * ROW_BYTES_PER_THREAD, memory_limit)
    resources = WorkerResources("cpu", thread_count, row_memory_bytes)
    return ShardingPlan.create(layout, worker_count, resources)
