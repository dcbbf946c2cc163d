"""Start Ray on this machine, or join a cluster, and report the resources of its nodes."""

import gc
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

import psutil
import ray
from ray._common.utils import get_system_memory
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from fairveil.core.errors import UserError
from fairveil.core.system.private_directory import open_private_directory
from fairveil.core.system.resources import ComputeResources
from fairveil.runner.cluster.gpus import probe_local_gpus, probe_node_gpus
from fairveil.runner.environment import get_cluster_address, override_environment

_LOGGING_OPTIONS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# A local run has no use for the dashboard's server, the autoscaler or the log forwarder. Together
# they take 0.2 GB and over a second, and `ray.init` has no option to leave them out.
_UNUSED_SERVICES = ["start_api_server", "start_monitor", "start_log_monitor"]
_START_ATTEMPT_COUNT = 3


class RaySession(ExitStack):
    """A connection to Ray that lasts from `start` until the session is closed.

    A Ray instance that was already running is left running.
    """

    def __init__(self) -> None:
        super().__init__()
        self._was_running, self._address = ray.is_initialized(), get_cluster_address()
        self._scratch_directory: Path | None = None
        if ray.util.client.ray.is_connected() or "://" in (self._address or ""):
            raise UserError(
                "Ray Client (a ray:// address) would send keys and rows through the cluster's "
                "server. Run on the head with RAY_ADDRESS=auto, or unset RAY_ADDRESS to run here."
            )

    @property
    def is_local(self) -> bool:
        """Whether this session starts its own Ray instance."""
        return not (self._was_running or self._address)

    def start(self) -> Path:
        """Start or join Ray if necessary, and return the session's private scratch directory."""
        if not self._scratch_directory:
            parent = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
            directory = self.enter_context(open_private_directory(parent))
            if not self._was_running:
                self._restore_process_on_exit()
                if self._address:
                    self._join_cluster(directory)
                else:
                    self._start_local(directory)
            self._scratch_directory = directory
        return self._scratch_directory

    def get_resources(self) -> ComputeResources:
        """Return the resources of the cluster, or of this machine within its container's limits."""
        disk_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        if self.is_local:
            gpu_count, can_compile = probe_local_gpus()
            return ComputeResources(
                core_count=int(get_num_cpus()),
                memory_bytes=get_system_memory(),
                disk_bytes=disk_bytes,
                node_core_counts=(),
                gpu_count=gpu_count,
                local_gpu_count=gpu_count,
                can_compile_for_gpus=can_compile,
            )
        nodes = self._list_nodes()
        core_counts = [int(node["Resources"].get("CPU", 0)) for node in nodes]
        gpus = {node["NodeID"]: probe_node_gpus(node) for node in nodes}
        return ComputeResources(
            core_count=sum(core_counts),
            memory_bytes=sum(int(node["Resources"].get("memory", 0)) for node in nodes),
            disk_bytes=disk_bytes,
            node_core_counts=tuple(filter(None, core_counts)),
            gpu_count=sum(support.gpu_count for support in gpus.values()),
            local_gpu_count=gpus[ray.get_runtime_context().get_node_id()].gpu_count,
            can_compile_for_gpus=all(support.can_compile for support in gpus.values()),
        )

    def list_other_nodes(self) -> list[dict[str, Any]]:
        """List the live nodes of the cluster, except the one that this process is on."""
        nodes = [] if self.is_local else self._list_nodes()
        return [node for node in nodes if node["NodeID"] != ray.get_runtime_context().get_node_id()]

    def validate_no_uploads(self) -> None:
        """Refuse a job that has a `working_dir` or `py_modules`, as either may contain a key.

        Ray sends those directories to every node before the job can be refused, so the error tells
        the user to replace the key.
        """
        runtime_env = ray.get_runtime_context().runtime_env
        if uploaded := [key for key in ("working_dir", "py_modules") if runtime_env.get(key)]:
            raise UserError(
                f"this job has a {uploaded[0]}, which Ray has already sent to the worker nodes. "
                "Replace any key that was in it. Submit the job without one, and copy inputs to "
                "the head: see docs/cluster.md."
            )

    def close_during(self, function: Callable[[], None]) -> None:
        """Close the session while another thread runs `function`, which must not use Ray."""
        was_collecting = gc.isenabled()
        gc.disable()  # a thread that collects Ray's objects as Ray stops kills the process
        with ThreadPoolExecutor(1) as executor:
            result = executor.submit(function)
            try:
                self.close()
            finally:
                if was_collecting:
                    gc.enable()
        result.result()

    def _list_nodes(self) -> list[dict[str, Any]]:
        self.start()
        return [node for node in ray.nodes() if node["Alive"]]

    def _restore_process_on_exit(self) -> None:
        """Register callbacks that restore the hooks, log level and SIGTERM handler of the process.

        `ray.init` replaces them, and `ray.shutdown` does not restore them.
        """
        self.callback(setattr, sys, "excepthook", sys.excepthook)
        breakpoint_hook = os.environ.get("PYTHONBREAKPOINT", "")  # empty means the default
        self.enter_context(override_environment({"PYTHONBREAKPOINT": breakpoint_hook}))
        self.callback(logging.getLogger("ray").setLevel, logging.getLogger("ray").level)
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            self.callback(signal.signal, signal.SIGTERM, handler)

    def _join_cluster(self, empty_directory: Path) -> None:
        self.callback(ray.shutdown)
        try:
            # Workers import from the driver's directory first, where a user may keep a torch.py.
            with chdir(empty_directory):
                ray.init(address=self._address, **_LOGGING_OPTIONS)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise UserError(
                f"cannot join the Ray cluster in RAY_ADDRESS={self._address}: {error} "
                "Start it, or unset RAY_ADDRESS to run on this machine."
            ) from None

    def _start_local(self, home: Path) -> None:
        # Ray then keeps every port on loopback, and opens no socket to learn its public address.
        self.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # The process caches the first token that it reads, and each session has its own.
        AuthenticationTokenLoader.instance().reset_cache()
        self.callback(AuthenticationTokenLoader.instance().reset_cache)
        self.callback(Config.initialize, "")  # reads RAY_AUTH_MODE again, once it is restored
        token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        self.enter_context(
            override_environment(
                {
                    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                    "RAY_AUTH_MODE": "token",
                    "RAY_AUTH_TOKEN": token,
                }
            )
        )
        self.callback(ray.shutdown, wait_for_processes=True)
        # Ray queries the cloud providers' metadata addresses, and no setting stops it. This file
        # in its home directory does.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            "HOME": str(home),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
            "PYTHONUSERBASE": site.getuserbase(),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
        }
        if os.access(Path.home(), os.W_OK):  # else Triton caches its kernels in the temporary home
            environment["TRITON_HOME"] = os.environ.get("TRITON_HOME", str(Path.home()))
        with (
            override_environment(environment),
            chdir(home),  # an empty directory, as in `_join_cluster`
            patch.multiple(Node, **dict.fromkeys(_UNUSED_SERVICES, DEFAULT)),
        ):
            _start_processes(home / "r")  # Ray makes it world-accessible


def _start_processes(directory: Path) -> None:
    """Start Ray's processes with their files in `directory`, whose path must be short.

    Ray's control process occasionally fails to come up, so a failed start is retried.

    Raises:
        OSError: If every attempt fails.
    """
    for attempt in range(1, _START_ATTEMPT_COUNT + 1):
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                _temp_dir=str(directory),
                **_LOGGING_OPTIONS,
            )
            return
        except Exception as error:  # Ray raises `Exception` itself on a process's timeout
            ray.shutdown()
            for child in psutil.Process().children():  # `shutdown` does not know of these
                with suppress(psutil.Error):
                    if any(str(directory) in argument for argument in child.cmdline()):
                        child.kill()
            if attempt == _START_ATTEMPT_COUNT:
                raise OSError(f"Ray did not start; is the machine overloaded? {error}") from None


def get_driver_node_resource() -> dict[str, float]:
    """Return the Ray resource that pins a task or a trial, and so its arguments, to this node."""
    return {f"node:{ray.util.get_node_ip_address()}": 0.001}
