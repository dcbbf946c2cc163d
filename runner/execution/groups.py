"""Encrypt a group's rows, and then run its trials: on Ray Tune, or a single one in this process."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from itertools import count

from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study, Trial
from fairveil.runner.execution.attempts import (
    TrialAttempt,
    TrialCallbacks,
    attempt_trial,
    get_steps_directory,
)
from fairveil.runner.execution.planning import PlannedTrial, TrialGroup
from fairveil.runner.storage.directory import NOISE_LOG_FILE
from fairveil.tasks.trial import TrialOptions


def run_group(
    study: Study,
    group: TrialGroup,
    pop_trial: Callable[[], PlannedTrial | None],
    session: RaySession,
    callbacks: TrialCallbacks,
    *,
    in_process: bool,
) -> None:
    """`in_process` is for a study's only trial, to which Tune would add only its start-up."""
    with ExitStack() as stack:
        key_holder = None
        if encryption := group.encryption:
            session.start()
            start, dataset = time.perf_counter(), encryption.dataset
            key_holder = stack.enter_context(
                dataset.source.open_key_holder(
                    dataset.splits, encryption.plan, callbacks.steps_root.parent / NOISE_LOG_FILE
                )
            )
            # These slow imports are needed later, and the actors take as long to start.
            for name in ["reporting.outputs", *([] if in_process else ["execution.tuning"])]:
                import_module(f"fairveil.runner.{name}")
            for planned in group.pending:
                method = planned.trial.configuration.method
                dataset.source.share_moments(key_holder, method, callbacks.steps_root)
            callbacks = _add_setup_cost(callbacks, time.perf_counter() - start)
        if not in_process:
            from fairveil.runner.backends.key_sharing import share_secret_key
            from fairveil.runner.execution.tuning import run_with_tune

            if key_holder:
                key_holder = stack.enter_context(share_secret_key(key_holder))
            run_with_tune(study, group, pop_trial, key_holder, session, callbacks)
            return
        (planned,) = group.pending
        trial, epochs = planned.trial, count(1)
        callbacks.on_start(trial)
        trial_options = TrialOptions(
            trial.seed,
            study.file.explain,
            study.metrics,
            group.device,
            on_epoch=lambda *_: callbacks.on_epoch(trial, next(epochs)),
        )
        steps_directory = get_steps_directory(callbacks.steps_root, trial.index)
        attempt = attempt_trial(
            trial.configuration.method,
            planned.dataset.splits,
            trial_options,
            key_holder,
            steps_directory,
        )
        callbacks.on_result(trial, attempt)


def _add_setup_cost(callbacks: TrialCallbacks, seconds: float) -> TrialCallbacks:
    def on_result(trial: Trial, attempt: TrialAttempt) -> None:
        is_encrypted = trial.configuration.method.tags.is_encrypted
        callbacks.on_result(
            trial, attempt.add_costs({"shared_setup_seconds": seconds} if is_encrypted else {})
        )

    return replace(callbacks, on_result=on_result)
