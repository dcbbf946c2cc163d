import fcntl
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from fairveil.core.system import atomic
from fairveil.core.system.atomic import remove_abandoned_files, write_atomic

WRITER = """
import sys
from pathlib import Path
from fairveil.core.system.atomic import open_atomic

with open_atomic(Path(sys.argv[1])) as file:
    file.write(b"other process")
    print("writing", flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_writer(path):
    """Yield a process that is writing to `path`, and that finishes when the context ends."""
    command = [sys.executable, "-c", WRITER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"writing\n"
        yield writer


def test_next_write_removes_the_file_of_a_killed_writer(tmp_path):
    write_atomic(tmp_path / "first", b"")
    with start_writer(tmp_path / "killed") as writer:
        writer.send_signal(signal.SIGKILL)
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    write_atomic(tmp_path / "second", b"")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_file_of_a_concurrent_writer_is_kept(tmp_path):
    with start_writer(tmp_path / "shared") as writer:
        write_atomic(tmp_path / "shared", b"this process")
    assert writer.returncode == 0
    assert (tmp_path / "shared").read_bytes() == b"other process"
    assert os.listdir(tmp_path) == ["shared"]


def test_only_names_that_fairveil_generates_are_removed(tmp_path):
    kept_names = [".notes.partial", "0123456789abcdef.partial", ".0123456789abcdef.partial.txt"]
    for name in (*kept_names, ".0123456789abcdef.partial"):
        (tmp_path / name).touch()
    write_atomic(tmp_path / "new", b"")
    assert set(os.listdir(tmp_path)) == {*kept_names, "new"}


def test_write_survives_a_scan_before_its_lock_and_before_its_rename(tmp_path, monkeypatch):
    def scan_before_first_call(module, name):
        function = getattr(module, name)

        def scan_and_call(*arguments):
            monkeypatch.setattr(module, name, function)
            remove_abandoned_files(tmp_path)
            return function(*arguments)

        monkeypatch.setattr(module, name, scan_and_call)

    scan_before_first_call(fcntl, "flock")
    scan_before_first_call(os, "replace")
    write_atomic(tmp_path / "file", b"content")
    assert (tmp_path / "file").read_bytes() == b"content"
    assert os.listdir(tmp_path) == ["file"]


def test_scanned_entries_grow_linearly_with_the_writes(tmp_path, monkeypatch):
    listdir, entry_counts, write_count = os.listdir, [], 2000

    def count_entries(directory):
        entry_counts.append(len(names := listdir(directory)))
        return names

    monkeypatch.setattr(os, "listdir", count_entries)
    for index in range(write_count):
        with atomic.open_atomic(tmp_path / str(index), sync=False):
            pass
    assert 0 < sum(entry_counts) < 100 * write_count  # a scan for each write would list 2 million


def test_error_names_the_file_that_caused_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/output'$"):
        write_atomic(tmp_path / "absent" / "output", b"")
    with pytest.raises(FileNotFoundError, match=r"input'$"), atomic.open_atomic(tmp_path / "out"):
        (tmp_path / "input").read_bytes()
    with pytest.raises(OSError, match=r"^no errno$"), atomic.open_atomic(tmp_path / "out"):
        raise OSError("no errno")
    assert not os.listdir(tmp_path)
