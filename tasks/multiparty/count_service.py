"""The cluster's sums that need no workers: owners' columns by group, and their stored moments."""

from dataclasses import dataclass
from typing import Protocol

import joblib

from fairveil.models.ckks.counting import COUNTING_STEPS, GroupCounter
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.messages import CountRequest, MomentRequest
from fairveil.models.ckks.moment_sums import add_sections
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles
from fairveil.tasks.multiparty.row_files import RowFile


class CountService(Protocol):
    """Adds up what the owners' files hold, and adds the requested noise to the total.

    Each method takes a serialized request, returns the serialized `Reply`, and raises
    `MalformedDataError` if the request or a file is invalid.
    """

    def count_columns(self, request: bytes) -> bytes:
        """Answer a `CountRequest`."""

    def sum_moments(self, request: bytes) -> bytes:
        """Answer a `MomentRequest`."""


@dataclass(frozen=True)
class LocalCountService:
    """A `CountService` that streams this machine's files through all its cores."""

    public_bundle: PublicKeyBundle
    owner_files: OwnerFiles

    def count_columns(self, request: bytes) -> bytes:
        from fairveil.models.ckks.backends.cpu import CpuBackend  # Numba is slow to import

        message, bundle = CountRequest.from_bytes(request, "the count request"), self.public_bundle
        files = self._find_files(message.digests)
        backend = CpuBackend(joblib.cpu_count(), row_memory_bytes=0)
        evaluator = Evaluator(backend, bundle.evaluation_keys, COUNTING_STEPS)
        sources = (
            block.to_source()
            for file in files
            for block in self.owner_files.list_blocks(file, message.column_set, message.parts)
        )
        counter = GroupCounter(evaluator, len(bundle.schema.groups) + 1)
        return self._add_noise(
            counter.count_columns(sources, message.columns), message.noise_scales
        )

    def sum_moments(self, request: bytes) -> bytes:
        message, schema = (
            MomentRequest.from_bytes(request, "the moment request"),
            self.public_bundle.schema,
        )
        width, group_count = schema.inputs.feature_count + 1, len(schema.groups)
        files, selection = self._find_files(message.digests), slice(-1)
        if message.order == 1:
            selection = slice(-1, None)
        elif message.group is not None:
            selection = slice(message.group, min(message.group + 1, group_count))
        for file in files:
            expected = 1 + (group_count if file.has_groups or selection != slice(-1) else 1)
            if file.moment_section_count != expected:
                reason = (
                    f"it has {file.moment_section_count} sections of sums in place of {expected}"
                )
                raise MalformedDataError.describe(file.name, reason)
        sections = (
            (file.name, section.read())
            for file in files
            for sections in self.owner_files.list_moment_sections(file, message.parts)
            for section in sections[selection]
        )
        value_count = group_count * width if message.order == 1 else width * (width + 1) // 2
        return self._add_noise(add_sections(sections, value_count), message.noise_scales)

    def _find_files(self, digests: list[str]) -> list[RowFile]:
        files = [file for file in self.owner_files.files if file.digest in digests]
        if len(files) != len(digests):
            raise MalformedDataError.describe("the request", "it names an unknown file")
        return files

    def _add_noise(self, reply: bytes, scales: list[bytes]) -> bytes:
        return self.public_bundle.noise_adder.add_noise(reply, scales, 0) if scales else reply
