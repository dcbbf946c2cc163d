"""The progress display: a bar on a terminal, and a line for each trial in a log."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fairveil.runner.config.study import Trial
from fairveil.runner.storage.records import TrialRecord, TrialStatus


class ProgressDisplay(Progress):
    def __init__(self, trial_count: int, console: Console) -> None:
        text = TextColumn("{task.description}", markup=False)
        super().__init__(BarColumn(), TimeElapsedColumn(), text, console=console, transient=True)
        self._task = self.add_task("starting Ray", total=trial_count)
        self._trial_count = trial_count
        self._fractions: dict[int, float] = {}  # how much of each trial is done
        self.begin_group("starting Ray")

    def begin_group(self, description: str) -> None:
        """Groups differ in speed, so each is timed separately."""
        self._start_time, self._completed_before = time.monotonic(), sum(self._fractions.values())
        self.update(self._task, description=description)

    def on_epoch(self, trial: Trial, epoch: int) -> None:
        epoch_count = trial.configuration.method.parameters.get("epochs") or float("inf")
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
        description = (
            f"{sum(each == 1 for each in self._fractions.values())}/{self._trial_count} trials"
        )
        if completed > self._completed_before:
            trial_seconds = (time.monotonic() - self._start_time) / (
                completed - self._completed_before
            )
            remaining = timedelta(seconds=round(trial_seconds * (self._trial_count - completed)))
            description += f", {remaining} remaining"
        self.update(self._task, completed=completed, description=description)
        return description
