"""`fairveil check`: describe a study, without training, and without starting Ray or MLflow."""

import os
from collections.abc import Mapping
from statistics import fmean

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fairveil.core.errors import format_names
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.bounds import validate_strata
from fairveil.models.goals import PrivacyGoal
from fairveil.models.target import AmountTarget
from fairveil.runner.config.study import Study
from fairveil.runner.preflight.forecast import STARTUP_SECONDS, estimate_trial_cost
from fairveil.tasks.config import DataConfig
from fairveil.tasks.evaluation.inspection import describe_subjects, inspect_columns
from fairveil.tasks.splits.encoded import DatasetSplits, create_splits, fit_training_schema
from fairveil.tasks.splits.partition import Partition, partition_rows
from fairveil.tasks.splits.table import DatasetMetadata, LabeledTable, load_labeled_table

_LABEL_HEADERS = {"binary": "positive", "multiclass": "classes", "regression": "mean (median)"}


def check_study(study: Study, console: Console) -> None:
    """Validate `study`, and print its data's columns and groups and its estimated cost."""
    splits_by_data: dict[str, DatasetSplits | None] = {}
    tables: dict[str, LabeledTable] = {}
    costs, core_count = [], os.process_cpu_count() or 1
    for configuration in study.distinct_configurations:
        data, method = configuration.data, configuration.method
        if (key := data.model_dump_json()) not in splits_by_data:
            splits_by_data[key] = _check_data(study, data, console, tables)
        if splits := splits_by_data[key]:
            method.validate_for_tables()
            method.validate_task(splits.metadata.task)
            method.config.validate_shape(len(splits.train), splits.schema.feature_count)
            validate_strata(
                splits.train, method.fairness, splits.metadata.attributes, splits.metadata.name
            )
            explain = study.file.explain
            cost = estimate_trial_cost(method.config, splits, core_count, explain=explain)
            costs.append((key, cost))
    _plan_trials(study, tables)
    trial_count, repeats = study.planned_trial_count, study.file.repeats
    console.print(
        f"{trial_count:,} trial(s): {trial_count // repeats:,} configuration(s) × {repeats} "
        "repeat(s)."
    )
    if DisclosurePolicy(study.privacy).protects_people:
        console.print(
            "All this was read from raw rows, so keep it to yourself. Under method.epsilon, bounds "
            "and categories that are not declared are estimated with noise, and only a name such "
            "as loan_id marks numbers as an identifier: list the others in data.drop."
        )
    if len(costs) < len(study.distinct_configurations):
        console.print("Time and memory are forecast only for plain tables.")
        return
    seconds = STARTUP_SECONDS + trial_count * fmean(cost.seconds for _, cost in costs)
    seconds += sum(setup for _, setup in {(key, cost.setup_seconds) for key, cost in costs})
    duration = f"{seconds / 60:.0f} min" if seconds > 120 else f"{round(seconds, -1):.0f} s"
    gigabytes = max(cost.memory_bytes for _, cost in costs) / 2**30
    console.print(f"Expect very roughly {duration} and {gigabytes:.1f} GB on {core_count} core(s).")


def _plan_trials(study: Study, tables: Mapping[str, LabeledTable]) -> None:
    """Validate the trials as `run` does, if the study has anything that planning could refuse.

    The planner is slow to import, so it is skipped for one split of unweighted tables, with methods
    that have no ε, no encryption and no request for a GPU.
    """
    methods = [configuration.method for configuration in study.distinct_configurations]
    has_plain_tables = tables and all(
        table.weights is None and not table.image_files for table in tables.values()
    )
    has_plain_methods = study.privacy == PrivacyGoal() and all(
        method.tags.input_types == {"tabular"} and method.config.device != "cuda"
        for method in methods
    )
    if study.file.resplit or not (has_plain_tables and has_plain_methods):
        from fairveil.runner.preflight.dry_run import plan_without_running

        plan_without_running(study, lambda data: tables[data.model_dump_json()])


