"""The commands of the key holder and of whoever runs the cluster."""

import re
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
        f"Keep {out / SECRET_KEY_FILE}. Give {out / PUBLIC_KEY_FILE} to the owners and to "
        "whoever runs `fairveil serve`."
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
    max_epsilon: Annotated[
        float | None,
        typer.Option(help="The ε of all that the key holder may ever learn about these people."),
    ] = None,
    ledger: Annotated[
        Path | None,
        typer.Option(help="The file of what was spent. By default it is in your state directory."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="Where to listen. 0.0.0.0 is every interface."),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 7443,
    certificate: Annotated[Path, typer.Option(help="Made if it is missing.")] = Path("cluster.pem"),
) -> None:
    """Feature owner or cluster: compute on encrypted files, for a key holder who stays outside."""
    from fairveil.models.privacy.server_ledger import MAX_LIMIT, MIN_LIMIT

    if max_epsilon is not None and not MIN_LIMIT <= max_epsilon <= MAX_LIMIT:
        raise UserError(f"--max-epsilon is {max_epsilon:g}. Give {MIN_LIMIT} to {MAX_LIMIT}.")
    if ledger and max_epsilon is None:
        raise UserError("--ledger requires --max-epsilon.")
    host, port = (None, port) if address is None else _parse_address(address, port)

    from fairveil.runner.backends.server import ServerOptions, serve_rows

    options = ServerOptions(host, port, certificate, max_epsilon, ledger)
    serve_rows(public_key, files, options, partial(print, flush=True))


def _parse_address(address: str, default_port: int) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(?::([0-9]{1,5}))?", address)
    if not match or not 0 < (port := int(match[2] or default_port)) < 2**16:
        raise UserError(f"--address is {address!r}. Give HOST or HOST:PORT, such as 0.0.0.0:7443.")
    return match[1], port


COMMANDS: list[Callable[..., None]] = [keys, serve]
