"""The cluster's part in the guarantee against the key holder: add Gaussian noise under encryption.

The cluster draws standard normal numbers, and multiplies them by scales that the key holder has
encrypted. So the cluster does not learn the scales, which follow the weights, and the key holder
does not learn the numbers. Every slot of the reply gets noise, those that hold no sum included.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to
from fairveil.models.ckks.messages import Reply, Request, WorkerPool
from fairveil.models.ckks.packing import MAX_PACKING_FACTOR, pack_slots
from fairveil.models.ckks.parameters import HIDDEN_LEVEL, NOISE_SCALE, SUM_LEVEL
from fairveil.models.ckks.public_keys import EvaluationKeys, PublicKey
from fairveil.models.ckks.serialization import parse_ciphertexts, serialize_ciphertext
from fairveil.models.privacy.mechanisms import SecureRandom
from fairveil.models.quadratic.weights import HIDDEN_SIZE


@dataclass(frozen=True)
class NoiseAdder:
    """Adds the cluster's noise to a reply, on the CPU of the process that calls it."""

    public_key: PublicKey
    keys: EvaluationKeys

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the evaluator and the rotation keys, which are large and not needed."""
        return NoiseAdder, (self.public_key, replace(self.keys, rotation=b""))

    @cached_property
    def evaluator(self) -> Evaluator:
        from fairveil.models.ckks.backends.cpu import CpuBackend  # Numba is slow to import

        return Evaluator(CpuBackend(1, row_memory_bytes=0), self.keys, [])

    def add_noise(self, reply: bytes, scales: Sequence[bytes], last_index: int) -> bytes:
        """A second of `scales` applies to the packed sum at `last_index`, in place of the first."""
        evaluator, upload, name = self.evaluator, self.evaluator.backend.upload, "a noise request"
        ciphertexts = Reply.from_bytes(reply, name).ciphertexts
        if not (ciphertexts and 1 <= len(scales) <= 2):
            raise MalformedDataError.describe(name, "it needs a sum, and one or two scales")
        shape = len(ciphertexts) * MAX_PACKING_FACTOR, HIDDEN_SIZE
        normal = SecureRandom().sample_normal(2 * prod(shape)).view(complex)
        scale_indices = (np.arange(shape[0]) == last_index)[:, None] * (len(scales) - 1)
        encrypt = self.public_key.create_encryptor(HIDDEN_LEVEL)
        terms = []
        for index in range(len(scales)):
            slots = pack_slots(normal.reshape(shape) * (scale_indices == index), MAX_PACKING_FACTOR)
            encrypted = list(map(encrypt, slots * MAX_PACKING_FACTOR * NOISE_SCALE))
            terms.append(parse_ciphertexts(encrypted, HIDDEN_LEVEL, name))
        products = evaluator.multiply_matrices(
            upload(np.stack(terms, axis=1))[None],
            upload(parse_ciphertexts(scales, HIDDEN_LEVEL, name))[None, None],
        )
        noise = evaluator.rescale(evaluator.relinearize(products[0, :, 0]))
        sums = upload(parse_ciphertexts(ciphertexts, SUM_LEVEL, name))
        noised = evaluator.backend.download(evaluator.add(sums, mod_switch_to(noise, SUM_LEVEL)))
        return Reply(ciphertexts=list(map(serialize_ciphertext, noised))).to_bytes()


@dataclass(frozen=True)
class NoisedPool:
    """A `WorkerPool` that adds the requested noise to the total of any other pool.

    Workers refuse a request for noise, so a pool that lacks this wrapper cannot omit it silently.
    `width` is the number of a row's entries, after which a gradient has its sum of errors.
    """

    inner: WorkerPool
    noise_adder: NoiseAdder
    width: int

    def execute_request(self, request: bytes) -> bytes:
        message = Request.from_bytes(request, "the request")
        if not message.noise_scales:
            return self.inner.execute_request(request)
        exact = message.model_copy(update={"noise_scales": []})
        reply = self.inner.execute_request(exact.to_bytes())
        return self.noise_adder.add_noise(reply, message.noise_scales, self.width)

    def get_memory_bytes(self) -> int:
        return self.inner.get_memory_bytes()
