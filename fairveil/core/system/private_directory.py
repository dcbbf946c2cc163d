"""Temporary directories that only their user can open, and that outlast no later run."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _MARKER = "fairveil-", ".owner"
_MIN_STALE_SECONDS = 1  # between the creation of a marker and its lock


@contextmanager
def open_private_directory(parent: Path) -> Iterator[Path]:
    """It first removes those in `parent` whose process was killed, which released their lock."""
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
