"""The key holder's part: choose the scales, encrypt the weights, and decrypt sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

import numpy as np

from fairveil.models.ckks.decryption import (
    decrypt_slots,
    decrypt_sums,
    encrypt_noise_scales,
    split_complex,
)
from fairveil.models.ckks.layout import Layout, get_row_slots
from fairveil.models.ckks.messages import PackingFactor, Request, WorkerPool
from fairveil.models.ckks.moment_sources import MomentSources, RowMoments
from fairveil.models.ckks.parameters import FRESH_LEVEL, HIDDEN_LEVEL, PRIMES
from fairveil.models.ckks.scales import compute_max_term, compute_sum_scale, encrypt_weights
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.privacy.cluster_noise import ClusterNoise
from fairveil.models.quadratic.weights import HIDDEN_SIZE, BatchSums, QuadraticWeights

RETAINED_BITS, RETAINED_MOMENT_BITS = 14, 18
# Unpacking k features from one ciphertext multiplies a rotation's noise by √(k - 1). The scale of
# a batch falls with its size, so only a small batch has the precision to spare.
SMALL_BATCH_SIZE = 8192
SMALL_BATCH_PACKING_FACTOR: Final = 16
LARGE_BATCH_PACKING_FACTOR: Final = 4
_OUTPUT_UNITS = np.array([1, 1j])


class StepNoise(NamedTuple):
    """The standard deviations of the cluster's noise: in Σ δ·√W2·z·x, and in a lane of Σ δ."""

    product_std: float
    error_std: float
    padding: int  # see `count_noise_rows`


