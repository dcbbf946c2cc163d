"""Secure aggregation by pairwise masks, after Bonawitz et al. (2017), without dropout recovery.

Each pair of sites agrees on a secret by X25519. For every round, HKDF derives a key from it, and
AES-256 in counter mode expands that into a mask. One site of the pair adds the mask and the other
subtracts it, modulo 2⁶⁴. So each site's vector is uniform, and the masks cancel in the total.
"""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fairveil.core.errors import UserError

WORD = np.dtype("<i8")  # NumPy's integer arrays wrap around, so their arithmetic is modulo 2⁶⁴


def generate_private_key() -> bytes:
    return X25519PrivateKey.generate().private_bytes_raw()


def derive_public_key(private_key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


class PairwiseMasks:
    """The masks that one site shares with each of the others.

    Args:
        private_key: This site's X25519 key.
        public_keys: The keys of all the sites, this one's included.

    Raises:
        UserError: If a key is invalid or occurs twice.
    """

    def __init__(self, private_key: bytes, public_keys: Sequence[bytes]) -> None:
        own, key = derive_public_key(private_key), X25519PrivateKey.from_private_bytes(private_key)
        if len(set(public_keys)) < len(public_keys):
            raise UserError("two sites of the roster have the same key.")
        try:
            self._pairs = [
                (np.add if own < other else np.subtract, secret)
                for other in public_keys
                if other != own
                for secret in [key.exchange(X25519PublicKey.from_public_bytes(other))]
            ]
        except ValueError:
            raise UserError("a site of the roster has an invalid key.") from None

    def mask_values(self, values: np.ndarray, context: bytes) -> bytes:
        """Mask the integers `values`. No two calls may have the same `context`.

        The masks cancel only if all sites give the same `context`.
        """
        masked, zeros = values.astype(WORD), bytes(len(values) * WORD.itemsize)
        for combine, secret in self._pairs:
            key = HKDF(SHA256(), 32, None, b"fairveil mask " + context).derive(secret)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(zeros)
            combine(masked, np.frombuffer(stream, WORD), out=masked)
        return masked.tobytes()
