"""A study's results as tables, computed from its stored records alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairveil.models.privacy.cluster_noise import compute_logged_epsilon
from fairveil.runner.analysis.columns import TASK_COLUMNS, TaskColumns
from fairveil.runner.analysis.privacy import (
    TotalPrivacy,
    compute_total_privacy,
    describe_coverage,
    describe_total_privacy,
)
from fairveil.runner.analysis.statistics import run_t_tests, summarize_metrics
from fairveil.runner.analysis.task_wording.base import TaskWording
from fairveil.runner.analysis.task_wording.lookup import get_task_wording
from fairveil.runner.analysis.wording import TargetNames
from fairveil.runner.storage.directory import NOISE_LOG_FILE, get_model_path
from fairveil.runner.storage.records import (
    ConfigurationRecord,
    DatasetRecord,
    StudyManifest,
    TrialRecord,
    TrialStatus,
)
from fairveil.tasks.output import ConstraintStatus, TrialOutput

# The columns of `results.csv` that follow the task's `required` ones, and its `optional` ones.
REQUIRED_COLUMNS = ["epsilon_spent", "model", "status", "collapsed"]
OPTIONAL_COLUMNS = [
    *("leak_auc", "tries", "adequate", "fro", "ks"),
    *("epoch_seconds", "fit_seconds", "shared_setup_seconds", "memory_gb"),
    *("verdict", "error", "stopped_epoch", "lost_starts"),
]


@dataclass(frozen=True)
class RecordedTrial:
    index: int
    configuration: ConfigurationRecord
    repeat: int
    dataset: DatasetRecord
    record: TrialRecord
    attempt_count: int

    @property
    def name(self) -> str:
        return f"{self.configuration.name} #{self.repeat}"

    @property
    def identifiers(self) -> dict[str, Any]:
        varied = self.configuration.varied.items()
        values = {
            key: str(value) if isinstance(value, list | dict) else value for key, value in varied
        }
        return {"configuration": self.configuration.name, **values, "repeat": self.repeat}

    @property
    def wording(self) -> TaskWording[Any]:
        """The wording of this trial's target, with an amount's scale if it has finished."""
        dataset, output = self.dataset, self.record.output
        target = output.evaluation.target if output else dataset.create_target()
        return get_task_wording(target, TargetNames(dataset.target, dataset.label_names))

    def to_row(self) -> dict[str, Any]:
        """Return this trial's row of `results.csv`, without the optional columns that it lacks."""
        names = [*TASK_COLUMNS[self.dataset.task].required, *REQUIRED_COLUMNS]
        record, row = self.record, self.identifiers | dict.fromkeys(names, np.nan)
        row |= {"status": str(record.status), **record.metrics}
        if self.attempt_count > 1:
            row["lost_starts"] = self.attempt_count - 1
        if output := record.output:
            row |= {
                "model": np.nan if self.configuration.is_existing else get_model_path(self.index),
                "collapsed": output.is_collapsed,
                **record.costs,
            }
            row |= {"verdict": output.verdict} if output.verdict else {}
        return row | ({"error": record.error} if record.error else {})


