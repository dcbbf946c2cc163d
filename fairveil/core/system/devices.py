"""The devices and precisions that PyTorch can use on this machine."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import joblib
import torch

MIN_TRITON_CAPABILITY = (8, 0)


def create_autocast(device: torch.device) -> torch.autocast:
    """Return a context that computes in bfloat16 if the processor has it, or else in float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def get_default_device() -> torch.device:
    """Return the CUDA device if this process can use one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def use_all_cores() -> Iterator[None]:
    """Set PyTorch's thread count to the number of cores, and restore it on exit."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(joblib.cpu_count())
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def can_compile_for_gpu() -> bool:
    """Return whether Triton can compile kernels for the current GPU, which must exist.

    Triton builds a launcher for each kernel with a C compiler and Python's headers, and finds the
    driver's library through `ldconfig` or TRITON_LIBCUDA_PATH.
    """
    has_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    finds_driver = "TRITON_LIBCUDA_PATH" in os.environ or Path("/sbin/ldconfig").is_file()
    is_supported = torch.cuda.get_device_capability() >= MIN_TRITON_CAPABILITY
    return all([has_compiler, has_headers, finds_driver, is_supported, find_spec("triton")])
