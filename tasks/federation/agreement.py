"""Give every site the same model files, although their processors may round differently."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from fairveil.core.errors import UserError
from fairveil.tasks.artifacts.saved_model import METADATA_FILE, WEIGHTS_FILE
from fairveil.tasks.federation.lockstep import Lockstep
from fairveil.tasks.federation.messages import SharedFiles, compute_digest

TOLERANCE = 1e-3  # relative to a tensor's largest value, or to a number


def agree_on_model(
    files: dict[str, bytes], lockstep: Lockstep, *, is_first_site: bool
) -> dict[str, bytes]:
    """Return a trial's model `files`, with the first site's weights if any site's differ.

    A model is a function of the totals that the host has seen, so sending it reveals no more.

    Raises:
        UserError: If the first site's model differs from this one by more than rounding.
    """
    own = {name: files[name] for name in (METADATA_FILE, WEIGHTS_FILE) if name in files}
    if len(set(lockstep.share_content("digest", compute_digest(own)))) == 1:
        return files
    content = SharedFiles(files=own).to_bytes() if is_first_site else b""
    first, *_ = lockstep.share_content("model", content)
    adopted = SharedFiles.from_bytes(first, "the first site's model").files
    try:
        is_same_model = _are_close(_parse_model(own), _parse_model(adopted))
    except (ValueError, KeyError, TypeError, RecursionError, safetensors.SafetensorError):
        is_same_model = False
    if not is_same_model:
        raise UserError(
            "the first site's model differs from this site's by more than rounding. Check that all "
            "sites have the same versions of fairveil's libraries."
        )
    return files | {name: adopted[name] for name in own}


def _parse_model(files: dict[str, bytes]) -> list[Any]:
    metadata = json.loads(files[METADATA_FILE]) | {"checksum": None}
    return [metadata, safetensors.numpy.load(files[WEIGHTS_FILE])]


def _are_close(own: Any, other: Any) -> bool:
    """Compare two trees of JSON values and arrays. Only floats may differ, by `TOLERANCE`."""
    if type(own) is not type(other):
        return False
    if isinstance(own, dict):
        return own.keys() == other.keys() and all(_are_close(own[k], other[k]) for k in own)
    if isinstance(own, list):
        return len(own) == len(other) and all(map(_are_close, own, other))
    if isinstance(own, float | np.ndarray):
        tolerance = TOLERANCE * np.abs(own).max(initial=1e-3)
        return np.shape(own) == np.shape(other) and np.allclose(own, other, 0, tolerance)
    return own == other
