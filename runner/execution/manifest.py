"""Describe a study for its output directory, so that its report needs no data and no plug-in."""

from datetime import date
from hashlib import sha256
from importlib.metadata import version

from pydantic_core import to_jsonable_python

from fairveil.runner.config.study import Study
from fairveil.runner.execution.preparation import SourceCatalog
from fairveil.runner.execution.sources import DataSource
from fairveil.runner.storage.checkpoint import StudyCheckpoint
from fairveil.runner.storage.records import (
    ConfigurationRecord,
    DatasetRecord,
    StudyManifest,
    TrialEntry,
)
from fairveil.tasks.splits.partition import Partition

_ROW_SOURCE_KEYS = {
    *("path", "dataset", "test_path", "holdout"),
    *("sheet", "member", "header_row", "columns", "quoted", "separator"),
}


def build_manifest(
    study: Study, catalog: SourceCatalog, checkpoint: StudyCheckpoint
) -> StudyManifest:
    entries, partitions = [], {}
    for trial in study.trials:
        key = catalog.get_partition_key(trial)
        partitions[key] = (
            catalog.get_source(trial.configuration.data),
            catalog.get_partition(trial),
        )
        entries.append(
            TrialEntry(
                index=trial.index,
                configuration=trial.configuration.key,
                repeat=trial.repeat,
                dataset=key,
                extension=checkpoint.get_extension(trial.index),
            )
        )
    configurations = [
        ConfigurationRecord(
            key=configuration.key,
            name=configuration.name,
            varied=configuration.varied,
            data=configuration.data.model_dump(mode="json"),
            method=to_jsonable_python(configuration.method.settings),
            tags=configuration.method.tags,
            fairness=configuration.method.fairness,
            privacy=configuration.method.privacy,
            source_digest=configuration.method.source_digest,
            data_fingerprint=checkpoint.protect_fingerprint(
                catalog.compute_fingerprint(configuration.data)
            ),
        )
        for configuration in study.configurations
    ]
    private_keys = {
        catalog.get_partition_key(trial)
        for trial in study.trials
        if trial.configuration.method.privacy.covers_figures
    }
    return StudyManifest(
        version=version("fairveil"),
        date=date.today().isoformat(),
        study_id=checkpoint.study_id,
        fingerprint_key_id=checkpoint.fingerprint_key_id,
        study_yaml=study.to_yaml(),
        **study.file.model_dump(include={"name", "repeats", "resplit", "acceptable_gap"}),
        custom_metrics=list(study.metrics),
        metrics_digest=study.metrics_digest,
        uses_frames=bool(study.frames),
        has_scheduler=bool(study.search and study.search.scheduler),
        proposed_points=study.proposed_points,
        has_one_split=_have_one_split([partitions[key] for key in private_keys]),
        configurations=configurations,
        datasets={key: _describe_dataset(*pair) for key, pair in partitions.items()},
        trials=entries,
    )


def _describe_dataset(source: DataSource, partition: Partition) -> DatasetRecord:
    metadata = source.table.metadata
    train_count, validation_count, test_count = source.count_split_rows(partition)
    return DatasetRecord(
        name=metadata.name,
        label_names=metadata.label_names,
        target=metadata.target,
        sensitive=metadata.sensitive,
        group_names=metadata.group_names,
        train_count=train_count,
        validation_count=validation_count,
        test_count=test_count,
        test_key=sha256(
            repr(_identify_rows(source)).encode() + _identify_test_rows(source, partition)
        ).hexdigest()[:16],
        has_public_holdout=metadata.public_rows != "none",
        is_public=metadata.public_rows == "all",
        has_subjects=metadata.has_subjects,
        sites=metadata.sites,
        honest_site_count=metadata.honest_site_count,
        key_holder_epsilon=metadata.key_holder_epsilon,
        server_max_epsilon=metadata.server_max_epsilon,
        is_remote=bool(source.data.cluster),
        task=metadata.task,
    )


def _have_one_split(partitions: list[tuple[DataSource, Partition]]) -> bool:
    """Return whether all `partitions` assign each row to the same part of the split.

    Different files count as different splits, because another file may reorder the rows.
    """
    keys = {
        (
            _identify_rows(source),
            *(partition.positions[name].tobytes() for name in ("validation", "test")),
        )
        for source, partition in partitions
    }
    return len(keys) <= 1


def _identify_rows(source: DataSource) -> object:
    """Return a value that is equal for sources whose files have the same rows in the same order."""
    return source.data.model_dump_json(include=_ROW_SOURCE_KEYS | {"subject_id", "copies"})


def _identify_test_rows(source: DataSource, partition: Partition) -> bytes:
    """Return a value that is equal for equal test rows, and that depends on no row's values."""
    filter_keys = {"target", "sensitive", "groups", "missing_values", "drop_incomplete"}
    has_filter = source.table.file_rows.has_filter
    settings = source.data.model_dump_json(include=filter_keys if has_filter else set())
    return (
        f"{settings}{partition.count_rows('test')}".encode() + partition.positions["test"].tobytes()
    )
