"""What the key holder publishes beside the public key, so that all owners encode rows alike."""

from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel, model_validator

from fairveil.core.errors import UserError
from fairveil.core.parsing.options import FORMAT_2_OPTIONS, ParserOptions
from fairveil.core.parsing.percentages import ColumnSetting, list_schema_settings
from fairveil.core.parsing.values import count_labels, normalize_label
from fairveil.core.settings import Label, Labels
from fairveil.models.config import SegmentCount
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.encrypted.config import MAX_FEATURE_COUNT
from fairveil.models.goals import Task
from fairveil.models.preprocessing.fitting import fit_schema
from fairveil.models.preprocessing.knots import add_even_knots
from fairveil.models.preprocessing.schema import CategoricalColumn, Schema, declare_columns
from fairveil.models.privacy.budget import ExactBudget
from fairveil.tasks.config import DataConfig, Groups, format_label
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.io.column_settings import (
    list_group_settings,
    list_input_settings,
    list_thresholds,
)
from fairveil.tasks.multiparty.image_encoder import ImageEncoderSpec, export_image_encoder
from fairveil.tasks.splits.roles import encode_known_classes, evaluate_expression
from fairveil.tasks.splits.table import extract_labels_and_groups

MAX_EVEN_SEGMENT_COUNT, MAX_EVEN_KNOT_COUNT = 4, 24  # by default, with declared bounds


class PublicSchema(BaseModel, frozen=True, extra="forbid"):
    """The columns, labels and groups that all parties agree on. It is a key file's header."""

    inputs: Schema
    target: str
    labels: tuple[str, ...]  # the negative one, then the positive one
    sensitive: str
    groups: tuple[str, ...]
    encoder: ImageEncoderSpec | None = None  # set if the rows are images
    # The values of each label and group, if any has several.
    label_members: dict[str, Labels] = {}
    group_members: dict[str, Labels] = {}
    parser_options: ParserOptions = FORMAT_2_OPTIONS  # `percent` and `duration`, from format 3

    @property
    def input_columns(self) -> list[str]:
        return [self.encoder.column] if self.encoder else self.inputs.column_names

    def list_settings(self) -> list[ColumnSetting]:
        """Return what the reader must check against an owner's column of percentages."""
        categories = {
            c.name: c.categories for c in self.inputs.columns if isinstance(c, CategoricalColumn)
        }
        return [
            *list_input_settings(self.inputs, "the key's `bounds`"),
            *list_schema_settings({}, categories),
            *list_thresholds(self.target, self.sensitive),
            *list_group_settings(self.sensitive, self.group_members),
        ]

    def encode_labels(self, table: pd.DataFrame, source: str) -> np.ndarray:
        """Return each row's index in `labels`, or raise `UserError` if its label is unknown."""
        target = evaluate_expression(table, self.target, source)
        return encode_known_classes(target, self.labels, source, self.label_members)

    def encode_groups(self, table: pd.DataFrame, source: str) -> np.ndarray:
        """Return each row's index in `groups`, or raise `UserError` if its group is unknown."""
        sensitive = evaluate_expression(table, self.sensitive, source)
        hint = "Correct or remove the row. For `encrypt`, --groups lists those to keep."
        return encode_known_classes(sensitive, self.groups, source, self.group_members, hint)

    def encode_labels_and_groups(
        self, table: pd.DataFrame, source: str
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.encode_labels(table, source), self.encode_groups(table, source)


class SchemaFile(ParserOptions):
    """The YAML file of `fairveil keys`. What it does not declare comes from the table `like`."""

    target: str
    positive: Label
    negative: Labels = ()
    sensitive: str
    groups: Groups = {}
    bounds: dict[str, tuple[float, ...]] = {}
    segments: SegmentCount | None = None
    categories: dict[str, tuple[Label, ...]] = {}
    like: Path | None = None
    bottleneck: Path | None = None
    drop: tuple[str, ...] = ()
    task: Task = "binary"

    @model_validator(mode="before")
    @classmethod
    def _validate_task(cls, values: object) -> object:
        """Refuse another task first, since such a file also lacks `positive`."""
        if isinstance(values, dict) and (task := values.get("task", "binary")) != "binary":
            raise ValueError(
                f"owners' encrypted rows have two labels, so `task` cannot be {task}. Define two "
                "labels with `positive` and `negative`, or run a study on one table that you hold"
            )
        return values


def build_public_schema(file: SchemaFile) -> tuple[PublicSchema, bytes]:
    """Return the schema that `file` describes, and its image encoder's weights, if any.

    Raises:
        UserError: If `file` is incomplete or inconsistent, or gives too many features.
    """
    if file.bottleneck and (file.like or file.bounds or file.categories):
        raise UserError(
            "`bottleneck` reads images alone. Remove `like`, `bounds` and `categories`."
        )
    encoder, weights, percent = None, b"", file.percent
    negatives, groups = file.negative, tuple(file.groups)
    labels: tuple[str, ...] = " or ".join(map(format_label, negatives)), format_label(file.positive)
    if file.like:
        data = DataConfig(
            path=file.like, **file.model_dump(exclude={"like", "negative", "bottleneck"})
        )
        table = extract_labels_and_groups(source := load_source(data), data)
        percent = percent or source.inferred.get("percent")
        forms = count_labels(evaluate_expression(source.table, file.target, source.name).values)
        negatives = tuple(sorted(set(forms) - {normalize_label(file.positive)}))
        budget = ExactBudget(len(table))
        inputs = fit_schema(table.inputs, table.labels, table.hints, budget, table.subject_ids)
        labels, groups = table.metadata.label_names, groups or table.metadata.group_names
    elif not file.negative:
        raise UserError("give `negative` and `groups`, or a table of your own under `like`.")
    elif file.bottleneck:
        encoder, inputs, weights = export_image_encoder(file.bottleneck)
    else:
        names = [*file.bounds, *file.categories]
        count = file.segments or min(
            MAX_EVEN_SEGMENT_COUNT, 1 + MAX_EVEN_KNOT_COUNT // max(1, len(file.bounds))
        )
        columns = declare_columns(names, file.bounds, file.categories, "the schema")
        inputs = Schema(columns=tuple(add_even_knots(column, count) for column in columns))
    for key, values in [("positive and negative", labels), ("groups", groups)]:
        if not 2 <= len(set(map(normalize_label, values))) == len(values) <= MAX_GROUP_COUNT:
            raise UserError(f"{key}: name 2 to {MAX_GROUP_COUNT} values that differ.")
    if normalize_label(file.target) in map(normalize_label, inputs.column_names):
        raise UserError(f"the target {file.target!r} cannot be an input too. Remove it there.")
    if inputs.feature_count > MAX_FEATURE_COUNT:
        raise UserError(
            f"the columns give {inputs.feature_count} features, and the encrypted head takes "
            f"{MAX_FEATURE_COUNT}. Change `bounds`, `categories` or `drop`."
        )
    is_merged = any(
        [*map(format_label, members)] != [name] for name, members in file.groups.items()
    )
    schema = PublicSchema(
        inputs=inputs,
        target=file.target,
        labels=labels,
        sensitive=file.sensitive,
        groups=groups,
        encoder=encoder,
        label_members={labels[0]: negatives, labels[1]: (labels[1],)} if len(negatives) > 1 else {},
        group_members=file.groups if is_merged else {},
        parser_options=ParserOptions(percent=percent, duration=file.duration),
    )
    return schema, weights
