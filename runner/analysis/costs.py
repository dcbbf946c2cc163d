"""The cost of a recommended model's protections, measured on the test rows."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from fairveil.runner.storage.records import ConfigurationRecord

GAP_METRICS = ["dp_gap", "tpr_gap", "fpr_gap"]
# Maps each protection to a predicate for a configuration that has it, and to its `method` keys.
_PROTECTIONS: dict[str, tuple[Callable[[ConfigurationRecord], object], set[str]]] = {
    "fairness": (
        lambda record: record.fairness.is_fair,
        {"fairness", "fairness_weight", "max_gap", "min_ratio", "confidence"},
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
    """Return a table of the test metrics of `chosen` and its counterparts, and a sentence on each.

    `means` has the mean test metrics, indexed by configuration name. The sentences compare its
    columns `metric` and `gap`.
    """
    counterparts = _find_counterparts(
        chosen, [record for record in others if record.data == chosen.data and record is not chosen]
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
    """Return the names of the configurations to compare `chosen` with.

    Each protection of `chosen` maps to the configuration that differs only in lacking it, or to
    None. Each kind of reference in `others` is added, preferably with the same fairness bound.
    """

    def omit_keys(configuration: ConfigurationRecord, keys: set[str]) -> dict[str, Any]:
        return {key: value for key, value in configuration.method.items() if key not in keys}

    counterparts: dict[str, str | None] = {}
    for protection, (is_present, keys) in _PROTECTIONS.items():
        if is_present(chosen):
            matches = (
                record.name
                for record in others
                if not is_present(record) and omit_keys(record, keys) == omit_keys(chosen, keys)
            )
            counterparts[protection] = next(matches, None)
    if "scored_table" in chosen.tags.input_types and not counterparts.get("fairness"):
        counterparts.pop("fairness", None)  # the comparison with the existing model gives that cost
    ordered = sorted(
        others,
        key=lambda record: (
            record.fairness.format_bound() != chosen.fairness.format_bound(),
            record.fairness.is_fair != chosen.fairness.is_fair,
        ),
    )
    for role, name in _REFERENCE_NAMES.items():
        match = next((other for other in ordered if other.tags.role == role), None)
        if match and chosen.tags.role != role:
            counterparts[name] = match.name
    return counterparts


def _describe_cost(
    key: str,
    counterpart_name: str | None,
    chosen_name: str,
    means: pd.DataFrame,
    metric: str,
    gap: str,
) -> str:
    if counterpart_name is None:
        return f"The cost of {key} is not measured: no configuration differs only in that."
    before, after = means.loc[counterpart_name], means.loc[chosen_name]
    change = 100 * (after[metric] - before[metric])
    subject = key.capitalize() if key in _PROTECTIONS else f"Against {key}, it"
    text = (
        f"{subject} {'gains' if change > 0 else 'costs'} {abs(change):.1f} points of "
        f"{metric.replace('_', ' ')}, and takes {gap} from {before[gap]:.3f} to {after[gap]:.3f}."
    )
    widened_gaps = [
        gap_name
        for gap_name in GAP_METRICS
        if gap_name != gap and after[gap_name] > before[gap_name] + 0.01
    ]
    changes = (
        f"{gap_name} from {before[gap_name]:.3f} to {after[gap_name]:.3f}"
        for gap_name in widened_gaps
    )
    return text + (f" It widens {' and '.join(changes)}." if widened_gaps else "")
