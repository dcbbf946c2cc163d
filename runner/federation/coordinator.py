"""The host's state: who has joined, and the sum of the current round. It holds no mask's key."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path

import numpy as np

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import PRIVATE_MODE, write_atomic
from fairveil.runner.federation.invitation import StudyTerms, validate_version
from fairveil.tasks.federation.masking import WORD
from fairveil.tasks.federation.messages import (
    Content,
    Digest,
    Message,
    Registration,
    Reply,
    Request,
    Roster,
    RosterReply,
    RoundHeader,
    RoundReply,
    RoundRequest,
    SiteDescription,
)

POLL_SECONDS = 5.0  # how long a request waits for the other sites, before it is told who is absent


class _Membership(Message, frozen=True):
    tokens: dict[str, Digest] = {}  # the digest of each site's token
    descriptions: dict[str, SiteDescription] = {}
    has_started: bool = False
    finished: tuple[str, ...] = ()


class _LastRound(Message, frozen=True):
    number: int = -1
    reply: Content = b""


@dataclass
class _OpenRound:
    header: RoundHeader
    total: np.ndarray
    shared: dict[str, tuple[bytes, ...]] = field(default_factory=dict)  # by site, as they arrive


class Coordinator:
    """The handlers of the sites' requests. Each takes the site's name and the message.

    What a restarted host needs is stored in `directory` before any site learns of it: the members,
    and the last round's reply. The sites send an unfinished round again. A handler raises
    `UserError` to refuse a request.
    """

    def __init__(self, terms: StudyTerms, directory: Path, log: Callable[[str], None]) -> None:
        self._sites, self._study_digest, self._log = terms.sites, terms.digest, log
        self._members_path, self._round_path = directory / "members", directory / "last-round"
        self._members = _load_state(_Membership, self._members_path)
        self._last = _load_state(_LastRound, self._round_path)
        self._approvals: dict[str, bytes | None] = {}
        self._open: _OpenRound | None = None
        self._failure = ""
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    @property
    def round_count(self) -> int:
        return self._last.number + 1

    def register(self, site: str, message: bytes) -> bytes:
        """Add a site to the roster. The study starts once all sites approve the same roster."""
        request = Registration.from_bytes(message, f"the registration of {site}")
        with self._lock:
            self._admit_site(site, request)
            self._approvals[site] = request.approved_roster
            if not (self._members.has_started or self._list_unapproving_sites()):
                self._update_members(has_started=True)
                self._log("All sites have approved the study.")
            has_update = self._changed.wait_for(
                lambda: self._members.has_started or self._needs_approval(site), POLL_SECONDS
            )
            return RosterReply(
                absent_sites=() if has_update else self._list_unapproving_sites(),
                roster=self._roster if has_update else None,
                has_started=self._members.has_started,
            ).to_bytes()

    def withdraw(self, site: str, message: bytes) -> bytes:
        """Remove a site that refuses the roster, so that its invitation can be used again."""
        request = Request.from_bytes(message, f"the withdrawal of {site}")
        with self._lock:
            self._authenticate(site, request)
            if not self._members.has_started:
                self._approvals.pop(site, None)
                self._update_members(
                    tokens={k: v for k, v in self._members.tokens.items() if k != site},
                    descriptions={k: v for k, v in self._members.descriptions.items() if k != site},
                )
                self._log(f"{site} has withdrawn.")
        return Reply().to_bytes()

    def exchange(self, site: str, message: bytes) -> bytes:
        """Add a site's part of a round, and return the total once all sites have sent theirs."""
        request = RoundRequest.from_bytes(message, f"a round of {site}")
        number = request.header.number
        with self._lock:
            self._authenticate(site, request)
            expected = self.round_count
            if not (self._members.has_started and expected - 1 <= number <= expected):
                raise UserError(
                    f"{site} is out of step: it sent round {number}, and the host is at round "
                    f"{expected}. Each must resume from its own output directory."
                )
            if number == expected:
                self._add_to_round(site, request)
            del request  # the host keeps only the running total
            self._changed.wait_for(
                lambda: self._failure or self._last.number >= number, POLL_SECONDS
            )
            self._raise_failure()
            if self._last.number == number:
                return self._last.reply
            return RoundReply(absent_sites=self._list_absent_sites()).to_bytes()

    def finish(self, site: str, message: bytes) -> bytes:
        """Note that a site needs no further reply."""
        request = Request.from_bytes(message, f"the last message of {site}")
        with self._lock:
            self._authenticate(site, request)
            self._update_members(finished=tuple({*self._members.finished, site}))
        return Reply().to_bytes()

    def wait_for_end(self, timeout: float) -> tuple[str, ...]:
        """Wait up to `timeout` seconds for all sites to finish, and return those that are awaited.

        Raises:
            UserError: If the sites' rounds differed, which stops the study.
        """
        with self._lock:
            self._changed.wait_for(
                lambda: self._failure or len(self._members.finished) == len(self._sites), timeout
            )
            self._raise_failure()
            if not self._members.has_started:
                return self._list_unapproving_sites()
            return self._list_absent_sites()

    @property
    def _roster(self) -> Roster | None:
        described = self._members.descriptions
        if len(described) < len(self._sites):
            return None
        sites = {name: described[name] for name in self._sites}
        return Roster(study_digest=self._study_digest, sites=sites)

    def _needs_approval(self, site: str) -> bool:
        return bool((roster := self._roster) and self._approvals.get(site) != roster.digest)

    def _list_unapproving_sites(self) -> tuple[str, ...]:
        if not (roster := self._roster):
            return tuple(name for name in self._sites if name not in self._members.descriptions)
        digest = roster.digest
        return tuple(name for name in self._sites if self._approvals.get(name) != digest)

    def _list_absent_sites(self) -> tuple[str, ...]:
        present = self._open.shared if self._open else self._members.finished
        return tuple(name for name in self._sites if name not in present)

    def _authenticate(self, site: str, request: Request) -> None:
        validate_version(request.version, f"{site} runs")
        if site not in self._members.tokens:
            raise UserError(f"{site} has not joined. Did the host lose its output directory?")
        if self._members.tokens[site] != sha256(request.token).digest():
            raise UserError(
                f"the invitation of {site} has already been used. To resume, give the --out that "
                "it joined with. If this site has not used it, tell the host."
            )

    def _admit_site(self, site: str, request: Registration) -> None:
        members = self._members
        if site not in members.tokens:
            validate_version(request.version, f"{site} runs")
            self._update_members(tokens=members.tokens | {site: sha256(request.token).digest()})
            self._log(f"{site} has joined, with {sum(request.description.row_counts):,} rows.")
        self._authenticate(site, request)
        if members.descriptions.get(site) != request.description:
            if members.has_started:
                raise UserError(f"the table of {site} has changed since the study started.")
            self._update_members(descriptions=members.descriptions | {site: request.description})

    def _update_members(self, **changes: object) -> None:
        members = self._members.model_copy(update=changes)
        write_atomic(self._members_path, members.to_bytes(), mode=PRIVATE_MODE)
        self._members = members
        if len(members.descriptions) == len(
            self._sites
        ):  # until then, no waiting site has an update
            self._changed.notify_all()

    def _add_to_round(self, site: str, request: RoundRequest) -> None:
        header = request.header
        current = self._open = self._open or _OpenRound(header, np.zeros(header.value_count, WORD))
        if header != current.header:
            first = next(iter(current.shared))
            self._failure = self._failure or _describe_mismatch(first, current.header, site, header)
            self._changed.notify_all()
        elif site not in current.shared:
            current.total += np.frombuffer(request.masked, WORD)
            current.shared[site] = request.shared
        if len(current.shared) == len(self._sites):
            shared = zip(*(current.shared[name] for name in self._sites), strict=True)
            reply = RoundReply(total=current.total.tobytes(), shared=tuple(shared))
            last = _LastRound(number=header.number, reply=reply.to_bytes())
            write_atomic(self._round_path, last.to_bytes(), mode=PRIVATE_MODE)
            self._last, self._open = last, None
            self._changed.notify_all()

    def _raise_failure(self) -> None:
        if self._failure:
            raise UserError(self._failure)


def _load_state[State: Message](state_class: type[State], path: Path) -> State:
    return state_class.from_bytes(path.read_bytes(), str(path)) if path.exists() else state_class()


def _describe_mismatch(first: str, expected: RoundHeader, second: str, actual: RoundHeader) -> str:
    cause = "they have received different totals, or approved different rosters"
    for pair in zip_longest(expected.entries, actual.entries):
        if pair[0] != pair[1]:
            steps = [entry.describe() if entry else "nothing more" for entry in pair]
            cause = f"{first} sent {steps[0]}, and {second} sent {steps[1]}"
            break
    return f"{first} and {second} are out of step in round {expected.number}: {cause}."
