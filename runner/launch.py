"""Start a study: overlap Ray's start-up with the slow imports, run it, and print its summary."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fairveil.core.errors import UserError
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study
from fairveil.runner.execution.devices import validate_devices
from fairveil.runner.storage.directory import has_study, validate_output_directory

if TYPE_CHECKING:
    from fairveil.runner.analysis.results import StudyResults

# Ray starts under a temporary HOME and working directory, which these imports do not read.
SLOW_MODULES = ["pandas", "torch", "scipy.stats", "sklearn.base"]


def launch_study(
    study: Study, directory: Path | None, console: Console, *, overwrite: bool
) -> StudyResults:
    """Run `study`, print its summary, and return its results.

    Raises:
        UserError: If every trial failed because of the study or its data.
    """
    if directory:
        validate_output_directory(directory, overwrite)
    with RaySession() as session:
        validate_devices(study.distinct_configurations, session.get_resources())
        if session.is_local and (overwrite or not (directory and has_study(directory))):
            _prestart_ray(study, session)

        from fairveil.runner.orchestration import run_study

        results = run_study(study, session, directory, console, overwrite=overwrite)

    from fairveil.runner.reporting.console import print_summary

    if all(trial.record.is_user_error for trial in results.trials):
        raise UserError(results.trials[0].record.error)
    print_summary(results, console)
    return results


def _prestart_ray(study: Study, session: RaySession) -> None:
    """Start Ray while a thread imports `SLOW_MODULES`, if `study` is going to need Ray."""
    has_actors = any(
        configuration.method.tags.is_encrypted and not configuration.data.cluster
        for configuration in study.configurations
    )
    if has_actors or study.planned_trial_count > 1:
        with ThreadPoolExecutor(1) as importer:
            importer.map(import_module, SLOW_MODULES)
            session.start()  # mostly waits for Ray's processes
