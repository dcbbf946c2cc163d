"""A table whose input columns, labels and groups are identified."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.column_names import is_code_name
from fairveil.core.parsing.columns import find_column, find_columns
from fairveil.core.parsing.copies import CopyDetection, detect_copies, identify_equal_rows
from fairveil.core.parsing.normalization import list_categorical_columns
from fairveil.core.parsing.options import DEFAULT_OPTIONS, ParserOptions
from fairveil.core.parsing.values import normalize_label
from fairveil.core.settings import Label
from fairveil.models.disclosure import DisclosurePolicy, PublicRows, resolve_public_rows
from fairveil.models.fairness.attributes import Attribute, list_attributes
from fairveil.models.goals import PrivacyGoal, Task
from fairveil.models.preprocessing.schema import SchemaHints, declare_columns, declare_score
from fairveil.models.target import BINARY_TARGET, MulticlassTarget, TargetHint, declare_amount
from fairveil.tasks.config import DataConfig, list_group_mappings
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.datasets.source import DatasetSource
from fairveil.tasks.plugins import PluginLoader
from fairveil.tasks.splits.baseline import read_baseline
from fairveil.tasks.splits.classes import OBSERVED_CLASSES, ClassEncoder
from fairveil.tasks.splits.extra_columns import read_times, read_weights
from fairveil.tasks.splits.file_rows import FileRows
from fairveil.tasks.splits.identifiers import encode_subjects
from fairveil.tasks.splits.roles import (
    OTHER_VALUES,
    ColumnExpression,
    UnmergedGroups,
    encode_unmerged_groups,
    evaluate_expression,
)
from fairveil.tasks.splits.targets import read_target_amounts

if TYPE_CHECKING:  # it imports PyTorch, which reading a table does not need
    from fairveil.models.vision.images import ImageFile


@dataclass(frozen=True)
class DatasetMetadata:
    """The facts about a data set that are public, even under ε."""

    name: str
    # The negative and the positive label, or the classes. An amount has none.
    label_names: tuple[str, ...]
    group_names: tuple[str, ...]
    sensitive: str = ""  # the expression that gives the groups
    sensitive_columns: tuple[str, ...] = ()
    label_values: tuple[Label, ...] | None = None  # the labels, in the type that a DataFrame had
    parser_options: ParserOptions = DEFAULT_OPTIONS
    subject_columns: tuple[str, ...] = ()
    target: str = ""
    has_subjects: bool = False  # the study declares which rows are one person's
    public_rows: PublicRows = "none"
    key_holder_epsilon: float | None = None
    server_max_epsilon: float | None = None  # the limit of `fairveil serve --max-epsilon`
    is_remote: bool = False  # the owners' files are on a cluster, and not with the key holder
    encrypted_files: tuple[str, ...] = ()  # a description of each of the owners' files
    encrypted_fingerprint: str = ""  # a digest of those ciphertexts
    group_members: dict[str, tuple[Label, ...]] = field(default_factory=dict, hash=False)
    time_column: str = ""
    score_columns: tuple[str, ...] = ()  # `data.baseline_score`, in the order of the classes
    sites: tuple[str, ...] = ()  # the sites that hold the rows, in a federated study
    honest_site_count: int = 1  # how many of them the guarantee trusts to add their noise
    task: Task = "binary"

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        return list_attributes(self.sensitive, self.group_names)

    def create_policy(self, goal: PrivacyGoal) -> DisclosurePolicy:
        return DisclosurePolicy(goal, self.public_rows)


@dataclass(frozen=True, eq=False)
class LabeledTable:
    metadata: DatasetMetadata
    inputs: pd.DataFrame
    labels: np.ndarray  # class indices, or amounts in their own unit
    sensitive_features: np.ndarray
    file_rows: FileRows  # all rows of the files; this table has the included ones
    hints: SchemaHints
    weights: np.ndarray | None = None
    baseline: np.ndarray | None = None  # the `Baseline.values` of the user's own model
    unmerged_groups: UnmergedGroups | None = None
    copies: CopyDetection | None = None
    incomplete_row_count: int = 0  # rows that were dropped, as they lack a label or a group
    unlisted_row_count: int = 0  # rows that were dropped, as `data.groups` does not list theirs
    image_files: "tuple[ImageFile, ...]" = ()
    skipped_row_message: str = ""  # the error under ε, if the reader left out a row with content

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def subject_ids(self) -> np.ndarray | None:
        """An integer for each row, equal for one person's rows. None if each person has one."""
        if (identified := self.file_rows.subject_ids) is not None:
            return identified[self.file_rows.is_included]
        return self.copies.record_ids if self.copies else None

    @property
    def undeclared_column_count(self) -> int:
        return self.hints.count_estimated_columns(len(self.inputs.columns))

    def drop_inputs(self) -> "LabeledTable":
        """Return the table without its input columns, for a method that reads none."""
        return replace(self, inputs=self.inputs[[]], hints=SchemaHints(target=self.hints.target))

    def add_score_input(self) -> "LabeledTable":
        """Return the table with the existing model's scores as its last inputs."""
        assert self.baseline is not None
        names, is_amount = self.metadata.score_columns, self.metadata.task == "regression"
        columns = (declare_score(name, is_amount=is_amount) for name in names)
        return replace(
            self,
            inputs=self.inputs.assign(**dict(zip(names, self.baseline[:, :-1].T, strict=True))),
            hints=replace(self.hints, declared=(*self.hints.declared, *columns)),
        )

    def compute_full_fingerprint(self) -> str:
        """Return a digest of every row and name that a study reads, and of each row's person."""
        file_rows, metadata = self.file_rows, self.metadata
        arrays = [file_rows.is_included, file_rows.representatives, file_rows.get_file_ids()]
        optional = self.subject_ids, self.weights, self.baseline, file_rows.times
        arrays += [array for array in optional if array is not None]
        digests = [
            self.compute_fingerprint(slice(None)),
            *(sha256(a.tobytes()).digest() for a in arrays),
        ]
        names = *self.inputs.columns, *metadata.label_names, *metadata.group_names
        return sha256(repr((digests, names, self.hints.nominal)).encode()).hexdigest()

    def compute_fingerprint(self, indices: np.ndarray | slice) -> str:
        """Return a digest of the inputs or images, labels and groups of the rows at `indices`."""
        digests = [file.digest for file in self.image_files]
        inputs = pd.DataFrame(digests) if digests else self.inputs
        rows = inputs.assign(**{"\0y": self.labels, "\0group": self.sensitive_features}).iloc[
            indices
        ]
        return sha256(pd.util.hash_pandas_object(rows, index=False).to_numpy()).hexdigest()


