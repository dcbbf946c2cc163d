"""The GPU backend: Triton kernels on PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairveil.models.ckks import ring
from fairveil.models.ckks.backends import cuda_kernels as kernels
from fairveil.models.ckks.backends.base import TILE_COUNT
from fairveil.models.ckks.parameters import DEGREE

# For the kernels that hold a whole polynomial, and for those that hold a tile of one.
POLYNOMIAL_OPTIONS = {"num_warps": 16, "enable_fp_fusion": False}
TILE_OPTIONS = {"num_warps": 2, "enable_fp_fusion": False, "tile_count": 1}
ROW_MEMORY_FRACTION = 0.5  # the rest is for intermediate results, and for a streamed shard
PASS_BYTES = 2**26  # of the memory that is left, for each block of a forward pass
MAX_SHARD_SIZE = 128


class CudaBackend:
    """The `Backend` of a GPU. With TRITON_INTERPRET=1, `device` may be the CPU."""

    thread_count = 1
    task_size = 4096

    def __init__(self, device: str = "cuda") -> None:
        self._device = torch.device(device)
        free_bytes = torch.cuda.mem_get_info()[0] if device == "cuda" else 2**30
        self.row_memory_bytes = int(ROW_MEMORY_FRACTION * free_bytes)
        fitting_count = (free_bytes - self.row_memory_bytes) // PASS_BYTES
        self.pass_size = self.shard_size = max(1, min(MAX_SHARD_SIZE, fitting_count))
        self._moduli = self.upload(np.stack([ring.MODULI, 1 / ring.MODULI]))
        self._forward_twiddles = self.upload(ring.get_forward_twiddles())
        self._inverse_twiddles = self.upload(ring.get_inverse_twiddles())
        # Triton compiles a kernel again for each alignment of its pointers, so no row is a view.
        self._prime_inverses = list(map(self.upload, ring.get_prime_inverses()))

    def allocate(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(tuple(shape), dtype=torch.float64, device=self._device)

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    upload_key = upload

    def download(self, values: Tensor) -> np.ndarray:
        return values.cpu().numpy()

    def run_tasks(self, tasks: Sequence[Callable[[], None]]) -> None:
        for task in tasks:
            task()

    def inverse_ntt(self, values: Tensor, first_prime: int, *, centered: bool) -> Tensor:
        out = self.allocate(values.shape)
        kernels.inverse_ntt[out.shape[:3]](
            *_add_strides(values, out),
            *(self._inverse_twiddles, self._moduli, first_prime, centered),
            **POLYNOMIAL_OPTIONS,
        )
        return out

    def multiply_key(
        self, digits: Tensor, values: Tensor, key: Tensor, out: Tensor, addend_count: int
    ) -> None:
        count, level, _ = digits.shape
        lifted = self.allocate((count, level, level + 1, DEGREE))
        kernels.lift_digits[lifted.shape[:3]](
            *_add_strides(digits, values, lifted),
            *(self._forward_twiddles, self._moduli),
            **POLYNOMIAL_OPTIONS,
        )
        kernels.multiply_key[count, _count_programs(), level + 1](
            *_add_strides(lifted, key, out), self._moduli, addend_count, **TILE_OPTIONS
        )

    def divide_exactly(
        self, values: Tensor, remainders: Tensor, divisor_index: int, addend: Tensor, out: Tensor
    ) -> None:
        inverses, addend_count = self._prime_inverses[divisor_index], addend.shape[1]
        kernels.divide_exactly[out.shape[:3]](
            *_add_strides(values, remainders, addend, out),
            *(self._forward_twiddles, self._moduli, inverses, addend_count),
            **POLYNOMIAL_OPTIONS,
        )

    def multiply_matrices(
        self, left: Tensor, right: Tensor, out: Tensor, *, accumulate: bool
    ) -> None:
        group_count, row_count, column_count, _, level, *_ = out.shape
        kernels.multiply_matrices[group_count * row_count * column_count, _count_programs(), level](
            *_add_strides(left, right, out),
            *(self._moduli, row_count, column_count, left.shape[2], int(accumulate)),
            **TILE_OPTIONS,
        )

    def multiply_shifted(self, left: Tensor, right: Tensor, shift: int, out: Tensor) -> None:
        column_count, row_count, _, level, _ = out.shape
        kernels.multiply_shifted[row_count * column_count, _count_programs(), level](
            *_add_strides(left, right, out),
            *(self._moduli, column_count, len(right), shift),
            **TILE_OPTIONS,
        )

    def combine(
        self, left: Tensor, left_factor: Tensor, right: Tensor, right_factor: Tensor, out: Tensor
    ) -> None:
        kernels.combine[out.shape[:3]](
            *_add_strides(left, right, out),
            *(left_factor, right_factor, self._moduli),
            **POLYNOMIAL_OPTIONS,
        )

    def permute(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.index_select(-1, indices)


def _add_strides(*arrays: Tensor) -> list[Any]:
    return [argument for array in arrays for argument in (array, array.stride()[:-1])]


def _count_programs() -> int:
    """Count the programs that share a polynomial, each of which takes `tile_count` tiles."""
    return TILE_COUNT // TILE_OPTIONS["tile_count"]
