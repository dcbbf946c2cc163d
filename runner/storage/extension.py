"""Decide whether a study extends the one that an output directory holds.

An extension may add repeats, grid values and search samples, and change `acceptable_gap`. Any other
change would put results of different settings in one table.
"""

from collections.abc import Callable, Collection, Mapping
from importlib.metadata import version
from typing import Any

from pydantic_core import to_jsonable_python

from fairveil.runner.config.configurations import Configuration
from fairveil.runner.config.study import Study
from fairveil.runner.config.yaml_files import parse_yaml
from fairveil.runner.storage.records import ConfigurationRecord, StudyManifest
from fairveil.tasks.config import DataConfig

_FIXED_KEYS = ("name", "seed", "resplit", "explain", "metrics")


def find_conflict(
    manifest: StudyManifest,
    study: Study,
    finished_keys: Collection[str],
    compute_fingerprint: Callable[[DataConfig], str],
) -> str | None:
    """Describe the first difference that keeps `study` from extending `manifest`, or return None.

    `finished_keys` has the keys of the configurations that have a finished trial.
    """
    if manifest.version != version("fairveil"):
        return f"it was run by fairveil {manifest.version}, and this is {version('fairveil')}"
    stored, current = parse_yaml(manifest.study_yaml, "the stored study"), study.file.model_dump()
    differences = _list_differences(
        *({key: file[key] for key in _FIXED_KEYS} for file in (stored, current))
    )
    if stored["search"]:
        searches = (
            {
                f"search.{key}": value
                for key, value in (file["search"] or {}).items()
                if key != "num_samples"
            }
            for file in (stored, current)
        )
        differences += _list_differences(*searches)
    if current["repeats"] < stored["repeats"]:
        differences.append(
            f"repeats was {stored['repeats']}, and cannot decrease to {current['repeats']}"
        )
    if finished_keys and not differences and manifest.metrics_digest != study.metrics_digest:
        differences.append("the code of a metric has changed")
    if differences:
        return "; ".join(differences)

    proposed = [study.factory.create_configuration(point) for point in manifest.proposed_points]
    by_key = {
        configuration.key: configuration for configuration in (*study.configurations, *proposed)
    }
    for record in manifest.configurations:
        if not (configuration := by_key.get(record.key)):
            same_kind = (other for other in by_key.values() if other.method.kind == record.kind)
            comparisons = (_compare_configurations(record, other) for other in same_kind)
            closest = min(comparisons, key=len, default=[f"method.kind was {record.kind!r}"])
            return f"its configuration {record.name!r} is not in this study ({'; '.join(closest)})"
        if compute_fingerprint(configuration.data) != record.data_fingerprint:
            name = next(
                manifest.datasets[entry.dataset].name
                for entry in manifest.trials
                if entry.configuration == record.key
            )
            return f"the data in {name} has changed"
        if (
            record.key in finished_keys
            and configuration.method.source_digest != record.source_digest
        ):
            return f"the code of {record.kind} has changed"
    return None


def _compare_configurations(record: ConfigurationRecord, configuration: Configuration) -> list[str]:
    def flatten_settings(data: Mapping[str, Any], method: Mapping[str, Any]) -> dict[str, Any]:
        return {f"data.{key}": value for key, value in data.items()} | {
            f"method.{key}": value for key, value in method.items()
        }

    current = flatten_settings(
        configuration.data.model_dump(mode="json"),
        to_jsonable_python(configuration.method.settings),
    )
    return _list_differences(flatten_settings(record.data, record.method), current)


def _list_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {stored.get(key)!r}, and is {current.get(key)!r}"
        for key in {**stored, **current}
        if stored.get(key) != current.get(key)
    ]
