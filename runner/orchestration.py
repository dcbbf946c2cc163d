"""A study from its plan to its report."""

from functools import partial
from pathlib import Path

from rich.console import Console

from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study, Trial
from fairveil.runner.execution.attempts import TrialAttempt, TrialCallbacks
from fairveil.runner.execution.devices import select_backbone_device
from fairveil.runner.execution.groups import run_group
from fairveil.runner.execution.manifest import build_manifest
from fairveil.runner.execution.overview import print_overview
from fairveil.runner.execution.planning import TrialPlanner
from fairveil.runner.execution.preparation import DataPreparer
from fairveil.runner.execution.progress import ProgressDisplay
from fairveil.runner.execution.queue import TrialQueue
from fairveil.runner.execution.scoring_round import update_scoring_request
from fairveil.runner.storage.checkpoint import StudyCheckpoint, open_checkpoint
from fairveil.runner.storage.records import TrialStatus
from fairveil.runner.storage.tracker import MlflowTracker, StudySummary, configure_mlflow
from fairveil.runner.storage.writer import ResultWriter
from fairveil.tasks.output import Explanation


def run_study(
    study: Study, session: RaySession, directory: Path | None, console: Console, *, overwrite: bool
) -> StudyResults:
    """Run the trials that have no stored result, and write the outputs and MLflow's runs.

    If it is interrupted, the trials that have finished are still written.
    """
    available = session.get_resources()
    preparer = DataPreparer(
        study, session, select_backbone_device(study.representatives, available), console.print
    )
    planner = TrialPlanner(study, preparer, available)
    if planner.driver_node_only and session.list_other_nodes():
        session.validate_no_uploads()
    with (
        configure_mlflow(),
        open_checkpoint(study, directory, overwrite, preparer.compute_fingerprint) as checkpoint,
    ):
        preparer.schemas = checkpoint.schemas
        save_manifest = partial(_save_manifest, study, preparer, checkpoint)
        queue = TrialQueue(study, planner, checkpoint)
        tracker = MlflowTracker(study.file.name, _render_figures)
        save_manifest()
        queue.on_proposal = save_manifest
        if queue.pending:
            print_overview(study, queue.pending[0], planner, session, console)
        if checkpoint.is_resumed:
            terminal_count = sum(checkpoint.is_terminal(trial.index) for trial in study.trials)
            console.print(f"Resuming {checkpoint.directory}: {terminal_count} trial(s) done.")
        writer = ResultWriter(study, checkpoint, tracker, preparer.get_fingerprint_tags, console)
        status = "FAILED"
        try:
            writer.publish_stored_records()
            _run_queue(study, queue, session, checkpoint, writer, console)
            if all(record.status != TrialStatus.FAILED for record in checkpoint.records.values()):
                status = "FINISHED"
            if instructions := update_scoring_request(study, checkpoint):
                status = "SCHEDULED"
                console.print(*instructions, sep="\n")
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            results = StudyResults(
                checkpoint.manifest,
                checkpoint.records,
                checkpoint.attempt_counts,
                checkpoint.directory,
            )
            try:
                session.close_during(partial(_write_outputs, results))
            finally:
                writer.close(status, _summarize_study(results))
        checkpoint.finish_study()
    return results


def _save_manifest(study: Study, preparer: DataPreparer, checkpoint: StudyCheckpoint) -> None:
    checkpoint.save_manifest(build_manifest(study, preparer, checkpoint))


def _run_queue(
    study: Study,
    queue: TrialQueue,
    session: RaySession,
    checkpoint: StudyCheckpoint,
    writer: ResultWriter,
    console: Console,
) -> None:
    if not (trial_count := queue.remaining_count):
        return

    def on_result(trial: Trial, attempt: TrialAttempt) -> None:
        if attempt.is_infrastructure_fault:  # the other trials would meet it too
            writer.abort(OSError(attempt.record.error))
        writer.add_result(trial, attempt.record, attempt.model_files)
        display.on_result(trial, attempt.record)

    with ProgressDisplay(trial_count, console) as display, writer.write_in_background():
        callbacks = TrialCallbacks(
            writer.record_attempt, display.on_epoch, on_result, checkpoint.steps_root
        )
        in_process = trial_count == 1 and session.is_local and not study.file.search
        for group in queue.iterate_groups():
            display.begin_group("encrypting the rows" if group.encryption else "starting trials")
            run_group(
                study,
                group,
                partial(queue.pop_trial, group),
                session,
                callbacks,
                in_process=in_process,
            )


def _render_figures(name: str, explanation: Explanation) -> dict[str, bytes]:
    from fairveil.runner.reporting.explanation_plots import plot_explanations  # slow to import

    return {f"{plot.name}.png": plot.png for plot in plot_explanations({name: explanation})}


def _summarize_study(results: StudyResults) -> StudySummary:
    total, recommendations = results.total_privacy, list_recommendations(results)
    paragraphs = (
        " ".join(
            [f"For {each.subject}:", each.headline, *each.reasons, each.privacy, *each.warnings]
        ).strip()
        for each in recommendations
    )
    first_indices = {trial.configuration.name: trial.index for trial in reversed(results.trials)}
    metrics = {"total_epsilon": total.epsilon, "total_delta": total.delta} if total else {}
    if key_holder_cost := results.key_holder_cost:
        metrics["total_key_holder_epsilon"] = key_holder_cost[0]
    return StudySummary(
        metrics,
        "\n\n".join(paragraphs),
        [first_indices[each.name] for each in recommendations if each.name],
    )


def _write_outputs(results: StudyResults) -> None:
    from fairveil.runner.reporting.outputs import write_outputs  # Matplotlib is slow to import

    write_outputs(results)
