"""Training a backbone's last layers and the new ones: one loop for both architectures."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairveil.core.errors import UserError
from fairveil.models.fairness.criteria import build_comparisons
from fairveil.models.fairness.divergences import compute_group_divergence, normalize_scale
from fairveil.models.target import BINARY_TARGET, Target
from fairveil.models.vision.backbone import Backbone
from fairveil.models.vision.config import FinetuneConfig
from fairveil.models.vision.network import FeatureStore, ImageNetwork

# Each optimizer, and its learning rate for the new layers where none is set.
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], float]] = {
    "adam": (torch.optim.Adam, 5e-4),
    "adadelta": (torch.optim.Adadelta, 1.0),
    "sgd": (torch.optim.SGD, 1e-2),
}
CALIBRATION_SIZE = 512
RIDGE = 1e-3
GPU_FEATURE_FRACTION = 0.2  # of the free memory, since up to four trials share a GPU
PRETRAINED_RATE_SCALE = 0.3  # the pretrained layers' learning rate, over the new layers'
RECONSTRUCTION_WEIGHT = 0.1  # of the variance that a bottleneck loses of the pooled map
# Behind a bottleneck the classifier learns this much faster, or the sigmoids saturate instead.
BOTTLENECK_RATE_SCALE = 10


@dataclass(frozen=True)
class EpochMetrics:
    loss: float  # the mean cross-entropy
    penalty: float  # the mean fairness term


def train_image_network(
    backbone: Backbone,
    features: FeatureStore,
    labels: Tensor,
    sensitive_features: Tensor,
    config: FinetuneConfig,
    *,
    target: Target = BINARY_TARGET,
    bottleneck: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    on_epoch: Callable[[EpochMetrics], None] | None = None,
) -> ImageNetwork:
    """Minimize cross-entropy + λ · unfairness (Eq. 4). Labels and groups are indices from 0.

    `penalty: literal` follows Franco et al. exactly: features as the backbone scales them, a
    constant learning rate and λ, no reconstruction, and the divergence of the raw representation.
    """
    if not len(features) == len(labels) == len(sensitive_features) > 1:
        raise UserError("Fine-tuning needs two or more images, each with a label and a group.")
    generator = torch.Generator().manual_seed(seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = ImageNetwork(
            backbone, config.pooling, bottleneck, class_count=target.class_count
        ).to(device)
    if not config.is_literal:
        sample = torch.randperm(len(features), generator=generator)[:CALIBRATION_SIZE]
        network.calibrate(features, sample)

    features, labels = (
        _move_if_fitting(features, torch.device(device)),
        labels.to(device, torch.long),
    )
    store_device = getattr(features, "device", "cpu")
    stratum_ids = target.get_stratum_ids(labels, sensitive_features.to(labels))
    comparisons = build_comparisons(
        config.fairness, int(sensitive_features.max()) + 1, target.class_count
    )
    # Batches of nearly equal size, since a few rows left over would say nothing about the groups.
    batch_count = 1 if config.batch_size == "full" else math.ceil(len(features) / config.batch_size)
    step_count = batch_count * config.epochs
    optimizer, schedule = _create_optimizer(network, config, step_count)

    for epoch in range(1, config.epochs + 1):
        totals = torch.zeros(2, device=device)
        order = torch.randperm(len(features), generator=generator)
        batches = zip(
            *(order.to(d).tensor_split(batch_count) for d in (store_device, device)), strict=True
        )
        for store_indices, indices in batches:
            pooled = network.pool(network.compute_feature_map(features[store_indices]))
            representation = network.bottleneck(pooled)
            outputs = network.classifier(representation)
            loss = torch.nn.functional.cross_entropy(outputs, labels[indices])
            penalty = _compute_penalty(
                representation, outputs, stratum_ids[indices], comparisons, config
            )
            objective = (
                loss + _get_fairness_weight(config, schedule.last_epoch / step_count) * penalty
            )
            if bottleneck is not None and not config.is_literal:
                objective += RECONSTRUCTION_WEIGHT * _compute_unexplained_variance(
                    pooled.detach(), representation
                )
            optimizer.zero_grad()
            objective.backward()
            optimizer.step()
            schedule.step()
            totals += torch.stack([loss, penalty]).detach()
        if not totals.isfinite().all():
            raise UserError(
                f"Fine-tuning diverged in epoch {epoch}. "
                "Lower the learning rate or the fairness weight."
            )
        if on_epoch is not None:
            on_epoch(EpochMetrics(*(totals / batch_count).tolist()))
    return network


def _move_if_fitting(features: FeatureStore, device: torch.device) -> FeatureStore:
    """Read all the features onto a GPU that has room for them, so that no step reads the disk."""
    if device.type != "cuda":
        return features
    first = features[torch.arange(1)]
    if first.nbytes * len(features) > GPU_FEATURE_FRACTION * torch.cuda.mem_get_info(device)[0]:
        return features
    moved = first.new_empty(len(features), *first.shape[1:], device=device)
    for indices in torch.arange(len(features)).split(CALIBRATION_SIZE):
        moved[indices] = features[indices].to(device)
    return moved


def _get_fairness_weight(config: FinetuneConfig, progress: float) -> float:
    """Raise λ over the first half of training, since an untrained classifier's gap is noise."""
    return config.fairness_weight * (1.0 if config.is_literal else min(1.0, 2 * progress))


def _compute_unexplained_variance(pooled: Tensor, bottleneck: Tensor) -> Tensor:
    """Return the fraction of the pooled map's variance that the bottleneck does not predict.

    On the label alone every unit of the bottleneck learns the same score, and a later head could
    then be fair only by ignoring it.
    """
    target, source = normalize_scale(pooled), bottleneck - bottleneck.mean(dim=0)
    ridge = RIDGE * len(source) * torch.eye(source.shape[1], device=source.device)
    products = source.T @ target
    explained = products * torch.linalg.solve_ex(source.T @ source + ridge, products).result
    return 1 - explained.sum() / len(source)


def _compute_penalty(
    representation: Tensor,
    outputs: Tensor,
    stratum_ids: Tensor,
    comparisons: np.ndarray,
    config: FinetuneConfig,
) -> Tensor:
    """Compute the fairness term.

    A raw divergence falls to nothing when the representation shrinks and the classifier grows to
    match, so the representation is measured at unit scale. It could still shrink along the one
    direction that the classifier reads, so the classifier's scores are measured in the same way.
    """
    if config.is_literal:
        return compute_group_divergence(config.divergence, representation, stratum_ids, comparisons)
    scores = outputs.softmax(dim=1)
    views = (representation, scores[:, 1:] if scores.shape[1] == 2 else scores)
    representation_term, score_term = (
        compute_group_divergence(config.divergence, normalize_scale(view), stratum_ids, comparisons)
        for view in views
    )
    return representation_term + score_term


def _create_optimizer(
    network: ImageNetwork, config: FinetuneConfig, step_count: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    """Create the optimizer, whose rate falls linearly to zero unless training is literal."""
    build, default_rate = OPTIMIZERS[config.optimizer]
    rate = config.learning_rate or default_rate
    scales = {
        network.trainable_layers: PRETRAINED_RATE_SCALE,
        network.bottleneck: 1,
        network.classifier: BOTTLENECK_RATE_SCALE if len(network.bottleneck) else 1,
    }
    optimizer = build(
        {"params": layers.parameters(), "lr": rate if config.is_literal else rate * scale}
        for layers, scale in scales.items()
    )
    last_factor = 1.0 if config.is_literal else 0.0
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, last_factor, step_count)
