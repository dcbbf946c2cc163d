"""The studies that sites may run together. A site checks the host's study before it builds it."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.settings import list_keys
from fairveil.models.goals import DEFAULT_DELTA
from fairveil.runner.config.study import Study, create_study
from fairveil.tasks.config import SITE_PATH
from fairveil.tasks.methods import IMAGE_KEYS, Method

KINDS = ("laftr", "encrypted", "postprocess")
# Any other key could name code or a file, declare rows public, or change which rows are counted.
_STUDY_KEYS = {
    *("name", "data", "method", "grid", "federation"),
    *("repeats", "resplit", "seed", "explain", "acceptable_gap"),
}
_DATA_KEYS = {
    *("target", "task", "positive", "sensitive", "groups", "sensitive_as_input"),
    *("drop", "drop_incomplete"),
    *("categorical", "bounds", "segments", "categories", "test_share", "validation_share"),
    *("baseline_score", "missing_values", "literal_values", "percent"),
}
_SITE_KEYS = {"path", "subject_id", "copies", *list_keys(ParserOptions)} - _DATA_KEYS


def create_federated_study(raw: dict[str, Any], site_count: int) -> Study:
    """Build the study that the keys `raw` describe, without importing or reading anything.

    Raises:
        UserError: If the study is invalid, or sites cannot run it under their own guarantee.
    """
    _validate_keys(raw)
    data = raw["data"] | {"path": str(SITE_PATH)}
    study = create_study(raw | {"data": data}, {}, Path())
    for configuration in study.configurations:
        _validate_method(configuration.method, configuration.name)
        configuration.method.validate_task(configuration.data.task)
    if missing := [key for key in ("target", "sensitive") if not study.file.data.get(key)]:
        raise UserError(f"data.{missing[0]} is missing. Name the column that all sites have.")
    if (honest_count := study.file.federation.honest_sites) > site_count:
        raise UserError(
            f"federation.honest_sites is {honest_count}, and there are {site_count} sites."
        )
    return study


def _validate_keys(raw: dict[str, Any]) -> None:
    grids = raw.get("grid") or []
    grids = grids if isinstance(grids, list) else [grids]
    data, method = raw.get("data"), raw.get("method") or {}
    if not (
        isinstance(data, dict)
        and isinstance(method, dict)
        and all(isinstance(grid, dict) for grid in grids)
    ):
        raise UserError(
            "a study needs the sections `data` and `method`, and a grid has named keys."
        )
    if keys := sorted(data.keys() & _SITE_KEYS):
        option = "TABLE" if keys[0] == "path" else f"--{keys[0].replace('_', '-')}"
        raise UserError(
            f"data.{keys[0]} is for each site to say. Remove it; a site gives {option} to "
            "`fairveil join`."
        )
    varied = [(str(key), values) for grid in grids for key, values in grid.items()]
    method_keys = [*(f"method.{key}" for key in method), *(key for key, _ in varied)]
    if refused := [
        *(key for key in raw if key not in _STUDY_KEYS),
        *(f"data.{key}" for key in data if key not in _DATA_KEYS),
        *(f"grid.{key}" for key, _ in varied if not key.startswith("method.")),
        *(key for key in method_keys if key.removeprefix("method.") in IMAGE_KEYS),
    ]:
        known = [*_STUDY_KEYS, *(f"data.{key}" for key in _DATA_KEYS)]
        matches = get_close_matches(str(refused[0]), known, n=1, cutoff=0.85)
        hint = f"Did you mean {matches[0]!r}?" if matches else "Remove it."
        raise UserError(f"a study across sites does not take {format_names(refused)}. {hint}")
    kinds = [method["kind"]] if method.get("kind") else []
    for key, values in varied:
        if key.startswith("method.kind"):
            kinds += values if isinstance(values, list) else [values]
    if refused := [kind for kind in kinds if kind not in KINDS]:
        raise UserError(
            f"method.kind {format_names(refused)} cannot run across sites, which run no plug-in "
            f"and nothing without an ε. Choose from {format_names(KINDS)}."
        )


def _validate_method(method: Method, name: str) -> None:
    if not method.privacy.covers_figures:
        raise UserError(
            f"{name} has no privacy guarantee, and sites release nothing without one. Set "
            "method.epsilon, and leave method.private_adversary true."
        )
    if (method.privacy.delta or 0) > DEFAULT_DELTA:
        raise UserError(f"{name}: across sites, method.delta must be at most {DEFAULT_DELTA:g}.")
    options = method.config.copy_with(encryption="ckks").get_encryption_options(1, 1)
    if options and options.epoch_count:
        raise UserError(
            f"{name}: across sites, `kind: encrypted` is its linear fit, which takes no steps. "
            "Remove method.epochs, method.optimizer and method.precondition, or use `kind: laftr`."
        )
