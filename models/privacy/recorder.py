"""Store what a fit has read of its rows, so that a resumed fit makes no release twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fairveil.core.system.atomic import open_atomic


@dataclass
class StepRecorder:
    """A store for the arrays of each step of a fit. Without a `directory`, it stores nothing."""

    directory: Path | None = None
    step_count: int = 0
    replayed_count: int = 0

    def load_or_compute(self, compute: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """Return the next step's stored arrays. If there are none, store `compute()` first."""
        if self.directory is None:
            return compute()
        self.step_count += 1
        path = self.directory / f"step-{self.step_count:06d}.npz"
        if path.exists():
            self.replayed_count += 1
        else:
            arrays = compute()
            with open_atomic(path) as file:
                np.savez(file, *arrays)
        with np.load(path) as stored:
            return list(stored.values())
