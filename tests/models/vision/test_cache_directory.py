"""The size limit of the feature cache. Each entry has 1,000 bytes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import open_atomic
from fairveil.models.vision import cache_directory
from fairveil.models.vision.cache_directory import get_cache_root, reserve_entries
from tests.support.commands import invoke_fairveil

PREFIX = "v1/backbone/00"
OTHER_STUDY = f"""
import sys
from fairveil.models.vision.cache_directory import get_cache_root, reserve_entries

with reserve_entries(get_cache_root(), {{"{PREFIX}/" + name: 1000 for name in sys.argv[1]}}):
    print("reserved", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def limit_cache_to_four_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FAIRVEIL_CACHE_GB", "4.5e-6")


@contextmanager
def open_study(names):
    """Reserve an entry for each letter of `names`, and write those that are missing."""
    with reserve_entries(get_cache_root(), {f"{PREFIX}/{name}": 1000 for name in names}):
        (directory := get_cache_root() / PREFIX).mkdir(parents=True, exist_ok=True)
        for path in (directory / name for name in names):
            if not path.exists():
                path.write_bytes(bytes(1000))
        yield


def run_studies(*studies):
    for names in studies:
        with open_study(names):
            pass
        for path in (get_cache_root() / PREFIX).iterdir():  # file times have a coarse resolution
            os.utime(path, (0, path.stat().st_mtime - 1))


@contextmanager
def start_other_study(names):
    command = [sys.executable, "-c", OTHER_STUDY, names]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"reserved\n"
        yield process


def list_names():
    return "".join(sorted(os.listdir(get_cache_root() / PREFIX)))


def test_least_recently_used_entries_are_evicted_before_new_ones_are_written():
    run_studies("a", "b", "c", "d", "a")
    with open_study("ef"):
        assert list_names() == "adef"


def test_study_above_the_limit_keeps_its_entries_until_it_ends():
    run_studies("z")
    with open_study("abcdef"):
        assert list_names() == "abcdef"
    assert len(list_names()) == 4


def test_entries_of_another_process_are_kept_until_it_is_killed():
    run_studies("ab", "cd")
    with start_other_study("ab") as process:
        with open_study("efg"):
            assert list_names() == "abefg"
        assert list_names().startswith("ab")
        process.send_signal(signal.SIGKILL)
    run_studies("wxyz")
    assert list_names() == "wxyz"
    assert not list(get_cache_root().rglob("*.partial"))


def test_lower_limit_applies_to_a_study_that_adds_nothing(monkeypatch):
    run_studies("abcd")
    monkeypatch.setenv("FAIRVEIL_CACHE_GB", "0")
    with open_study("a"):
        assert list_names() == "a"
    assert list_names() == ""


def test_small_additions_do_not_each_scan_the_cache(monkeypatch):
    monkeypatch.setenv("FAIRVEIL_CACHE_GB", "0.001")
    scans = []
    monkeypatch.setattr(cache_directory, "list_entries", lambda root: scans.append(root) or [])
    run_studies(*"abcdefghijklmnopqrstuvwxyz")
    assert len(scans) == 3  # one for each 1% of the limit


def test_abandoned_temporary_files_are_removed_and_active_ones_kept():
    (directory := get_cache_root() / PREFIX).mkdir(parents=True)
    with open_atomic(directory / "a"):
        for name in ("tmpx7_k2q9z.partial", ".0123456789abcdef.partial"):
            (directory / name).touch()
        with open_study(""):
            assert len(os.listdir(directory)) == 1
    assert list_names() == "a"


@pytest.mark.parametrize("value", ["10GB", "-1", "nan"])
def test_invalid_limit_is_named(monkeypatch, value):
    monkeypatch.setenv("FAIRVEIL_CACHE_GB", value)
    with pytest.raises(UserError, match=f"FAIRVEIL_CACHE_GB is '{value}'"):
        run_studies("a")


def test_command_shows_the_size_and_clears_what_no_study_needs(monkeypatch):
    monkeypatch.delenv("FAIRVEIL_CACHE_GB")
    assert "0 image(s): 0 bytes. The limit is 40 GB" in invoke_fairveil("cache", "--clear")
    run_studies("abc")
    assert "3 image(s): 3.0 kB" in invoke_fairveil("cache")
    with start_other_study("b"):
        assert "A running study needs" in invoke_fairveil("cache", "--clear")
        assert list_names() == "b"
    assert "0 image(s)" in invoke_fairveil("cache", "--clear")
    assert list_names() == ""
