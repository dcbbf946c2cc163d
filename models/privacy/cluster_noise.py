"""The budget that holds against the key holder, and the log of every draw that is charged to it.

A draw is logged before it is requested. So a request that is repeated after a fault is charged
again, whether or not its first reply was decrypted. A server that has a limit repeats its first
reply and may refuse a request, so there each distinct reply is logged once it has arrived.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np

from fairveil.models.goals import get_default_delta
from fairveil.models.privacy.accounting import (
    MIN_NOISE_MULTIPLIER,
    GaussianDpEvent,
    compute_epsilon,
    compute_mu,
)

RowPart = Literal["training", "validation", "test"]


@dataclass(frozen=True)
class ClusterNoise:
    """The (ε, δ) of the noise that the cluster adds before the key holder decrypts a sum.

    The training, validation and test rows are disjoint, so each of these parts has the whole ε.
    """

    epsilon: float
    delta: float
    log_path: Path
    split_id: str = ""  # equal wherever the same rows are in the same parts
    is_enforced: bool = False  # whether the server keeps a ledger, and replays its replies

    @classmethod
    def create(
        cls, epsilon: float | None, row_count: int, log_path: Path, split_id: str
    ) -> Self | None:
        """Create the noise settings for `row_count` rows, with the default δ.

        If `epsilon` is None, log that exact sums are about to be decrypted, and return None.
        """
        if epsilon:
            return cls(epsilon, get_default_delta(row_count), log_path, split_id)
        record_exact_decryption(log_path)
        return None

    def compute_noise_multiplier(self, fraction: float) -> float:
        """Return the noise multiplier of one release that takes `fraction` of a part's budget."""
        multiplier = 1 / (compute_mu(self.epsilon, self.delta) * fraction**0.5)
        return max(MIN_NOISE_MULTIPLIER, multiplier)

    def record_draw(
        self, part: RowPart, multiplier: float, batch_count: int = 1, batch_index: int = 0
    ) -> None:
        """Log a noise draw over batch `batch_index` of `batch_count` disjoint batches of `part`."""
        draw = _Draw(part, batch_count, batch_index, multiplier, self.delta, self.split_id)
        _append_draw(self.log_path, draw)

    def request_logged(
        self,
        request: Callable[[], np.ndarray],
        part: RowPart,
        multiplier: float,
        batch: tuple[int, int] = (1, 0),
    ) -> np.ndarray:
        """Return the sums of `request()`, and log their draw. `batch` is as in `record_draw`."""
        if not self.is_enforced:
            self.record_draw(part, multiplier, *batch)
            return request()
        sums = request()
        reply_id = sha256(sums.tobytes()).hexdigest()[:32]
        draw = _Draw(part, *batch, multiplier, self.delta, self.split_id, reply_id)
        _append_draw(self.log_path, draw)
        return sums


class _Draw(NamedTuple):
    """A line of the log. Format 2 has no `split_id`, no `reply_id`, and no `multiplier` of 0."""

    part: str
    batch_count: int
    batch_index: int
    multiplier: float
    delta: float
    split_id: str = ""
    reply_id: str = ""  # equal in the draws that got one and the same reply


def record_exact_decryption(log_path: Path) -> None:
    """Log that sums are decrypted without noise, after which the logged ε is infinite."""
    _append_draw(log_path, _Draw("training", 1, 0, multiplier=0, delta=0))


def compute_logged_epsilon(log_path: Path, *, has_one_split: bool) -> tuple[float, float] | None:
    """Return the ε and δ of all the logged draws, or None if there are none.

    ε is infinite if exact sums were decrypted. Gaussian releases compose exactly, also if later
    ones depend on earlier results (Smith and Thakurta, 2022). `has_one_split` tells whether each
    row was in one part in all the draws that have no `split_id`.
    """
    if not (log_path.exists() and (draws := list(_read_draws(log_path)))):
        return None
    # Draws that got the same reply count once.
    draws = list({draw.reply_id or index: draw for index, draw in enumerate(draws)}.values())
    if not all(draw.multiplier for draw in draws):
        return math.inf, 0.0
    by_batch: dict[tuple[str, str, int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for draw in draws:
        squared_mus = by_batch[draw.split_id, draw.part, draw.batch_count]
        squared_mus[draw.batch_index] += draw.multiplier**-2
    by_part: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (split_id, part, _), squared_mus in by_batch.items():
        by_part[split_id][part if split_id or has_one_split else ""] += max(squared_mus.values())
    squared_mu = sum(max(parts.values()) for parts in by_part.values())
    delta = min(draw.delta for draw in draws)
    return compute_epsilon([GaussianDpEvent(squared_mu**-0.5, 1, 1)], delta=delta), delta


def _read_draws(log_path: Path) -> Iterator[_Draw]:
    """Yield the logged draws, except those whose line a kill or a full disk has cut short.

    Sums are used only after their whole line is on disk, so such a draw has revealed nothing.
    """
    for line in log_path.read_text().splitlines():
        with suppress(json.JSONDecodeError):
            yield _Draw(*json.loads(line))


def _append_draw(log_path: Path, draw: _Draw) -> None:
    with log_path.open("a") as file:
        # The first line break ends an earlier line that was cut short.
        file.write(f"\n{json.dumps(draw)}\n")
        file.flush()
        os.fsync(file.fileno())
