"""The gradient workers as a service: all that runs on someone else's cluster."""

import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import ray

from fairveil.core.errors import WorkersLostError
from fairveil.models.ckks.messages import Request
from fairveil.models.ckks.noise import NoisedPool
from fairveil.models.ckks.planning import validate_resources
from fairveil.runner.backends.actors import ActorPool
from fairveil.runner.backends.channel import SERVER_NAME, ClusterInfo, ShardingRequest, start_server
from fairveil.runner.cluster.session import RaySession
from fairveil.tasks.io.container import spool_parts
from fairveil.tasks.multiparty.count_service import LocalCountService
from fairveil.tasks.multiparty.identity import load_or_generate_identity
from fairveil.tasks.multiparty.key_files import PublicKeyBundle, read_public_bundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles
from fairveil.tasks.multiparty.row_files import (
    compute_fingerprint,
)

MAX_POOL_COUNT = 2  # so that two concurrent studies do not evict each other's shards


class WorkerService:
    """Executes a key holder's requests on the owners' files at `paths`."""

    def __init__(
        self, public_bundle: PublicKeyBundle, paths: Sequence[Path], session: RaySession
    ) -> None:
        self._owner_files = OwnerFiles.read([path.resolve() for path in paths], public_bundle)
        self.files = self._owner_files.files
        self.count_service = LocalCountService(public_bundle, self._owner_files)
        self._session = session
        self._schema, self._noise_adder = public_bundle.schema, public_bundle.noise_adder
        keys = public_bundle.evaluation_keys
        self._key_name = keys.name
        self._key_parts = session.enter_context(spool_parts([keys.relinearization, keys.rotation]))
        self._pools: dict[ShardingRequest, ActorPool] = {}  # Ray ends the actors of a dropped pool
        self._lock = threading.Lock()

    def get_cluster_info(self) -> ClusterInfo:
        return ClusterInfo(files=self.files, resources=self._session.get_resources())

    def execute_request(self, sharding: ShardingRequest, request: bytes) -> bytes:
        if Request.from_bytes(request, "the request").task == "outputs":
            raise ValueError("it returns sums over training rows, and no output for a single row")
        with self._lock:
            pool = self._get_pool(sharding)
        try:
            width = sharding.plan.layout.width
            return NoisedPool(pool, self._noise_adder, width).execute_request(request)
        except WorkersLostError:
            with self._lock:
                self._pools.pop(sharding, None)
            raise

    def _get_pool(self, sharding: ShardingRequest) -> ActorPool:
        if sharding.fingerprint != compute_fingerprint(self.files):
            raise ValueError("it now serves other files than the study began with")
        if not (pool := self._pools.pop(sharding, None)):
            plan, layout = sharding.plan, sharding.plan.layout
            blocks = self._owner_files.list_training_blocks(sharding.parts)
            group_count = len(self._schema.groups) + any(block.groups for block in blocks)
            shape = self._schema.inputs.feature_count + 1, group_count, len(blocks)
            if (layout.width, layout.group_count, layout.block_count) != shape:
                raise ValueError("the plan does not fit the files that it serves")
            validate_resources(plan, self._session.get_resources(), spools_rows=False)
            # A GPU serves one pool at a time.
            while len(self._pools) >= (1 if plan.resources.device == "cuda" else MAX_POOL_COUNT):
                del self._pools[next(iter(self._pools))]
            pool = ActorPool(plan, self._key_name, self._key_parts, blocks)
        self._pools[sharding] = pool
        return pool


def serve_rows(
    public_key: Path,
    paths: Sequence[Path],
    port: int,
    certificate: Path,
    log: Callable[[str], None],
) -> None:
    """Serve the key holder until interrupted."""
    public_bundle = read_public_bundle(public_key)
    with RaySession() as session:
        service = WorkerService(public_bundle, paths, session)
        identity = load_or_generate_identity(certificate, SERVER_NAME)
        session.start()
        address = f"{ray.util.get_node_ip_address()}:{port}"
        server = start_server(
            address,
            identity,
            public_bundle.certificate,
            service.get_cluster_info,
            service.execute_request,
            service.count_service,
        )
        for file in service.files:
            log(file.describe())
        log(f"Serving them at {address}. Ctrl-C stops it.")
        log(f"The key holder needs that address and a copy of {certificate}.")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # replaces Ray's abort
        try:
            server.wait_for_termination()
        finally:
            server.stop(None)
