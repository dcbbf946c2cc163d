"""Read and write the files that pass between parties. They hold bytes and JSON, and no code.

    fairveil KIND VERSION \\n | part | part | … | index | the index's length | the index's SHA-256

The index is JSON: a header, and the length and SHA-256 of each part. So every byte is checked, and
any part can be read by itself. Checksums detect corruption, but do not authenticate a file.
"""

import json
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import PRIVATE_MODE, open_atomic
from fairveil.core.system.scratch import open_scratch_path

# Format 2 of keys adds knots to a schema, and that of rows adds indices and files to count.
# Format 3 of keys adds the reader keys `percent` and `duration` to a schema. Format 3 of rows
# and format 2 of indices add null rows. Format 2 of scoring requests adds the number of trials.
FORMAT_VERSIONS = {
    "secret-key": 3,
    "public-key": 3,
    "encrypted-rows": 3,
    "index": 2,
    "scoring-request": 2,
}
Kind = Literal["secret-key", "public-key", "encrypted-rows", "index", "scoring-request"]
# The kinds that are written with `PRIVATE_MODE`, with the warning for one that is given by mistake.
_PRIVATE_KINDS = {
    "secret-key": " Never pass a secret key on.",
    "index": " An index is for the attribute owner alone.",
}
KIND_DESCRIPTIONS = {
    "secret-key": "a secret key",
    "public-key": "a public key",
    "encrypted-rows": "a file of encrypted rows",
    "index": "an index",
    "scoring-request": "a scoring request",
}
_FOOTER = struct.Struct("<Q32s")


@dataclass(frozen=True)
class Part:
    """The location and SHA-256 digest of a range of bytes in a file."""

    path: Path
    start: int
    length: int
    digest: str

    def read(self) -> bytes:
        """Return the part's bytes, or raise `UserError` if they do not match `digest`."""
        with self.path.open("rb") as file:
            file.seek(self.start)
            data = file.read(self.length)
        if sha256(data).hexdigest() != self.digest:
            raise create_corruption_error(self.path)
        return data


@dataclass(frozen=True)
class Container:
    header: dict[str, Any]
    parts: list[Part]
    digest: str  # the index's SHA-256, which covers the header and every part
    version: int


def write_container(
    path: Path,
    kind: Kind,
    header: dict[str, Any],
    parts: Iterable[bytes],
    *,
    overwrite: bool = False,
) -> None:
    """Write a container of `kind` atomically, in the current format version.

    Raises:
        FileExistsError: `path` exists, and `overwrite` is false.
    """
    mode = PRIVATE_MODE if kind in _PRIVATE_KINDS else 0o666
    with open_atomic(path, mode=mode, overwrite=overwrite) as file:
        file.write(f"fairveil {kind} {FORMAT_VERSIONS[kind]}\n".encode())
        entries = [(file.write(part), sha256(part).hexdigest()) for part in parts]
        index = json.dumps(
            {"kind": kind, "version": FORMAT_VERSIONS[kind], "header": header, "parts": entries}
        ).encode()
        file.write(index + _FOOTER.pack(len(index), sha256(index).digest()))


@contextmanager
def spool_parts(contents: Iterable[bytes]) -> Iterator[list[Part]]:
    """Store `contents` in an unnamed file, for other processes on this machine to read."""
    with open_scratch_path(in_memory=False) as path:
        with path.open("wb") as file:
            parts = [
                Part(path, file.tell(), file.write(c), sha256(c).hexdigest()) for c in contents
            ]
        yield parts


def detect_kind(path: Path) -> str | None:
    """Return the kind that a file declares, or None if it is no container."""
    actual = _read_magic_line(path) if path.is_file() else None
    return actual[1].decode() if actual else None


def read_container(path: Path, kind: Kind, *, verify: bool = True) -> Container:
    """Read a container of `kind`. Without `verify`, a part is checked only when it is read."""
    if path.is_dir():
        raise UserError(f"{path} is a directory. Expected {KIND_DESCRIPTIONS[kind]}.")
    if not path.is_file():
        raise UserError(f"{path}: no such file. Expected {KIND_DESCRIPTIONS[kind]}.")
    magic_line = _read_magic_line(path)
    if not magic_line:
        raise UserError(
            f"{path} is not {KIND_DESCRIPTIONS[kind]} that fairveil wrote. Check the path."
        )
    actual, version = magic_line[1].decode(), int(magic_line[2])
    if version > FORMAT_VERSIONS.get(actual, 1):
        raise UserError(f"{path} has format {version}, of a newer fairveil. Upgrade.")
    if actual != kind:
        warning = _PRIVATE_KINDS.get(actual, "")
        raise UserError(
            f"{path} is {KIND_DESCRIPTIONS.get(actual, 'a file of an unknown kind')}. "
            f"Expected {KIND_DESCRIPTIONS[kind]}.{warning}"
        )
    try:
        container = _read_index(path, kind, magic_line.end())
    except (ValueError, LookupError, TypeError, RecursionError, struct.error):
        raise create_corruption_error(path) from None
    if version != container.version:
        raise create_corruption_error(path)
    for part in container.parts if verify else []:
        part.read()
    return container


def create_corruption_error(path: Path) -> UserError:
    return UserError(
        f"{path} is truncated or altered. Get another copy from the party that wrote it."
    )


def _read_magic_line(path: Path) -> re.Match[bytes] | None:
    with path.open("rb") as file:
        return re.match(rb"fairveil ([a-z-]+) (\d+)\n", file.read(64))


def _read_index(path: Path, kind: Kind, start: int) -> Container:
    """Read and verify the index. `start` is the offset of the first part."""
    with path.open("rb") as file:
        end = file.seek(max(0, path.stat().st_size - _FOOTER.size))
        length, digest = _FOOTER.unpack(file.read())
        if length >= end:
            raise ValueError("the index's length is out of range")
        file.seek(end - length)
        text = file.read(length)
    if sha256(text).digest() != digest:
        raise ValueError("the index does not match its digest")
    index, parts = json.loads(text), []
    for size, part_digest in index["parts"]:
        if not (isinstance(size, int) and 0 <= size <= end):
            raise ValueError("a part's length is out of range")
        parts.append(Part(path, start, size, part_digest))
        start += size
    if start != end - length or index["kind"] != kind or not isinstance(index["header"], dict):
        raise ValueError("the index does not match the file's size or kind")
    return Container(index["header"], parts, digest.hex(), index.get("version", 1))
