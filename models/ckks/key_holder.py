"""The key holder's part: choose the scales, encrypt the weights, and decrypt sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from math import ceil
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
from fairveil.models.ckks.packing import pack_slots
from fairveil.models.ckks.parameters import (
    FRESH_LEVEL,
    HIDDEN_LEVEL,
    PRIMES,
    ROW_SCALE,
    SLOT_COUNT,
)
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.privacy.cluster_noise import ClusterNoise
from fairveil.models.quadratic.weights import HIDDEN_SIZE, BatchSums, QuadraticWeights

RETAINED_BITS, RETAINED_MOMENT_BITS = 14, 18
# Unpacking k features from one ciphertext multiplies a rotation's noise by √(k - 1). The scale of
# a batch falls with its size, so only a small batch has the precision to spare.
SMALL_BATCH_SIZE = 8192
SMALL_BATCH_PACKING_FACTOR: Final = 8
LARGE_BATCH_PACKING_FACTOR: Final = 4
GROUPS_PER_REQUEST = 2  # they share a forward pass, and each needs a worker's memory for its sums
_OUTPUT_UNITS = np.array([1, 1j])
_NOISE_STD_COUNT = 10  # the ciphertexts leave room for noise of this many standard deviations


class StepNoise(NamedTuple):
    """The standard deviations of the cluster's noise: in Σ δ·√W2·z·x, and in a lane of Σ δ."""

    product_std: float
    error_std: float
    padding: int  # see `count_noise_rows`


