"""Read what running processes hold: their memory, and their open files that have no name."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import numpy as np

PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


def list_processes(pid_namespace):
    """Return the /proc directory of each process in the namespace at the path `pid_namespace`."""
    namespace, processes = os.readlink(pid_namespace), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # the process has ended
            if os.readlink(process / "ns/pid") == namespace:
                processes.append(process)
    return processes


def read_private_memory(processes):
    """Yield each run of pages that a process has used in a private, writable mapping."""
    for process in processes:
        with (
            suppress(OSError),
            open(process / "pagemap", "rb", buffering=0) as pagemap,
            open(process / "mem", "rb", buffering=0) as memory,
        ):
            for line in (process / "maps").read_text().splitlines():
                addresses, permissions = line.split()[:2]
                if permissions != "rw-p":
                    continue
                start, end = (int(address, 16) // PAGE_SIZE for address in addresses.split("-"))
                flags = os.pread(pagemap.fileno(), 8 * (end - start), 8 * start)
                is_used = np.frombuffer(flags, np.uint64) >> 62 != 0  # present or swapped
                edges = np.flatnonzero(np.diff(is_used, prepend=False, append=False))
                for first, last in (PAGE_SIZE * (start + edges)).reshape(-1, 2).tolist():
                    with suppress(OSError):  # the process has unmapped the pages
                        yield os.pread(memory.fileno(), last - first, first)


def read_unnamed_files(processes):
    """Yield the written parts of each open, deleted file. Ray's object store is such a file."""
    inodes = set()
    for process in processes:
        for descriptor in process.glob("fd/*"):
            # lseek also raises OSError when it has passed the last written part.
            with suppress(OSError):
                status = descriptor.stat()
                inode = status.st_dev, status.st_ino
                if status.st_nlink or not stat.S_ISREG(status.st_mode) or inode in inodes:
                    continue
                with open(descriptor, "rb", buffering=0) as file:
                    inodes.add(inode)
                    end = 0
                    while True:
                        start = file.seek(end, os.SEEK_DATA)
                        end = file.seek(start, os.SEEK_HOLE)
                        yield os.pread(file.fileno(), end - start, start)
