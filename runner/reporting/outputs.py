"""Write a study's tables, figures and report."""

from pathlib import Path

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import write_atomic
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.analysis.selection import build_results_table
from fairveil.runner.reporting.cards import update_model_cards
from fairveil.runner.reporting.report import render_report
from fairveil.runner.storage.directory import list_report_files, write_csv, write_long_csv
from fairveil.runner.storage.record_store import RecordStore


def write_outputs(results: StudyResults) -> None:
    """Write the study's tables, figures and report, and remove any that it no longer has.

    Each file is replaced atomically.
    """
    directory, tables, files = results.directory, {}, {}
    if results.trials:
        tables["results.csv"] = build_results_table(results)
    if results.finished:
        tables |= {
            "groups.csv": results.group_table,
            "summary.csv": results.summary,
            "ttests.csv": results.t_tests,
        }
        tables |= {"pooled.csv": results.pooled_table} if len(results.pooled_table) else {}
    for name, table in tables.items():
        (write_long_csv if name == "ttests.csv" else write_csv)(table, directory / name)
    if results.finished or results.failed:
        update_model_cards(results)
        page, plots = render_report(results)
        files = {f"figures/{plot.name}.png": plot.png for plot in plots} | {
            "report.html": page.encode()
        }
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        write_atomic(directory / name, content)
    for path in set(list_report_files(directory)) - {
        directory / name for name in (*tables, *files)
    }:
        path.unlink()


def rebuild_outputs(directory: Path) -> StudyResults:
    """Rewrite the outputs in `directory` from its records alone, and return the results.

    This reads no data, imports no plug-in, and does not change MLflow's store.
    """
    store = RecordStore(directory)
    store.read_manifest()  # rejects a directory that holds no study, before the lock is created
    with store.lock():
        manifest = store.read_manifest()
        results = StudyResults(manifest, *store.read_trials(manifest), directory)
        if not results.trials:
            raise UserError(f"no trial in {directory} has ended. Run the study to resume it.")
        write_outputs(results)
    return results
