"""The command that measures a model from a table of its outputs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import Overwrite, add_reader_options, console, parse_collection

if TYPE_CHECKING:
    from fairveil.core.parsing.options import ParserOptions
    from fairveil.tasks.config import DataConfig


def _declare_encrypted_option(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Encrypted files")


@add_reader_options
def audit(
    out: Annotated[Path, typer.Option(help="The output directory.")],
    tables: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="TABLE",
            help="Rows with true labels, groups and a model's outputs; or owners' encrypted files.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="The column of true labels, or a threshold: 'income > 50000'."),
    ] = None,
    sensitive: Annotated[
        list[str] | None, typer.Option(help="The column of groups. Repeat it to cross several.")
    ] = None,
    prediction: Annotated[str | None, typer.Option(help="The column of decisions.")] = None,
    score: Annotated[
        str | None, typer.Option(help="The column of scores; higher is positive.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            help="A row is positive if its --score is strictly over this; 0.5 by default. "
            "To include the threshold, write --prediction 'COLUMN >= 7'."
        ),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(help="The positive label, or several: [early, late].")
    ] = None,
    sample_weight: Annotated[str | None, typer.Option(help="The column of row weights.")] = None,
    groups: Annotated[
        str | None, typer.Option(help="The groups to keep or merge: F,M or {Other: [X, Y], F: F}.")
    ] = None,
    drop_incomplete: Annotated[
        bool,
        typer.Option("--drop-incomplete", help="Omit rows that lack a value in an audited column."),
    ] = False,
    key: Annotated[Path | None, _declare_encrypted_option("The secret key.")] = None,
    cluster: Annotated[
        str | None, _declare_encrypted_option("The address of `fairveil serve`.")
    ] = None,
    certificate: Annotated[
        Path | None, _declare_encrypted_option("The certificate of --cluster.")
    ] = None,
    key_holder_epsilon: Annotated[
        str | None, _declare_encrypted_option("The ε of the cluster's noise: 8, or `none`.")
    ] = None,
    overwrite: Overwrite = False,
    *,
    parser_options: ParserOptions,
) -> None:
    """Measure any model's accuracy, calibration and fairness."""
    from fairveil.tasks.io.container import detect_kind

    if key or cluster or key_holder_epsilon or any(map(detect_kind, tables or ())):
        if not key:
            raise UserError("an audit of encrypted files needs --key secret.key.")
        if any([target, sensitive, prediction, score, threshold, positive, sample_weight, groups]):
            raise UserError(
                "the key and the owners' files determine the columns of an encrypted audit. Remove "
                "--target, --sensitive, --prediction, --score, --threshold, --positive, "
                "--sample-weight and --groups."
            )
        findings = _audit_encrypted_files(
            out,
            overwrite,
            encrypted=tables,
            secret_key=key,
            cluster=cluster,
            certificate=certificate,
            key_holder_epsilon=key_holder_epsilon,
        )
    elif tables and len(tables) == 1 and target and sensitive:
        from fairveil.runner.audit import AuditRequest, run_audit
        from fairveil.tasks.splits.extra_columns import OutputColumns

        data = _parse_data_options(tables[0], positive, groups)
        request = AuditRequest(
            table=tables[0],
            target=target,
            sensitive=sensitive,
            outputs=OutputColumns(prediction, score, threshold),
            positive=data.positive,
            sample_weight=sample_weight,
            parser_options=parser_options,
            groups=data.groups,
            drop_incomplete=drop_incomplete,
        )
        findings = run_audit(request, out, overwrite=overwrite)
    else:
        raise UserError("audit requires one TABLE, and column names in --target and --sensitive.")
    console.print(*findings, f"Report:  {out / 'report.html'}", sep="\n")


def _audit_encrypted_files(out: Path, overwrite: bool, **data_keys: Any) -> Sequence[str]:
    """Audit the owners' files that `data_keys` describe, as a study's `data` section would."""
    from fairveil.core.settings import validate_settings
    from fairveil.runner.encrypted_audit import run_encrypted_audit
    from fairveil.tasks.config import DataConfig

    data = validate_settings(DataConfig, data_keys, "--")
    return run_encrypted_audit(data, out, overwrite=overwrite)


def _parse_data_options(path: Path, positive: str | None, groups: str | None) -> DataConfig:
    """Parse --positive and --groups as a study's `data` section would."""
    from fairveil.core.settings import validate_settings
    from fairveil.tasks.config import DataConfig

    is_list = positive and positive.startswith("[") and positive.endswith("]")
    values = {
        "path": path,
        "positive": parse_collection(positive, "--positive") if is_list else positive,
        "groups": parse_collection(groups, "--groups"),
    }
    return validate_settings(DataConfig, values, "--")


COMMANDS: list[Callable[..., None]] = [audit]