def extract_labels_and_groups(
    source: DatasetSource, data: DataConfig, classes: ClassEncoder = OBSERVED_CLASSES
) -> LabeledTable:
    """Identify the input columns, labels and groups of `source`, and apply the filters of `data`.

    Raises:
        UserError: If `data` names a column that `source` lacks, or a column's values are invalid.
    """
    target = _evaluate_key(source, "target", data.target or source.target)
    expression = data.sensitive or source.sensitive
    unmerged = _evaluate_key(source, "sensitive", expression)
    sensitive, is_listed, group_members = classes.merge_groups(
        source.table, expression or (), data.groups, source.name
    )
    if shared := set(target.columns) & set(sensitive.columns):
        raise UserError(f"data.target and data.sensitive are both {min(shared)!r}. Change one.")
    is_kept = is_listed
    if data.drop_incomplete:
        is_kept = (target.values.notna() & sensitive.values.notna()).to_numpy()
    subject_columns = _find_key_columns(source, "subject_id", data.subject_id)
    time_column = data.time_column and find_column(
        source.table.columns, data.time_column, f"{source.name}, data.time_column"
    )
    file_rows = _read_file_rows(source, data, is_kept, subject_columns, time_column)
    if not is_kept.all():
        source = replace(source, table=source.table[is_kept])
        target, sensitive, unmerged = (
            replace(column, values=column.values[is_kept])
            for column in (target, sensitive, unmerged)
        )
    table = source.table
    subject_ids = None if file_rows.subject_ids is None else file_rows.subject_ids[is_kept]

    labels, label_names, target_hint = _encode_target(source, data, target, classes, subject_ids)
    groups, group_names = classes.encode_sensitive(sensitive, source.name)
    weights, weight_columns = None, []
    if data.sample_weight:
        weight_columns = find_columns(table.columns, [data.sample_weight], source.name)
        weights = read_weights(table, data.sample_weight, f"{source.name}, data.sample_weight")
    baseline = read_baseline(table, data, source.name, target, labels, label_names)
    non_inputs = {
        *weight_columns,
        *baseline.score_columns,
        *baseline.decision_columns,
        *subject_columns,
        *filter(None, [time_column]),
        *target.columns,
        *_find_key_columns(source, "drop", data.drop),
        *(() if data.sensitive_as_input else sensitive.columns),
    }
    inputs = (
        table[[source.image_column]]
        if source.image_column
        else table.drop(columns=list(non_inputs))
    )
    metadata = DatasetMetadata(
        source.name,
        label_names,
        group_names,
        str(sensitive.values.name),
        sensitive.columns,
        _find_label_values(source.original, target, label_names),
        data.get_parser_options(),
        tuple(subject_columns),
        target=str(target.values.name),
        has_subjects=bool(subject_columns or data.copies),
        public_rows=resolve_public_rows(data.public_holdout, is_public_dataset=source.is_public),
        group_members=group_members,
        time_column=time_column or "",
        score_columns=baseline.score_columns,
        task=data.task,
    )
    labeled = LabeledTable(
        metadata,
        inputs,
        labels,
        groups,
        file_rows,
        _create_schema_hints(source, data, inputs.columns, target_hint),
        weights=weights,
        baseline=baseline.values,
        unmerged_groups=encode_unmerged_groups(unmerged, len(group_names)) if data.groups else None,
        incomplete_row_count=int((is_listed & ~is_kept).sum()),
        unlisted_row_count=int((~is_listed).sum()),
        skipped_row_message=source.skipped_row_message,
    )
    if source.image_column:
        from fairveil.models.vision.images import load_image_files

        labeled = replace(labeled, image_files=tuple(load_image_files(table[source.image_column])))
    return labeled if subject_columns else mark_copies(labeled, data.copies)


