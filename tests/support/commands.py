"""Run fairveil as a user would, and inspect what it leaves."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.markers import HAS_NAMESPACES

ROOT = Path(__file__).parents[2]
FAIRVEIL = str(Path(sys.executable).with_name("fairveil"))
LOANS_STUDY = """
name: loans
data: {path: loans.csv, target: approved, positive: yes, sensitive: group}
explain: false
"""
# A prefix that runs a command without a network, and logs its sockets. Empty if that is impossible.
TRACE_SOCKETS = [
    *("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
    *("strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", "calls.log"),
] * bool(HAS_NAMESPACES and shutil.which("strace"))


def run_fairveil(directory, *arguments, prefix=()):
    command = [*prefix, FAIRVEIL, *map(str, arguments)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)


@contextmanager
def start_ui(directory):
    """Yield the process of `fairveil ui` on a free port, and the address that it prints."""
    with subprocess.Popen(
        [FAIRVEIL, "ui", "--port", "0"],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A background job ignores SIGINT, and its children would too.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("MLflow is at"), line
            yield process, line.split()[-1]
        finally:
            process.kill()


@contextmanager
def run_server(directory, *arguments):
    """Run a `serve` command in the context. Yields a list that gets its output, in full on exit."""
    command, lines = [FAIRVEIL, *arguments], []
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            while not (lines and "needs that address" in lines[-1]):
                lines.append(process.stdout.readline())
                assert lines[-1], lines
            yield lines
        finally:
            process.terminate()
            lines += process.stdout.readlines()


def run_python(directory, script, *, prefix=(), python=sys.executable):
    """Run `script` as a file in `directory`, and return its output."""
    (directory / "script.py").write_text(script)
    command = [*prefix, python, "script.py"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def invoke_fairveil(*arguments):
    """Run a command in this process, which spares the imports."""
    from typer.testing import CliRunner

    from fairveil.runner.cli.main import app

    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_loans(directory, study, row_count=1500):
    generate_applicants(row_count, seed=1).to_csv(directory / "loans.csv", index=False)
    (directory / "study.yaml").write_text(LOANS_STUDY + study)
    return directory


def get_mlflow_runs(directory, name="loans"):
    """The client, the only parent run, and its children."""
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{directory}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    return client, parent, [run for run in runs if run is not parent]


def read_unwrapped(path):
    """Return the text at `path`, with the lines that a model card wraps joined again."""
    return Path(path).read_text().replace("\n  ", " ")


def assert_only_loopback(directory):
    if not TRACE_SOCKETS:
        pytest.skip("needs strace, iproute2 and namespaces")
    addresses = set(
        re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (directory / "calls.log").read_text())
    )
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)
