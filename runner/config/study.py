"""The study file: read it, apply overrides, and expand its grid and its search into trials."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field

from fairveil.core.errors import UserError, format_names
from fairveil.core.settings import ConfigSection, Count, create_optional_field, validate_settings
from fairveil.models.config import DEFAULT_VALIDATION_SHARE, GapBound
from fairveil.models.fairness.metrics.base import MetricNames
from fairveil.models.fairness.metrics.lookup import METRIC_NAMES
from fairveil.models.goals import PrivacyGoal
from fairveil.models.registry import METHODS
from fairveil.runner.config.configurations import Configuration, ConfigurationFactory, apply_changes
from fairveil.runner.config.published import PublishedFigures
from fairveil.runner.config.search import Point, SearchConfig
from fairveil.runner.config.yaml_files import (
    format_yaml,
    parse_overrides,
    read_yaml,
    resolve_paths,
)
from fairveil.tasks.config import DataConfig
from fairveil.tasks.evaluation.custom_metrics import load_metrics
from fairveil.tasks.methods import IMAGE_KEYS, list_method_keys
from fairveil.tasks.plugins import PluginLoader

if TYPE_CHECKING:
    import pandas as pd

MAX_TRIAL_COUNT = 10_000
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


def _convert_metric_paths(paths: object) -> object:
    """Convert one or several import paths to a mapping from each function's name to its path."""
    if not isinstance(paths, list | str):
        return paths
    paths = [paths] if isinstance(paths, str) else paths
    named = {str(path).rpartition(":")[2].rpartition(".")[2]: path for path in paths}
    if len(named) < len(paths):
        raise ValueError("two functions have the same name. Give a mapping from names to functions")
    return named


class FederationConfig(ConfigSection):
    honest_sites: Count = 1  # how many sites are trusted to add their noise


