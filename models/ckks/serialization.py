"""Convert between SEAL's objects, SEAL's byte format and arrays of residues.

All bytes from another party pass through here, and are validated before a kernel reads them.
A serialized object is a header and a body, which SEAL compresses with Zstandard. A ciphertext's
body is its metadata, a nested header, a count, and uint64 [polynomial][prime][coefficient].
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow

from fairveil.core.system.scratch import open_scratch_path
from fairveil.models.ckks.context import get_context, get_parameters_id
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.parameters import DEGREE
from fairveil.models.ckks.ring import MODULI, center_residues, uncenter_residues

_HEADER = struct.Struct("<HBBBBHQ")  # magic, header size, version (2), compression, 0, total size
_METADATA = struct.Struct("<4Q?QQQdQ")  # id, NTT form, size, degree, level, scale, correction
_COUNT = struct.Struct("<Q")
_MAGIC, _MAJOR_VERSION, _MINOR_VERSION = 0xA15E, 4, 3
_UNCOMPRESSED, _ZSTANDARD = 0, 2


def save_object(seal_object: Any) -> bytes:
    with open_scratch_path(in_memory=True) as path:  # SEAL's binding takes only paths
        seal_object.save(str(path))
        return path.read_bytes()


def load_object(data: bytes, seal_class: type, name: str) -> Any:
    """Load a `seal_class`, which SEAL validates. Raises `MalformedDataError`, naming `name`."""
    seal_object = seal_class()
    with open_scratch_path(in_memory=True) as path:
        path.write_bytes(data)
        try:
            seal_object.load(get_context(), str(path))
        except (RuntimeError, ValueError, MemoryError) as error:
            reason = f"SEAL cannot load it as {seal_class.__name__} ({error})"
            raise MalformedDataError.describe(name, reason) from None
    return seal_object


def parse_ciphertext(
    data: bytes, level: int, name: str, out: np.ndarray | None = None
) -> np.ndarray:
    """Return the centered residues [2, level, DEGREE] of a ciphertext at `level`.

    Raises `MalformedDataError`, naming `name`, for anything else.
    """
    try:
        return center_residues(_parse_residues(data, level), out)
    except ValueError as error:
        raise MalformedDataError.describe(name, error) from None


def parse_ciphertexts(ciphertexts: Sequence[bytes], level: int, name: str) -> np.ndarray:
    residues = np.empty((len(ciphertexts), 2, level, DEGREE))
    for data, out in zip(ciphertexts, residues, strict=True):
        parse_ciphertext(data, level, name, out)
    return residues


def serialize_ciphertext(residues: np.ndarray) -> bytes:
    """Write centered residues [polynomial, prime, DEGREE] in SEAL's uncompressed format."""
    body = _pack_metadata(*residues.shape[:2]) + _pack_array_prefix(residues.size)
    body += uncenter_residues(residues).tobytes()
    return _pack_header(len(body)) + body


def _parse_residues(data: bytes, level: int) -> np.ndarray:
    if not isinstance(data, bytes) or len(data) < _HEADER.size:
        raise ValueError("a ciphertext is truncated")
    magic, _, major_version, _, compression, _, size = _HEADER.unpack_from(data)
    if (magic, major_version) != (_MAGIC, _MAJOR_VERSION):
        raise ValueError(f"a ciphertext is not in the format of SEAL {_MAJOR_VERSION}")
    if size != len(data):
        raise ValueError(f"a ciphertext is truncated or padded: {len(data):,} of {size:,} bytes")
    count = 2 * level * DEGREE
    prefix_size = _METADATA.size + _HEADER.size + _COUNT.size
    body = memoryview(data)[_HEADER.size :]
    other_parameters = f"a ciphertext does not have fairveil's parameters at level {level}"
    if compression == _ZSTANDARD:
        try:  # the expected size also bounds what a crafted stream can allocate
            body = memoryview(pyarrow.decompress(body, prefix_size + 8 * count, "zstd"))
        except OSError:
            raise ValueError(f"{other_parameters}, or its compressed body is corrupt") from None
    elif compression != _UNCOMPRESSED:
        raise ValueError(f"a ciphertext has the unsupported compression mode {compression}")
    metadata = bytes(body[: _METADATA.size])
    if len(body) != prefix_size + 8 * count or metadata != _pack_metadata(2, level):
        raise ValueError(other_parameters)
    residues = np.frombuffer(body, "<u8", offset=prefix_size).reshape(2, level, DEGREE)
    residues = residues.astype(float)
    if (residues.max(axis=(0, 2)) >= MODULI[:level]).any():
        raise ValueError("a ciphertext has a residue that is out of range for its prime")
    return residues


@cache
def _pack_metadata(polynomial_count: int, level: int) -> bytes:
    return _METADATA.pack(*get_parameters_id(level), True, polynomial_count, DEGREE, level, 1.0, 1)


def _pack_array_prefix(count: int) -> bytes:
    return _pack_header(_COUNT.size + 8 * count) + _COUNT.pack(count)


def _pack_header(body_size: int) -> bytes:
    version = _MAJOR_VERSION, _MINOR_VERSION
    return _HEADER.pack(_MAGIC, _HEADER.size, *version, _UNCOMPRESSED, 0, _HEADER.size + body_size)