@dataclass(frozen=True)
class KeyHolder:
    """A `GradientAggregator` over rows that stay encrypted at the workers.

    `constant` is each row's last entry, and bounds the magnitude of its other entries.
    """

    secret_key: SecretKey
    layout: Layout
    constant: float
    workers: WorkerPool
    has_null_rows: bool = False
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
        """Copies with equal keys share their moments."""
        return "moments"

    def with_epoch_count(self, epoch_count: int) -> "KeyHolder":
        return self

    def without_rounding(self) -> "KeyHolder":
        return replace(self, is_rounded=False)

    def get_cached_moments(self, compute: Callable[[], np.ndarray] | None = None) -> np.ndarray:
        """Computed once, and shared by all copies of this key holder."""
        if self.moments_key not in self._cache:
            self._cache[self.moments_key] = (compute or self.compute_moments)()
        return self._cache[self.moments_key]

    def aggregate_moments(self) -> np.ndarray:
        return np.stack([self._round(m, RETAINED_MOMENT_BITS) for m in self.get_cached_moments()])

    def aggregate_batch(self, weights: QuadraticWeights, batch_index: int) -> BatchSums:
        return self.request_batch(weights, batch_index, None)

    def request_batch(
        self, weights: QuadraticWeights, batch_index: int, noise: StepNoise | None
    ) -> BatchSums:
        row_count = self.batch_sizes[batch_index]
        roots, folded, scale = self._fold_layers(
            weights, row_count + (noise.padding if noise else 0)
        )
        is_small = row_count <= SMALL_BATCH_SIZE
        packing_factor: PackingFactor = (
            SMALL_BATCH_PACKING_FACTOR if is_small else LARGE_BATCH_PACKING_FACTOR
        )
        sum_scale = _get_sum_scale(scale**2)
        stds = [noise.product_std * scale, noise.error_std * self.constant] if noise else []
        request = Request(
            task="gradient",
            weights=self._encrypt_weights(folded * scale, packing_factor),
            packing_factor=packing_factor,
            offsets=self._encrypt_offsets(
                [weights.bias @ _OUTPUT_UNITS / self.constant, -1], scale
            ),
            batch=batch_index,
            noise_scales=encrypt_noise_scales(self.secret_key, [sum_scale * std for std in stds]),
        )
        sums = self._request_sums(request, self.width + 1) / sum_scale
        products = sums[:-1] / (scale * roots)
        errors = (sums[-1].mean() if noise else sums[-1, 0]) / self.constant
        products, errors = (self._round(split_complex(part)) for part in (products, errors))
        return BatchSums(products, errors, row_count)

    def compute_outputs(self, weights: QuadraticWeights, block_sizes: Sequence[int]) -> np.ndarray:
        """Prediction under encryption: the network's two outputs for each row of the blocks."""
        _, folded, scale = self._fold_layers(weights, row_count=1)
        request = Request(
            task="outputs",
            weights=self._encrypt_weights(folded * scale, SMALL_BATCH_PACKING_FACTOR),
            packing_factor=SMALL_BATCH_PACKING_FACTOR,
            offsets=self._encrypt_offsets([weights.bias @ _OUTPUT_UNITS / self.constant], scale),
        )
        reply = self.workers.execute_request(request.to_bytes())
        blocks = decrypt_slots(self.secret_key, reply, len(block_sizes), HIDDEN_LEVEL)
        pairs = zip(blocks, block_sizes, strict=True)
        outputs = np.concatenate([slots[get_row_slots(size)] for slots, size in pairs])
        return self._round(split_complex(outputs / scale**2)).T

    def compute_moments(self) -> np.ndarray:
        groups = batched(range(self.layout.group_count), GROUPS_PER_REQUEST)
        return np.concatenate([self.request_second_moments(list(each)) for each in groups])

    def request_second_moments(self, groups: list[int], noise_std: float = 0) -> np.ndarray:
        """Σ x·xᵀ over the strata of `groups`. With none, over the rows of each label.

        It takes the lower triangle, HIDDEN_SIZE columns at a time, with the identity as weights.
        """
        width = self.width
        moments = np.zeros((2 * max(1, len(groups)), width, width + HIDDEN_SIZE))
        for first in range(0, width, HIDDEN_SIZE):
            moments[:, first:, first : first + HIDDEN_SIZE] = self._request_moments(
                np.eye(HIDDEN_SIZE), first, groups, noise_std
            )
        lower = np.tril(moments[..., :width])
        return lower + np.tril(lower, -1).swapaxes(1, 2)

    def request_first_moments(self, noise_std: float) -> np.ndarray:
        """Σ x over each stratum. The weights make z a unit vector, whatever the row."""
        weights = np.zeros((self.width, HIDDEN_SIZE))
        weights[-1, 0] = 1 / self.constant
        return np.concatenate(
            [
                self._request_moments(weights, 0, list(groups), noise_std)[..., 0]
                for groups in batched(range(self.layout.group_count), GROUPS_PER_REQUEST)
            ]
        )

    @staticmethod
    def count_noise_rows(noise_std: float) -> int:
        """How many rows of magnitude 1 take as much of a ciphertext's range as this noise."""
        return ceil(_NOISE_STD_COUNT * noise_std)

    def _request_moments(
        self, weights: np.ndarray, first: int, groups: list[int], noise_std: float
    ) -> np.ndarray:
        """Σ z·x for the features from `first` on: [stratum, feature, hidden unit]."""
        row_count = sum(self.batch_sizes) + self.count_noise_rows(noise_std)
        scale = _get_max_term(row_count) / ROW_SCALE
        sum_scale, feature_count = _get_sum_scale(scale * ROW_SCALE), self.width - first
        request = Request(
            task="moments",
            weights=self._encrypt_weights(scale * weights, HIDDEN_SIZE),
            packing_factor=HIDDEN_SIZE,
            first_feature=first,
            groups=groups,
            noise_scales=encrypt_noise_scales(
                self.secret_key, [sum_scale * noise_std] if noise_std else []
            ),
        )
        sums = self._request_sums(request, max(1, len(groups)) * feature_count) / sum_scale
        by_label = split_complex(sums.reshape(-1, feature_count, HIDDEN_SIZE))
        return by_label.swapaxes(0, 1).reshape(-1, feature_count, HIDDEN_SIZE)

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
        return roots, folded, (_get_max_term(row_count) / max_product) ** (1 / 3)

    def _encrypt_weights(self, weights: np.ndarray, packing_factor: int) -> list[bytes]:
        """Encrypt [feature, HIDDEN_SIZE] so that z, once rescaled, has the scale of `weights`."""
        slots = pack_slots(weights * PRIMES[FRESH_LEVEL - 1] / ROW_SCALE, packing_factor)
        return list(map(self.secret_key.create_encryptor(), slots))

    def _encrypt_offsets(self, values: list[complex], scale: float) -> list[bytes]:
        """Encrypt factors that bring a row's entry to the scale of z²."""
        slots = np.outer(values, np.full(SLOT_COUNT, scale**2 / ROW_SCALE))
        return list(map(self.secret_key.create_encryptor(HIDDEN_LEVEL), slots))

    def _request_sums(self, request: Request, count: int) -> np.ndarray:
        return decrypt_sums(
            self.secret_key, self.workers.execute_request(request.to_bytes()), count
        )

    def _round(self, values: np.ndarray, bits: int = RETAINED_BITS) -> np.ndarray:
        """Keep `bits` bits of the values' root mean square, so that no exact decryption is used.

        An exact decryption and its ciphertext reveal the key (Li and Micciancio, 2021).
        """
        _, exponent = np.frexp(np.sqrt(np.mean(values**2)))
        step = 2.0 ** (int(exponent) - 1 - bits)
        return np.round(values / step) * step if self.is_rounded else values


def _get_sum_scale(scale: float) -> float:
    """The scale of Σ value·x, for a value that had `scale` before its rescaling."""
    return scale / PRIMES[HIDDEN_LEVEL - 1] * ROW_SCALE


def _get_max_term(row_count: int) -> float:
    """The largest scaled value·x whose sum over `row_count` rows fits twice in the modulus."""
    return PRIMES[0] * PRIMES[1] / 4 / row_count / _get_sum_scale(1)
