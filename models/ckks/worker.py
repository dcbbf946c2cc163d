"""A worker's part: validate a request, run the circuit on the stored rows, and reply."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from fairveil.models.ckks.backends.base import Array
from fairveil.models.ckks.circuit import Circuit, PackedWeights, get_rotation_steps
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator, split_tiles
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import Reply, Request
from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, PRIMES, SUM_LEVEL
from fairveil.models.ckks.public_keys import KeySource
from fairveil.models.ckks.ring import center_residues
from fairveil.models.ckks.serialization import parse_ciphertexts, serialize_ciphertext
from fairveil.models.ckks.sharding import WorkerResources
from fairveil.models.ckks.shards import BlockSource, ShardStore

_REQUEST_NAME, _REPLY_NAME = "the key holder's request", "a worker's reply"
_OFFSET_COUNTS = {"gradient": 2, "outputs": 1, "moments": 0}
_EMPTY_REPLY = Reply(ciphertexts=[]).to_bytes()


def create_evaluator(keys: KeySource, layout: Layout, resources: WorkerResources) -> Evaluator:
    """Create an evaluator on the device of `resources`, with the keys that `layout` needs."""
    from fairveil.models.ckks.backends.cpu import CpuBackend

    cpu = CpuBackend(resources.thread_count, resources.row_memory_bytes)
    steps = get_rotation_steps(layout)
    if resources.device == "cpu":
        return Evaluator(cpu, keys, steps)
    from fairveil.models.ckks.backends.cuda import CudaBackend

    evaluator = Evaluator(CudaBackend(), keys, steps)
    verify_evaluator(evaluator, Evaluator(cpu, keys, [1]))
    return evaluator


def verify_evaluator(evaluator: Evaluator, reference: Evaluator) -> None:
    """Raise `ArithmeticError` if any primitive of `evaluator` differs from that of `reference`.

    A GPU compiler that contracted or reordered the exact arithmetic would silently corrupt a fit.
    """
    shape, moduli = (1, 1, 3, 2, FRESH_LEVEL, DEGREE), np.array(PRIMES[:FRESH_LEVEL])[:, None]
    residues = center_residues(np.random.default_rng(0).integers(moduli, size=shape))

    def evaluate(evaluator: Evaluator) -> np.ndarray:
        matrix = evaluator.backend.upload(residues)
        result = evaluator.rescale(
            evaluator.relinearize(evaluator.multiply_matrices(matrix, matrix))
        )
        orbits = evaluator.convert_to_orbits(matrix[0, 0])
        rows = split_tiles(orbits[None, ..., :DEGREE])
        hidden = evaluator.multiply_by_rotations(rows, orbits, range(2))[None, 1:]
        return evaluator.backend.download(
            evaluator.add(hidden, evaluator.rotate(result, 1), (0, 1))
        )

    if not np.array_equal(evaluate(evaluator), evaluate(reference)):
        raise ArithmeticError("the GPU kernels' results differ from those of the CPU kernels.")


class Worker:
    """A `WorkerPool` of one worker, in this process. It serves one call at a time."""

    def __init__(self, evaluator: Evaluator, layout: Layout, blocks: Sequence[BlockSource]) -> None:
        self._evaluator, self._layout = evaluator, layout
        self._store = ShardStore(evaluator, layout, blocks)
        self._circuit = Circuit(evaluator, layout, self._store)

    def execute_request(self, request: bytes) -> bytes:
        """Return the `Reply` to a `Request`, over this worker's rows."""
        message = Request.from_bytes(request, _REQUEST_NAME)
        if message.noise_scales:
            raise MalformedDataError.describe(_REQUEST_NAME, "only a `NoisedPool` adds noise")
        weights = self._load_weights(message)
        if not self._store.count_shards(message.batch):
            return _EMPTY_REPLY
        match message.task:
            case "gradient":
                results = self._circuit.compute_gradient(message.batch, weights)
            case "outputs":
                results = self._circuit.compute_outputs(message.batch, weights)
            case "moments":
                results = self._circuit.compute_moments(weights, message.groups)
        return self._serialize_reply(results)

    def get_memory_bytes(self) -> int:
        return 0  # it runs in this process

    def sum_replies(self, *replies: bytes) -> bytes:
        """Add several workers' sums, so that the key holder receives only the total."""
        messages = (Reply.from_bytes(reply, _REPLY_NAME) for reply in replies)
        terms = [
            parse_ciphertexts(m.ciphertexts, SUM_LEVEL, _REPLY_NAME)
            for m in messages
            if m.ciphertexts
        ]
        if not terms:
            return _EMPTY_REPLY
        return self._serialize_reply(self._evaluator.sum(self._upload(np.stack(terms))))

    def _load_weights(self, request: Request) -> PackedWeights:
        """Check the request against the layout. Only the moments may cover part of the features."""
        width, factor, first = self._layout.width, request.packing_factor, request.first_feature
        offset_count = _OFFSET_COUNTS[request.task]
        features = range(first, min(width, first + factor * len(request.weights)))
        is_valid = features == range(width)
        if request.task == "moments":
            is_valid = bool(features) and max(request.groups, default=0) < self._layout.group_count
            is_valid &= request.batch is None
        if not is_valid or len(request.weights) != ceil((len(features) + offset_count) / factor):
            reason = f"it does not fit {width} features and {self._layout.group_count} groups"
            raise MalformedDataError.describe(_REQUEST_NAME, reason)
        ciphertexts = parse_ciphertexts(request.weights, FRESH_LEVEL, _REQUEST_NAME)
        return PackedWeights(self._upload(ciphertexts), factor, features, offset_count)

    def _upload(self, residues: np.ndarray) -> Array:
        return self._evaluator.backend.upload(residues)

    def _serialize_reply(self, ciphertexts: Array) -> bytes:
        residues = self._evaluator.backend.download(ciphertexts)
        return Reply(ciphertexts=list(map(serialize_ciphertext, residues))).to_bytes()
