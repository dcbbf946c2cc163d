"""A study with a small /dev/shm, a read-only installation and a read-only home."""

import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.support.commands import ROOT, write_loans
from tests.support.markers import UNSHARE, requires_namespaces

SCRIPT = """
ip link set lo up
mount -t tmpfs -o size=64m tmpfs /dev/shm
for directory in installed home; do mount --bind -o ro $directory $directory; done
export HOME=$PWD/home XDG_CACHE_HOME=$PWD/home/cache PYTHONPATH=$PWD/installed
strace -f --seccomp-bpf -qq -e trace=openat -e status=successful -o opened.log \\
    "$0" -m fairveil run study.yaml --out out
"""


@requires_namespaces
@pytest.mark.ray
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_two_workers_need_no_named_scratch_file_and_no_kernel_cache(tmp_path):
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "fairveil", tmp_path / "installed/fairveil", ignore=no_caches)
    (tmp_path / "home").mkdir()
    write_loans(tmp_path, "method: {kind: encrypted, workers: 2, epochs: 2, batch_size: 600}")
    command = [*UNSHARE, "sh", "-ec", SCRIPT, sys.executable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert pd.read_csv(tmp_path / "out/results.csv")["accuracy"].item() > 0.75

    opened = (tmp_path / "opened.log").read_text()
    assert f"{tmp_path}/installed/fairveil/models/ckks/backends/cpu_kernels.py" in opened
    created = set(re.findall(r'openat\(\w+, "([^"]+)", [^)]*O_CREAT', opened))
    assert any(path.startswith("/proc/") for path in created)  # SEAL's unnamed files
    assert not [path for path in created if path.endswith((".nbi", ".nbc", ".rows", ".key"))]
    assert not [p for p in created if p.startswith("/dev/shm/") and not re.search("plasma|sem", p)]
