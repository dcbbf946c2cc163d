"""The layout of an output directory. Only files that fairveil writes are ever deleted from it."""

import re
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import open_atomic

if TYPE_CHECKING:
    import pandas as pd

STUDY_FILE = "study-as-run.yaml"
MANIFEST_FILE = "records/study.json"
NOISE_LOG_FILE = "records/cluster-noise.jsonl"
SCORING_REQUEST_FILE = "scoring.request"
UNFINISHED_DIRECTORY = ".unfinished"
SITE_DIRECTORY = "site-only"  # what a site of a federated study must keep to itself
REPORT_FILES = [
    "results.csv",
    "groups.csv",
    "summary.csv",
    "ttests.csv",
    "pooled.csv",
    "report.html",
]
_FIGURE_PATTERN = (
    r"figures/(accuracy-against-gap|calibration|(probe-)?scores-against-epsilon|"
    r"groups|distributions|columns|decisions|averages|t-sne)(-\d+)?\.png"
)
_MODEL_PATTERN = (
    r"models/trial-\d+/(model\.json|weights\.safetensors|estimator\.skops|model-card\.txt|MLmodel|"
    r"input_example\.json)"
)
# `NOISE_LOG_FILE` is never deleted, since the key holder has seen the replies that it lists.
_RECORD_PATTERN = r"records/(study\.json|trial-\d+\.(json|attempts)|schema-\w+\.json)"
# Signed text with only numbers, such as +49 30 1234, does not match: it can call and read nothing.
_FORMULA = re.compile(
    r"""(?sx) \s* (?:
        [=＝]+ \s* [^=\s]
        # a call, a command or another sheet
        | (?=[-+@＋－＠]) .*? (?: [^\W\d] [\d.]*+ \( | \|.*! | ![\w$] )
        # a name or a reference, as an operand
        | (?=[-+＋－]) .*? [-+*/^&(=<>,;:＋－] \s* (?: \$? [^\W\d] | ["'\[{] )
    )"""
)


def slugify(text: str) -> str:
    """Convert `text` to a form that is valid as a file name and as a name in MLflow."""
    return re.sub(r"[^\w-]+", "_", text).strip("_")[:60] or "_"


def get_model_path(trial_index: int) -> str:
    return f"models/trial-{trial_index:04d}"


def get_default_directory(study_name: str) -> Path:
    return Path("results", f"{slugify(study_name)}-{datetime.now():%Y%m%d-%H%M%S}")


def has_study(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).exists()


def list_report_files(directory: Path) -> list[Path]:
    """List the existing files that `fairveil report` rebuilds: tables, figures and the report."""
    tables = [directory / name for name in REPORT_FILES if (directory / name).exists()]
    return tables + _find_files(directory, "figures/*", _FIGURE_PATTERN)


def validate_output_directory(directory: Path, overwrite: bool) -> None:
    """Raise `UserError` if a study in `directory` would replace files that it does not own."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--out {directory} is a file. Expected a directory.")
    if (directory / STUDY_FILE).exists():
        if not (overwrite or has_study(directory)):
            raise UserError(
                f"{directory} holds a run without trial records, as fairveil 0.1 wrote them, which "
                "cannot be resumed or extended. Choose another --out, or add --overwrite."
            )
    elif not has_study(directory) and (
        conflicts := [*list_report_files(directory), *_list_trial_files(directory)]
    ):
        raise UserError(
            f"Output directory {directory} contains {conflicts[0].relative_to(directory)}, which "
            "fairveil did not write. Set --out to an empty directory."
        )


def clear_outputs(directory: Path) -> None:
    """Delete a study's files from `directory`, except the noise log.

    `STUDY_FILE` is deleted last, so that an interrupted call leaves a directory that is still
    recognized as fairveil's.
    """
    (directory / MANIFEST_FILE).unlink(missing_ok=True)
    shutil.rmtree(directory / UNFINISHED_DIRECTORY, ignore_errors=True)
    for path in (
        *list_report_files(directory),
        *_list_trial_files(directory),
        directory / SCORING_REQUEST_FILE,
        directory / STUDY_FILE,
    ):
        path.unlink(missing_ok=True)
        for parent in path.relative_to(directory).parents[:-1]:
            with suppress(OSError):  # the directory is not empty
                (directory / parent).rmdir()


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path` atomically, with spreadsheet formulas escaped."""
    with open_atomic(path) as file:
        escape_formulas(table).to_csv(file, index=False)


def write_long_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` as `write_csv` does, but faster. Each column must have a single type."""
    from fairveil.tasks.io.writing import write_delimited  # pandas is slow to import

    boolean_names = table.select_dtypes("bool").columns  # Arrow would write them in lowercase
    with open_atomic(path) as file:
        write_delimited(escape_formulas(table).astype(dict.fromkeys(boolean_names, str)), file, ",")


def escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with `escape_formula` applied to its values and its column names."""
    escaped = table.copy()
    for name, values in table.select_dtypes(exclude=["number", "bool"]).items():
        formulas = {text: f"'{text}" for text in values.dropna().unique() if _is_formula(text)}
        escaped[name] = values.replace(formulas) if formulas else values
    return escaped.rename(columns=escape_formula)


def escape_formula(text: str) -> str:
    """Put a quote before `text` if a spreadsheet would run it."""
    return f"'{text}" if _is_formula(text) else text


def find_formulas(texts: pd.Series) -> pd.Series:
    """Return whether a spreadsheet would run each of `texts`."""
    candidates = texts[texts.str.lstrip().str.startswith(tuple("=+-@＝＋－＠"))].unique()
    return texts.isin(list(filter(_is_formula, candidates)))


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value))


def _list_trial_files(directory: Path) -> list[Path]:
    return _find_files(directory, "models/*/*", _MODEL_PATTERN) + _find_files(
        directory, "records/*", _RECORD_PATTERN
    )


def _find_files(directory: Path, glob: str, pattern: str) -> list[Path]:
    return [
        path
        for path in directory.glob(glob)
        if re.fullmatch(pattern, path.relative_to(directory).as_posix())
    ]
