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
from fairveil.runner.storage.experiment import (
    format_metric_name,
    list_group_metrics,
    open_experiment,
)
from fairveil.runner.storage.records import DatasetRecord, TrialRecord, TrialStatus
from fairveil.tasks.artifacts.model_card import CARD_FILE, CARD_METRICS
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
# The model's artifacts are at `runs:/RUN_ID/model` too, because MLflow resolves that by this name.
MODEL_NAME = "model"
# The scores that the Models tab shows. The run has these and all the others.
MODEL_METRICS = {*CARD_METRICS, "epsilon_spent", "positive_rate"}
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
    recommendation: str  # paragraphs, of which the first has the answer and any warning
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
        settings = file.model_dump(mode="json", exclude={"published"})
        fixed_keys = _flatten_sections({"data": file.data, "method": file.method})
        self._setting_keys = {"method.kind", *file.list_varied_keys(), *fixed_keys}
        tags = {key: str(value) for key in EXTENSIBLE_KEYS if (value := settings.pop(key))}
        parent = self._open_run(_PARENT, file.name, None, tags | {"results_folder": str(directory)})
        self._parent_id = parent.info.run_id
        self._client.update_run(self._parent_id, "RUNNING")
        self._log_batch(_PARENT, settings, [])

    def record_trial(
        self, trial: Trial, record: TrialRecord, dataset: DatasetRecord, tags: Mapping[str, str]
    ) -> None:
        """Log the parameters, metrics, model and figures of `trial` to its child run."""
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
            "rows.train": str(dataset.train_count),
            "rows.validation": str(dataset.validation_count),
            "rows.test": str(dataset.test_count),
            "seed": str(trial.seed),
            "split_seed": str(trial.split_seed),
            **({"collapsed": str(output.is_collapsed).lower()} if output else {}),
        }
        duration = round(1000 * record.seconds)
        info = self._open_run(
            key, format_run_name(trial)[:250], _get_timestamp() - duration, tags
        ).info
        resolved = _flatten_sections(
            {
                "data": configuration.data.model_dump(mode="json"),
                "method": output.settings if output else configuration.method.settings,
            }
        )
        # Every run has the same parameters, so MLflow's comparison opens on those that vary.
        values = resolved | {k: v for k, v in configuration.varied.items() if k not in resolved}
        parameters = {
            _format_parameter_name(name): "none" if values.get(name) is None else str(values[name])
            for name in self._setting_keys
        } | {"configuration": configuration.name, "repeat": trial.repeat}
        if info.status == RUN_STATUSES[record.status] and record.is_terminal:
            self._log_batch(key, parameters, [])  # an extension may vary further keys
            return
        is_failed = record.status == TrialStatus.FAILED
        # The files come first: MLflow reads the run, with all its metrics, to locate them.
        model_id = None
        if output and (self._directory / get_model_path(trial.index)).exists():
            settings = {
                name: value for name, value in resolved.items() if name.startswith("method.")
            }
            model_id = self._log_model(info.run_id, trial, settings | parameters)
            if output.explanation:
                self._log_figures(info.run_id, self._render_figures(trial.name, output.explanation))
        elif is_failed:
            self._client.log_text(info.run_id, record.traceback or record.error, "error.txt")
        # A bound is met by adjusting the model after its last epoch.
        curve_prefix = "epoch_before_bound" if configuration.method.fairness.has_bound else "epoch"
        metrics = _list_metrics(record, info.start_time + duration, curve_prefix, model_id)
        self._log_batch(key, parameters, [] if is_failed else metrics)
        self._client.set_terminated(info.run_id, RUN_STATUSES[record.status])

    def finish_study(self, status: str, summary: StudySummary) -> None:
        """Attach the study's files and its recommendation to the parent run, and end it."""
        for key, run in self._runs.items():
            self._mark_recommended(run, key != _PARENT and int(key) in summary.recommended_indices)
        tags = self._runs[_PARENT].data.tags
        if tags.get(MLFLOW_RUN_NOTE) == tags.get("recommendation"):  # else the user edited the note
            note = self._format_description(summary)[:MAX_VALUE_LENGTH]
            self._client.log_batch(
                self._parent_id,
                tags=[RunTag(MLFLOW_RUN_NOTE, note), RunTag("recommendation", note)],
            )
        for path in (self._directory / STUDY_FILE, *list_report_files(self._directory)):
            self._client.log_artifact(
                self._parent_id, str(path), "figures" if path.suffix == ".png" else None
            )
        for key, run in self._runs.items():
            if key != _PARENT:
                self._update_card(run, self._directory / get_model_path(int(key)) / CARD_FILE)
        timestamp = _get_timestamp()
        metrics = [Metric(name, value, timestamp, 0) for name, value in summary.metrics.items()]
        self._log_batch(_PARENT, {}, metrics)
        self._client.set_terminated(self._parent_id, status)

    def _log_model(self, run_id: str, trial: Trial, settings: Mapping[str, Any]) -> str:
        """Log a trial's model as an output of its run, and return the logged model's ID."""
        path, tags = get_model_path(trial.index), self._runs[str(trial.index)].data.tags
        if "model_id" not in tags:
            tags["model_id"] = self._client.create_logged_model(
                self._experiment_id,
                MODEL_NAME,
                run_id,
                tags={"configuration": tags["configuration"], "directory": path},
                params=_format_parameters(settings),
            ).model_id
            self._client.set_tag(run_id, "model_id", tags["model_id"])
            self._client.log_outputs(run_id, [LoggedModelOutput(tags["model_id"], 0)])
        self._client.log_model_artifacts(tags["model_id"], str(self._directory / path))
        self._client.finalize_logged_model(tags["model_id"], "READY")
        return tags["model_id"]

    def _mark_recommended(self, run: Run, is_recommended: bool) -> None:
        """Tag `run` and its model. The Models tab shows no tags, so the model gets a metric too."""
        tags, value = run.data.tags, str(is_recommended).lower()
        if tags.get("recommended", "false") == value:
            return
        if model_id := tags.get("model_id"):
            self._client.set_logged_model_tags(model_id, {"recommended": value})
            mark = Metric("recommended", int(is_recommended), _get_timestamp(), 0, model_id)
            self._client.log_batch(run.info.run_id, [mark])
        self._client.set_tag(run.info.run_id, "recommended", value)
        tags["recommended"] = value

    def _update_card(self, run: Run, path: Path) -> None:
        """Log the card at `path` again, since the end of the study adds its total ε to it."""
        if path.exists() and (model_id := run.data.tags.get("model_id")):
            self._client.log_model_artifact(model_id, str(path))

    def _format_description(self, summary: StudySummary) -> str:
        """Return the recommendation as Markdown, with its runs and models after the answer."""
        answer, *paragraphs = escape_markdown(summary.recommendation).split("\n\n")
        links = []
        for run in filter(None, (self._runs.get(str(i)) for i in summary.recommended_indices)):
            address = f"#/experiments/{self._experiment_id}/runs/{run.info.run_id}"
            link = f"Run: [{escape_markdown(run.data.tags[MLFLOW_RUN_NAME])}]({address})."
            model_id = run.data.tags.get("model_id")
            links.append(f"{link} Model: `models:/{model_id}`." if model_id else link)
        return "\n\n".join(filter(None, [answer, *links, *paragraphs]))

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
            name: value
            for name, value in _format_parameters(_flatten_sections(settings)).items()
            if name not in run.data.params
        }
        if metrics or parameters:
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


