"""Run a group's trials on Ray Tune.

A Tune trial's config holds the method's hyperparameters, from which the worker builds the
estimator, and the trial reports its validation metrics after each epoch. Rows and results stay out
of the state that Tune pickles to disk.
"""

import pickle
import time
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import Searcher

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.runner.backends.key_sharing import share_secret_key
from fairveil.runner.cluster.session import RaySession, get_driver_node_resource
from fairveil.runner.config.study import MAX_TRIAL_COUNT, Trial
from fairveil.runner.environment import override_environment
from fairveil.runner.execution.attempts import (
    TrialAttempt,
    TrialCallbacks,
    TrialSettings,
    attempt_trial,
    get_steps_directory,
)
from fairveil.runner.execution.planning import PlannedTrial, TrialGroup
from fairveil.runner.execution.search import OBJECTIVE, SearchObjective
from fairveil.runner.storage.records import TrialRecord, TrialStatus
from fairveil.tasks.evaluation.custom_metrics import load_metrics
from fairveil.tasks.methods import create_method
from fairveil.tasks.output import TrainingProgress
from fairveil.tasks.trial import TrialOptions

MAX_RESTART_COUNT = 2  # how often a trial is restarted when its process or node dies
MAX_TRIALS_PER_GPU = 4  # each trial has its own CUDA context
MAX_EPOCH_COUNT = 10**6  # ASHA needs a limit, and a method ends its own training
TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # results are logged to MLflow instead
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # the first Ctrl-C stops the study
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # only a searched trial's epochs have an objective
    "TUNE_GLOBAL_CHECKPOINT_S": "86400",
    "RAY_AIR_NEW_OUTPUT": "0",  # the older output is the one that `verbose=0` silences
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass(frozen=True)
class _SharedInputs:
    """The inputs that every trial of a group reads from Ray's object store."""

    datasets: list[ray.ObjectRef]
    key_holder: KeyHolder | None
    settings: bytes  # `TrialSettings`, pickled so that a plug-in's error is raised in the driver
    objective: SearchObjective | None
    device: str


class _TrialStopped(BaseException):
    """The signal that the scheduler has ended a trial.

    It replaces Tune's `SystemExit`, which would be recorded as the trial's failure.
    """


def run_with_tune(
    group: TrialGroup,
    pop_trial: Callable[[], PlannedTrial | None],
    key_holder: KeyHolder | None,
    trial_settings: TrialSettings,
    objective: SearchObjective | None,
    session: RaySession,
    callbacks: TrialCallbacks,
) -> None:
    """Run the trials that `pop_trial` returns. `objective` is None if the study has no search."""
    storage_path, scheduler = session.start(), _FifoScheduler()
    search = objective.search if objective else None
    if search and search.scheduler:
        scheduler = _AshaScheduler(
            "epoch", OBJECTIVE, "max", MAX_EPOCH_COUNT, search.grace_period, search.reduction_factor
        )
    datasets = [ray.put(dataset.splits) for dataset in group.datasets]
    resources = _get_trial_resources(group, session)
    # On a cluster, one waiting trial tells the autoscaler that there is demand.
    searcher = _QueueSearcher(
        group, pop_trial, lambda: _count_trial_slots(resources) + (not session.is_local)
    )
    settings = {
        # Without a scheduler, a trial need not wait for the driver after each epoch.
        "TUNE_RESULT_BUFFER_LENGTH": "1" if search and search.scheduler else "1000",
        "TUNE_RESULT_BUFFER_MIN_TIME_S": "2",
        "TUNE_MAX_PENDING_TRIALS_PG": str(MAX_TRIAL_COUNT),  # the searcher sets the real limit
    }
    with override_environment(TUNE_SETTINGS | settings), share_secret_key(key_holder) as shared_key:
        shared = _SharedInputs(
            datasets, shared_key, pickle.dumps(trial_settings), objective, group.device
        )
        tune.Tuner(
            tune.with_resources(
                tune.with_parameters(_train_trial, shared=shared),
                resources,
            ),
            # While one trial's key holder encrypts, or explains its model, the workers serve
            # another.
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=str(storage_path),
                verbose=0,
                callbacks=[TuneResultCallback(searcher.trials, callbacks)],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTART_COUNT),
            ),
        ).fit()
    searcher.raise_error()


