"""Convert a file's bytes to UTF-8. chardet names the encoding, unless a setting does."""

import codecs
import re

from fairveil.models.errors import UserError, format_key
from fairveil.models.parser_options import ParserOptions

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_ACCEPTED_ENCODINGS = (*_UNICODE_ENCODINGS, "cp1252")  # what Western spreadsheets save
# A table has too few words to tell these apart, so they are candidates only to be refused.
# cp1250, cp1257, cp874, cp932 and Big5 are absent, as chardet gives them to many Western tables.
_REJECTED_ENCODINGS = (
    *("cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp949", "gb18030", "mac-roman"),
)
_REMEDY = f"Set {format_key('encoding')} to its encoding, such as cp1252, cp1251 or gbk"


def convert_to_utf_8(
    content: bytes, options: ParserOptions, defaults: ParserOptions, source: str
) -> tuple[bytes, str]:
    """The text as UTF-8, and the encoding that it had.

    Raises `UserError` if the encoding needs a setting, or if `content` is not valid in it.
    """
    encoding = codecs.lookup(options.encoding or _select_encoding(content, defaults, source)).name
    is_utf_8 = encoding in ("ascii", "utf-8", "utf-8-sig")
    if is_utf_8 and content.isascii():
        return content, "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{source}: line {line} is not valid {encoding}, at byte {error.start:,}. {_REMEDY}, "
            "or correct that line."
        ) from None
    if is_utf_8:
        return content.removeprefix(codecs.BOM_UTF8), "utf-8"
    return text.removeprefix("\ufeff").encode(), encoding


def _select_encoding(content: bytes, defaults: ParserOptions, source: str) -> str:
    """The code page in `defaults`, which are another file's, applies if this one is not Unicode."""
    import chardet  # slow to import

    # The evidence begins at the first byte that is not ASCII.
    first_match = None if content.isascii() else re.search(rb"[\x80-\xff]", content)
    detected = chardet.detect(
        content,
        max_bytes=(first_match.start() if first_match else 0) + chardet.DEFAULT_MAX_BYTES,
        include_encodings=_ACCEPTED_ENCODINGS + _REJECTED_ENCODINGS,
        compat_names=False,
        no_match_encoding=None,
    )["encoding"]
    inherited = codecs.lookup(defaults.encoding or "utf-8").name
    if detected not in _UNICODE_ENCODINGS and inherited not in _UNICODE_ENCODINGS:
        return inherited
    if detected is None:
        raise UserError(
            f"{source} cannot be read as text. {_REMEDY}, or give it the suffix of its format."
        )
    if detected not in _ACCEPTED_ENCODINGS:
        raise UserError(
            f"{source} is not UTF-8 or UTF-16, and does not look like Windows-1252. {_REMEDY}."
        )
    # One invalid byte must be refused by position, and not garble every other row's UTF-8.
    is_damaged_utf_8 = detected == "cp1252" and not content.decode(errors="ignore").isascii()
    return "utf-8" if is_damaged_utf_8 else detected
