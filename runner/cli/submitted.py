"""The entry point of `ray submit` on the head node: describe the cluster, then run the command."""

import os
import sys
import time
from hashlib import sha256
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML

from fairveil.core.errors import UserError
from fairveil.runner.cli import main as cli
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.environment import HEAD_SOURCE_DIRECTORY, HEAD_WORKING_DIRECTORY

JOIN_TIMEOUT_SECONDS = 90


def main() -> None:
    arguments = sys.argv[1:]
    sys.argv = ["fairveil", *(arguments if arguments[:1] == ["serve"] else ["run", *arguments])]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        cli.main(setup=_prepare_head)
    except SystemExit as exit_request:
        if exit_request.code:  # Ray reports every code as 1, in a message that follows this one
            print(f"FAILED: fairveil ended with exit code {exit_request.code}.", file=sys.stderr)
        raise


def _prepare_head() -> None:
    home = Path.home()
    if not (home / HEAD_WORKING_DIRECTORY).is_dir():
        raise UserError(
            f"there is no {home / HEAD_WORKING_DIRECTORY}. Start the cluster with: ray up "
            "cluster.yaml"
        )
    os.chdir(home / HEAD_WORKING_DIRECTORY)
    session = RaySession()  # never closed, so the command finds Ray connected
    _wait_for_nodes(session, home / "ray_bootstrap_config.yaml")
    _warn_of_stale_code(session, home / HEAD_SOURCE_DIRECTORY)
    _warn_without_tls()
    for study in (Path(name) for name in sys.argv[2:3] if name.endswith((".yaml", ".yml"))):
        sync_command = "ray rsync-up cluster.yaml"
        if study.parts[0] != "configs":
            sync_command += f" inputs/ {HEAD_WORKING_DIRECTORY}/inputs/"
        if not study.is_file():
            raise UserError(f"{study} is not on the head, in {Path.cwd()}. Copy it: {sync_command}")
        minutes = (time.time() - study.stat().st_ctime) / 60
        print(f"{study} is the copy of {minutes:,.0f} minutes ago. After an edit: {sync_command}")


def _wait_for_nodes(session: RaySession, config: Path) -> None:
    """Wait up to `JOIN_TIMEOUT_SECONDS` for the worker nodes that `config` requires.

    Workers join some time after `ray up` has returned, or never, and Ray reports neither case.
    """
    settings = YAML(typ="safe").load(config) if config.exists() else {}
    node_types = settings.get("available_node_types", {}).values()
    expected = sum(node_type.get("min_workers", 0) for node_type in node_types)
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    if len(session.list_other_nodes()) < expected:
        print(f"Waiting up to {JOIN_TIMEOUT_SECONDS} s for {expected} worker nodes.")
    while (joined := len(session.list_other_nodes())) < expected and time.monotonic() < deadline:
        time.sleep(1)
    print(
        f"{joined} of {expected} worker nodes have joined; {session.get_resources().core_count} "
        "cores in all."
    )
    if joined < expected:
        print("WARNING: continuing without the other nodes. To see why: ray monitor cluster.yaml")


def _warn_without_tls() -> None:
    """Print a warning on a cluster whose cluster.yaml does not turn on TLS."""
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        print(
            "WARNING: RAY_USE_TLS is off, so the traffic between nodes is not encrypted. Start "
            "the cluster from the cluster.yaml of this version of fairveil."
        )


def _warn_of_stale_code(session: RaySession, source: Path) -> None:
    local_digest, nodes = compute_code_digest(), session.list_other_nodes()
    task = ray.remote(num_cpus=0)(compute_code_digest)
    strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes)
    digests = ray.get(
        [task.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    )
    stale_hosts = [
        node["NodeManagerAddress"]
        for node, digest in zip(nodes, digests, strict=True)
        if digest != local_digest
    ]
    if source.is_dir() and compute_code_digest(source) != local_digest:
        stale_hosts.insert(0, "the head")
    if stale_hosts:
        hosts = ", ".join(stale_hosts)
        print(f"WARNING: stale code on {hosts}. To install yours: ray up cluster.yaml")


def compute_code_digest(root: Path | None = None) -> str:
    """Return the digest of the source tree at `root`, or else of the installed code."""
    installed = Path(__file__).parents[2]
    core = root / "fairveil" / "core" if root else installed / "core"
    packages = [core, *((root or installed) / name for name in ("runner", "tasks", "models"))]
    paths = [path for package in packages for path in sorted(package.rglob("*.py"))]
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
