"""The commands of a federated study: `host` introduces the sites, and each of them runs `join`."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import add_reader_options, console
from fairveil.runner.cli.owners import Copies, SubjectColumn
from fairveil.runner.cli.studies import StudyPath

if TYPE_CHECKING:
    from fairveil.core.parsing.options import ParserOptions


def host(
    study_file: StudyPath,
    sites: Annotated[str, typer.Option(help="The sites' names: north,south,east.")],
    address: Annotated[str, typer.Option(help="HOST:PORT, at which the sites reach this machine.")],
    out: Annotated[Path, typer.Option(help="The directory for the invitations and the state.")],
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT to listen on, if --address is forwarded to it.")
    ] = None,
) -> None:
    """Host: invite sites to a study, and add up their masked sums. The same command resumes it."""
    from fairveil.runner.config.study import read_study_file
    from fairveil.runner.federation.host import host_study

    names = [name.strip() for name in sites.split(",")]
    addresses = address, listen or address
    host_study(read_study_file(study_file), names, addresses, out, partial(print, flush=True))


@add_reader_options
def join(
    invitation: Annotated[Path, typer.Argument(help="The NAME.invitation that the host sent.")],
    table: Annotated[Path, typer.Argument(help="This site's rows. They stay on this machine.")],
    max_epsilon: Annotated[
        float, typer.Option(help="The limit on the total ε of all studies of this table.")
    ],
    out: Annotated[Path, typer.Option(help="The output directory.")],
    yes: Annotated[bool, typer.Option("--yes", help="Approve the study without a prompt.")] = False,
    subject_id: SubjectColumn = None,
    copies: Copies = None,
    honest_sites: Annotated[
        int,
        typer.Option(min=1, help="How many sites, with this one, you trust to add their noise."),
    ] = 1,
    *,
    parser_options: ParserOptions,
) -> None:
    """Site: train on your own table with the other sites. The same command resumes the study."""
    if not 0 < max_epsilon < math.inf:
        raise UserError(f"--max-epsilon must be a positive number, not {max_epsilon:g}.")

    from fairveil.runner.federation.joining import join_study
    from fairveil.runner.federation.membership import SitePolicy
    from fairveil.tasks.federation.site_table import TableSettings

    settings = TableSettings(table, parser_options, subject_id, copies)
    policy = SitePolicy(max_epsilon, honest_sites, (lambda _: None) if yes else _confirm)
    if join_study(invitation, settings, policy, out, console).failed:
        raise typer.Exit(1)


def _confirm(question: str) -> None:
    try:
        is_approved = typer.confirm(question)
    except typer.Abort:  # there is no terminal, or the operator pressed Ctrl-C
        is_approved = False
    if not is_approved:
        raise UserError("the study was not approved. To approve it without a prompt, add --yes.")


COMMANDS: list[Callable[..., None]] = [host, join]
