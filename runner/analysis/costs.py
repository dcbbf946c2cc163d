"""The cost of a recommended model's protections, measured on the test rows."""

import json
from collections.abc import Callable
from typing import Any

import pandas as pd

from fairveil.runner.analysis.task_wording.base import TaskWording
from fairveil.runner.analysis.wording import format_metric, join_phrases
from fairveil.runner.storage.records import ConfigurationRecord
from fairveil.tasks.config import SITE_PATH

# Maps each protection to a predicate for a configuration that has it, and to its `method` keys.
_PROTECTIONS: dict[str, tuple[Callable[[ConfigurationRecord], object], set[str]]] = {
    "fairness": (
        lambda record: record.fairness.is_fair,
        {"fairness", "fairness_weight", "max_gap", "min_ratio", "confidence"},
    ),
    "differential privacy": (lambda record: record.privacy.covers_model, {"epsilon", "delta"}),
    "encryption": (lambda record: record.tags.is_encrypted, {"encryption", "workers"}),
}
# Maps each `method` key that turns a protection on to the value that turns it off.
_OFF_VALUES = {
    "fairness_weight": 0,
    "encryption": "none",
    **dict.fromkeys(["max_gap", "min_ratio", "epsilon", "delta"]),
}
_REFERENCE_NAMES = {"existing": "your existing model", "reference": "boosted trees"}


def compare_costs(
    chosen: ConfigurationRecord,
    others: list[ConfigurationRecord],
    means: pd.DataFrame,
    metric: str,
    gap: str,
    wording: TaskWording[Any],
) -> tuple[pd.DataFrame, tuple[str, ...], tuple[str, ...]]:
    """Compare `chosen` with its counterparts among `others`.

    `means` has the mean test metrics, indexed by configuration name.

    Returns:
        A table of the test metrics, sentences on the columns `metric` and `gap`, and a hint on what
        to run for each cost that is not measured.
    """
    counterparts = _find_counterparts(
        chosen,
        [record for record in others if record.data == chosen.data and record is not chosen],
        _REFERENCE_NAMES | {"baseline": f"plain {wording.linear_model_name}"},
    )
    if chosen.data["secret_key"] or means.loc[chosen.name].get("encrypted_steps") == 0:
        counterparts.pop("encryption", None)  # it cannot be turned off, or nothing was encrypted
    if chosen.data["path"] == str(SITE_PATH):
        counterparts.pop("differential privacy", None)  # sites run no trial without it
    rows = {"the choice": chosen.name} | {
        f"without {key}" if key in _PROTECTIONS else key: other
        for key, other in counterparts.items()
        if other
    }
    columns = [metric, *wording.columns.scores, gap, wording.columns.second_gap, "epsilon_spent"]
    comparison = means.reindex(index=list(rows.values()), columns=list(dict.fromkeys(columns)))
    comparison = comparison.dropna(axis=1, how="all").reset_index()
    comparison.insert(0, "role", list(rows))
    sentences = [
        _describe_cost(key, means.loc[other], means.loc[chosen.name], metric, gap, wording)
        for key, other in counterparts.items()
        if other
    ]
    if unmeasured := [key for key, other in counterparts.items() if not other]:
        sentences.append(f"The cost of {join_phrases(unmeasured)} is not measured: see below.")
    hints = tuple(_describe_measuring_grid(chosen, protection) for protection in unmeasured)
    return comparison, tuple(sentences), hints


def build_measuring_grid(chosen: ConfigurationRecord, protection: str) -> list[dict[str, list]]:
    """Return a study's `grid` that has `chosen`, and its counterpart without `protection`."""
    keys = [
        key
        for key in _OFF_VALUES
        if key in _PROTECTIONS[protection][1] and chosen.method.get(key) is not None
    ]
    return [
        {key: [value] for key, value in chosen.varied.items()}
        | {f"method.{key}": [values[key]] for key in keys}
        for values in (chosen.method, _OFF_VALUES)
    ]


def _describe_measuring_grid(chosen: ConfigurationRecord, protection: str) -> str:
    grid = json.dumps(build_measuring_grid(chosen, protection), ensure_ascii=False)
    new_epsilon = ", which spends its own ε" if chosen.privacy.covers_model else ""
    return f"To measure the cost of {protection}, run a new study{new_epsilon}, with grid: {grid}"


def _find_counterparts(
    chosen: ConfigurationRecord, others: list[ConfigurationRecord], reference_names: dict[str, str]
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
    for role, name in reference_names.items():
        match = next((other for other in ordered if other.tags.role == role), None)
        if match and chosen.tags.role != role:
            counterparts[name] = match.name
    return counterparts


def _describe_cost(
    key: str, before: pd.Series, after: pd.Series, metric: str, gap: str, wording: TaskWording[Any]
) -> str:
    """Return a sentence on the protection or the reference `key`, whose metrics are `before`."""
    change = after[metric] - before[metric]
    gap_before = f"{100 * before[gap]:.1f} points"
    subject = f"Against {key}, whose gap is {gap_before}, it"
    if key in _PROTECTIONS:
        subject = key.capitalize()
    size = wording.format_score_change(change)
    amount = f"{'gains' if change > 0 else 'costs'} {size} of" if size else "costs no"
    text = f"{subject} {amount} {format_metric(metric)}"
    return f"{text}, and without it the gap is {gap_before}." if key == "fairness" else f"{text}."
