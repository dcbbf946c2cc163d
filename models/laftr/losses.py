"""The values of LAFTR's losses, for the curves. The backends compute only their gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.game import AMOUNT_STD
from fairveil.models.laftr.trainer import LAFTRTrainer, standardize_labels

MAX_ROW_COUNT = 512  # of each part; more would slow down an epoch


class LossMeter:
    """The losses of a trainer's current weights, on a fixed sample of each part of the rows.

    Args:
        trainer: The trainer to measure. Measuring does not change its training.
        parts: Rows that may be read exactly, by the prefix of their losses' names. An empty part
            has no losses.
    """

    def __init__(self, trainer: LAFTRTrainer, parts: Mapping[str, EncodedDataset]) -> None:
        self._trainer = trainer
        self._samples = {
            name: self._convert_rows(rows.sample_rows(MAX_ROW_COUNT))
            for name, rows in parts.items()
            if len(rows)
        }

    @torch.no_grad()
    def compute_losses(self) -> dict[str, float]:
        """Return each part's `*_loss`, `*_adversary_loss` and `*_reconstruction_loss`.

        They are CE(label), CE(group) and MSE(features), without the factors α, γ and β. An amount's
        loss is its squared error divided by its variance. A network that is not trained has none.
        """
        game, losses = self._trainer.game, {}
        encoder, classifier, decoder, adversary = game.networks
        for name, (x, labels, groups, weights) in self._samples.items():
            latent = encoder(x)
            errors = self._compute_label_losses(classifier(latent), labels)
            losses[f"{name}_loss"] = _compute_mean(errors, weights)
            if decoder:
                errors = (decoder(latent) - x).square().mean(1)
                losses[f"{name}_reconstruction_loss"] = _compute_mean(errors, weights)
            if adversary:
                if game.objective.adversary_reads_label:
                    latent = torch.column_stack([latent, labels])
                if game.objective.adversary_skips_negatives:
                    weights = weights * labels
                logits = adversary(latent)
                if (head_count := game.objective.adversary_head_count) > 1:
                    logits = logits.view(len(x), head_count, -1)[
                        torch.arange(len(x)), labels.long()
                    ]
                errors = F.cross_entropy(F.pad(logits, (1, 0)), groups, reduction="none")
                losses[f"{name}_adversary_loss"] = _compute_mean(errors, weights)
        return losses

    def _compute_label_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self._trainer.game.objective.predicts_amount:
            return ((outputs[:, 0] - labels) / AMOUNT_STD).square()
        logits = outputs / self._trainer.temperature
        if logits.shape[1] > 1:
            return F.cross_entropy(logits, labels.long(), reduction="none")
        return F.binary_cross_entropy_with_logits(logits[:, 0], labels, reduction="none")

    def _convert_rows(self, rows: EncodedDataset) -> tuple[Tensor, ...]:
        """Return the scaled features, the labels, the groups and the weights of `rows`."""
        weights = torch.ones(len(rows)) if rows.weights is None else torch.tensor(rows.weights)
        return (
            self._trainer.scaling.apply(torch.tensor(rows.features).float()),
            torch.from_numpy(standardize_labels(rows)),
            torch.tensor(rows.sensitive_features).long(),
            weights.float(),
        )


def _compute_mean(values: Tensor, weights: Tensor) -> float:
    return float(values @ weights / weights.sum())
