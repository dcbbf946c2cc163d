"""The commands of the key holder and of whoever runs the cluster."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import PublicKeyPath


def keys(
    schema: Annotated[Path, typer.Argument(metavar="SCHEMA.yaml", help="The columns to use.")],
    out: Annotated[Path, typer.Option(help="The directory for secret.key and public.key.")],
) -> None:
    """Key holder: make a secret key, and a public key that carries the schema."""
    from fairveil.runner.config.yaml_files import load_settings
    from fairveil.tasks.multiparty.key_files import (
        PUBLIC_KEY_FILE,
        SECRET_KEY_FILE,
        compute_key_fingerprint,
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
    print(f"Its fingerprint is {compute_key_fingerprint(out / PUBLIC_KEY_FILE)}.")
    print(f"Columns: {', '.join(public_schema.input_columns) or 'none, so it serves audits only'}")
    if file.like:
        print(f"It publishes bounds, medians and categories of {file.like.name}.")
    if file.bottleneck:
        print("It publishes the bottleneck, which was trained on your images in plaintext.")


def serve(
    public_key: PublicKeyPath,
    files: Annotated[list[Path], typer.Argument(help="The owners' encrypted files.")],
    port: Annotated[int, typer.Option(min=1, max=65535)] = 7443,
    certificate: Annotated[Path, typer.Option(help="Made if it is missing.")] = Path("cluster.pem"),
) -> None:
    """Cluster: run only the gradient workers, for a key holder who stays outside."""
    from fairveil.runner.backends.server import serve_rows

    serve_rows(public_key, files, port, certificate, partial(print, flush=True))


COMMANDS: list[Callable[..., None]] = [keys, serve]
