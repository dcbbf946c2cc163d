"""`fairveil init`: inspect a table, and write a commented study file for it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.values import normalize_label
from fairveil.models.goals import Task
from fairveil.runner.config.study import create_study
from fairveil.runner.config.yaml_files import format_yaml, parse_overrides
from fairveil.runner.preflight.guessing import guess_data_keys
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.evaluation.inspection import ColumnReport, inspect_columns, is_subject_column
from fairveil.tasks.splits.encoded import fit_training_schema
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import LabeledTable, extract_labels_and_groups

HEADER_COMMENT = "Check it with `fairveil check`, then run it with `fairveil run`."
GUESS_COMMENT = "a guess: check it"
BASELINE_NOTE = (
    "baseline_score: a_column  # your existing model's scores: audited, and not an input"
)
METHOD_HEADER = """
method:
  kind: laftr  # or encrypted: trained on CKKS-encrypted rows
"""
FAIRNESS_TEMPLATES: dict[Task, str] = {
    "binary": """\
  fairness: parity  # equal rates of positive decisions; or opportunity, or odds
  # selection_rate: 0.1  # the share that gets a positive decision, in place of a threshold
  # min_ratio: 0.8  # the four-fifths rule, which suits a rare decision better than a gap does
""",
    "multiclass": "  fairness: parity  # equal rates of each class; or opportunity\n",
    "regression": "  fairness: parity  # equal distributions of the predicted amounts\n",
}
GRID_TEMPLATE = """
# Each item is a grid, and the study runs them all.
grid:
  - {method.kind: [logistic, boosting]}  # the baseline, and the most accurate plaintext model
  - {method.kind: [boosting], method.max_gap: [0.05]}  # the price of fairness alone
  - {method.fairness_weight: [0, 1, 4]}  # 0 turns fairness off
  # - {method.fairness_weight: [0, 1, 4], method.epsilon: [1, 8]}  # differential privacy

