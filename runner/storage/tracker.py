"""Record a study in MLflow, as a parent run with a child run per trial. Only the driver writes."""

import logging
import math
import os
import platform
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow.entities import LoggedModelOutput, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID, MLFLOW_RUN_NAME, MLFLOW_RUN_NOTE

from fairveil.core.errors import UserError
from fairveil.runner.config.study import StudyFile, Trial
from fairveil.runner.environment import override_environment
from fairveil.runner.storage.directory import STUDY_FILE, get_model_path, list_report_files, slugify
from fairveil.runner.storage.experiment import format_metric_name, open_experiment
from fairveil.runner.storage.records import DatasetRecord, TrialRecord, TrialStatus
from fairveil.tasks.artifacts.model_card import CARD_FILE
from fairveil.tasks.output import Explanation

LIBRARIES = ["fairveil", "ray", "mlflow", "torch", "tenseal", "opacus", "scikit-learn", "numpy"]
# MLflow cannot change a parameter, so the keys that an extension may change are stored as tags.
EXTENSIBLE_KEYS = {"grid", "search", "repeats", "acceptable_gap"}
RUN_STATUSES = {
    TrialStatus.FINISHED: "FINISHED",
    TrialStatus.FAILED: "FAILED",
    TrialStatus.STOPPED: "KILLED",
}
FigureRenderer = Callable[[str, Explanation], dict[str, bytes]]  # PNG files by name
_SHORT_NAMES = {
    "fairness_weight": "λ",
    "epsilon": "ε",
    "max_gap": "gap",
    "min_ratio": "ratio",
    "selection_rate": "rate",
}
_PARENT = "none"  # the parent run's `trial` tag
MAX_VALUE_LENGTH = 4000


@contextmanager
def configure_mlflow() -> Iterator[None]:
    """Limit MLflow's HTTP retries, which take minutes by default, and hide its info logs."""
    defaults = {
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    }
    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with override_environment(
            {name: os.environ.get(name, value) for name, value in defaults.items()}
        ):
            yield
    finally:
        logger.setLevel(level)


@dataclass(frozen=True)
class StudySummary:
    metrics: Mapping[str, float]
    recommendation: str
    recommended_indices: Collection[int]


