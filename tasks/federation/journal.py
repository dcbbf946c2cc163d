"""A site's journal: every round that it sent, stored before it is sent, and each reply.

A restarted site replays its trials from the replies, and sends a stored request again unchanged.
So no release is made twice, and no mask hides two values.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from fairveil.core.errors import UserError
from fairveil.tasks.federation.messages import Entry, RoundRequest, SiteDescription

FORMAT_VERSION = 1
_SCHEMA = f"""
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS settings (name PRIMARY KEY, value);
    CREATE TABLE IF NOT EXISTS descriptions (time, content UNIQUE);
    CREATE TABLE IF NOT EXISTS rounds (number INTEGER PRIMARY KEY, time, request, history);
    CREATE TABLE IF NOT EXISTS replies (task, step, entry, content, PRIMARY KEY (task, step));
    PRAGMA user_version = {FORMAT_VERSION};
"""


class Journal:
    """An SQLite file that one process holds open. Replies are durable from the next `commit`.

    Raises:
        UserError: If the file is in use, damaged, or from a newer release.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._database = path, sqlite3.connect(path, timeout=0)
        try:
            if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer fairveil. Upgrade to resume it.")
            self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            is_locked = error.sqlite_errorname == "SQLITE_BUSY"
            cause = "another `fairveil join` is using it" if is_locked else error
            raise UserError(f"cannot open {path}: {cause}.") from None

    def get_setting(self, name: str) -> bytes | None:
        query = "SELECT value FROM settings WHERE name = ?"
        return next((value for (value,) in self._database.execute(query, [name])), None)

    def set_setting(self, name: str, value: bytes) -> None:
        self._database.execute("REPLACE INTO settings VALUES (?, ?)", [name, value])
        self.commit()

    def add_description(self, description: SiteDescription) -> None:
        """Store what the site is about to publish about its table."""
        row = datetime.now(UTC).isoformat(), description.to_bytes()
        self._database.execute("INSERT OR IGNORE INTO descriptions VALUES (?, ?)", row)
        self.commit()

    def iterate_descriptions(self) -> Iterator[tuple[str, bytes]]:
        return self._database.execute("SELECT time, content FROM descriptions ORDER BY time")

    def count_rounds(self) -> int:
        query = "SELECT coalesce(max(number) + 1, 0) FROM rounds"
        return self._database.execute(query).fetchone()[0]

    def add_request(self, request: RoundRequest) -> None:
        """Store `request` on the disk. Only then may it be sent."""
        row = request.header.number, datetime.now(UTC).isoformat(), request.to_bytes()
        self._database.execute("INSERT INTO rounds VALUES (?, ?, ?, NULL)", row)
        self.commit()

    def add_replies(self, request: RoundRequest, contents: Sequence[bytes], history: bytes) -> None:
        """Store the reply to each entry of `request`, and the digest of the history after it."""
        rows = (
            (entry.task, entry.step, entry.to_bytes(), content)
            for entry, content in zip(request.header.entries, contents, strict=True)
        )
        self._database.executemany("INSERT INTO replies VALUES (?, ?, ?, ?)", rows)
        update = "UPDATE rounds SET history = ? WHERE number = ?"
        self._database.execute(update, [history, request.header.number])

    def get_last_round(self) -> tuple[RoundRequest, bytes | None] | None:
        """Return the last request, and the digest of the history after it if it has a reply."""
        query = "SELECT request, history FROM rounds ORDER BY number DESC LIMIT 1"
        for request, history in self._database.execute(query):
            return RoundRequest.from_bytes(request, str(self.path)), history
        return None

    def find_reply(self, entry: Entry) -> bytes | None:
        """Return the stored reply to `entry`, or None if that step has none yet.

        Raises:
            UserError: If the step was of another kind or size when it was sent.
        """
        query = "SELECT entry, content FROM replies WHERE task = ? AND step = ?"
        for stored, content in self._database.execute(query, [entry.task, entry.step]):
            if stored != entry.to_bytes():
                raise UserError(
                    f"{entry.describe()} differs from the one in {self.path}, so fairveil or its "
                    "libraries have changed since the study began. Restore them to resume it."
                )
            return content
        return None

    def iterate_requests(self) -> Iterator[tuple[str, RoundRequest]]:
        """Yield the time and the request of every round."""
        for time, request in self._database.execute("SELECT time, request FROM rounds"):
            yield time, RoundRequest.from_bytes(request, str(self.path))

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        self.commit()
        self._database.close()
