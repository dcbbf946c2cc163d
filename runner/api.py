"""The Python API for studies and audits, which run in the caller's process. See docs/api.md."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.normalization import convert_to_pandas
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.settings import Label, validate_settings
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.goals import Criterion, Task
from fairveil.runner.analysis.wording import PositiveEffect
from fairveil.runner.config.study import Study, create_study, read_study_file
from fairveil.runner.config.yaml_files import convert_to_plain
from fairveil.runner.environment import disable_telemetry
from fairveil.runner.reporting.console import create_console
from fairveil.tasks.config import IN_MEMORY_PATH

if TYPE_CHECKING:
    from fairveil.runner.analysis.results import StudyResults
    from fairveil.runner.audit.result import AuditResult

StudyError = UserError
StudyLike = Mapping[str, Any] | str | PathLike[str]


def run(
    table: pd.DataFrame | None,
    study: StudyLike,
    *,
    out: str | PathLike[str],
    overwrite: bool = False,
    test_table: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Run, resume or extend a study.

    If Ray is already running, the study uses it and leaves it running.

    Args:
        table: The rows to use in place of the study's `data.path`. They are not written to disk. If
            None, the study's `data` section names the data.
        study: A mapping with the keys of a study file, or the path of a study file.
        out: The output directory. If it holds an earlier run of the study, that run is resumed or
            extended.
        overwrite: Whether to discard the study that `out` holds.
        test_table: The rows to use in place of the study's `data.test_path`.

    Returns:
        The content of `results.csv`, with one row for each trial and absolute paths in the `model`
        column. A failed trial has the `status` "failed".

    Raises:
        StudyError: If the study or its data is invalid, or the study cannot be recorded.
    """
    with _convert_errors(), disable_telemetry():
        from fairveil.runner.launch import launch_study

        loaded = _load_study(table, study, test_table)
        return _build_results_frame(
            launch_study(loaded, Path(out), create_console(), overwrite=overwrite)
        )


def check(
    table: pd.DataFrame | None, study: StudyLike, *, test_table: pd.DataFrame | None = None
) -> None:
    """Print how the columns are parsed, the groups' sizes, and the study's estimated cost.

    Args:
        table: The rows to use in place of the study's `data.path`. If None, the study's `data`
            section names the data.
        study: A mapping with the keys of a study file, or the path of a study file.
        test_table: The rows to use in place of the study's `data.test_path`.

    Raises:
        StudyError: If the study or its data is invalid.
    """
    with _convert_errors(), disable_telemetry():
        from fairveil.runner.preflight.checking import check_study

        check_study(_load_study(table, study, test_table), create_console())


def report(out: str | PathLike[str]) -> pd.DataFrame:
    """Rebuild a study's tables, figures and report from its records, without training.

    Args:
        out: The study's output directory.

    Returns:
        The content of `results.csv`, as `run` returns it.

    Raises:
        StudyError: If `out` has no readable trial records, another study is running in it, or the
            outputs cannot be written.
    """
    with _convert_errors():
        from fairveil.runner.reporting.outputs import rebuild_outputs

        return _build_results_frame(rebuild_outputs(Path(out)))


def predict(
    model: str | PathLike[str], table: pd.DataFrame, *, trust: Sequence[str] = (), reasons: int = 0
) -> pd.DataFrame:
    """Apply a saved model to the rows of a table.

    Args:
        model: A directory from the `model` column of a study's results.
        table: Rows that have the model's input columns, in any column order.
        trust: The names of the modules from which a plug-in's model may import classes.
        reasons: The number of `reason_*` columns to add.

    Returns:
        A frame with the index of `table` and the columns `prediction`, which has the type of the
        training labels, `score`, and any `reason_*` columns. With several classes, `score` is the
        predicted class's probability, and each class has a column such as `score_low`. For an
        amount, `prediction` is a number, and there is no `score`.

    Raises:
        StudyError: If the model cannot be loaded, or a column is missing or invalid.
    """
    from fairveil.tasks.artifacts.saved_model import load_model
    from fairveil.tasks.inference import predict_frame

    if not isinstance(model, str | PathLike):
        raise StudyError(
            f"model is {model!r:.60}, and must be a path. A failed trial has no model."
        )
    saved = load_model(Path(model), [trust] if isinstance(trust, str) else trust)
    return predict_frame(saved, table, "the table", typed=True, reason_count=reasons)


