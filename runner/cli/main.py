"""The `fairveil` command."""

import atexit
import gc
import io
import sys
from collections.abc import Callable

import typer

from fairveil.core.errors import UserError
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.runner.cli import audits, federation, owners, parties, predictions, stores, studies
from fairveil.runner.environment import configure_process

app = typer.Typer(
    help="Train private, fair and explained models, and measure what each costs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (*studies.COMMANDS, *audits.COMMANDS, *predictions.COMMANDS, *stores.COMMANDS):
    app.command()(command)
for command in (*federation.COMMANDS, *parties.COMMANDS, *owners.COMMANDS):
    app.command(rich_help_panel="Separate parties")(command)


def _skip_final_garbage_collection() -> None:
    """Skip the garbage collection at exit, which takes a second once PyTorch is imported.

    The collection still runs if Triton is imported, because its bindings report leaks otherwise.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def main(setup: Callable[[], None] = lambda: None) -> None:
    """Call `setup`, and then run the command in `sys.argv`. A user's error exits with code 2."""
    configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may not encode a table's text
    atexit.register(_skip_final_garbage_collection)
    try:
        setup()
        app()
    except (UserError, MalformedDataError, OSError) as error:
        print(f"fairveil: {error}", file=sys.stderr)
        sys.exit(2)
