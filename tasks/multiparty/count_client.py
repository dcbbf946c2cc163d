"""The key holder's side of counting: request noised totals, and turn them into figures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairveil.models.ckks.decryption import (
    decrypt_sums,
    encrypt_noise_scales,
    split_complex,
)
from fairveil.models.ckks.messages import CountRequest
from fairveil.models.ckks.parameters import GROUP_SCALE, ROW_SCALE
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.privacy.cluster_noise import ClusterNoise, RowPart
from fairveil.models.privacy.grid import round_to_grid
from fairveil.models.privacy.row_sums import ExactSums, RowSums
from fairveil.models.quadratic.weights import HIDDEN_SIZE
from fairveil.tasks.multiparty.count_service import CountService
from fairveil.tasks.multiparty.counted_columns import (
    SCORE_COLUMNS,
    SIZE_COLUMN,
    NoisedSums,
    compute_sensitivity,
)
from fairveil.tasks.multiparty.row_files import RowFile

ALLOWANCE = 1.02  # for CKKS error, which is about 1e-5 of a row's values
HISTOGRAM_FRACTION = 0.25  # of a part's budget; the decisions get the rest
NO_FURTHER_NOISE = ExactSums(row_count=0)
SUM_SCALE = ROW_SCALE * GROUP_SCALE


@dataclass(frozen=True)
class Selection:
    """The rows of `part`, or of all parts, in one set of columns of these files."""

    files: Sequence[RowFile]
    column_set: str
    part: RowPart | None = None
    batch: tuple[int, int] = (1, 0)  # how many disjoint selections there are, and this one's index


@dataclass(frozen=True)
class CountClient:
    secret_key: SecretKey
    group_count: int
    service: CountService
    noise: ClusterNoise | None

    def count_decisions(
        self,
        selection: Selection,
        model_indices: Sequence[int],
        *,
        has_scores: bool = False,
        mechanism: RowSums = NO_FURTHER_NOISE,
    ) -> NoisedSums:
        """With `has_scores`, it leaves part of the budget to `count_scores`.

        `mechanism` adds the key holder's own noise, which the cluster does not know.
        """
        columns = [SIZE_COLUMN, *(1 + index for index in model_indices)]
        fraction = 1 - has_scores * HISTOGRAM_FRACTION
        sensitivity = compute_sensitivity(len(model_indices))
        return self._request(selection, columns, sensitivity, fraction, mechanism)

    def count_scores(
        self, selection: Selection, mechanism: RowSums = NO_FURTHER_NOISE
    ) -> NoisedSums:
        return self._request(selection, SCORE_COLUMNS, 1, HISTOGRAM_FRACTION, mechanism)

    def _request(
        self,
        selection: Selection,
        columns: list[int],
        sensitivity: float,
        fraction: float,
        mechanism: RowSums,
    ) -> NoisedSums:
        sensitivity, std = ALLOWANCE * sensitivity, 0.0
        if self.noise:
            multiplier = self.noise.compute_noise_multiplier(fraction)
            self.noise.record_draw(selection.part or "test", multiplier, *selection.batch)
            std = multiplier * sensitivity
        # Each sum is repeated in all lanes, whose mean then has `std`.
        lane_stds = [std * HIDDEN_SIZE**0.5 * SUM_SCALE] if std else []
        request = CountRequest(
            digests=[file.digest for file in selection.files],
            column_set=selection.column_set,
            parts=[selection.part] if selection.part else [],
            columns=columns,
            noise_scales=encrypt_noise_scales(self.secret_key, lane_stds),
        )
        reply = self.service.count_columns(request.to_bytes())
        shape = (len(columns), self.group_count + 1)
        totals = decrypt_sums(self.secret_key, reply, shape[0] * shape[1]).mean(axis=1) / SUM_SCALE
        sums = np.ascontiguousarray(np.moveaxis(split_complex(totals.reshape(shape)), 0, -1))
        if std and not mechanism.noise_multiplier:  # a further release rounds to its own grid
            sums = round_to_grid(sums, std)
        sums = mechanism.release(sums, sensitivity=sensitivity)
        std = float(np.hypot(std, mechanism.noise_multiplier * sensitivity))
        return NoisedSums(sums, std)
