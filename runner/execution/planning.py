"""Validate each trial against its data and the cluster, and group the trials that run together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.fairness.bounds import resolve_bounds, validate_strata
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.runner.config.configurations import Configuration
from fairveil.runner.config.study import Trial
from fairveil.runner.execution.devices import require_gpu
from fairveil.runner.execution.encrypted_rows import EncryptionPlan
from fairveil.runner.execution.preparation import DatasetPreparer, PreparedDataset, SourceCatalog
from fairveil.runner.execution.sources import get_policy


@dataclass(frozen=True)
class Encryption:
    """The rows and the plan, on both of which trials must agree to share a key holder."""

    dataset: PreparedDataset
    plan: EncryptionPlan


@dataclass(frozen=True)
class PlannedTrial:
    trial: Trial
    dataset: PreparedDataset
    encryption: Encryption | None
    device: str  # of the trial's own process
    epoch_count: int | None = None  # if it is known before the fit


@dataclass(frozen=True)
class TrialGroup:
    """Trials that run in one Tune experiment. Only one group's ciphertexts are in memory at a time.

    Plaintext trials may run in a group that has an `encryption`, and do not use it.
    """

    encryption: Encryption | None
    device: str
    driver_node_only: bool
    pending: list[PlannedTrial] = field(default_factory=list)
    datasets: list[PreparedDataset] = field(default_factory=list)

    def add(self, planned: PlannedTrial) -> None:
        self.pending.append(planned)
        if planned.dataset not in self.datasets:
            self.datasets.append(planned.dataset)

    def accepts(self, planned: PlannedTrial) -> bool:
        """Tell whether the trial can join once the group is running."""
        is_shared = planned.dataset in self.datasets and planned.encryption in (
            None,
            self.encryption,
        )
        return is_shared and planned.device == self.device


def needs_driver_node(configurations: Sequence[Configuration], catalog: SourceCatalog) -> bool:
    """Tell whether all trials stay on this node. One encrypted trial keeps all rows here."""
    return any(
        configuration.method.tags.is_encrypted
        or catalog.get_source(configuration.data).is_local_only
        for configuration in configurations
    )


def validate_guarantees(
    configurations: Sequence[Configuration], catalog: SourceCatalog, *, seed: int, resplit: bool
) -> None:
    """Refuse a guarantee that cannot be met now, as a search's proposals come too late for that."""
    for configuration in configurations:
        source = catalog.get_source(configuration.data)
        policy = get_policy(source, configuration.method)
        if resplit:
            policy.validate_resplit()
            if configuration.data.time_column:
                raise UserError(
                    "data.time_column fixes the split, so resplit cannot vary it. Remove one."
                )
        partition = catalog.get_partition(Trial(0, configuration, 0, seed, seed))
        policy.open_budgets(*source.count_split_rows(partition))


@dataclass(frozen=True)
class TrialPlanner:
    """Plans trials, and raises `UserError` for everything that can be known before training."""

    preparer: DatasetPreparer
    available: ComputeResources
    driver_node_only: bool

    def plan_trial(self, trial: Trial) -> PlannedTrial:
        """Prepare and validate the rows of `trial`, and choose its device and encryption plan."""
        method, dataset = trial.configuration.method, self.preparer.prepare_dataset(trial)
        splits, available = dataset.splits, self.available
        method.config.validate_shape(splits.train_row_count, splits.schema.feature_count)
        metrics = get_task_metrics(splits.schema.target)
        resolve_bounds(method.fairness, splits.metadata.attributes, metrics)
        if len(splits.train):
            validate_strata(
                splits.train, method.fairness, splits.metadata.attributes, splits.metadata.name
            )
        plan = dataset.source.encrypted_rows.plan_encryption(splits, method.config, available)
        gpu_count = available.local_gpu_count if self.driver_node_only else available.gpu_count
        if method.tags.uses_gpu and method.config.device == "cuda":
            require_gpu(gpu_count, "this study's trials stay on a node that has no GPU")
        device = method.config.select_device(splits.train_row_count, has_gpu=gpu_count > 0)
        options = method.config.get_encryption_options(
            splits.train_row_count, splits.schema.feature_count, has_owners=not len(splits.train)
        )
        epoch_count = options.epoch_count if options else method.parameters.get("epochs")
        encryption = Encryption(dataset, plan) if plan else None
        return PlannedTrial(trial, dataset, encryption, device, epoch_count)

    def group_trials(self, trials: Iterable[PlannedTrial]) -> list[TrialGroup]:
        """Group `trials` by their encryption and device. Groups without encryption come first."""
        trials = list(trials)
        groups: dict[tuple[Encryption | None, str], TrialGroup] = {}
        first_encryption = next(
            (planned.encryption for planned in trials if planned.encryption), None
        )
        for planned in trials:
            # A separate group for the plaintext trials would start Tune's actors once more.
            encryption = planned.encryption or (
                first_encryption if planned.device == "cpu" else None
            )
            key = encryption, planned.device
            groups.setdefault(key, TrialGroup(*key, self.driver_node_only)).add(planned)
        return sorted(groups.values(), key=lambda group: group.encryption is not None)
