"""Count a model's decisions on held-out rows: exactly, or with privacy noise."""

from dataclasses import dataclass

import numpy as np

from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.metrics import COUNT_ENCODING, compute_confusion_matrices
from fairveil.models.privacy.mechanisms import GaussianMechanism


@dataclass(frozen=True)
class HoldoutScorer:
    """`mechanism` must have a release for each call."""

    holdout: EncodedDataset
    mechanism: GaussianMechanism | None

    @property
    def noise_multiplier(self) -> float:
        return self.mechanism.event.noise_multiplier if self.mechanism else 0.0

    def score_predictor(self, predictor: Predictor) -> np.ndarray:
        holdout = self.holdout
        return self.count_decisions(
            predictor.predict(holdout.features, holdout.sensitive_features).decisions
        )

    def count_decisions(self, decisions: np.ndarray) -> np.ndarray:
        """The confusion matrices. A row adds one row of `COUNT_ENCODING` to the release."""
        counts = compute_confusion_matrices(decisions, self.holdout)
        if self.mechanism is None or not self.holdout.public_row_count:
            return counts
        noised = self.mechanism.release(counts @ COUNT_ENCODING, sensitivity=1)
        return (noised @ np.linalg.inv(COUNT_ENCODING)).clip(0)
