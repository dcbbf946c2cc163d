"""The CPU backend: Numba kernels on NumPy arrays, over a pool of threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod
from operator import call

import numpy as np
import pyarrow

from fairveil.models.ckks import ring
from fairveil.models.ckks.backends import cpu_kernels as kernels
from fairveil.models.ckks.parameters import DEGREE
from fairveil.models.kernels.simd import LANE_COUNT

TILE_CACHE_BYTES = 640 * 2**10  # for the packed operands of a matrix product
MAX_TILE_LENGTH = 512
MAX_POOLED_BYTES = 64 * 2**20


class CpuBackend:
    """Implements `Backend`."""

    task_size = 4
    shard_size = 8

    def __init__(self, thread_count: int, row_memory_bytes: int) -> None:
        self.row_memory_bytes = row_memory_bytes
        self._thread_count = thread_count
        self._threads = ThreadPoolExecutor(thread_count)

    def allocate(self, shape: Sequence[int]) -> np.ndarray:
        """Aligned to cache lines.

        Faulting in a polynomial's pages costs as much as its NTT, so small arrays come from Arrow's
        pool, which reuses them. NumPy gives large arrays huge pages, and frees them at once.
        """
        size = prod(shape)
        if 8 * size < MAX_POOLED_BYTES:
            return np.ndarray(shape, float, pyarrow.allocate_buffer(8 * size))
        padded = np.empty(size + LANE_COUNT)
        return padded[-padded.ctypes.data // 8 % LANE_COUNT :][:size].reshape(shape)

    def upload(self, values: np.ndarray) -> np.ndarray:
        return values

    def download(self, values: np.ndarray) -> np.ndarray:
        return values

    def run_tasks(self, tasks: Sequence[Callable[[], None]]) -> None:
        is_parallel = min(len(tasks), self._thread_count) > 1
        list(self._threads.map(call, tasks) if is_parallel else map(call, tasks))

    def inverse_ntt(self, values: np.ndarray, first_prime: int, *, centered: bool) -> np.ndarray:
        out = self.allocate(values.shape)
        kernels.inverse_ntt(values, out, ring.get_inverse_twiddles(), first_prime, centered)
        return out

    def multiply_key(self, digits: np.ndarray, values: np.ndarray, key: np.ndarray) -> np.ndarray:
        count, level, _ = digits.shape
        out, scratch = self.allocate((count, 2, level + 1, DEGREE)), self.allocate((level, DEGREE))
        kernels.multiply_key(digits, values, key, out, ring.get_forward_twiddles(), scratch)
        return out

    def divide_exactly(
        self,
        values: np.ndarray,
        remainders: np.ndarray,
        divisor_index: int,
        addend: np.ndarray,
        out: np.ndarray,
    ) -> None:
        inverses, twiddles = ring.get_prime_inverses()[divisor_index], ring.get_forward_twiddles()
        scratch = self.allocate((1, DEGREE))
        kernels.divide_exactly(values, remainders, inverses, addend, out, twiddles, scratch)

    def multiply_matrices(
        self, left: np.ndarray, right: np.ndarray, out: np.ndarray, *, accumulate: bool
    ) -> None:
        if right.shape[1] > left.shape[1]:  # all of `right` must fit the cache
            left, right, out = right, left, out.swapaxes(1, 2)
        _, column_count, term_count, *_ = right.shape
        fitting_length = TILE_CACHE_BYTES // (16 * term_count * (column_count + 1))
        tile_length = min(MAX_TILE_LENGTH, 2 ** max(3, fitting_length.bit_length() - 1))

        def multiply_range(start: int) -> None:
            # One vector of padding keeps a tile's rows out of the same cache set.
            shape = column_count + 1, tile_length // LANE_COUNT, (2 * term_count + 1) * LANE_COUNT
            tiles, stop = self.allocate(shape), start + MAX_TILE_LENGTH
            kernels.multiply_matrices(left, right, out, accumulate, tiles, start, stop)

        self.run_tasks([partial(multiply_range, i) for i in range(0, DEGREE, MAX_TILE_LENGTH)])

    def combine(
        self,
        left: np.ndarray,
        left_factor: np.ndarray,
        right: np.ndarray,
        right_factor: np.ndarray,
        out: np.ndarray,
    ) -> None:
        kernels.combine(left, left_factor, right, right_factor, out)

    def permute(self, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        out = self.allocate(values.shape)
        kernels.permute(values, indices, out)
        return out
