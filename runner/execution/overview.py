"""What a run prints before its trials: the rows, where they go, and columns to check."""

from collections.abc import Iterator

from rich.console import Console

from fairveil.models.preprocessing.column_names import is_subject_name
from fairveil.models.preprocessing.schema import NumericColumn
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study
from fairveil.runner.execution.planning import PlannedTrial, TrialPlanner
from fairveil.runner.execution.preparation import PreparedDataset
from fairveil.tasks.evaluation.inspection import (
    SUBJECT_ADVICE,
    describe_codes,
    describe_subjects,
    detect_leakage,
    is_subject_column,
)


def print_overview(
    study: Study, first: PlannedTrial, planner: TrialPlanner, session: RaySession, console: Console
) -> None:
    """It may be kept in a log, so under ε it shows nothing that the budget does not cover."""
    for line in [
        *_describe_rows(study, first.dataset),
        *_describe_nodes(planner, len(session.list_other_nodes())),
        *_describe_schema(first.dataset),
        *_list_column_advice(study, first.dataset),
    ]:
        console.print(line)


def _describe_rows(study: Study, dataset: PreparedDataset) -> Iterator[str]:
    splits, source = dataset.splits, dataset.source
    table, feature_count = source.table, splits.schema.feature_count
    validation_count, test_count = source.count_held_out_rows(dataset.partition)
    yield (
        f"{study.file.name}: {study.planned_trial_count} trials on {splits.metadata.name} "
        f"({splits.train_row_count:,} training, {validation_count:,} validation and "
        f"{test_count:,} test rows{f'; {feature_count} features' if feature_count else ''})"
    )
    is_secret = study.has_epsilon and table.file_rows.subject_ids is None  # copies follow values
    for line in [*source.describe(), *([] if is_secret else describe_subjects(table))]:
        yield f"  {line}"
    if table.incomplete_row_count and not study.has_epsilon:
        yield f"Left out {table.incomplete_row_count:,} row(s) with no label or no group."
    if not test_count:
        yield "There is no data.holdout, so scores and explanations stay empty."


def _describe_nodes(planner: TrialPlanner, other_count: int) -> Iterator[str]:
    if other_count and planner.driver_node_only:
        yield f"Trials stay on this node. The other {other_count} get ciphertexts only."
    elif other_count:
        yield f"Nothing is encrypted, so {other_count} other node(s) get the rows in plaintext."
    if planner.uses_gpu_workers:
        yield "The gradient workers use GPUs, and wait for any that another job holds."


def _describe_schema(dataset: PreparedDataset) -> Iterator[str]:
    schema, budget = dataset.splits.schema, dataset.splits.schema_budget
    unused = [name for name in dataset.source.table.inputs if name not in schema.column_names]
    if unused and not dataset.splits.images:
        reason = "lost in the privacy noise" if budget else "constants, identifiers or free text"
        yield f"Left out, as {reason}: {', '.join(unused)}"
    if budget:
        numeric = (column for column in schema.columns if isinstance(column, NumericColumn))
        bounds = ", ".join(f"{c.name} {round(c.low, 6) + 0:.4g} to {c.high:.4g}" for c in numeric)
        yield (
            f"Part of ε = {budget.epsilon:g} went on estimating the columns "
            f"({bounds or 'all are categories'}). Declaring data.bounds and data.categories gives "
            "a better model."
        )


def _list_column_advice(study: Study, dataset: PreparedDataset) -> Iterator[str]:
    splits, table = dataset.splits, dataset.source.table
    if splits.images:
        return
    advice: list[tuple[str, str]] = []
    if len(splits.train) and not study.has_epsilon:
        advice += detect_leakage(table, dataset.partition, splits.schema).items()
        advice += [(column.name, describe_codes(column)) for column in splits.schema.columns]
    elif len(splits.train) and not splits.metadata.is_public:
        yield "Under ε, only `fairveil check` looks for columns that leak the target."
    if not table.metadata.has_subjects:
        # Under ε the names alone decide, as they are public.
        advice += [
            (name, SUBJECT_ADVICE)
            for name, cells in table.inputs.items()
            if (is_subject_name(name) if study.has_epsilon else is_subject_column(cells))
        ]
    yield from (f"Look at {name!r}: {text}." for name, text in advice if text)
