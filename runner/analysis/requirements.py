"""What a study requires of the model that it recommends, and how a trial measures up to that."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np
import pandas as pd

from fairveil.models.fairness.attributes import Attribute
from fairveil.models.fairness.bounds import RATIO_NAME, Bound, MaxGap, MinRatio, resolve_bounds
from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.fairness.decision_rule import DEFAULT_THRESHOLD
from fairveil.models.fairness.metrics.base import TaskMetrics
from fairveil.models.goals import Criterion, FairnessGoal
from fairveil.runner.analysis.privacy import TotalPrivacy
from fairveil.runner.analysis.wording import describe_limit
from fairveil.runner.storage.records import ConfigurationRecord, TrialStatus
from fairveil.tasks.output import ConstraintStatus

DEFAULT_ACCEPTABLE_GAP = 0.05
MAX_PLAUSIBLE_SCORE = 0.99  # of the AUC, or of the lower end of R²'s interval
MAX_RATE_ERROR = 0.01  # the largest deviation of the test positive rate from `selection_rate`
NO_RECOMMENDATION = "No configuration can be recommended."


@dataclass(frozen=True)
class Recommendation:
    subject: str
    metric: str  # the task's main one, or balanced accuracy where a threshold is not 0.5
    gap: str
    bounds: tuple[Bound, ...]  # that the recommended model must meet
    candidate_names: tuple[str, ...] = ()
    headline: str = NO_RECOMMENDATION
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    name: str | None = None  # the name of the recommended configuration
    closest: str | None = None  # `name`, or else the configuration that came closest to qualifying
    model: str | None = None
    comparison: pd.DataFrame | None = None  # test metrics of the choice and of its counterparts
    costs: tuple[str, ...] = ()
    cost_hints: tuple[str, ...] = ()  # what to run for each cost that is not measured
    publishing_cost: TotalPrivacy | None = None  # of `model` with its selection, if an ε covers it
    privacy: str = ""  # a sentence on the privacy cost of publishing `model`, if it is private

    @property
    def condition(self) -> str:
        return " and ".join(map(describe_limit, self.bounds))

    @property
    def limits(self) -> dict[str, float]:
        """The limit on each bounded metric."""
        return {bound.metric: bound.limit for bound in self.bounds}


def get_acceptable_gap(configured: float | None, goals: Iterable[FairnessGoal]) -> float:
    """Return `configured`, or else the crossed groups' smallest `max_gap`, or else the default."""
    gaps = (goal.max_gap for goal in goals if isinstance(goal.max_gap, float))
    return configured or min(gaps, default=DEFAULT_ACCEPTABLE_GAP)


def is_contradicted(recommendation: Recommendation, trial: pd.Series, goal: FairnessGoal) -> bool:
    """Tell whether the test rows of `trial` rule out its own bounds or the recommendation's."""

    def is_ruled_out(bound: Bound) -> bool:
        best_case = f"{RATIO_NAME}_high" if isinstance(bound, MinRatio) else "gap_low"
        value = trial.get(bound.attribute.name_metric(best_case), np.nan)
        is_measured = isinstance(bound, MinRatio) or bound.criterion == goal.measured_criterion
        return is_measured and pd.notna(value) and not bound.is_met_by(value)

    is_missed = str(trial.get("verdict")).startswith(ConstraintStatus.MISSED)
    return is_missed or any(map(is_ruled_out, recommendation.bounds))


def list_test_warnings(trial: pd.Series, goal: FairnessGoal) -> Iterator[str]:
    """Yield a warning if `trial` misses the selection rate of `goal`, or is nearly perfect."""
    rate = trial.get("positive_rate", goal.selection_rate)
    if goal.selection_rate and abs(rate - goal.selection_rate) > MAX_RATE_ERROR:
        yield f"It selects {rate:.1%} of the test rows, where {goal.selection_rate:.1%} was set."
    if trial.get("auc", trial.get("r2_low", 0)) > MAX_PLAUSIBLE_SCORE:
        yield "It is nearly perfect, so a column may leak the target. `fairveil check` names one."


