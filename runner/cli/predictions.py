"""The commands that apply a saved model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import Overwrite, add_reader_options, console, validate_output_path

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from fairveil.core.parsing.options import ParserOptions
    from fairveil.tasks.io.tables import TableFile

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
    latent: Annotated[
        bool, typer.Option("--latent", help="Add the model's latent representation.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy, such as an id. Repeatable.")
    ] = None,
    reasons: Annotated[
        int, typer.Option(min=0, max=100, help="The number of reason columns to add.")
    ] = 0,
    key: Annotated[Path | None, typer.Option(help="The secret key, for encrypted rows.")] = None,
    trust: Trust = None,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Write a model's prediction, and any scores, for each row of a table."""
    validate_output_path(out, overwrite, table)
    _validate_suffix(out, [*SEPARATORS, *PARQUET_SUFFIXES])

    from fairveil.tasks.artifacts.saved_model import load_model
    from fairveil.tasks.inference import predict_encrypted_rows, predict_table
    from fairveil.tasks.io.container import detect_kind

    saved = load_model(model, trust or ())
    if key or detect_kind(table):
        if keep or latent or reasons:
            raise UserError(
                f"--keep, --latent and --reasons need a plain table, and {table} is encrypted. "
                "Remove those options."
            )
        predictions, kept = predict_encrypted_rows(saved, table, key), {}
    else:
        file = saved.read_table(table, parser_options, console.print, keep or ())
        if out.suffix.lower() not in PARQUET_SUFFIXES:
            _reject_formulas(file, table)
        predictions = predict_table(
            saved,
            file.table,
            str(table),
            encrypted=encrypted,
            latent=latent,
            reason_count=reasons,
            warn=console.print,
        ).set_axis(file.table.index)
        predictions, kept = predictions.reindex(file.row_numbers), file.kept
    _write_predictions(predictions, kept, out)
    console.print(f"Wrote {predictions['prediction'].count():,} predictions to {out}.")


@add_reader_options
def explain(
    model: ModelPath,
    case: Annotated[Path, typer.Argument(metavar="IMAGE_OR_TABLE")],
    out: Annotated[Path, typer.Option(help="The PNG file to write.")],
    row: Annotated[int, typer.Option(min=1, help="The row of a table, counted from 1.")] = 1,
    trust: Trust = None,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Show what drove a model's decision on one image or one row."""
    validate_output_path(out, overwrite, case)
    _validate_suffix(out, [".png"])

    from fairveil.runner.reporting.explanation_plots import plot_decision
    from fairveil.runner.reporting.explanation_wording import format_contributions
    from fairveil.tasks.artifacts.saved_model import load_model
    from fairveil.tasks.explainability.decisions import explain_file

    saved = load_model(model, trust or ())
    example = explain_file(saved, case, row, parser_options)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(plot_decision(example).png)
    console.print(example.title)
    for line in format_contributions(example) if example.image is None else ():
        console.print(line)
    console.print(f"Wrote {out}.")


def _reject_formulas(file: TableFile, path: Path) -> None:
    """Refuse a kept value that a spreadsheet would run as a formula from a CSV file.

    Escaping is no alternative, because a kept value must be written unchanged.
    """
    from fairveil.runner.storage.directory import find_formulas
    from fairveil.tasks.io.writing import format_values

    for name, values in file.kept.items():
        texts = format_values(values).set_axis(file.row_numbers)
        if len(formulas := texts[find_formulas(texts)]):
            raise UserError(
                f"{path}: row {formulas.index[0]} has {formulas.iloc[0]!r:.100} in the kept column "
                f"{name!r}, which a spreadsheet would run as a formula. To keep it unchanged, give "
                "--out a name that ends in .parquet."
            )


def _write_predictions(predictions: pd.DataFrame, kept: Mapping[str, pa.Array], out: Path) -> None:
    """Write the `kept` columns, each under a name that no other column has, and `predictions`."""
    import pyarrow as pa

    from fairveil.core.system.atomic import open_atomic
    from fairveil.runner.storage.directory import escape_formula, escape_formulas
    from fairveil.tasks.io.writing import format_values, write_delimited

    renamed: dict[str, pa.Array] = {}
    for name, values in kept.items():
        output_name = name
        while output_name in {*predictions, *renamed} or (
            output_name != name and output_name in kept
        ):
            output_name = f"input_{output_name}"
        if output_name != name:
            console.print(f"The kept column {name!r} is written as {output_name!r}.")
        renamed[output_name] = values
    out.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(out) as file:
        if out.suffix.lower() in PARQUET_SUFFIXES:
            import pyarrow.parquet as pq

            outputs = {name: pa.array(values) for name, values in predictions.items()}
            pq.write_table(pa.table(renamed | outputs), file)
            return
        table = escape_formulas(predictions)
        for index, (name, values) in enumerate(renamed.items()):
            table.insert(index, escape_formula(name), format_values(values).array)
        write_delimited(table, file, SEPARATORS.get(out.suffix.lower(), ","))


def _validate_suffix(out: Path, suffixes: list[str]) -> None:
    if out.suffix and out.suffix.lower() not in suffixes:
        raise UserError(
            f"--out {out}: this command cannot write {out.suffix}. Use {', '.join(suffixes)}."
        )


COMMANDS: list[Callable[..., None]] = [predict, explain]
