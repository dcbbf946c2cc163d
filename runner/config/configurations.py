"""Expand a study's grid and search into configurations."""

import copy
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Any

from pydantic_core import to_jsonable_python

from fairveil.core.errors import UserError
from fairveil.core.settings import get_values, validate_settings
from fairveil.models.registry import METHODS
from fairveil.runner.config.search import Point
from fairveil.tasks.config import DataConfig
from fairveil.tasks.methods import IMAGE_KEYS, Method, create_method, list_method_keys
from fairveil.tasks.plugins import PluginLoader


@dataclass(frozen=True, eq=False)
class Configuration:
    """One point of the grid or of the search."""

    name: str
    varied: dict[str, Any]  # this configuration's value of each key that the study varies
    data: DataConfig
    method: Method
    search_point: Point | None = None

    @cached_property
    def key(self) -> str:
        """A digest that identifies the configuration in every run, whichever keys are varied."""
        settings = [self.data.model_dump(mode="json"), to_jsonable_python(self.method.settings)]
        return sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class ConfigurationFactory:
    """A factory that applies grid and search points to a study's `data` and `method` sections."""

    data: dict[str, Any]
    method: dict[str, Any]
    varied_keys: Sequence[str]
    plugins: PluginLoader

    def create_configuration(self, point: Point, *, is_searched: bool = False) -> Configuration:
        raw = apply_changes({"data": self.data, "method": self.method}, point, self.plugins)
        method = create_method(raw["method"], self.plugins)
        if "method.epsilon" not in self.varied_keys:
            method.privacy.validate_delta()
        if raw["data"].get("key_holder_epsilon", "") is None:
            raw["data"]["key_holder_epsilon"] = "none"  # null turns off the cluster's noise
        data = validate_settings(DataConfig, raw["data"], "data.")
        sections = to_jsonable_python(
            {"data": data, "method": get_values(method.image_config) | method.settings}
        )
        varied = {key: _get_value(sections, key) for key in self.varied_keys}
        named = {
            key: value for key, value in varied.items() if key in point or key == "method.kind"
        }
        name = format_settings(named) or format_kind(method.kind)
        return Configuration(name, varied, data, method, point if is_searched else None)

    def expand_grids(self, grids: Sequence[Mapping[str, list[Any]]]) -> Iterator[Configuration]:
        for grid in grids:
            yield from map(self.create_configuration, _list_points(grid))

    def expand_existing_model(
        self, grids: Sequence[Mapping[str, list[Any]]], others: Sequence[Configuration]
    ) -> Iterator[Configuration]:
        """Configure the user's own model for each `data` section and operating point of `grids`.

        The decisions in `data.baseline_prediction` take no threshold. If any of `others` has an
        ε, the existing model gets it too, since a private model's selection reads its figures.
        """
        fixed: Point = {"method.kind": "existing"}
        varied_prefixes: tuple[str, ...] = ("data.", "method.threshold", "method.selection_rate")
        if self.data.get("baseline_prediction"):
            threshold = 0.5 if others[0].data.task == "binary" else "auto"
            fixed |= {"method.threshold": threshold, "method.selection_rate": None}
            varied_prefixes = ("data.",)
        epsilons = list(filter(None, (other.method.privacy.epsilon for other in others)))
        if epsilons and not self.method.get("epsilon"):
            fixed["method.epsilon"] = epsilons[0]
        for grid in grids:
            varied = {key: items for key, items in grid.items() if key.startswith(varied_prefixes)}
            yield from (self.create_configuration(point | fixed) for point in _list_points(varied))

    def validate_method_keys(self) -> None:
        """Refuse a `method` key that the file's `kind` lacks, before a grid changes the kind."""
        kind, keys = self.method.get("kind"), self.method.keys() - IMAGE_KEYS - {"kind"}
        if kind in list(METHODS) and keys - list_method_keys(kind, self.plugins):
            create_method(self.method, self.plugins)


def _list_points(grid: Mapping[str, list[Any]]) -> list[Point]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def format_settings(varied: Mapping[str, Any]) -> str:
    """Return a short name for the `varied` settings, such as `laftr epsilon=3`."""
    return " ".join(
        format_kind(value)
        if key == "method.kind"
        else f"{key.split('.', 1)[1]}={_format_value(value)}"
        for key, value in varied.items()
        if value is not None
    )


def format_kind(kind: str) -> str:
    """Return the display name of `kind`. A plug-in's module is cut to its top-level package."""
    module, separator, name = kind.partition(":")
    return module.partition(".")[0] + separator + name


def _format_value(value: Any) -> str:
    if isinstance(value, dict) and isinstance(value.get("kind"), str):
        arguments = (f"{key}={_format_value(item)}" for key, item in value.items() if key != "kind")
        return f"{value['kind'].rpartition(':')[2]}({', '.join(arguments)})"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_value(item)}" for key, item in value.items()) + "}"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def apply_changes(
    raw: dict[str, Any], changes: Mapping[str, Any], plugins: PluginLoader
) -> dict[str, Any]:
    """Return a copy of `raw` in which each dotted key of `changes` is set.

    A change of `method.kind` drops the `method` keys that the new kind does not accept.
    """
    raw = copy.deepcopy(raw)
    if "method.kind" in changes and isinstance(method := raw.get("method"), dict):
        kinds = [method["kind"]] if method.get("kind") else METHODS
        known = {key for kind in kinds for key in list_method_keys(kind, plugins)}
        # A guarantee is never dropped silently, and every method takes the image keys.
        dropped = (
            known - list_method_keys(changes["method.kind"], plugins) - IMAGE_KEYS - {"epsilon"}
        )
        raw["method"] = {key: value for key, value in method.items() if key not in dropped}
    for dotted, value in changes.items():
        *parents, last = _split_key(dotted)
        section = raw
        for parent in parents:
            section[parent] = section = section.get(parent) or {}
            if not isinstance(section, dict):
                raise UserError(
                    f"{dotted} cannot be set, as {parent} holds no named keys. Replace all of "
                    f"{parent}, or edit the file."
                )
        section[last] = copy.deepcopy(value)
    return raw


def _split_key(dotted: str) -> list[str]:
    """Split a dotted key into its path within the study file.

    The last part may keep dots, because grid keys, search keys and column names contain them.
    """
    max_splits = {"grid": 1, "method": -1}.get(dotted.partition(".")[0], 2)
    return dotted.split(".", max_splits)


def _get_value(sections: Any, dotted: str) -> Any:
    for key in _split_key(dotted):
        sections = sections.get(key) if isinstance(sections, dict) else None
    return sections
