"""Ray actors that hold shards of the encrypted rows. They never see a secret key or a plain row.

An actor fetches its own blocks when it starts, and keeps no state between requests. So when
an actor or its node dies, Ray restarts it and repeats the call, and each row still counts once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched, cycle
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fairveil.core.errors import UserError, WorkersLostError
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.messages import Request
from fairveil.models.ckks.public_keys import EvaluationKeys
from fairveil.models.ckks.sharding import ShardingPlan, WorkerResources
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.ckks.worker import Worker, create_evaluator
from fairveil.runner.cluster.gpus import probe_node_gpus
from fairveil.tasks.io.container import Part, spool_parts
from fairveil.tasks.io.stored_blocks import StoredBlock

MAX_RESTART_COUNT = 20
MAX_REPLIES_PER_SUM = 16
GPU_POLL_SECONDS = 10


@ray.remote(num_cpus=0)
def _read_part(part: Part) -> bytes:
    return part.read()


# Trials wait for these actors while they hold a core, so the actors request none. They request a
# little memory because Ray puts an actor that requests nothing on a random node.
@ray.remote(
    num_cpus=0, memory=2**20, max_restarts=MAX_RESTART_COUNT, max_task_retries=MAX_RESTART_COUNT
)
class WorkerActor:
    """A `Worker` in a Ray actor. An invalid key or block is reported by its first call."""

    def __init__(
        self,
        plan: ShardingPlan,
        key_name: str,
        key_parts: list[Part],
        blocks: list[tuple[int, StoredBlock]],
        source_node: str,
    ) -> None:
        """Load `blocks`, which are pairs of a batch index and a block, from `source_node`."""
        is_local = ray.get_runtime_context().get_node_id() == source_node
        affinity = NodeAffinitySchedulingStrategy(source_node, soft=False)

        def fetch(part: Part) -> bytes:
            if is_local:
                return part.read()
            return ray.get(_read_part.options(scheduling_strategy=affinity).remote(part))

        sources = [
            BlockSource(
                batch,
                str(rows.path),
                partial(fetch, rows),
                partial(fetch, groups) if groups else None,
            )
            for batch, (rows, groups) in blocks
        ]
        self._input_error: str | None = None
        try:
            relinearization, rotation = map(fetch, key_parts)
            keys = EvaluationKeys(relinearization, rotation, key_name)
            evaluator = create_evaluator(keys, plan.layout, plan.resources)
            self._worker = Worker(evaluator, plan.layout, sources)
        except (MalformedDataError, UserError) as error:  # Ray would report only a dead actor
            self._input_error = str(getattr(error, "cause", error))

    def execute_request(self, request: bytes) -> bytes:
        return self._get_worker().execute_request(request)

    def sum_replies(self, *replies: bytes) -> bytes:
        return self._get_worker().sum_replies(*replies)

    def get_memory_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def _get_worker(self) -> Worker:
        if self._input_error:
            raise MalformedDataError(self._input_error)
        return self._worker


class ActorPool:
    """A `WorkerPool` on Ray. A copy of the pool, in any process, calls the same actors."""

    def __init__(
        self, plan: ShardingPlan, key_name: str, key_parts: list[Part], parts: Sequence[StoredBlock]
    ) -> None:
        source_node = ray.get_runtime_context().get_node_id()
        self._needs_gpus = plan.resources.device == "cuda"
        # Sorted by batch and assigned in turn, each batch uses as many workers as it can.
        blocks = sorted(zip(plan.layout.block_batches, parts, strict=True), key=lambda it: it[0])
        assignments = [blocks[index :: plan.worker_count] for index in range(plan.worker_count)]
        nodes = cycle(_list_worker_nodes(plan.resources, source_node))
        self._batches = [{batch for batch, _ in assigned} for assigned in assignments]
        self._actors = [
            WorkerActor.options(  # type: ignore[attr-defined]
                num_gpus=int(self._needs_gpus),
                scheduling_strategy=NodeAffinitySchedulingStrategy(next(nodes), soft=True),
            ).remote(plan, key_name, key_parts, assigned, source_node)
            for assigned in assignments
        ]

    def execute_request(self, request: bytes) -> bytes:
        """Run `request` on the actors that hold its batch, and return the sum of their replies.

        Raises:
            MalformedDataError: If a worker has rejected a key, a block or the request.
        """
        message, shared = Request.from_bytes(request, "the request"), ray.put(request)
        batch = message.batch
        pairs = zip(self._actors, self._batches, strict=True)
        actors = [actor for actor, batches in pairs if batch is None or batch in batches]
        replies = [actor.execute_request.remote(shared) for actor in actors or self._actors[:1]]
        while len(replies) > 1:
            groups = batched(replies, MAX_REPLIES_PER_SUM, strict=False)
            replies = [
                a.sum_replies.remote(*group) for a, group in zip(actors, groups, strict=False)
            ]
        return self._get_results(replies)[0]

    def get_memory_bytes(self) -> int:
        return sum(self._get_results([actor.get_memory_bytes.remote() for actor in self._actors]))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _get_results(self, references: list[ray.ObjectRef]) -> list[Any]:
        """Wait for `references`, or raise `WorkersLostError` if an actor cannot be restarted."""
        while True:
            try:
                return ray.get(references, timeout=GPU_POLL_SECONDS if self._needs_gpus else None)
            except MalformedDataError as error:
                raise getattr(error, "cause", error) from None  # without Ray's traceback
            except ray.exceptions.GetTimeoutError:
                # Ray waits indefinitely to restart an actor whose GPU has left the cluster.
                if ray.cluster_resources().get("GPU", 0) < len(self._actors):
                    raise WorkersLostError("a gradient worker's GPU has left the cluster") from None
            except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError) as error:
                reason = str(error).strip().splitlines()[-1]
                if self._needs_gpus:
                    reason += " To train without GPUs, set method.device to cpu."
                raise WorkersLostError(
                    f"a gradient worker died and cannot be restarted: {reason}"
                ) from error


@contextmanager
def open_actor_pool(
    plan: ShardingPlan, keys: EvaluationKeys, parts: Sequence[StoredBlock]
) -> Iterator[ActorPool]:
    """Start the actors on the blocks in `parts`, which must stay readable for their restarts."""
    with spool_parts([keys.relinearization, keys.rotation]) as key_parts:
        pool = ActorPool(plan, keys.name, key_parts, parts)
        try:
            yield pool
        finally:
            pool.close()


def _list_worker_nodes(resources: WorkerResources, source_node: str) -> list[str]:
    """List a node ID for each worker that fits on the cluster, taking the nodes in turn.

    `source_node` is last in each turn, since it also runs the trials.
    """

    def count_slots(node: dict[str, Any]) -> int:
        if resources.device == "cuda":
            return probe_node_gpus(node).gpu_count
        return int(node["Resources"].get("CPU", 0)) // resources.thread_count

    slots = [
        (index, node["NodeID"] == source_node, node["NodeID"])
        for node in ray.nodes()
        if node["Alive"]
        for index in range(count_slots(node))
    ]
    return [node_id for *_, node_id in sorted(slots)] or [source_node]
