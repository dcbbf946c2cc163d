"""The key holder's side of counting: request noised totals, and decrypt them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fairveil.models.ckks.decryption import decrypt_lane_means, decrypt_section, split_complex
from fairveil.models.ckks.messages import CountRequest, HistogramRequest
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.privacy.cluster_noise import ClusterNoise, RowPart
from fairveil.models.privacy.grid import round_to_grid
from fairveil.models.privacy.row_sums import ExactSums, RowSums
from fairveil.tasks.multiparty.count_service import CountService
from fairveil.tasks.multiparty.counted_columns import (
    SCORE_COLUMNS,
    SENSITIVITY_ALLOWANCE,
    SIZE_COLUMN,
    NoisedSums,
    compute_column_sensitivity,
)
from fairveil.tasks.multiparty.row_files import RowFile

HISTOGRAM_FRACTION = 0.25  # of a part's budget; the decisions get the rest
NO_FURTHER_NOISE = ExactSums(row_count=0)


@dataclass(frozen=True)
class Selection:
    """The rows to count: those of `part`, or of all parts, in the `column_set` of `files`."""

    files: Sequence[RowFile]
    column_set: str
    part: RowPart | None = None
    batch: tuple[int, int] = (1, 0)  # the number of disjoint selections, and this one's index

    @property
    def digests(self) -> list[str]:
        return [file.digest for file in self.files]

    @property
    def trial_count(self) -> int:
        """The number of trials whose requests for these rows may differ from each other."""
        if self.part == "validation":  # trials with equal candidates make the same request
            return max(len(file.column_sets) for file in self.files)
        return max(file.trial_count for file in self.files)


@dataclass(frozen=True)
class CountClient:
    """Requests counts from `service`, with the cluster's `noise` if any, and decrypts them."""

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
        """Count the decisions of the models at `model_indices`, by group and label.

        With `has_scores`, `HISTOGRAM_FRACTION` of the budget is left for a histogram of scores.
        `mechanism` adds the key holder's own noise, which the cluster does not know.
        """
        columns = [SIZE_COLUMN, *(1 + index for index in model_indices)]
        fraction = 1 - HISTOGRAM_FRACTION if has_scores else 1
        sensitivity = compute_column_sensitivity(columns, has_scores=False)
        request = partial(self._request_columns, selection, columns)
        return self._release(request, selection, sensitivity, fraction, mechanism)

    def count_scores(
        self, selection: Selection, mechanism: RowSums = NO_FURTHER_NOISE
    ) -> NoisedSums:
        """Count the scores of a column set's only model, by bin, group and label."""
        request = partial(self._request_columns, selection, SCORE_COLUMNS)
        return self._release(request, selection, 1, HISTOGRAM_FRACTION, mechanism)

    def count_pooled_scores(
        self, selection: Selection, candidate: int, mechanism: RowSums
    ) -> NoisedSums:
        """Count the scores of one of several candidates by bin and label, over all groups."""

        def request(noise_std: float) -> np.ndarray:
            message = HistogramRequest(
                digests=selection.digests,
                parts=["test"],
                column_set=selection.column_set,
                candidate=candidate,
                noise_std=noise_std,
            )
            reply = self.service.sum_histograms(message.to_bytes())
            return decrypt_section(self.secret_key, reply, len(SCORE_COLUMNS))[:, None]

        return self._release(request, selection, 1, HISTOGRAM_FRACTION, mechanism)

    def _request_columns(
        self, selection: Selection, columns: list[int], noise_std: float
    ) -> np.ndarray:
        request = CountRequest(
            digests=selection.digests,
            column_set=selection.column_set,
            parts=[selection.part] if selection.part else [],
            columns=columns,
            noise_std=noise_std,
        )
        reply = self.service.count_columns(request.to_bytes())
        count = len(columns) * (self.group_count + 1)
        return decrypt_lane_means(self.secret_key, reply, count).reshape(len(columns), -1)

    def _release(
        self,
        request: Callable[[float], np.ndarray],
        selection: Selection,
        sensitivity: float,
        fraction: float,
        mechanism: RowSums,
    ) -> NoisedSums:
        """Request sums with the noise that `fraction` of the budget allows, and release them.

        `request` takes the noise's standard deviation, and returns complex sums [column, group].
        Under a server's limit, a study's trials divide one budget, so a grid costs as much as one
        trial.
        """
        sensitivity, std = SENSITIVITY_ALLOWANCE * sensitivity, 0.0
        if noise := self.noise:
            trial_count = selection.trial_count if noise.is_enforced else 1
            multiplier = noise.compute_noise_multiplier(fraction / trial_count)
            std, part = multiplier * sensitivity, selection.part or "test"
            totals = noise.request_logged(partial(request, std), part, multiplier, selection.batch)
        else:
            totals = request(0.0)
        sums = np.ascontiguousarray(np.moveaxis(split_complex(totals), 0, -1))
        if std and not mechanism.noise_multiplier:  # a further release rounds to its own grid
            sums = round_to_grid(sums, std)
        sums = mechanism.release(sums, sensitivity=sensitivity)
        std = float(np.hypot(std, mechanism.noise_multiplier * sensitivity))
        return NoisedSums(sums, std)
