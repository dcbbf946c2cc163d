"""How encrypted trials reach their training rows: encrypted here, or by the rows' owners."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Protocol

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.owning_key_holder import OwnedRows
from fairveil.models.ckks.planning import WorkerRequest, plan_workers
from fairveil.models.ckks.sharding import ShardingPlan
from fairveil.models.config import EncryptionOptions, MethodConfig
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from fairveil.models.target import BINARY_TARGET
from fairveil.runner.backends.encryption import encrypt_on_actors
from fairveil.runner.backends.owner_rows import OwnerRows
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.storage.directory import NOISE_LOG_FILE
from fairveil.tasks.config import DataConfig
from fairveil.tasks.multiparty.row_files import compute_fingerprint
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.splits.roles import MIN_GROUP_SIZE


@dataclass(frozen=True)
class EncryptionPlan:
    """What trials must agree on to share a key holder. Without `sharding`, no worker loads rows."""

    sharding: ShardingPlan | None


class GroupSetup(NamedTuple):
    """What the set-up of a group's key holder may use."""

    session: RaySession
    steps_root: Path  # the study's directory for unfinished work
    show_status: Callable[[str], None] = lambda _: None


class EncryptedRows(Protocol):
    """The training rows as ciphertexts, which the trials of one plan share."""

    def plan_encryption(
        self, splits: DatasetSplits, config: MethodConfig, available: ComputeResources
    ) -> EncryptionPlan | None:
        """Plan the work that a trial needs done on ciphertexts.

        Args:
            splits: The trial's splits.
            config: The trial's hyperparameters.
            available: The resources of this machine or its cluster.

        Returns:
            The plan, or None for a trial that reads only plaintext.

        Raises:
            UserError: If the resources or the owners' files do not suffice.
        """

    def open_key_holder(
        self, splits: DatasetSplits, plan: EncryptionPlan, setup: GroupSetup
    ) -> AbstractContextManager[KeyHolder]:
        """Start the workers, if the plan has any.

        Args:
            splits: The splits that `plan` was made for.
            plan: The result of `plan_encryption`.
            setup: The study's Ray session, directory and display.

        Returns:
            A context in which the key holder can send requests.
        """

    def precompute_moments(
        self, key_holder: KeyHolder, config: MethodConfig, steps_root: Path
    ) -> None:
        """Compute the moments once in the driver, so that every trial gets a copy.

        Args:
            key_holder: The result of `open_key_holder`.
            config: The hyperparameters of a trial, which may need no moments.
            steps_root: The study's directory for unfinished work.
        """


@dataclass(frozen=True)
class LocallyEncryptedRows:
    """The `EncryptedRows` of a plaintext table, which this process encrypts for gradient steps."""

    def plan_encryption(
        self, splits: DatasetSplits, config: MethodConfig, available: ComputeResources
    ) -> EncryptionPlan | None:
        row_count, group_count = splits.train_row_count, splits.train.group_count
        options = config.get_encryption_options(row_count, splits.schema.feature_count)
        if not (options and options.epoch_count):
            return None
        layout = Layout.from_own_rows(options.width, group_count, row_count, options.batch_count)
        request = WorkerRequest(options.epoch_count, options.workers, config.device)
        return EncryptionPlan(plan_workers(layout, available, request, spools_rows=True))

    def open_key_holder(
        self, splits: DatasetSplits, plan: EncryptionPlan, setup: GroupSetup
    ) -> AbstractContextManager[KeyHolder]:
        sharding = plan.sharding
        assert sharding
        setup.session.start()
        rows = create_plaintext_aggregator(splits.train, splits.schema, sharding.layout.batch_sizes)
        owned = OwnedRows.project(rows, splits.schema, sharding.layout.width)
        return encrypt_on_actors(owned, sharding, setup.show_status)

    def precompute_moments(
        self, key_holder: KeyHolder, config: MethodConfig, steps_root: Path
    ) -> None:
        """Do nothing, as the key holder of its own rows has their moments already."""


@dataclass(frozen=True, eq=False)
class OwnerEncryptedRows:
    """The `EncryptedRows` in owners' files."""

    data: DataConfig
    rows: OwnerRows

    def plan_encryption(
        self, splits: DatasetSplits, config: MethodConfig, available: ComputeResources
    ) -> EncryptionPlan | None:
        options = self._get_options(config)
        if options.epoch_count:
            self.rows.validate_for_steps(options.epoch_count)
        elif not self.rows.needs_workers_for_moments(is_noised=self._is_noised):
            return EncryptionPlan(None)
        layout = self.rows.create_layout(options.batch_count if options.epoch_count else 1)
        request = WorkerRequest(options.epoch_count, options.workers, config.device)
        available = self.rows.location.remote_resources or available
        return EncryptionPlan(plan_workers(layout, available, request, spools_rows=False))

    def open_key_holder(
        self, splits: DatasetSplits, plan: EncryptionPlan, setup: GroupSetup
    ) -> AbstractContextManager[KeyHolder]:
        if plan.sharding and not self.data.cluster:
            setup.session.start()
        noise = self.rows.location.create_noise(
            self.data,
            self.rows.count_rows(),
            setup.steps_root.parent / NOISE_LOG_FILE,
            split_id=f"{compute_fingerprint(self.rows.files)[:16]} {self.rows.training_parts}",
        )
        return self.rows.open_key_holder(plan.sharding, noise)

    def precompute_moments(
        self, key_holder: KeyHolder, config: MethodConfig, steps_root: Path
    ) -> None:
        """Also store the cluster's noised moments, so that a resumed study draws no others."""
        if not (options := self._get_options(config)).needs_moments:
            return
        key_holder = key_holder.with_epoch_count(options.epoch_count)
        key = repr((self.data.model_dump_json(), key_holder.moments_key)).encode()
        (directory := steps_root / f"moments-{sha256(key).hexdigest()[:16]}").mkdir(exist_ok=True)
        recorder = StepRecorder(directory if self._is_noised else None)
        moments = key_holder.get_cached_moments(
            lambda: recorder.load_or_compute(lambda: [key_holder.compute_moments()])[0]
        )
        if key_holder.layout.has_ungrouped and config.get_fairness_goal().is_fair:
            stratum_sizes = moments[:, -1, -1] / key_holder.constant**2
            self._validate_overlap(BINARY_TARGET.unstack_strata(stratum_sizes).sum(axis=1))

    @property
    def _is_noised(self) -> bool:
        return bool(self.data.get_key_holder_epsilon())

    def _get_options(self, config: MethodConfig) -> EncryptionOptions:
        options = config.get_encryption_options(
            self.rows.row_count,
            self.rows.keys.public_bundle.schema.inputs.feature_count,
            has_owners=True,
            has_cluster_noise=self._is_noised,
        )
        assert options
        return options

    def _validate_overlap(self, group_sizes: Iterable[float]) -> None:
        for name, size in zip(
            self.rows.keys.public_bundle.schema.groups, group_sizes, strict=False
        ):
            if size < MIN_GROUP_SIZE:
                raise UserError(
                    f"{self.rows.name}: the overlap with the attribute owner's people has under "
                    f"{MIN_GROUP_SIZE} training rows of group {name!r}, which is too small to "
                    "measure."
                )
