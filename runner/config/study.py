"""The study file: read it, apply overrides, and expand its grid and its search into trials."""

import copy
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_core import to_jsonable_python

from fairveil.models.config import (
    DEFAULT_VALIDATION_SHARE,
    ConfigSection,
    Count,
    GapBound,
    get_values,
    validate_settings,
)
from fairveil.models.errors import UserError, format_names
from fairveil.models.registry import METHODS
from fairveil.runner.config.search import Point, SearchConfig
from fairveil.runner.config.yaml_files import (
    format_yaml,
    parse_overrides,
    read_yaml,
    resolve_paths,
)
from fairveil.tasks.config import DataConfig
from fairveil.tasks.evaluation.custom_metrics import load_metrics
from fairveil.tasks.methods import IMAGE_KEYS, Method, create_method, list_method_keys
from fairveil.tasks.plugins import PluginLoader

if TYPE_CHECKING:
    import pandas as pd

MAX_TRIAL_COUNT = 10_000
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


def _name_metrics(paths: object) -> object:
    """A list of import paths takes its functions' names."""
    if not isinstance(paths, list | str):
        return paths
    paths = [paths] if isinstance(paths, str) else paths
    named = {str(path).rpartition(":")[2].rpartition(".")[2]: path for path in paths}
    if len(named) < len(paths):
        raise ValueError("two functions have the same name. Give a mapping from names to functions")
    return named


class StudyFile(ConfigSection):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    data: dict[str, Any]
    method: dict[str, Any] = {}
    grid: list[Grid] = []
    search: dict[str, Any] | None = None
    metrics: Annotated[dict[str, str], BeforeValidator(_name_metrics)] = {}
    acceptable_gap: GapBound | None = None
    repeats: Count = 1
    resplit: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    explain: bool = True


@dataclass(frozen=True, eq=False)
class Configuration:
    """One point of the grid or of the search."""

    name: str
    varied: dict[str, Any]  # the value here of each key that the study varies
    data: DataConfig
    method: Method
    search_point: Point | None = None

    @cached_property
    def key(self) -> str:
        """Identifies the configuration in every run of a study, whatever else is varied."""
        settings = [self.data.model_dump(mode="json"), to_jsonable_python(self.method.settings)]
        return sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Trial:
    index: int
    configuration: Configuration
    repeat: int
    seed: int
    split_seed: int

    @property
    def name(self) -> str:
        return f"{self.configuration.name} #{self.repeat}"


