"""Validate `method.device` against the cluster, and choose the device of shared image work."""

from collections.abc import Sequence

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.runner.config.configurations import Configuration


def validate_devices(configurations: Sequence[Configuration], available: ComputeResources) -> None:
    """Reject `device: cuda` before any data is read, if no node has a GPU."""
    if not available.core_count:
        raise UserError("the Ray cluster has no CPUs, so no trial could start.")
    # A cluster that belongs to someone else reports its own GPUs when it is contacted.
    if any(
        configuration.method.config.device == "cuda" and not configuration.data.cluster
        for configuration in configurations
    ):
        require_gpu(available.gpu_count, "there is no GPU that PyTorch can use")


def select_backbone_device(
    configurations: Sequence[Configuration], available: ComputeResources
) -> str:
    """Return the device for feature extraction and pretraining, which run on this node."""
    is_allowed = any(
        configuration.method.config.device != "cpu" for configuration in configurations
    )
    return "cuda" if is_allowed and available.local_gpu_count else "cpu"


def require_gpu(gpu_count: int, problem: str) -> None:
    """Raise `UserError` if `gpu_count` is 0. `problem` explains that in the message."""
    if not gpu_count:
        raise UserError(f"method.device is cuda, but {problem}. Set it to auto or cpu.")
