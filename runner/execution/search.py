"""A search's objective, and Optuna's proposals. Both read validation metrics only."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from fairveil.models.fairness.criteria import GAP_NAMES
from fairveil.models.goals import FairnessGoal
from fairveil.runner.analysis.requirements import get_acceptable_gap
from fairveil.runner.config.configurations import Configuration
from fairveil.runner.config.search import CONSTRAINED_PREFIX, Point, SearchConfig
from fairveil.runner.config.study import Study
from fairveil.runner.storage.records import TrialRecord

OBJECTIVE = "objective"
EXCESS_GAP_PENALTY = 2
_MINIMIZED_SUFFIXES = "gap", "rmse", "mae"


@dataclass(frozen=True)
class SearchObjective:
    search: SearchConfig
    acceptable_gap: float
    metric: str

    @classmethod
    def from_study(cls, study: Study) -> Self:
        assert study.search
        goals = [configuration.method.fairness for configuration in study.distinct_configurations]
        acceptable_gap = get_acceptable_gap(study.file.acceptable_gap, goals)
        return cls(study.search, acceptable_gap, study.search.resolve_metric(study.metric_names))

    def evaluate(self, metrics: Mapping[str, float], goal: FairnessGoal) -> float | None:
        """Return the objective to maximize, or None if `metrics` lacks the searched metric."""
        name = self.metric.replace(CONSTRAINED_PREFIX, "validation_")
        value = metrics.get(name, math.nan) * (-1 if name.endswith(_MINIMIZED_SUFFIXES) else 1)
        if name != self.metric:
            gap = metrics.get(f"validation_{GAP_NAMES[goal.measured_criterion]}", math.nan)
            value -= EXCESS_GAP_PENALTY * max(gap - self.acceptable_gap, 0)
        return None if math.isnan(value) else value


def propose_point(study: Study, records: Mapping[int, TrialRecord]) -> Point:
    """Return Optuna's next point, given the `records` of the study's trials so far.

    The searcher is rebuilt from `records` on each call, so a resumed study needs no other state. A
    configuration's value is the mean over its repeats, and a stopped trial contributes the metrics
    of its last epoch.
    """
    from ray.tune.search.optuna import OptunaSearch

    assert study.search
    objective = SearchObjective.from_study(study)
    values: dict[Configuration, list[float]] = defaultdict(list)
    for trial in study.trials:
        if trial.configuration.search_point and (record := records.get(trial.index)):
            value = objective.evaluate(record.metrics, trial.configuration.method.fairness)
            values[trial.configuration] += [] if value is None else [value]
    logger = logging.getLogger("optuna")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        space = OptunaSearch.convert_search_space(study.search.build_domains())
        seed = (study.file.seed + len(study.proposed_points)) % 2**32
        searcher = OptunaSearch(space, metric=OBJECTIVE, mode="max", seed=seed)
        for configuration, repeats in values.items():
            if repeats:
                searcher.add_evaluated_point(configuration.search_point or {}, fmean(repeats))
        return study.search.round_point(searcher.suggest("next") or {})
    finally:
        logger.setLevel(level)
