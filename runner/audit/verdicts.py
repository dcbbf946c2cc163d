"""Judge each bound over all rows and in each period, with one false-alarm rate for all checks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import pandas as pd

from fairveil.core.errors import format_names
from fairveil.models.fairness.bounds import Bound, BoundCheck
from fairveil.models.fairness.checks import WeightedCounts, check_bound
from fairveil.models.fairness.metrics.binary import BINARY_METRICS
from fairveil.runner.analysis.wording import describe_check, format_count, quote_name

FALSE_ALARM_RATE = 0.05  # of one audit, if the model is within all of its bounds


class Verdict(StrEnum):
    VIOLATED = "violated"  # the whole interval is past the bound
    HOLDS = "holds"  # the whole interval is within the bound
    INCONCLUSIVE = "inconclusive"  # the interval contains the bound
    UNDEFINED = "undefined"  # the metric has no value


_PHRASES = {
    Verdict.VIOLATED: "it is violated",
    Verdict.HOLDS: "it holds",
    Verdict.INCONCLUSIVE: "the rows are too few to tell",
    Verdict.UNDEFINED: "it cannot be measured",
}


def get_verdict(check: BoundCheck) -> Verdict:
    if math.isnan(check.value):
        return Verdict.UNDEFINED
    if check.is_violated:
        return Verdict.VIOLATED
    return Verdict.HOLDS if check.is_confirmed else Verdict.INCONCLUSIVE


@dataclass(frozen=True)
class BoundHistory:
    """The checks of one bound."""

    overall: BoundCheck
    by_period: dict[str, BoundCheck]
    confidence: float  # of each check's interval

    @property
    def verdict(self) -> Verdict:
        """`VIOLATED` if any period violates the bound, and otherwise the verdict on all rows."""
        if Verdict.VIOLATED in map(get_verdict, self.by_period.values()):
            return Verdict.VIOLATED
        return get_verdict(self.overall)

    def describe(self) -> str:
        """State the verdict on the bound, over all rows and by period."""
        check, overall = self.overall, get_verdict(self.overall)
        text = f"Bound {check.bound.format_condition()}: "
        if self.verdict != overall:
            name = self._list_periods(Verdict.VIOLATED)[-1]
            text += (
                f"it is violated in period {name!r}, {self._format_value(self.by_period[name])}. "
            )
        if self.by_period:
            text += "over all rows, " if self.verdict == overall else "Over all rows, "
        if overall != Verdict.UNDEFINED:
            text += f"{_PHRASES[overall]}, {self._format_value(check)}."
        elif check.bound.criterion == "parity" and check.bound.metrics is not BINARY_METRICS:
            text += f"{_PHRASES[overall]}, because too few groups have rows with a weight."
        elif check.bound.criterion == "parity":
            text += f"{_PHRASES[overall]}, because too few groups get a positive decision."
        else:
            text += f"{_PHRASES[overall]}, because too few groups have the outcomes it compares."
        clauses = []
        for verdict, phrase in _PHRASES.items():
            if names := self._list_periods(verdict):
                is_listed = verdict in (Verdict.VIOLATED, Verdict.UNDEFINED)
                listing = f" ({format_names(names)})" if is_listed else ""
                clauses.append(f"{phrase} in {len(names)}{listing}")
        if len(self.by_period) > 1:
            text += f" Of the {len(self.by_period)} periods, {'; '.join(clauses)}."
        return text

    def summarize(self) -> str:
        """State the verdict in plain words, by the last period that violates the bound, if any."""
        check, scope = self.overall, " over all periods" if self.by_period else ""
        if names := self._list_periods(Verdict.VIOLATED):
            check, scope = self.by_period[names[-1]], f" in period {quote_name(names[-1])}"
        text = describe_check(check, scope)
        if self.confidence != 1 - FALSE_ALARM_RATE and not math.isnan(check.value):
            text = f"{text.removesuffix('.')} ({100 * self.confidence:.4g}% interval)."
        if len(names) > 1:
            text += f" It also does in {format_count(len(names) - 1, 'earlier period')}."
        return text

    def _list_periods(self, verdict: Verdict) -> list[str]:
        return [name for name, check in self.by_period.items() if get_verdict(check) == verdict]

    def _format_value(self, check: BoundCheck) -> str:
        interval = f"{100 * self.confidence:.4g}% interval {check.low:.3f} to {check.high:.3f}"
        return f"with a value of {check.value:.3f} ({interval})"


def check_bounds(
    bounds: Sequence[Bound], overall: WeightedCounts, by_period: Mapping[str, WeightedCounts]
) -> list[BoundHistory]:
    """Check each of `bounds`, and divide `FALSE_ALARM_RATE` equally among all the checks."""
    # A single period has all the rows, so its check repeats the overall one.
    row_set_count = 1 + len(by_period) if len(by_period) > 1 else 1
    alpha = FALSE_ALARM_RATE / max(1, len(bounds) * row_set_count)
    return [
        BoundHistory(
            check_bound(bound, overall, alpha),
            {name: check_bound(bound, counts, alpha) for name, counts in by_period.items()},
            1 - alpha,
        )
        for bound in bounds
    ]


def build_bounds_table(histories: Sequence[BoundHistory]) -> pd.DataFrame:
    """Return a row for each check. Its `period` is missing for the check on all rows."""
    return pd.DataFrame(
        {
            "bound": check.bound.format_condition(),
            "period": period,
            "metric": check.bound.metric,
            "limit": check.bound.limit,
            "value": check.value,
            "low": check.low,
            "high": check.high,
            "confidence": history.confidence,
            "verdict": get_verdict(check).value,
        }
        for history in histories
        for period, check in [(None, history.overall), *history.by_period.items()]
    )