def _get_trial_resources(group: TrialGroup, session: RaySession) -> dict[str, float]:
    """Return one trial's Ray resources: a core, any GPU fraction, and any pin to this node."""
    gpu_fraction = 0.0
    if group.device == "cuda":
        available = session.get_resources()
        gpu_count = available.local_gpu_count if group.driver_node_only else available.gpu_count
        gpu_fraction = 1 / min(MAX_TRIALS_PER_GPU, max(1, available.core_count // gpu_count))
    return {"cpu": 1, "gpu": gpu_fraction} | (
        get_driver_node_resource() if group.driver_node_only else {}
    )


def _count_trial_slots(resources: dict[str, float]) -> int:
    """Count the trials that the live nodes can run at once."""
    names = {"cpu": "CPU", "gpu": "GPU"}
    demand = {names.get(name, name): amount for name, amount in resources.items() if amount}
    nodes = (node["Resources"] for node in ray.nodes() if node["Alive"])
    counts = (min(node.get(name, 0) / demand[name] for name in demand) for node in nodes)
    return max(1, sum(int(count + 1e-6) for count in counts))


def _train_trial(config: dict[str, Any], shared: _SharedInputs) -> None:
    settings, epoch = pickle.loads(shared.settings), 0
    objective = shared.objective if config["is_searched"] else None
    section = {
        key: dict(value) if isinstance(value, UserDict) else value
        for key, value in config["method"].items()
    }
    method = create_method(section, settings.plugins)

    def on_epoch(metrics: dict[str, float], ledger: PrivacyLedger | None) -> None:
        nonlocal epoch
        epoch += 1
        result: dict[str, Any] = metrics | {
            "epoch": epoch,
            "metric_names": list(metrics),
            "ledger": ledger,
        }
        if objective and (value := objective.evaluate(metrics, method.fairness)) is not None:
            result[OBJECTIVE] = value
        try:
            tune.report(result)
        except SystemExit:  # how Tune ends a trial's thread
            raise _TrialStopped from None

    metrics = load_metrics(settings.metric_paths, settings.plugins)
    options = TrialOptions(
        config["seed"],
        settings.explain,
        metrics,
        shared.device,
        on_epoch=on_epoch,
        scheduler_epochs=objective.search.list_scheduler_epochs() if objective else (),
    )
    splits = ray.get(shared.datasets[config["dataset_index"]])
    steps_directory = get_steps_directory(settings.steps_root, config["trial_index"])
    key_holder = shared.key_holder if config["uses_key_holder"] else None
    try:
        attempt = attempt_trial(method, splits, options, key_holder, steps_directory)
    except _TrialStopped:
        raise SystemExit from None
    tune.report(attempt.record.metrics | {"attempt": attempt, "done": True})


class _FifoScheduler(FIFOScheduler):
    """A scheduler that gives a free actor to the newest waiting trial.

    Tune would give it to the oldest, and kill the actor that is starting for that trial. If an
    actor takes longer to start than a trial takes to run, one actor would then run all trials.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        trials = reversed(tune_controller.get_trials())
        return next((trial for trial in trials if trial.status == TuneTrial.PENDING), None)


class _AshaScheduler(_FifoScheduler, ASHAScheduler):
    """ASHA, with the assignment of actors that `_FifoScheduler` makes."""


class _QueueSearcher(Searcher):
    """A searcher that suggests the study's next trial, from a grid, a sampler or Optuna.

    It suggests a trial only when a slot is free. So each older waiting trial has an actor starting,
    and an adaptive search bases each proposal on as many results as possible.
    """

    def __init__(
        self,
        group: TrialGroup,
        pop_trial: Callable[[], PlannedTrial | None],
        count_slots: Callable[[], int],
    ) -> None:
        super().__init__()
        self._count_slots, self._live_ids = count_slots, set[str]()
        self._group, self._pop_trial = group, pop_trial
        self._error: Exception | None = None
        self.trials: dict[int, Trial] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty searcher: Tune writes it to disk, and this one holds the rows."""
        return Searcher, ()

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """Save nothing, because the study's checkpoint has the state."""

    def suggest(self, trial_id: str) -> Any:
        if len(self._live_ids) >= self._count_slots():
            return None
        try:
            planned = self._pop_trial()
        except Exception as error:  # Tune would wrap it, and abandon the running trials
            planned, self._error = None, error
        if not planned:
            return Searcher.FINISHED
        trial, configuration = planned.trial, planned.trial.configuration
        self.trials[trial.index] = trial
        self._live_ids.add(trial_id)
        return {
            # Tune flattens nested dicts, and fails on a key that is not text.
            "method": {
                key: UserDict(value) if isinstance(value, dict) else value
                for key, value in configuration.method.settings.items()
            },
            "repeat": trial.repeat,
            "seed": trial.seed,
            "is_searched": configuration.search_point is not None,
            "uses_key_holder": bool(planned.encryption),
            "trial_index": trial.index,
            "dataset_index": self._group.datasets.index(planned.dataset),
        }

    def on_trial_complete(
        self, trial_id: str, result: dict | None = None, error: bool = False
    ) -> None:
        """Free the trial's slot. An adaptive search reads `result` from the checkpoint instead."""
        self._live_ids.discard(trial_id)

    def raise_error(self) -> None:
        if self._error:
            raise self._error


@dataclass
class _RunningTrial:
    start_time: float = field(default_factory=time.perf_counter)
    curves: list[dict[str, float]] = field(default_factory=list)
    ledger: PrivacyLedger | None = None

    def to_attempt(self, status: TrialStatus, error: str = "", traceback: str = "") -> TrialAttempt:
        progress = TrainingProgress(curves=self.curves, ledger=self.ledger)
        seconds = time.perf_counter() - self.start_time
        return TrialAttempt(
            TrialRecord(
                status=status, seconds=seconds, progress=progress, error=error, traceback=traceback
            )
        )


@dataclass
class TuneResultCallback(tune.Callback):
    """A Tune callback that forwards each trial's events to `callbacks`.

    It removes each attempt from Tune's result, so that Tune neither keeps nor writes the attempt.
    """

    trials: dict[int, Trial]
    callbacks: TrialCallbacks
    _running: dict[str, _RunningTrial] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty callback: Tune writes it to disk, and this one holds the rows."""
        return tune.Callback, ()

    def on_trial_start(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        self._running[trial.trial_id] = _RunningTrial()
        self.callbacks.on_start(self._get_trial(trial))

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict, **info: Any
    ) -> None:
        if "attempt" in result:
            del self._running[trial.trial_id]
            self.callbacks.on_result(self._get_trial(trial), result.pop("attempt"))
        elif "epoch" in result:
            running = self._running[trial.trial_id]
            running.curves.append({name: result[name] for name in result.pop("metric_names")})
            running.ledger = result.pop("ledger")
            self.callbacks.on_epoch(self._get_trial(trial), result["epoch"])

    def on_trial_complete(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        if running := self._running.pop(trial.trial_id, None):
            self.callbacks.on_result(
                self._get_trial(trial), running.to_attempt(TrialStatus.STOPPED)
            )

    def on_trial_error(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        if running := self._running.pop(trial.trial_id, None):
            attempt = running.to_attempt(
                TrialStatus.FAILED, "the trial's process died", str(trial.get_error())
            )
            self.callbacks.on_result(self._get_trial(trial), attempt)

    def _get_trial(self, trial: TuneTrial) -> Trial:
        return self.trials[trial.config["trial_index"]]
