"""What a recommended model's protections cost on the test rows."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from fairveil.runner.storage.records import ConfigurationRecord

GAP_METRICS = ["dp_gap", "tpr_gap", "fpr_gap"]
# Each protection: whether a method has it, and the keys that configure it.
_PROTECTIONS: dict[str, tuple[Callable[[ConfigurationRecord], object], set[str]]] = {
    "fairness": (
        lambda record: record.fairness.is_fair,
        {"fairness", "fairness_weight", "max_gap", "min_ratio"},
    ),
    "differential privacy": (lambda record: record.privacy.covers_model, {"epsilon", "delta"}),
    "encryption": (lambda record: record.tags.is_encrypted, {"encryption", "workers"}),
}
_REFERENCE_NAMES = {
    "existing": "your existing model",
    "reference": "plaintext boosting",
    "baseline": "the logistic baseline",
}


def compare_costs(
    chosen: ConfigurationRecord,
    others: list[ConfigurationRecord],
    means: pd.DataFrame,
    metric: str,
    gap: str,
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """The test metrics of `chosen` and of its counterparts, and a sentence on each."""
    counterparts = _find_counterparts(
        chosen, [c for c in others if c.data == chosen.data and c is not chosen]
    )
    rows = {"the choice": chosen.name} | {
        f"without {key}" if key in _PROTECTIONS else key: other
        for key, other in counterparts.items()
        if other
    }
    columns = list(
        dict.fromkeys(
            [metric, "auc", "positive_rate", "selection_rate_ratio", gap, "eo_gap", "epsilon_spent"]
        )
    )
    comparison = means.loc[list(rows.values()), columns].dropna(axis=1, how="all").reset_index()
    comparison.insert(0, "role", list(rows))
    return comparison, tuple(
        _describe_cost(key, other, chosen.name, means, metric, gap)
        for key, other in counterparts.items()
    )


def _find_counterparts(
    chosen: ConfigurationRecord, others: list[ConfigurationRecord]
) -> dict[str, str | None]:
    """For each protection of `chosen`, the configuration that differs only in lacking it.

    Each kind of reference that the study has is added, with the same bound if there is one.
    """

    def omit(configuration: ConfigurationRecord, keys: set[str]) -> dict[str, Any]:
        return {key: value for key, value in configuration.method.items() if key not in keys}

    counterparts: dict[str, str | None] = {}
    for protection, (is_present, keys) in _PROTECTIONS.items():
        if is_present(chosen):
            matches = (
                c.name for c in others if not is_present(c) and omit(c, keys) == omit(chosen, keys)
            )
            counterparts[protection] = next(matches, None)
    ordered = sorted(
        others,
        key=lambda c: (
            c.fairness.format_bound() != chosen.fairness.format_bound(),
            c.fairness.is_fair != chosen.fairness.is_fair,
        ),
    )
    for role, name in _REFERENCE_NAMES.items():
        match = next((other for other in ordered if other.tags.role == role), None)
        if match and chosen.tags.role != role:
            counterparts[name] = match.name
    return counterparts


def _describe_cost(
    key: str, other: str | None, name: str, means: pd.DataFrame, metric: str, gap: str
) -> str:
    if other is None:
        return f"The cost of {key} is not measured: no configuration differs only in that."
    before, after = means.loc[other], means.loc[name]
    change = 100 * (after[metric] - before[metric])
    subject = key.capitalize() if key in _PROTECTIONS else f"Against {key}, it"
    text = (
        f"{subject} {'gains' if change > 0 else 'costs'} {abs(change):.1f} points of "
        f"{metric.replace('_', ' ')}, and takes {gap} from {before[gap]:.3f} to {after[gap]:.3f}."
    )
    wider = [g for g in GAP_METRICS if g != gap and after[g] > before[g] + 0.01]
    changes = (f"{g} from {before[g]:.3f} to {after[g]:.3f}" for g in wider)
    return text + (f" It widens {' and '.join(changes)}." if wider else "")
