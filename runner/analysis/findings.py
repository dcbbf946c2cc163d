"""Say which group a model leaves worst off, in which way, and how sure that is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.checks import WeightedCounts
from fairveil.models.target import BinaryTarget
from fairveil.runner.analysis.disparity import MIN_GROUP_SIZE, Disparity, GroupComparison
from fairveil.runner.analysis.task_wording.base import TaskWording
from fairveil.runner.analysis.task_wording.lookup import get_task_wording
from fairveil.runner.analysis.wording import (
    DISADVANTAGES,
    EFFECT_CONDITIONS,
    Fact,
    PositiveEffect,
    RateName,
    TargetNames,
    describe_four_fifths_rule,
    format_count,
    join_phrases,
    quote_name,
)
from fairveil.tasks.output import Evaluation

NO_DISPARITY = "No group is shown to be worse off."
NO_DIFFERENCE = "No two groups are shown to differ."


@dataclass(frozen=True)
class GroupFindings(ABC):
    """The findings on one model's groups."""

    comparison: GroupComparison
    evaluation: Evaluation
    wording: TaskWording[Any]

    @property
    @abstractmethod
    def disparities(self) -> Mapping[Any, Disparity]:
        """The disparities that the facts state. A constant model has none."""

    @property
    def is_constant(self) -> bool:
        totals = self.comparison.counts.weights.sum(axis=0, keepdims=True)
        rates, _ = self.comparison.metrics.compute_compared_rates(totals, "parity")
        return bool(np.isin(rates, (0, 1)).all())

    @property
    def headline(self) -> str:
        if self.is_constant:
            return f"Every row gets the same {self.wording.metrics.output_name}."
        return self._describe_main_disparity()

    def list_main_facts(self) -> list[Fact]:
        """Return the facts on the disparities, on the very small groups, and on the performance."""
        facts = self._list_disparity_facts()
        if self.is_constant:
            facts.append(Fact("Finding", self.wording.describe_constant_model(self.evaluation)))
        facts += self.list_group_facts()
        if self.comparison.small_groups:
            facts.append(Fact("Set apart", self._describe_small_groups()))
        return facts + self.wording.list_performance_facts(self.evaluation)

    def list_group_facts(self) -> list[Fact]:
        """Return the task's further facts on the groups that are not very small."""
        groups = [
            group
            for group, rates in self.evaluation.group_rates.items()
            if rates["rows"] and group not in self.comparison.small_groups
        ]
        return self.wording.list_group_facts(self.evaluation, groups)

    def list_selection_facts(self) -> list[Fact]:
        """Return the fact on the selection rates and the four-fifths rule, if they are defined."""
        return []

    @abstractmethod
    def _describe_main_disparity(self) -> str: ...

    @abstractmethod
    def _list_disparity_facts(self) -> list[Fact]: ...

    def _describe_size(self, disparity: Disparity) -> str:
        """Return sentences on the rates of `disparity`, and on whether their gap is chance."""
        gap, verdict = disparity.gap, "may be chance"
        if disparity.is_clear:
            verdict = "is not chance" if gap.low >= 0.0005 else "is barely beyond chance"
        return (
            f"{self.wording.describe_disparity(disparity, self.evaluation)} "
            f"The {'wider ' if len(disparity.values) > 2 else ''}gap is {100 * gap.value:.1f} "
            f"points, and could be {100 * gap.low:.1f} to {100 * gap.high:.1f}, so it {verdict}."
        )

    def _describe_small_groups(self) -> str:
        listed = [
            f"{quote_name(group)} ({format_count(size, 'row')})"
            for group, size in self.comparison.small_groups.items()
        ]
        return f"With under {MIN_GROUP_SIZE} rows, rates are unreliable: {join_phrases(listed, 3)}."


class DifferenceFindings(GroupFindings):
    """The findings on classes or an amount, where no prediction is known to harm or to help."""

    @cached_property
    def disparities(self) -> dict[RateName, Disparity]:
        """The widest disparity in each of the task's rates. A group with a high rate is first."""
        compared, free = self.wording.rates["parity"]
        found = (
            self.comparison.find_disparity(rate, is_high_worse=True) for rate in (*compared, *free)
        )
        return {} if self.is_constant else {item.rate: item for item in found if item}

    def _describe_main_disparity(self) -> str:
        clear = (disparity for disparity in self.disparities.values() if disparity.is_clear)
        if not (disparity := next(clear, None)):
            return NO_DIFFERENCE
        first, *_, last = map(quote_name, disparity.values)
        event = self.wording.describe_event(disparity, self.evaluation)
        return f"The widest clear difference is between {first} and {last}, in {event}."

    def _list_disparity_facts(self) -> list[Fact]:
        return [
            Fact("Other gap" if index else "Finding", self._describe_size(disparity))
            for index, disparity in enumerate(self.disparities.values())
            if disparity.is_clear or not index
        ]


