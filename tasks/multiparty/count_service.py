"""The cluster's side of counting: sum the owners' columns by group, and add noise to the total."""

from dataclasses import dataclass
from typing import Protocol

import joblib

from fairveil.models.ckks.counting import COUNTING_STEPS, GroupCounter
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.evaluator import Evaluator
from fairveil.models.ckks.messages import CountRequest
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles


class CountService(Protocol):
    def count_columns(self, request: bytes) -> bytes:
        """The `Reply` to a `CountRequest`."""


@dataclass(frozen=True)
class LocalCountService:
    """It streams the blocks, on all of this machine's cores."""

    public_bundle: PublicKeyBundle
    owner_files: OwnerFiles

    def count_columns(self, request: bytes) -> bytes:
        from fairveil.models.ckks.backends.cpu import CpuBackend  # Numba is slow to import

        message, bundle = CountRequest.from_bytes(request, "the count request"), self.public_bundle
        files = [file for file in self.owner_files.files if file.digest in message.digests]
        if len(files) != len(message.digests):
            raise MalformedDataError.describe("the count request", "it names an unknown file")
        backend = CpuBackend(joblib.cpu_count(), row_memory_bytes=0)
        evaluator = Evaluator(backend, bundle.evaluation_keys, COUNTING_STEPS)
        sources = (
            block.to_source()
            for file in files
            for block in self.owner_files.list_blocks(file, message.column_set, message.parts)
        )
        counter = GroupCounter(evaluator, len(bundle.schema.groups) + 1)
        reply = counter.count_columns(sources, message.columns)
        if not message.noise_scales:
            return reply
        return bundle.noise_adder.add_noise(reply, message.noise_scales, 0)
