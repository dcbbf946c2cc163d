"""Plan a study for a given machine, without running it."""

from fairveil.models.system.resources import ComputeResources
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.execution.planning import TrialPlanner
from fairveil.runner.execution.preparation import DataPreparer

LAPTOP = ComputeResources(core_count=2, memory_bytes=8 * 2**30)


def create_planner(study, available=LAPTOP):
    preparer = DataPreparer(study, RaySession(), "cpu", print)
    return preparer, TrialPlanner(study, preparer, available)


def plan_groups(study, available=LAPTOP):
    _, planner = create_planner(study, available)
    return planner.group_trials(map(planner.plan_trial, study.trials))
