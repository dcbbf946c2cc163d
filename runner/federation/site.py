"""`fairveil join`: run a study's trials on this site's rows, in lockstep with the other sites."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from operator import call
from pathlib import Path

from rich.console import Console

from fairveil.models.fairness.bounds import resolve_bounds
from fairveil.models.privacy.federated import FederatedBudget
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.config.study import Trial
from fairveil.runner.execution.attempts import TrialAttempt, attempt_trial
from fairveil.runner.execution.manifest import build_manifest
from fairveil.runner.execution.overview import describe_rows
from fairveil.runner.execution.planning import validate_guarantees
from fairveil.runner.execution.preparation import DatasetPreparer, SourceCatalog
from fairveil.runner.execution.progress import ProgressDisplay
from fairveil.runner.federation.client import HostClient
from fairveil.runner.federation.membership import Membership
from fairveil.runner.federation.site_files import write_own_results
from fairveil.runner.federation.source import SiteSource
from fairveil.runner.orchestration import record_trials
from fairveil.runner.storage.checkpoint import StudyCheckpoint, open_checkpoint
from fairveil.runner.storage.tracker import configure_mlflow
from fairveil.runner.storage.writer import ResultWriter
from fairveil.tasks.federation.agreement import agree_on_model
from fairveil.tasks.federation.lockstep import Lockstep, Task
from fairveil.tasks.federation.messages import Roster, RoundReply, RoundRequest, compute_digest
from fairveil.tasks.federation.rounds import RoundExchanger
from fairveil.tasks.federation.spending import SpendingGuard
from fairveil.tasks.splits.encoded import DatasetSplits
from fairveil.tasks.trial import TrialOptions


def run_site(
    membership: Membership, client: HostClient, directory: Path, console: Console
) -> StudyResults:
    """Join the study or resume it, run its trials, and write its outputs to `directory`."""
    roster = membership.join(client, partial(_validate_roster, membership), console.print)
    return SiteRunner(membership, roster, client, console).run(directory)


def _validate_roster(membership: Membership, roster: Roster) -> None:
    """Raise `UserError` if the trials cannot run with the columns, names and sizes of `roster`."""
    study = membership.study
    source = SiteSource.create(membership.table, roster, study)
    catalog = SourceCatalog(lambda _: source)
    validate_guarantees(
        study.configurations, catalog, seed=study.file.seed, resplit=study.file.resplit
    )
    for configuration in study.configurations:
        source.validate_method(method := configuration.method)
        resolve_bounds(method.fairness, source.table.metadata.attributes)


class SiteRunner:
    """The trials of one site. They are the local ones, with budgets that sum over all sites."""

    def __init__(
        self, membership: Membership, roster: Roster, client: HostClient, console: Console
    ) -> None:
        self._membership, self._study = membership, membership.study
        self._client, self._console = client, console
        self._is_first_site = membership.invitation.site == next(iter(roster.sites))
        self._exchanger = RoundExchanger(
            roster, membership.private_key, membership.credentials, membership.journal, self._send
        )
        self._guard = SpendingGuard(
            membership.sharing, membership.accountant, membership.charge_total
        )
        self._lockstep = Lockstep(self._exchanger, self._guard.charge_reservations)
        # Every trial is charged for its schema, so the guard need not know these budgets.
        create_budget = partial(FederatedBudget, self._lockstep, membership.sharing)
        source = SiteSource.create(membership.table, roster, self._study)
        source = replace(source, create_budget=create_budget)
        self._catalog = SourceCatalog(lambda _: source)

    def run(self, directory: Path) -> StudyResults:
        study, catalog = self._study, self._catalog
        with (
            configure_mlflow(),
            open_checkpoint(study, directory, False, catalog.compute_fingerprint) as checkpoint,
        ):
            self._guard.add_finished(
                record.progress.ledger for record in checkpoint.records.values()
            )
            self._exchanger.resume()
            trials = self._prepare_trials(DatasetPreparer(catalog, checkpoint.schemas))
            checkpoint.save_manifest(build_manifest(study, catalog, checkpoint))
            run_trials = partial(self._run_trials, trials, checkpoint)
            results = record_trials(study, catalog, checkpoint, self._console, run_trials, call)
        write_own_results(trials, directory, self._membership.journal.path.parent)
        return results

    def _send(self, request: RoundRequest) -> RoundReply:
        self._membership.ledger.record_round(
            request.header.number, compute_digest(request.to_bytes())
        )
        return self._client.call("exchange", request, RoundReply)

    def _prepare_trials(self, preparer: DatasetPreparer) -> list[tuple[Trial, DatasetSplits]]:
        """Estimate the schemas with the other sites, and encode each trial's rows."""
        trials = self._study.trials
        by_schema = {preparer.get_schema_key(trial): trial for trial in trials}
        self._lockstep.run_tasks(
            Task(f"schema {index}", partial(preparer.prepare_dataset, trial))
            for index, trial in enumerate(by_schema.values())
        )
        datasets = list(map(preparer.prepare_dataset, trials))
        title, *details = describe_rows(datasets[0], self._membership.table.policy)
        if row_count := datasets[0].source.table.unlisted_row_count:
            details.append(
                f"Left out {row_count:,} row(s) here, of no label or group of the study."
            )
        self._console.print(f"{len(trials)} trials on {title}", *details, sep="\n")
        return [(trial, dataset.splits) for trial, dataset in zip(trials, datasets, strict=True)]

    def _run_trials(
        self,
        trials: Sequence[tuple[Trial, DatasetSplits]],
        checkpoint: StudyCheckpoint,
        writer: ResultWriter,
    ) -> None:
        def create_task(trial: Trial, splits: DatasetSplits) -> Task:
            def store_result(attempt: TrialAttempt) -> None:
                writer.add_result(trial, attempt.record, attempt.model_files)
                display.on_result(trial, attempt.record)

            if trial.index not in checkpoint.attempt_counts:  # a replay releases nothing again
                writer.record_attempt(trial)
            run = partial(self._run_trial, trial, splits, display)
            return Task(f"trial {trial.index}", run, store_result)

        pending = [pair for pair in trials if not checkpoint.is_terminal(pair[0].index)]
        with ProgressDisplay(len(pending), self._console) as display, writer.write_in_background():
            display.show_status("starting trials")
            self._lockstep.run_tasks(create_task(*pair) for pair in pending)
            self._membership.leave(self._client, self._console.print)

    def _run_trial(
        self, trial: Trial, splits: DatasetSplits, display: ProgressDisplay
    ) -> TrialAttempt:
        epochs = count(1)
        options = TrialOptions(
            trial.seed,
            self._study.file.explain,
            on_epoch=lambda *_: display.on_epoch(trial, next(epochs)),
            create_budget=partial(self._guard.create_budget, self._lockstep, trial.index),
        )
        attempt = attempt_trial(trial.configuration.method, splits, options, None, None)
        if not attempt.record.is_terminal:  # the others wait, and this site can try again
            raise OSError(f"{trial.name} failed at this site:\n{attempt.record.traceback}")
        files = agree_on_model(
            attempt.model_files, self._lockstep, is_first_site=self._is_first_site
        )
        return replace(attempt, model_files=files)
