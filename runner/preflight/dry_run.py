"""Make the validations that `run` makes before training, without starting Ray or a backbone."""

from collections.abc import Iterable

from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study
from fairveil.runner.execution.devices import validate_devices
from fairveil.runner.execution.planning import TrialPlanner
from fairveil.runner.execution.preparation import DataPreparer, validate_columns
from fairveil.runner.execution.sources import ImageSource, TableSource
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.table import LabeledTable


def plan_without_running(study: Study, tables: Iterable[tuple[DataConfig, LabeledTable]]) -> None:
    """Raises `UserError`. With `RAY_ADDRESS`, it asks that cluster for its resources."""
    with RaySession() as session:
        available = session.get_resources()
        preparer = DataPreparer(study, session, "cpu", lambda _: None)
        validate_devices(study.representatives, available)
        for data, table in tables:
            preparer.add_source((ImageSource if table.image_files else TableSource)(data, table))
        planner = TrialPlanner(study, preparer, available)
        for trial in study.trials:
            source = preparer.get_source(trial.configuration.data)
            method = trial.configuration.method
            if not source.table.image_files:
                planner.plan_trial(trial)
                continue
            from fairveil.tasks.splits.images import load_configured_backbone

            source.validate_method(method)
            validate_columns(source.table, method)
            preparer.get_partition(trial)
            load_configured_backbone(method.image_config)
