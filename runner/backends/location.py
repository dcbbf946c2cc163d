"""Find the owners' encrypted files: on this machine, or on someone else's cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from fairveil.core.system.resources import ComputeResources
from fairveil.runner.backends.channel import ClusterClient
from fairveil.tasks.config import DataConfig
from fairveil.tasks.multiparty.count_service import CountService, LocalCountService
from fairveil.tasks.multiparty.identity import read_certificate
from fairveil.tasks.multiparty.key_files import SecretKeyBundle, read_secret_bundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles
from fairveil.tasks.multiparty.row_files import RowFile, validate_row_files


@dataclass(frozen=True, eq=False)
class OwnerLocation:
    """The key holder's view: its own keys, what is public of the files, and where they are."""

    keys: SecretKeyBundle
    files: Sequence[RowFile]
    store: OwnerFiles | ClusterClient
    remote_resources: ComputeResources | None = None

    def get_count_service(self) -> CountService:
        if isinstance(self.store, ClusterClient):
            return self.store
        return LocalCountService(self.keys.public_bundle, self.store)


def open_owner_location(data: DataConfig, *, verify: bool = True) -> OwnerLocation:
    """Without `verify`, a local block's checksum is verified only when the block is read."""
    keys = read_secret_bundle(cast(Path, data.secret_key))
    if not (data.cluster and data.certificate):
        store = OwnerFiles.read([*data.encrypted, *data.scores], keys.public_bundle, verify=verify)
        return OwnerLocation(keys, store.files, store)
    client = ClusterClient(data.cluster, read_certificate(data.certificate), keys.identity)
    info = client.get_cluster_info()
    validate_row_files(info.files, keys.public_bundle, needs_labels=True)
    return OwnerLocation(keys, info.files, client, info.resources)
