"""The budget that holds against the key holder, and the log of every draw that is charged to it.

A draw is logged before it is requested. So a request that is repeated after a fault is charged
again, whether or not its first reply was decrypted.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from fairveil.models.config import get_default_delta
from fairveil.models.privacy.accounting import (
    MIN_NOISE_MULTIPLIER,
    GaussianDpEvent,
    compute_epsilon,
    compute_mu,
)

RowPart = Literal["training", "validation", "test"]


@dataclass(frozen=True)
class ClusterNoise:
    """The parts of the rows are disjoint, so each has the whole ε."""

    epsilon: float
    delta: float
    log_path: Path

    @classmethod
    def create(cls, epsilon: float | None, row_count: int, log_path: Path) -> Self | None:
        """None without `epsilon`."""
        return cls(epsilon, get_default_delta(row_count), log_path) if epsilon else None

    def get_multiplier(self, fraction: float) -> float:
        """Of one release that takes `fraction` of a part's budget."""
        multiplier = 1 / (compute_mu(self.epsilon, self.delta) * fraction**0.5)
        return max(MIN_NOISE_MULTIPLIER, multiplier)

    def record_draw(
        self, part: RowPart, multiplier: float, batch_count: int = 1, batch_index: int = 0
    ) -> None:
        """A draw over one of `batch_count` disjoint batches of `part`."""
        line = json.dumps([part, batch_count, batch_index, multiplier, self.delta])
        with self.log_path.open("a") as file:
            print(line, file=file, flush=True)
            os.fsync(file.fileno())


def compute_logged_epsilon(log_path: Path, *, has_one_split: bool) -> tuple[float, float] | None:
    """The ε and δ of all the logged draws. None if there are none.

    Gaussian releases compose exactly, also if later ones depend on earlier results (Smith and
    Thakurta, 2022). Without `has_one_split`, a row may have been in every part.
    """
    if not log_path.exists():
        return None
    draws = list(map(json.loads, log_path.read_text().splitlines()))
    by_batch: dict[tuple[str, int], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for part, batch_count, batch_index, multiplier, _ in draws:
        by_batch[part, batch_count][batch_index] += multiplier**-2
    by_part: dict[str, float] = defaultdict(float)
    for (part, _), squared_mus in by_batch.items():
        by_part[part if has_one_split else ""] += max(squared_mus.values())
    delta = min(draw[-1] for draw in draws)
    event = GaussianDpEvent(max(by_part.values()) ** -0.5, 1, 1)
    return compute_epsilon([event], delta=delta), delta
