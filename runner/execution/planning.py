"""Validate each trial against its data and the cluster, and group the trials that run together."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.errors import UserError
from fairveil.models.fairness.criteria import validate_strata
from fairveil.models.system.resources import ComputeResources
from fairveil.runner.config.study import Study, Trial
from fairveil.runner.execution.devices import require_gpu
from fairveil.runner.execution.preparation import DataPreparer, PreparedDataset


@dataclass(frozen=True)
class Encryption:
    """Trials that agree on both share their encrypted rows."""

    dataset: PreparedDataset
    plan: ShardingPlan


@dataclass(frozen=True)
class PlannedTrial:
    trial: Trial
    dataset: PreparedDataset
    encryption: Encryption | None
    device: str  # of the trial's own process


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
        """Whether the trial can join once the group is running."""
        is_shared = planned.dataset in self.datasets and planned.encryption in (
            None,
            self.encryption,
        )
        return is_shared and planned.device == self.device


class TrialPlanner:
    """Raises `UserError` for everything that can be known before training."""

    def __init__(self, study: Study, preparer: DataPreparer, available: ComputeResources) -> None:
        self._preparer, self._available = preparer, available
        sources = [
            preparer.get_source(configuration.data) for configuration in study.representatives
        ]
        # With one encrypted trial, the other nodes must not see the rows of any trial.
        is_encrypted = any(each.method.tags.is_encrypted for each in study.representatives)
        self.driver_node_only = is_encrypted or any(source.is_local_only for source in sources)
        self.uses_gpu_workers = False
        tables = (source.table.metadata for source in sources)
        if (
            study.has_epsilon
            and study.file.resplit
            and any(t.has_public_holdout and not t.is_public for t in tables)
        ):
            raise UserError(
                "With resplit, nearly every row is held out in some repeat, so "
                "data.public_holdout would leave method.epsilon nobody to protect. Remove one of "
                "the two."
            )
        for configuration in study.representatives:  # a search's proposals come too late to refuse
            preparer.open_budgets(Trial(0, configuration, 0, study.file.seed, study.file.seed))

    def plan_trial(self, trial: Trial) -> PlannedTrial:
        method, dataset = trial.configuration.method, self._preparer.prepare_dataset(trial)
        splits, available = dataset.splits, self._available
        method.config.validate_shape(splits.train_row_count, splits.schema.feature_count)
        if len(splits.train):
            validate_strata(
                splits.train, method.tags, splits.metadata.group_names, splits.metadata.name
            )
        plan = dataset.source.plan_encryption(splits, method, available)
        self.uses_gpu_workers |= bool(plan and plan.resources.device == "cuda")
        gpu_count = available.local_gpu_count if self.driver_node_only else available.gpu_count
        if method.tags.uses_gpu and method.config.device == "cuda":
            require_gpu(gpu_count, "this study's trials stay on a node that has no GPU")
        device = method.config.select_device(splits.train_row_count, has_gpu=gpu_count > 0)
        return PlannedTrial(trial, dataset, Encryption(dataset, plan) if plan else None, device)

    def group_trials(self, trials: Iterable[PlannedTrial]) -> list[TrialGroup]:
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