@dataclass(frozen=True)
class StudyResults:
    manifest: StudyManifest
    records: Mapping[int, TrialRecord]
    attempt_counts: Mapping[int, int]
    directory: Path

    @cached_property
    def trials(self) -> list[RecordedTrial]:
        """The trials that have a record, sorted by configuration and then by repeat."""
        by_key = {
            configuration.key: (index, configuration)
            for index, configuration in enumerate(self.manifest.configurations)
        }
        entries = sorted(
            self.manifest.trials, key=lambda entry: (by_key[entry.configuration][0], entry.repeat)
        )
        return [
            RecordedTrial(
                entry.index,
                by_key[entry.configuration][1],
                entry.repeat,
                self.manifest.datasets[entry.dataset],
                self.records[entry.index],
                self.attempt_counts.get(entry.index, 1),
            )
            for entry in entries
            if entry.index in self.records
        ]

    @property
    def columns(self) -> TaskColumns:
        """The columns of the study's task, which all its trials share."""
        return TASK_COLUMNS[self.trials[0].dataset.task]

    @cached_property
    def finished(self) -> list[tuple[RecordedTrial, TrialOutput]]:
        return [(trial, trial.record.output) for trial in self.trials if trial.record.output]

    @cached_property
    def first_finished(self) -> dict[str, tuple[RecordedTrial, TrialOutput]]:
        """Each configuration's first finished repeat, by the configuration's name."""
        first: dict[str, tuple[RecordedTrial, TrialOutput]] = {}
        for trial, output in self.finished:
            first.setdefault(trial.configuration.name, (trial, output))
        return first

    @cached_property
    def failed(self) -> list[RecordedTrial]:
        return [trial for trial in self.trials if trial.record.status == TrialStatus.FAILED]

    @cached_property
    def trial_table(self) -> pd.DataFrame:
        return pd.DataFrame(trial.to_row() for trial in self.trials)

    @cached_property
    def group_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            trial.identifiers | row
            for trial, output in self.finished
            for row in output.evaluation.list_group_rows()
        )

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The statistics of each metric, over each configuration's finished trials."""
        names = (
            name
            for trial, output in self.finished
            for name in (*output.metrics, *trial.record.costs)
            if not name.endswith(("_low", "_high")) or name.startswith("gap")
        )
        is_finished = self.trial_table["status"] == TrialStatus.FINISHED
        return summarize_metrics(self.trial_table[is_finished], list(dict.fromkeys(names)))

    @cached_property
    def t_tests(self) -> pd.DataFrame:
        pairing = {
            configuration.name: str(configuration.data)
            for configuration in self.manifest.configurations
            if self.manifest.resplit
        }
        row_errors = {
            trial.configuration.name: (trial.dataset.test_key, output.evaluation.errors)
            for trial, output in reversed(self.finished)
        }
        probes = (f"probe_{name}" for name in self.columns.pooled)
        names = [*self.columns.tested, *probes, *self.manifest.custom_metrics]
        metrics = [name for name in names if name in self.trial_table]
        return run_t_tests(self.trial_table, metrics, pairing, row_errors)

    @cached_property
    def pooled_table(self) -> pd.DataFrame:
        """Tables 4 to 7 of Eponeshnikov et al.: the probe's scores, pooled over ε and repeats."""
        rows, probe_score = [], f"probe_{self.columns.names.main}"
        metrics = [name for name in self.columns.pooled if f"probe_{name}" in self.trial_table]
        for trial, output in self.finished:
            configuration = trial.configuration
            if probe_score in output.metrics:
                model = f"{configuration.kind.upper()}, {configuration.fairness.criterion}"
                privacy = "with noise" if configuration.privacy.epsilon else "none"
                pool = (model, privacy, configuration.method.get("adversary", "none"))
                prefix = "probe_"
            elif configuration.tags.role == "baseline" and probe_score in self.trial_table:
                pool, prefix = ("unfair baseline", "none", "none"), ""
            else:
                continue
            rows += [(metric, *pool, output.metrics[prefix + metric]) for metric in metrics]
        keys = ["metric", "model", "privacy", "adversary"]
        values = pd.DataFrame(rows, columns=[*keys, "value"]).groupby(keys)["value"]
        return values.agg(["min", "max", "mean", "count"]).reset_index()

    @cached_property
    def total_privacy(self) -> TotalPrivacy | None:
        return compute_total_privacy(self.manifest, self.records, self.attempt_counts)

    @cached_property
    def key_holder_cost(self) -> tuple[float, float] | None:
        """The ε and δ of everything that the key holder has decrypted.

        ε is infinite if it has decrypted exact sums. None if no data set has a key holder's ε.
        """
        if not any(dataset.key_holder_epsilon for dataset in self.manifest.datasets.values()):
            return None
        if self.manifest.has_exact_decryptions:
            return math.inf, 0.0
        configurations = self.manifest.configurations
        has_one_split = (
            len({bool(configuration.data["holdout"]) for configuration in configurations}) == 1
        )
        return compute_logged_epsilon(self.directory / NOISE_LOG_FILE, has_one_split=has_one_split)

    def describe_key_holder_cost(self) -> str:
        if not (cost := self.key_holder_cost):
            return ""
        if math.isinf(cost[0]):
            return (
                "No ε holds against the key holder: it decrypted exact sums for this directory, in "
                "this study or in one that was overwritten."
            )
        return (
            f"All that the key holder decrypted for this directory, repeated requests "
            f"included, has ε = {cost[0]:.3g} at δ = {cost[1]:.2g}."
        )

    def describe_privacy(self) -> list[str]:
        lines = describe_total_privacy(self.total_privacy, self.manifest)
        return list(filter(None, [*lines, self.describe_key_holder_cost()]))

    @cached_property
    def coverage(self) -> str:
        """The sentence on whether the study's outputs, taken together, have a guarantee.

        An incomplete study makes an exception for `.unfinished/`: the schema of a trial that has
        not started is already estimated, and is not yet part of the total.
        """
        is_complete = len(self.records) == len(self.manifest.trials) and not any(
            record.status == TrialStatus.WAITING for record in self.records.values()
        )
        return describe_coverage(self.total_privacy, self.manifest, is_complete=is_complete)

    def format_overview(self, metrics: Sequence[str]) -> pd.DataFrame:
        """Return a table with one row for each configuration, as text.

        Its columns are the mean ± standard deviation of `metrics` and of the custom metrics.
        """
        wordings = {name: trial.wording for name, (trial, _) in self.first_finished.items()}
        summary = self.summary.assign(
            text=[
                _format_mean(row, wordings[row.configuration]) for row in self.summary.itertuples()
            ]
        )
        wide = summary.pivot(index="configuration", columns="metric", values="text")
        by_name: dict[str, list[TrialRecord]] = {}
        for trial in self.trials:
            by_name.setdefault(trial.configuration.name, []).append(trial.record)
        notes = {name: _format_note(records) for name, records in by_name.items()}
        columns = [name for name in (*metrics, *self.manifest.custom_metrics) if name in wide]
        table = wide.reindex(index=list(notes), columns=columns)
        if any(notes.values()):
            table["note"] = notes.values()
        return table.fillna("").rename_axis(index="configuration", columns=None).reset_index()


def _format_mean(row: Any, wording: TaskWording[Any]) -> str:
    if row.metric.endswith(("seconds", "spent")):
        return f"{row.mean:.3g}"
    values = [row.mean, row.sd] if row.n > 1 else [row.mean]
    return " ± ".join(wording.format_figure(row.metric, value) for value in values)


def _format_note(records: list[TrialRecord]) -> str:
    """Count the notable outcomes among a configuration's `records`, as in "1 of 3 failed"."""
    outputs = [record.output for record in records if record.output]
    statuses = [output.constraint_status for output in outputs]
    counts = {
        "collapsed": sum(output.is_collapsed for output in outputs),
        "failed": sum(record.status == TrialStatus.FAILED for record in records),
        "stopped early": sum(record.status == TrialStatus.STOPPED for record in records),
        "met the bound": statuses.count(ConstraintStatus.MET),
        "missed the bound": statuses.count(ConstraintStatus.MISSED),
        "not shown to meet the bound": statuses.count(ConstraintStatus.UNCLEAR),
    }
    return ", ".join(
        f"{count} of {len(records)} {state}" for state, count in counts.items() if count
    )
