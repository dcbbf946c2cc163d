"""The cluster's part in the guarantee against the key holder: add Gaussian noise under encryption.

The noise of a sum that takes no weights has a public scale, and is one fresh encryption. For the
other sums, the cluster multiplies standard normal numbers by scales that the key holder has
encrypted. So the cluster does not learn those scales, which follow the weights. Every slot of a
reply gets noise, those that hold no sum included.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator, mod_switch_to
from fairveil.models.ckks.messages import Reply, Request, WorkerPool
from fairveil.models.ckks.moment_sums import add_ciphertexts
from fairveil.models.ckks.packing import MAX_PACKING_FACTOR, pack_slots
from fairveil.models.ckks.parameters import HIDDEN_LEVEL, NOISE_SCALE, SUM_LEVEL
from fairveil.models.ckks.public_keys import EvaluationKeys, PublicKey
from fairveil.models.ckks.serialization import parse_ciphertexts, serialize_ciphertext
from fairveil.models.privacy.mechanisms import SecureRandom
from fairveil.models.quadratic.weights import HIDDEN_SIZE

# A double has 53 bits and the noise may have 80, so its low bits come from a second, smaller draw.
_DITHER_FRACTION = 2.0**-35


def sample_complex_normal(*shape: int) -> np.ndarray:
    """Draw complex numbers whose real and imaginary parts are standard normal."""
    return SecureRandom().sample_normal(2 * int(np.prod(shape))).view(complex).reshape(shape)


def sample_packed_noise(ciphertext_count: int) -> np.ndarray:
    """Draw slots [ciphertext, slot] that unpack to standard normal noise in every lane."""
    normal = sample_complex_normal(ciphertext_count * MAX_PACKING_FACTOR, HIDDEN_SIZE)
    return pack_slots(normal, MAX_PACKING_FACTOR) * MAX_PACKING_FACTOR


def add_public_noise(public_key: PublicKey, reply: bytes, scaled_std: float) -> bytes:
    """Add noise of `scaled_std`, which includes the sums' scale, to every lane of a `Reply`.

    It uses no evaluation key and no ciphertext of the key holder's. Encryption adds its plaintext
    to an encryption of zero, so the noise is in the reply whatever `public_key` is.
    """
    if not scaled_std:
        return reply
    ciphertexts = Reply.from_bytes(reply, "a sum").ciphertexts
    encrypt = public_key.create_encryptor(SUM_LEVEL)
    terms = [
        list(map(encrypt, std * sample_packed_noise(len(ciphertexts))))
        for std in (scaled_std, scaled_std * _DITHER_FRACTION)
    ]
    return add_ciphertexts(("a sum", term) for term in (ciphertexts, *terms))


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
        """Return `reply` with Gaussian noise whose standard deviations are the encrypted `scales`.

        If there are two scales, the second applies to the packed sum at `last_index`, and the first
        to all others.
        """
        evaluator, upload, name = self.evaluator, self.evaluator.backend.upload, "a noise request"
        ciphertexts = Reply.from_bytes(reply, name).ciphertexts
        if not (ciphertexts and 1 <= len(scales) <= 2):
            raise MalformedDataError.describe(name, "it needs a sum, and one or two scales")
        shape = len(ciphertexts) * MAX_PACKING_FACTOR, HIDDEN_SIZE
        normal = sample_complex_normal(*shape)
        scale_indices = (np.arange(shape[0]) == last_index)[:, None] * (len(scales) - 1)
        encrypt = self.public_key.create_encryptor(HIDDEN_LEVEL)
        terms = []
        for index in range(len(scales)):
            slots = pack_slots(normal * (scale_indices == index), MAX_PACKING_FACTOR)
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
