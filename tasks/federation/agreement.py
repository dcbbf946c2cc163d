"""Give every site the same model files, although their processors may round differently."""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fairveil.core.errors import UserError
from fairveil.tasks.artifacts.saved_model import METADATA_FILE, WEIGHTS_FILE, load_model
from fairveil.tasks.federation.lockstep import Lockstep
from fairveil.tasks.federation.messages import SharedFiles, compute_digest

TOLERANCE, PROBE_ROW_COUNT = 1e-3, 1_000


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
        # The metadata is compared first, as it decides what loading a model does.
        is_same_model = (
            adopted.keys() == own.keys()
            and _are_close(_parse_metadata(own), _parse_metadata(adopted))
            and np.allclose(_compute_scores(own), _compute_scores(adopted), 0, TOLERANCE)
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        is_same_model = False
    if not is_same_model:
        raise UserError(
            "the first site's model differs from this site's by more than rounding. Check that all "
            "sites have the same versions of fairveil's libraries."
        )
    return files | adopted


def _parse_metadata(files: dict[str, bytes]) -> Any:
    return json.loads(files[METADATA_FILE]) | {"checksum": None}


def _compute_scores(files: dict[str, bytes]) -> Any:
    """Score rows that are drawn from a fixed seed, so that the result depends on no person.

    Weights cannot be compared, since equal models may have other signs or axes in a hidden layer.
    """
    with TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        model = load_model(Path(directory))
    shape = PROBE_ROW_COUNT, model.metadata.inputs.feature_count
    uniform = np.random.default_rng(0).random(shape)
    return model.predictor.predict((uniform**4).astype(np.float32)).scores  # real rows are sparse


def _are_close(own: Any, other: Any) -> bool:
    """Compare two trees of JSON values. Only floats may differ, by `TOLERANCE`."""
    if type(own) is not type(other):
        return False
    if isinstance(own, dict):
        return own.keys() == other.keys() and all(_are_close(own[k], other[k]) for k in own)
    if isinstance(own, list):
        return len(own) == len(other) and all(map(_are_close, own, other))
    if isinstance(own, float):
        return math.isclose(own, other, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return own == other
