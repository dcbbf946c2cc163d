"""Scratch files that have a path but no directory entry, so nothing outlasts their process."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_MFD_CLOEXEC = 1


@contextmanager
def open_scratch_path(*, in_memory: bool) -> Iterator[Path]:
    """Yield the path of an empty file, valid for this user's processes on this machine.

    The file is in anonymous memory, or else on the file system of TMPDIR. Only Linux can name
    such a file, so on other systems it is a private named file in TMPDIR.
    """
    if sys.platform != "linux":
        with tempfile.NamedTemporaryFile() as named:
            yield Path(named.name)
        return
    with _open_memory_file() if in_memory else tempfile.TemporaryFile() as file:
        yield Path("/proc/self").resolve() / "fd" / str(file.fileno())


def _open_memory_file() -> IO[bytes]:
    # The interpreters that uv installs are built without os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"fairveil", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), "memfd_create")
    return open(descriptor, "rb")