class MlflowTracker:
    """A writer of one study's MLflow runs.

    It finds existing runs by their tags, so every call is idempotent.
    """

    def __init__(self, experiment_name: str, render_figures: FigureRenderer) -> None:
        self._render_figures = render_figures
        try:
            self._client, self._experiment_id = open_experiment(experiment_name)
        except MlflowException as error:
            raise UserError(
                f"MLflow cannot record study {experiment_name!r}: {error.message} "
                "Check MLFLOW_TRACKING_URI and the study's name."
            ) from None

    def open_study(
        self, file: StudyFile, directory: Path, study_id: str, overwritten_study_id: str | None
    ) -> None:
        """Create the study's parent run, or reopen it."""
        for run in self._find_runs(overwritten_study_id).values() if overwritten_study_id else []:
            if run.info.status == "RUNNING":
                self._client.set_terminated(run.info.run_id, "KILLED")
        self._directory, self._study_id, self._runs = directory, study_id, self._find_runs(study_id)
        settings = file.model_dump(mode="json")
        tags = {key: str(value) for key in EXTENSIBLE_KEYS if (value := settings.pop(key))}
        parent = self._open_run(_PARENT, file.name, None, tags | {"results_folder": str(directory)})
        self._parent_id = parent.info.run_id
        self._client.update_run(self._parent_id, "RUNNING")
        self._log_batch(_PARENT, settings, [])

    def record_trial(
        self, trial: Trial, record: TrialRecord, dataset: DatasetRecord, tags: Mapping[str, str]
    ) -> None:
        key, output, configuration = str(trial.index), record.output, trial.configuration
        note = (
            output.verdict if output else record.error or "Stopped early by the search's scheduler."
        )
        tags = {
            **tags,
            MLFLOW_PARENT_RUN_ID: self._parent_id,
            MLFLOW_RUN_NOTE: escape_markdown(note),
            "configuration": configuration.name,
            "data": dataset.name,
            **({"collapsed": str(output.is_collapsed).lower()} if output else {}),
        }
        duration = round(1000 * record.seconds)
        info = self._open_run(
            key, format_run_name(trial)[:250], _get_timestamp() - duration, tags
        ).info
        if info.status == RUN_STATUSES[record.status] and record.is_terminal:
            return
        parameters = {
            "data": configuration.data.model_dump(mode="json"),
            "method": output.settings if output else configuration.method.settings,
            "rows": {
                "train": dataset.train_count,
                "validation": dataset.validation_count,
                "test": dataset.test_count,
            },
            "repeat": trial.repeat,
            "seed": trial.seed,
            "split_seed": trial.split_seed,
        }
        is_failed = record.status == TrialStatus.FAILED
        # The files come first: MLflow reads the run, with all its metrics, to locate them.
        if output and (self._directory / get_model_path(trial.index)).exists():
            self._log_model(info.run_id, trial)
            if output.explanation:
                self._log_figures(info.run_id, self._render_figures(trial.name, output.explanation))
        elif is_failed:
            self._client.log_text(info.run_id, record.traceback or record.error, "error.txt")
        self._log_batch(
            key, parameters, [] if is_failed else _list_metrics(record, info.start_time + duration)
        )
        self._client.set_terminated(info.run_id, RUN_STATUSES[record.status])

    def finish_study(self, status: str, summary: StudySummary) -> None:
        """Attach the study's files and its recommendation to the parent run, and end it."""
        metrics = summary.metrics
        for key, run in self._runs.items():
            value = str(key != _PARENT and int(key) in summary.recommended_indices).lower()
            if run.data.tags.get("recommended", "false") != value:
                self._client.set_tag(run.info.run_id, "recommended", value)
        tags = self._runs[_PARENT].data.tags
        if tags.get(MLFLOW_RUN_NOTE) == tags.get("recommendation"):  # else the user edited the note
            note = escape_markdown(summary.recommendation)[:MAX_VALUE_LENGTH]
            self._client.log_batch(
                self._parent_id,
                tags=[RunTag(MLFLOW_RUN_NOTE, note), RunTag("recommendation", note)],
            )
        for path in (self._directory / STUDY_FILE, *list_report_files(self._directory)):
            self._client.log_artifact(
                self._parent_id, str(path), "figures" if path.suffix == ".png" else None
            )
        for key, run in self._runs.items() if metrics else ():  # a card states the study's total
            if (
                key != _PARENT
                and (card := self._directory / get_model_path(int(key)) / CARD_FILE).exists()
            ):
                self._client.log_artifact(run.info.run_id, str(card), "model")
                if model_id := run.data.tags.get("model_id"):
                    self._client.log_model_artifact(model_id, str(card))
        self._log_batch(
            _PARENT,
            {},
            [Metric(name, value, _get_timestamp(), 0) for name, value in metrics.items()],
        )
        self._client.set_terminated(self._parent_id, status)

    def _log_model(self, run_id: str, trial: Trial) -> None:
        """Log a trial's model as the run's artifact, and as a logged model for the Models tab."""
        directory = str(self._directory / get_model_path(trial.index))
        tags = self._runs[str(trial.index)].data.tags
        self._client.log_artifacts(run_id, directory, "model")
        if "model_id" not in tags:
            tags["model_id"] = self._client.create_logged_model(
                self._experiment_id, f"trial-{trial.index:04d}", run_id
            ).model_id
            self._client.set_tag(run_id, "model_id", tags["model_id"])
            self._client.log_outputs(run_id, [LoggedModelOutput(tags["model_id"], 0)])
        self._client.log_model_artifacts(tags["model_id"], directory)
        self._client.finalize_logged_model(tags["model_id"], "READY")

    def _log_figures(self, run_id: str, figures: Mapping[str, bytes]) -> None:
        with TemporaryDirectory() as directory:
            for name, content in figures.items():
                Path(directory, name).write_bytes(content)
            self._client.log_artifacts(run_id, directory, "figures")

    def _find_runs(self, study_id: str) -> dict[str, Run]:
        """Return the runs of the study `study_id`, keyed by their `trial` tag."""
        query, page = f"tags.study_id = '{study_id}'", None
        runs: dict[str, Run] = {}
        while page is None or page.token:
            page = self._client.search_runs(
                [self._experiment_id], query, page_token=page.token if page else None
            )
            runs |= {run.data.tags["trial"]: run for run in page}
        return runs

    def _open_run(
        self, key: str, name: str, start_time: int | None, tags: Mapping[str, str]
    ) -> Run:
        """Create the run, or update the name and the tags of an existing one."""
        tags = {name: value[:MAX_VALUE_LENGTH] for name, value in tags.items()}
        if not (run := self._runs.get(key)):
            tags = {**tags, **_get_version_tags(), "study_id": self._study_id, "trial": key}
            self._runs[key] = self._client.create_run(self._experiment_id, start_time, tags, name)
            return self._runs[key]
        # A note on a finished run may be the user's own.
        preserved_keys = {MLFLOW_RUN_NOTE} if run.info.status == "FINISHED" else set()
        pairs = {**tags, MLFLOW_RUN_NAME: name}.items()
        if changed := [
            RunTag(tag_key, value)
            for tag_key, value in pairs
            if tag_key not in preserved_keys and run.data.tags.get(tag_key) != value
        ]:
            self._client.log_batch(run.info.run_id, tags=changed)
            run.data.tags.update({tag.key: tag.value for tag in changed})
        return run

    def _log_batch(self, key: str, settings: Mapping[str, Any], metrics: list[Metric]) -> None:
        """Log `metrics` to the run `key`, and log `settings` as its parameters.

        A parameter that an earlier attempt logged is skipped, even if it was formatted differently.
        """
        run = self._runs[key]
        parameters = {
            name: str(value)[:MAX_VALUE_LENGTH]
            for name, value in _flatten_sections(settings).items()
            if value is not None and name not in run.data.params
        }
        self._client.log_batch(
            run.info.run_id, metrics, [Param(*pair) for pair in parameters.items()]
        )
        run.data.params.update(parameters)


