"""The trials that remain to run, refilled by an adaptive search."""

from collections.abc import Callable, Iterator

from fairveil.runner.config.study import Study
from fairveil.runner.execution.planning import PlannedTrial, TrialGroup, TrialPlanner
from fairveil.runner.execution.search import propose_point
from fairveil.runner.storage.checkpoint import StudyCheckpoint


class TrialQueue:
    """A queue of planned trials, in groups that share their set-up.

    Every known trial is planned at once, so that an invalid one is rejected before any runs.
    """

    def __init__(
        self,
        study: Study,
        planner: TrialPlanner,
        checkpoint: StudyCheckpoint,
        on_proposal: Callable[[], None],
    ) -> None:
        """Plan the remaining trials. `pop_trial` calls `on_proposal` when it adds trials."""
        self._study, self._planner, self._checkpoint = study, planner, checkpoint
        self._on_proposal = on_proposal
        remaining = (trial for trial in study.trials if not checkpoint.is_terminal(trial.index))
        self._groups = planner.group_trials(
            list(map(planner.plan_trial, remaining)) or self._propose_trials()
        )

    @property
    def pending(self) -> list[PlannedTrial]:
        return [planned for group in self._groups for planned in group.pending]

    @property
    def remaining_count(self) -> int:
        return len(self.pending) + self._study.file.repeats * self._study.remaining_proposal_count

    def iterate_groups(self) -> Iterator[TrialGroup]:
        while self._groups:
            yield self._groups.pop(0)

    def pop_trial(self, group: TrialGroup) -> PlannedTrial | None:
        """Remove and return the next trial of `group`, or return None if the group is finished.

        If the queue is empty, an adaptive search proposes more trials. A proposal that `group`
        cannot accept starts the next group.
        """
        if not (group.pending or self._groups) and self._study.remaining_proposal_count:
            proposed = self._propose_trials()
            self._on_proposal()
            if all(map(group.accepts, proposed)):
                group.pending.extend(proposed)
            else:
                self._groups = self._planner.group_trials(proposed)
        return group.pending.pop(0) if group.pending else None

    def _propose_trials(self) -> list[PlannedTrial]:
        planned: list[PlannedTrial] = []
        while self._study.remaining_proposal_count and not planned:
            trials = self._study.add_proposal(propose_point(self._study, self._checkpoint.records))
            planned = list(map(self._planner.plan_trial, trials))
        return planned
