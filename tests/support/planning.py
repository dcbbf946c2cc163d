"""Plan a study for a given machine, without running it."""

from functools import partial

from fairveil.core.system.resources import ComputeResources
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.execution.image_source import BackboneRunner
from fairveil.runner.execution.planning import TrialPlanner, needs_driver_node, validate_guarantees
from fairveil.runner.execution.preparation import DatasetPreparer, SourceCatalog, SourceLoader
from fairveil.tasks.splits.table import load_labeled_table

LAPTOP = ComputeResources(core_count=2, memory_bytes=8 * 2**30)


def create_catalog(study):
    load_table = partial(load_labeled_table, plugins=study.plugins, frames=study.frames)
    return SourceCatalog(
        SourceLoader(load_table, BackboneRunner(RaySession(), "cpu", print), study.privacy)
    )


def create_planner(study, available=LAPTOP, schemas=None):
    catalog, configurations = create_catalog(study), study.distinct_configurations
    validate_guarantees(configurations, catalog, seed=study.file.seed, resplit=study.file.resplit)
    preparer = DatasetPreparer(catalog, {} if schemas is None else schemas)
    return TrialPlanner(preparer, available, needs_driver_node(configurations, catalog))


def plan_groups(study, available=LAPTOP):
    planner = create_planner(study, available)
    return planner.group_trials(map(planner.plan_trial, study.trials))
