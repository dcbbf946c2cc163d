"""The data owners' part: encrypt rows, their groups alone, or columns to count."""

from collections.abc import Iterable, Iterator

import numpy as np

from fairveil.models.ckks.layout import get_row_slots, split_into_blocks
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.parameters import GROUP_SCALE, ROW_SCALE, SLOT_COUNT
from fairveil.models.ckks.public_keys import Encryptor
from fairveil.models.quadratic.aggregator import PlaintextAggregator
from fairveil.models.quadratic.labels import encode_outputs
from fairveil.models.target import BINARY_TARGET, BinaryTarget, Target

_TOLERANCE = 1 + 1e-6


def encrypt_rows(
    rows: PlaintextAggregator, encrypt: Encryptor, replica_count: int = 1
) -> Iterator[bytes]:
    """Yield the serialized `Block`s of each batch in turn. See `encrypt_block`."""
    for batch in rows.batches:
        for indices in split_into_blocks(batch):
            yield encrypt_block(rows, indices, encrypt, replica_count)


def encrypt_block(
    rows: PlaintextAggregator, indices: np.ndarray, encrypt: Encryptor, replica_count: int = 1
) -> bytes:
    """Encrypt the features, labels and groups of the rows at `indices`.

    With one group, the only indicator is the label: the pair of `encode_outputs`.

    Raises:
        ValueError: If a row fails `validate_rows`.
    """
    validate_rows(x := rows.x[indices])
    groups = _encode_groups(rows.sensitive_features[indices], rows.group_count)
    labels = _encode_labels(rows.labels[indices], rows.target)
    indicators = labels * groups * (x[:, -1] > 0)  # 0 for a null row
    return Block(
        features=_encrypt_columns(ROW_SCALE * x.T, encrypt, replica_count),
        indicators=_encrypt_columns(ROW_SCALE * indicators, encrypt, replica_count),
    ).to_bytes()


def validate_rows(x: np.ndarray) -> None:
    """Raise `ValueError` if a row's norm exceeds 1, or an entry exceeds its last, constant one.

    The scales and the noise's sensitivity rest on those bounds.
    """
    if not (np.linalg.norm(x, axis=1) <= _TOLERANCE).all():
        raise ValueError("a row's norm exceeds 1, so the sums could overflow the ciphertext")
    if (np.abs(x) > _TOLERANCE * x[:, -1:]).any():
        raise ValueError("an entry exceeds the constant, so the sums could overflow the ciphertext")


def encrypt_groups(groups: np.ndarray, group_count: int, encrypt: Encryptor) -> list[bytes]:
    """Encrypt one block's indicator of each group, and last that of the people who have none."""
    return _encrypt_columns(GROUP_SCALE * _encode_groups(groups, group_count + 1), encrypt)


def encrypt_counted_columns(
    columns: np.ndarray, labels: np.ndarray, encrypt: Encryptor
) -> list[bytes]:
    """Encrypt one block's `columns` [column, row], with an encryptor at `SUM_LEVEL`."""
    return _encrypt_columns(ROW_SCALE * columns * _encode_labels(labels), encrypt)


def _encode_labels(labels: np.ndarray, target: Target = BINARY_TARGET) -> np.ndarray:
    """Return each row's pair of correct outputs as one complex number."""
    if isinstance(target, BinaryTarget):
        labels = labels.astype(int)  # an owner's labels may be booleans
    return encode_outputs(target, labels) @ np.array([1, 1j])


def _encode_groups(groups: np.ndarray, group_count: int) -> np.ndarray:
    return groups == np.arange(group_count)[:, None]


def _encrypt_columns(
    columns: Iterable[np.ndarray], encrypt: Encryptor, replica_count: int = 1
) -> list[bytes]:
    ciphertexts = []
    for values in columns:
        slots = np.zeros(SLOT_COUNT, values.dtype)
        slots[get_row_slots(len(values), replica_count)] = values
        ciphertexts.append(encrypt(slots))
    return ciphertexts
