"""What this machine lets the tests do."""

import shutil
import subprocess

import pytest
import torch

from fairveil.tasks.datasets.source import get_data_directory

HAS_GPU = torch.cuda.is_available()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))]
UNSHARE = ["unshare", "--net", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
HAS_NAMESPACES = (
    all(map(shutil.which, ["unshare", "ip"]))
    and not subprocess.run([*UNSHARE, "true"], capture_output=True).returncode
)


def requires_namespaces(test):
    skip = pytest.mark.skipif(not HAS_NAMESPACES, reason="needs iproute2 and namespaces")
    return pytest.mark.root(skip(test))


def requires_data(name):
    is_present = (get_data_directory() / name).exists()
    return pytest.mark.skipif(not is_present, reason=f"FAIRVEIL_DATA holds no {name}")
