"""Count the GPUs that a node's PyTorch can use.

Ray counts every GPU that the driver reports, also under a CPU build of PyTorch or an old driver.
"""

import os
from functools import cache
from typing import Any, NamedTuple

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class GpuSupport(NamedTuple):
    gpu_count: int = 0
    can_compile: bool = True  # whether Triton can compile its kernels


def probe_local_gpus() -> GpuSupport:
    """Return this machine's GPU support, without needing Ray to be started.

    PyTorch is not imported on a machine without a GPU.
    """
    has_gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    return _probe_with_pytorch() if has_gpus else GpuSupport()


def probe_node_gpus(node: dict[str, Any]) -> GpuSupport:
    """Return the GPU support of `node`, which is an entry of `ray.nodes()`."""
    declared_count = int(node["Resources"].get("GPU", 0))
    support = _probe_node(node["NodeID"]) if declared_count else GpuSupport()
    return support._replace(gpu_count=declared_count) if support.gpu_count else support


@cache
def _probe_node(node_id: str) -> GpuSupport:
    # The task requests no GPU, as actors may hold them all, and its process is not reused.
    task = ray.remote(num_cpus=0, max_calls=1)(_probe_all_gpus)
    affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.get(task.options(scheduling_strategy=affinity).remote())


def _probe_all_gpus() -> GpuSupport:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray may hide GPUs from a task that requests none
    return _probe_with_pytorch()


def _probe_with_pytorch() -> GpuSupport:
    import torch

    from fairveil.core.system.devices import can_compile_for_gpu

    if not torch.cuda.is_available():
        return GpuSupport()
    return GpuSupport(torch.cuda.device_count(), can_compile_for_gpu())
