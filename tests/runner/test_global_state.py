"""Importing and calling the library leaves the state of the caller's process unchanged."""

import pytest

from fairveil.runner.environment import NO_TELEMETRY
from tests.support.commands import TRACE_SOCKETS, assert_only_loopback, run_python
from tests.support.markers import UNSHARE, requires_namespaces

GET_STATE = """
import gc, logging, os, signal, sys, warnings

def get_state():
    import matplotlib, numpy, torch
    return {
        "environment": dict(os.environ),
        "collector": (gc.get_threshold(), gc.isenabled()),
        "path": (list(sys.path), os.getcwd()),
        "handlers": (*map(signal.getsignal, [signal.SIGTERM, signal.SIGINT]), sys.excepthook),
        "logging": (list(logging.root.handlers), logging.root.level),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "torch": (torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled()),
        "numpy": numpy.random.get_state()[1].tolist(),
    }

def assert_state(expected):
    for name, value in get_state().items():
        if isinstance(value, dict):  # name the keys, since the environment's values may be secret
            old = expected[name]
            changed = [key for key in value | old if value.get(key) != old.get(key)]
            assert not changed, (name, changed)
        assert value == expected[name], (name, value, expected[name])
"""
RUN_STUDY = """
import fairveil
from fairveil.tasks.datasets.synthetic import generate_applicants

table = generate_applicants(600)
study = {"data": {"target": "approved", "sensitive": "group"}, "repeats": 2}
study["method"] = {"kind": "encrypted", "epochs": 2}
"""
# The libraries' own imports set variables, so they come before the state is taken.
LIBRARIES = "import mlflow, numba, ray.tune, sklearn, timm, torch._dynamo, triton\n"


def test_importing_the_package_loads_no_library(tmp_path):
    script = "import sys, fairveil\nprint({'numpy', 'torch', 'ray', 'mlflow'} & set(sys.modules))"
    assert run_python(tmp_path, script) == "set()\n"


def test_importing_every_module_and_fitting_changes_no_global_state(tmp_path):
    script = """
before = get_state()
import importlib, pkgutil, fairveil
for module in pkgutil.walk_packages(fairveil.__path__, "fairveil."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
from fairveil import *
table = fairveil.tasks.datasets.synthetic.generate_applicants(3000)
model = LAFTRClassifier(epsilon=8, epochs=2, random_state=0)
model.fit(table.iloc[:, :6], table["approved"], sensitive_features=table["group"])
assert_state(before)
print(len(before), {"runner", "tasks", "models"} & set(sys.modules))
"""
    assert run_python(tmp_path, GET_STATE + LIBRARIES + script) == "8 set()\n"


@pytest.mark.ray
@pytest.mark.slow
def test_run_restores_the_process_and_contacts_nobody(tmp_path, monkeypatch):
    for name in NO_TELEMETRY:
        if TRACE_SOCKETS:  # the traced process has no route to any other host
            monkeypatch.delenv(name)
    script = """
import ray, numba, polars, sklearn, torch._dynamo
before = get_state()
print(len(fairveil.run(table, study, out="out")), ray.is_initialized())
assert_state(before)
"""
    assert run_python(tmp_path, GET_STATE + RUN_STUDY + script, prefix=TRACE_SOCKETS).endswith(
        "2 False\n"
    )
    assert_only_loopback(tmp_path)


@requires_namespaces
@pytest.mark.ray
@pytest.mark.slow
def test_users_ray_is_used_and_left_running(tmp_path):
    script = """
import os, pathlib, time, ray

os.environ["HOME"] = os.getcwd()
pathlib.Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
ray.init(num_cpus=2, include_dashboard=False)
job = ray.get_runtime_context().get_job_id()
assert len(fairveil.run(table, study, out="out")) == 2
assert ray.get(ray.remote(lambda: 1).remote()) == 1
assert ray.get_runtime_context().get_job_id() == job
deadline = time.monotonic() + 30
total = ray.cluster_resources()  # trials hold CPUs, and gradient workers hold memory
while any(ray.available_resources().get(key) != total[key] for key in ("CPU", "memory")):
    assert time.monotonic() < deadline
    time.sleep(0.2)
print("released")
"""
    prefix = [
        *UNSHARE,
        "sh",
        "-c",
        'ip link set lo up && RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 "$@"',
        "sh",
    ]
    assert "released" in run_python(tmp_path, RUN_STUDY + script, prefix=prefix)