@dataclass(frozen=True)
class KeyHolder:
    """A `GradientAggregator` over rows that stay encrypted at the workers.

    `constant` is each row's last entry, and bounds the magnitude of its other entries. Without
    `moment_sources`, the workers compute the moments from the rows.
    """

    secret_key: SecretKey
    layout: Layout
    constant: float
    workers: WorkerPool
    has_null_rows: bool = False
    moment_sources: MomentSources | None = None
    noise: ClusterNoise | None = field(default=None, kw_only=True)  # see `NoisedKeyHolder`
    is_rounded: bool = True
    _cache: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    moment_noise_std = 0.0

    @property
    def width(self) -> int:
        return self.layout.width

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return self.layout.batch_sizes

    @property
    def group_count(self) -> int:
        return self.layout.group_count - self.layout.has_ungrouped

    @property
    def moments_key(self) -> str:
        """The key under which copies of this key holder share their moments."""
        return "moments"

    def with_epoch_count(self, epoch_count: int) -> "KeyHolder":
        return self

    def without_rounding(self) -> "KeyHolder":
        return replace(self, is_rounded=False)

    def get_cached_moments(self, compute: Callable[[], np.ndarray] | None = None) -> np.ndarray:
        """Return the moments, which are computed once for all copies of this key holder."""
        if self.moments_key not in self._cache:
            self._cache[self.moments_key] = (compute or self.compute_moments)()
        return self._cache[self.moments_key]

    def compute_moments(self) -> np.ndarray:
        sources = self._get_moment_sources().second
        return np.sum([source.request_stratum_moments(self.secret_key) for source in sources], 0)

    def aggregate_moments(self) -> np.ndarray:
        return np.stack([self._round(m, RETAINED_MOMENT_BITS) for m in self.get_cached_moments()])

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        return self.request_batch(weights, batch_index, None)

    def request_batch(
        self, weights: QuadraticWeights, batch_index: int, noise: StepNoise | None
    ) -> BatchSums:
        """Have the workers sum a batch's gradient terms, and the cluster add `noise` to them."""
        row_count, replica_count = self.batch_sizes[batch_index], self.layout.replica_count
        term_count = replica_count * row_count + (noise.padding if noise else 0)
        roots, folded, scale = self._fold_layers(weights, term_count)
        packing_factor: PackingFactor = (
            SMALL_BATCH_PACKING_FACTOR
            if row_count <= SMALL_BATCH_SIZE
            else LARGE_BATCH_PACKING_FACTOR
        )
        sum_scale, bias = compute_sum_scale(scale**2), weights.bias @ _OUTPUT_UNITS / self.constant
        stds = [noise.product_std * scale, noise.error_std * self.constant] if noise else []
        request = Request(
            task="gradient",
            weights=self._encrypt_network(folded, [bias, -1], scale, packing_factor),
            packing_factor=packing_factor,
            batch=batch_index,
            noise_scales=encrypt_noise_scales(self.secret_key, [sum_scale * std for std in stds]),
        )
        reply = self.workers.execute_request(request.to_bytes())
        sums = decrypt_sums(self.secret_key, reply, self.layout.width + 1) / sum_scale
        products = sums[:-1] / (scale * roots)
        errors = (sums[-1].mean() if noise else sums[-1, 0]) / (self.constant * replica_count)
        products, errors = (self._round(split_complex(part)) for part in (products, errors))
        return BatchSums(products, errors, row_count)

    def compute_outputs(self, weights: QuadraticWeights, block_sizes: Sequence[int]) -> np.ndarray:
        """Predict under encryption, and return the network's two outputs for each row."""
        _, folded, scale = self._fold_layers(weights, row_count=1)
        bias = weights.bias @ _OUTPUT_UNITS / self.constant
        request = Request(
            task="outputs",
            weights=self._encrypt_network(folded, [bias], scale, LARGE_BATCH_PACKING_FACTOR),
            packing_factor=LARGE_BATCH_PACKING_FACTOR,
        )
        reply = self.workers.execute_request(request.to_bytes())
        blocks = decrypt_slots(self.secret_key, reply, len(block_sizes), HIDDEN_LEVEL)
        pairs = zip(blocks, block_sizes, strict=True)
        outputs = [
            slots[get_row_slots(size, self.layout.replica_count)[0]] for slots, size in pairs
        ]
        return self._round(split_complex(np.concatenate(outputs) / scale**2)).T

    def _get_moment_sources(self) -> MomentSources:
        rows = RowMoments(self.layout, self.constant, self.workers)
        return self.moment_sources or MomentSources((rows,), (rows,))

    def _fold_layers(
        self, weights: QuadraticWeights, row_count: int
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Fold the second layer into the first, and choose the scale of z.

        With root² = W2[h, 0] + i·W2[h, 1], the output is Σ (root·z)². The scale is the largest at
        which no `row_count` rows can overflow the sums.
        """
        max_error = weights.validate().compute_error_bound()
        second_layer = weights.w2 @ _OUTPUT_UNITS
        floor = 1e-6 * max(np.abs(second_layer).max(), 1e-6)  # the sums are divided by each root
        roots = np.sqrt(np.where(np.abs(second_layer) < floor, floor, second_layer))
        folded = weights.w1 * roots
        max_hidden = max(np.linalg.norm(folded, axis=0).max(), 2.0**-20)
        max_product = max_error * max_hidden * self.constant
        return roots, folded, (compute_max_term(row_count) / max_product) ** (1 / 3)

    def _encrypt_network(
        self, folded: np.ndarray, offsets: list[complex], scale: float, packing_factor: int
    ) -> list[bytes]:
        """Encrypt the weights, and then the factors that bring a row's terms to the scale of z²."""
        factors = np.outer(offsets, np.ones(HIDDEN_SIZE)) / self.layout.replica_count
        vectors = np.vstack([folded * scale, factors * scale**2 / PRIMES[FRESH_LEVEL - 1]])
        return encrypt_weights(self.secret_key, vectors, packing_factor)

    def _round(self, values: np.ndarray, bits: int = RETAINED_BITS) -> np.ndarray:
        """Round `values` to `bits` bits of their root mean square, to hide the exact decryption.

        An exact decryption and its ciphertext reveal the key (Li and Micciancio, 2021).
        """
        _, exponent = np.frexp(np.sqrt(np.mean(values**2)))
        step = 2.0 ** (int(exponent) - 1 - bits)
        return np.round(values / step) * step if self.is_rounded else values
