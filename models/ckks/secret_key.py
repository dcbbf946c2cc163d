"""The secret key, and everything that SEAL does with it. No worker imports this module."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tenseal.sealapi as seal

from fairveil.models.ckks.context import encode_slots, get_context, get_encoder
from fairveil.models.ckks.parameters import FRESH_LEVEL, ROTATION_STEPS, get_galois_element
from fairveil.models.ckks.public_keys import (
    Encryptor,
    EvaluationKeys,
    LocalEvaluationKeys,
    PublicKey,
)
from fairveil.models.ckks.serialization import load_object, save_object


@dataclass(frozen=True)
class SecretKey:
    """The key that decrypts. `name` is for error messages."""

    key: bytes = field(repr=False)
    name: str = "the secret key"

    def __reduce__(self) -> Any:
        raise TypeError("a secret key is never pickled, so that it cannot enter Ray or a file")

    def create_encryptor(self, level: int = FRESH_LEVEL) -> Encryptor:
        """Return a symmetric encryptor, which takes half the time of the public key's."""
        encryptor = seal.Encryptor(get_context(), self._loaded)

        def encrypt(slots: np.ndarray) -> bytes:
            ciphertext = seal.Ciphertext()
            encryptor.encrypt_symmetric(encode_slots(slots, level), ciphertext)
            return save_object(ciphertext)

        return encrypt

    def decrypt(self, ciphertexts: Sequence[bytes], name: str) -> np.ndarray:
        """Return the slots of `ciphertexts`. `name` is for error messages.

        This is the only function in fairveil that decrypts.
        """
        decryptor, slots = seal.Decryptor(get_context(), self._loaded), []
        for data in ciphertexts:
            plaintext = seal.Plaintext()
            decryptor.decrypt(load_object(data, seal.Ciphertext, name), plaintext)
            slots.append(get_encoder().decode_complex(plaintext))
        return np.array(slots)

    @cached_property
    def _loaded(self) -> seal.SecretKey:
        return load_object(self.key, seal.SecretKey, self.name)


def generate_keys(
    rotation_steps: Iterable[int] = ROTATION_STEPS,
) -> tuple[SecretKey, PublicKey, EvaluationKeys]:
    """Generate the secret, public and evaluation keys.

    Keys that are stored need all of `ROTATION_STEPS`, so that they serve any layout.
    """
    generator, public_key = seal.KeyGenerator(get_context()), seal.PublicKey()
    generator.create_public_key(public_key)
    rotation = generator.create_galois_keys([get_galois_element(s) for s in rotation_steps if s])
    return (
        SecretKey(save_object(generator.secret_key())),
        PublicKey(save_object(public_key)),
        EvaluationKeys(save_object(generator.create_relin_keys()), save_object(rotation)),
    )


def generate_local_keys(rotation_steps: Iterable[int]) -> tuple[SecretKey, LocalEvaluationKeys]:
    """Generate the keys for a key holder and a worker that share this process."""
    generator = seal.KeyGenerator(get_context())
    keys = LocalEvaluationKeys(seal.RelinKeys(), seal.GaloisKeys())
    generator.create_relin_keys(keys.relinearization)
    generator.create_galois_keys(
        [get_galois_element(s) for s in rotation_steps if s], keys.rotation
    )
    return SecretKey(save_object(generator.secret_key())), keys
