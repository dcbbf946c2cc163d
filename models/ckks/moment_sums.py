"""Moments that an owner computes in plaintext, and that the cluster adds up as ciphertexts.

An owner stores a section for each group, with the lower triangle of Σ x·xᵀ, and then one with each
group's Σ x. The real part is the negative label's sum, and the imaginary part the positive one's.
A section has the form of a `Reply`, so the cluster's noise and the decryption apply unchanged.
"""

from collections.abc import Iterable, Iterator
from itertools import starmap

import numpy as np

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.messages import Reply
from fairveil.models.ckks.packing import MAX_PACKING_FACTOR, pack_slots
from fairveil.models.ckks.parameters import MOMENT_SCALE, SLOT_COUNT, SUM_LEVEL
from fairveil.models.ckks.public_keys import Encryptor
from fairveil.models.ckks.ring import MODULI, center_residues
from fairveil.models.ckks.serialization import parse_ciphertexts, serialize_ciphertext
from fairveil.models.quadratic.weights import HIDDEN_SIZE
from fairveil.models.target import BINARY_TARGET


def encrypt_moments(moments: np.ndarray, constant: float, encrypt: Encryptor) -> Iterator[bytes]:
    """Yield the sections of `moments` [stratum, width, width], by an encryptor at `SUM_LEVEL`."""
    by_label = BINARY_TARGET.unstack_strata(moments)
    by_group = by_label[:, 0] + 1j * by_label[:, 1]
    triangles = (matrix[np.tril_indices(len(matrix))] for matrix in by_group)
    for values in (*triangles, by_group[:, -1].ravel() / constant):
        yield encrypt_section(values, encrypt)


def encrypt_section(values: np.ndarray, encrypt: Encryptor) -> bytes:
    """Encrypt complex `values`, one in each lane, by an encryptor at `SUM_LEVEL`."""
    vectors = np.pad(values, (0, -len(values) % HIDDEN_SIZE)).reshape(-1, HIDDEN_SIZE)
    slots = pack_slots(vectors, MAX_PACKING_FACTOR) * MAX_PACKING_FACTOR * MOMENT_SCALE
    return Reply(ciphertexts=list(map(encrypt, slots))).to_bytes()


def add_sections(sections: Iterable[tuple[str, bytes]], value_count: int) -> bytes:
    """Add up sections of `value_count` values each, and return the total as a `Reply`.

    Raises:
        MalformedDataError: If a section is invalid. The message has the name that came with it.
    """
    expected_count = -(-value_count // SLOT_COUNT)

    def parse_section(name: str, section: bytes) -> tuple[str, list[bytes]]:
        ciphertexts = Reply.from_bytes(section, name).ciphertexts
        if len(ciphertexts) != expected_count:
            reason = f"its sums have {len(ciphertexts)} ciphertexts in place of {expected_count}"
            raise MalformedDataError.describe(name, reason)
        return name, ciphertexts

    return add_ciphertexts(starmap(parse_section, sections))


def add_ciphertexts(terms: Iterable[tuple[str, list[bytes]]]) -> bytes:
    """Add up named, equally long lists of ciphertexts at `SUM_LEVEL`, and return a `Reply`."""
    total = None
    for name, ciphertexts in terms:
        residues = parse_ciphertexts(ciphertexts, SUM_LEVEL, name)
        total = (residues if total is None else total + residues) % MODULI[:SUM_LEVEL, None]
    if total is None:
        raise MalformedDataError.describe("the request", "it names no rows")
    return Reply(ciphertexts=list(map(serialize_ciphertext, center_residues(total)))).to_bytes()
