"""Say which group a model leaves worst off, in which way, and how sure that is."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fairveil.runner.analysis.disparity import MIN_GROUP_SIZE, Disparity, GroupComparison
from fairveil.runner.analysis.wording import (
    DISADVANTAGES,
    EFFECT_CONDITIONS,
    Fact,
    PositiveEffect,
    TargetNames,
    describe_accuracy,
    describe_constant_model,
    describe_four_fifths_rule,
    format_count,
    join_phrases,
    quote_name,
)

NO_DISPARITY = "No group is shown to be worse off."


@dataclass(frozen=True)
class GroupFindings:
    """The findings on one model's groups.

    If `effect` is None, it is not known whether a positive decision harms or helps, and there is a
    finding for each case.
    """

    comparison: GroupComparison
    metrics: Mapping[str, float]  # of all rows
    names: TargetNames
    effect: PositiveEffect | None = None

    @property
    def is_constant(self) -> bool:
        return self.metrics["positive_rate"] in (0, 1)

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

    @property
    def headline(self) -> str:
        if self.is_constant:
            return "Every row gets the same decision."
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

    def list_main_facts(self) -> list[Fact]:
        """Return the facts on the worst-off groups, on the very small ones, and on the accuracy."""
        facts = [
            Fact(
                "Finding" if self.effect else EFFECT_CONDITIONS[effect].capitalize(),
                self._describe_disparity(effect, disparity),
            )
            for effect, disparity in self.disparities.items()
            if disparity.is_clear
        ]
        if self.is_constant:
            facts.append(Fact("Finding", describe_constant_model(self.metrics)))
        elif not facts:
            facts += [
                Fact("Finding", self._describe_disparity(*pair))
                for pair in list(self.disparities.items())[:1]
            ]
        if self.comparison.small_groups:
            facts.append(Fact("Set apart", self._describe_small_groups()))
        if pd.notna(self.metrics["accuracy"]):
            facts.append(Fact("Accuracy", describe_accuracy(self.metrics)))
        return facts

    def list_selection_facts(self) -> list[Fact]:
        """Return the fact on the selection rates and the four-fifths rule, if they are defined."""
        is_harmful = self.effect == "harmful"
        disparity = self.comparison.find_disparity("positive_rate", is_high_worse=is_harmful)
        check = self.comparison.check_four_fifths_rule(is_positive_favorable=not is_harmful)
        if self.is_constant or not (disparity and check):
            return []
        sentences = [describe_four_fifths_rule(check, self.effect)]
        if all(other.rate != "positive_rate" for other in self.disparities.values()):
            sentences.insert(0, self.names.describe_rates("positive_rate", disparity.values))
        return [Fact("Selection", " ".join(sentences))]

    def _describe_disparity(self, effect: PositiveEffect, disparity: Disparity) -> str:
        gap, rates = disparity.gap, self.names.describe_rates(disparity.rate, disparity.values)
        size = (
            f"The {'wider ' if len(disparity.values) > 2 else ''}gap is {100 * gap.value:.1f} "
            f"points, and could be {100 * gap.low:.1f} to {100 * gap.high:.1f}"
        )
        if not disparity.is_clear:
            return f"{rates} {size}, so it may be chance."
        verdict = "not chance" if gap.low >= 0.0005 else "barely beyond chance"
        text = f"{rates} {size}, so it is {verdict}."
        if not self.effect:
            disadvantage = DISADVANTAGES[effect, disparity.rate]
            text = f"{quote_name(disparity.worst_group)} is {disadvantage}. {text}"
        if tied := list(map(quote_name, disparity.tied_groups)):
            text += f" {join_phrases(tied, 3)} may be as badly off."
        return text

    def _describe_small_groups(self) -> str:
        small_groups = self.comparison.small_groups
        listed = [
            f"{quote_name(group)} ({format_count(size, 'row')})"
            for group, size in small_groups.items()
        ]
        text = f"With under {MIN_GROUP_SIZE} rows, rates are unreliable: {join_phrases(listed, 3)}."
        for effect in self.disparities:
            disparity = _find_main_disparity(effect, self.comparison.include_small_groups())
            if disparity and disparity.is_clear and disparity.worst_group in small_groups:
                disadvantage = DISADVANTAGES[effect, disparity.rate]
                text += f" Even so, {quote_name(disparity.worst_group)} is clearly {disadvantage}."
        return text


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
