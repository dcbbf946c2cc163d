"""The result of an audit, and the files that hold it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import write_atomic
from fairveil.runner.analysis.wording import Fact, Summary
from fairveil.runner.audit.verdicts import BoundHistory, Verdict, build_bounds_table
from fairveil.runner.environment import disable_telemetry
from fairveil.runner.reporting.audit_report import AuditPage, render_audit_report
from fairveil.runner.storage.directory import STUDY_FILE, write_csv

TABLE_NAMES = ("results", "groups", "bounds", "periods", "period_groups", "unmerged_groups")
REPORT_FILE = "report.html"
AUDIT_FILES = (*(f"{name}.csv" for name in TABLE_NAMES), REPORT_FILE)


@dataclass(frozen=True, eq=False)
class AuditResult:
    """What an audit found. Each table is the CSV file of its name, and is empty if not computed.

    Attributes:
        findings: The sentences that the command prints. The verdicts on the bounds come first.
        verdicts: The verdict on each bounded metric: "violated", over all rows or in any period,
            or else "holds", "inconclusive" or "undefined", over all rows.
        results: The figures of all rows.
        groups: The figures of each group.
        bounds: The check of each bound, on all rows and in each period.
        periods: The figures of each period, in the order of time.
        period_groups: The figures of each group in each period.
        unmerged_groups: The figures of each original value, if `groups` merged any.
    """

    findings: list[str]
    verdicts: dict[str, str]
    results: pd.DataFrame = field(repr=False)
    groups: pd.DataFrame = field(repr=False)
    bounds: pd.DataFrame = field(repr=False)
    periods: pd.DataFrame = field(repr=False)
    period_groups: pd.DataFrame = field(repr=False)
    unmerged_groups: pd.DataFrame = field(repr=False)
    _page: AuditPage = field(repr=False)
    _summary: Summary = field(repr=False)

    @property
    def is_violated(self) -> bool:
        """Whether a whole interval is past its bound, for which the command exits with code 3."""
        return Verdict.VIOLATED in self.verdicts.values()


def build_result(page: AuditPage, histories: Sequence[BoundHistory]) -> AuditResult:
    """Combine the figures in `page` with the checks of the bounds."""
    results, groups = [], []
    for name, evaluation in page.evaluations.items():
        identifiers = {"configuration": name, "repeat": 0}
        results.append(identifiers | evaluation.metrics)
        groups += [identifiers | row for row in evaluation.list_group_rows()]
    verdicts = [history.describe() for history in histories]
    summary = _summarize_audit(page, histories)
    facts = [*summary.facts[len(histories) :], *summary.details]
    lines = [page.findings.headline, *(f"{label}: {text}" for label, text in facts)]
    return AuditResult(
        [*verdicts, *page.notes, *lines, *page.warnings],
        {history.overall.bound.metric: history.verdict.value for history in histories},
        pd.DataFrame(results),
        pd.DataFrame(groups),
        build_bounds_table(histories),
        page.periods,
        page.period_groups,
        pd.DataFrame(page.unmerged.list_group_rows() if page.unmerged else []),
        page,
        summary,
    )


def _summarize_audit(page: AuditPage, histories: Sequence[BoundHistory]) -> Summary:
    """Return the report's first screen. Its facts start with one for each of `histories`."""
    findings, details = page.findings, page.findings.list_selection_facts()
    headline = findings.headline
    if violated_count := sum(history.verdict == Verdict.VIOLATED for history in histories):
        limits = "A limit is" if violated_count == 1 else f"{violated_count} limits are"
        headline = f"{limits} violated. {headline}"
    has_two_cases = page.overall.target.task == "binary" and not page.positive_effect
    if has_two_cases and any(item.is_clear for item in findings.disparities.values()):
        hint = "Set --positive-is harmful or favorable to keep only the case that applies."
        details.append(Fact("Which case", hint))
    if histories and findings.comparison.small_groups:
        details.insert(0, Fact("Note", "The limits apply to the very small groups too."))
    limit_facts = [Fact("Limit", history.summarize()) for history in histories]
    return Summary(
        f"Of {page.subject}. {findings.wording.describe_prediction()}",
        headline,
        [*limit_facts, *findings.list_main_facts()],
        [Fact("readers of this report", page.privacy)],
        details,
    )


def validate_audit_directory(directory: Path, inputs: Sequence[Path], *, overwrite: bool) -> None:
    """Refuse a `directory` in which the audit would replace a study's file or one of `inputs`.

    Any other existing audit file is refused unless `overwrite` is set.
    """
    if (directory / STUDY_FILE).exists():
        raise UserError(f"{directory} holds a study. Choose another --out.")
    existing = [directory / name for name in AUDIT_FILES if (directory / name).exists()]
    for source in inputs:
        if source.exists() and any(map(source.samefile, existing)):
            raise UserError(f"{source} is the input. Choose another --out.")
    if existing and not overwrite:
        raise UserError(f"{existing[0]} exists. Choose another --out, or add --overwrite.")


def write_audit(result: AuditResult, directory: Path) -> None:
    """Write the report and the tables of `result`, and remove an earlier audit's other tables."""
    verdicts = result.findings[: len(result.verdicts)]
    report = render_audit_report(result._page, result._summary, verdicts, result.bounds)
    directory.mkdir(parents=True, exist_ok=True)
    for name in TABLE_NAMES:
        table, path = getattr(result, name), directory / f"{name}.csv"
        if table.empty:
            path.unlink(missing_ok=True)
        else:
            write_csv(table, path)
    write_atomic(directory / REPORT_FILE, report.encode())


def log_audit(
    result: AuditResult,
    experiment_name: str,
    settings: Mapping[str, object],
    directory: Path | None,
) -> None:
    """Log `result` as one MLflow run, with the files that `write_audit` wrote to `directory`.

    If `directory` is None, the files are written to a temporary one.
    """
    with disable_telemetry(), TemporaryDirectory() as temporary:
        from fairveil.runner.storage.audit_tracker import AuditRun, record_audit

        if directory is None:
            write_audit(result, directory := Path(temporary))
        run = AuditRun(
            name=f"audit of {result._page.subject}",
            settings=settings,
            metrics=result._page.overall.metrics,
            periods=result.periods,
            verdicts=result.verdicts,
            findings=result.findings,
            files=[directory / name for name in AUDIT_FILES if (directory / name).exists()],
        )
        record_audit(experiment_name, run)
