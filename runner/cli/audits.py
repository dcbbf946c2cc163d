"""The command that measures a model from a table of its outputs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fairveil.core.errors import UserError
from fairveil.runner.cli.options import (
    Overwrite,
    TaskOption,
    add_reader_options,
    console,
    parse_collection,
)

if TYPE_CHECKING:
    from fairveil.core.parsing.options import ParserOptions

VIOLATION_EXIT_CODE = 3


def _declare_monitoring_option(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Monitoring")


def _declare_encrypted_option(description: str) -> Any:
    return typer.Option(help=description, rich_help_panel="Encrypted files")


@add_reader_options
def audit(
    out: Annotated[Path, typer.Option(help="The output directory.")],
    tables: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="TABLE",
            help="Rows with groups, a model's outputs and any labels; or owners' encrypted files.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="The column of true labels or amounts, or a threshold: 'income > 50000'. "
            "Omit it, or leave values empty, while outcomes are pending."
        ),
    ] = None,
    sensitive: Annotated[
        list[str] | None, typer.Option(help="The column of groups. Repeat it to cross several.")
    ] = None,
    prediction: Annotated[
        str | None, typer.Option(help="The column of decisions, predicted classes or amounts.")
    ] = None,
    task: TaskOption = None,
    score: Annotated[
        str | None,
        typer.Option(
            help="The column of scores; higher is positive. For classes, the prefix of their "
            "columns of probabilities: score, for score_low and score_high."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            help="A row is positive if its --score is strictly over this; 0.5 by default. "
            "To include the threshold, write --prediction 'COLUMN >= 7'."
        ),
    ] = None,
    selection_rate: Annotated[
        float | None,
        typer.Option(help="In place of --threshold: this top fraction of --score is positive."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(help="The positive label or decision, or several: [early, late].")
    ] = None,
    positive_is: Annotated[
        str | None,
        typer.Option(
            help="What a positive decision is for whoever gets it: harmful or favorable. "
            "By default, the worst-off group is named for both cases.",
            metavar="EFFECT",
        ),
    ] = None,
    sample_weight: Annotated[str | None, typer.Option(help="The column of row weights.")] = None,
    groups: Annotated[
        str | None, typer.Option(help="The groups to keep or merge: F,M or {Other: [X, Y], F: F}.")
    ] = None,
    drop_incomplete: Annotated[
        bool,
        typer.Option(
            "--drop-incomplete",
            help="Omit rows that lack a value in a column other than --target.",
        ),
    ] = False,
    max_gap: Annotated[
        str | None,
        _declare_monitoring_option(
            "The largest gap among the groups, or for each column: sex=0.05,race=0.1.", "BOUND"
        ),
    ] = None,
    min_ratio: Annotated[
        str | None,
        _declare_monitoring_option("The least ratio of selection rates, in either form.", "BOUND"),
    ] = None,
    fairness: Annotated[
        str | None,
        _declare_monitoring_option(
            "The gap that --max-gap bounds: parity (the default), opportunity or odds.", "CRITERION"
        ),
    ] = None,
    period: Annotated[
        str | None,
        _declare_monitoring_option("The column of dates, or of labels such as 2026-01.", "COLUMN"),
    ] = None,
    mlflow: Annotated[
        str | None,
        _declare_monitoring_option("Log the audit to this MLflow experiment.", "EXPERIMENT"),
    ] = None,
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
    """Measure any model's accuracy, calibration and fairness. A violated bound exits with 3."""
    from fairveil.core.settings import validate_settings
    from fairveil.runner.audit.result import REPORT_FILE, log_audit
    from fairveil.runner.audit.settings import BoundOptions, TableOptions
    from fairveil.tasks.config import DataConfig
    from fairveil.tasks.io.container import detect_kind

    bound_options = BoundOptions.parse(
        fairness=fairness,
        max_gap=_parse_limits(max_gap, "--max-gap"),
        min_ratio=_parse_limits(min_ratio, "--min-ratio"),
        positive_is=positive_is,
    )
    settings = bound_options.model_dump(exclude_none=True)
    is_list = positive and positive.startswith("[") and positive.endswith("]")
    table_values = {
        "target": target,
        "sensitive": sensitive or None,
        "prediction": prediction,
        "score": score,
        "threshold": threshold,
        "selection_rate": selection_rate,
        "positive": parse_collection(positive, "--positive") if is_list else positive,
        "period": period,
        "sample_weight": sample_weight,
        "groups": parse_collection(groups, "--groups"),
    }
    if key or cluster or key_holder_epsilon or any(map(detect_kind, tables or ())):
        from fairveil.runner.audit.encrypted import run_encrypted_audit

        if task not in (None, "binary"):
            raise UserError(
                f"owners' encrypted files hold decisions between two labels, so --task cannot be "
                f"{task}. Remove it, or audit a plaintext table."
            )
        if not key:
            raise UserError("an audit of encrypted files needs --key secret.key.")
        if given := [name for name, value in table_values.items() if value is not None]:
            raise UserError(
                "the key and the owners' files determine the columns of an encrypted audit. Remove "
                f"{', '.join('--' + name.replace('_', '-') for name in given)}."
            )
        data_values = {
            "encrypted": tables,
            "secret_key": key,
            "cluster": cluster,
            "certificate": certificate,
            "key_holder_epsilon": key_holder_epsilon,
        }
        data = validate_settings(DataConfig, data_values, "--")
        result = run_encrypted_audit(data, bound_options, out, overwrite=overwrite)
    elif tables and len(tables) == 1 and sensitive:
        from fairveil.runner.audit.plain import run_audit

        options = TableOptions.parse(**table_values, task=task, drop_incomplete=drop_incomplete)
        settings |= options.model_dump(exclude_defaults=True)
        result = run_audit(
            tables[0], options, bound_options, parser_options, out, overwrite=overwrite
        )
    else:
        raise UserError("audit requires one TABLE, and a column name in --sensitive.")
    console.print(*result.findings, f"Report:  {out / REPORT_FILE}", sep="\n")
    if mlflow is not None:
        log_audit(result, mlflow, settings, out)
        console.print("MLflow:  fairveil ui")
    if result.is_violated:
        raise typer.Exit(VIOLATION_EXIT_CODE)


def _parse_limits(text: str | None, option: str) -> Any:
    """Parse `{sex: 0.05, race: 0.1}` or `sex=0.05,race=0.1`. Other text is returned unchanged."""
    if text and not text.startswith("{") and re.search("[=:]", text):
        text = "{" + re.sub(r"[=:](?=[^=:,]*(,|$))", ": ", text) + "}"
    return parse_collection(text, option) if text and text.startswith("{") else text


COMMANDS: list[Callable[..., None]] = [audit]
