"""The commands that draft, check, run and report a study."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from fairveil.runner.cli.options import Overwrite, TaskOption, console, validate_output_path

StudyPath = Annotated[Path, typer.Argument(metavar="STUDY.yaml")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Change keys by dotted name: method.epochs=5."),
]
OutputDirectory = Annotated[
    Path | None, typer.Option(help="The output directory; by default a new one.")
]


def init(
    table: Annotated[Path, typer.Argument(help="A CSV, TSV, Excel or Parquet file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Set keys that init would guess: data.target=approved."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The study file to write.")] = Path("study.yaml"),
    task: TaskOption = None,
    overwrite: Overwrite = False,
) -> None:
    """Inspect a table, and write a commented study file for it."""
    validate_output_path(out, overwrite, table)

    from fairveil.runner.preflight.drafting import draft_study

    text = draft_study(table, out, overrides or [], task)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    console.print(text)
    console.print(f"Wrote {out}. Correct its guesses, then: fairveil check {shlex.quote(str(out))}")


def check(study_file: StudyPath, overrides: Overrides = None) -> None:
    """Show how a study's data is read, and what running it would take."""
    from fairveil.runner.config.study import load_study

    study = load_study(study_file, overrides or [])

    from fairveil.runner.preflight.checking import check_study

    check_study(study, console)


def run(
    study_file: StudyPath,
    overrides: Overrides = None,
    out: OutputDirectory = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a study. With the same --out, resume it, or add repeats, grid values or samples."""
    from fairveil.runner.config.study import load_study

    study = load_study(study_file, overrides or [])

    from fairveil.runner.launch import launch_study

    if launch_study(study, out, console, overwrite=overwrite).failed:
        raise typer.Exit(1)


def demo(
    overrides: Overrides = None, out: OutputDirectory = None, overwrite: Overwrite = False
) -> None:
    """Train under encryption on a synthetic population. Needs no data and no network."""
    run(Path(__file__).with_name("demo.yaml"), overrides, out, overwrite)


def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A study's output directory.")],
) -> None:
    """Rebuild a study's tables, figures and report, without training."""
    from fairveil.runner.reporting.console import print_summary
    from fairveil.runner.reporting.outputs import rebuild_outputs

    print_summary(rebuild_outputs(directory), console)


COMMANDS: list[Callable[..., None]] = [init, check, run, demo, report]
