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
from fairveil.models.base import FairClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.adjustment import build_logit_adjustment
from fairveil.models.fitting import FitContext, FitResult
from fairveil.models.nn.network import create_linear_network
from fairveil.models.preprocessing.schema import Schema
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
    Its arguments are the `method` keys of `kind: finetune`, and those of `FairClassifier`.
    """

    def fit_predictor(
        self, config: FinetuneConfig, train: EncodedDataset, context: FitContext
    ) -> FitResult:
        def on_epoch(metrics: EpochMetrics) -> None:
            if context.on_epoch:
                context.on_epoch({"loss": metrics.loss, "fairness_term": metrics.penalty})

        self._image_network = train_image_network(
            load_backbone(BackboneSpec.from_config(config)),
            train.features,
            torch.tensor(train.labels),
            torch.tensor(train.sensitive_features),
            config,
            seed=context.seed,
            device=context.device,
            on_epoch=on_epoch,
        )
        self.image_state_ = self._image_network.get_state()
        parameters = self._image_network.classifier.parameters()
        network = create_linear_network(*(part.detach().cpu().diff(dim=0) for part in parameters))
        if not config.has_bound:
            return FitResult(network)
        indices = np.arange(len(train))[:MAX_ADJUSTMENT_ROW_COUNT]
        features = self.embed_features(train.features.select(indices))
        labels, groups = train.labels[indices], train.sensitive_features[indices]
        sample = EncodedDataset(features, labels, groups, train.group_count)
        return FitResult(network, build_logit_adjustment(network, sample))

    def embed_features(self, features: CachedFeatures) -> np.ndarray:
        if not hasattr(self, "_image_network"):
            self._image_network = self.image_state_.build_network()
        return self._image_network.compute_representations(features).numpy()

    def __getstate__(self) -> dict[str, Any]:
        """A traced graph does not survive pickling, so it is rebuilt from `image_state_`."""
        return {k: v for k, v in super().__getstate__().items() if k != "_image_network"}

    def _read_table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        table = pd.DataFrame(X)
        if table.shape[1] != 1:
            raise UserError(f"X must be one column of image paths, but has {table.shape[1]}.")
        return table

    def _fit_schema(self, *_: Any) -> Schema:
        return Schema(columns=())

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
