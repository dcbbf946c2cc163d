"""How many workers hold the rows, what each may use, and what a step then costs."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Literal, Self

from fairveil.models.ckks.layout import FEATURE_CHUNK_SIZE, VIEW_COUNTS, Layout
from fairveil.models.ckks.parameters import CIPHERTEXT_BYTES

ROW_BYTES_PER_THREAD = 3 * 2**28
GPU_VIEW_BYTES = 4 * 2**30
NTT_SECONDS = 25e-6  # on one core, with its share of the memory traffic


@dataclass(frozen=True)
class WorkerResources:
    """What one worker may use. On a GPU, `row_memory_bytes` guides only the choice of views."""

    device: Literal["cpu", "cuda"] = "cpu"
    thread_count: int = 1
    row_memory_bytes: int = ROW_BYTES_PER_THREAD


@dataclass(frozen=True)
class ShardingPlan:
    """Sizes and times are those of the worker that has the most blocks."""

    layout: Layout
    worker_count: int
    resources: WorkerResources

    def __post_init__(self) -> None:
        resources = self.resources
        if min(self.worker_count, resources.thread_count, resources.row_memory_bytes) < 1:
            raise ValueError("worker_count, thread_count and row_memory_bytes must be positive")

    @classmethod
    def create(cls, layout: Layout, worker_count: int, resources: WorkerResources) -> Self:
        """Choose the fastest view count whose working memory fits, or else the smallest."""
        worker_count = min(worker_count, layout.block_count)
        plans = [cls(replace(layout, view_count=v), worker_count, resources) for v in VIEW_COUNTS]

        def get_cost(plan: Self) -> tuple[int, float]:
            # A block must leave room for another, which is being stored or streamed.
            required_bytes = max(plan.working_bytes, 2 * plan.layout.block_bytes)
            return max(resources.row_memory_bytes, required_bytes), plan.estimate_step_seconds()

        return min(plans, key=get_cost)

    @property
    def row_bytes(self) -> int:
        return ceil(self.layout.block_count / self.worker_count) * self.layout.block_bytes

    @property
    def spilled_bytes(self) -> int:
        return max(0, self.row_bytes - self.resources.row_memory_bytes)

    @property
    def working_bytes(self) -> int:
        """For the rotated weights and the sums, and for a block that is streamed from disk."""
        layout = self.layout
        # Only several blocks need all the features' weights and sums at the same time.
        is_chunked = layout.block_count <= self.worker_count
        feature_count = min(layout.width, FEATURE_CHUNK_SIZE) if is_chunked else layout.width
        streamed_bytes = layout.block_bytes if self.spilled_bytes else 0
        return 7 * layout.column_count * feature_count * CIPHERTEXT_BYTES // 4 + streamed_bytes

    @property
    def memory_bytes(self) -> int:
        return self.row_bytes - self.spilled_bytes + self.working_bytes

    def estimate_step_seconds(self) -> float:
        """On a CPU. Costs are in NTTs: counted for the key switches, and measured for the rest."""
        layout = self.layout
        block_count = ceil(layout.block_count / len(layout.batch_sizes) / self.worker_count)
        view_cost = 60 + layout.width * (4 + 26 * self.spilled_bytes / self.row_bytes)
        block_cost = 1000 + 25 * layout.width + layout.view_count * view_cost
        cost = 60 * layout.width * layout.column_count + block_count * block_cost
        return cost * NTT_SECONDS / self.resources.thread_count
