"""Accuracy and the gaps between groups, from confusion matrices [group, label, decision].

The functions that return arrays also take a stack of such matrices, on leading axes.
"""

import numpy as np

from fairveil.models.data import EncodedDataset
from fairveil.models.fairness.criteria import GAP_NAMES, build_comparisons
from fairveil.models.goals import Criterion, FairnessGoal
from fairveil.models.target import BINARY_TARGET

# A model has collapsed if the count of its rarer decision is below both of these fractions: the
# first of the rarer label's count, and the second of all the rows.
COLLAPSE_LABEL_FRACTION, COLLAPSE_ROW_FRACTION = 0.2, 0.05
VALIDATION_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "dp_gap",
    "tpr_gap",
    "eo_gap",
    "selection_rate_ratio",
)
# Under ε, a stratum's counts of negative and positive decisions are released as their sum and their
# difference. Each row of this matrix has a norm of 1, so the sensitivity is 1. Most of that norm is
# on the difference, which determines a rate.
COUNT_ENCODING = np.array([[0.5, -(0.75**0.5)], [0.5, 0.75**0.5]])


def compute_confusion_matrices(decisions: np.ndarray, dataset: EncodedDataset) -> np.ndarray:
    return BINARY_TARGET.count_decisions(
        dataset.stratum_ids, decisions, dataset.group_count, dataset.weights
    )


