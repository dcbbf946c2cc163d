"""Where a key holder gets the moments of owners' rows: from their stored sums, or from the rows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from typing import Literal, NamedTuple, Protocol

import numpy as np

from fairveil.models.ckks.decryption import (
    decrypt_lane_means,
    decrypt_section,
    decrypt_sums,
    encrypt_noise_scales,
    split_complex,
)
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import MomentRequest, Request, StratumRequest, WorkerPool
from fairveil.models.ckks.parameters import GROUP_SCALE, ROW_SCALE
from fairveil.models.ckks.scales import (
    compute_max_term,
    compute_sum_scale,
    count_noise_rows,
    encrypt_weights,
)
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.privacy.cluster_noise import RowPart
from fairveil.models.quadratic.weights import HIDDEN_SIZE
from fairveil.models.target import BINARY_TARGET

GROUPS_PER_REQUEST = 2  # they share a forward pass, and each needs a worker's memory for its sums


class StratumSource(Protocol):
    """The first moments of some of the training rows.

    Each method takes the `secret_key` to decrypt with. `noise_std` is the standard deviation of the
    noise that the cluster adds to every value. A malformed reply raises `MalformedDataError`.
    """

    def request_stratum_sums(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        """Return Σ x as [stratum, width]."""


class MomentSource(StratumSource, Protocol):
    """The first and second moments of some of the training rows."""

    def request_stratum_moments(self, secret_key: SecretKey) -> np.ndarray:
        """Return the exact Σ x·xᵀ as [stratum, width, width]."""

    def request_total_moments(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        """Return Σ x·xᵀ over all groups as [label, width, width]."""


class MomentSources(NamedTuple):
    """The sources of the second and the first moments. Within each, they cover disjoint rows."""

    second: tuple[MomentSource, ...]
    first: tuple[StratumSource, ...]


@dataclass(frozen=True)
class StoredMoments:
    """A `MomentSource` that has the cluster add up what the files with `digests` store.

    The files have the first `group_count` groups of `layout`. `send` takes a `MomentRequest`.
    """

    layout: Layout
    group_count: int
    send: Callable[[bytes], bytes]
    digests: tuple[str, ...]
    parts: tuple[RowPart, ...]

    def request_stratum_moments(self, secret_key: SecretKey) -> np.ndarray:
        groups = range(self.group_count)
        return self._pad_strata(
            np.vstack([self._request_triangle(secret_key, g, 0) for g in groups])
        )

    def request_total_moments(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        return self._request_triangle(secret_key, None, noise_std)

    def request_stratum_sums(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        width = self.layout.width
        values = self._request(secret_key, 1, None, self.group_count * width, noise_std)
        return self._pad_strata(_split_labels(values.reshape(-1, width)))

    def _request_triangle(
        self, secret_key: SecretKey, group: int | None, noise_std: float
    ) -> np.ndarray:
        rows, columns = np.tril_indices(width := self.layout.width)
        values = split_complex(self._request(secret_key, 2, group, len(rows), noise_std))
        moments = np.zeros((len(values), width, width))
        moments[:, rows, columns] = moments[:, columns, rows] = values
        return moments

    def _request(
        self,
        secret_key: SecretKey,
        order: Literal[1, 2],
        group: int | None,
        count: int,
        noise_std: float,
    ) -> np.ndarray:
        request = MomentRequest(
            digests=list(self.digests),
            parts=list(self.parts),
            order=order,
            group=group,
            noise_std=noise_std,
        )
        return decrypt_section(secret_key, self.send(request.to_bytes()), count)

    def _pad_strata(self, values: np.ndarray) -> np.ndarray:
        missing_count = BINARY_TARGET.count_strata(self.layout.group_count) - len(values)
        return np.concatenate([values, np.zeros((missing_count, *values.shape[1:]))])


@dataclass(frozen=True)
class JoinedSums:
    """A `StratumSource` that has the cluster multiply the rows by the attribute owner's groups.

    It sends no weights, so the cluster can bound what one row adds. `send` takes a
    `StratumRequest` for the files with `digests`.
    """

    layout: Layout
    send: Callable[[bytes], bytes]
    digests: tuple[str, ...]
    parts: tuple[RowPart, ...]

    def request_stratum_sums(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        request = StratumRequest(
            digests=list(self.digests), parts=list(self.parts), noise_std=noise_std
        )
        width, group_count = self.layout.width, self.layout.group_count
        sums = decrypt_lane_means(secret_key, self.send(request.to_bytes()), width * group_count)
        return _split_labels(sums.reshape(width, group_count).T * GROUP_SCALE / ROW_SCALE)


@dataclass(frozen=True)
class RowMoments:
    """A `MomentSource` that has `workers` multiply the encrypted rows, which end in `constant`.

    It serves files that store no moments, and the exact second moments of another party's groups.
    """

    layout: Layout
    constant: float
    workers: WorkerPool

    def request_stratum_moments(self, secret_key: SecretKey) -> np.ndarray:
        return np.vstack([self._request_triangle(secret_key, g, 0) for g in self._batch_groups()])

    def request_total_moments(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        return self._request_triangle(secret_key, [], noise_std)

    def request_stratum_sums(self, secret_key: SecretKey, noise_std: float) -> np.ndarray:
        weights = np.zeros((self.layout.width, HIDDEN_SIZE))
        weights[-1, 0] = 1 / self.constant  # z is then a unit vector, whatever the row
        return np.vstack(
            [
                self._request_products(secret_key, weights, 0, groups, noise_std)[..., 0]
                for groups in self._batch_groups()
            ]
        )

    def _batch_groups(self) -> list[list[int]]:
        return list(map(list, batched(range(self.layout.group_count), GROUPS_PER_REQUEST)))

    def _request_triangle(
        self, secret_key: SecretKey, groups: list[int], noise_std: float
    ) -> np.ndarray:
        """Return Σ x·xᵀ, requested `HIDDEN_SIZE` columns at a time with the identity as weights."""
        width, stratum_count = self.layout.width, BINARY_TARGET.count_strata(max(1, len(groups)))
        moments = np.zeros((stratum_count, width, width + HIDDEN_SIZE))
        for first in range(0, width, HIDDEN_SIZE):
            moments[:, first:, first : first + HIDDEN_SIZE] = self._request_products(
                secret_key, np.eye(HIDDEN_SIZE), first, groups, noise_std
            )
        lower = np.tril(moments[..., :width])
        return lower + np.tril(lower, -1).swapaxes(1, 2)

    def _request_products(
        self,
        secret_key: SecretKey,
        weights: np.ndarray,
        first: int,
        groups: list[int],
        noise_std: float,
    ) -> np.ndarray:
        """Return Σ z·x for the features from `first` on, as [stratum, feature, hidden unit]."""
        row_count = sum(self.layout.batch_sizes) + count_noise_rows(noise_std)
        scale = compute_max_term(row_count) / ROW_SCALE
        sum_scale, feature_count = compute_sum_scale(scale * ROW_SCALE), self.layout.width - first
        request = Request(
            task="moments",
            weights=encrypt_weights(secret_key, scale * weights, HIDDEN_SIZE),
            packing_factor=HIDDEN_SIZE,
            first_feature=first,
            groups=groups,
            noise_scales=_encrypt_noise_scale(secret_key, sum_scale * noise_std),
        )
        reply = self.workers.execute_request(request.to_bytes())
        sums = decrypt_sums(secret_key, reply, max(1, len(groups)) * feature_count) / sum_scale
        return _split_labels(sums.reshape(-1, feature_count, HIDDEN_SIZE))


def _encrypt_noise_scale(secret_key: SecretKey, scaled_std: float) -> list[bytes]:
    return encrypt_noise_scales(secret_key, [scaled_std] if scaled_std else [])


def _split_labels(by_group: np.ndarray) -> np.ndarray:
    """Turn complex sums [group, ...] into real ones [stratum, ...]."""
    return split_complex(by_group).swapaxes(0, 1).reshape(-1, *by_group.shape[1:])
