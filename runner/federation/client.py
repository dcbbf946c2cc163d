"""A site's connection to the host. It retries while the host or another site is unavailable."""

import math
import time
from collections.abc import Callable

import grpc

from fairveil.core.errors import UserError
from fairveil.runner.backends.transport import open_channel
from fairveil.runner.federation.invitation import Invitation
from fairveil.tasks.federation.messages import MAX_MESSAGE_BYTES, Reply, Request

SERVICE = "fairveil.v1.Federation"
RETRY_SECONDS = 0.5
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # A link that is cut gives no error, so only unanswered pings show it.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
}
_TRANSIENT_CODES = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED}


class HostClient:
    def __init__(self, invitation: Invitation, log: Callable[[str], None]) -> None:
        self._address, self._log = invitation.address, log
        self._channel = open_channel(
            f"dns:///{invitation.address}",
            invitation.terms.host_certificate,
            invitation.identity,
            _OPTIONS,
        )

    def call[Result: Reply](
        self, method: str, request: Request, reply_class: type[Result], timeout: float = math.inf
    ) -> Result:
        """Repeat `request` until the host has a reply, and log which party is awaited.

        Raises:
            TimeoutError: If the host is unreachable after `timeout` seconds.
            UserError: If the host refuses the request, or its reply is malformed.
        """
        send, message = self._channel.unary_unary(f"/{SERVICE}/{method}"), request.to_bytes()
        deadline, last_line = time.monotonic() + timeout, ""
        while True:
            try:
                reply = reply_class.from_bytes(send(message), "the host's reply")
                if not reply.absent_sites:
                    return reply
                line = f"Waiting for {', '.join(reply.absent_sites)}."
            except grpc.RpcError as error:
                self._validate_is_transient(error)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the host at {self._address} is unreachable") from None
                line = f"Waiting for the host at {self._address}."
                time.sleep(RETRY_SECONDS)
            if line != last_line:
                self._log(last_line := line)

    def close(self) -> None:
        self._channel.close()

    def _validate_is_transient(self, error: grpc.RpcError) -> None:
        details = "".join(filter(str.isprintable, error.details() or ""))[:1000]
        if "CERTIFICATE_VERIFY_FAILED" in details:
            raise UserError(
                f"the invitation is not from the host at {self._address}, which has another "
                "certificate. Ask the host for this study's invitation."
            )
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise UserError(
                f"a message is over the limit of {MAX_MESSAGE_BYTES:,} bytes: {details}"
            )
        if error.code() not in _TRANSIENT_CODES:
            raise UserError(f"the host at {self._address} says: {details}")
