"""A site's side of a round: mask the sums, store the request, send it, and store the reply."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgpack
import numpy as np

from fairveil.core.errors import UserError
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.masking import WORD, PairwiseMasks
from fairveil.tasks.federation.messages import (
    Entry,
    Request,
    Roster,
    RoundHeader,
    RoundReply,
    RoundRequest,
    compute_digest,
)


class Contribution(NamedTuple):
    entry: Entry
    content: bytes  # for a sum, its integers before they are masked


class RoundExchanger:
    """The only path by which anything that was computed from a site's rows reaches the network.

    Args:
        roster: The sites, as this one approved them.
        private_key: This site's X25519 key.
        credentials: The fields that every request carries.
        journal: The site's journal, which may hold the rounds of an earlier start.
        send: Returns the host's reply to a request, once all sites have sent theirs.
    """

    def __init__(
        self,
        roster: Roster,
        private_key: bytes,
        credentials: Request,
        journal: Journal,
        send: Callable[[RoundRequest], RoundReply],
    ) -> None:
        self._site_count, self._credentials = len(roster.sites), credentials
        self._masks = PairwiseMasks(private_key, [s.public_key for s in roster.sites.values()])
        self._journal, self._send, self._history = journal, send, roster.digest

    def resume(self) -> None:
        """Continue from the journal's last round, which is sent again if it has no reply."""
        if last := self._journal.get_last_round():
            request, history = last
            if history:
                self._history = history
            else:
                self._complete_round(request)

    def find_reply(self, entry: Entry) -> bytes | None:
        return self._journal.find_reply(entry)

    def exchange(self, contributions: Sequence[Contribution]) -> list[bytes]:
        """Make one round, and return the reply to each of the `contributions`.

        The reply to a sum is the total's integers. Every other reply is a MessagePack list of each
        site's content.
        """
        header = RoundHeader(
            number=self._journal.count_rounds(),
            history=self._history,
            entries=tuple(entry for entry, _ in contributions),
        )
        values = b"".join(content for entry, content in contributions if entry.kind == "sum")
        # The masks depend on the history, so a host that gives the sites different replies gets
        # only uniform totals from then on.
        context = compute_digest(header.to_bytes())
        request = RoundRequest(
            **dict(self._credentials),
            header=header,
            masked=self._masks.mask_values(np.frombuffer(values, WORD), context),
            shared=tuple(content for entry, content in contributions if entry.kind != "sum"),
        )
        self._journal.add_request(request)
        return self._complete_round(request)

    def _complete_round(self, request: RoundRequest) -> list[bytes]:
        header, reply = request.header, self._send(request)
        shape = len(reply.total), [len(contents) for contents in reply.shared]
        if shape != (len(request.masked), [self._site_count] * header.shared_count):
            raise UserError(f"the host's reply to round {header.number} has the wrong size.")
        contents, shared, start = [], iter(reply.shared), 0
        for entry in header.entries:
            end = start + entry.size * WORD.itemsize
            is_sum = entry.kind == "sum"
            contents.append(reply.total[start:end] if is_sum else msgpack.packb(next(shared)))
            start = end
        self._history = compute_digest(header.history, contents)
        self._journal.add_replies(request, contents, self._history)
        return contents