def _list_metrics(
    record: TrialRecord, timestamp: int, curve_prefix: str, model_id: str | None
) -> list[Metric]:
    """List the finite metrics of `record`, of its groups and of its epochs, for MLflow.

    `MODEL_METRICS` are linked to `model_id`, and the epochs' names start with `curve_prefix`.
    MLflow stores a value only once if it is logged twice with the same `timestamp`.
    """
    values = [(name, value, 0) for name, value in (record.metrics | record.costs).items()]
    if record.output:
        values += [(*pair, 0) for pair in list_group_metrics(record.output.evaluation).items()]
    for epoch, metrics in enumerate(record.progress.curves, 1):
        values += [(f"{curve_prefix}/{name}", value, epoch) for name, value in metrics.items()]
    return [
        Metric(
            format_metric_name(name),
            float(value),
            timestamp,
            step,
            model_id if name in MODEL_METRICS else None,
        )
        for name, value, step in values
        if math.isfinite(value)
    ]


def _format_parameters(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the `settings` that have a value, as text."""
    pairs = ((name, value) for name, value in settings.items() if value not in (None, [], {}))
    return {name: str(value)[:MAX_VALUE_LENGTH] for name, value in pairs}


def _format_parameter_name(key: str) -> str:
    """Replace the characters that MLflow rejects in `key`, which may end in a column's name."""
    return ".".join(map(slugify, key.split(".")))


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
