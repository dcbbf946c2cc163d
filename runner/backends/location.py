"""Find the owners' encrypted files: on this machine, or on someone else's cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from fairveil.core.errors import UserError
from fairveil.core.system.resources import ComputeResources
from fairveil.models.privacy.cluster_noise import ClusterNoise
from fairveil.models.privacy.server_ledger import ServerLimit
from fairveil.runner.backends.channel import ClusterClient
from fairveil.tasks.config import DataConfig
from fairveil.tasks.multiparty.count_service import CountService, LocalCountService
from fairveil.tasks.multiparty.identity import read_certificate
from fairveil.tasks.multiparty.key_files import SecretKeyBundle, read_secret_bundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles
from fairveil.tasks.multiparty.row_files import RowFile, validate_row_files


@dataclass(frozen=True, eq=False)
class OwnerLocation:
    """The key holder's keys, the headers of the owners' files, and the store that has the files."""

    keys: SecretKeyBundle
    files: Sequence[RowFile]
    store: OwnerFiles | ClusterClient
    remote_resources: ComputeResources | None = None
    limit: ServerLimit | None = None  # of a server under `--max-epsilon`

    def resolve_epsilon(self, data: DataConfig) -> float | None:
        """Return the ε against the key holder: that of `data`, or the server's if that is less."""
        requested = data.get_key_holder_epsilon()
        return min(requested, self.limit.study_epsilon) if requested and self.limit else requested

    def create_noise(
        self, data: DataConfig, row_count: int, log_path: Path, split_id: str
    ) -> ClusterNoise | None:
        """Return the settings of the cluster's noise, or None if the sums are to be exact.

        The other arguments are those of `ClusterNoise.create`.
        """
        noise = ClusterNoise.create(self.resolve_epsilon(data), row_count, log_path, split_id)
        if noise and self.limit:
            return replace(noise, delta=self.limit.delta, is_enforced=True)
        return noise

    def get_count_service(self) -> CountService:
        if isinstance(self.store, ClusterClient):
            return self.store
        return LocalCountService(self.keys.public_bundle, self.store)


def open_owner_location(data: DataConfig, *, verify: bool = True) -> OwnerLocation:
    """Read the key holder's keys, and open the files or the cluster that `data` names.

    Without `verify`, a local block's checksum is verified only when the block is read.
    """
    keys = read_secret_bundle(cast(Path, data.secret_key))
    if not (data.cluster and data.certificate):
        store = OwnerFiles.read([*data.encrypted, *data.scores], keys.public_bundle, verify=verify)
        return OwnerLocation(keys, store.files, store)
    client = ClusterClient(data.cluster, read_certificate(data.certificate), keys.identity)
    info = client.get_cluster_info()
    validate_row_files(info.files, keys.public_bundle, needs_labels=True)
    if info.limit and not data.get_key_holder_epsilon():
        raise UserError(
            f"{data.cluster} runs under --max-epsilon {info.limit.max_epsilon:g}, and returns no "
            "exact sums. Remove data.key_holder_epsilon (--key-holder-epsilon), or give a number."
        )
    return OwnerLocation(keys, info.files, client, info.resources, info.limit)
