"""Resume a fit by replaying the sums that it has read.

Given its seed and the sums, training is deterministic. So a fit that stores each step's sums
recovers its state, the optimizer's included, and repeats no request to the workers. Under ε it
stores the noised sums, so no release is made twice either.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.models.quadratic.aggregator import AggregatorWrapper
from fairveil.models.quadratic.weights import BatchSums, QuadraticWeights


@dataclass(frozen=True)
class ReplayAggregator(AggregatorWrapper):
    """A `GradientAggregator` that stores the sums of `inner`, and replays them in a resumed fit.

    It must be the outermost wrapper, so that it stores the sums after any noise is added.
    """

    recorder: StepRecorder

    def aggregate_moments(self) -> np.ndarray:
        return self._moments

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        *stored_weights, products, errors = self.recorder.load_or_compute(
            lambda: [*weights, *self.inner.aggregate_batch(weights, batch_index)[:2]]
        )
        if not all(
            np.allclose(a, b, atol=1e-6) for a, b in zip(stored_weights, weights, strict=True)
        ):
            raise UserError(
                f"the fit's weights differ from those stored in {self.recorder.directory}, so "
                "fairveil or its libraries have changed. Add --overwrite to restart the study."
            )
        return BatchSums(products, errors, self.batch_sizes[batch_index])

    @cached_property
    def _moments(self) -> np.ndarray:
        return self.recorder.load_or_compute(lambda: [self.inner.aggregate_moments()])[0]
