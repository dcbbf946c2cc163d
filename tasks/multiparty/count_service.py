"""The cluster's sums that need no workers and no weights: counts, moments and histograms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import joblib

from fairveil.models.ckks.counting import COUNTING_STEPS, GroupCounter
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.indicator_guard import mask_invalid_indicators
from fairveil.models.ckks.messages import (
    CountRequest,
    HistogramRequest,
    MomentRequest,
    StratumRequest,
    SumRequest,
)
from fairveil.models.ckks.moment_sums import add_sections
from fairveil.models.ckks.noise import add_public_noise
from fairveil.models.ckks.parameters import COUNT_SCALE, MOMENT_SCALE, ROW_SCALE
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.quadratic.weights import HIDDEN_SIZE
from fairveil.tasks.multiparty.counted_columns import SCORE_COLUMNS
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles

COUNT_METHODS = ("count_columns", "sum_histograms", "sum_moments", "sum_strata")


class CountService(Protocol):
    """Adds up what the owners' files hold, and adds noise to the total.

    Each method takes a serialized request, returns the serialized `Reply`, and raises
    `MalformedDataError` if the request or a file is invalid.
    """

    def count_columns(self, request: bytes) -> bytes:
        """Answer a `CountRequest`."""

    def sum_histograms(self, request: bytes) -> bytes:
        """Answer a `HistogramRequest`."""

    def sum_moments(self, request: bytes) -> bytes:
        """Answer a `MomentRequest`."""

    def sum_strata(self, request: bytes) -> bytes:
        """Answer a `StratumRequest`."""


@dataclass(frozen=True)
class LocalCountService:
    """A `CountService` that computes on this machine's files, with all its cores.

    It adds the noise that a request names. With `guards_indicators`, it also applies
    `mask_invalid_indicators` to every sum by an attribute owner's groups.
    """

    public_bundle: PublicKeyBundle
    owner_files: OwnerFiles
    guards_indicators: bool = False

    def count_columns(self, request: bytes) -> bytes:
        message = CountRequest.from_bytes(request, "the count request")
        return self._sum_by_group(
            message,
            message.column_set,
            COUNT_SCALE,
            lambda counter, sources: counter.count_columns(sources, message.columns),
        )

    def sum_strata(self, request: bytes) -> bytes:
        message = StratumRequest.from_bytes(request, "the stratum request")
        width = self.public_bundle.schema.inputs.feature_count + 1
        return self._sum_by_group(
            message, "", ROW_SCALE**2, lambda counter, sources: counter.sum_features(sources, width)
        )

    def sum_histograms(self, request: bytes) -> bytes:
        message = HistogramRequest.from_bytes(request, "the histogram request")
        find_histogram = self.owner_files.find_histogram
        sections = (
            (file.name, find_histogram(file, message.column_set, message.candidate).read())
            for file in self.owner_files.find_files(message.digests)
        )
        total = add_sections(sections, len(SCORE_COLUMNS))
        return self._add_noise(total, message.noise_std * MOMENT_SCALE)

    def sum_moments(self, request: bytes) -> bytes:
        message = MomentRequest.from_bytes(request, "the moment request")
        schema = self.public_bundle.schema
        width, group_count = schema.inputs.feature_count + 1, len(schema.groups)
        # A part has a section of Σ x·xᵀ for each group, and then one section of every group's Σ x.
        files, selection = self.owner_files.find_files(message.digests), slice(-1)
        if message.order == 1:
            selection = slice(-1, None)
        elif message.group is not None:
            selection = slice(message.group, min(message.group + 1, group_count))
        for file in files:
            expected = 1 + (group_count if file.has_groups or selection != slice(-1) else 1)
            if file.moment_section_count != expected:
                reason = f"it has {file.moment_section_count} sections of sums, not {expected}"
                raise MalformedDataError.describe(file.name, reason)
        sections = (
            (file.name, section.read())
            for file in files
            for sections in self.owner_files.list_moment_sections(file, message.parts)
            for section in sections[selection]
        )
        value_count = group_count * width if message.order == 1 else width * (width + 1) // 2
        total = add_sections(sections, value_count)
        return self._add_noise(total, message.noise_std * MOMENT_SCALE)

    def _sum_by_group(
        self,
        message: SumRequest,
        column_set: str,
        scale: float,
        compute_sums: Callable[[GroupCounter, list[BlockSource]], bytes],
    ) -> bytes:
        """Run `compute_sums` on the request's blocks, and add noise at the sums' `scale`."""
        from fairveil.models.ckks.backends.cpu import CpuBackend  # Numba is slow to import

        bundle = self.public_bundle
        sources = [
            block.to_source()
            for file in self.owner_files.find_files(message.digests)
            for block in self.owner_files.list_blocks(file, column_set, message.parts)
        ]
        backend = CpuBackend(joblib.cpu_count(), row_memory_bytes=0)
        evaluator = Evaluator(backend, bundle.evaluation_keys, COUNTING_STEPS)
        reply = compute_sums(GroupCounter(evaluator, len(bundle.schema.groups) + 1), sources)
        # Each sum is repeated in all lanes, whose mean then has `noise_std`.
        lane_std = message.noise_std * HIDDEN_SIZE**0.5 * scale
        if self.guards_indicators:
            reply = mask_invalid_indicators(evaluator, bundle.public_key, sources, reply, lane_std)
        return self._add_noise(reply, lane_std)

    def _add_noise(self, reply: bytes, scaled_std: float) -> bytes:
        return add_public_noise(self.public_bundle.public_key, reply, scaled_std)
