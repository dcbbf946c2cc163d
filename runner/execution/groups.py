"""Set up the encrypted rows that a group of trials shares, and run a single trial without Tune."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import count

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.runner.config.study import Trial
from fairveil.runner.execution.attempts import (
    TrialAttempt,
    TrialCallbacks,
    TrialSettings,
    attempt_trial,
    get_steps_directory,
)
from fairveil.runner.execution.encrypted_rows import GroupSetup
from fairveil.runner.execution.planning import PlannedTrial, TrialGroup
from fairveil.tasks.evaluation.custom_metrics import load_metrics
from fairveil.tasks.trial import TrialOptions


@contextmanager
def open_group(
    group: TrialGroup, setup: GroupSetup, callbacks: TrialCallbacks
) -> Iterator[tuple[KeyHolder | None, TrialCallbacks]]:
    """Start the workers of an encrypted group, and compute the moments that its trials share.

    Yields:
        The key holder, and callbacks that add the time of this set-up to each encrypted trial. For
        a group without encryption, None and the unchanged `callbacks`.
    """
    if not (encryption := group.encryption):
        yield None, callbacks
        return
    start, dataset = time.perf_counter(), encryption.dataset
    rows = dataset.source.encrypted_rows
    with rows.open_key_holder(dataset.splits, encryption.plan, setup) as key_holder:
        import_module("fairveil.runner.reporting.outputs")  # slow, so overlap the actors' start-up
        for planned in filter(lambda planned: planned.encryption, group.pending):
            config = planned.trial.configuration.method.config
            rows.precompute_moments(key_holder, config, setup.steps_root)
        yield key_holder, _add_setup_cost(callbacks, time.perf_counter() - start)


def run_in_process(
    planned: PlannedTrial,
    key_holder: KeyHolder | None,
    settings: TrialSettings,
    callbacks: TrialCallbacks,
) -> None:
    """Run a study's only trial in this process, which avoids Tune's start-up time."""
    trial, epochs = planned.trial, count(1)
    callbacks.on_start(trial)
    options = TrialOptions(
        trial.seed,
        settings.explain,
        load_metrics(settings.metric_paths, settings.plugins),
        planned.device,
        on_epoch=lambda *_: callbacks.on_epoch(trial, next(epochs)),
    )
    method, splits = trial.configuration.method, planned.dataset.splits
    steps_directory = get_steps_directory(settings.steps_root, trial.index)
    key_holder = key_holder if planned.encryption else None
    callbacks.on_result(trial, attempt_trial(method, splits, options, key_holder, steps_directory))


def _add_setup_cost(callbacks: TrialCallbacks, seconds: float) -> TrialCallbacks:
    def on_result(trial: Trial, attempt: TrialAttempt) -> None:
        is_encrypted = trial.configuration.method.tags.is_encrypted
        callbacks.on_result(
            trial, attempt.add_costs({"shared_setup_seconds": seconds} if is_encrypted else {})
        )

    return replace(callbacks, on_result=on_result)
