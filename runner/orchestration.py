"""Run a study: plan its trials, execute them, and write its report."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console

from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import list_recommendations
from fairveil.runner.analysis.summary import summarize_recommendation
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import Study, Trial
from fairveil.runner.execution.attempts import TrialAttempt, TrialCallbacks, TrialSettings
from fairveil.runner.execution.devices import select_backbone_device
from fairveil.runner.execution.encrypted_rows import GroupSetup
from fairveil.runner.execution.groups import open_group, run_in_process
from fairveil.runner.execution.image_source import BackboneRunner
from fairveil.runner.execution.manifest import build_manifest
from fairveil.runner.execution.overview import describe_nodes, describe_rows
from fairveil.runner.execution.planning import (
    PlannedTrial,
    TrialPlanner,
    needs_driver_node,
    validate_guarantees,
)
from fairveil.runner.execution.preparation import DatasetPreparer, SourceCatalog, SourceLoader
from fairveil.runner.execution.progress import ProgressDisplay
from fairveil.runner.execution.queue import TrialQueue
from fairveil.runner.execution.scoring_round import update_scoring_request
from fairveil.runner.execution.search import SearchObjective
from fairveil.runner.storage.checkpoint import StudyCheckpoint, open_checkpoint
from fairveil.runner.storage.records import TrialStatus
from fairveil.runner.storage.tracker import MlflowTracker, StudySummary, configure_mlflow
from fairveil.runner.storage.writer import ResultWriter
from fairveil.tasks.output import Explanation
from fairveil.tasks.splits.table import load_labeled_table


def run_study(
    study: Study, session: RaySession, directory: Path | None, console: Console, *, overwrite: bool
) -> StudyResults:
    """Run the trials that have no stored result, and write the outputs and MLflow's runs.

    If the study is interrupted, the trials that have finished are still written.
    """
    available, configurations = session.get_resources(), study.distinct_configurations
    device = select_backbone_device(configurations, available)
    load_source = SourceLoader(
        partial(load_labeled_table, plugins=study.plugins, frames=study.frames),
        BackboneRunner(session, device, console.print),
        study.privacy,
    )
    catalog = SourceCatalog(load_source)
    validate_guarantees(configurations, catalog, seed=study.file.seed, resplit=study.file.resplit)
    driver_node_only = needs_driver_node(configurations, catalog)
    if driver_node_only and session.list_other_nodes():
        session.validate_no_uploads()
    with (
        configure_mlflow(),
        open_checkpoint(study, directory, overwrite, catalog.compute_fingerprint) as checkpoint,
    ):
        preparer = DatasetPreparer(catalog, checkpoint.schemas)
        planner = TrialPlanner(preparer, available, driver_node_only)
        save_manifest = partial(_save_manifest, study, catalog, checkpoint)
        queue = TrialQueue(study, planner, checkpoint, save_manifest)
        save_manifest()
        if queue.pending:
            _print_overview(study, queue.pending, session, console, driver_node_only)
        run_trials = partial(_run_queue, study, queue, session, checkpoint, console)
        return record_trials(study, catalog, checkpoint, console, run_trials, session.close_during)


def record_trials(
    study: Study,
    catalog: SourceCatalog,
    checkpoint: StudyCheckpoint,
    console: Console,
    run_trials: Callable[[ResultWriter], None],
    shut_down_during: Callable[[Callable[[], None]], None],
) -> StudyResults:
    """Call `run_trials`, and write the outputs and MLflow's runs even if it is interrupted.

    `shut_down_during` must call its argument, which writes the report. It may release the trials'
    resources meanwhile.
    """
    if checkpoint.is_resumed:
        terminal_count = sum(checkpoint.is_terminal(trial.index) for trial in study.trials)
        console.print(f"Resuming {checkpoint.directory}: {terminal_count} trial(s) done.")
    tracker = MlflowTracker(study.file.name, _render_figures)
    get_tags = partial(catalog.get_fingerprint_tags, resplit=study.file.resplit)
    writer = ResultWriter(study, checkpoint, tracker, get_tags, console)
    status = "FAILED"
    try:
        writer.publish_stored_records()
        run_trials(writer)
        if all(record.status != TrialStatus.FAILED for record in checkpoint.records.values()):
            status = "FINISHED"
        if instructions := update_scoring_request(study.trials, checkpoint):
            status = "SCHEDULED"
            console.print(*instructions, sep="\n")
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        results = StudyResults(
            checkpoint.manifest, checkpoint.records, checkpoint.attempt_counts, checkpoint.directory
        )
        try:
            shut_down_during(partial(_write_outputs, results))
        finally:
            writer.close(status, _summarize_study(results))
    checkpoint.finish_study()
    return results


def _save_manifest(study: Study, catalog: SourceCatalog, checkpoint: StudyCheckpoint) -> None:
    checkpoint.save_manifest(build_manifest(study, catalog, checkpoint))


def _print_overview(
    study: Study,
    pending: list[PlannedTrial],
    session: RaySession,
    console: Console,
    driver_node_only: bool,
) -> None:
    dataset = pending[0].dataset
    title, *details = describe_rows(dataset, dataset.splits.metadata.create_policy(study.privacy))
    console.print(f"{study.file.name}: {study.planned_trial_count} trials on {title}")
    node_count = len(session.list_other_nodes())
    for line in (*details, *describe_nodes(pending, node_count, driver_node_only=driver_node_only)):
        console.print(line)


def _run_queue(
    study: Study,
    queue: TrialQueue,
    session: RaySession,
    checkpoint: StudyCheckpoint,
    console: Console,
    writer: ResultWriter,
) -> None:
    if not (trial_count := queue.remaining_count):
        return

    steps_root = checkpoint.steps_root
    settings = TrialSettings(study.file.explain, study.file.metrics, study.plugins, steps_root)
    objective = SearchObjective.from_study(study) if study.search else None

    def on_result(trial: Trial, attempt: TrialAttempt) -> None:
        if attempt.is_infrastructure_fault:  # it would fail the other trials too
            writer.abort(OSError(attempt.record.error))
        writer.add_result(trial, attempt.record, attempt.model_files)
        display.on_result(trial, attempt.record)

    with ProgressDisplay(trial_count, console) as display, writer.write_in_background():
        callbacks = TrialCallbacks(writer.record_attempt, display.on_epoch, on_result)
        for group in queue.iterate_groups():
            display.begin_group(group)
            setup = GroupSetup(session, steps_root, display.show_status)
            with open_group(group, setup, callbacks) as (key_holder, group_callbacks):
                if trial_count == 1 and session.is_local and not objective:
                    run_in_process(group.pending[0], key_holder, settings, group_callbacks)
                    continue
                from fairveil.runner.execution.tuning import run_with_tune  # slow to import

                pop_trial = partial(queue.pop_trial, group)
                run_with_tune(
                    group, pop_trial, key_holder, settings, objective, session, group_callbacks
                )


def _render_figures(name: str, explanation: Explanation) -> dict[str, bytes]:
    from fairveil.runner.reporting.explanation_plots import plot_explanations  # slow to import

    return {f"{plot.name}.png": plot.png for plot in plot_explanations({name: explanation})}


def _summarize_study(results: StudyResults) -> StudySummary:
    total, recommendations = results.total_privacy, list_recommendations(results)
    summaries = [summarize_recommendation(results, item) for item in recommendations]
    # MLflow hides all but the first lines of a description, so the warnings come first.
    paragraphs = [" ".join(line for item in summaries for line in (item.headline, *item.warnings))]
    for summary, recommendation in zip(summaries, recommendations, strict=True):
        paragraphs += [summary.subject, *summary.list_lines(), *recommendation.cost_hints]
    first_indices = {trial.configuration.name: trial.index for trial in reversed(results.trials)}
    metrics = {"total_epsilon": total.epsilon, "total_delta": total.delta} if total else {}
    if key_holder_cost := results.key_holder_cost:
        metrics["total_key_holder_epsilon"] = key_holder_cost[0]
    return StudySummary(
        metrics,
        "\n\n".join(paragraphs),
        [
            first_indices[recommendation.name]
            for recommendation in recommendations
            if recommendation.name
        ],
    )


def _write_outputs(results: StudyResults) -> None:
    from fairveil.runner.reporting.outputs import write_outputs  # Matplotlib is slow to import

    write_outputs(results)