class Study:
    """`configurations` and `trials` grow as an adaptive search proposes points."""

    def __init__(
        self, file: StudyFile, plugins: PluginLoader, frames: Mapping[str, pd.DataFrame]
    ) -> None:
        self.file, self.plugins, self.frames = file, plugins, frames
        self.search = (
            validate_settings(SearchConfig, file.search, "search.") if file.search else None
        )
        self.metrics = load_metrics(file.metrics, plugins)
        space = self.search.space if self.search else {}
        self._varied_keys = list(
            dict.fromkeys(key for each in [*map(list, file.grid), list(space)] for key in each)
        )
        if invalid := [
            key for key in self._varied_keys if not key.startswith(("data.", "method."))
        ]:
            raise UserError(
                f"grid and search: {format_names(invalid)} must start with `data.` or `method.`."
            )
        if any(
            file.method.get(key) or f"method.{key}" in self._varied_keys
            for key in ("max_gap", "min_ratio", "selection_rate")
        ):
            file.data["validation_share"] = (
                file.data.get("validation_share") or DEFAULT_VALIDATION_SHARE
            )
        has_baseline = file.data.get("baseline_score") or file.data.get("baseline_prediction")
        if has_baseline and "method.kind" not in self._varied_keys:
            self._varied_keys.insert(0, "method.kind")
        grids = file.grid or ([] if self.search else [{}])
        point_count = sum(math.prod(map(len, grid.values())) for grid in grids)
        trial_count = file.repeats * (point_count + (self.search.num_samples if self.search else 0))
        if trial_count > MAX_TRIAL_COUNT:
            raise UserError(
                f"the study has {trial_count:,} trials, and the limit is {MAX_TRIAL_COUNT:,}."
            )

        kind, keys = file.method.get("kind"), file.method.keys() - IMAGE_KEYS - {"kind"}
        if kind in list(METHODS) and keys - list_method_keys(kind, plugins):
            create_method(file.method, plugins)  # reports the key against its intended kind

        self._by_key: dict[str, Configuration] = {}
        self._indices: dict[tuple[str, int], int] = {}
        self.proposed_points: list[Point] = []
        for grid in grids:
            for values in itertools.product(*grid.values()):
                self._add(self.create_configuration(dict(zip(grid, values, strict=True))))
        extreme_points = self.search.list_extreme_points(file.seed) if self.search else []
        self._extremes = [self.create_configuration(point) for point in extreme_points]
        if has_baseline:
            self._add_existing_model(grids or [{}])
        if self.search and not self.search.is_adaptive:
            for point in self.search.sample_points(file.seed):
                self._add(self.create_configuration(point, is_searched=True))

    @property
    def configurations(self) -> list[Configuration]:
        return list(self._by_key.values())

    @property
    def representatives(self) -> list[Configuration]:
        """The configurations, and the extremes of those that an adaptive search may propose."""
        return self.configurations + (
            self._extremes if self.search and self.search.is_adaptive else []
        )

    @cached_property
    def metrics_digest(self) -> str | None:
        return self.plugins.compute_source_digest(self.file.metrics.values())

    @property
    def has_epsilon(self) -> bool:
        return any(configuration.method.tags.epsilon for configuration in self.representatives)

    @property
    def trials(self) -> list[Trial]:
        """Repeat by repeat, so that an interrupted study still covers its grid."""
        return self._list_trials(self.configurations)

    @property
    def remaining_proposal_count(self) -> int:
        is_adaptive = self.search and self.search.is_adaptive
        return (
            max(0, self.search.num_samples - len(self.proposed_points))
            if self.search and is_adaptive
            else 0
        )

    @property
    def planned_trial_count(self) -> int:
        return self.file.repeats * (len(self._by_key) + self.remaining_proposal_count)

    def add_proposal(self, point: Point) -> list[Trial]:
        """The new trials for a point of an adaptive search: none if the point is a duplicate."""
        configuration = self.create_configuration(point, is_searched=True)
        self.proposed_points.append(point)
        return self._list_trials([configuration]) if self._add(configuration) else []

    def restore_trials(
        self, proposed_points: Iterable[Point], indices: Mapping[tuple[str, int], int]
    ) -> None:
        """Adopt an earlier run's proposals, and its index for each (configuration key, repeat)."""
        for point in proposed_points:
            self.add_proposal(point)
        self._indices = dict(indices)

    def to_yaml(self) -> str:
        return format_yaml(self.file.model_dump())

    def create_configuration(self, point: Point, *, is_searched: bool = False) -> Configuration:
        raw = _apply_changes(
            {"data": self.file.data, "method": self.file.method}, point, self.plugins
        )
        method = create_method(raw["method"], self.plugins)
        if method.tags.delta and not (method.tags.epsilon or "method.epsilon" in self._varied_keys):
            raise UserError("method.delta guarantees nothing by itself. Set method.epsilon too.")
        if raw["data"].get("key_holder_epsilon", "") is None:
            raw["data"]["key_holder_epsilon"] = "none"  # null turns it off
        data = validate_settings(DataConfig, raw["data"], "data.")
        sections = to_jsonable_python(
            {"data": data, "method": get_values(method.image_config) | method.settings}
        )
        varied = {key: _get_value(sections, key) for key in self._varied_keys}
        named = {
            key: value for key, value in varied.items() if key in point or key == "method.kind"
        }
        name = format_settings(named) or format_kind(method.kind)
        return Configuration(name, varied, data, method, point if is_searched else None)

    def _add_existing_model(self, grids: list[Grid]) -> None:
        """Once for each `data` section and operating point. Its own decisions take no threshold."""
        point: Point = {"method.kind": "existing"}
        varied_prefixes: tuple[str, ...] = ("data.", "method.threshold", "method.selection_rate")
        if self.file.data.get("baseline_prediction"):
            point |= {"method.threshold": 0.5, "method.selection_rate": None}
            varied_prefixes = ("data.",)
        epsilons = [each.method.tags.epsilon for each in (*self.configurations, *self._extremes)]
        if all(epsilons) and not self.file.method.get("epsilon"):
            point["method.epsilon"] = epsilons[0]  # exact figures would void the study's guarantee
        for grid in grids:
            varied = {
                key: values for key, values in grid.items() if key.startswith(varied_prefixes)
            }
            for values in itertools.product(*varied.values()):
                self._add(self.create_configuration(dict(zip(varied, values, strict=True)) | point))

    def _add(self, configuration: Configuration) -> bool:
        if configuration.key in self._by_key:
            return False
        if any(other.name == configuration.name for other in self._by_key.values()):
            raise UserError(
                f"grid: two configurations would be named {configuration.name!r}. Give each a key "
                "of its own."
            )
        self._by_key[configuration.key] = configuration
        return True

    def _list_trials(self, configurations: list[Configuration]) -> list[Trial]:
        seed, resplit, trials = self.file.seed, self.file.resplit, []
        for repeat, configuration in itertools.product(range(self.file.repeats), configurations):
            index = self._indices.setdefault((configuration.key, repeat), len(self._indices))
            trials.append(
                Trial(index, configuration, repeat, seed + repeat, seed + repeat * resplit)
            )
        return trials


