"""Set the figures of a study's `published` key beside the study's own."""

import pandas as pd

from fairveil.core.settings import validate_settings
from fairveil.runner.analysis.results import StudyResults
from fairveil.runner.config.published import PublishedFigures
from fairveil.runner.config.yaml_files import parse_yaml


def compare_with_published(results: StudyResults) -> tuple[str, pd.DataFrame]:
    """Return the source of the published figures, and a table of text with a row for each figure.

    Our figure is the mean ± standard deviation over the finished trials that an entry matches. Both
    results are empty if the study has no `published` key.
    """
    stored = parse_yaml(results.manifest.study_yaml, "the stored study").get("published")
    if not stored:
        return "", pd.DataFrame()
    published, rows = validate_settings(PublishedFigures, stored, "published."), []
    for entry in published.figures:
        matched = [
            (output.metrics | trial.record.costs, output.is_collapsed)
            for trial, output in results.finished
            if entry.matches(trial.configuration.data, trial.configuration.method)
        ]
        collapsed_count = sum(is_collapsed for _, is_collapsed in matched)
        trials = f"{len(matched)}" + (f", {collapsed_count} collapsed" if collapsed_count else "")
        for metric, expected in entry.metrics.items():
            values = pd.Series(
                [metrics.get(metric) for metrics, _ in matched], dtype=float
            ).dropna()
            ours, difference = "not measured" if matched else "not run", ""
            if len(values):
                spread = f" ± {values.std():.3f}" if len(values) > 1 else ""
                ours, difference = (
                    f"{values.mean():.3f}{spread}",
                    f"{values.mean() - expected:+.3f}",
                )
            rows.append((entry.name, metric, f"{expected:.3f}", ours, difference, trials))
    columns = ["setting", "figure", "published", "ours", "difference", "trials"]
    return published.source, pd.DataFrame(rows, columns=columns)
