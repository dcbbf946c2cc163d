"""Compile functions with Numba, and cache them wherever a directory is writable."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_cached[Function: Callable[..., Any]](
    signature: Any, **options: Any
) -> Callable[[Function], Function]:
    """Return a decorator like `numba.njit`, whose compiled function releases the GIL.

    Numba caches beside the source, or else in the user's cache directory. If neither is writable,
    each process compiles the function again.
    """

    def decorate(function: Function) -> Function:
        settings = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
        try:
            return njit(signature, cache=True, **settings)(function)
        except RuntimeError:  # Numba found no directory for the cache
            return njit(signature, **settings)(function)

    return decorate
