"""The CPU backend: Numba kernels on NumPy arrays, over a pool of threads."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial
from itertools import pairwise
from math import prod

import numpy as np
import pyarrow

from fairveil.models.ckks import ring
from fairveil.models.ckks.backends import cpu_kernels as kernels
from fairveil.models.ckks.backends.base import TILE_COUNT, TILE_LENGTH
from fairveil.models.ckks.parameters import DEGREE
from fairveil.models.kernels.simd import LANE_COUNT

MAX_POOLED_BYTES = 128 * 2**20
_IS_IN_TASK = ContextVar("is_in_task", default=False)


class CpuBackend:
    """The `Backend` of a CPU."""

    task_size = 4
    pass_size = 1
    shard_size = 8

    def __init__(self, thread_count: int, row_memory_bytes: int) -> None:
        self.row_memory_bytes = row_memory_bytes
        self.thread_count = thread_count
        self._threads = ThreadPoolExecutor(thread_count)

    def allocate(self, shape: Sequence[int]) -> np.ndarray:
        """Return an uninitialized array that is aligned to cache lines.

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

    def upload_key(self, key: np.ndarray) -> np.ndarray:
        """Store the key as [prime, vector, digit, polynomial, lane], to read it in order."""
        by_vector = key.reshape(*key.shape[:-1], -1, LANE_COUNT).transpose(2, 3, 0, 1, 4)
        out = self.allocate(by_vector.shape)
        out[...] = by_vector
        return out.reshape(len(out), -1)

    def download(self, values: np.ndarray) -> np.ndarray:
        return values

    def run_tasks(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Run `tasks` on the pool's threads and on this one, which need not be woken first."""
        pending = iter(tasks)
        helper_count = 0 if _IS_IN_TASK.get() else min(len(tasks), self.thread_count) - 1
        if helper_count < 1:
            return _run_pending(pending)

        def run_pending() -> None:
            _IS_IN_TASK.set(True)
            _run_pending(pending)

        helpers = [self._threads.submit(Context().run, run_pending) for _ in range(helper_count)]
        try:
            Context().run(run_pending)
        finally:
            for helper in helpers:
                helper.result()

    def inverse_ntt(self, values: np.ndarray, first_prime: int, *, centered: bool) -> np.ndarray:
        out = self.allocate(values.shape)
        kernels.inverse_ntt(values, out, ring.get_inverse_twiddles(), first_prime, centered)
        return out

    def multiply_key(
        self,
        digits: np.ndarray,
        values: np.ndarray,
        key: np.ndarray,
        out: np.ndarray,
        addend_count: int,
    ) -> None:
        twiddles, scratch = (
            ring.get_forward_twiddles(),
            self.allocate((digits.shape[1], DEGREE + LANE_COUNT)),
        )
        kernels.multiply_key(digits, values, key, out, addend_count, twiddles, scratch)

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
        # One vector of padding keeps the vectors of a tile out of the same cache set.
        shape = column_count + 1, TILE_LENGTH // LANE_COUNT, (2 * term_count + 1) * LANE_COUNT
        self._run_on_tiles(
            lambda *tiles: kernels.multiply_matrices(
                left, right, out, accumulate, self.allocate(shape), *tiles
            )
        )

    def multiply_shifted(
        self, left: np.ndarray, right: np.ndarray, shift: int, out: np.ndarray
    ) -> None:
        shape = 2, len(right), 2, kernels.PACKED_LENGTH
        self._run_on_tiles(
            lambda *tiles: kernels.multiply_shifted(
                left, right, shift, out, *self.allocate(shape), *tiles
            )
        )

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
        out = self.allocate((*values.shape[:-1], len(indices)))
        kernels.permute(values, indices, out)
        return out

    def _run_on_tiles(self, kernel: Callable[[int, int], None]) -> None:
        """Call `kernel` with the start and the stop of each thread's range of tiles."""
        bounds = np.linspace(0, TILE_COUNT, 2 * self.thread_count + 1).astype(int).tolist()
        self.run_tasks([partial(kernel, *pair) for pair in pairwise(bounds)])


def _run_pending(tasks: Iterator[Callable[[], None]]) -> None:
    for task in tasks:
        task()