@np.errstate(invalid="ignore", divide="ignore")
def compute_group_rates(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return each group's size and rates, by name. A rate over no rows is NaN."""
    sizes, selected = counts.sum(axis=(-2, -1)), counts[..., 1].sum(axis=-1)
    fpr, tpr = np.moveaxis(counts[..., 1] / counts.sum(axis=-1), -1, 0)
    return {
        "rows": sizes,
        "accuracy": (counts[..., 0, 0] + counts[..., 1, 1]) / sizes,
        "balanced_accuracy": (tpr + 1 - fpr) / 2,
        "majority_accuracy": counts.sum(axis=-1).max(axis=-1) / sizes,
        "precision": counts[..., 1, 1] / selected,
        "positive_rate": selected / sizes,
        "tpr": tpr,
        "fpr": fpr,
    }


@np.errstate(invalid="ignore", divide="ignore")
def compute_metric_arrays(
    counts: np.ndarray, group_count: int | None = None
) -> dict[str, np.ndarray]:
    """Return the overall metrics and the gaps between the groups, by name.

    `eo_gap_sum` and the two Acc/Fair scores are as Eponeshnikov et al. define them. Matrices from
    index `group_count` on count the people without a group, who are in no gap.
    """
    rates = compute_group_rates(counts[..., :group_count, :, :])
    overall = compute_group_rates(counts.sum(axis=-3))
    dp_gap, tpr_gap, fpr_gap = (
        _compute_gaps(rates[name]) for name in ("positive_rate", "tpr", "fpr")
    )
    return {
        "accuracy": overall["accuracy"],
        "dp_gap": dp_gap,
        "tpr_gap": tpr_gap,
        "fpr_gap": fpr_gap,
        "eo_gap": np.maximum(tpr_gap, fpr_gap),
        "eo_gap_sum": tpr_gap + fpr_gap,
        "acc_fair_dp": overall["accuracy"] / (1 + dp_gap),
        "acc_fair_eo": overall["accuracy"] / (1 + tpr_gap + fpr_gap),
        "selection_rate_ratio": 1 - dp_gap / np.fmax.reduce(rates["positive_rate"], axis=-1),
        **{
            name: overall[name]
            for name in ("positive_rate", "balanced_accuracy", "majority_accuracy", "precision")
        },
    }


def compute_metrics(counts: np.ndarray, group_count: int | None = None) -> dict[str, float]:
    return {
        name: float(value) for name, value in compute_metric_arrays(counts, group_count).items()
    }


def compute_validation_metrics(counts: np.ndarray) -> dict[str, float]:
    metrics = compute_metrics(counts)
    return {f"validation_{name}": metrics[name] for name in VALIDATION_METRICS}


def compute_baseline_margin(counts: np.ndarray, *, is_balanced: bool) -> np.ndarray:
    """Return the accuracy minus that of always predicting the majority label.

    With `is_balanced`, return the balanced accuracy minus 0.5.
    """
    rates = compute_group_rates(counts.sum(axis=-3))
    return (
        rates["balanced_accuracy"] - 0.5
        if is_balanced
        else rates["accuracy"] - rates["majority_accuracy"]
    )


def is_collapsed(counts: np.ndarray) -> bool:
    """Return whether nearly all rows get the same decision, which makes every gap small."""
    rarer_decision, rarer_label = (counts.sum(axis=(0, axis)).min() for axis in (1, 2))
    limit = min(COLLAPSE_ROW_FRACTION * counts.sum(), COLLAPSE_LABEL_FRACTION * rarer_label)
    return bool(rarer_decision < limit)


def has_collapsed(counts: np.ndarray, goal: FairnessGoal) -> bool:
    """Return whether nearly all rows get the same decision, though `goal` does not ask for that.

    A small `selection_rate` asks for a rare decision. With one, a model has collapsed only if one
    of the decisions never occurs.
    """
    return is_collapsed(counts) and not (goal.selection_rate and counts.sum(axis=(0, 1)).all())


def compute_gap(rates: np.ndarray) -> float:
    """Return the highest rate minus the lowest, among the groups whose rate is defined."""
    return float(_compute_gaps(rates))


def _compute_gaps(rates: np.ndarray) -> np.ndarray:
    gaps = np.fmax.reduce(rates, axis=-1) - np.fmin.reduce(rates, axis=-1)
    return np.where(np.isfinite(rates).sum(axis=-1) > 1, gaps, np.nan)


def compute_compared_rates(
    counts: np.ndarray, criterion: Criterion
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rates of positive decisions and the row counts, each [comparison, group]."""
    decision_counts = build_comparisons(criterion, len(counts)) @ counts.reshape(-1, 2)
    sizes = decision_counts.sum(axis=2)
    with np.errstate(invalid="ignore"):
        return decision_counts[..., 1] / sizes, sizes


def compute_noise_variances(
    counts: np.ndarray, criterion: Criterion, noise_multiplier: float | np.ndarray
) -> np.ndarray:
    """Return the variance that privacy noise adds to each rate of `compute_compared_rates`."""
    rates, sizes = compute_compared_rates(counts, criterion)
    stratum_counts = build_comparisons(criterion, len(counts)).sum(axis=2)
    sum_weight, difference_weight = COUNT_ENCODING[1]
    factors = difference_weight**-2 + ((2 * np.nan_to_num(rates) - 1) / sum_weight) ** 2
    return stratum_counts * factors * (noise_multiplier / 2 / sizes.clip(1)) ** 2


def compute_noise_stds(counts: np.ndarray, noise_multiplier: float) -> dict[str, float]:
    """Return the privacy noise's standard deviation in the accuracy, and a bound for each gap."""
    accuracy = compute_metrics(counts)["accuracy"]
    sum_weight, difference_weight = COUNT_ENCODING[1]
    factor = np.sqrt(2 * len(counts)) * np.hypot(
        1 / difference_weight, (2 * accuracy - 1) / sum_weight
    )
    stds = {"accuracy": float(factor * noise_multiplier / 2 / max(1, counts.sum()))}
    for criterion, name in GAP_NAMES.items():
        stds[name] = compute_gap_error(compute_noise_variances(counts, criterion, noise_multiplier))
    return stds


def estimate_gap_error(counts: np.ndarray, criterion: Criterion, noise_multiplier: float) -> float:
    """Estimate the gap's standard error, from the sampling of the rows and from privacy noise."""
    rates, sizes = compute_compared_rates(counts, criterion)
    sampling = np.nan_to_num(rates * (1 - rates) / sizes.clip(1))
    return compute_gap_error(
        sampling + compute_noise_variances(counts, criterion, noise_multiplier)
    )


def compute_gap_error(variances: np.ndarray) -> float:
    """Return the standard error of the difference between the two least precise groups' rates.

    `variances` is [comparison, group]. The result is the largest over the comparisons.
    """
    return float(np.sqrt(np.sort(variances, axis=1)[:, -2:].sum(axis=1).max()))


def sample_counts(
    counts: np.ndarray, noise_multiplier: float, sample_count: int = 1_000
) -> np.ndarray:
    """Draw `sample_count` plausible values of the true counts, on a new first axis.

    Each is drawn from Jeffreys's posterior, and then perturbed as by the privacy noise.
    """
    rng, shape = np.random.default_rng(0), (sample_count, *counts.shape)
    noise = rng.normal(0, noise_multiplier, shape) @ np.linalg.inv(COUNT_ENCODING)
    return (rng.gamma(counts + 0.5, size=shape) + noise).clip(1e-6)
