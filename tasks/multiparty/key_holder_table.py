"""The key holder's plaintext holdout, which scores the models that owners' rows train."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fairveil.core.parsing.columns import select_columns
from fairveil.core.parsing.options import ParserOptions
from fairveil.models.disclosure import DisclosurePolicy, resolve_public_rows
from fairveil.models.preprocessing.schema import SchemaHints
from fairveil.tasks.config import DataConfig
from fairveil.tasks.io.tables import read_table_file, resolve_image_paths
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.public_schema import PublicSchema
from fairveil.tasks.splits.encoded import DatasetSplits, encode_splits
from fairveil.tasks.splits.file_rows import FileRows
from fairveil.tasks.splits.partition import Partition, assign_rows, validate_group_sizes
from fairveil.tasks.splits.table import DatasetMetadata, LabeledTable, mark_copies

if TYPE_CHECKING:
    from fairveil.tasks.splits.images import FeatureExtractor


def load_holdout(schema: PublicSchema, data: DataConfig) -> LabeledTable:
    """Read `data.holdout` by `schema`. If it is not set, return a table without rows."""
    columns, path, source = schema.input_columns, data.holdout, str(data.holdout)
    required = list(dict.fromkeys([schema.target, schema.sensitive, *columns]))
    table, skipped_row_message = pd.DataFrame(columns=required, dtype=str), ""
    if path:
        file = read_table_file(
            path,
            data,
            expected=required,
            defaults=schema.parser_options,
            settings=schema.list_settings(),
        )
        table, skipped_row_message = file.convert_categories(), file.describe_skipped_row(source)
    inputs = pd.DataFrame(dict(zip(columns, select_columns(table, columns, source), strict=True)))
    metadata = DatasetMetadata(
        source,
        schema.labels,
        schema.groups,
        schema.sensitive,
        parser_options=ParserOptions(
            percent=data.percent or schema.parser_options.percent,
            duration=data.duration or schema.parser_options.duration,
        ),
        target=schema.target,
        public_rows=resolve_public_rows(data.public_holdout, is_public_dataset=False),
    )
    holdout = LabeledTable(
        metadata,
        inputs,
        *schema.encode_labels_and_groups(table, source),
        FileRows(np.ones(len(table), bool)),
        SchemaHints(schema.inputs.columns),
        skipped_row_message=skipped_row_message,
    )
    if schema.encoder and path:
        from fairveil.models.vision.images import load_image_files

        holdout = replace(
            holdout,
            image_files=tuple(load_image_files(resolve_image_paths(inputs[columns[0]], path))),
        )
    return mark_copies(holdout, data.copies)


def partition_holdout(
    holdout: LabeledTable, data: DataConfig, seed: int, policy: DisclosurePolicy
) -> Partition:
    """Split `holdout` in the ratio of `data.validation_share` to `data.test_share`."""
    order = np.random.default_rng(seed).permutation(len(holdout))
    fraction = data.validation_share / (data.validation_share + data.test_share)
    validation, test = np.split(order, [max(1, round(fraction * len(order)))])
    people = order[:0], validation, test, order[:0]
    partition = assign_rows(holdout, people, seed, policy)
    if data.holdout:
        validate_group_sizes(holdout, partition.test, "test")
    return partition


def encode_holdout(
    holdout: LabeledTable,
    partition: Partition,
    data: DataConfig,
    public_bundle: PublicKeyBundle,
    extract: "FeatureExtractor",
) -> DatasetSplits:
    """Encode `holdout` as the owners encode their rows: by the key's schema or image encoder."""
    if not (encoder := public_bundle.image_encoder):
        return encode_splits(holdout, partition, public_bundle.schema.inputs)
    from fairveil.models.vision.network import load_described_backbone
    from fairveil.tasks.splits.images import apply_bottleneck, extract_image_splits

    backbone = load_described_backbone(encoder.state.description)
    return apply_bottleneck(
        extract_image_splits(holdout, partition, data, backbone, extract), encoder.network
    )
