"""The keys that owners and workers hold. None of them can decrypt."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import tenseal.sealapi as seal

from fairveil.models.ckks.context import encode_slots, get_context
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.parameters import FRESH_LEVEL, PRIMES, get_galois_element
from fairveil.models.ckks.serialization import load_object, parse_ciphertext, save_object

# From slot values, multiplied by their scale, to a serialized ciphertext.
type Encryptor = Callable[[np.ndarray], bytes]


@dataclass(frozen=True)
class PublicKey:
    """What an owner needs to encrypt rows. `name` is for error messages."""

    key: bytes = field(repr=False)
    name: str = "the public key"

    def create_encryptor(self, level: int = FRESH_LEVEL) -> Encryptor:
        encryptor = seal.Encryptor(get_context(), load_object(self.key, seal.PublicKey, self.name))

        def encrypt(slots: np.ndarray) -> bytes:
            ciphertext = seal.Ciphertext()
            encryptor.encrypt(encode_slots(slots, level), ciphertext)
            return save_object(ciphertext)

        return encrypt


@dataclass(frozen=True)
class EvaluationKeys:
    """What a worker needs to compute on ciphertexts. `name` is for error messages.

    The keys are stored with a seed in place of half their polynomials, which SEAL expands.
    Loaded, a switching key is [digit, 2, prime, coefficient].
    """

    relinearization: bytes = field(repr=False)
    rotation: bytes = field(repr=False)
    name: str = "the evaluation key"

    def load_relinearization_key(self) -> np.ndarray:
        keys = load_object(self.relinearization, seal.RelinKeys, self.name)
        return self._extract_key(keys, 2, "relinearization")

    def load_rotation_keys(self, steps: Collection[int]) -> dict[int, np.ndarray]:
        if not steps:
            return {}
        keys = load_object(self.rotation, seal.GaloisKeys, self.name)
        return {
            step: self._extract_key(keys, get_galois_element(step), f"rotation by {step}")
            for step in steps
        }

    def _extract_key(
        self, keys: seal.RelinKeys | seal.GaloisKeys, index: int, purpose: str
    ) -> np.ndarray:
        if not keys.has_key(index) or len(digits := keys.key(index)) != FRESH_LEVEL:
            raise MalformedDataError.describe(self.name, f"it has no key for {purpose}")
        return np.stack([parse_ciphertext(save_object(d), len(PRIMES), self.name) for d in digits])
