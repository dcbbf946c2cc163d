"""The classical architecture of Franco et al. as a scikit-learn classifier of image files."""

import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch

from fairveil.core.errors import UserError
from fairveil.core.settings import declare_parameters
from fairveil.core.system.devices import get_default_device
from fairveil.models.classifier import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.adjustment import build_logit_adjustment
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.nn.network import create_linear_network
from fairveil.models.preprocessing.schema import Schema, SchemaHints
from fairveil.models.vision.backbone import BackboneSpec, load_backbone
from fairveil.models.vision.config import FinetuneConfig
from fairveil.models.vision.feature_cache import (
    CachedFeatures,
    fill_chunk,
    list_missing_chunks,
    open_cache,
    reserve_features,
)
from fairveil.models.vision.images import load_image_files
from fairveil.models.vision.training import EpochMetrics, train_image_network

MAX_ADJUSTMENT_ROW_COUNT = 4096


@declare_parameters
class FinetuneClassifier(FinetuneConfig, FairClassifier):
    """A pretrained backbone whose last convolutions are fine-tuned with a fairness term.

    `X` is a sequence or one column of image paths. The frozen layers' outputs are cached on disk.
    It also takes the arguments of `FairClassifier`.

    Args:
        fairness: The criterion: "parity", "opportunity" or, for two labels, "odds".
        fairness_weight: λ, the weight of the fairness term. By default 2, or 0 if a bound is set.
        max_gap: The largest gap between the groups' rates, or one for each attribute.
        min_ratio: The smallest ratio of the lowest to the highest selection rate among the groups.
        confidence: The probability with which those bounds hold on new rows.
        backbone: A convolutional timm model, or a torchvision one such as "torchvision:resnet50".
        backbone_weights: A safetensors or state-dict file to use in place of the published weights.
        convolutions: The number of the backbone's last convolutions that are trained.
        pooling: "average" averages each channel of the last feature map, and "flatten" keeps it
            all.
        pixel_mean: The channel means that normalize pixels in [0, 1]. By default the published
            ones.
        pixel_std: The channel standard deviations for the same. By default the published ones.
        divergence: The distance between the groups' representations: "avg", "mmd" or "sinkhorn".
        penalty: "weighted" applies the divergence at unit scale, so that shrinking the
            representation does not lower it. "literal" follows Franco et al. exactly.
        epochs: The number of passes over the training images.
        batch_size: The most images in a batch, or "full".
        optimizer: "adam", "adadelta" or "sgd".
        learning_rate: The learning rate of the new layers. By default 0.0005 for "adam", 1 for
            "adadelta" and 0.01 for "sgd".
    """

    def fit_predictor(
        self, config: FinetuneConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        """Fine-tune the network, and return its last linear layer as the predictor.

        The arguments and the result are those of `FairClassifier.fit_predictor`.
        """

        def on_epoch(metrics: EpochMetrics) -> None:
            if context.on_epoch:
                context.on_epoch({"loss": metrics.loss, "fairness_term": metrics.penalty})

        self._image_network = train_image_network(
            load_backbone(BackboneSpec.from_config(config)),
            train.features,
            torch.tensor(train.labels),
            torch.tensor(train.sensitive_features),
            config,
            target=train.target,
            seed=context.seed,
            device=context.device,
            on_epoch=on_epoch,
        )
        self.image_state_ = self._image_network.get_state()
        parameters = [part.detach().cpu() for part in self._image_network.classifier.parameters()]
        if not train.target.score_shape:  # two labels have one logit
            parameters = [part.diff(dim=0) for part in parameters]
        network = create_linear_network(*parameters)
        if not config.has_bound:
            return FitResult(network)
        indices = np.arange(len(train))[:MAX_ADJUSTMENT_ROW_COUNT]
        features = self.embed_features(train.features.select(indices))
        labels, groups = train.labels[indices], train.sensitive_features[indices]
        sample = EncodedDataset(features, labels, groups, train.group_count, target=train.target)
        return FitResult(network, build_logit_adjustment(network, sample))

    def embed_features(self, features: CachedFeatures) -> np.ndarray:
        """Apply the fine-tuned layers and the pooling to the frozen layers' outputs.

        Args:
            features: The frozen layers' cached outputs for each image.

        Returns:
            The inputs of `predictor_`, as an array [image, feature].
        """
        if not hasattr(self, "_image_network"):
            self._image_network = self.image_state_.build_network()
        return self._image_network.compute_representations(features).numpy()

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the network.

        A traced graph cannot be pickled, so the network is rebuilt from `image_state_`.
        """
        return {k: v for k, v in super().__getstate__().items() if k != "_image_network"}

    def _read_table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        table = pd.DataFrame(X)
        if table.shape[1] != 1:
            raise UserError(
                f"X must be one column of image paths, but has {table.shape[1]} columns."
            )
        return table

    def _create_schema_hints(self, *_: Any) -> SchemaHints:
        return SchemaHints()

    def _fit_schema(
        self, table: pd.DataFrame, labels: Any, hints: SchemaHints, budget: Any
    ) -> Schema:
        return Schema.model_validate({"columns": (), "target": hints.target})

    def _encode(self, table: pd.DataFrame) -> CachedFeatures:
        config = self.config_ if self.__sklearn_is_fitted__() else self
        cache = open_cache(
            load_backbone(BackboneSpec.from_config(config)), load_image_files(table.iloc[:, 0])
        )
        with ExitStack() as reservation:
            reservation.enter_context(reserve_features([cache]))
            for chunk in list_missing_chunks(cache):
                fill_chunk(chunk, "cpu" if config.device == "cpu" else get_default_device().type)
            # The entries stay reserved for as long as the fit or the prediction holds `cache`.
            weakref.finalize(cache, reservation.pop_all().close)
        return cache
