"""Open a table's bytes, which may be compressed or a member of an archive."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from fairveil.core.errors import UserError, format_key, format_names, suggest_name
from fairveil.tasks.io.limits import (
    MAX_BYTES,
    MAX_EXPANSION_RATIO,
    MAX_HEADER_ROW,
    count_line_breaks,
    validate_expansion,
    validate_size,
)

TEXT_SUFFIXES = {".csv", ".tsv", ".tab", ".psv", ".data", ".test"}
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_METADATA = re.compile(r"(^|/)(__MACOSX/|\.[^./]|~\$)")
_DOCUMENTATION = re.compile(
    r"read.?me|(licen[cs]e|code.?book|dictionary)(\.\w+)?$|\.names$", re.IGNORECASE
)
_CHUNK_SIZE, _MAX_UNSCANNED_BYTES = 2**20, 2**26
_WEB_PAGE = re.compile(
    rb"(?is)[\s\xef\xbb\xbf\xfe\xff]*+(<\?xml[^>]*>\s*|<!--.*?-->\s*)*+"
    rb"<(!doctype\s+html|html|head|body|meta|script|table)(>\s*(<|$)|[\s/][^<>]*>)"
)
_SIGNATURE_BYTE_COUNT = 4096


class Payload(NamedTuple):
    content: bytes
    suffix: str  # the suffix of the unpacked file
    member: str | None  # the member that was chosen, if an archive has several


def read_payload(
    path: Path, member: str | None, default_member: str | None, binary_suffixes: Collection[str]
) -> Payload:
    """Read and decompress the file at `path`, or one member if it is an archive.

    The member is `member`, or else `default_member` if the archive has it, or else the only table.
    A large file is scanned in chunks first, so one that exceeds a limit takes little memory.
    """

    def select_member(names: Sequence[str]) -> str:
        if name := member or (default_member in names and default_member):
            if name not in names:
                raise UserError(
                    f"{path}, {format_key('member')}: no file {name!r}. {suggest_name(name, names)}"
                )
            return name
        return _find_table(names, {*TEXT_SUFFIXES, *binary_suffixes}, path)

    file_size = path.stat().st_size
    validate_size(str(path), byte_count=file_size)
    with path.open("rb") as file:  # a decompressor would fail on a web page with another cause
        _reject_web_page(file.read(_SIGNATURE_BYTE_COUNT), path)
    with _open_stream(path, select_member) as (stream, name, selected_member):
        suffix = PurePosixPath(name).suffix.lower()
        chunk, byte_count, line_count = stream.read(_MAX_UNSCANNED_BYTES), 0, 0
        _reject_web_page(chunk[:_SIGNATURE_BYTE_COUNT], path)
        if len(chunk) < _MAX_UNSCANNED_BYTES:
            return Payload(chunk, suffix, selected_member)
        # A quoted cell may span lines, and a character in UTF-16 may hold the byte of a line break.
        has_row_per_line = suffix not in (*binary_suffixes, ".arff")
        while chunk:
            byte_count += len(chunk)
            validate_expansion(str(path), file_size, byte_count)
            has_row_per_line = has_row_per_line and b'"' not in chunk and b"\0" not in chunk
            if has_row_per_line:
                line_count += count_line_breaks(chunk)
                validate_size(str(path), row_count=line_count - MAX_HEADER_ROW)
            chunk = stream.read(_CHUNK_SIZE)
        stream.seek(0)
        return Payload(stream.read(byte_count), suffix, selected_member)


def _reject_web_page(head: bytes, path: Path) -> None:
    """Raise `UserError` if `head`, the first bytes of the file at `path`, start an HTML page."""
    if _WEB_PAGE.match(head.replace(b"\0", b"")):
        raise UserError(
            f"{path}: this is a web page, and not a table. If it was a download, fetch the file "
            "that the page links to. If it shows the table, save that as CSV."
        )


@contextmanager
def _open_stream(
    path: Path, select_member: Callable[[Sequence[str]], str]
) -> Iterator[tuple[IO[bytes], str, str | None]]:
    """Yield the decompressed stream, its file name, and the selected member's name.

    The last is None unless the file is an archive with several members.
    """
    suffix, file_size = path.suffix.lower(), path.stat().st_size
    name = path.stem if suffix in _DECOMPRESSORS else path.name
    if suffix == ".gz" and file_size > MAX_BYTES / MAX_EXPANSION_RATIO:
        _validate_gzip_trailer(path)
    with _DECOMPRESSORS.get(suffix, open)(path, "rb") as stream:
        if suffix == ".zip":
            with zipfile.ZipFile(stream) as archive:
                names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
                name = select_member(names)
                validate_expansion(str(path), file_size, archive.getinfo(name).file_size)
                with archive.open(name) as file:
                    yield file, name, name if len(names) > 1 else None
        elif suffix == ".tgz" or name.lower().endswith(".tar"):
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                names = []
                for entry in tar:  # reaching the next entry decompresses this one
                    validate_expansion(str(path), file_size, entry.offset_data + entry.size)
                    if entry.isfile():
                        names.append(entry.name)
                name = select_member(names)
                extracted = tar.extractfile(name)
                assert extracted
                yield extracted, name, name if len(names) > 1 else None
        else:
            yield stream, name, None


def _validate_gzip_trailer(path: Path) -> None:
    """Check the decompressed size against the limit, without decompressing the file.

    The last four bytes of a gzip file hold that size modulo 2³².
    """
    with path.open("rb") as file:
        file.seek(-4, io.SEEK_END)
        validate_size(
            f"{path}, unless it is truncated,", byte_count=int.from_bytes(file.read(), "little")
        )


def _find_table(names: Sequence[str], suffixes: Collection[str], path: Path) -> str:
    """Return the only member that is neither a system's metadata nor documentation."""
    files = [name for name in names if not _METADATA.search(name)]
    data = [name for name in files if not _DOCUMENTATION.search(PurePosixPath(name).name)]
    tiers = (
        [name for name in data if PurePosixPath(name).suffix.lower() in tier]
        for tier in (suffixes, {".txt", ".dat"})
    )
    candidates = next(filter(None, tiers), files)
    if not candidates:
        raise UserError(f"{path} is an empty archive. Give a file that holds a table.")
    if len(candidates) > 1:
        raise UserError(
            f"{path} holds {format_names(candidates)}. Name the table in {format_key('member')}."
        )
    return candidates[0]
