"""Spread NumPy's and Arrow's work on a large table over the cores. Both release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

THREAD_COUNT = min(8, getattr(os, "process_cpu_count", os.cpu_count)() or 1)  # new in Python 3.13
MIN_ROW_COUNT = 100_000  # with fewer, the threads mostly wait for the GIL


def map_in_threads[Result](
    function: Callable[..., Result], *arguments: Iterable[object], row_count: int
) -> list[Result]:
    """Return `list(map(function, *arguments))`, computed in threads for a large table.

    `row_count` is the table's size. If several calls fail, the first item's exception is raised.
    Each call sees the caller's context variables, which select the wording of error messages.
    """
    if row_count < MIN_ROW_COUNT:
        return list(map(function, *arguments))
    context = copy_context()
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(executor.map(lambda *items: context.copy().run(function, *items), *arguments))
