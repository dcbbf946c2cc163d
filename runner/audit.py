"""`fairveil audit`: measure any model from a table of its decisions or scores. It needs no Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.options import ParserOptions
from fairveil.core.parsing.values import normalize_label
from fairveil.core.settings import Label
from fairveil.core.system.atomic import write_atomic
from fairveil.models.data import EncodedDataset, Predictions, normalize_weights
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.metrics import compute_confusion_matrices
from fairveil.models.goals import CROSS
from fairveil.runner.reporting.audit_report import render_audit_report
from fairveil.runner.storage.directory import STUDY_FILE, write_csv
from fairveil.tasks.evaluation.scoring import Measurement, evaluate_measurement
from fairveil.tasks.expressions import list_expression_columns
from fairveil.tasks.io.column_settings import list_group_settings, list_thresholds
from fairveil.tasks.io.tables import read_table
from fairveil.tasks.output import Evaluation
from fairveil.tasks.splits.extra_columns import (
    OutputColumns,
    read_weights,
)
from fairveil.tasks.splits.roles import (
    encode_sensitive,
    encode_target,
    evaluate_expression,
    merge_groups,
)

AUDIT_FILES = ("results.csv", "groups.csv", "report.html")


@dataclass(frozen=True)
class AuditRequest:
    table: Path
    target: str
    sensitive: list[str]
    outputs: OutputColumns
    positive: Label | tuple[Label, ...] | None
    sample_weight: str | None
    parser_options: ParserOptions
    groups: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    drop_incomplete: bool = False


def run_audit(request: AuditRequest, directory: Path, *, overwrite: bool) -> list[str]:
    """Audit the table of `request`, write `AUDIT_FILES`, and return the findings as sentences."""
    validate_audit_directory(directory, [request.table], overwrite=overwrite)
    measurement, label_names, group_names = _read_measurement(request)
    name = request.outputs.prediction or request.outputs.score
    subject = f"{name!r} in {request.table.name}, for {request.target} = {label_names[1]!r}"
    rule = request.outputs.describe_rule(measurement.predictions.scores)
    findings = write_audit(
        {
            str(name): evaluate_measurement(
                measurement, list_attributes(CROSS.join(request.sensitive), group_names)
            )
        },
        f"{subject}, on {len(measurement.rows):,} rows, by {CROSS.join(request.sensitive)}",
        f"The figures are exact, and have no privacy guarantee. {rule}".strip(),
        directory,
    )
    return [rule, *findings] if rule else findings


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


def write_audit(
    evaluations: Mapping[str, Evaluation], subject: str, privacy: str, directory: Path
) -> list[str]:
    """Write `AUDIT_FILES` to `directory`, and return the findings for all rows together.

    The first entry of `evaluations` must cover all rows. `subject` says what was audited, and
    `privacy` states the guarantee of the figures.
    """
    page, findings = render_audit_report(evaluations, subject, privacy)
    results, groups = [], []
    for name, evaluation in evaluations.items():
        identifiers = {"configuration": name, "repeat": 0}
        results.append(identifiers | evaluation.metrics)
        groups += [identifiers | row for row in evaluation.list_group_rows()]
    directory.mkdir(parents=True, exist_ok=True)
    write_csv(pd.DataFrame(results), directory / "results.csv")
    write_csv(pd.DataFrame(groups), directory / "groups.csv")
    write_atomic(directory / "report.html", page.encode())
    return findings


def _read_measurement(
    request: AuditRequest,
) -> tuple[Measurement, tuple[str, ...], tuple[str, ...]]:
    """Read the table of `request`, and return its measurement, label names and group names."""
    source = request.table.name
    names = list_expression_columns(
        request.target,
        request.sensitive,
        request.outputs.prediction,
        request.outputs.score,
        request.sample_weight,
    )
    normalized_names = set(map(normalize_label, names))
    table = read_table(
        request.table,
        request.parser_options,
        lambda name: normalize_label(name) in normalized_names,
        expected=names,
        settings=[
            *list_thresholds(request.target, request.sensitive),
            *list_group_settings(request.sensitive, request.groups),
            *request.outputs.list_settings(),
        ],
    )
    if request.drop_incomplete:
        table = table.dropna(
            subset=[name for name in table if normalize_label(name) in normalized_names]
        )
    sensitive, is_listed = merge_groups(
        evaluate_expression(table, request.sensitive, f"{source}, --sensitive"),
        request.groups,
        f"{source}, --groups",
    )
    table, sensitive = table[is_listed], replace(sensitive, values=sensitive.values[is_listed])
    target = evaluate_expression(table, request.target, f"{source}, --target")
    labels, label_names = encode_target(target, request.positive, source, "--positive")
    groups, group_names = encode_sensitive(sensitive, source, min_size=1, groups_key="--groups")
    decisions, scores = request.outputs.read(table, source, label_names, target, labels)
    weights = None
    if request.sample_weight:
        weights = normalize_weights(
            read_weights(table, request.sample_weight, f"{source}, --sample-weight")
        )
    rows = EncodedDataset(np.zeros((len(table), 0)), labels, groups, len(group_names), weights)
    return (
        Measurement(
            compute_confusion_matrices(decisions, rows), Predictions(decisions, scores), rows
        ),
        label_names,
        group_names,
    )
