"""Record a fit's metrics and time, epoch by epoch."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.privacy.recorder import StepRecorder
from fairveil.tasks.evaluation.holdout import HoldoutReleases


class CurveRecorder:
    """An `EpochListener` that records each epoch's metrics and duration in `curves`.

    The time that `on_epoch` takes is not counted in any epoch.
    """

    def __init__(
        self,
        validation: EncodedDataset,
        releases: HoldoutReleases,
        recorder: StepRecorder,
        on_epoch: Callable[[dict[str, float]], None],
    ) -> None:
        self._validation, self._releases = validation, releases
        self._recorder, self._on_epoch = recorder, on_epoch
        self._replayed_count = recorder.replayed_count
        self._fit_start = self._epoch_start = time.perf_counter()
        self.curves: list[dict[str, float]] = []

    def __call__(
        self, metrics: dict[str, float], decide: Callable[[Any], np.ndarray] | None = None, /
    ) -> None:
        if decide and self._releases.has_curve_point(len(self.curves) + 1):
            rows, task_metrics = self._validation, get_task_metrics(self._validation.target)
            predictions = task_metrics.convert_epoch_outputs(decide(rows.features))
            counts = task_metrics.release_counts(predictions, rows, self._releases.curves)
            metrics = metrics | task_metrics.compute_validation_metrics(counts)
        is_replayed = self._recorder.replayed_count > self._replayed_count
        self._replayed_count = self._recorder.replayed_count
        seconds = np.nan if is_replayed else time.perf_counter() - self._epoch_start
        self.curves.append({name: float(v) for name, v in metrics.items()} | {"seconds": seconds})
        self._on_epoch(self.curves[-1])
        self._epoch_start = time.perf_counter()

    def compute_timings(self) -> dict[str, float]:
        """Return the seconds since this recorder was created, and the median seconds per epoch.

        Epochs that were replayed from a checkpoint are left out of the median.
        """
        timings = {"fit_seconds": time.perf_counter() - self._fit_start}
        if seconds := [epoch["seconds"] for epoch in self.curves if not np.isnan(epoch["seconds"])]:
            timings["epoch_seconds"] = float(np.median(seconds))
        return timings
