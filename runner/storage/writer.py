"""Store each result in the checkpoint, and then in MLflow, where a failed write can be retried."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NoReturn

from mlflow.exceptions import MlflowException
from rich.console import Console

from fairveil.core.errors import UserError
from fairveil.runner.config.study import Study, Trial
from fairveil.runner.storage.checkpoint import StudyCheckpoint
from fairveil.runner.storage.records import TrialRecord, TrialStatus
from fairveil.runner.storage.tracker import MlflowTracker, StudySummary


class ResultWriter:
    """A writer of trial results to the checkpoint and to MLflow.

    A failure to write the checkpoint stops the study. A failure of MLflow does not.
    """

    def __init__(
        self,
        study: Study,
        checkpoint: StudyCheckpoint,
        tracker: MlflowTracker,
        get_tags: Callable[[Trial], dict[str, str]],
        console: Console,
    ) -> None:
        self._study, self._checkpoint, self._tracker = study, checkpoint, tracker
        self._get_tags, self._console = get_tags, console
        self._is_tracker_down = False
        self._errors: list[BaseException] = []
        self._executor = ThreadPoolExecutor(1)

    def publish_stored_records(self) -> None:
        self._try_tracking(self._track_stored_records)

    @contextmanager
    def write_in_background(self) -> Iterator[None]:
        """Write to MLflow in a thread, so that Tune never waits and Ctrl-C truncates no run."""
        try:
            with self._executor:
                yield
        except Exception:
            self._raise_first_error()  # Tune wraps what its callbacks raise
            raise
        self._raise_first_error()

    def record_attempt(self, trial: Trial) -> None:
        with self._collect_errors():
            self._checkpoint.record_attempt(trial.index)
        self._raise_first_error()

    def add_result(self, trial: Trial, record: TrialRecord, model_files: dict[str, bytes]) -> None:
        with self._collect_errors():
            self._checkpoint.save_result(trial.index, record, model_files)
            self._executor.submit(
                self._collect_errors()(self._try_tracking), lambda: self._track_trial(trial)
            )
        self._raise_first_error()

    def abort(self, error: Exception) -> NoReturn:
        """Raise `error`, and store it so that it is raised again if Tune wraps it."""
        self._errors.append(error)
        raise error

    def close(self, status: str, summary: StudySummary) -> None:
        """Retry the writes that MLflow rejected, and end the parent run with `status`."""
        checkpoint, trial_count = self._checkpoint, self._study.planned_trial_count
        terminal_count = sum(map(checkpoint.is_terminal, checkpoint.records))
        if terminal_count < trial_count and status != "SCHEDULED":
            self._console.print(
                f"{terminal_count} of {trial_count} trials are in {checkpoint.directory}. The same "
                "command resumes the study."
            )
        try:
            if self._is_tracker_down:
                self._track_stored_records()
            self._tracker.finish_study(status, summary)
        except (MlflowException, OSError) as error:
            self._raise_first_error()
            raise UserError(
                f"the results are in {checkpoint.directory}, but MLflow did not accept them: "
                f"{error!s:.300}\nOnce MLflow is available, the same command records them."
            ) from None

    def _track_stored_records(self) -> None:
        checkpoint = self._checkpoint
        self._tracker.open_study(
            self._study.file,
            checkpoint.directory,
            checkpoint.study_id,
            checkpoint.overwritten_study_id,
        )
        for trial in self._study.trials:
            if trial.index in checkpoint.records:
                self._track_trial(trial)

    def _track_trial(self, trial: Trial) -> None:
        if self._checkpoint.records[trial.index].status == TrialStatus.WAITING:
            return
        manifest = self._checkpoint.manifest
        dataset = next(
            manifest.datasets[entry.dataset]
            for entry in manifest.trials
            if entry.index == trial.index
        )
        self._tracker.record_trial(
            trial, self._checkpoint.records[trial.index], dataset, self._get_tags(trial)
        )

    def _try_tracking(self, write: Callable[[], None]) -> None:
        try:
            if not self._is_tracker_down:
                write()
        except (MlflowException, OSError) as error:
            self._is_tracker_down = True
            self._console.print(
                f"MLflow rejected a write ({error!s:.200}). It is retried when the study ends."
            )

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._errors.append(error)

    def _raise_first_error(self) -> None:
        if self._errors:
            raise self._errors[0] from None