def _check_data(
    study: Study,
    data: DataConfig,
    console: Console,
    tables: dict[str, LabeledTable],
) -> DatasetSplits | None:
    """Print a description of one `data` section, and add its plaintext table to `tables`.

    Returns:
        Splits that have the right sizes and no features, or None for images and owners' files.
    """
    if data.has_owners:
        from fairveil.runner.backends.owner_rows import open_owner_rows  # slow to import

        for file in open_owner_rows(data).files:
            console.print(file.describe())
        return None
    table = tables[data.model_dump_json()] = load_labeled_table(data, study.plugins, study.frames)
    partition, metadata = partition_rows(table, data, study.file.seed), table.metadata
    console.print(
        f"{metadata.name}: {len(partition.train):,} training, {len(partition.validation):,} "
        f"validation and {len(partition.test):,} test rows. {_describe_target(table)}"
    )
    if table.incomplete_row_count:
        console.print(f"Left out {table.incomplete_row_count:,} row(s) with no label or no group.")
    if table.unlisted_row_count:
        console.print(f"Left out {table.unlisted_row_count:,} row(s) outside data.groups.")
    for line in describe_subjects(table):
        console.print(line)
    _print_table(
        console,
        [metadata.sensitive, "rows", "test rows", _LABEL_HEADERS[metadata.task]],
        _describe_groups(table, partition),
    )
    if table.image_files:
        return None
    schema = fit_training_schema(table, partition)
    schema.validate_table(table.inputs, metadata.name)
    splits = create_splits(table, partition, schema, np.empty((len(table), 0)))  # only sizes matter
    if isinstance(target := schema.target, AmountTarget):
        console.print(_describe_range(target, table.labels[partition.train]))
    reports = inspect_columns(table, partition, splits.schema)
    rows = [
        [
            report.name,
            report.read_as,
            f"{report.missing_fraction:.1%}" if report.missing_fraction else "",
        ]
        for report in reports
    ]
    _print_table(console, ["column", "read as", "missing"], rows)
    for report in filter(lambda report: report.advice, reports):
        console.print(f"Look at {report.name!r}: {report.advice}.")
    console.print(f"The model reads {splits.schema.feature_count:,} features.")
    return splits


def _describe_target(table: LabeledTable) -> str:
    name, labels = table.metadata.target, table.metadata.label_names
    if table.metadata.task == "binary":
        return f"The positive label is {labels[1]!r}, and the other is {labels[0]!r}."
    if not labels:
        return f"The target {name!r} is an amount."
    return f"The target {name!r} has {len(labels)} classes: {format_names(labels, len(labels))}."


def _describe_range(target: AmountTarget, amounts: np.ndarray) -> str:
    """Return sentences on the range of `target`, and on the training `amounts` outside it."""
    text = f"The model is fitted to amounts from {target.low:,.10g} to {target.high:,.10g}."
    if clipped_count := np.count_nonzero((amounts < target.low) | (amounts > target.high)):
        text += (
            f" {clipped_count:,} training row(s) lie outside that range, and are clipped to it for "
            "training. To change the range, declare it in data.bounds."
        )
    return text


def _summarize_labels(labels: np.ndarray, metadata: DatasetMetadata) -> str:
    """Return the base rate, each class's fraction, or the mean and the median of `labels`."""
    if metadata.task == "binary":
        return f"{labels.mean():.1%}"
    if metadata.task == "regression":
        return f"{labels.mean():,.6g} ({np.median(labels):,.6g})"
    names = enumerate(metadata.label_names)
    return ", ".join(f"{name}: {np.mean(labels == index):.1%}" for index, name in names)


def _describe_groups(table: LabeledTable, partition: Partition) -> list[list[str]]:
    """Return a table row with each group's sizes and training labels. No test label is read."""
    names, groups = table.metadata.group_names, table.sensitive_features
    sizes, test_sizes = (
        np.bincount(part, minlength=len(names)) for part in (groups, groups[partition.test])
    )
    groups, labels = groups[partition.train], table.labels[partition.train]
    return [
        [
            name,
            f"{sizes[index]:,}",
            f"{test_sizes[index]:,}",
            _summarize_labels(labels[groups == index], table.metadata),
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
