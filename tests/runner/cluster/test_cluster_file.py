"""cluster.yaml and the TLS credentials that it creates, without starting a cluster."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from ray._common.tls_utils import add_port_to_grpc_server
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from fairveil.runner.cli.submitted import _warn_without_tls
from fairveil.runner.cluster.tls import write_credentials
from tests.support.commands import ROOT


def test_documented_cloud_config_matches_rays_schema():
    (lines,) = re.findall(
        r"```yaml\n(provider:.*?)```", (ROOT / "docs/cluster.md").read_text(), re.S
    )
    config = YAML(typ="safe").load((ROOT / "cluster.yaml").read_text()) | YAML(typ="safe").load(
        lines
    )
    assert config["provider"]["type"] == "aws"
    validate_config(prepare_config(config))


@pytest.fixture
def server_port(tmp_path, monkeypatch):
    """The port of a gRPC server with Ray's TLS settings, on a node whose token is `first`."""
    write_credentials(b"first", tmp_path / "server")
    monkeypatch.setenv("RAY_USE_TLS", "1")
    files = {"CA_CERT": "ca.crt", "SERVER_CERT": "node.crt", "SERVER_KEY": "node.key"}
    for variable, name in files.items():
        monkeypatch.setenv(f"RAY_TLS_{variable}", str(tmp_path / "server" / name))
    echo = {"echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    handler = grpc.method_handlers_generic_handler("test", echo)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = add_port_to_grpc_server(server, "127.0.0.1:0")
    server.start()
    yield port
    server.stop(0).wait()


def call_server(port, ca_directory, node_directory):
    credentials = grpc.ssl_channel_credentials(
        (ca_directory / "ca.crt").read_bytes(),
        (node_directory / "node.key").read_bytes(),
        (node_directory / "node.crt").read_bytes(),
    )
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        return channel.unary_unary("/test/echo")(b"hello", timeout=30)


def test_nodes_with_one_token_trust_each_other_and_have_their_own_keys(server_port, tmp_path):
    server, client = tmp_path / "server", tmp_path / "client"
    write_credentials(b"first", client)
    assert call_server(server_port, client, client) == b"hello"
    assert (client / "node.key").read_bytes() != (server / "node.key").read_bytes()
    assert [path.stat().st_mode & 0o077 for path in (client, client / "node.key")] == [0, 0]


@pytest.mark.parametrize(("ca_name", "node_name"), [("server", "other"), ("other", "server")])
def test_neither_side_trusts_a_node_with_another_token(server_port, tmp_path, ca_name, node_name):
    write_credentials(b"second", tmp_path / "other")
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        call_server(server_port, tmp_path / ca_name, tmp_path / node_name)


def test_node_without_a_token_gets_no_credentials(tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("\n")
    result = subprocess.run(
        [sys.executable, "-m", "fairveil.runner.cluster.tls"],
        env=os.environ | {"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "auth_token holds no token" in result.stderr) == (2, True)
    assert not (tmp_path / ".fairveil-tls").exists()


@pytest.mark.parametrize(("value", "has_warning"), [("", True), ("0", True), ("1", False)])
def test_submit_warns_without_tls(monkeypatch, capsys, value, has_warning):
    monkeypatch.setenv("RAY_USE_TLS", value)
    _warn_without_tls()
    assert ("not encrypted" in capsys.readouterr().out) == has_warning
