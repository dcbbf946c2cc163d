"""The directory of the feature cache: its location, its size limit, and eviction.

An entry's modification time is the time of its last use. A process that needs entries lists them
in a reservation, which is a locked temporary file, and no process evicts a reserved entry.
"""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import (
    PRIVATE_MODE,
    open_temporary_file,
    remove_abandoned_files,
    remove_if_unlocked,
)

LIMIT_VARIABLE = "FAIRVEIL_CACHE_GB"
DEFAULT_LIMIT_GB = 40  # all of FairFace takes 37 GB with the default backbone
# Eviction leaves this fraction of the limit free. A process may add that much before it scans the
# cache again, so that predicting one image at a time does not scan it for each image.
_HEADROOM_FRACTION = 0.01
_RESERVATIONS_DIRECTORY = "reservations"
_headroom_bytes: dict[tuple[Path, float], float] = {}  # by the cache's root and limit


class CacheEntry(NamedTuple):
    last_use_ns: int
    name: str  # the path relative to the cache's root
    size_bytes: int


def get_cache_root() -> Path:
    """Return the default directory of the cache, which may not exist."""
    return user_cache_path("fairveil") / "features"


def get_limit_bytes() -> float:
    """Return the cache's size limit, or raise `UserError` if `FAIRVEIL_CACHE_GB` is invalid."""
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(
        f"{LIMIT_VARIABLE} is {text!r}. Set it to the feature cache's size limit in gigabytes, "
        f"a number of 0 or more such as {DEFAULT_LIMIT_GB}."
    )


def list_entries(root: Path) -> list[CacheEntry]:
    """Return the entries under `root`, and remove the temporary files of killed writers."""
    entries = []
    for directory in root.glob("v[0-9]*/*/??/"):
        prefix = directory.relative_to(root).as_posix()
        with suppress(FileNotFoundError):  # the user has deleted the directory
            for file in list(os.scandir(directory)):
                if file.name.endswith(".partial"):
                    remove_if_unlocked(Path(file))
                    continue
                with suppress(FileNotFoundError):  # another process has evicted the entry
                    status = file.stat()
                    name = f"{prefix}/{file.name}"
                    entries.append(CacheEntry(status.st_mtime_ns, name, status.st_size))
    return entries


@contextmanager
def reserve_entries(root: Path, entry_sizes: Mapping[str, int]) -> Iterator[None]:
    """Protect entries from eviction, and evict others to make room for those that are missing.

    `entry_sizes` maps each entry's name to its size in bytes. Reserved entries may exceed the
    limit, and the excess is then evicted on exit. A read-only cache is used as it is.
    """
    limit_bytes = get_limit_bytes()
    with ExitStack() as stack:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / _RESERVATIONS_DIRECTORY).mkdir(exist_ok=True)
            with _get_lock(root):
                stack.callback(_evict_excess, root, limit_bytes)
                file = stack.enter_context(
                    open_temporary_file(root / _RESERVATIONS_DIRECTORY, PRIVATE_MODE)
                )
                file.write(json.dumps(entry_sizes).encode())
                file.flush()
                _enforce_limit(root, limit_bytes, _touch_entries(root, entry_sizes))
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES):
                raise create_write_error(root, error) from error
        yield


def clear_cache(root: Path) -> None:
    """Remove every entry under `root` that no running process has reserved."""
    if root.is_dir():
        with _get_lock(root):
            _evict_entries(root, 0)


def create_write_error(root: Path, error: OSError) -> UserError:
    """Return the error that tells the user why the cache at `root` cannot be written."""
    return UserError(
        f"The feature cache {root} cannot be written ({error.strerror}). Free some space, lower "
        f"{LIMIT_VARIABLE}, or point XDG_CACHE_HOME at another directory. The features that "
        "were computed are kept."
    )


def _get_lock(root: Path) -> FileLock:
    # The lock is reentrant, because garbage collection can end a reservation at any moment.
    return FileLock(root / ".lock", is_singleton=True)


def _touch_entries(root: Path, entry_sizes: Mapping[str, int]) -> int:
    """Record a use of the entries that exist, and return the total size of the others."""
    missing_bytes = 0
    for name, size_bytes in entry_sizes.items():
        try:
            os.utime(os.path.join(root, name))
        except FileNotFoundError:
            missing_bytes += size_bytes
    return missing_bytes


def _enforce_limit(root: Path, limit_bytes: float, added_bytes: int) -> None:
    """Evict entries, unless `added_bytes` fits in the headroom that the last eviction left."""
    headroom_bytes = _headroom_bytes.get((root, limit_bytes), -1) - added_bytes
    if headroom_bytes < 0:
        with _get_lock(root):
            total_bytes = _evict_entries(root, limit_bytes * (1 - _HEADROOM_FRACTION))
        headroom_bytes = min(limit_bytes - total_bytes, limit_bytes * _HEADROOM_FRACTION)
    _headroom_bytes[root, limit_bytes] = headroom_bytes


def _evict_excess(root: Path, limit_bytes: float) -> None:
    """Enforce the limit after a reservation has ended. A failure does not fail the study."""
    with suppress(OSError):
        _enforce_limit(root, limit_bytes, 0)


def _evict_entries(root: Path, max_bytes: float) -> int:
    """Remove unreserved entries, least recently used first, until `max_bytes` remain.

    Returns the remaining size, which includes the reserved entries that are not written yet.
    """
    reserved_sizes = _read_reservations(root / _RESERVATIONS_DIRECTORY)
    unreserved = sorted(entry for entry in list_entries(root) if entry.name not in reserved_sizes)
    total_bytes = sum(reserved_sizes.values()) + sum(entry.size_bytes for entry in unreserved)
    for entry in unreserved:
        if total_bytes <= max_bytes:
            break
        (root / entry.name).unlink(missing_ok=True)
        total_bytes -= entry.size_bytes
    return total_bytes


def _read_reservations(directory: Path) -> dict[str, int]:
    """Return the size of each entry that a running process has reserved, by its name."""
    remove_abandoned_files(directory)
    entry_sizes: dict[str, int] = {}
    for path in directory.glob(".*.partial"):
        with suppress(FileNotFoundError, ValueError):  # the reservation has ended, or is incomplete
            entry_sizes |= json.loads(path.read_bytes())
    return entry_sizes