def read_study_file(path: Path) -> dict[str, Any]:
    try:
        raw = read_yaml(path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    if not isinstance(raw, dict):
        raise UserError(f"{path} is not a study: it needs a `data` and a `method` section.")
    return {"name": path.stem} | raw


def load_study(path: Path, overrides: Iterable[str] = ()) -> Study:
    """Paths in the file are relative to it, and those in overrides to the working directory."""
    raw, changes = read_study_file(path), parse_overrides(overrides)
    try:
        return create_study(raw, changes, path.parent)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def create_study(
    raw: dict[str, Any],
    overrides: Mapping[str, Any],
    directory: Path,
    frames: Mapping[str, pd.DataFrame] | None = None,
) -> Study:
    """An override of a key that the study varies removes that key from the grid and the search."""
    plugins = PluginLoader([directory.resolve(), Path.cwd()])
    raw = resolve_paths("", _apply_changes(raw, overrides, plugins), directory)
    grids = raw.get("grid") or []
    raw["grid"] = [grids] if isinstance(grids, dict) else grids
    raw["explain"] = raw.get("explain", True) or False
    file = validate_settings(StudyFile, raw)
    space = (file.search or {}).get("space")
    for varied in [*file.grid, space] if isinstance(space, dict) else file.grid:
        for key in overrides.keys() & varied.keys():
            del varied[key]
    return Study(file, plugins, frames or {})


def format_settings(varied: Mapping[str, Any]) -> str:
    """A short name for these settings."""
    return " ".join(
        format_kind(value)
        if key == "method.kind"
        else f"{key.split('.', 1)[1]}={_format_value(value)}"
        for key, value in varied.items()
        if value is not None
    )


def format_kind(kind: str) -> str:
    """A plug-in is named by its class, after its top-level package."""
    module, separator, name = kind.partition(":")
    return module.partition(".")[0] + separator + name


def _format_value(value: Any) -> str:
    if isinstance(value, dict) and isinstance(value.get("kind"), str):
        arguments = (f"{key}={_format_value(item)}" for key, item in value.items() if key != "kind")
        return f"{value['kind'].rpartition(':')[2]}({', '.join(arguments)})"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _apply_changes(
    raw: dict[str, Any], changes: Mapping[str, Any], plugins: PluginLoader
) -> dict[str, Any]:
    """A copy with dotted keys set. A change of `method.kind` drops the keys that it lacks."""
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
    """The keys of a grid and of a search space, and the names of columns, contain dots."""
    max_splits = {"grid": 1, "method": -1}.get(dotted.partition(".")[0], 2)
    return dotted.split(".", max_splits)


def _get_value(sections: Any, dotted: str) -> Any:
    for key in _split_key(dotted):
        sections = sections.get(key) if isinstance(sections, dict) else None
    return sections
