"""Detect a file's encoding with chardet, and convert its bytes to UTF-8."""

import codecs
import re
from itertools import filterfalse, islice

import pyarrow as pa

from fairveil.core.errors import UserError, format_key, format_names

_WESTERN_ENCODING = "cp1252"
_SAMPLE_LINE_COUNT, _SAMPLE_BYTE_COUNT = 2000, 2**16
# A unit such as m², or a symbol that stands alone such as £, is no evidence of a language.
_SYMBOLS = "€£¥¢§©®™°ºª²³±×÷¼½¾‰•·…–—‘’“”«»\u00a0".encode(_WESTERN_ENCODING)
_WORD = re.compile(rb"(?![ck]?m[\xb2\xb3]\B)[A-Za-z\x80-\xff]{2,}|[^\0-\x7f%s]" % _SYMBOLS)
_WESTERN_WORD = re.compile(r"[àé]|(?=.*[A-Za-z])[“«¿¡°µ]?[A-ZÀ-ÏÑ-ÖØ-Ü’]*[a-zß-ïñ-öø-ü’]*[”»º]?")
# chardet cannot rank one letter. Each of these is Western if it is a file's only non-ASCII word.
_WESTERN_INITIALS = {letter.encode(_WESTERN_ENCODING) for letter in "ÄÅÉÖØÜ"}
# chardet prefers Windows-1250 for many Spanish and Portuguese names, and for single words such as
# Età. So words with Western spelling stay Western down to this fraction of its best confidence.
_MIN_CONFIDENCE_RATIOS = (0.03, 0.17, 0.3)  # for one word, for two, and for more
_HINT = f"Set {format_key('encoding')} to its encoding"


def convert_to_utf_8(content: bytes, encoding: str, source: str) -> tuple[bytes, str]:
    """Return `content` as UTF-8 without a byte order mark, and the canonical name of `encoding`.

    Raises:
        UserError: `content` is not valid in `encoding`.
    """
    encoding = codecs.lookup(encoding).name
    is_utf_8 = encoding in ("utf-8", "utf-8-sig") or (encoding == "ascii" and content.isascii())
    if is_utf_8 and _is_utf_8(content):
        return content.removeprefix(codecs.BOM_UTF8), "utf-8"
    try:
        return content.decode(encoding).removeprefix("\ufeff").encode(), encoding
    except UnicodeDecodeError as error:
        line_number = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{source}: line {line_number} is not valid {encoding}, at byte {error.start:,}. "
            f"{_HINT}, such as cp1252, cp1251 or gbk, or correct that line."
        ) from None


def detect_encoding(content: bytes, default: str | None, source: str) -> str:
    """Return the Unicode encoding of `content`, or else the code page `default` or Windows-1252.

    A Western `default` is validated against `content`, because `init` may have inferred it from
    another file. Any other was declared, and chardet cannot confirm every code page.

    Raises:
        UserError: chardet takes `content` for binary data or for another code page. A table has
            too few words to tell which one, so its guess is only suggested.
    """
    head = content[:_SAMPLE_BYTE_COUNT]
    has_null_bytes = b"\0" in head  # UTF-16 and UTF-32 have one in each separator
    detected = next(iter(_rank_encodings(head)), "") if has_null_bytes else ""
    if detected.startswith(("utf-16", "utf-32")):
        return detected
    if content.startswith(codecs.BOM_UTF8) or _is_utf_8(content):
        return "utf-8"
    if has_null_bytes and not detected:
        raise UserError(
            f"{source} cannot be read as text. {_HINT}, or give it the suffix of its format."
        )
    code_page = codecs.lookup(default or "utf-8").name
    if code_page.startswith(("ascii", "utf")):
        code_page = _WESTERN_ENCODING
    if code_page not in (_WESTERN_ENCODING, "iso8859-1"):
        return code_page
    lines = islice(filterfalse(bytes.isascii, content.splitlines()), _SAMPLE_LINE_COUNT)
    words = list(filterfalse(bytes.isascii, dict.fromkeys(_WORD.findall(b"\n".join(lines)))))
    if any(map(_is_utf_8, words)):  # decoding then reports the invalid byte, and garbles nothing
        return "utf-8"
    if words and not (len(words) == 1 and words[0] in _WESTERN_INITIALS):
        _validate_western(words, source)
    return code_page


def _validate_western(words: list[bytes], source: str) -> None:
    """Raise `UserError` unless chardet finds the non-ASCII `words` plausible in Windows-1252."""
    sample = b",".join(words) + b","
    text, confidences = sample.decode(_WESTERN_ENCODING, "replace"), _rank_encodings(sample)
    western = [name for name in confidences if sample.decode(name, "replace") == text]
    best = next(iter(confidences), None)
    if best in western:
        return
    if best and western and all(map(_WESTERN_WORD.fullmatch, text.split(",")[:-1])):
        min_ratio = _MIN_CONFIDENCE_RATIOS[: len(words)][-1]
        if confidences[western[0]] >= min_ratio * confidences[best]:
            return
    readings = [
        f"in {name} it has {format_names(sample.decode(name, 'replace').split(',')[:-1], 3)}"
        for name in filter(None, [best, _WESTERN_ENCODING])
    ]
    raise UserError(
        f"{source} is not UTF-8, and may not be Windows-1252: {'; '.join(readings)}. {_HINT}."
    )


def _rank_encodings(sample: bytes) -> dict[str, float]:
    """Return chardet's confidence in each encoding that can decode `sample`, the best first."""
    import chardet  # slow to import

    era = chardet.EncodingEra
    results = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=era.MODERN_WEB | era.LEGACY_MAC | era.DOS,
        compat_names=False,
        no_match_encoding=None,
    )
    return {result["encoding"]: result["confidence"] for result in results if result["encoding"]}


def _is_utf_8(content: bytes) -> bool:
    """Validate `content` with Arrow, which needs no copy of it."""
    offsets = pa.array([0, len(content)], pa.int64()).buffers()[1]
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(content)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
