"""The plain words in which summaries state figures, for a reader who knows no column name.

The sentences that differ between tasks are in `task_wording`.
"""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fairveil.models.fairness.bounds import Bound, BoundCheck, MinRatio
from fairveil.models.fairness.metrics.binary import BinaryMetrics
from fairveil.models.fairness.metrics.multiclass import MulticlassMetrics
from fairveil.models.fairness.metrics.regression import RegressionMetrics

# Two labels have the first three, and each of several classes the next two. "exceedance" is the
# fraction of the predictions that are over some amount.
RateName = Literal["positive_rate", "tpr", "fpr", "rate", "recall", "exceedance"]
PositiveEffect = Literal["harmful", "favorable"]  # of a positive decision, for whoever gets it
MAX_NAME_WIDTH = 48
RATE_TITLES: dict[RateName, str] = {
    "positive_rate": "Selected",
    "fpr": "Wrongly selected",
    "tpr": "Rightly selected",
}
# Maps an effect and a rate to the disadvantage of the group that is worst off by that rate.
DISADVANTAGES: dict[tuple[PositiveEffect, RateName], str] = {
    ("harmful", "fpr"): "wrongly selected more often",
    ("harmful", "positive_rate"): "selected more often",
    ("favorable", "tpr"): "wrongly rejected more often",
    ("favorable", "positive_rate"): "selected less often",
}
EFFECT_CONDITIONS: dict[PositiveEffect, str] = {
    "harmful": "if selection harms",
    "favorable": "if selection helps",
}
# The glossary's terms that have a meaning only for two labels.
BINARY_TERMS = (
    *("min_ratio", "positive_rate", "selection_rate_ratio", "four-fifths rule"),
    *("tpr", "fpr", "eo_gap", "precision"),
)
_COMPARED_RATES = {
    (BinaryMetrics, "parity"): "selection rates",
    (BinaryMetrics, "opportunity"): "rates of wrong rejection",
    (BinaryMetrics, "odds"): "error rates",
    (MulticlassMetrics, "parity"): "class rates",
    (MulticlassMetrics, "opportunity"): "class recalls",
    (RegressionMetrics, "parity"): "predicted amounts",
}
_METRIC_TITLES = {"r2": "R²"}


class Fact(NamedTuple):
    label: str
    text: str


@dataclass(frozen=True)
class Summary:
    """The first screen of a report, which the console and MLflow's description repeat."""

    subject: str
    headline: str
    facts: Sequence[Fact] = ()
    protections: Sequence[Fact] = ()  # each label names a party, and its text what holds against it
    details: Sequence[Fact] = ()  # these follow the protections
    warnings: Sequence[str] = ()
    model: str | None = None  # relative to the output directory

    def list_lines(self) -> list[str]:
        """Return the facts, the protections and the details as plain text, one on each line."""
        protections = (Fact(f"Privacy against {party}", text) for party, text in self.protections)
        return [f"{label}: {text}" for label, text in (*self.facts, *protections, *self.details)]


@dataclass(frozen=True)
class TargetNames:
    """The name of a target, and those of its negative and its positive label or of its classes."""

    target: str = ""
    labels: Sequence[str] = ()

    def describe_rows(self, rate: RateName) -> str:
        """Return the rows over which `rate` is computed, as a noun phrase."""
        if rate == "positive_rate":
            return "all rows"
        return self.describe_label_rows(self.labels[rate == "tpr"])

    def describe_label_rows(self, label: str) -> str:
        """Return the rows whose true label or class is `label`, as a noun phrase."""
        is_column = self.target and not set(self.target) & set("<>=")
        column = quote_name(self.target) if is_column else "outcome"
        return f"rows whose true {column} is {quote_name(label)}"


