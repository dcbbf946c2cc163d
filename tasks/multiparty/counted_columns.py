"""The columns that an owner encrypts for counting, and the counts that their sums give.

The size column has the same value in every row, and each model adds a column for its decisions. A
row's values in those two columns are a row of `COUNT_ENCODING`. If there is only one model, its
scores may follow, with a column for each bin.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fairveil.core.errors import UserError
from fairveil.models.fairness.decision_rule import SCORE_EDGES, bin_scores
from fairveil.models.fairness.metrics.binary import COUNT_ENCODING
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.evaluation.synthesis import synthesize_measurement

SENSITIVITY_ALLOWANCE = 1.02  # a factor that covers CKKS error, which is about 1e-5 of a value
SIZE_COLUMN = 0
MIN_MEASURED_GROUP_SIZE = 10
SCORE_COLUMNS = list(range(2, 1 + len(SCORE_EDGES)))


class NoisedSums(NamedTuple):
    sums: np.ndarray  # [column, group, label]; the last group is of the people who have none
    noise_std: float

    @property
    def count_noise_std(self) -> float:
        """The standard deviation of the noise in each count that `decode_counts` returns."""
        return float(self.noise_std * np.linalg.norm(np.linalg.inv(COUNT_ENCODING)[:, 0]))


def encode_columns(decisions: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
    """Return the columns [column, row] for `decisions` [model, row] and one model's `scores`."""
    columns = [np.full((1, decisions.shape[1]), COUNT_ENCODING[0, 0])]
    columns.append(COUNT_ENCODING[decisions.astype(int), 1])
    if scores is not None:
        columns.append(bin_scores(scores) == np.arange(len(SCORE_COLUMNS))[:, None])
    return np.vstack(columns)


def count_score_bins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each bin's number of negative rows, plus i times its number of positive rows."""
    negatives, positives = (
        np.bincount(bin_scores(scores[labels == label]), minlength=len(SCORE_COLUMNS))
        for label in (0, 1)
    )
    return negatives + 1j * positives


def compute_column_sensitivity(columns: Sequence[int], *, has_scores: bool) -> float:
    """Return the largest norm of one row of these distinct `columns` of a column set.

    With `has_scores`, the set has one model, and a row is in one of the bins that follow it.
    """
    bin_count = len(set(columns) & set(SCORE_COLUMNS)) if has_scores else 0
    size_count = int(SIZE_COLUMN in columns)
    size, decision = COUNT_ENCODING[1]
    decision_count = len(columns) - size_count - bin_count
    return float(np.sqrt(size_count * size**2 + decision_count * decision**2 + min(bin_count, 1)))


def decode_counts(sums: np.ndarray, noise_std: float) -> np.ndarray:
    """Convert the sums of the size and decision columns to [model, group, label, decision].

    The counts are rounded if `noise_std` is 0.
    """
    pairs = np.stack(np.broadcast_arrays(sums[:1], sums[1:]), axis=-1)
    counts = (pairs @ np.linalg.inv(COUNT_ENCODING)).clip(0)
    return counts if noise_std else counts.round()


def validate_group_sizes(measurement: Measurement, names: Sequence[str], subject: str) -> None:
    """Raise `UserError` if the noised size of one of the groups `names` is too small to measure.

    The minimum grows with the noise, because clipping the noised counts at zero gives an absent
    group a positive size. `subject` names the counted rows in the message.
    """
    for name, size in zip(names, measurement.counts.sum(axis=(1, 2)), strict=False):
        if size < MIN_MEASURED_GROUP_SIZE + 2 * measurement.count_noise:
            raise UserError(
                f"the overlap is too small to measure: with the noise, {subject} have about "
                f"{size:.0f} people of group {name!r}."
            )


def decode_measurement(decisions: NoisedSums, scores: NoisedSums | None) -> Measurement:
    """Return one model's measurement. `scores` may have a single group, of all people together."""
    (counts,) = decode_counts(*decisions)
    if not scores:
        return synthesize_measurement(counts, None, decisions.noise_std, 0)
    sums = scores.sums if scores.noise_std else scores.sums.round()
    if is_pooled := sums.shape[1] == 1:  # each group gets its fraction of each label's scores
        sizes = counts.sum(axis=-1)
        sums = sums * sizes / sizes.sum(axis=0).clip(1)
    histogram = sums.reshape(len(SCORE_COLUMNS), -1).T.copy()
    measurement = synthesize_measurement(counts, histogram, decisions.noise_std, scores.noise_std)
    return replace(measurement, has_pooled_scores=is_pooled)
