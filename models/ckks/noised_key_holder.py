"""A key holder that has the cluster add noise to every sum, so that it learns no record itself."""

from dataclasses import dataclass, field, replace

import numpy as np

from fairveil.models.ckks.key_holder import KeyHolder, StepNoise
from fairveil.models.ckks.scales import count_noise_rows
from fairveil.models.linear.moments import (
    LABEL_FRACTION,
    SECOND_FRACTION,
    impose_shared_covariance,
)
from fairveil.models.privacy.cluster_noise import ClusterNoise
from fairveil.models.privacy.grid import round_to_grid
from fairveil.models.quadratic.dp_aggregator import (
    MOMENTS_FRACTION,
    compute_moments_allowance,
    compute_row_bounds,
    compute_step_allowance,
)
from fairveil.models.quadratic.weights import BatchSums, QuadraticWeights

SECOND_MOMENTS_FRACTION = 0.6  # of the moments' budget; the strata's first moments get the rest
_LANE_NORM = 4  # Σ δ is repeated in 16 lanes
_ERROR_FRACTION = 0.06  # of a step's budget, for Σ δ


@dataclass(frozen=True)
class NoisedKeyHolder(KeyHolder):
    """A key holder whose view of the moments and of `epoch_count` epochs has the ε of `noise`.

    The moments are the second ones of each label, and the first ones of each stratum.
    """

    noise: ClusterNoise = field(kw_only=True)
    epoch_count: int = 0

    @property
    def moment_noise_std(self) -> float:  # type: ignore[override]
        """The noise at which `release_moments` would have the error of these moments.

        The errors of the covariance and of the label's moments are compared, and the larger result
        is used.
        """
        (second, first), sources = self._get_moment_stds(), self._get_moment_sources()
        return max(
            second * (2 * 2 * len(sources.second) * SECOND_FRACTION) ** 0.5,
            first * (2 * self.layout.group_count * len(sources.first) * LABEL_FRACTION) ** 0.5,
        )

    @property
    def moments_key(self) -> str:
        return "moments before steps" if self.epoch_count else "moments"

    def with_epoch_count(self, epoch_count: int) -> "NoisedKeyHolder":
        return replace(self, epoch_count=epoch_count)

    def aggregate_moments(self) -> np.ndarray:
        """Return the noised moments, rounded to the noise's grid if `is_rounded`.

        Unrounded moments are linear in the rows, which a further release with noise requires.
        """
        moments = self.get_cached_moments()
        if not self.is_rounded:
            return moments
        second_std, first_std = self._get_moment_stds()
        return impose_shared_covariance(
            round_to_grid(moments.sum(axis=0), second_std),
            round_to_grid(moments[:, -1] / self.constant, first_std),
            self.constant,
            None if self.has_null_rows else sum(self.batch_sizes),
        )

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        multiplier = self.noise.compute_noise_multiplier((1 - MOMENTS_FRACTION) / self.epoch_count)
        strengths = np.sqrt(np.linalg.norm(weights.w2, axis=1))
        max_error, _ = compute_row_bounds(weights.validate(), self.constant)
        _, max_hidden = compute_row_bounds(
            weights._replace(w1=weights.w1 * strengths.clip(1e-3 * strengths.max())), self.constant
        )
        padding = count_noise_rows(multiplier / self.constant)
        row_count = self.batch_sizes[batch_index] + padding
        std = multiplier * max_error
        std *= 1 + compute_step_allowance(weights, self.constant, row_count, max_error)
        noise = StepNoise(
            std * max_hidden / (1 - _ERROR_FRACTION) ** 0.5,
            std * _LANE_NORM / _ERROR_FRACTION**0.5,
            padding,
        )
        self.noise.record_draw("training", multiplier, len(self.batch_sizes), batch_index)
        return self.request_batch(weights, batch_index, noise)

    def compute_moments(self) -> np.ndarray:
        multiplier = self.noise.compute_noise_multiplier(self._moments_fraction)
        return self.noise.request_logged(self._request_moments, "training", multiplier)

    def _request_moments(self) -> np.ndarray:
        (second_std, first_std), width = self._get_moment_stds(), self.width
        sources, key = self._get_moment_sources(), self.secret_key
        totals = [source.request_total_moments(key, second_std) for source in sources.second]
        second = np.sum(totals, axis=(0, 1))
        sums = np.sum([source.request_stratum_sums(key, first_std) for source in sources.first], 0)
        moments = np.zeros((len(sums), width, width))
        moments[0] = second
        moments[:, -1] = moments[:, :, -1] = self.constant * sums
        return moments

    @property
    def _moments_fraction(self) -> float:
        return MOMENTS_FRACTION if self.epoch_count else 1

    def _get_moment_stds(self) -> tuple[float, float]:
        """Return the noise in an entry of Σ x·xᵀ and of Σ x. A row moves either by at most 1."""
        sensitivity = 1 + compute_moments_allowance(sum(self.batch_sizes), self.width)
        second, first = (
            sensitivity * self.noise.compute_noise_multiplier(self._moments_fraction * fraction)
            for fraction in (SECOND_MOMENTS_FRACTION, 1 - SECOND_MOMENTS_FRACTION)
        )
        return second, first
