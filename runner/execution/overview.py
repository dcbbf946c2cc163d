"""What a run prints before its trials: the rows, where they go, and columns to check."""

from collections.abc import Iterator, Sequence

from fairveil.core.parsing.column_names import is_subject_name
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.preprocessing.schema import NumericColumn
from fairveil.models.target import AmountTarget
from fairveil.runner.execution.planning import PlannedTrial
from fairveil.runner.execution.preparation import PreparedDataset
from fairveil.tasks.evaluation.inspection import (
    SUBJECT_ADVICE,
    describe_codes,
    describe_subjects,
    detect_leakage,
    is_subject_column,
)


def describe_rows(dataset: PreparedDataset, policy: DisclosurePolicy) -> Iterator[str]:
    """Describe a data set for the log, with nothing that `policy` does not let through."""
    table, feature_count = dataset.source.table, dataset.splits.schema.feature_count
    train_count, validation_count, test_count = dataset.splits.count_split_rows()
    features = f"; {feature_count} features" if feature_count else ""
    yield (
        f"{table.metadata.name} ({train_count:,} training, {validation_count:,} validation and "
        f"{test_count:,} test rows{features})"
    )
    yield from (f"  {line}" for line in table.metadata.encrypted_files)
    if table.file_rows.subject_ids is not None or not policy.protects_people:
        yield from (f"  {line}" for line in describe_subjects(table))
    if table.incomplete_row_count and not policy.protects_people:
        yield f"Left out {table.incomplete_row_count:,} row(s) with no label or no group."
    if not test_count:
        yield "There is no data.holdout, so scores and explanations stay empty."
    if not dataset.splits.images:
        yield from _describe_schema(dataset)
        yield from _list_column_advice(dataset, policy)


def describe_nodes(
    trials: Sequence[PlannedTrial], node_count: int, *, driver_node_only: bool
) -> Iterator[str]:
    """Say what the cluster's other nodes receive, and whether the workers use GPUs."""
    if node_count and driver_node_only:
        yield f"Trials stay on this node. The other {node_count} get ciphertexts only."
    elif node_count:
        yield f"Nothing is encrypted, so {node_count} other node(s) get the rows in plaintext."
    plans = (planned.encryption.plan.sharding for planned in trials if planned.encryption)
    if any(plan and plan.resources.device == "cuda" for plan in plans):
        yield "The gradient workers use GPUs, and wait for any that another job holds."


def _describe_schema(dataset: PreparedDataset) -> Iterator[str]:
    schema, epsilon = dataset.splits.schema, dataset.splits.schema_cost.epsilon
    unused = [name for name in dataset.source.table.inputs if name not in schema.column_names]
    if unused and schema.columns:
        reason = "lost in the privacy noise" if epsilon else "constants, identifiers or free text"
        yield f"Left out, as {reason}: {', '.join(unused)}"
    if epsilon:
        ranges = [(c.name, c.low, c.high) for c in schema.columns if isinstance(c, NumericColumn)]
        if isinstance(target := schema.target, AmountTarget):
            ranges.append((dataset.splits.metadata.target, target.low, target.high))
        bounds = ", ".join(
            f"{name} {round(low, 6) + 0:.4g} to {high:.4g}" for name, low, high in ranges
        )
        yield (
            f"Part of ε = {epsilon:g} went on estimating the columns "
            f"({bounds or 'all are categories'}). Declaring data.bounds and data.categories gives "
            "a better model."
        )


def _list_column_advice(dataset: PreparedDataset, policy: DisclosurePolicy) -> Iterator[str]:
    splits, table = dataset.splits, dataset.source.table
    advice: list[tuple[str, str]] = []
    if len(policy.filter_training_rows(splits.train)):
        advice += detect_leakage(table, dataset.partition, splits.schema).items()
        advice += [(column.name, describe_codes(column)) for column in splits.schema.columns]
    elif len(splits.train) > len(policy.filter_auxiliary_rows(splits.train)):
        yield "Under ε, only `fairveil check` looks for columns that leak the target."
    for name, values in () if table.metadata.has_subjects else table.inputs.items():
        readable = policy.filter_training_rows(values)  # with none, the public name decides
        if is_subject_column(readable) if len(readable) else is_subject_name(name):
            advice.append((name, SUBJECT_ADVICE))
    yield from (f"Look at {name!r}: {text}." for name, text in advice if text)