def define_recommendation(
    subject: str,
    attributes: Sequence[Attribute],
    goals: list[FairnessGoal],
    trials: pd.DataFrame,
    acceptable_gap: float | None,
    metrics: TaskMetrics,
) -> Recommendation:
    """Return a `Recommendation` that has its metric and bounds, and no configuration yet.

    It requires the tightest of the configurations' bounds on each metric. `acceptable_gap` replaces
    those on the crossed groups' gap.
    """
    criterion: Criterion = next((goal.criterion for goal in goals if goal.criterion), "parity")
    bounds: dict[str, Bound] = {}
    for goal in goals:
        for bound in resolve_bounds(replace(goal, criterion=criterion), attributes, metrics):
            if bounds.setdefault(bound.metric, bound).is_met_by(bound.limit):
                bounds[bound.metric] = bound
    if acceptable_gap or not bounds:
        bound = MaxGap(attributes[0], criterion, acceptable_gap or DEFAULT_ACCEPTABLE_GAP, metrics)
        bounds[bound.metric] = bound
    thresholds = trials.reindex(columns=["threshold"])["threshold"].dropna()
    return Recommendation(
        subject,
        "balanced_accuracy" if thresholds.ne(DEFAULT_THRESHOLD).any() else metrics.names.main,
        GAP_NAMES[criterion],
        tuple(bounds.values()),
    )


def score_on_validation(
    trials: pd.DataFrame,
    recommendation: Recommendation,
    candidates: Mapping[str, ConfigurationRecord],
) -> pd.DataFrame:
    """Return each configuration's mean validation scores. No test metric is read.

    The column `bound` is the smallest gap that a bound of `recommendation` allows, and `excess` is
    the most by which a gap exceeds its bound. A configuration that was fitted to a bound is judged
    by the limit that it holds on new rows, which `supported` words. Beside such configurations, any
    other must clear the bound by a margin for its sampling error.
    """

    def compute_means(column: str) -> pd.Series:
        values = trials.reindex(columns=[column])[column].astype(float)
        return values.groupby(trials["configuration"], sort=False).mean()

    is_useful = trials.reindex(columns=["validation_useful"])["validation_useful"].eq(1)
    is_useful &= trials["status"].eq(TrialStatus.FINISHED)
    scores = pd.DataFrame(
        {
            "score": compute_means(f"validation_{recommendation.metric}"),
            "gap": compute_means(f"validation_{recommendation.gap}"),
            "gap_error": compute_means("validation_gap_error"),
            "epsilon": compute_means("epsilon_spent").round(2),
        }
    )
    highest_rate = compute_means("validation_dp_gap") / (
        1 - compute_means(f"validation_{RATIO_NAME}")
    ).clip(1e-9)
    highest_rate = highest_rate.mask(highest_rate == 0, 1)
    margin = pd.Series(0.0, scores.index)
    if trials.columns.str.startswith("supported_").any():
        confidence = max(record.fairness.confidence for record in candidates.values())
        margin = NormalDist().inv_cdf(confidence) * scores["gap_error"]
    allowed, excesses, claims = [], [], []
    for bound in recommendation.bounds:
        supported = compute_means(f"supported_{bound.metric}").round(9)
        value = supported.fillna(compute_means(f"validation_{bound.metric}"))
        slope = -highest_rate if isinstance(bound, MinRatio) else 1  # of the gap, by the metric
        excesses.append(slope * (value - bound.limit) + margin.where(supported.isna(), 0))
        allowed.append(bound.compute_allowed_gaps(highest_rate.to_numpy()[:, None]))
        claims.append(
            [
                describe_limit(replace(bound, limit=round(limit, 3))) if pd.notna(limit) else ""
                for limit in supported
            ]
        )
    steps = compute_means("encrypted_steps")
    return scores.assign(
        bound=np.min(allowed, axis=0),
        excess=pd.concat(excesses, axis=1).max(axis=1),
        supported=[" and ".join(filter(None, texts)) for texts in zip(*claims, strict=True)],
        is_usable=is_useful.groupby(trials["configuration"]).all()
        & scores[["score", "gap"]].notna().all(axis=1),
        is_existing=[candidates[name].is_existing for name in scores.index],
        is_plaintext=[not _used_ciphertexts(candidates[name], steps[name]) for name in steps.index],
    )


def _used_ciphertexts(configuration: ConfigurationRecord, step_count: float) -> bool:
    """Tell whether a fit ran on ciphertexts. `step_count` is NaN in format 2, where all did."""
    has_work = configuration.data["secret_key"] or step_count != 0
    return bool(configuration.tags.is_encrypted and has_work)
