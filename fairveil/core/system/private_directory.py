"""Temporary directories that only their user can open. A later run removes abandoned ones."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _MARKER = "fairveil-", ".owner"
_MIN_STALE_SECONDS = 1  # the time that a process gets to lock the marker that it has created


@contextmanager
def open_private_directory(parent: Path) -> Iterator[Path]:
    """Yield a new private directory in `parent`, and remove it on exit.

    First remove this user's directories in `parent` whose process was killed. Such a directory's
    marker file is no longer locked.
    """
    for marker in parent.glob(f"{_PREFIX}????????/{_MARKER}"):
        with suppress(OSError), marker.open() as file:
            status = marker.parent.lstat()
            if (
                status.st_uid == os.getuid()
                and time.time() - marker.stat().st_mtime > _MIN_STALE_SECONDS
            ):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(marker.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        Path(name, _MARKER).open("w") as file,
    ):
        fcntl.flock(file, fcntl.LOCK_EX)
        yield Path(name)
