"""The cores, memory and GPUs of a machine or a cluster. This module imports no library."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class ComputeResources:
    core_count: int
    memory_bytes: int
    disk_bytes: int = sys.maxsize  # the free space in this machine's temporary directory
    # The core count of each node that has cores. It is empty without a cluster.
    node_core_counts: tuple[int, ...] = ()
    gpu_count: int = 0  # the total over all nodes
    local_gpu_count: int = 0  # the GPUs on the node of this process
    can_compile_for_gpus: bool = True  # whether Triton works on every node that has a GPU
