"""Guess a table's target, task and sensitive attribute, for `fairveil init`."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.column_names import is_code_name, split_words
from fairveil.core.parsing.labels import CONVENTIONAL_LABELS
from fairveil.core.parsing.values import normalize_label, normalize_labels, parse_numeric
from fairveil.models.data import MAX_GROUP_COUNT
from fairveil.models.goals import Task
from fairveil.tasks.config import DataConfig
from fairveil.tasks.splits.roles import MIN_LABEL_COUNT, evaluate_expression
from fairveil.tasks.splits.task_inference import infer_task, is_mostly_numeric

GENERIC_TARGET_WORDS = "target label outcome y"
TARGET_WORDS = "target label outcome result approved accepted granted decision default class y"
# These name a target with several classes or an amount, but just as often an input.
GRADE_AND_AMOUNT_WORDS = (
    "grade rating risk tier band wage wages salary pay earnings price premium charges cost amount"
)
SENSITIVE_WORDS = "sex gender race ethnicity group age"
PROTECTED_WORDS = (
    f"{SENSITIVE_WORDS} male female woman man disability disabled religion nationality citizen "
    "citizenship origin foreign marital married pregnant pregnancy orientation veteran hispanic "
    "latino black white asian minority ethnic caste"
)
PREDICTION_WORDS = "predicted prediction pred estimated"
POSITIVE_WORDS = "approved accepted granted good ja oui si sim"


def guess_data_keys(
    table: pd.DataFrame, data: DataConfig, task: Task | None, source: str
) -> dict[str, Any]:
    """Guess those of `sensitive`, `target`, `task` and `positive` that the user did not set.

    The guesses come from the columns' names, or else from their values. `task` is None unless the
    user set it. A guessed task is omitted if it is binary, which is the default.
    """
    labels = {
        str(name): set(map(normalize_label, counts.index))
        for name, values in table.items()
        if 2 <= len(counts := values.value_counts()) <= 4 * MAX_GROUP_COUNT
        and counts.iloc[1:].sum() >= MIN_LABEL_COUNT
    }
    guessed: dict[str, Any] = {}
    sensitive = data.sensitive
    if sensitive is None:
        for name in _filter_by_words(
            SENSITIVE_WORDS, [column for column in table if column != data.target]
        ):
            if 2 <= len(labels.get(name, ())) <= 8:
                sensitive = guessed["sensitive"] = name
                break
            if normalize_label(name) == "age" and (parse_numeric(table[name]) < 30).any():
                sensitive = guessed["sensitive"] = f"{name} >= 30"
                break
    if data.target is None:
        protected = _filter_by_words(PROTECTED_WORDS, list(table))
        names = [name for name in reversed(table.columns) if name not in (sensitive, *protected)]
        if candidates := _list_target_candidates(table, names, labels, data, task):
            guessed["target"] = candidates[0]
    target = data.target or guessed.get("target")
    if not (target and sensitive):
        key, description = ("sensitive", "sensitive attribute") if target else ("target", "target")
        raise UserError(
            f"{source}: cannot tell the {description}. Add data.{key}=COLUMN, or a "
            f"threshold such as 'data.{key}=COLUMN >= 30'. It has "
            f"{format_names(table.columns, 30)}."
        )
    expression = evaluate_expression(table, target, f"{source}, data.target")
    if data.positive is not None or expression.satisfied_label or task not in (None, "binary"):
        return guessed
    if task is None and (inferred := infer_task(expression.values)) != "binary":
        return guessed | {"task": inferred}
    counts = normalize_labels(expression.values.dropna()).value_counts()
    if len(counts) == 2 and set(counts.index) not in CONVENTIONAL_LABELS:
        rarest_first = list(counts.index[::-1])
        guessed["positive"] = [*_filter_by_words(POSITIVE_WORDS, rarest_first), *rarest_first][0]
    return guessed


def _list_target_candidates(
    table: pd.DataFrame,
    names: list[str],
    labels: dict[str, set[str]],
    data: DataConfig,
    task: Task | None,
) -> list[str]:
    """List those of the columns `names` that may be the target, the most likely first.

    `labels` maps the name of each column that has few values to its normalized values.
    """
    discrete = [name for name in names if 2 <= len(labels.get(name, ())) <= MAX_GROUP_COUNT]
    positives = data.positive if isinstance(data.positive, tuple) else [data.positive]
    positive_labels = set(map(normalize_label, positives))
    matching = [
        name for name in discrete if data.positive is not None and positive_labels < labels[name]
    ]
    binary = [name for name in matching or discrete if len(labels[name]) == 2]
    named = [
        *_filter_by_words(TARGET_WORDS, binary),
        *_filter_by_words(TARGET_WORDS, matching or discrete),
    ]
    if task == "binary" or data.positive is not None:
        return [*named, *binary, *matching]

    def select_nonbinary(candidates: Sequence[str]) -> list[str]:
        return [
            name
            for name in candidates
            if not (is_code_name(name) or _filter_by_words(PREDICTION_WORDS, [name]))
            and infer_task(table[name]) != "binary"
            and (task != "multiclass" or name in discrete)
            and (task != "regression" or is_mostly_numeric(table[name]))
        ]

    last = [name for name in names[:1] if name == table.columns[-1]]
    if task:
        words = f"{TARGET_WORDS} {GRADE_AND_AMOUNT_WORDS}"
        return select_nonbinary([*_filter_by_words(words, names), *last])
    return [
        *named,
        *select_nonbinary(_filter_by_words(GENERIC_TARGET_WORDS, names)),
        *select_nonbinary(_filter_by_words(GRADE_AND_AMOUNT_WORDS, last)),
        *binary,
        *select_nonbinary([*_filter_by_words(GRADE_AND_AMOUNT_WORDS, names), *last]),
    ]


def _filter_by_words(words: str, names: Sequence[str]) -> list[str]:
    """Return the `names` that contain one of `words` and no "not", in the order of `words`."""
    tokens = {name: split_words(name) for name in names}
    return [
        name
        for word in words.split()
        for name in names
        if word in tokens[name] and "not" not in tokens[name]
    ]
