"""The messages between a site and the host. They are MessagePack, and hold data alone."""

from hashlib import sha256
from typing import Annotated, Any, Literal, Self

import msgpack
from pydantic import BaseModel, Field, ValidationError, model_validator

from fairveil.core.errors import UserError
from fairveil.models.privacy.federated import MAX_SHARED_KEY_COUNT
from fairveil.tasks.federation.masking import WORD

MAX_MESSAGE_BYTES = 2**28
MAX_SITE_COUNT, MAX_ROW_COUNT, MAX_NAME_COUNT = 200, 10**9, 10_000

SiteName = Annotated[str, Field(pattern=r"^\w[\w-]{0,39}$")]
Names = Annotated[
    tuple[Annotated[str, Field(max_length=1000)], ...], Field(max_length=MAX_NAME_COUNT)
]
Digest = Annotated[bytes, Field(min_length=32, max_length=32, strict=True)]
Index = Annotated[int, Field(ge=0, lt=2**40, strict=True)]
RowCount = Annotated[int, Field(ge=1, le=MAX_ROW_COUNT, strict=True)]
Content = Annotated[bytes, Field(strict=True)]


class Message(BaseModel, frozen=True, extra="forbid"):
    def to_bytes(self) -> bytes:
        return msgpack.packb(self.model_dump())

    @classmethod
    def from_bytes(cls, content: bytes, source: str) -> Self:
        """Parse `content`, or raise a `UserError` whose message names `source`."""
        try:
            return cls.model_validate(msgpack.unpackb(content))
        except ValidationError as error:
            detail = error.errors()[0]
            cause = f"{'.'.join(map(str, detail['loc']))!r:.80}: {detail['msg']}"
        except (ValueError, msgpack.UnpackException):
            cause = "it is not MessagePack"
        raise UserError(f"{source} is malformed ({cause}).")


class SiteDescription(Message, frozen=True):
    """All that a site publishes outside of ε."""

    public_key: Digest
    row_counts: tuple[RowCount, RowCount, RowCount]  # training, validation and test
    columns: Names
    # The names of the common labels, and of each attribute's groups, unless the study lists them.
    labels: Names
    groups: Annotated[tuple[Names, ...], Field(max_length=32)]
    has_subjects: bool  # whether the site says which rows are one person's
    has_null_rows: bool  # whether it may replace copies by null rows


class Roster(Message, frozen=True):
    study_digest: Digest
    sites: dict[SiteName, SiteDescription]  # in the order of the host's `--sites`

    @property
    def digest(self) -> bytes:
        return sha256(self.to_bytes()).digest()

    @property
    def fingerprint(self) -> str:
        """A short form of `digest`, for the sites to compare by another route."""
        return self.digest[:16].hex("-", 2)


class Request(Message, frozen=True):
    """The fields of every request. The host identifies the site by its TLS certificate."""

    version: Annotated[str, Field(max_length=100)]
    token: Digest  # a secret of the site's output directory, so that an invitation works once


class Registration(Request, frozen=True):
    description: SiteDescription
    approved_roster: Digest | None


class Reply(Message, frozen=True):
    """The fields of every reply. With `absent_sites`, the site must repeat its request."""

    absent_sites: Annotated[tuple[SiteName, ...], Field(max_length=MAX_SITE_COUNT)] = ()


class RosterReply(Reply, frozen=True):
    roster: Roster | None = None
    has_started: bool = False


class Entry(Message, frozen=True):
    """One step of one task in a round. Only a `sum` has `size` values, in multiples of `unit`."""

    task: Annotated[str, Field(max_length=100)]
    step: Index
    kind: Literal["sum", "categories", "digest", "model"]
    size: Index = 0
    unit: float = 0.0

    def describe(self) -> str:
        values = f", {self.size:,} values in units of {self.unit:g}" if self.size else ""
        return f"step {self.step} of {self.task!r} ({self.kind}{values})"


class RoundHeader(Message, frozen=True):
    """What must be equal at all sites in a round."""

    number: Index
    history: Digest  # of the roster and of every earlier reply
    entries: Annotated[tuple[Entry, ...], Field(min_length=1, max_length=256)]

    @property
    def value_count(self) -> int:
        return sum(entry.size for entry in self.entries)

    @property
    def shared_count(self) -> int:
        """The number of entries that are relayed to all sites, and not summed."""
        return sum(entry.kind != "sum" for entry in self.entries)


class RoundRequest(Request, frozen=True):
    header: RoundHeader
    masked: Content  # the values of all `sum` entries
    shared: tuple[Content, ...]  # one for each of the other entries

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        expected = self.header.value_count * WORD.itemsize, self.header.shared_count
        if (len(self.masked), len(self.shared)) != expected:
            raise ValueError("the content has another size than the header says")
        return self


class RoundReply(Reply, frozen=True):
    total: Content = b""
    shared: tuple[tuple[Content, ...], ...] = ()  # by entry, and then by site


class SharedCounts(Message, frozen=True):
    counts: Annotated[
        dict[str, Annotated[float, Field(gt=0, lt=2 * MAX_ROW_COUNT)]],
        Field(max_length=MAX_SHARED_KEY_COUNT),
    ]


class SharedFiles(Message, frozen=True):
    files: dict[str, Content]


def compute_digest(*parts: Any) -> bytes:
    return sha256(msgpack.packb(parts)).digest()