def audit(
    table: pd.DataFrame | str | PathLike[str],
    *,
    sensitive: str | Sequence[str],
    prediction: str | None = None,
    score: str | None = None,
    target: str | None = None,
    task: Task | None = None,
    positive: Label | Sequence[Label] | None = None,
    positive_is: PositiveEffect | None = None,
    threshold: float | None = None,
    selection_rate: float | None = None,
    max_gap: float | Mapping[str, float] | None = None,
    min_ratio: float | Mapping[str, float] | None = None,
    fairness: Criterion = "parity",
    period: str | None = None,
    groups: Sequence[Any] | Mapping[str, Any] | None = None,
    sample_weight: str | None = None,
    drop_incomplete: bool = False,
    reader_options: Mapping[str, Any] | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    mlflow: str | None = None,
) -> AuditResult:
    """Measure any model from a table of its predictions or scores, and check bounds on it.

    This is `fairveil audit`, and messages spell each argument as its option. See docs/audits.md.

    Args:
        table: The rows, or the path of a file that holds them.
        sensitive: The column of groups, or several columns to cross.
        prediction: The column of decisions, predicted classes or predicted amounts, or a threshold
            such as "risk >= 7".
        score: The column of scores, where higher is positive. For several classes, the prefix of
            their columns of probabilities, such as "score" for `score_low` and `score_high`.
        target: The column of true labels or amounts. It may be None, or empty where outcomes are
            pending.
        task: "binary", "multiclass" or "regression". If None, it is inferred from the columns, and
            is "binary" where they leave any doubt.
        positive: The positive label or labels. Without `target`, the positive decision.
        positive_is: What a positive decision is for whoever gets it: "harmful" or "favorable". If
            None, the worst-off group is named for both cases.
        threshold: The score over which a decision is positive; 0.5 by default.
        selection_rate: The top fraction of the scores that is positive, in place of `threshold`.
        max_gap: The largest gap among the crossed groups, or one for each column of `sensitive`.
        min_ratio: The least ratio of selection rates, in either of the forms of `max_gap`.
        fairness: The gap that `max_gap` bounds: "parity", "opportunity" or "odds".
        period: The column of dates or of labels by which figures and checks are repeated.
        groups: The groups to keep or merge, as a study's `data.groups` lists them.
        sample_weight: The column of row weights.
        drop_incomplete: Whether to omit rows that lack a value in a column other than `target`.
        reader_options: The settings for reading the table, such as `{"day_first": True}`.
        out: The directory for the report and the tables. If None, no file is written.
        overwrite: Whether to replace an earlier audit in `out`.
        mlflow: The name of the MLflow experiment to log the audit to.

    Returns:
        The `findings`, the `verdicts`, `is_violated`, and the tables `results`, `groups`, `bounds`,
        `periods`, `period_groups` and `unmerged_groups`. A violated bound raises no exception.

    Raises:
        StudyError: If an argument or the table is invalid, or the outputs cannot be written.
    """
    from fairveil.runner.audit.plain import run_audit
    from fairveil.runner.audit.result import log_audit
    from fairveil.runner.audit.settings import BoundOptions, TableOptions

    data = Path(table) if isinstance(table, str | PathLike) else convert_to_pandas(table)
    if not isinstance(data, Path | pd.DataFrame):
        raise StudyError(f"table must be a DataFrame or a path, and is a {type(table).__name__}.")
    options = TableOptions.parse(
        sensitive=sensitive,
        prediction=prediction,
        score=score,
        target=target,
        task=task,
        positive=positive,
        threshold=threshold,
        selection_rate=selection_rate,
        period=period,
        groups=convert_to_plain(groups),
        sample_weight=sample_weight,
        drop_incomplete=drop_incomplete,
    )
    bound_options = BoundOptions.parse(
        fairness=fairness, max_gap=max_gap, min_ratio=min_ratio, positive_is=positive_is
    )
    parser_options = validate_settings(ParserOptions, reader_options or {}, "reader_options.")
    directory = None if out is None else Path(out)
    with _convert_errors():
        result = run_audit(
            data, options, bound_options, parser_options, directory, overwrite=overwrite
        )
        if mlflow is not None:
            settings = bound_options.model_dump(exclude_none=True)
            settings |= options.model_dump(exclude_defaults=True)
            log_audit(result, mlflow, settings, directory)
    return result


def _load_study(
    table: pd.DataFrame | None, study: StudyLike, test_table: pd.DataFrame | None
) -> Study:
    if isinstance(study, Mapping):
        raw, directory = {"name": "study", **study}, Path.cwd()
    else:
        raw, directory = read_study_file(Path(study)), Path(study).parent
    data = dict(raw["data"]) if isinstance(raw.get("data"), Mapping) else {}
    frames = {
        key: frame
        for key in ("path", "test_path")
        if isinstance(frame := convert_to_pandas(data.get(key)), pd.DataFrame)
    }
    frames |= {
        key: convert_to_pandas(frame)
        for key, frame in [("path", table), ("test_path", test_table)]
        if frame is not None
    }
    raw["data"] = data | dict.fromkeys(frames, str(IN_MEMORY_PATH))
    return create_study(convert_to_plain(raw), {}, directory, frames)


def _build_results_frame(results: StudyResults) -> pd.DataFrame:
    from fairveil.runner.analysis.selection import build_results_table

    table, directory = build_results_table(results), results.directory.resolve()
    table["model"] = table["model"].map(lambda path: str(directory / path), na_action="ignore")
    return table


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Raise `StudyError` in place of a `MalformedDataError` or an `OSError`."""
    try:
        yield
    except (MalformedDataError, OSError) as error:
        raise StudyError(str(error)) from error
