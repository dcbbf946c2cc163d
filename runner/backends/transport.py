"""gRPC under mutual TLS, where each side accepts only the certificates that it was given."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from fairveil.core.errors import UserError
from fairveil.tasks.multiparty.identity import TlsIdentity

SERVER_NAME = "fairveil-workers"  # the pinned certificate is the identity, whatever the address
Handler = Callable[[bytes, grpc.ServicerContext], bytes]


def open_channel(
    address: str, certificate: bytes, identity: TlsIdentity, options: Mapping[str, Any]
) -> grpc.Channel:
    """Open a channel to the server that has `certificate`, with further gRPC `options`."""
    credentials = grpc.ssl_channel_credentials(
        certificate, identity.private_key, identity.certificate
    )
    common = {
        "grpc.ssl_target_name_override": SERVER_NAME,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.enable_http_proxy": 0,
        "grpc.service_config_disable_resolution": 1,
        "grpc.max_reconnect_backoff_ms": 1_000,
    }
    return grpc.secure_channel(address, credentials, list((common | dict(options)).items()))


def start_server(
    address: str,
    identity: TlsIdentity,
    client_certificates: Sequence[bytes],
    methods: Mapping[str, Handler],
    *,
    service: str,
    thread_count: int,
    max_request_bytes: int,
) -> grpc.Server:
    """Start serving `methods` to the holders of the private keys of `client_certificates`.

    Raises:
        UserError: If this machine cannot listen on `address`.
    """
    handlers = {name: grpc.unary_unary_rpc_method_handler(call) for name, call in methods.items()}
    options = [
        ("grpc.max_receive_message_length", max_request_bytes),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ("grpc.so_reuseport", 0),
    ]
    routes = [grpc.method_handlers_generic_handler(service, handlers)]
    server = grpc.server(ThreadPoolExecutor(thread_count), routes, options=options)
    credentials = grpc.ssl_server_credentials(
        [(identity.private_key, identity.certificate)],
        b"".join(client_certificates),
        require_client_auth=True,
    )
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise UserError(
            f"cannot listen on {address}. Choose a free port, and an address of this machine."
        ) from None
    server.start()
    return server
