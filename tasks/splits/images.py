"""Encode images: as the frozen layers' cached outputs, or through a pretrained bottleneck."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.columns import select_columns
from fairveil.core.parsing.values import normalize_label, normalize_labels
from fairveil.core.system.devices import use_all_cores
from fairveil.models.preprocessing.schema import Schema, declare_numeric
from fairveil.models.vision.backbone import Backbone, BackboneSpec, load_backbone
from fairveil.models.vision.config import BackboneConfig, FinetuneConfig, ImageConfig
from fairveil.models.vision.feature_cache import CachedFeatures, open_cache
from fairveil.models.vision.images import load_image_files
from fairveil.models.vision.network import BOTTLENECK_SIZE, ImageNetwork
from fairveil.models.vision.training import train_image_network
from fairveil.tasks.config import DataConfig
from fairveil.tasks.io.tables import read_table, resolve_image_paths
from fairveil.tasks.splits.encoded import DatasetSplits, ImageSplits, create_splits
from fairveil.tasks.splits.partition import Partition
from fairveil.tasks.splits.table import LabeledTable

# A function that computes the missing entries of the caches that it is given.
FeatureExtractor = Callable[[list[CachedFeatures]], None]


def load_configured_backbone(config: BackboneConfig) -> Backbone:
    try:
        return load_backbone(BackboneSpec.from_config(config))
    except UserError as error:
        raise UserError(f"method.backbone: {error}") from None


def create_image_schema(table: LabeledTable) -> Schema:
    """Return the schema of a table of images, which has classes and no columns."""
    return Schema.model_validate({"columns": (), "target": table.hints.target})


def extract_image_splits(
    table: LabeledTable,
    partition: Partition,
    data: DataConfig,
    backbone: Backbone,
    extract: FeatureExtractor,
) -> DatasetSplits:
    """Create splits whose features are the outputs of the backbone's frozen layers."""
    cache, column = open_cache(backbone, table.image_files), str(table.inputs.columns[0])
    splits = create_splits(table, partition, create_image_schema(table), cache)
    attention = splits.test.features, splits.test.sensitive_features
    if data.attention_path:
        attention = _load_attention_images(table, data, backbone)
    used = np.concatenate(partition.parts)
    extract([cache.select(used), attention[0]] if data.attention_path else [cache.select(used)])
    return replace(splits, images=ImageSplits(column, splits.test.features, *attention))


def pretrain_bottleneck(
    table: LabeledTable,
    partition: Partition,
    config: ImageConfig,
    seed: int,
    device: str,
) -> ImageNetwork:
    """Train the bottleneck in plaintext, on the images in `partition.pretrain`.

    The frozen layers' outputs for those images must already be cached.
    """
    backbone, indices = load_configured_backbone(config), partition.pretrain
    training = FinetuneConfig(
        fairness_weight=0,
        pooling=config.pooling,
        epochs=config.pretrain_epochs,
        batch_size=config.pretrain_batch_size,
        optimizer=config.pretrain_optimizer,
        penalty="literal" if config.pretrain_literal else "weighted",
    )
    with use_all_cores():  # no trial is running yet
        return train_image_network(
            backbone,
            open_cache(backbone, table.image_files).select(indices),
            torch.tensor(table.labels[indices]),
            torch.tensor(table.sensitive_features[indices]),
            training,
            target=create_image_schema(table).target,
            bottleneck=BOTTLENECK_SIZE,
            seed=seed,
            device=device,
        )


def apply_bottleneck(splits: DatasetSplits, network: ImageNetwork) -> DatasetSplits:
    """Replace the cached features of `splits` by the bottleneck's outputs."""
    assert splits.images
    size = network.description["bottleneck"]
    train, validation, test = (
        replace(
            part,
            features=network.compute_representations(part.features).numpy()
            if len(part)
            else np.zeros((0, size), np.float32),
        )
        for part in (splits.train, splits.validation, splits.test)
    )
    return replace(
        splits,
        train=train,
        validation=validation,
        test=test,
        schema=Schema(
            columns=tuple(declare_numeric(f"bottleneck {n}", 0, 1) for n in range(size)),
            target=splits.schema.target,
        ),
        images=replace(splits.images, network=network.get_state()),
    )


def _load_attention_images(
    table: LabeledTable, data: DataConfig, backbone: Backbone
) -> tuple[CachedFeatures, np.ndarray]:
    assert data.attention_path
    metadata, source = table.metadata, str(data.attention_path)
    names = str(table.inputs.columns[0]), metadata.sensitive
    paths, groups = select_columns(read_table(data.attention_path, expected=names), names, source)
    indices = normalize_labels(groups).map(
        {normalize_label(name): n for n, name in enumerate(metadata.group_names)}
    )
    if indices.isna().any():
        raise UserError(
            f"{source}: every {groups.name!r} must be one of {format_names(metadata.group_names)}."
        )
    files = load_image_files(resolve_image_paths(paths, data.attention_path))
    return open_cache(backbone, files), indices.to_numpy(int)