def _evaluate_key(
    source: DatasetSource, key: str, expression: str | Sequence[str] | None
) -> ColumnExpression:
    """Evaluate the `expression` of the required setting `data.<key>` on the table of `source`."""
    if expression is None:
        raise UserError(
            f"data.{key} is missing. Name one of {format_names(source.table.columns, 30)}."
        )
    return evaluate_expression(source.table, expression, f"{source.name}, data.{key}")


def _find_key_columns(source: DatasetSource, key: str, names: Sequence[str]) -> list[str]:
    """Return the columns of `source` that the `names` in the setting `data.<key>` refer to."""
    return find_columns(source.table.columns, names, f"{source.name}, data.{key}")


def _read_file_rows(
    source: DatasetSource,
    data: DataConfig,
    is_kept: np.ndarray,
    subject_columns: list[str],
    time_column: str | None,
) -> FileRows:
    """Read the person and the time of every row of `source`, including the filtered rows."""
    subject_ids = times = None
    if subject_columns:
        location = f"{source.name}, data.subject_id"
        subject_ids = encode_subjects(source.table[subject_columns], location, is_kept)
    if time_column:
        times = read_times(source.table[time_column], f"{source.name}, data.time_column")
    lists_all_groups = all(
        any(OTHER_VALUES in values for values in groups.values())
        for groups in list_group_mappings(data.groups)
    )
    return FileRows(
        is_kept,
        data.drop_incomplete or not lists_all_groups,
        subject_ids,
        source.pretrain_row_count,
        source.test_row_count,
        times,
    )


