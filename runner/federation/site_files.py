"""The files that stay with a site: the log of what it sent, and the results on its own rows."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd

from fairveil.runner.config.study import Trial
from fairveil.runner.storage.directory import get_model_path, write_csv
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.evaluation.measurement import measure_exactly
from fairveil.tasks.evaluation.scoring import evaluate_measurement
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.masking import WORD
from fairveil.tasks.federation.messages import SharedCounts, SiteDescription
from fairveil.tasks.splits.encoded import DatasetSplits

JOURNAL_FILE, LOG_FILE = "journal.db", "sent.csv"
_LOG_COLUMNS = ["time", "round", "task", "step", "kind", "bytes", "sha256", "text"]


def write_sent_log(journal: Journal, directory: Path) -> int:
    """Write a row for everything in `journal` that was sent, and return the number of bytes."""
    table = pd.DataFrame(list(_list_sent_entries(journal)), columns=_LOG_COLUMNS, dtype=object)
    write_csv(table, directory / LOG_FILE)
    return int(table["bytes"].sum())


def _list_sent_entries(journal: Journal) -> Iterator[dict[str, Any]]:
    def describe(content: bytes, text: object = None, **fields: Any) -> dict[str, Any]:
        digest = sha256(content).hexdigest()
        return fields | {"bytes": len(content), "sha256": digest, "text": text}

    for time, content in journal.iterate_descriptions():
        description = SiteDescription.from_bytes(content, str(journal.path))
        text = description.model_dump_json(exclude={"public_key"})
        yield describe(content, text, time=time, kind="description")
    for time, request in journal.iterate_requests():
        masked, shared = memoryview(request.masked), iter(request.shared)
        for entry in request.header.entries:
            size = entry.size * WORD.itemsize
            content = bytes(masked[:size]) if entry.kind == "sum" else next(shared)
            masked, names = masked[size:], None
            if entry.kind == "categories":
                names = SharedCounts.from_bytes(content, str(journal.path)).model_dump_json()
            fields = entry.model_dump(include={"task", "step", "kind"})
            yield describe(content, names, time=time, round=request.header.number, **fields)


def write_own_results(
    trials: Iterable[tuple[Trial, DatasetSplits]], output_directory: Path, site_directory: Path
) -> None:
    """Measure the models in `output_directory` exactly, on the site's own test rows.

    The results are written to `site_directory`, and are never sent.
    """
    results, groups = [], list[dict[str, Any]]()
    for trial, splits in trials:
        if not (path := output_directory / get_model_path(trial.index)).exists():
            continue
        rows = splits.test
        predictions = load_model(path).predictor.predict(rows.features, rows.sensitive_features)
        evaluation = evaluate_measurement(
            measure_exactly(predictions, rows, splits.metadata.attributes),
            splits.metadata.attributes,
            trial.configuration.method.fairness.measured_criterion,
        )
        key = {"configuration": trial.configuration.name, "repeat": trial.repeat}
        results.append(key | {"model": get_model_path(trial.index)} | evaluation.metrics)
        groups += (key | {"group": name} | rates for name, rates in evaluation.group_rates.items())
    write_csv(pd.DataFrame(results), site_directory / "results.csv")
    write_csv(pd.DataFrame(groups), site_directory / "groups.csv")
