"""The summary that a run prints."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    import pandas as pd

    from fairveil.runner.analysis.results import StudyResults

SUMMARY_METRICS = ["leak_auc", "epsilon_spent", "fit_seconds"]  # these follow the task's own


def create_console() -> Console:
    """Create a console that prints users' text unchanged, with no markup or highlighting."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)


def print_summary(results: StudyResults, console: Console) -> None:
    """Print a study's table of results, its recommendations, and the paths of its outputs."""
    from fairveil.runner.analysis.published import compare_with_published
    from fairveil.runner.analysis.selection import list_recommendations
    from fairveil.runner.analysis.summary import summarize_recommendation

    directory = Path(min(str(results.directory), os.path.relpath(results.directory), key=len))
    recommendations = list_recommendations(results)
    if results.finished:
        columns = results.columns
        scores = columns.names.main, recommendations[0].metric, columns.scores[0]
        metrics = dict.fromkeys([*scores, "dp_gap", columns.second_gap, *SUMMARY_METRICS])
        _print_table(results.format_overview([*metrics]), results.trials[0].dataset.name, console)
        source, published = compare_with_published(results)
        if source:
            _print_table(published, f"Published in {source}", console)
    for line in results.describe_privacy():
        console.print(line)
    for recommendation in recommendations if results.finished else ():
        summary = summarize_recommendation(results, recommendation)
        if len(recommendations) > 1:
            console.print(f"For {recommendation.subject}:")
        lines = [*summary.warnings, *summary.list_lines(), *recommendation.cost_hints]
        console.print(summary.headline, *lines, sep="\n")
        if summary.model:
            console.print(f"Model:   {directory / summary.model}")
    if results.finished or results.failed:
        console.print(f"Report:  {directory / 'report.html'}\nTrials:  {directory / 'results.csv'}")
        console.print("MLflow:  fairveil ui")
    if results.failed:
        console.print(f"{len(results.failed)} trial(s) failed; results.csv and MLflow say why.")


def _print_table(frame: pd.DataFrame, title: str, console: Console) -> None:
    name, *others = frame.columns
    columns = [Column(name, overflow="fold"), *(Column(other, no_wrap=True) for other in others)]
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
    for row in frame.itertuples(index=False):
        table.add_row(*row)
    console.width = max(console.width, 110 if console.is_terminal else 200)
    console.print(table, soft_wrap=False)
