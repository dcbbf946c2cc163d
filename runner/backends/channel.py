"""The gRPC service between a key holder and another party's cluster, under mutual TLS.

Messages are MessagePack and JSON around ciphertexts. The key holder unpickles nothing.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Annotated

import grpc
import msgpack
from pydantic import BaseModel, Field

from fairveil.core.errors import UserError, WorkersLostError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.models.privacy.server_ledger import RefusedRequestError, ServerLimit
from fairveil.runner.backends import transport
from fairveil.tasks.multiparty.count_service import COUNT_METHODS, CountService
from fairveil.tasks.multiparty.identity import TlsIdentity
from fairveil.tasks.multiparty.row_files import RowFile

SERVICE = "fairveil.v3.Workers"
_MAX_REQUEST_BYTES, _MAX_REPLY_BYTES = 2**31 - 1, 2**28
# A cluster that has replied before may be restarting. The four backoffs sum to two minutes.
_RETRY_CONFIG = {
    "name": [{"service": SERVICE, "method": name} for name in ("execute_request", *COUNT_METHODS)],
    "retryPolicy": {
        "maxAttempts": 5,
        "initialBackoff": "8s",
        "maxBackoff": "64s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}


class ClusterInfo(BaseModel, frozen=True, extra="forbid"):
    """A cluster's files and resources."""

    files: Annotated[list[RowFile], Field(min_length=1)]
    resources: ComputeResources
    limit: ServerLimit | None = None  # set under `--max-epsilon`


class ShardingRequest(BaseModel, frozen=True, extra="forbid"):
    """The plan that accompanies every request, so that a restarted cluster needs no other state."""

    fingerprint: str
    plan: ShardingPlan
    parts: tuple[RowPart, ...] = ()  # the parts of the owners' rows to train on; empty for all


@dataclass(frozen=True)
class ClusterClient:
    """The key holder's client of the `fairveil serve` at `address`. It is a `CountService`."""

    address: str
    certificate: bytes = field(repr=False)
    identity: TlsIdentity

    def get_cluster_info(self) -> ClusterInfo:
        try:
            return ClusterInfo.model_validate_json(self.call("get_cluster_info", b""))
        except ValueError:
            raise UserError(f"{self.address} is not this version's `fairveil serve`.") from None
        except WorkersLostError as error:
            raise UserError(
                f"{error}\nCheck data.cluster, that data.certificate is that cluster's, and that "
                "this version's `fairveil serve` runs there with the public key that goes with "
                "data.secret_key."
            ) from None

    def count_columns(self, request: bytes) -> bytes:
        return self.call("count_columns", request)

    def sum_histograms(self, request: bytes) -> bytes:
        return self.call("sum_histograms", request)

    def sum_moments(self, request: bytes) -> bytes:
        return self.call("sum_moments", request)

    def sum_strata(self, request: bytes) -> bytes:
        return self.call("sum_strata", request)

    def call(self, method: str, message: bytes) -> bytes:
        """Send `message` to `method`. Raise `WorkersLostError` on a failure or a refusal."""
        try:
            return _open_channel(self).unary_unary(f"/{SERVICE}/{method}")(message)
        except grpc.RpcError as error:
            # A study can resume after a refusal too, once the operator has raised the limit.
            outcome = "refused" if error.code() == grpc.StatusCode.PERMISSION_DENIED else "failed"
            reason = f"the cluster at {self.address} {outcome}: {error.details()!r:.500}"
            raise WorkersLostError(reason) from None


@lru_cache(maxsize=1)
def _open_channel(client: ClusterClient) -> grpc.Channel:
    options = {
        "grpc.max_receive_message_length": _MAX_REPLY_BYTES,
        "grpc.keepalive_time_ms": 60_000,  # notices a machine that vanished in a long step
        "grpc.service_config": json.dumps({"methodConfig": [_RETRY_CONFIG]}),
        "grpc.per_rpc_retry_buffer_size": _MAX_REQUEST_BYTES,  # a larger request is not retried
    }
    return transport.open_channel(client.address, client.certificate, client.identity, options)


@dataclass(frozen=True)
class RemoteWorkers:
    """A `WorkerPool` on a remote cluster."""

    client: ClusterClient
    sharding: ShardingRequest

    def execute_request(self, request: bytes) -> bytes:
        message = msgpack.packb([self.sharding.model_dump_json(), request])
        return self.client.call("execute_request", message)

    def get_memory_bytes(self) -> int:
        return 0  # the workers use none of this machine's memory


def start_server(
    address: str,
    identity: TlsIdentity,
    client_certificate: bytes,
    get_cluster_info: Callable[[], ClusterInfo],
    execute_request: Callable[[ShardingRequest, bytes], bytes],
    count_service: CountService,
) -> grpc.Server:
    """Start a server that accepts only the holder of the private key of `client_certificate`."""

    def handle_request(message: bytes) -> bytes:
        sharding, request = msgpack.unpackb(message)
        return execute_request(ShardingRequest.model_validate_json(sharding), request)

    def handle_sum(name: str, message: bytes) -> bytes:
        return getattr(count_service, name)(message)

    methods: Mapping[str, Callable[[bytes], bytes]] = {
        "get_cluster_info": lambda _: get_cluster_info().model_dump_json().encode(),
        "execute_request": handle_request,
        **{name: partial(handle_sum, name) for name in COUNT_METHODS},
    }
    return transport.start_server(
        address,
        identity,
        [client_certificate],
        {name: partial(_report_refusal, method) for name, method in methods.items()},
        service=SERVICE,
        thread_count=4,
        max_request_bytes=_MAX_REQUEST_BYTES,
    )


def _report_refusal(
    method: Callable[[bytes], bytes], message: bytes, context: grpc.ServicerContext
) -> bytes:
    """Call `method`, and convert a `RefusedRequestError` to the status PERMISSION_DENIED."""
    try:
        return method(message)
    except RefusedRequestError as error:
        return context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