@dataclass(frozen=True)
class SelectionFindings(GroupFindings):
    """The findings on two labels, which name the group that is worst off.

    If `effect` is None, it is not known whether a positive decision harms or helps, and there is a
    finding for each case.
    """

    effect: PositiveEffect | None = None

    @property
    def is_constant(self) -> bool:
        return self.evaluation.metrics["positive_rate"] in (0, 1)

    @cached_property
    def disparities(self) -> dict[PositiveEffect, Disparity]:
        """The main disparity under each effect that is considered.

        It names a very small group only if that is clearly worse off, and no other group is.
        """
        disparities = {}
        for effect in [self.effect] if self.effect else EFFECT_CONDITIONS:
            comparisons = self.comparison, self.comparison.include_small_groups()
            if not self.is_constant and (disparity := _find_main_disparity(effect, *comparisons)):
                disparities[effect] = disparity
        return disparities

    def _describe_main_disparity(self) -> str:
        clear = {
            effect: disparity
            for effect, disparity in self.disparities.items()
            if disparity.is_clear
        }
        if not clear:
            return NO_DISPARITY
        if self.effect:
            disparity = clear[self.effect]
            disadvantage = DISADVANTAGES[self.effect, disparity.rate]
            return f"Worst off: {quote_name(disparity.worst_group)}, {disadvantage}."
        cases = (
            f"{quote_name(disparity.worst_group)} {EFFECT_CONDITIONS[effect]}"
            for effect, disparity in clear.items()
        )
        return f"Worst off: {', '.join(cases)}."

    def _list_disparity_facts(self) -> list[Fact]:
        facts = [
            Fact(
                "Finding" if self.effect else EFFECT_CONDITIONS[effect].capitalize(),
                self._describe_disparity(effect, disparity),
            )
            for effect, disparity in self.disparities.items()
            if disparity.is_clear
        ]
        return facts or [
            Fact("Finding", self._describe_disparity(*pair))
            for pair in list(self.disparities.items())[:1]
        ]

    def list_selection_facts(self) -> list[Fact]:
        is_harmful = self.effect == "harmful"
        disparity = self.comparison.find_disparity("positive_rate", is_high_worse=is_harmful)
        check = self.comparison.check_four_fifths_rule(is_positive_favorable=not is_harmful)
        if self.is_constant or not (disparity and check):
            return []
        sentences = [describe_four_fifths_rule(check, self.effect)]
        if all(other.rate != "positive_rate" for other in self.disparities.values()):
            sentences.insert(0, self.wording.describe_disparity(disparity, self.evaluation))
        return [Fact("Selection", " ".join(sentences))]

    def _describe_disparity(self, effect: PositiveEffect, disparity: Disparity) -> str:
        text = self._describe_size(disparity)
        if not disparity.is_clear:
            return text
        if not self.effect:
            disadvantage = DISADVANTAGES[effect, disparity.rate]
            text = f"{quote_name(disparity.worst_group)} is {disadvantage}. {text}"
        if tied := list(map(quote_name, disparity.tied_groups)):
            text += f" {join_phrases(tied, 3)} may be as badly off."
        return text

    def _describe_small_groups(self) -> str:
        text, small_groups = super()._describe_small_groups(), self.comparison.small_groups
        for effect in self.disparities:
            disparity = _find_main_disparity(effect, self.comparison.include_small_groups())
            if disparity and disparity.is_clear and disparity.worst_group in small_groups:
                disadvantage = DISADVANTAGES[effect, disparity.rate]
                text += f" Even so, {quote_name(disparity.worst_group)} is clearly {disadvantage}."
        return text


def create_findings(
    evaluation: Evaluation,
    counts: WeightedCounts,
    attribute: Attribute,
    names: TargetNames,
    effect: PositiveEffect | None = None,
) -> GroupFindings:
    """Return the findings on the groups of `attribute`, for the task of `evaluation.target`.

    `counts` are those of that task's `TaskMetrics`. Only two labels have an `effect`.
    """
    wording = get_task_wording(evaluation.target, names)
    comparison = GroupComparison(counts, attribute, wording.metrics)
    if isinstance(evaluation.target, BinaryTarget):
        return SelectionFindings(comparison, evaluation, wording, effect)
    return DifferenceFindings(comparison, evaluation, wording)


def _find_main_disparity(effect: PositiveEffect, *comparisons: GroupComparison) -> Disparity | None:
    """Return the first clear disparity, or else the first that is defined.

    Within each of `comparisons`, the rate of the error that harms precedes the selection rate.
    """
    candidates = [
        disparity
        for comparison in comparisons
        for rate_effect, rate in DISADVANTAGES
        if rate_effect == effect
        and (disparity := comparison.find_disparity(rate, is_high_worse=effect == "harmful"))
    ]
    return max(candidates, key=lambda disparity: disparity.is_clear, default=None)
