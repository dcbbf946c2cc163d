"""The bytes that pass between the parties: MessagePack around SEAL's serialization."""

from typing import Annotated, Literal, Protocol, Self

import msgpack
from pydantic import BaseModel, Field, ValidationError

from fairveil.models.ckks.errors import MalformedDataError

type Index = Annotated[int, Field(ge=0)]
type PackingFactor = Literal[1, 2, 4, 8, 16]
MAX_NOISE_STD = 1e5


class _Message(BaseModel, frozen=True, strict=True, extra="forbid", validate_by_name=True):
    def to_bytes(self) -> bytes:
        return msgpack.packb(self.model_dump(by_alias=True))

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Self:
        """Parse `data`, or raise a `MalformedDataError` that names `name`."""
        try:
            return cls.model_validate(msgpack.unpackb(data))
        except (ValidationError, ValueError, msgpack.UnpackException):
            reason = f"it is truncated, or not a {cls.__name__} message"
            raise MalformedDataError.describe(name, reason) from None


class Block(_Message, frozen=True):
    """Owner to worker: encrypted rows."""

    batch: Index = 0  # a field of format 1; the key holder assigns blocks to batches
    features: list[bytes]
    # For each group: 1 for its rows with label 0, i for those with label 1, and 0 for all others.
    # If another party holds the groups, this has only the label, and that party's has the groups.
    indicators: Annotated[list[bytes], Field(alias="cells")]


class Request(_Message, frozen=True):
    """Key holder to worker: encrypted weights, and what to compute with them."""

    task: Literal["gradient", "moments", "outputs"]
    weights: list[bytes]  # see `PackedWeights`
    packing_factor: PackingFactor
    batch: Index | None = None  # None for all batches
    first_feature: Index = 0  # of the weights, and of the sums
    groups: list[Index] = []  # whose moments to compute; with none, those of all rows together
    noise_scales: list[bytes] = []  # of the noise that the cluster adds to its total


class SumRequest(_Message, frozen=True):
    """Key holder to cluster: a sum that takes no weights, over the owners' files with `digests`."""

    digests: Annotated[list[str], Field(min_length=1)]
    parts: list[Literal["training", "validation", "test"]]  # empty for all
    # The noise's standard deviation in each value. A server with a limit enforces a minimum.
    noise_std: Annotated[float, Field(ge=0, le=MAX_NOISE_STD)]


class CountRequest(SumRequest, frozen=True):
    """A request for the sums of `columns` by group."""

    column_set: str
    columns: Annotated[list[Index], Field(min_length=1)]


class HistogramRequest(SumRequest, frozen=True):
    """A request for the histogram of one candidate's scores, which the owners have stored."""

    column_set: str
    candidate: Index


class MomentRequest(SumRequest, frozen=True):
    """A request for the sum of the moments that the files store."""

    order: Literal[1, 2]  # each group's Σ x, or Σ x·xᵀ
    group: Index | None = None  # whose Σ x·xᵀ to add; with None, that of all rows together


class StratumRequest(SumRequest, frozen=True):
    """A request for Σ x by group and label, from rows whose groups may be in another file."""


class Reply(_Message, frozen=True):
    """Worker to key holder. A worker that has no block of the batch sends no ciphertext."""

    ciphertexts: list[bytes]


class WorkerPool(Protocol):
    """The workers that hold the encrypted rows, in this process or on other machines."""

    def execute_request(self, request: bytes) -> bytes:
        """Run a request on the rows.

        Args:
            request: A serialized `Request`.

        Returns:
            The serialized `Reply`, summed over all the rows that the request concerns.

        Raises:
            MalformedDataError: If the request, a key or a block is invalid.
        """

    def get_memory_bytes(self) -> int:
        """Return the resident memory of the pool's processes that run beside this one."""


class EmptyPool:
    """The `WorkerPool` of a fit that reads only the moments that owners have stored."""

    def execute_request(self, request: bytes) -> bytes:
        raise RuntimeError("no worker was planned, as the fit was to read no encrypted row")

    def get_memory_bytes(self) -> int:
        return 0
