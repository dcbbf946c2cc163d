"""Atomic file writes, and the removal of the temporary files that killed processes leave.

A process holds an exclusive `flock` on each of its temporary files. The kernel releases the lock
when the process dies, so a temporary file that is not locked is abandoned.
"""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PRIVATE_MODE = 0o600
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{16}\.partial")
# A directory of n entries is scanned once in n / 64 writes, so n writes take linear time.
_SCANNED_ENTRIES_PER_WRITE = 64
_writes_until_scan: dict[Path, int] = {}


@contextmanager
def open_atomic(
    path: Path, *, mode: int = 0o666, overwrite: bool = True, sync: bool = True
) -> Iterator[BinaryIO]:
    """Yield a temporary file with `mode`, and then rename it to `path`.

    With `sync`, the content reaches the disk before the rename. The first write of a process to a
    directory, and some later ones, also remove the abandoned temporary files there.

    Raises:
        OSError: The write failed. The error names `path`, and not the temporary file.
    """
    try:
        _scan_if_due(path.parent.absolute())
        with open_temporary_file(path.parent, mode) as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            (os.replace if overwrite else os.link)(file.name, path)
    except OSError as error:
        is_about_other_file = error.filename and not _TEMPORARY_NAME.search(str(error.filename))
        if error.errno is None or is_about_other_file:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_atomic(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    """Replace the file at `path` by one with `content`, or leave it unchanged."""
    with open_atomic(path, mode=mode) as file:
        file.write(content)


@contextmanager
def open_temporary_file(directory: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new hidden file in `directory`, which is locked until it is removed on exit."""
    while True:
        path = directory / f".{secrets.token_hex(8)}.partial"
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            try:
                with suppress(OSError):  # without locks, no process can remove the file either
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Another process can remove the empty file between its creation and the lock.
                if path.exists():
                    yield file
                    return
            finally:
                path.unlink(missing_ok=True)


def remove_abandoned_files(directory: Path) -> int:
    """Remove the temporary files in `directory` that no process has locked.

    Returns the number of entries that `directory` had, or 0 if it cannot be listed.
    """
    try:
        names = os.listdir(directory)
    except OSError:
        return 0
    for name in filter(_TEMPORARY_NAME.fullmatch, names):
        remove_if_unlocked(directory / name)
    return len(names)


def remove_if_unlocked(path: Path) -> None:
    """Remove the file at `path`, unless it is locked, was renamed, or belongs to another user."""
    with (
        suppress(OSError),
        open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file,
    ):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()


def _scan_if_due(directory: Path) -> None:
    """Count a write to `directory`, and remove its abandoned files if a scan is due."""
    write_count = _writes_until_scan.pop(directory, 0)
    if not write_count:
        write_count = 1 + remove_abandoned_files(directory) // _SCANNED_ENTRIES_PER_WRITE
    if write_count > 1:
        _writes_until_scan[directory] = write_count - 1
