"""LAFTR (Madras et al., 2018), with differential privacy after Eponeshnikov et al. (2023).

All gradients of the `Game` come from one pass over one batch. Under privacy that batch is a Poisson
sample, each row is clipped once for the learner and once for the adversary, and all the sums are
released together as one Gaussian mechanism. Training reads nothing else of the rows but their
scaling. Only the pass runs on the device: the noise and the updates are computed on the CPU.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self, cast

import numpy as np
import torch
from torch import nn

from fairveil.core.errors import UserError
from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.config import LAFTRConfig, parse_architecture
from fairveil.models.laftr.cpu import FusedBackend
from fairveil.models.laftr.cuda import TorchBackend
from fairveil.models.laftr.decision_adversary import (
    Adversary,
    AmountAdversary,
    ClassAdversary,
    DecisionAdversary,
)
from fairveil.models.laftr.game import (
    AMOUNT_STD,
    NORM_MARGIN,
    Game,
    GameSums,
    GradientBackend,
    Networks,
    Objective,
    SparseFeatures,
)
from fairveil.models.laftr.optimizers import Optimizer
from fairveil.models.laftr.overflow import OverflowGuard
from fairveil.models.laftr.scaling import SCALING_FRACTION, scale_features
from fairveil.models.nn.mlp import build_mlp
from fairveil.models.nn.network import Network, create_linear
from fairveil.models.privacy.budget import Budget, PrivacyBudget
from fairveil.models.privacy.row_sums import ExactSums, PrivateRowSums, RowSums
from fairveil.models.target import AmountTarget, MulticlassTarget, Target

# What a row adds to the decision counts in the joint release, as a fraction of `clip`.
_COUNT_WEIGHT = 0.2
_MAX_FEATURE = 1e6
# Clipping damps the largest errors, so the logits grow too large by about this value divided by
# `clip`.
_OVERCONFIDENCE = 1.2


@dataclass(frozen=True)
class LAFTRMechanisms:
    """The releases of DP-SGD, and the sampling rate that they were reserved for."""

    scaling: RowSums
    gradients: PrivateRowSums
    sample_rate: float

    @classmethod
    def from_budget(cls, budget: Budget, config: LAFTRConfig, fit_count: int = 1) -> Self | None:
        """Reserve the rest of `budget` for `fit_count` trainers, or return None if it is exact.

        A non-private adversary invalidates the guarantee: one row moves its weights without bound,
        and through them every other row's gradient.
        """
        if not isinstance(budget, PrivacyBudget):
            return None
        if not config.private_adversary:
            budget.invalidate_guarantee()
        schedule = config.get_schedule(budget.row_count)
        return cls(
            budget.reserve(fraction=SCALING_FRACTION, steps=fit_count),
            budget.reserve(sample_rate=schedule.sample_rate, steps=fit_count * schedule.step_count),
            schedule.sample_rate,
        )


class LAFTRTrainer:
    """The training loop of one LAFTR fit.

    With `mechanisms`, the weights after every step are within the budget that those came from,
    provided that the number of groups and the encoding are public or within that budget too.

    Args:
        train: The training rows.
        config: The hyperparameters, which must be resolved.
        seed: The seed of the initial weights, and of the batches of a non-private fit.
        mechanisms: The reserved releases of DP-SGD, or None to train without privacy.
        device: The PyTorch device that computes the gradients.
        ramps: The basis to train in, from `Schema.build_ramp_basis`.
        threshold: The probability at which fairness must hold.
        is_sparse: Whether most features are zero. It changes only the speed.
    """

    def __init__(
        self,
        train: EncodedDataset,
        config: LAFTRConfig,
        seed: int = 0,
        mechanisms: LAFTRMechanisms | None = None,
        device: str = "cpu",
        ramps: np.ndarray | None = None,
        threshold: float = 0.5,
        *,
        is_sparse: bool = False,
    ) -> None:
        _validate_dataset(train)
        self.config, self.mechanisms = config, mechanisms
        self._has_remote_rows = bool(train.remote_row_count)
        self.schedule = config.get_schedule(train.public_row_count)
        if mechanisms and mechanisms.sample_rate != self.schedule.sample_rate:
            raise ValueError("the mechanisms were reserved for another batch size or row count")
        row_count = mechanisms.gradients.row_count if mechanisms else len(train)
        self._expected_batch_size = row_count * self.schedule.sample_rate
        objective = _create_objective(config, train.target, is_private=bool(mechanisms))
        self.temperature = 1.0
        if mechanisms and not objective.predicts_amount:
            self.temperature += _OVERCONFIDENCE / max(config.clip, 0.5)
        self._threshold = self.temperature * math.log(threshold / (1 - threshold))
        self._generator = torch.Generator().manual_seed(seed)
        self.scaling, features = scale_features(
            train.features, mechanisms.scaling if mechanisms else ExactSums(len(train)), ramps
        )
        networks = _build_networks(config, train, objective, self._generator)
        weights = np.ones(len(train)) if train.weights is None else train.unit_weights
        self.game = Game(
            features,
            standardize_labels(train),
            np.array(train.sensitive_features, np.int64),
            np.array(weights, np.float32),
            train.group_count,
            networks,
            _flatten_parameters(networks),
            objective,
            SparseFeatures(train.features, self.scaling.build_affine_matrix())
            if is_sparse
            else None,
            train.target,
        )
        self._overflow_guard = OverflowGuard(self.game)
        self._learner_size = sum(
            p.numel() for network in networks[:3] for p in network.parameters()
        )
        self.backend: GradientBackend = (
            FusedBackend(self.game)
            if device == "cpu"
            else TorchBackend(self.game, device, self._expected_batch_size)
        )
        self.decision_adversary = self._create_decision_adversary()

    def train_epochs(self) -> Iterator[int]:
        """Train, and yield each epoch's number as it ends.

        Raises:
            UserError: If training diverges.
        """
        config, schedule = self.config, self.schedule
        rates = config.learning_rate, config.adversary_learning_rate
        decays = config.weight_decay, config.adversary_weight_decay
        optimizers = [
            Optimizer(config.optimizer, parameters, momentum=config.momentum, weight_decay=decay)
            for parameters, decay in zip(
                self.split_players(self.game.parameters), decays, strict=True
            )
        ]
        warmup_step_count = max(1, config.warmup * schedule.step_count)
        for step, batch in enumerate(islice(self.iterate_batches(), schedule.step_count)):
            warmup_factor = min(1, (step + 1) / warmup_step_count)
            sums = self.compute_gradients(
                batch, fairness_weight=warmup_factor * config.fairness_weight
            )
            gradients = self.split_players(sums.gradient / self._expected_batch_size)
            rate_scale = (1 - step / schedule.step_count) ** config.decay_power
            for optimizer, gradient, rate in zip(optimizers, gradients, rates, strict=True):
                # −CE is unbounded below, and Adam does not recover from the resulting spikes.
                if config.batch_clip and not self.mechanisms:
                    gradient *= min(1, config.batch_clip / (np.linalg.norm(gradient) + NORM_MARGIN))
                optimizer.step(gradient, rate_scale * rate)
            if (step + 1) % schedule.steps_per_epoch == 0:
                if not np.isfinite(self.game.parameters[: self._learner_size]).all():
                    raise UserError(
                        f"training diverged. Lower learning_rate, which is {rates[0]:g}."
                    )
                yield (step + 1) // schedule.steps_per_epoch

    def iterate_batches(self) -> Iterator[np.ndarray]:
        """Yield batches of row indices without end.

        They are secret Poisson samples under privacy, and otherwise parts of seeded shuffles.
        """
        row_count = len(self.game.labels)
        while True:
            if self.mechanisms:
                yield self.mechanisms.gradients.sample_rows(row_count)
            else:
                shuffled = torch.randperm(row_count, generator=self._generator).numpy()
                # Rows in ascending order are faster to read.
                yield from map(np.sort, np.array_split(shuffled, self.schedule.steps_per_epoch))

    def compute_gradients(self, batch: np.ndarray, *, fairness_weight: float) -> GameSums:
        """Return the sums over `batch`, and update the decision adversary with their counts.

        Under privacy every sum is noised before it is used, even that of an empty batch.
        """
        adversary = self.decision_adversary
        if self._has_remote_rows:  # the other sites' sums can then steer the weights anywhere
            self._overflow_guard.validate(fairness_weight + np.abs(adversary.penalties).max())
        sums = self.backend.compute_sums(
            batch, fairness_weight, adversary.penalties, adversary.threshold
        )
        sums = GameSums(
            sums.gradient, np.ascontiguousarray(adversary.summarize_counts(sums.counts))
        )
        noise_std = self._release_sums(sums, self.mechanisms.gradients) if self.mechanisms else 0.0
        adversary.step(sums.counts, noise_std=noise_std)
        return sums

    def split_players(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split the parameters or their gradient into views for the learner and the adversary."""
        return values[: self._learner_size], values[self._learner_size :]

    @torch.no_grad()
    def predict_decisions(self, features: np.ndarray) -> np.ndarray:
        """Return the current weights' decisions on unscaled `features`, in single precision.

        For an amount it returns the scores, as an `EpochListener` expects.
        """
        first, *others = *self.game.networks.encoder, *self.game.networks.classifier
        weight, bias = self.scaling.fold_into(cast(nn.Linear, first))
        x = nn.functional.linear(torch.tensor(features, dtype=torch.float32), weight, bias)
        for layer in others:
            x = layer(x)
        if isinstance(target := self.game.target, AmountTarget):
            scores = target.label_mean + target.label_std / AMOUNT_STD * x[:, 0].double()
            return scores.clamp(0, 1).numpy()
        return (x.argmax(1) if target.score_shape else x[:, 0] > self._threshold).numpy()

    def export_network(self) -> Network:
        """Return a copy of the encoder and the classifier that reads unscaled features."""
        network = Network(*copy.deepcopy(self.game.networks[:2]))
        first = cast(nn.Linear, network.encoder[0])
        first.weight.data, first.bias.data = self.scaling.fold_into(first)
        last = cast(nn.Linear, network.classifier[-1])
        for parameter in last.parameters():
            parameter.div_(self.temperature)
        if isinstance(target := self.game.target, AmountTarget):
            slopes = torch.tensor([-1, 1]).double() * target.label_std / AMOUNT_STD
            means = slopes.new_tensor([1 - target.label_mean, target.label_mean])
            network.classifier[-1] = create_linear(
                slopes[:, None] * last.weight, slopes * last.bias + means
            ).requires_grad_(False)
        return network

    def _create_decision_adversary(self) -> Adversary:
        config, target, group_count = self.config, self.game.target, self.game.group_count
        strength = config.fairness_weight * config.decision_weight
        step_size = min(0.15, 50 / self.schedule.step_count)
        if isinstance(target, AmountTarget):
            return AmountAdversary(group_count, strength=strength, step_size=step_size)
        if isinstance(target, MulticlassTarget):
            return ClassAdversary(
                config.fairness,
                group_count,
                target.class_count,
                strength=strength,
                step_size=step_size,
            )
        return DecisionAdversary(
            config.fairness,
            group_count,
            strength=strength,
            step_size=step_size,
            threshold=self._threshold,
            selection_rate=config.selection_rate,
        )

    def _release_sums(self, game_sums: GameSums, sums: RowSums) -> float:
        """Add noise to `game_sums` in place, as one release from `sums`.

        Returns the standard deviation of the noise in the counts.
        """
        clips = self.game.objective.learner_clip, self.game.objective.adversary_clip
        parts = [
            part
            for part in zip(self.split_players(game_sums.gradient), clips, strict=True)
            if part[1]
        ]
        # Without a decision adversary the counts are erased, and take none of the budget.
        counts, count_weight = (
            game_sums.counts.reshape(-1, copy=False),
            _COUNT_WEIGHT * self.config.clip,
        )
        counts *= count_weight if self.decision_adversary.strength else 0
        if self.decision_adversary.strength:
            parts.append((counts, count_weight))
        totals, bounds = zip(*parts, strict=True)
        sensitivity = math.hypot(*bounds)
        noised = sums.release(np.concatenate(totals), sensitivity=sensitivity)
        for total in totals:
            total[:], noised = noised[: len(total)], noised[len(total) :]
        counts /= count_weight
        return sums.noise_multiplier * sensitivity / count_weight


