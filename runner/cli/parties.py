"""A command for each party: the key holder, an owner, and whoever runs the cluster."""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fairveil.models.errors import UserError, format_names
from fairveil.runner.cli.options import add_reader_options, parse_collection, validate_output_path

if TYPE_CHECKING:
    import pandas as pd

    from fairveil.models.config import ParserOptions

MAX_OUT_OF_DOMAIN_FRACTION = 0.9
PublicKeyPath = Annotated[Path, typer.Argument(metavar="public.key", help="From the key holder.")]


def keys(
    schema: Annotated[Path, typer.Argument(metavar="SCHEMA.yaml", help="The columns to use.")],
    out: Annotated[Path, typer.Option(help="The directory for secret.key and public.key.")],
) -> None:
    """Key holder: make a secret key, and a public key that carries the schema."""
    from fairveil.runner.config.yaml_files import load_settings
    from fairveil.tasks.multiparty.key_files import (
        PUBLIC_KEY_FILE,
        SECRET_KEY_FILE,
        write_key_files,
    )
    from fairveil.tasks.multiparty.public_schema import SchemaFile, build_public_schema

    file = load_settings(schema, SchemaFile)
    try:
        public_schema, encoder_weights = build_public_schema(file)
    except UserError as error:
        raise UserError(f"{schema}: {error}") from None
    write_key_files(public_schema, encoder_weights, out)
    print(
        f"Keep {out / SECRET_KEY_FILE}. Give {out / PUBLIC_KEY_FILE} to the owners and to the "
        "cluster."
    )
    print(f"Its fingerprint is {_compute_key_fingerprint(out / PUBLIC_KEY_FILE)}.")
    print(f"Columns: {', '.join(public_schema.input_columns)}")
    if file.like:
        print(f"It publishes bounds, medians and categories of {file.like.name}.")
    if file.bottleneck:
        print("It publishes the bottleneck, which was trained on your images in plaintext.")


@add_reader_options
def encrypt(
    public_key: PublicKeyPath,
    table: Annotated[Path, typer.Argument(help="Rows, or labels that name image files.")],
    out: Annotated[Path, typer.Option(help="The file to write.")],
    to_score: Annotated[bool, typer.Option("--to-score", help="For predict: no labels.")] = False,
    subject_id: Annotated[
        str | None, typer.Option(help="A column that names the person, of whom one row is kept.")
    ] = None,
    groups: Annotated[
        str | None, typer.Option(help="Leave out the rows of other groups than these: F,M.")
    ] = None,
    as_is: Annotated[
        bool, typer.Option("--as-is", help="Accept columns that are outside the schema.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Owner: encrypt a table or images. Needs the public key and nothing else."""
    validate_output_path(out, overwrite, table)

    import pandas as pd

    from fairveil.models.preprocessing.columns import select_columns
    from fairveil.models.preprocessing.values import normalize_label, normalize_labels
    from fairveil.tasks.io.tables import read_table
    from fairveil.tasks.multiparty.key_files import read_public_bundle
    from fairveil.tasks.multiparty.row_files import read_row_files, write_row_file
    from fairveil.tasks.splits.roles import read_role
    from fairveil.tasks.splits.subjects import encode_subjects

    public_bundle = read_public_bundle(public_key)
    cells = read_table(table, parser_options, expected=public_bundle.schema.input_columns)
    if (subject_id or groups) and to_score:
        raise UserError("--to-score keeps every row. Remove --subject-id and --groups.")
    if groups:
        role = read_role(cells, public_bundle.schema.sensitive, str(table))
        kept = map(normalize_label, parse_collection(groups, "--groups"))
        cells = cells[normalize_labels(role.cells).isin(list(kept))]
    if subject_id:
        cells = cells.sample(frac=1)
        identifiers = select_columns(cells, [subject_id], str(table))[0].to_frame()
        cells = cells[
            ~pd.Index(encode_subjects(identifiers, f"{table}, --subject-id")).duplicated()
        ]
    rows = public_bundle.encode_table(cells, str(table), has_labels=not to_score)
    print(
        f"The key's fingerprint is {_compute_key_fingerprint(public_key)}. Compare it with the "
        "key holder's."
    )
    if not public_bundle.schema.encoder:
        _validate_not_empty(
            select_columns(cells, public_bundle.schema.input_columns, str(table)), table, as_is
        )
        _validate_domain(
            public_bundle.schema.inputs.compute_out_of_domain_fractions(cells, str(table)),
            table,
            as_is,
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    write_row_file(rows, public_bundle, out, has_labels=not to_score, overwrite=overwrite)
    print(f"Wrote {len(rows):,} encrypted rows to {out} ({out.stat().st_size / 1e6:,.1f} MB).")
    print(
        f"Its digest is {read_row_files([out])[0][0].digest[:16]}, which a study on it will show."
    )


def serve(
    public_key: PublicKeyPath,
    files: Annotated[list[Path], typer.Argument(help="The owners' encrypted rows.")],
    port: Annotated[int, typer.Option(min=1, max=65535)] = 7443,
    certificate: Annotated[Path, typer.Option(help="Made if it is missing.")] = Path("cluster.pem"),
) -> None:
    """Cluster: run only the gradient workers, for a key holder who stays outside."""
    from fairveil.runner.backends.server import serve_rows

    serve_rows(public_key, files, port, certificate, partial(print, flush=True))


def _compute_key_fingerprint(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()[:32]


def _validate_not_empty(columns: Sequence[pd.Series], table: Path, as_is: bool) -> None:
    names = [cells.name for cells in columns if len(cells) > 1 and cells.isna().all()]
    if names and not as_is:
        raise UserError(
            f"{table}: every cell of {format_names(names)} is empty. Fill them in, or add --as-is."
        )


def _validate_domain(fractions: dict[str, float], table: Path, as_is: bool) -> None:
    """The rows cannot be inspected once they are encrypted."""
    for name, fraction in fractions.items():
        if fraction >= 0.01:
            print(f"{fraction:.0%} of {name!r} is beyond the schema's bounds or categories.")
    if not as_is and (
        lost := [
            name for name, fraction in fractions.items() if fraction > MAX_OUT_OF_DOMAIN_FRACTION
        ]
    ):
        raise UserError(
            f"{table}: nearly all of {format_names(lost)} would be lost. Check the units and "
            "spelling against the schema, or add --as-is."
        )


COMMANDS: list[Callable[..., None]] = [keys, encrypt, serve]
