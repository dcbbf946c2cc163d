"""A rough estimate of a trial's time and memory, from its sizes alone.

The constants are CPU seconds, fitted on one cloud core. Expect to be off by a factor of two.
"""

from dataclasses import dataclass

from fairveil.core.system.resources import ComputeResources
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.planning import WORKER_OVERHEAD_BYTES, WorkerRequest, plan_sharding
from fairveil.models.config import MethodConfig
from fairveil.tasks.splits.encoded import DatasetSplits

STARTUP_SECONDS = 12
DRIVER_BYTES = 1.2 * 2**30  # with Ray's own processes
PROCESS_BYTES = 0.5 * 2**30


@dataclass(frozen=True)
class TrialCost:
    """One trial's part of the wall time, and the peak memory while such trials run."""

    seconds: float
    memory_bytes: float
    setup_seconds: float = 0  # spent once by the trials that share encrypted rows


def estimate_trial_cost(
    config: MethodConfig, splits: DatasetSplits, core_count: int, *, explain: bool
) -> TrialCost:
    row_count, width = len(splits.train), splits.schema.feature_count + 1
    class_factor = splits.schema.target.class_count / 2  # 1 for two labels and for an amount
    seconds = class_factor * config.estimate_fit_seconds(row_count, width)
    seconds += min(3, len(splits.test) / 2000) if explain else 0
    table_bytes = 4 * width * (row_count + len(splits.validation) + len(splits.test))
    driver_bytes, trial_bytes = DRIVER_BYTES + 2 * table_bytes, PROCESS_BYTES + 4 * table_bytes
    options = config.get_encryption_options(row_count, width - 1)
    if not (options and options.epoch_count):
        return TrialCost(seconds / core_count, driver_bytes + core_count * trial_bytes)
    layout = Layout.from_own_rows(
        options.width, splits.train.group_count, row_count, options.batch_count
    )
    available = ComputeResources(max(core_count, options.workers or 1), 2**50)
    plan = plan_sharding(
        layout, available, WorkerRequest(options.epoch_count, options.workers, "cpu")
    )
    epoch_seconds = (
        options.batch_count * (0.02 + 4e-4 * layout.width) + plan.estimate_epoch_seconds()
    )
    ciphertext_count = layout.block_count * (layout.width + layout.group_count)
    setup_seconds = 3 + 5e-3 * ciphertext_count + plan.estimate_setup_seconds()
    worker_bytes = plan.worker_count * (WORKER_OVERHEAD_BYTES + plan.memory_bytes)
    return TrialCost(
        seconds + class_factor * options.epoch_count * epoch_seconds,
        driver_bytes + trial_bytes + worker_bytes,
        setup_seconds,
    )
