"""`fairveil serve`: a feature owner's sums within a limit, or a cluster's gradient workers."""

import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray
from platformdirs import user_state_path

from fairveil.core.errors import WorkersLostError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.messages import Request
from fairveil.models.ckks.noise import NoisedPool
from fairveil.models.ckks.planning import validate_resources
from fairveil.models.privacy.server_ledger import STUDY_COUNT, RefusedRequestError
from fairveil.runner.backends.actors import ActorPool
from fairveil.runner.backends.channel import ClusterInfo, ShardingRequest, start_server
from fairveil.runner.backends.transport import SERVER_NAME
from fairveil.runner.cluster.session import RaySession
from fairveil.tasks.io.container import spool_parts
from fairveil.tasks.multiparty.count_service import LocalCountService
from fairveil.tasks.multiparty.identity import load_or_generate_identity
from fairveil.tasks.multiparty.key_files import PublicKeyBundle, read_public_bundle
from fairveil.tasks.multiparty.limited_service import LimitedCountService
from fairveil.tasks.multiparty.owner_files import OwnerFiles
from fairveil.tasks.multiparty.row_files import compute_fingerprint

LEDGER_FILE, LOOPBACK = "served.sqlite", "127.0.0.1"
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
        """Return the pool for `sharding`. A new one may evict the least recently used pool."""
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


class LimitedService:
    """Answers a key holder's requests within `max_epsilon`, in this process and without workers."""

    def __init__(
        self,
        public_bundle: PublicKeyBundle,
        paths: Sequence[Path],
        max_epsilon: float,
        ledger_path: Path,
        log: Callable[[str], None],
    ) -> None:
        owner_files = OwnerFiles.read([path.resolve() for path in paths], public_bundle)
        self.files = owner_files.files
        self.count_service = LimitedCountService.open(
            public_bundle, owner_files, max_epsilon, ledger_path, log
        )

    def get_cluster_info(self) -> ClusterInfo:
        """Describe the files without their `people_keys`.

        The withheld keys act as a salt in each file's digest. Without a salt, a malformed public
        key would let the digest confirm a guess about the rows.
        """
        files = [file.model_copy(update={"people_keys": ()}) for file in self.files]
        limit = self.count_service.ledger.limit
        return ClusterInfo(files=files, resources=ComputeResources(0, 0), limit=limit)

    def execute_request(self, sharding: ShardingRequest, request: bytes) -> bytes:
        task = Request.from_bytes(request, "the request").task
        raise RefusedRequestError(
            f"under --max-epsilon it refuses a request for {task!r}, as it cannot bound what one "
            "row adds under the key holder's encrypted weights."
        )


@dataclass(frozen=True)
class ServerOptions:
    """The options of `fairveil serve`. Without a `host`, it listens on the node's own address."""

    host: str | None
    port: int
    certificate: Path
    max_epsilon: float | None = None
    ledger_path: Path | None = None


def serve_rows(
    public_key: Path, paths: Sequence[Path], options: ServerOptions, log: Callable[[str], None]
) -> None:
    """Serve the owners' files at `paths` to the key holder of `public_key`, until interrupted."""
    public_bundle = read_public_bundle(public_key)
    service: WorkerService | LimitedService
    with RaySession() as session:
        if options.max_epsilon is None:
            service = WorkerService(public_bundle, paths, session)
            session.start()
            notes = [
                "Without --max-epsilon, the key holder chooses the noise, and may choose none."
            ]
        else:
            ledger_path = options.ledger_path or user_state_path("fairveil") / LEDGER_FILE
            service = LimitedService(public_bundle, paths, options.max_epsilon, ledger_path, log)
            notes = _describe_limit(service.count_service)
        host = options.host or (LOOPBACK if session.is_local else ray.util.get_node_ip_address())
        address = f"{host}:{options.port}"
        server = start_server(
            address,
            load_or_generate_identity(options.certificate, SERVER_NAME),
            public_bundle.certificate,
            service.get_cluster_info,
            service.execute_request,
            service.count_service,
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # replaces Ray's abort
        try:
            for line in (*(file.describe() for file in service.files), *notes):
                log(line)
            log(f"Serving them at {address}. Ctrl-C stops it.")
            if host == LOOPBACK:
                log("Only this machine can connect. For any other, add --address 0.0.0.0.")
            log(f"The key holder needs that address and a copy of {options.certificate}.")
            server.wait_for_termination()
        finally:
            server.stop(None)


def _describe_limit(service: LimitedCountService) -> list[str]:
    ledger = service.ledger
    return [
        f"{service.describe_spending()} The ledger is {ledger.path}.",
        f"A study or an audit takes at most ε = {ledger.limit.study_epsilon:.3g}, and "
        f"{STUDY_COUNT} of those stay within the limit.",
    ]
