"""The cores, memory and GPUs of a machine or a cluster. It imports no library."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class ComputeResources:
    core_count: int
    memory_bytes: int
    disk_bytes: int = sys.maxsize  # free in this machine's temporary directory
    node_core_counts: tuple[int, ...] = ()  # of each node that has any; empty for one machine
    gpu_count: int = 0  # on all nodes
    local_gpu_count: int = 0  # on the node of this process
    can_compile_for_gpus: bool = True  # whether Triton works on every node that has one
