"""Make the validations that `run` makes before training, without starting Ray or a backbone."""

from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study
from fairveil.runner.execution.devices import validate_devices
from fairveil.runner.execution.image_source import BackboneRunner
from fairveil.runner.execution.planning import TrialPlanner, needs_driver_node, validate_guarantees
from fairveil.runner.execution.preparation import (
    DatasetPreparer,
    SourceCatalog,
    SourceLoader,
    TableLoader,
)


def plan_without_running(study: Study, load_table: TableLoader) -> None:
    """Plan the trials of `study`, and raise any `UserError` that `run` would raise for them.

    If `RAY_ADDRESS` is set, the plan uses the resources of that cluster.
    """
    configurations, file = study.distinct_configurations, study.file
    with RaySession() as session:
        available = session.get_resources()
        validate_devices(configurations, available)
        catalog = SourceCatalog(
            SourceLoader(load_table, BackboneRunner(session, "cpu", print), study.privacy)
        )
        validate_guarantees(configurations, catalog, seed=file.seed, resplit=file.resplit)
        driver_node_only = needs_driver_node(configurations, catalog)
        planner = TrialPlanner(DatasetPreparer(catalog, {}), available, driver_node_only)
        for trial in study.trials:
            source, method = (
                catalog.get_source(trial.configuration.data),
                trial.configuration.method,
            )
            if not source.table.image_files:
                planner.plan_trial(trial)
                continue
            from fairveil.tasks.splits.images import load_configured_backbone

            source.validate_method(method)
            catalog.get_partition(trial)
            load_configured_backbone(method.image_config)
