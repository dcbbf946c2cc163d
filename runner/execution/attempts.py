"""One attempt at a trial, in whichever process runs it, and the callbacks that report on it."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from fairveil.core.errors import UserError, WorkersLostError
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.registry import METHODS
from fairveil.runner.config.study import Trial
from fairveil.runner.storage.records import TrialRecord, TrialStatus
from fairveil.tasks.existing_model import evaluate_existing_model
from fairveil.tasks.methods import Method
from fairveil.tasks.multiparty.count_client import CountClient
from fairveil.tasks.multiparty.owner_scorer import OwnerScorer, ScoresPendingError
from fairveil.tasks.plugins import PluginLoader
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.trial import TrialOptions, run_trial


@dataclass(frozen=True)
class TrialAttempt:
    record: TrialRecord
    model_files: dict[str, bytes] = field(default_factory=dict)
    is_infrastructure_fault: bool = False

    def add_costs(self, costs: dict[str, float]) -> TrialAttempt:
        return replace(
            self, record=self.record.model_copy(update={"costs": costs | self.record.costs})
        )


@dataclass(frozen=True)
class TrialSettings:
    """What a study's trials have in common, besides their rows."""

    explain: bool
    metric_paths: dict[str, str]
    plugins: PluginLoader
    steps_root: Path  # where encrypted fits store their steps


@dataclass(frozen=True)
class TrialCallbacks:
    on_start: Callable[[Trial], None]
    on_epoch: Callable[[Trial, int], None]
    on_result: Callable[[Trial, TrialAttempt], None]


def attempt_trial(
    method: Method,
    splits: DatasetSplits,
    options: TrialOptions,
    key_holder: KeyHolder | None,
    steps_directory: Path | None,
) -> TrialAttempt:
    """Run a trial. An exception becomes a failed record, so it affects no other trial.

    An encrypted fit stores the sums that it reads in `steps_directory`, for the next attempt.
    """
    start = time.perf_counter()
    try:
        if steps_directory and method.tags.is_encrypted:
            steps_directory.mkdir(exist_ok=True)
            options = replace(options, recorder=StepRecorder(steps_directory))
        if key_holder:
            options = _connect_key_holder(options, key_holder, splits)
        evaluate = evaluate_existing_model if method.tags.role == "existing" else run_trial
        output, progress, model_files = evaluate(method, splits, options)
        worker_bytes = key_holder.workers.get_memory_bytes() if key_holder else 0
    except ScoresPendingError as error:
        seconds = time.perf_counter() - start
        return TrialAttempt(
            TrialRecord(status=TrialStatus.WAITING, seconds=seconds, error=str(error))
        )
    except (Exception, SystemExit) as error:
        is_user_error = isinstance(error, UserError)
        # A plug-in's own OSError, such as a missing file, fails only its trial.
        is_fault = isinstance(error, WorkersLostError | MalformedDataError) or (
            isinstance(error, OSError) and method.kind in METHODS
        )
        record = TrialRecord(
            status=TrialStatus.FAILED,
            seconds=time.perf_counter() - start,
            error=str(error) if is_user_error or is_fault else repr(error),
            traceback="" if is_user_error else traceback.format_exc(),
            is_user_error=is_user_error and method.kind in METHODS,  # a plug-in may be corrected
        )
        return TrialAttempt(record, is_infrastructure_fault=is_fault)
    record = TrialRecord(
        status=TrialStatus.FINISHED,
        seconds=time.perf_counter() - start,
        output=output,
        progress=progress,
        costs={"memory_gb": (psutil.Process().memory_info().rss + worker_bytes) / 2**30},
    )
    return TrialAttempt(record, model_files)


def _connect_key_holder(
    options: TrialOptions, key_holder: KeyHolder, splits: DatasetSplits
) -> TrialOptions:
    """Return `options` that read the training rows, and any owners' holdout, under encryption."""
    holdout = None
    if owners := splits.owner_holdout:
        client = CountClient(
            key_holder.secret_key, key_holder.group_count, owners.service, key_holder.noise
        )
        group_names = splits.metadata.group_names
        holdout = OwnerScorer(client, owners.files, options.recorder, group_names, splits.test)
    return replace(options, aggregator=key_holder, holdout=holdout)


def get_steps_directory(root: Path, trial_index: int) -> Path:
    return root / f"trial-{trial_index:04d}"