def standardize_labels(rows: EncodedDataset) -> np.ndarray:
    """Return the labels of `rows` in the form of `Game.labels`."""
    labels, target = rows.labels, rows.target
    if isinstance(target, AmountTarget):
        labels = AMOUNT_STD / target.label_std * (labels - target.label_mean)
    return np.array(labels, np.float32)


def _build_networks(
    config: LAFTRConfig, train: EncodedDataset, objective: Objective, generator: torch.Generator
) -> Networks:
    def build(
        input_size: int, hidden: str, output_size: int, activate_output: bool = False
    ) -> nn.Sequential:
        sizes = [input_size, *parse_architecture(hidden), output_size]
        return build_mlp(sizes, activate_output=activate_output, generator=generator)

    latent, feature_count, unused = config.latent, train.features.shape[1], nn.Sequential()
    adversary_input_size = latent + objective.adversary_reads_label
    adversary_output_size = objective.adversary_head_count * (train.group_count - 1)
    return Networks(
        build(feature_count, config.encoder, latent, activate_output=True),
        build(latent, config.classifier, math.prod(train.target.score_shape)),
        build(latent, config.decoder, feature_count) if config.reconstruction_weight else unused,
        build(adversary_input_size, config.adversary, adversary_output_size)
        if config.fairness_weight
        else unused,
    )


