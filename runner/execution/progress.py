"""The progress display: a bar on a terminal, and a line for each trial in a log."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fairveil.runner.config.study import Trial
from fairveil.runner.execution.planning import TrialGroup
from fairveil.runner.storage.records import TrialRecord, TrialStatus


class ProgressDisplay(Progress):
    def __init__(self, trial_count: int, console: Console) -> None:
        text = TextColumn("{task.description}", markup=False)
        super().__init__(BarColumn(), TimeElapsedColumn(), text, console=console, transient=True)
        self._task = self.add_task("starting Ray", total=trial_count)
        self._trial_count = trial_count
        self._fractions: dict[int, float] = {}  # how much of each trial is done
        self._epoch_counts: dict[int, int | None] = {}
        self._start_time, self._completed_before = time.monotonic(), 0.0

    def begin_group(self, group: TrialGroup) -> None:
        """Restart the estimate of the remaining time, since groups differ in speed."""
        self._start_time, self._completed_before = time.monotonic(), sum(self._fractions.values())
        self._epoch_counts |= {
            planned.trial.index: planned.epoch_count for planned in group.pending
        }
        self.show_status("preparing the encrypted rows" if group.encryption else "starting trials")

    def show_status(self, description: str) -> None:
        self.update(self._task, description=description)

    def on_epoch(self, trial: Trial, epoch: int) -> None:
        epoch_count = self._epoch_counts.get(trial.index) or float("inf")
        self._advance(trial, min(0.99, epoch / epoch_count))

    def on_result(self, trial: Trial, record: TrialRecord) -> None:
        description = self._advance(trial, 1)
        if record.status == TrialStatus.FAILED:
            self.console.print(f"{trial.name} failed: {record.error}", style="red")
        elif not self.console.is_terminal:
            self.console.print(f"{description}: {record.status} {trial.name}")

    def _advance(self, trial: Trial, fraction: float) -> str:
        self._fractions[trial.index] = fraction
        completed = sum(self._fractions.values())
        description = f"{list(self._fractions.values()).count(1)}/{self._trial_count} trials"
        if completed > self._completed_before:
            trial_seconds = (time.monotonic() - self._start_time) / (
                completed - self._completed_before
            )
            remaining = timedelta(seconds=round(trial_seconds * (self._trial_count - completed)))
            description += f", {remaining} remaining"
        self.update(self._task, completed=completed, description=description)
        return description
