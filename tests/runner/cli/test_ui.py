"""`fairveil ui` serves nothing without its token."""

import os
import re
import signal
import socket
from contextlib import chdir
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from fairveil.runner.storage.database import get_database_uri
from fairveil.runner.storage.tracker import MlflowTracker
from tests.support.commands import run_fairveil, start_ui


class Server:
    def __init__(self, process, address, run_id):
        parts = urlsplit(address)
        self.process, self.address, self.run_id = process, address, run_id
        self.port, self.origin = parts.port, f"http://{parts.netloc}"
        (self.token,) = parse_qs(parts.query)["token"]
        self.artifact_path = f"/get-artifact?run_uuid={run_id}&path=notes.txt"

    def get_status(self, path, method="GET", **options):
        return requests.request(method, self.origin + path, timeout=60, **options).status_code


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("ui")):
        MlflowTracker("loans", None)
    return directory


@pytest.fixture(scope="module")
def server(directory):
    client = MlflowClient(get_database_uri(directory))
    run_id = client.create_run(client.get_experiment_by_name("loans").experiment_id).info.run_id
    client.log_text(run_id, "confidential", "notes.txt")
    with start_ui(directory) as (process, address):
        yield Server(process, address, run_id)


def test_every_kind_of_route_requires_the_token(server):
    paths = [
        "/",
        "/version",
        "/static-files/manifest.json",
        server.artifact_path,
        f"/api/2.0/mlflow/runs/get?run_id={server.run_id}",
        f"/ajax-api/2.0/mlflow/runs/get?run_id={server.run_id}",
        "/api/2.0/mlflow-artifacts/artifacts",
    ]
    bearer = {"Authorization": f"Bearer {server.token}"}
    assert {server.get_status(path, headers=bearer) for path in paths} == {200}
    assert {server.get_status(path) for path in paths} == {401}
    for path in ("/graphql", "/api/2.0/mlflow/runs/delete"):
        assert server.get_status(path, "POST", json={"run_id": server.run_id}) == 401


def test_wrong_token_is_refused(server):
    for token in ("", "é", server.token[:-1], server.token + "0"):
        assert server.get_status("/", params={"token": token}, allow_redirects=False) == 401
        assert server.get_status("/", headers={"Authorization": f"Bearer {token}".strip()}) == 401
        assert server.get_status("/", cookies={f"fairveil-ui-{server.port}": token}) == 401


def test_address_sets_a_cookie_that_only_the_same_origin_can_use(server):
    with requests.Session() as browser:
        page = browser.get(server.address)
        assert (page.status_code, server.token in page.url) == (200, False)
        cookie = page.history[0].headers["Set-Cookie"]
        assert re.fullmatch(rf"fairveil-ui-{server.port}=\w+; HttpOnly; .*SameSite=lax", cookie)
        url = server.origin + server.artifact_path
        assert browser.get(url, headers={"Origin": server.origin}).text == "confidential"
        for origin in (f"http://127.0.0.1:{server.port + 1}", "null"):
            assert browser.get(url, headers={"Origin": origin}).status_code == 401


def test_mlflow_client_needs_the_tracking_token(server, monkeypatch, tmp_path):
    client = MlflowClient(server.origin)
    with pytest.raises(MlflowException, match="MLFLOW_TRACKING_TOKEN"):
        client.get_run(server.run_id)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", server.token)
    run_id = client.create_run(client.create_experiment("remote")).info.run_id
    client.log_text(run_id, "uploaded", "notes.txt")
    client.download_artifacts(run_id, "notes.txt", tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "uploaded"


def test_token_is_in_no_command_line_and_only_loopback_listens(server):
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    assert not any(server.token in " ".join(process.cmdline()) for process in processes)
    connections = (connection for process in processes for connection in process.net_connections())
    listeners = [tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN]
    assert listeners == [("127.0.0.1", server.port)]


def test_each_start_has_a_new_token_and_ctrl_c_stops_it(server, directory):
    with start_ui(directory) as (process, address):
        second = Server(process, address, server.run_id)
        assert second.get_status(f"/?token={server.token}") == 401
        os.kill(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
        assert process.stdout.read() == "Ctrl-C stops it.\n"


def test_busy_or_invalid_port_ends_with_exit_code_2(directory):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        for port in (other_server.getsockname()[1], 99999, -1):
            result = run_fairveil(directory, "ui", "--port", port)
            assert (result.returncode, result.stdout) == (2, "")
            assert "--port" in result.stderr
            assert "Traceback" not in result.stderr