def _flatten_parameters(networks: Networks) -> np.ndarray:
    """Make the parameters views of one vector, and return it."""
    parameters = [parameter for network in networks for parameter in network.parameters()]
    vector = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(vector, parameters)
    return vector.numpy()


def _create_objective(config: LAFTRConfig, target: Target, *, is_private: bool) -> Objective:
    is_opportunity, output_count = config.fairness == "opportunity", math.prod(target.score_shape)
    clips_adversary = is_private and config.private_adversary and config.fairness_weight
    return Objective(
        classifier_weight=float(config.classifier_weight),
        reconstruction_weight=float(config.reconstruction_weight),
        learner_clip=float(config.clip if is_private else 0),
        adversary_clip=float(config.adversary_clip if clips_adversary else 0),
        # A noisy adversary's term would otherwise take up the whole clipping bound.
        reversal_clip=float(config.reversal_clip if is_private else 0),
        adversary_reads_label=config.fairness == "odds",
        adversary_skips_negatives=is_opportunity and output_count == 1,
        adversary_head_count=output_count if is_opportunity else 1,
        predicts_amount=isinstance(target, AmountTarget),
    )


def _validate_dataset(train: EncodedDataset) -> None:
    # A row whose gradient overflows would turn the whole sum into NaN, which no noise hides.
    if (
        not -_MAX_FEATURE
        <= train.features.min(initial=0)
        <= train.features.max(initial=0)
        <= _MAX_FEATURE
    ):
        raise ValueError(f"features must be finite and within ±{_MAX_FEATURE:g}")
    if isinstance(train.target, AmountTarget):
        if not ((train.labels >= 0) & (train.labels <= 1)).all():
            raise ValueError("an amount's labels must be within [0, 1]")
    elif not np.isin(train.labels, range(train.target.class_count)).all():
        raise ValueError(f"labels must be class indices below {train.target.class_count}")
    if not np.isin(train.sensitive_features, range(train.group_count)).all():
        raise ValueError(f"sensitive_features must be indices below {train.group_count}")