def count_columns(text: str) -> int:
    """Return the width of `text` in columns, of which an East Asian character takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def shorten_name(name: str, max_width: int = MAX_NAME_WIDTH) -> str:
    """Cut the middle out of a long `name`, since similar names often differ only at their ends."""
    text = name = " ".join(name.split())
    length = min(len(name), max_width + 1)
    while count_columns(text) > max_width and (length := length - 1) > 3:
        tail_length = (length - 1) // 3
        text = f"{name[: length - 1 - tail_length]}…{name[-tail_length:]}"
    return text


def quote_name(name: str) -> str:
    """Quote `name` for a sentence. Right-to-left text is isolated from the numbers around it."""
    text = shorten_name(name)
    if any(unicodedata.bidirectional(character) in ("R", "AL") for character in text):
        text = f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"
    return f"“{text}”"


def join_phrases(phrases: Sequence[str], max_count: int = 4) -> str:
    """Join `phrases` with commas and a final "and". Those past `max_count` are only counted."""
    if len(phrases) > max_count:
        phrases = [*phrases[: max_count - 1], f"{len(phrases) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_amount(amount: float, scale: float) -> str:
    """Format `amount` with the decimals that would show `scale` to three significant digits.

    If `scale` is not positive, `amount` itself gets three significant digits.
    """
    scale = scale if scale > 0 else abs(amount)
    decimal_count = max(0, 2 - math.floor(math.log10(scale))) if 0 < scale < math.inf else 0
    return f"{amount:z,.{decimal_count}f}"


def format_metric(metric: str) -> str:
    """Return the name of the column `metric` for a sentence."""
    return _METRIC_TITLES.get(metric, metric.replace("_", " "))


def describe_limit(bound: Bound) -> str:
    """Return `bound` as a noun phrase, such as "the 5-point limit on the gap in error rates"."""
    by_attribute = f" by {shorten_name(bound.attribute.name)}" if bound.attribute.is_part else ""
    if isinstance(bound, MinRatio):
        return f"the {100 * bound.limit:g}% minimum for the ratio of selection rates{by_attribute}"
    rates = _COMPARED_RATES[type(bound.metrics), bound.criterion]
    return f"the {100 * bound.limit:g}-point limit on the gap in {rates}{by_attribute}"


def describe_measurement(check: BoundCheck) -> str:
    """Return the value and the interval of `check` as a clause, in points or in percent."""
    # A value that would round to the limit gets a second decimal.
    digits = 2 if 0 < abs(check.value - check.bound.limit) < 0.0005 else 1
    value, low, high = (f"{100 * x:.{digits}f}" for x in (check.value, check.low, check.high))
    if isinstance(check.bound, MinRatio):
        return f"we measured {value}%, and it could be {low}% to {high}%"
    return f"we measured {value}, and it could be {low} to {high}"


def describe_check(check: BoundCheck, scope: str = "", confidence: float | None = None) -> str:
    """Return one sentence that says whether the bound of `check` is met.

    Args:
        check: The bound, and its metric's value and interval.
        scope: A phrase that follows the limit, such as " in period “2026-06”".
        confidence: The confidence with which training holds the bound on new rows, if it does. It
            settles a value that is within the bound and whose interval is not.
    """
    limit = describe_limit(check.bound) + scope
    if math.isnan(check.value):
        outputs = f"{check.bound.metrics.output_name}s and outcomes"
        return f"Too few groups have the {outputs} to check {limit}."
    if check.is_confirmed:
        answer = f"Meets {limit}"
    elif check.is_violated:
        answer = f"Violates {limit}"
    elif confidence and check.bound.is_met_by(check.value):
        answer = (
            f"Meets {limit}, with {100 * confidence:g}% confidence from the rows it was fitted to. "
            "The test rows agree, less precisely"
        )
    else:
        answer = f"Not shown to meet {limit}"
    return f"{answer}: {describe_measurement(check)}."


def describe_four_fifths_rule(check: BoundCheck, effect: PositiveEffect | None) -> str:
    """Return a sentence on `check`, whose metric is the ratio of the favorable decision's rates."""
    decision = "not being selected" if effect == "harmful" else "selection"
    answer = "is not shown to meet"
    if check.is_confirmed or check.is_violated:
        answer = "meets" if check.is_confirmed else "fails"
    opening = "It" if effect else f"{EFFECT_CONDITIONS['favorable'].capitalize()}, it"
    return (
        f"{opening} {answer} the four-fifths rule, by which the lowest rate of {decision} must be "
        f"80% of the highest: {describe_measurement(check)}."
    )


def describe_epsilon(epsilon: float, delta: float, unit: str = "person") -> str:
    """Return a sentence on what (`epsilon`, `delta`) means for one `unit`, a person or a row.

    A test between two equally likely neighboring tables is right with a probability of at most
    1 − (1 − δ) / (1 + exp(ε)) (Kairouz et al., 2015). The percentage is rounded up.
    """
    record = "a person's data" if unit == "person" else "a person's row"
    percentage = math.ceil(100 * (1 - (1 - delta) / (1 + math.exp(min(epsilon, 50)))))
    if percentage > 99:
        return f"That is weak: it does not rule out a sure guess of whether {record} was used."
    text = f"A guess of whether {record} was used, from even odds, is right at most {percentage}%"
    return f"{text} of the time{', which is weak protection' if percentage > 96 else ''}."


def describe_leak(leak_auc: float) -> str:
    """Return sentences on how well an attacker reads the group from a latent, by `leak_auc`."""
    degree = (
        "largely hides" if leak_auc <= 0.6 else "partly hides" if leak_auc <= 0.7 else "reveals"
    )
    return (
        f"The model's inner representation (its latent) {degree} the group. Given the latents of "
        "one person in a group and one outside it, our attacker tells which is which "
        f"{leak_auc:.0%} of the time. Guessing gives 50%, and a stronger attacker may do better."
    )
