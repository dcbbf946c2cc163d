"""`fairveil check`: what a study would do, without training, and without starting Ray or MLflow."""

import os
from collections.abc import Collection
from statistics import fmean

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fairveil.models.fairness.criteria import validate_strata
from fairveil.runner.config.study import Study
from fairveil.runner.preflight.forecast import STARTUP_SECONDS, estimate_trial_cost
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.evaluation.inspection import describe_subjects, inspect_columns
from fairveil.tasks.splits.encoded import DatasetSplits, create_splits, derive_training_schema
from fairveil.tasks.splits.partition import Partition, partition_rows
from fairveil.tasks.splits.table import LabeledTable, extract_labels_and_groups


def check_study(study: Study, console: Console) -> None:
    splits_by_data: dict[str, DatasetSplits | None] = {}
    tables: dict[str, tuple[DataConfig, LabeledTable]] = {}
    costs, core_count = [], os.process_cpu_count() or 1
    for configuration in study.representatives:
        data, method = configuration.data, configuration.method
        if (key := data.model_dump_json()) not in splits_by_data:
            splits_by_data[key] = _check_data(study, data, console, tables)
        if splits := splits_by_data[key]:
            method.validate_for_tables()
            method.config.validate_shape(len(splits.train), splits.schema.feature_count)
            validate_strata(
                splits.train, method.tags, splits.metadata.group_names, splits.metadata.name
            )
            costs.append(
                (
                    key,
                    estimate_trial_cost(
                        method.config, splits, core_count, explain=study.file.explain
                    ),
                )
            )
    _plan_trials(study, tables.values())
    trial_count, repeats = study.planned_trial_count, study.file.repeats
    console.print(
        f"{trial_count:,} trial(s): {trial_count // repeats:,} configuration(s) × {repeats} "
        "repeat(s)."
    )
    if study.has_epsilon:
        console.print(
            "All this was read from raw rows, so keep it to yourself. Under method.epsilon, bounds "
            "and categories that are not declared are estimated with noise, and only a name such "
            "as loan_id marks numbers as an identifier: list the others in data.drop."
        )
    if len(costs) < len(study.representatives):
        console.print("Time and memory are forecast only for plain tables.")
        return
    seconds = STARTUP_SECONDS + trial_count * fmean(cost.seconds for _, cost in costs)
    seconds += sum(setup for _, setup in {(key, cost.setup_seconds) for key, cost in costs})
    duration = f"{seconds / 60:.0f} min" if seconds > 120 else f"{round(seconds, -1):.0f} s"
    gigabytes = max(cost.memory_bytes for _, cost in costs) / 2**30
    console.print(f"Expect very roughly {duration} and {gigabytes:.1f} GB on {core_count} core(s).")


def _plan_trials(study: Study, tables: Collection[tuple[DataConfig, LabeledTable]]) -> None:
    """Validate the trials as `run` does. That is slow to import, so plain studies skip it."""
    is_plain = len(tables) and all(
        table.weights is None and not table.image_files for _, table in tables
    )
    if is_plain and not any(
        c.method.tags.epsilon
        or c.method.tags.is_encrypted
        or c.method.tags.is_existing
        or c.method.config.device == "cuda"
        for c in study.representatives
    ):
        return
    from fairveil.runner.preflight.dry_run import plan_without_running

    plan_without_running(study, tables)


def _check_data(
    study: Study,
    data: DataConfig,
    console: Console,
    tables: dict[str, tuple[DataConfig, LabeledTable]],
) -> DatasetSplits | None:
    """Describe one `data` section. It joins `tables`, and only a plain table gives splits."""
    if data.has_owners:
        from fairveil.runner.backends.owners import open_owner_rows  # slow to import

        for file in open_owner_rows(data).files:
            console.print(file.describe())
        return None
    table = extract_labels_and_groups(load_source(data, study.plugins, study.frames), data)
    tables[data.model_dump_json()] = data, table
    partition, metadata = partition_rows(table, data, study.file.seed), table.metadata
    console.print(
        f"{metadata.name}: {len(partition.train):,} training, {len(partition.validation):,} "
        f"validation and {len(partition.test):,} test rows. The positive label is "
        f"{metadata.label_names[1]!r}, and the other is {metadata.label_names[0]!r}."
    )
    if table.incomplete_row_count:
        console.print(f"Left out {table.incomplete_row_count:,} row(s) with no label or no group.")
    if table.unlisted_row_count:
        console.print(f"Left out {table.unlisted_row_count:,} row(s) outside data.groups.")
    for line in describe_subjects(table):
        console.print(line)
    _print_table(
        console,
        [metadata.sensitive, "rows", "test rows", "positive"],
        _describe_groups(table, partition),
    )
    if table.image_files:
        return None
    schema = derive_training_schema(table, partition)
    schema.validate_table(table.inputs, metadata.name)
    splits = create_splits(table, partition, schema, np.empty((len(table), 0)))  # only sizes matter
    reports = inspect_columns(table, partition, splits.schema)
    rows = [
        [r.name, r.read_as, f"{r.missing_fraction:.1%}" if r.missing_fraction else ""]
        for r in reports
    ]
    _print_table(console, ["column", "read as", "missing"], rows)
    for report in filter(lambda report: report.advice, reports):
        console.print(f"Look at {report.name!r}: {report.advice}.")
    console.print(f"The model reads {splits.schema.feature_count:,} features.")
    return splits


def _describe_groups(table: LabeledTable, partition: Partition) -> list[list[str]]:
    """Each group's size and base rate. The test rows' labels are not read."""
    names, groups = table.metadata.group_names, table.sensitive_features
    sizes, test_sizes = (
        np.bincount(g, minlength=len(names)) for g in (groups, groups[partition.test])
    )
    groups, labels = groups[partition.train], table.labels[partition.train]
    return [
        [
            name,
            f"{sizes[index]:,}",
            f"{test_sizes[index]:,}",
            f"{labels[groups == index].mean():.1%}",
        ]
        for index, name in enumerate(names)
    ]


def _print_table(console: Console, header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(table, soft_wrap=False)
