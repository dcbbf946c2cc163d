"""The summary that a run prints."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from fairveil.runner.analysis.results import StudyResults

SUMMARY_METRICS = ["auc", "dp_gap", "eo_gap", "leak_auc", "epsilon_spent", "fit_seconds"]


def create_console() -> Console:
    """Create a console that prints users' text unchanged, with no markup or highlighting."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False)


def print_summary(results: StudyResults, console: Console) -> None:
    from fairveil.runner.analysis.selection import list_recommendations

    directory = Path(min(str(results.directory), os.path.relpath(results.directory), key=len))
    recommendations = list_recommendations(results)
    if results.finished:
        overview = results.format_overview(
            list(dict.fromkeys(["accuracy", recommendations[0].metric, *SUMMARY_METRICS]))
        )
        name, *others = overview.columns
        columns = [
            Column(name, overflow="fold"),
            *(Column(other, no_wrap=True) for other in others),
        ]
        table = Table(*columns, title=results.trials[0].dataset.name, box=box.SIMPLE_HEAD)
        for row in overview.itertuples(index=False):
            table.add_row(*row)
        console.width = max(console.width, 110 if console.is_terminal else 200)
        console.print(table, soft_wrap=False)
    if coverage := results.coverage:
        console.print(coverage)
    for line in results.describe_privacy():
        console.print(line)
    if len(results.finished) == 1:
        ((_, output),) = results.finished
        console.print(*output.guarantees, output.verdict, sep="\n")
    if results.finished:
        for recommendation in recommendations:
            if len(recommendations) > 1:
                console.print(f"For {recommendation.subject}:")
            model = [f"Model:   {directory / recommendation.model}"] if recommendation.model else []
            console.print(
                recommendation.headline,
                *filter(None, [recommendation.privacy]),
                *([] if recommendation.name else recommendation.reasons),
                *recommendation.costs,
                *recommendation.warnings,
                *model,
                sep="\n",
            )
        console.print(f"Report:  {directory / 'report.html'}\nTrials:  {directory / 'results.csv'}")
        console.print("MLflow:  fairveil ui")
    if results.failed:
        console.print(f"{len(results.failed)} trial(s) failed; results.csv and MLflow say why.")
