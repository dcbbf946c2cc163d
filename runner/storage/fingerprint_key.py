"""A secret that keys the data fingerprints of studies under ε.

An unkeyed digest of a table would let a reader of the output directory confirm a guess about a row.
"""

import secrets
from contextlib import suppress

from platformdirs import user_state_path

from fairveil.core.system.atomic import PRIVATE_MODE, open_atomic


def load_fingerprint_key() -> bytes:
    """Return this user's key, which is generated on first use.

    If the key cannot be stored, as in a read-only home directory, return a temporary key.
    """
    path, key = user_state_path("fairveil") / "fingerprint.key", secrets.token_bytes(32)
    with suppress(OSError):  # the key file exists, or cannot be written
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path, mode=PRIVATE_MODE, overwrite=False) as file:
            file.write(key)
    return path.read_bytes() if path.exists() else key
