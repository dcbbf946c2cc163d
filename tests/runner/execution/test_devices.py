"""How a study's work is planned on the cores and GPUs that its nodes have."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.planning import WorkerRequest, plan_sharding, validate_resources
from fairveil.runner.backends.channel import ShardingRequest
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.devices import select_backbone_device
from tests.support.commands import run_fairveil, write_loans
from tests.support.markers import HAS_GPU, UNSHARE, requires_namespaces
from tests.support.planning import plan_groups

MEMORY = 2**36
WORKSTATION = ComputeResources(8, MEMORY, gpu_count=1, local_gpu_count=1)
GPU_CLUSTER_WITH_CPU_HEAD = ComputeResources(36, MEMORY, node_core_counts=(4, 16, 16), gpu_count=2)


def create_plan(row_count, capacity, width=33, epoch_count=20, **settings):
    layout = Layout(width, 2, (row_count,))
    return plan_sharding(layout, capacity, WorkerRequest(epoch_count, **settings))


def describe_plan(plan):
    return plan.resources.device, plan.worker_count, plan.resources.thread_count


@pytest.mark.parametrize(
    ("row_count", "capacity", "settings", "expected"),
    [
        (10**6, ComputeResources(2, MEMORY), {}, ("cpu", 1, 2)),
        (10**6, ComputeResources(2, MEMORY), {"workers": 2}, ("cpu", 2, 1)),
        (10**6, ComputeResources(32, MEMORY), {}, ("cpu", 4, 8)),
        (1000, ComputeResources(32, MEMORY), {}, ("cpu", 1, 8)),
        (1000, WORKSTATION, {}, ("cpu", 1, 8)),
        (1000, WORKSTATION, {"device": "cuda"}, ("cuda", 1, 1)),
        (10**6, WORKSTATION, {}, ("cuda", 1, 1)),
        (10**6, WORKSTATION, {"epoch_count": 0}, ("cpu", 1, 8)),
        (10**6, WORKSTATION, {"device": "cpu"}, ("cpu", 1, 8)),
        (10**6, replace(WORKSTATION, can_compile_for_gpus=False), {}, ("cpu", 1, 8)),
        (10**6, WORKSTATION, {"workers": 4}, ("cpu", 4, 1)),
        (10**7, GPU_CLUSTER_WITH_CPU_HEAD, {}, ("cuda", 2, 1)),
        (10**6, GPU_CLUSTER_WITH_CPU_HEAD, {"device": "cpu"}, ("cpu", 9, 4)),
    ],
)
def test_device_worker_count_and_thread_count(row_count, capacity, settings, expected):
    assert describe_plan(create_plan(row_count, capacity, **settings)) == expected


def test_more_cuda_workers_than_gpus_are_rejected():
    with pytest.raises(UserError, match=r"1 GPU\(s\) for 2 worker"):
        create_plan(10**6, WORKSTATION, device="cuda", workers=2)


def test_plan_from_another_party_is_validated():
    valid = ShardingRequest(
        fingerprint="", plan=create_plan(10**5, WORKSTATION, device="cpu")
    ).model_dump_json()
    for field, value in [("worker_count", 0), ("thread_count", -1), ("view_count", 3)]:
        with pytest.raises(ValueError, match=field):
            ShardingRequest.model_validate_json(
                re.sub(rf'"{field}":\d+', f'"{field}":{value}', valid)
            )
    with pytest.raises(UserError, match="there are 8"):
        validate_resources(
            create_plan(10**6, ComputeResources(64, MEMORY)), WORKSTATION, spools_rows=False
        )


@given(st.integers(1, 10**6), st.integers(2, 301))
def test_worker_memory_is_bounded_for_any_row_count(row_count, width):
    chosen = create_plan(row_count, ComputeResources(2, MEMORY), width)
    assert chosen.row_bytes - chosen.spilled_bytes <= 1.5 * 2**30
    assert chosen.working_bytes <= 2 * 2**30


@pytest.fixture
def study_path(tmp_path):
    return write_loans(tmp_path, "method: {kind: laftr}", row_count=30_000) / "study.yaml"


def get_trial_devices(study_path, capacity, *overrides):
    groups = plan_groups(load_study(study_path, overrides), capacity)
    return {
        p.trial.configuration.method.kind: group.device for group in groups for p in group.pending
    }


def test_laftr_takes_a_gpu_only_for_large_batches(study_path):
    assert get_trial_devices(study_path, WORKSTATION) == {"laftr": "cpu"}
    assert get_trial_devices(study_path, WORKSTATION, "method.device=cuda") == {"laftr": "cuda"}
    assert get_trial_devices(study_path, WORKSTATION, "method.batch_size=full") == {"laftr": "cuda"}


def test_driver_node_trials_request_no_gpu_that_their_node_lacks(study_path):
    capacity, full = GPU_CLUSTER_WITH_CPU_HEAD, "method.batch_size=full"
    with_encryption = "grid.method.kind=[laftr, encrypted]"
    assert get_trial_devices(study_path, capacity, full) == {"laftr": "cuda"}
    assert set(get_trial_devices(study_path, capacity, full, with_encryption).values()) == {"cpu"}
    assert select_backbone_device(load_study(study_path).configurations, capacity) == "cpu"
    with pytest.raises(UserError, match="stay on a node that has no GPU"):
        get_trial_devices(study_path, capacity, "method.device=cuda", with_encryption)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
@pytest.mark.parametrize("kind", ["encrypted", "laftr"])
def test_cuda_without_a_gpu_is_rejected_before_the_data_is_read(tmp_path, kind):
    write_loans(tmp_path, f"method: {{kind: {kind}, device: cuda}}")
    (tmp_path / "loans.csv").unlink()
    result = run_fairveil(tmp_path, "run", "study.yaml")
    assert result.returncode == 2
    assert "method.device is cuda, but there is no GPU" in result.stderr


# Ray's GPUs are logical, so a node can declare one that it lacks. The actor then fails to reach
# the CUDA driver, which shows that it was scheduled there with the GPU that it requested.
ON_A_CLUSTER_WITH_A_CPU_HEAD = """
import json, os, pathlib
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
pathlib.Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
import ray
from ray.cluster_utils import Cluster
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.planning import WorkerRequest, plan_sharding
from fairveil.models.ckks.public_keys import EvaluationKeys
from fairveil.runner.backends.actors import WorkersLostError, open_actor_pool
from fairveil.runner.cluster import gpus
from fairveil.runner.cluster.session import RaySession
from fairveil.tasks.io.container import spool_parts
from fairveil.tasks.io.stored_blocks import StoredBlock
from fairveil.models.ckks.public_keys import PublicKey

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=2, num_gpus=1)
os.environ["RAY_ADDRESS"] = cluster.address
session = RaySession()
assert session.get_resources().gpu_count == 0  # PyTorch cannot use it
gpus._probe_node = lambda node_id: gpus.GpuSupport(1)
available = session.get_resources()
plan = plan_sharding(Layout(3, 2, (9,)), available, WorkerRequest(1, device="cuda"))
keys = EvaluationKeys(b"", b"")
try:
    with spool_parts([b""]) as parts:
        with open_actor_pool(plan, keys, [StoredBlock(*parts)]) as pool:
            pool.get_memory_bytes()
except WorkersLostError as error:
    (actor,) = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, None)
    actor = ray.core.generated.gcs_pb2.ActorTableData.FromString(actor)
    print(json.dumps([vars(available), actor.required_resources["GPU"], str(error)]))
ray.shutdown()
cluster.shutdown()
"""


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
@requires_namespaces
@pytest.mark.ray
@pytest.mark.slow
def test_gpus_are_counted_by_node_and_actors_request_them(tmp_path):
    script = 'ip link set lo up && HOME=$PWD "$0" -c "$1"'
    command = [*UNSHARE, "sh", "-c", script, sys.executable, ON_A_CLUSTER_WITH_A_CPU_HEAD]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    capacity, requested_gpus, message = json.loads(result.stdout.splitlines()[-1])
    assert (capacity["gpu_count"], capacity["local_gpu_count"]) == (1, 0)
    assert sorted(capacity["node_core_counts"]) == [1, 2]
    assert requested_gpus == 1
    assert "NVIDIA driver" in message or "CUDA" in message
