"""The commands that apply a saved model."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fairveil.models.errors import UserError
from fairveil.runner.cli.options import Overwrite, add_reader_options, console, validate_output_path

if TYPE_CHECKING:
    from fairveil.models.parser_options import ParserOptions

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ","}
PARQUET_SUFFIXES = [".parquet", ".pq"]
ModelPath = Annotated[
    Path, typer.Argument(help="A directory from the `model` column of results.csv.")
]
Trust = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE",
        envvar="FAIRVEIL_TRUST",
        help="A module that a plug-in's model may import.",
    ),
]


@add_reader_options
def predict(
    model: ModelPath,
    table: Annotated[Path, typer.Argument(help="Rows with the model's input columns.")],
    out: Annotated[Path, typer.Option(help="The file to write: NAME.csv, .tsv or .parquet.")],
    encrypted: Annotated[bool, typer.Option("--encrypted", help="Compute under CKKS.")] = False,
    latent: Annotated[bool, typer.Option("--latent", help="Add the representation.")] = False,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy, such as an id. Repeatable.")
    ] = None,
    reasons: Annotated[int, typer.Option(min=0, max=100, help="Add this many main reasons.")] = 0,
    key: Annotated[Path | None, typer.Option(help="The secret key, for encrypted rows.")] = None,
    trust: Trust = None,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Write a model's prediction and score for each row of a table."""
    validate_output_path(out, overwrite, table)
    _validate_suffix(out, [*SEPARATORS, *PARQUET_SUFFIXES])

    from fairveil.models.preprocessing.columns import select_columns
    from fairveil.models.preprocessing.normalization import convert_to_text
    from fairveil.models.system.atomic import open_atomic
    from fairveil.runner.storage.directory import escape_formulas
    from fairveil.tasks.artifacts.saved_model import load_model
    from fairveil.tasks.inference import predict_encrypted_rows, predict_table
    from fairveil.tasks.io.container import detect_kind
    from fairveil.tasks.io.writing import write_delimited

    saved = load_model(model, trust or ())
    if key or detect_kind(table):
        if keep or latent or reasons:
            raise UserError(
                f"--keep, --latent and --reasons need a plain table, and {table} is encrypted. "
                "Remove them."
            )
        predictions = predict_encrypted_rows(saved, table, key)
    else:
        rows, row_numbers = saved.read_table(table, parser_options, console.print)
        predictions = predict_table(
            saved,
            rows,
            str(table),
            encrypted=encrypted,
            latent=latent,
            reason_count=reasons,
            warn=console.print,
        ).set_axis(rows.index)
        kept = {cells.name: cells for cells in select_columns(rows, keep or [], str(table))}
        for index, (name, cells) in enumerate(kept.items()):
            output_name = str(name)
            while output_name in predictions or (output_name != name and output_name in kept):
                output_name = f"input_{output_name}"
            if output_name != name:
                console.print(f"The kept column {name!r} is written as {output_name!r}.")
            predictions.insert(
                index, output_name, convert_to_text(cells) if cells.dtype == "category" else cells
            )
        predictions = predictions.reindex(row_numbers)
    out.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(out) as file:
        if out.suffix.lower() in PARQUET_SUFFIXES:
            predictions.to_parquet(file, index=False)
        else:
            separator = SEPARATORS.get(out.suffix.lower(), ",")
            write_delimited(escape_formulas(predictions), file, separator)
    console.print(f"Wrote {predictions['prediction'].count():,} predictions to {out}.")


@add_reader_options
def explain(
    model: ModelPath,
    case: Annotated[Path, typer.Argument(metavar="IMAGE_OR_TABLE")],
    out: Annotated[Path, typer.Option(help="The PNG file to write.")],
    row: Annotated[int, typer.Option(min=1, help="Which row of a table, from 1.")] = 1,
    trust: Trust = None,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Show what drove a model's decision on one image or one row."""
    validate_output_path(out, overwrite, case)
    _validate_suffix(out, [".png"])

    from fairveil.runner.reporting.explanation_plots import plot_decision
    from fairveil.tasks.artifacts.saved_model import load_model
    from fairveil.tasks.explainability.decisions import explain_file

    saved = load_model(model, trust or ())
    example, columns = explain_file(saved, case, row, parser_options), saved.metadata.input_columns
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(plot_decision(example, columns).png)
    console.print(example.title)
    if example.image is None:
        for contribution, column in sorted(zip(example.values, columns, strict=True), reverse=True):
            console.print(f"{contribution:+.3f}  {column}")
    console.print(f"Wrote {out}.")


def _validate_suffix(out: Path, suffixes: list[str]) -> None:
    if out.suffix and out.suffix.lower() not in suffixes:
        raise UserError(
            f"--out {out}: this command cannot write {out.suffix}. Use {', '.join(suffixes)}."
        )


COMMANDS: list[Callable[..., None]] = [predict, explain]
