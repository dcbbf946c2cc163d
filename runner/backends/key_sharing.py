"""Let trials on this machine read the secret key, without Ray ever holding or storing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fairveil.core.system.scratch import open_scratch_path
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.secret_key import SecretKey


@dataclass(frozen=True, kw_only=True)
class _SharedSecretKey(SecretKey):
    path: Path

    def __reduce__(self) -> Any:
        return _read_key, (self.path, self.name)


@contextmanager
def share_secret_key(key_holder: KeyHolder | None) -> Iterator[KeyHolder | None]:
    """Yield a key holder whose key pickles as the path of a memory file of this process."""
    if not key_holder:
        yield None
        return
    key = key_holder.secret_key
    with open_scratch_path(in_memory=True) as path:
        path.write_bytes(key.key)
        yield replace(key_holder, secret_key=_SharedSecretKey(key.key, key.name, path=path))


def _read_key(path: Path, name: str) -> SecretKey:
    return _SharedSecretKey(path.read_bytes(), name, path=path)
