"""Run several tasks so that their releases share round trips, in the same order at every site.

Each task has a thread, but only one thread runs at a time. A task runs until it needs the other
sites. Once every active task does, their contributions make one round. So a round holds the next
step of the first `MAX_ACTIVE_TASK_COUNT` tasks that are unfinished, whatever a site has replayed.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import msgpack
import numpy as np

from fairveil.tasks.federation.masking import WORD
from fairveil.tasks.federation.messages import Entry, SharedCounts
from fairveil.tasks.federation.rounds import Contribution, RoundExchanger

MAX_ACTIVE_TASK_COUNT = 16


class Task(NamedTuple):
    name: str  # equal at all sites, and unique in the study
    run: Callable[[], Any]
    on_result: Callable[[Any], None] = lambda _: None  # called in the thread of `run_tasks`


class _Cancelled(BaseException):
    """Unwinds a task's thread. A trial would record a plain `Exception` as its own failure."""


@dataclass
class _Coroutine:
    task: Task
    step_count: int = 0
    replies: SimpleQueue[bytes | None] = field(default_factory=SimpleQueue)  # None cancels it


class Lockstep:
    """The scheduler of a site's tasks, and the `SiteLink` of whichever one is running."""

    def __init__(self, exchanger: RoundExchanger, before_round: Callable[[], None]) -> None:
        """Call `before_round` before each round. If it raises an exception, nothing is sent."""
        self._exchanger, self._before_round = exchanger, before_round
        self._events: SimpleQueue[Contribution | Callable[[], None]] = SimpleQueue()
        self._current: _Coroutine

    def run_tasks(self, tasks: Iterable[Task]) -> None:
        """Run `tasks` to their end. The first exception of any of them ends them all."""
        remaining, started = iter(tasks), list[_Coroutine]()
        blocked: list[tuple[_Coroutine, Contribution]] = []
        try:
            while True:
                while len(blocked) < MAX_ACTIVE_TASK_COUNT and (task := next(remaining, None)):
                    started.append(coroutine := _Coroutine(task))
                    threading.Thread(target=self._run_task, args=[coroutine], daemon=True).start()
                    blocked += self._advance(coroutine, b"")
                if not blocked:
                    return
                self._before_round()
                replies = self._exchanger.exchange([contribution for _, contribution in blocked])
                blocked = [
                    pair
                    for (coroutine, _), reply in zip(blocked, replies, strict=True)
                    for pair in self._advance(coroutine, reply)
                ]
        finally:
            for coroutine in started:
                coroutine.replies.put(None)

    def sum_integers(self, values: np.ndarray, unit: float) -> np.ndarray:
        content = values.astype(WORD).tobytes()
        return np.frombuffer(
            self._contribute(content, kind="sum", size=len(values), unit=unit), WORD
        )

    def share_counts(self, counts: Mapping[str, float]) -> dict[str, float]:
        totals: defaultdict[str, float] = defaultdict(float)
        own_content = SharedCounts(counts=dict(counts)).to_bytes()
        for content in self.share_content("categories", own_content):
            shared = SharedCounts.from_bytes(content, "a site's categories")
            for name, count in shared.counts.items():
                totals[name] += count
        return totals

    def share_content(
        self, kind: Literal["categories", "digest", "model"], content: bytes
    ) -> list[bytes]:
        """Publish `content`, and return each site's, in the order of the roster."""
        return msgpack.unpackb(self._contribute(content, kind=kind))

    def _contribute(self, content: bytes, **fields: Any) -> bytes:
        """Pass `content` from a task's thread to the scheduler, and wait for the reply."""
        coroutine = self._current
        entry = Entry(task=coroutine.task.name, step=coroutine.step_count, **fields)
        coroutine.step_count += 1
        self._events.put(Contribution(entry, content))
        if (reply := coroutine.replies.get()) is None:
            raise _Cancelled
        return reply

    def _advance(
        self, coroutine: _Coroutine, reply: bytes
    ) -> list[tuple[_Coroutine, Contribution]]:
        """Resume `coroutine` with `reply`, until it needs a reply that the journal lacks.

        Returns the coroutine with its contribution to the next round, or an empty list if its task
        has ended.
        """
        self._current = coroutine
        while True:
            coroutine.replies.put(reply)
            if callable(event := self._events.get()):
                event()
                return []
            if (stored := self._exchanger.find_reply(event.entry)) is None:
                return [(coroutine, event)]
            reply = stored

    def _run_task(self, coroutine: _Coroutine) -> None:
        def raise_error() -> None:
            raise failure

        try:
            if coroutine.replies.get() is not None:
                result = coroutine.task.run()
                self._events.put(lambda: coroutine.task.on_result(result))
        except _Cancelled:
            pass
        except BaseException as error:
            failure = error
            self._events.put(raise_error)