acceptable_gap: 0.05  # the report recommends the most accurate model within this gap
repeats: 3
seed: 0
explain: true
"""


def draft_study(
    table: Path, output_path: Path, overrides: Sequence[str], task: str | None = None
) -> str:
    """Return the text of a study file for `table`, with paths relative to `output_path`.

    The KEY=VALUE `overrides` replace the guessed `data` keys, and `task` sets `data.task`.
    """
    changes = parse_overrides(overrides)
    if task and changes.setdefault("data.task", task) != task:
        raise UserError(f"--task is {task}, and data.task is {changes['data.task']}. Remove one.")
    if invalid := [key for key in changes if not key.startswith("data.")]:
        raise UserError(f"init takes only `data.` keys. Set {format_names(invalid)} in the file.")
    raw = {"name": "draft", "data": {"path": str(table)}, "method": {"kind": "logistic"}}
    data = create_study(raw, changes, Path.cwd()).configurations[0].data
    source = load_source(data)
    declared_task = data.task if changes.get("data.task") else None
    guessed = guess_data_keys(source.table, data, declared_task, table.name)
    data = data.model_copy(update=guessed)
    if not data.subject_id and (name := _guess_subject_column(source.table, data)):
        guessed["subject_id"] = (name,)
        data = data.model_copy(update=guessed)
        source = load_source(data)  # again, to read the identifiers as unchanged text
    labeled = extract_labels_and_groups(source, data.model_copy(update={"drop_incomplete": True}))
    partition = partition_rows(labeled, data, 0)
    reports = (
        []
        if labeled.image_files
        else inspect_columns(labeled, partition, fit_training_schema(labeled, partition))
    )

    keys = data.model_dump(mode="json", exclude_defaults=True, exclude={"drop"})
    keys |= {
        key: os.path.relpath(path, output_path.resolve().parent)
        for key, path in data
        if isinstance(path, Path)
    }
    if data.task == "binary" and not isinstance(data.positive, tuple):
        keys["positive"] = labeled.metadata.label_names[1]
    comments = {
        "path": "relative to this file",
        **_describe_target_keys(labeled),
        "sensitive": "a column, a threshold (age >= 30), or a list of them to cross",
    }
    if "subject_id" in guessed:
        (keys["subject_id"],), comments["subject_id"] = data.subject_id, "a person has several rows"
    comments |= {key: f"{GUESS_COMMENT}; {comments[key]}" for key in guessed}
    for key, value in source.inferred.items():
        if value is not None and key not in keys:
            keys[key], comments[key] = value, "inferred from the file"
    for key, (value, comment) in _guess_row_keys(labeled).items():
        keys[key], comments[key] = value, comment
    study = CommentedMap(
        name=_quote_text(table.name.split(".")[0] or "study"),
        data=_build_data_section(keys, comments, reports, data.drop),
    )
    study.yaml_set_start_comment(HEADER_COMMENT)
    study.yaml_set_comment_before_after_key("data", before="\n")
    notes = [
        "categorical: [a_column]  # whose numbers are codes, not amounts",
        *([BASELINE_NOTE] if data.task == "binary" else []),
        *(
            f"{report.name!r}: {report.advice}"
            for report in reports
            if report.advice and not report.should_drop
        ),
    ]
    method = METHOD_HEADER + FAIRNESS_TEMPLATES[data.task] + GRID_TEMPLATE
    return format_yaml(study) + "".join(f"  # {note}\n" for note in notes) + method


def _describe_target_keys(table: LabeledTable) -> dict[str, str]:
    """Return the comment of `target`, and that of `positive` or of `task`."""
    names = table.metadata.label_names
    if table.metadata.task == "binary":
        return {
            "target": "a column of labels, or a threshold: income > 50000",
            "positive": f"the other label is {names[0]!r}",
        }
    amounts = f"an amount, from {table.labels.min():,.10g} to {table.labels.max():,.10g}"
    return {
        "target": "the column to predict",
        "task": f"{len(names)} classes: {format_names(names)}" if names else amounts,
    }


def _guess_subject_column(table: pd.DataFrame, data: DataConfig) -> str | None:
    dropped_names = set(map(normalize_label, data.drop))
    columns = (
        values for name, values in table.items() if normalize_label(name) not in dropped_names
    )
    return next((str(values.name) for values in columns if is_subject_column(values)), None)


def _guess_row_keys(table: LabeledTable) -> dict[str, tuple[Any, str]]:
    """Return the value and the comment of each key that says which rows to use."""
    keys: dict[str, tuple[Any, str]] = {}
    if table.copies and table.copies.is_inferred:
        keys["copies"] = True, f"{GUESS_COMMENT}; equal rows are one person"
    if count := table.incomplete_row_count:
        keys["drop_incomplete"] = True, f"{count} row(s) lack a label or a group"
    return keys


def _build_data_section(
    keys: dict[str, Any],
    comments: dict[str, str],
    reports: list[ColumnReport],
    dropped: Sequence[str],
) -> CommentedMap:
    section = CommentedMap()
    for key in dict.fromkeys([*comments, *keys]):
        section[key] = _quote_text(keys[key])
        if key in comments:
            section.yaml_add_eol_comment(comments[key], key, column=0)
    drop = CommentedSeq(map(_quote_text, dropped))
    for report in filter(lambda report: report.should_drop, reports):
        drop.append(_quote_text(report.name))
        reason = report.advice or report.read_as.removeprefix("left out: ")
        drop.yaml_add_eol_comment(reason, len(drop) - 1, column=0)
    section["drop"] = drop
    return section


def _quote_text(value: Any) -> Any:
    """Return `value` with its text in double quotes and its collections in YAML's flow style.

    Quoted text stays text when the user edits it, and a flow collection takes one line.
    """
    if isinstance(value, str):
        return DoubleQuotedScalarString(value)
    if not isinstance(value, list | dict):
        return value
    collection = (
        CommentedSeq(map(_quote_text, value))
        if isinstance(value, list)
        else CommentedMap((_quote_text(key), _quote_text(item)) for key, item in value.items())
    )
    collection.fa.set_flow_style()
    return collection
