"""The keys that owners and workers hold. None of them can decrypt."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import tenseal.sealapi as seal

from fairveil.models.ckks.context import encode_slots, get_context
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.parameters import FRESH_LEVEL, PRIMES, get_galois_element
from fairveil.models.ckks.serialization import load_object, parse_ciphertexts, save_object

# From slot values, multiplied by their scale, to a serialized ciphertext.
type Encryptor = Callable[[np.ndarray], bytes]


@dataclass(frozen=True)
class PublicKey:
    """The key with which an owner encrypts rows. `name` is for error messages."""

    key: bytes = field(repr=False)
    name: str = "the public key"

    def create_encryptor(self, level: int = FRESH_LEVEL) -> Encryptor:
        encryptor = seal.Encryptor(get_context(), load_object(self.key, seal.PublicKey, self.name))

        def encrypt(slots: np.ndarray) -> bytes:
            ciphertext = seal.Ciphertext()
            encryptor.encrypt(encode_slots(slots, level), ciphertext)
            return save_object(ciphertext)

        return encrypt


class KeySource(Protocol):
    """The keys with which a worker switches keys. Each is returned as [digit, 2, prime].

    A key that is missing or invalid raises `MalformedDataError`.
    """

    def load_relinearization_key(self) -> np.ndarray:
        """Return the key from s² to s."""

    def load_rotation_keys(self, steps: Collection[int]) -> dict[int, np.ndarray]:
        """Return the key for a rotation by each of `steps`."""


@dataclass(frozen=True)
class EvaluationKeys:
    """A `KeySource` in bytes, for another process. `name` is for error messages.

    The keys are stored with a seed in place of half their polynomials, which SEAL expands.
    """

    relinearization: bytes = field(repr=False)
    rotation: bytes = field(repr=False)
    name: str = "the evaluation key"

    def load_relinearization_key(self) -> np.ndarray:
        keys = load_object(self.relinearization, seal.RelinKeys, self.name)
        return _extract_relinearization_key(keys, self.name)

    def load_rotation_keys(self, steps: Collection[int]) -> dict[int, np.ndarray]:
        if not steps:
            return {}
        keys = load_object(self.rotation, seal.GaloisKeys, self.name)
        return _extract_rotation_keys(keys, steps, self.name)


@dataclass(frozen=True)
class LocalEvaluationKeys:
    """A `KeySource` in SEAL's objects, for a worker in the process that generated them."""

    relinearization: seal.RelinKeys
    rotation: seal.GaloisKeys

    def load_relinearization_key(self) -> np.ndarray:
        return _extract_relinearization_key(self.relinearization, EvaluationKeys.name)

    def load_rotation_keys(self, steps: Collection[int]) -> dict[int, np.ndarray]:
        return _extract_rotation_keys(self.rotation, steps, EvaluationKeys.name)


def _extract_relinearization_key(keys: seal.RelinKeys, name: str) -> np.ndarray:
    return _extract_key(keys, 2, name, "relinearization")


def _extract_rotation_keys(
    keys: seal.GaloisKeys, steps: Collection[int], name: str
) -> dict[int, np.ndarray]:
    return {
        step: _extract_key(keys, get_galois_element(step), name, f"rotation by {step}")
        for step in steps
    }


def _extract_key(
    keys: seal.RelinKeys | seal.GaloisKeys, index: int, name: str, purpose: str
) -> np.ndarray:
    if not keys.has_key(index) or len(digits := keys.key(index)) != FRESH_LEVEL:
        raise MalformedDataError.describe(name, f"it has no key for {purpose}")
    return parse_ciphertexts(list(map(save_object, digits)), len(PRIMES), name)
