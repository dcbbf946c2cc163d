"""The sums of `fairveil serve --max-epsilon`, which the server bounds, noises and charges itself.

A request only selects files, parts and columns. Each sensitivity follows from how the feature owner
encoded its own rows, and from indicators of 0 or 1 in the attribute owner's file.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from hashlib import sha256
from itertools import combinations
from pathlib import Path
from typing import Self

from fairveil.core.errors import UserError
from fairveil.models.ckks.messages import (
    CountRequest,
    HistogramRequest,
    MomentRequest,
    StratumRequest,
    SumRequest,
)
from fairveil.models.goals import get_default_delta
from fairveil.models.privacy.server_ledger import (
    People,
    RefusedRequestError,
    ServerLedger,
    ServerLimit,
)
from fairveil.models.quadratic.dp_aggregator import compute_moments_allowance
from fairveil.tasks.multiparty.count_service import LocalCountService
from fairveil.tasks.multiparty.counted_columns import (
    SENSITIVITY_ALLOWANCE,
    compute_column_sensitivity,
)
from fairveil.tasks.multiparty.key_files import PublicKeyBundle
from fairveil.tasks.multiparty.owner_files import OwnerFiles
from fairveil.tasks.multiparty.row_files import TRAINING_CONTENTS, RowFile

# A reply is charged as if its noise were at most this multiple of the server's minimum. Each reply
# is stored, so replies that cost almost nothing could fill the disk.
MAX_CHARGED_NOISE_RATIO = 100


@dataclass(frozen=True)
class LimitedCountService:
    """A `CountService` that charges each new reply to `ledger`.

    It raises `RefusedRequestError` for a request that exceeds the ledger's limit, or whose
    sensitivity it cannot bound.
    """

    inner: LocalCountService
    ledger: ServerLedger
    log: Callable[[str], None]

    @classmethod
    def open(
        cls,
        public_bundle: PublicKeyBundle,
        owner_files: OwnerFiles,
        max_epsilon: float,
        ledger_path: Path,
        log: Callable[[str], None],
    ) -> Self:
        """Create the service, with the default δ for the largest of the files.

        Raises:
            UserError: If a file is in a format whose people a ledger cannot recognize.
        """
        files = [file for file in owner_files.files if file.content != "groups"]
        for file in files:
            if not file.people_keys:
                raise UserError(
                    f"{file.name} is from an earlier release, so --max-epsilon cannot tell whose "
                    "rows it has. Encrypt it again."
                )
        delta = get_default_delta(max(file.row_count for file in files))
        ledger = ServerLedger(ledger_path, ServerLimit(max_epsilon=max_epsilon, delta=delta))
        return cls(
            LocalCountService(public_bundle, owner_files, guards_indicators=True), ledger, log
        )

    def count_columns(self, request: bytes) -> bytes:
        message = CountRequest.from_bytes(request, "the count request")
        files = self._select_files(message, ("audit", "scores"))
        if len(set(message.columns)) < len(message.columns):
            raise RefusedRequestError("a count request must name each column once.")
        sensitivity = max(
            compute_column_sensitivity(
                message.columns, has_scores=(message.column_set, 0) not in file.list_histograms()
            )
            for file in files
        )
        return self._release(
            self.inner.count_columns, message, files, SENSITIVITY_ALLOWANCE * sensitivity
        )

    def sum_histograms(self, request: bytes) -> bytes:
        message = HistogramRequest.from_bytes(request, "the histogram request")
        files = self._select_files(message, ("scores",))
        if message.parts != ["test"]:
            raise RefusedRequestError("a histogram request must name the test rows alone.")
        return self._release(self.inner.sum_histograms, message, files, SENSITIVITY_ALLOWANCE)

    def sum_moments(self, request: bytes) -> bytes:
        message = MomentRequest.from_bytes(request, "the moment request")
        return self._release_moments(self.inner.sum_moments, message, TRAINING_CONTENTS)

    def sum_strata(self, request: bytes) -> bytes:
        message = StratumRequest.from_bytes(request, "the stratum request")
        return self._release_moments(self.inner.sum_strata, message, ("rows",))

    def describe_spending(self) -> str:
        """Return a sentence with the largest ε that has been spent on a served person."""
        files, limit = self.inner.owner_files.files, self.ledger.limit
        spent = max(
            self.ledger.compute_spent_epsilon(_list_ledger_keys(file))
            for file in files
            if file.content != "groups"
        )
        return f"Spent: ε = {spent:.3g} of {limit.max_epsilon:g}, at δ = {limit.delta:.2g}."

    def _select_files(self, message: SumRequest, contents: Collection[str]) -> list[RowFile]:
        """Return the request's files, if all have one of `contents` and no two share people."""
        files = self.inner.owner_files.find_files(message.digests)
        for file in files:
            if file.content not in contents:
                raise RefusedRequestError(
                    f"a {type(message).__name__} cannot read {file.name}, a file of {file.content}."
                )
        for file, other in combinations(files, 2):
            if set(_list_ledger_keys(file)) & set(_list_ledger_keys(other)):
                raise RefusedRequestError(
                    f"{file.name} and {other.name} have the same people, who would count twice."
                )
        return files

    def _release_moments(
        self, compute: Callable[[bytes], bytes], message: SumRequest, contents: Collection[str]
    ) -> bytes:
        """Release Σ x or the lower triangle of Σ x·xᵀ, which a row x moves by at most 1."""
        files = self._select_files(message, contents)
        row_count = sum(file.count_rows(*message.parts) for file in files)
        width = self.inner.public_bundle.schema.inputs.feature_count + 1
        sensitivity = 1 + compute_moments_allowance(row_count, width)
        return self._release(compute, message, files, sensitivity)

    def _release(
        self,
        compute: Callable[[bytes], bytes],
        message: SumRequest,
        files: list[RowFile],
        sensitivity: float,
    ) -> bytes:
        """Return the reply of `compute` to `message`, and charge it to the people in `files`.

        The noise is the server's minimum for `sensitivity`, or `message.noise_std` if that is
        larger.
        """
        noise_std = max(message.noise_std, sensitivity * self.ledger.limit.min_noise_multiplier)
        request = message.model_copy(update={"noise_std": noise_std}).to_bytes()
        people = [
            People(
                _list_ledger_keys(file),
                file.index_id or file.digest,
                [part for part in file.row_parts if part in message.parts or not message.parts],
            )
            for file in files
        ]
        name, group_digests = type(message).__name__, []
        if isinstance(message, CountRequest | StratumRequest):  # new groups need a new reply
            owner_files = self.inner.owner_files
            group_digests = [owner_files.find_groups(f).digest for f in files if not f.has_groups]
        request_id = sha256(repr((name, group_digests, request)).encode()).hexdigest()
        max_multiplier = MAX_CHARGED_NOISE_RATIO * self.ledger.limit.min_noise_multiplier
        reply, is_new = self.ledger.release(
            request_id,
            people,
            min(noise_std / sensitivity, max_multiplier),
            lambda: compute(request),
        )
        action = f"Answered a {name}" if is_new else f"Repeated the reply to a {name}, at no cost,"
        rows = f"the {' and '.join(message.parts)} rows" if message.parts else "all rows"
        self.log(
            f"{action} on {rows}, with noise of standard deviation {noise_std:.3g}. "
            f"{self.describe_spending()}"
        )
        return reply


def _list_ledger_keys(file: RowFile) -> list[str]:
    """List the keys by which the ledger recognizes the people in `file`."""
    return [*file.people_keys, *filter(None, [file.index_id])]
