"""The devices and precisions that PyTorch can use on this machine."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import joblib
import torch

MIN_TRITON_CAPABILITY = (8, 0)


def create_autocast(device: torch.device) -> torch.autocast:
    """A context that computes in bfloat16 where the processor has it, and else in float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def get_default_device() -> torch.device:
    """A GPU where this process sees one, else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def use_all_cores() -> Iterator[None]:
    """For PyTorch's work in a process that otherwise has one thread."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(joblib.cpu_count())
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def can_compile_for_gpu() -> bool:
    """Whether Triton can compile kernels for the current GPU, which must exist."""
    has_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    is_supported = torch.cuda.get_device_capability() >= MIN_TRITON_CAPABILITY
    return has_compiler and is_supported and find_spec("triton") is not None