def format_run_name(trial: Trial) -> str:
    """Return the MLflow run name of `trial`.

    The UI shows only the start of a name, so the keys are abbreviated and the kind comes last.
    """
    words = trial.configuration.name.split(" ")
    words = words[1:] + words[:1] if "=" not in words[0] else words
    short = (
        f"{_SHORT_NAMES.get(key, key)}{sign}{value}"
        for key, sign, value in (word.partition("=") for word in words)
    )
    return f"{' '.join(short)} #{trial.repeat}"


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>!|~&#])", r"\\\1", text)


def _list_metrics(record: TrialRecord, timestamp: int) -> list[Metric]:
    """List the finite metrics of `record`, of its groups and of its epochs, for MLflow.

    MLflow stores a value only once if it is logged twice with the same `timestamp`.
    """
    values = [(name, value, 0) for name, value in (record.metrics | record.costs).items()]
    for index, (group, rates) in enumerate(
        record.output.evaluation.group_rates.items() if record.output else ()
    ):
        values += [
            (f"group/{index}_{slugify(group)}/{name}", value, 0)
            for name, value in rates.items()
            if not name.endswith(("_low", "_high"))
        ]
    for epoch, metrics in enumerate(record.progress.curves, 1):
        values += [(f"epoch/{name}", value, epoch) for name, value in metrics.items()]
    return [
        Metric(format_metric_name(name), float(value), timestamp, step)
        for name, value, step in values
        if math.isfinite(value)
    ]


def _flatten_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten one level of `settings` into dotted keys.

    Deeper levels stay nested, because their names are the user's and MLflow may reject them.
    """
    flat = {key: value for key, value in settings.items() if not isinstance(value, dict)}
    sections = ((key, value) for key, value in settings.items() if isinstance(value, dict))
    return flat | {
        f"{key}.{name}": item for key, section in sections for name, item in section.items()
    }


@cache
def _get_version_tags() -> dict[str, str]:
    tags = {f"version.{library}": version(library) for library in LIBRARIES}
    return tags | {"version.python": platform.python_version()}


def _get_timestamp() -> int:
    return round(1000 * time.time())
