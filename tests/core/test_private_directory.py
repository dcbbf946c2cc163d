import os
import signal
import subprocess
import sys

from fairveil.core.system.private_directory import open_private_directory

SCRIPT = """
import os, pathlib, signal, sys
from fairveil.core.system.private_directory import open_private_directory
with open_private_directory(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_only_a_killed_process_loses_its_directory(tmp_path):
    (tmp_path / "fairveil-mystudy1").mkdir()
    with open_private_directory(tmp_path) as live:
        assert live.stat().st_mode & 0o777 == 0o700
        assert (
            subprocess.run([sys.executable, "-c", SCRIPT, tmp_path]).returncode == -signal.SIGKILL
        )
        markers = list(tmp_path.glob("*/.owner"))
        assert len(markers) == 2
        for marker in markers:
            os.utime(marker, (0, 0))
        with open_private_directory(tmp_path) as later:
            assert set(tmp_path.iterdir()) == {live, later, tmp_path / "fairveil-mystudy1"}
