"""The settings that say how a table is read. Importing them loads neither pandas nor Arrow."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fairveil.core.settings import ConfigSection, Labels, create_optional_field


def _validate_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding, such as utf-8, cp1251 or gbk") from None
    return name


def _convert_separator(name: str) -> str:
    separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(name, name)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
        raise ValueError("should be `tab`, `space` or one ASCII character, such as ';'")
    return separator


Encoding = Annotated[str, AfterValidator(_validate_encoding)]
Separator = Annotated[str, AfterValidator(_convert_separator)]


class ParserOptions(ConfigSection):
    """Settings that resolve what a file leaves ambiguous."""

    sheet: str | None = None
    decimal: Literal["point", "comma"] | None = None
    day_first: bool | None = None
    member: str | None = create_optional_field(None)  # the file within an archive
    encoding: Encoding | None = create_optional_field(None)
    separator: Separator | None = create_optional_field(None)
    quoted: bool | None = create_optional_field(None)  # whether double quotes enclose values
    header_row: Annotated[int, Field(ge=0, strict=True)] | None = create_optional_field(None)
    columns: tuple[str, ...] = create_optional_field(())
    # Further missing-value codes: for all columns, or by column name.
    missing_values: Labels | dict[str, Labels] = create_optional_field(())
    # Texts such as NA that must not be read as missing.
    literal_values: tuple[str, ...] = create_optional_field(())
    # Columns that keep their numeric codes in place of the file's value labels.
    ignore_labels: tuple[str, ...] = create_optional_field(())
    # Whether 12% is 0.12, which is the default, or 12.
    percent: Literal["fraction", "number"] | None = create_optional_field(None)
    duration: Literal["days", "text"] | None = create_optional_field(None)  # by default, days
    # Whether to detect rows of units, rows of totals and a truncated last row.
    check_rows: bool | None = create_optional_field(None)

    def get_parser_options(self) -> "ParserOptions":
        """Return a plain `ParserOptions`, without the fields that a subclass adds."""
        return ParserOptions(**{name: getattr(self, name) for name in ParserOptions.model_fields})


DEFAULT_OPTIONS = ParserOptions()
# The options that models and key files of formats 1 and 2 imply.
FORMAT_2_OPTIONS = ParserOptions(percent="number", duration="text")
