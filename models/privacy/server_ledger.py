"""The limit of a server on what the key holder learns, and the ledger that enforces it.

Gaussian releases compose to one Gaussian mechanism, also where each one's noise was chosen after
the earlier replies, as long as a filter stops at a fixed total (Smith and Thakurta, 2022).
"""

import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import PRIVATE_MODE
from fairveil.models.privacy.accounting import (
    MIN_NOISE_MULTIPLIER,
    GaussianDpEvent,
    compute_epsilon,
    compute_mu,
)

STUDY_COUNT = 3  # the studies or audits that fit in a limit, if each takes the least noise
MIN_LIMIT, MAX_LIMIT = 0.1, 100
FORMAT_VERSION = 1
_LOCK_TIMEOUT_SECONDS = 3600  # another request holds the lock while its reply is computed
_MARGIN = 1 - 1e-6  # for the rounding errors in a sum of `STUDY_COUNT` studies' costs
_TABLES = """
CREATE TABLE IF NOT EXISTS replies (request_id TEXT PRIMARY KEY, reply BLOB);
CREATE TABLE IF NOT EXISTS charges (people TEXT, noise_multiplier REAL, time TEXT);
"""


class RefusedRequestError(ValueError):
    """A server's refusal. The key holder gets its message, which depends on no row."""


class ServerLimit(BaseModel, frozen=True, extra="forbid"):
    """The (ε, δ) of everything that a server will ever answer about one person."""

    max_epsilon: Annotated[float, Field(ge=MIN_LIMIT, le=MAX_LIMIT)]
    delta: Annotated[float, Field(gt=0, lt=1)]

    @property
    def max_squared_mu(self) -> float:
        return compute_mu(self.max_epsilon, self.delta) ** 2

    @property
    def min_noise_multiplier(self) -> float:
        """The least noise in a reply, which is that of one release with `study_epsilon`."""
        return max(MIN_NOISE_MULTIPLIER, (_MARGIN * self.max_squared_mu / STUDY_COUNT) ** -0.5)

    @property
    def study_epsilon(self) -> float:
        """The ε that one study or audit takes by default."""
        return self.convert_to_epsilon(self.min_noise_multiplier**-2)

    def convert_to_epsilon(self, squared_mu: float) -> float:
        events = [GaussianDpEvent(squared_mu**-0.5, 1, 1)] if squared_mu else []
        return compute_epsilon(events, delta=self.delta)


class People(NamedTuple):
    """The people of one file who are in `parts`.

    Files that share any of their `keys` count as having the same people. Within one `split_id`,
    each person is in one part. Any other split may put that person in any part.
    """

    keys: Sequence[str]
    split_id: str
    parts: Sequence[str]


type _Charge = tuple[People, float]  # with the noise multiplier of a reply about those people


@dataclass(frozen=True)
class ServerLedger:
    """The charges and the replies of all servers that use the SQLite database at `path`."""

    path: Path
    limit: ServerLimit

    def release(
        self,
        request_id: str,
        people: Sequence[People],
        noise_multiplier: float,
        compute_reply: Callable[[], bytes],
    ) -> tuple[bytes, bool]:
        """Return the reply to a request, and whether it is new.

        A new reply is charged to each of `people`, and is on disk with that charge before it is
        returned. A stored one costs nothing. One request runs at a time, across all processes.

        Raises:
            RefusedRequestError: If a new reply would take anybody's total past the limit.
        """
        with self._open_transaction() as database:
            query = "SELECT reply FROM replies WHERE request_id = ?"
            if stored := database.execute(query, [request_id]).fetchone():
                return stored[0], False
            earlier, new = _read_charges(database), [(rows, noise_multiplier) for rows in people]
            for rows in people:
                if (
                    total := _compute_spent_squared_mu(earlier + new, rows.keys)
                ) > self.limit.max_squared_mu:
                    raise RefusedRequestError(self._explain_refusal(earlier, rows, total))
            reply = compute_reply()
            database.execute("INSERT INTO replies VALUES (?, ?)", [request_id, reply])
            database.executemany(
                "INSERT INTO charges VALUES (?, ?, datetime('now'))",
                [(json.dumps(rows), multiplier) for rows, multiplier in new],
            )
        return reply, True

    def compute_spent_epsilon(self, keys: Collection[str]) -> float:
        """Return the largest ε that has been spent on a person in the files with `keys`."""
        with self._open_transaction() as database:
            return self.limit.convert_to_epsilon(
                _compute_spent_squared_mu(_read_charges(database), keys)
            )

    def _explain_refusal(self, earlier: list[_Charge], rows: People, total: float) -> str:
        spent = self.limit.convert_to_epsilon(_compute_spent_squared_mu(earlier, rows.keys))
        return (
            f"ε = {spent:.3g} has been spent on these people, and this request would make it "
            f"{self.limit.convert_to_epsilon(total):.3g}, over --max-epsilon "
            f"{self.limit.max_epsilon:g}. Only the server's operator can raise that limit."
        )

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the database under its write lock, and commit unless an exception is raised."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(PRIVATE_MODE)
        except OSError as error:
            raise self._create_ledger_error(error) from None
        try:
            connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS, autocommit=True)
            with closing(connection) as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("BEGIN IMMEDIATE")
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise UserError(f"{self.path} has format {version}, of a newer fairveil.")
                if not version:
                    database.executescript(f"{_TABLES} PRAGMA user_version = {FORMAT_VERSION};")
                yield database
                database.execute("COMMIT")
        except sqlite3.Error as error:  # an OSError here is the caller's, about another file
            raise self._create_ledger_error(error) from None

    def _create_ledger_error(self, cause: Exception) -> UserError:
        return UserError(
            f"cannot use the ledger {self.path}: {cause}. Repair it, or give a writable file in "
            "--ledger."
        )


def _read_charges(database: sqlite3.Connection) -> list[_Charge]:
    rows = database.execute("SELECT people, noise_multiplier FROM charges")
    return [(People(*json.loads(people)), multiplier) for people, multiplier in rows]


def _compute_spent_squared_mu(charges: list[_Charge], keys: Collection[str]) -> float:
    """Return the largest μ² that `charges` spend on a person in the files with `keys`.

    Files that are linked by a chain of shared keys count as having the same people.
    """
    linked: set[str] = set()
    reached = set(keys)
    while reached != linked:
        linked = reached
        reached = linked.union(*(rows.keys for rows, _ in charges if linked & set(rows.keys)))
    by_split: dict[str, Counter[str]] = defaultdict(Counter)
    for rows, multiplier in charges:
        if linked & set(rows.keys):
            by_split[rows.split_id].update(dict.fromkeys(rows.parts, multiplier**-2))
    return sum(max(parts.values(), default=0) for parts in by_split.values())
