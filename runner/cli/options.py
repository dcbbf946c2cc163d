"""The options, the console and the validation that several commands share."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fairveil.core.errors import UserError
from fairveil.runner.reporting.console import create_console

console = create_console()
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is already in --out.")]
TaskOption = Annotated[
    Literal["binary", "multiclass", "regression"] | None,
    typer.Option(help="What is predicted: two labels, classes or an amount. Inferred by default."),
]
PublicKeyPath = Annotated[
    Path, typer.Argument(metavar="public.key", help="The key holder's public key.")
]


def _declare_option(value_type: Any, description: str, *flags: str) -> Any:
    option = typer.Option(*flags, help=description, rich_help_panel="Reading the table")
    return Annotated[value_type | None, option]


# One command-line option for each field of `ParserOptions`.
READER_OPTIONS = {
    "encoding": _declare_option(str, "The text encoding, such as cp1251."),
    "separator": _declare_option(str, "tab, space or one character."),
    "quoted": _declare_option(bool, "Whether quotes enclose values.", "--quoted/--no-quoted"),
    "header_row": _declare_option(int, "The header's row number; 0 if there is none."),
    "columns": _declare_option(str, "The names of all columns: a,b,c."),
    "missing_values": _declare_option(
        str, "More codes for a missing value: -9,refused or {income: [999]}."
    ),
    "literal_values": _declare_option(str, "Values that are not missing, such as NA."),
    "ignore_labels": _declare_option(str, "Columns whose value labels are not applied: a,b."),
    "decimal": _declare_option(Literal["point", "comma"], "The decimal mark."),
    "day_first": _declare_option(bool, "The order in 01/02/2024.", "--day-first/--month-first"),
    "percent": _declare_option(Literal["fraction", "number"], "Whether 12% is 0.12 or 12."),
    "duration": _declare_option(Literal["days", "text"], "How a typed duration is read."),
    "check_rows": _declare_option(
        bool, "Whether to detect units, totals and a truncated row.", "--check-rows/--no-check-rows"
    ),
    "sheet": _declare_option(str, "The sheet of a workbook."),
    "member": _declare_option(str, "The file within an archive."),
}


def add_reader_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the keyword parameter `parser_options` of `command` by `READER_OPTIONS`."""

    def run_command(**arguments: Any) -> None:
        from fairveil.core.parsing.options import ParserOptions
        from fairveil.core.settings import validate_settings

        values = {name: arguments.pop(name) for name in READER_OPTIONS}
        for name in ("columns", "missing_values", "literal_values", "ignore_labels"):
            values[name] = parse_collection(values[name], f"--{name.replace('_', '-')}")
        command(**arguments, parser_options=validate_settings(ParserOptions, values, "--"))

    declared = inspect.signature(command, annotation_format=Format.FORWARDREF).parameters
    parameters = [parameter for name, parameter in declared.items() if name != "parser_options"] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in READER_OPTIONS.items()
    ]
    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def parse_collection(text: str | None, option: str) -> Any:
    """Parse `text` as a YAML list or mapping if it starts like one, or else split it at commas.

    `option` names the command-line option in an error message.
    """
    if text is None or not text.startswith(("[", "{")):
        return text and [value.strip() for value in text.split(",")]
    from fairveil.runner.config.yaml_files import parse_yaml

    return parse_yaml(text, option)


def validate_output_path(out: Path, overwrite: bool, source: Path, option: str = "--out") -> None:
    """Refuse an `out` that is the file `source` or a secret key, or exists without `overwrite`."""
    from fairveil.tasks.io.container import detect_kind

    if out.exists() and source.exists() and out.samefile(source):
        raise UserError(f"{out} is the input. Choose another {option}.")
    if detect_kind(out) == "secret-key":
        raise UserError(
            f"{out} is a secret key, which is never overwritten. Choose another {option}."
        )
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Choose another {option}, or add --overwrite.")