def _create_schema_hints(
    source: DatasetSource, data: DataConfig, input_names: pd.Index, target: TargetHint
) -> SchemaHints:
    """Combine what `source` and `data` declare of the input columns. `data` takes precedence."""
    declared = (
        *source.declared,
        *declare_columns(source.table.columns, data.bounds, data.categories, source.name),
    )
    nominal = [*_find_key_columns(source, "categorical", data.categorical), *source.nominal]
    if source.original is not None:
        nominal += list_categorical_columns(source.original)
    return SchemaHints(
        tuple({column.name: column for column in declared if column.name in input_names}.values()),
        tuple(name for name in input_names if name in nominal or is_code_name(name)),
        data.segments,
        target,
    )


def _encode_target(
    source: DatasetSource,
    data: DataConfig,
    target: ColumnExpression,
    classes: ClassEncoder,
    subject_ids: np.ndarray | None,
) -> tuple[np.ndarray, tuple[str, ...], TargetHint]:
    """Return each row's class index or amount, the classes' names, and the kind of target."""
    if data.task == "binary":
        default_positive = source.positive if target.values.name == source.target else None
        positive = default_positive if data.positive is None else data.positive
        return *classes.encode_target(target, positive, source.name, subject_ids), BINARY_TARGET
    if data.task == "multiclass":
        labels, names = classes.encode_multiclass_target(target, source.name, subject_ids)
        return labels, names, MulticlassTarget(names)
    if source.image_column:
        raise UserError("data.task is regression, and a model of images predicts only classes.")
    amounts, name = read_target_amounts(target, source.table, source.name), target.columns[0]
    declared = {normalize_label(column): bounds for column, bounds in data.bounds.items()}
    return amounts, (), declare_amount(name, declared.get(normalize_label(name)), "data.bounds")


def mark_copies(table: LabeledTable, copies: bool | None) -> LabeledTable:
    """Return `table` with the copies of each record or image marked as one person.

    `copies` is `data.copies`: True marks all equal rows, False marks none, and None marks those
    that chance does not explain. Columns that number the rows are not compared.
    """
    if copies is False or not len(table):
        return table
    record_ids: np.ndarray | None
    if table.image_files:
        record_ids = identify_equal_rows([pd.Series([file.digest for file in table.image_files])])
    else:
        record_ids = detect_copies(
            table.inputs,
            [table.sensitive_features, table.labels],
            counts_all_equal_rows=bool(copies),
        )
    is_inferred = copies is None and table.metadata.public_rows != "all"
    if record_ids is None or (copies is None and len(set(record_ids)) == len(table)):
        return table
    return replace(table, copies=CopyDetection(record_ids, is_inferred))


def generalize_negative_label(table: LabeledTable, data: DataConfig) -> LabeledTable:
    """Rename the negative label so that it does not reveal whether anyone has a third label."""
    if not isinstance(data.positive, tuple):
        return table
    metadata = table.metadata
    names = f"not {metadata.label_names[1]}", metadata.label_names[1]
    values = metadata.label_values and (names[0], metadata.label_values[1])
    return replace(table, metadata=replace(metadata, label_names=names, label_values=values))


def _find_label_values(
    original: pd.DataFrame | None, target: ColumnExpression, label_names: tuple[str, ...]
) -> tuple[Label, ...] | None:
    """Return each of `label_names` as the most common value that spells it in `original`."""
    if original is None or target.satisfied_label or not label_names:
        return None
    rarest_first = original.rename(columns=str)[target.columns[0]].value_counts().index[::-1]
    values = {normalize_label(v): v for v in rarest_first.tolist() if isinstance(v, Label)}
    return tuple(values.get(normalize_label(name), name) for name in label_names)


def load_labeled_table(
    data: DataConfig,
    plugins: PluginLoader | None = None,
    frames: Mapping[str, pd.DataFrame] | None = None,
) -> LabeledTable:
    """Load a `data` section that names plaintext rows. The arguments are those of `load_source`."""
    return extract_labels_and_groups(load_source(data, plugins, frames), data)
