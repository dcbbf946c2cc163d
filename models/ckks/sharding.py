"""How many workers hold the rows, what each may use, and what a step then costs."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, Self

from fairveil.models.ckks.layout import FEATURE_CHUNK_SIZE, PRIME_BYTES, Layout
from fairveil.models.ckks.parameters import FRESH_LEVEL, SUM_LEVEL

ROW_BYTES_PER_THREAD = 3 * 2**28
GPU_VIEW_BYTES = 16 * 2**30
PASS_BYTES = 2**25  # of a thread's forward pass
# On one core: an NTT with its share of the other work of a key switch, and a prime's product.
NTT_SECONDS, PRODUCT_SECONDS = 15e-6, 4e-6
MEMORY_BYTES_PER_SECOND, DISK_BYTES_PER_SECOND, ALLOCATED_BYTES_PER_SECOND = 15e9, 1.5e9, 1.5e9
# The NTTs of a key switch at the first and the last level, and those for one z and its δ·z.
_FRESH_SWITCH_COST, _SUM_SWITCH_COST, _HIDDEN_COST = 30, 12, 104


@dataclass(frozen=True)
class WorkerResources:
    """What one worker may use. On a GPU, `row_memory_bytes` guides only the choice of views."""

    device: Literal["cpu", "cuda"] = "cpu"
    thread_count: int = 1
    row_memory_bytes: int = ROW_BYTES_PER_THREAD


@dataclass(frozen=True)
class ShardingPlan:
    """The workers' number, layout and resources. Sizes and times are for the busiest worker."""

    layout: Layout
    worker_count: int
    resources: WorkerResources

    def __post_init__(self) -> None:
        resources = self.resources
        if min(self.worker_count, resources.thread_count, resources.row_memory_bytes) < 1:
            raise ValueError("worker_count, thread_count and row_memory_bytes must be positive")

    @classmethod
    def create(
        cls, layout: Layout, worker_count: int, resources: WorkerResources, pass_count: int
    ) -> Self:
        """Choose the view count with which storing the rows and `pass_count` epochs is fastest."""
        worker_count = min(worker_count, layout.block_count)
        layouts = (replace(layout, view_count=count) for count in layout.view_counts)
        plans = [cls(candidate, worker_count, resources) for candidate in layouts]

        def get_cost(plan: Self) -> tuple[int, float]:
            # A block must leave room for another, which is being stored or streamed.
            required_bytes = max(plan.working_bytes, 2 * plan.layout.block_bytes)
            seconds = plan.estimate_setup_seconds() + pass_count * plan.estimate_epoch_seconds()
            return max(resources.row_memory_bytes, required_bytes), seconds

        return min(plans, key=get_cost)

    @property
    def row_bytes(self) -> int:
        return ceil(self.layout.block_count / self.worker_count) * self.layout.block_bytes

    @property
    def spilled_bytes(self) -> int:
        return max(0, self.row_bytes - self.resources.row_memory_bytes)

    @property
    def working_bytes(self) -> int:
        """The memory for the weights and the sums, and for a block that is streamed from disk."""
        layout = self.layout
        # Only several shards need all the features' sums at the same time.
        is_chunked = layout.block_count <= self.worker_count * len(layout.batch_sizes)
        feature_count = min(layout.width, FEATURE_CHUNK_SIZE) if is_chunked else layout.width
        sum_primes = 3 * SUM_LEVEL * layout.column_count * feature_count // 2
        streamed_bytes = layout.block_bytes if self.spilled_bytes else 0
        pass_bytes = self.resources.thread_count * PASS_BYTES
        return (FRESH_LEVEL * layout.width + sum_primes) * PRIME_BYTES + streamed_bytes + pass_bytes

    @property
    def memory_bytes(self) -> int:
        return self.row_bytes - self.spilled_bytes + self.working_bytes

    def estimate_setup_seconds(self) -> float:
        """Estimate the time that a CPU worker takes to parse and store its blocks."""
        layout = self.layout
        ciphertext_count = layout.width * self.row_bytes / layout.block_bytes
        seconds = 1e-3 + layout.view_count * 2 * _SUM_SWITCH_COST * NTT_SECONDS
        thread_seconds = ciphertext_count * seconds / self.resources.thread_count
        return thread_seconds + self.row_bytes / ALLOCATED_BYTES_PER_SECOND

    def estimate_epoch_seconds(self) -> float:
        """Estimate the time that a CPU worker takes for a step on each batch."""
        layout, step_count = self.layout, len(self.layout.weight_steps)
        step_cost = layout.width * (_FRESH_SWITCH_COST + 2 * _SUM_SWITCH_COST * layout.column_count)
        block_cost = step_count * (_HIDDEN_COST + _SUM_SWITCH_COST)
        block_cost -= _SUM_SWITCH_COST * layout.column_count
        product_count = step_count * layout.width * (FRESH_LEVEL + SUM_LEVEL)
        block_seconds = block_cost * NTT_SECONDS + product_count * PRODUCT_SECONDS
        seconds = (
            len(layout.batch_sizes) * step_cost * NTT_SECONDS
            + self.row_bytes / layout.block_bytes * block_seconds
            + self.row_bytes / MEMORY_BYTES_PER_SECOND
        )
        return seconds / self.resources.thread_count + self.spilled_bytes / DISK_BYTES_PER_SECOND