class StudyFile(ConfigSection):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    data: dict[str, Any]
    method: dict[str, Any] = {}
    grid: list[Grid] = []
    search: dict[str, Any] | None = None
    metrics: Annotated[dict[str, str], BeforeValidator(_convert_metric_paths)] = {}
    acceptable_gap: GapBound | None = None
    repeats: Count = 1
    resplit: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    explain: bool = True
    federation: FederationConfig = create_optional_field(FederationConfig())  # for `fairveil host`
    published: PublishedFigures | None = None

    @property
    def has_existing_model(self) -> bool:
        return bool(self.data.get("baseline_score") or self.data.get("baseline_prediction"))

    def create_search(self) -> SearchConfig | None:
        return validate_settings(SearchConfig, self.search, "search.") if self.search else None

    def list_grids(self) -> list[Grid]:
        """List the grids. A study with neither a grid nor a search has one empty grid."""
        return self.grid or ([] if self.search else [{}])

    def list_varied_keys(self) -> list[str]:
        """List the dotted keys that differ between configurations, in the order that names show."""
        search = self.create_search()
        keys = list(dict.fromkeys(itertools.chain(*self.grid, search.space if search else ())))
        if invalid := [key for key in keys if not key.startswith(("data.", "method."))]:
            raise UserError(
                f"grid and search: {format_names(invalid)} must start with `data.` or `method.`."
            )
        adds_kind = self.has_existing_model and "method.kind" not in keys
        return ["method.kind", *keys] if adds_kind else keys

    def validate_size(self) -> None:
        search = self.create_search()
        point_count = sum(math.prod(map(len, grid.values())) for grid in self.list_grids())
        trial_count = self.repeats * (point_count + (search.num_samples if search else 0))
        if trial_count > MAX_TRIAL_COUNT:
            raise UserError(
                f"the study has {trial_count:,} trials, and the limit is {MAX_TRIAL_COUNT:,}."
            )

    def apply_default_validation_share(self) -> Self:
        """Return the file with a larger default `data.validation_share`, if a method needs it.

        A method needs it if it fits a bound or a selection rate to the validation rows. The share
        then applies to every configuration.
        """
        varied_keys = self.list_varied_keys()
        keys = "max_gap", "min_ratio", "selection_rate"
        if not any(self.method.get(key) or f"method.{key}" in varied_keys for key in keys):
            return self
        share = self.data.get("validation_share") or DEFAULT_VALIDATION_SHARE
        return self.model_copy(update={"data": self.data | {"validation_share": share}})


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
    """A study's configurations and trials, which grow as an adaptive search proposes points."""

    def __init__(
        self, file: StudyFile, plugins: PluginLoader, frames: Mapping[str, pd.DataFrame]
    ) -> None:
        self.file, self.plugins, self.frames = file, plugins, frames
        self.search = search = file.create_search()
        self.metrics = load_metrics(file.metrics, plugins)
        self.factory = ConfigurationFactory(
            file.data, file.method, file.list_varied_keys(), plugins
        )
        self.proposed_points: list[Point] = []
        self._by_key: dict[str, Configuration] = {}
        self._indices: dict[tuple[str, int], int] = {}

        file.validate_size()
        self.factory.validate_method_keys()
        configurations = list(self.factory.expand_grids(file.list_grids()))
        extreme_points = search.list_extreme_points(file.seed) if search else []
        self._extremes = list(map(self.factory.create_configuration, extreme_points))
        if file.has_existing_model:
            others = configurations + self._extremes
            configurations += self.factory.expand_existing_model(file.grid or [{}], others)
        for point in search.sample_points(file.seed) if search and not search.is_adaptive else ():
            configurations.append(self.factory.create_configuration(point, is_searched=True))
        for configuration in configurations:
            self._add_configuration(configuration)
        if len(tasks := {item.data.task for item in self.configurations + self._extremes}) > 1:
            raise UserError(
                f"grid and search: data.task takes the values {format_names(sorted(tasks))}, whose "
                "results have different columns and cannot be compared. Run one study for each."
            )
        if search:
            search.resolve_metric(self.metric_names)
        if file.published:
            file.published.validate_keys(self._list_setting_keys())

    @property
    def configurations(self) -> list[Configuration]:
        return list(self._by_key.values())

    @property
    def distinct_configurations(self) -> list[Configuration]:
        """The configurations, and the extremes of those that an adaptive search may propose."""
        return self.configurations + (
            self._extremes if self.search and self.search.is_adaptive else []
        )

    @property
    def metric_names(self) -> MetricNames:
        """The metrics of `data.task`, which all configurations share."""
        return METRIC_NAMES[self.distinct_configurations[0].data.task]

    @cached_property
    def metrics_digest(self) -> str | None:
        return self.plugins.compute_source_digest(self.file.metrics.values())

    @property
    def privacy(self) -> PrivacyGoal:
        """The goal of a configuration that has an ε, if any. It governs all shared output."""
        goals = (configuration.method.privacy for configuration in self.distinct_configurations)
        return max(goals, key=lambda goal: bool(goal.epsilon))

    @property
    def trials(self) -> list[Trial]:
        """The trials, ordered by repeat, so that an interrupted study still covers its grid."""
        return self._list_trials(self.configurations)

    @property
    def remaining_proposal_count(self) -> int:
        """The number of points that an adaptive search has yet to propose."""
        if not (self.search and self.search.is_adaptive):
            return 0
        return max(0, self.search.num_samples - len(self.proposed_points))

    @property
    def planned_trial_count(self) -> int:
        return self.file.repeats * (len(self._by_key) + self.remaining_proposal_count)

    def add_proposal(self, point: Point) -> list[Trial]:
        """Add a point of an adaptive search, and return its trials, or none for a duplicate."""
        configuration = self.factory.create_configuration(point, is_searched=True)
        self.proposed_points.append(point)
        return self._list_trials([configuration]) if self._add_configuration(configuration) else []

    def restore_trials(
        self, proposed_points: Iterable[Point], indices: Mapping[tuple[str, int], int]
    ) -> None:
        """Adopt an earlier run's proposals, and its index for each (configuration key, repeat)."""
        for point in proposed_points:
            self.add_proposal(point)
        self._indices = dict(indices)

    def to_yaml(self) -> str:
        return format_yaml(self.file.model_dump())

    def _list_setting_keys(self) -> set[str]:
        """List the dotted keys of `data`, of the built-in methods and of the study's plug-ins."""
        method_keys = IMAGE_KEYS.union(
            *(list_method_keys(kind, self.plugins) for kind in METHODS),
            *(configuration.method.settings for configuration in self.distinct_configurations),
        )
        data_keys = {f"data.{key}" for key in DataConfig.model_fields}
        return data_keys | {f"method.{key}" for key in method_keys}

    def _add_configuration(self, configuration: Configuration) -> bool:
        """Add `configuration` unless it is a duplicate, and return whether it was added."""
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
            split_seed = seed + repeat if resplit else seed
            trials.append(Trial(index, configuration, repeat, seed + repeat, split_seed))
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
    """Read the study file at `path`, and apply the KEY=VALUE `overrides`.

    Paths in the file are relative to its directory, and paths in `overrides` are relative to the
    working directory.
    """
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
    """Create a study from the keys of a study file, with paths relative to `directory`.

    An override of a key that the study varies removes that key from the grid and the search.
    `frames` maps `path` or `test_path` to the DataFrame that replaces that file.
    """
    plugins = PluginLoader([directory.resolve(), Path.cwd()])
    raw = resolve_paths("", apply_changes(raw, overrides, plugins), directory)
    grids = raw.get("grid") or []
    raw["grid"] = [grids] if isinstance(grids, dict) else grids
    raw["explain"] = raw.get("explain", True) or False
    file = validate_settings(StudyFile, raw)
    space = (file.search or {}).get("space")
    for varied in [*file.grid, space] if isinstance(space, dict) else file.grid:
        for key in overrides.keys() & varied.keys():
            del varied[key]
    return Study(file.apply_default_validation_share(), plugins, frames or {})
