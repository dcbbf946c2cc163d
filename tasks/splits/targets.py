"""Read the target of a study whose `data.task` is `multiclass` or `regression`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.values import count_people, parse_numeric
from fairveil.models.target import MAX_AMOUNT, MAX_CLASS_COUNT
from fairveil.tasks.splits.roles import ColumnExpression, encode_values, validate_present

MIN_CLASS_SIZE = 20


def encode_multiclass_target(
    target: ColumnExpression, source: str, subject_ids: np.ndarray | None = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's class index, and the classes' names. Numbers are in numeric order.

    With `subject_ids`, a class's size is its number of people.
    """
    codes, classes = encode_values(target.values, "target", source)
    name, names = target.values.name, np.array(list(classes.values()), object)
    validate_class_count(tuple(names), name, source)
    if (sizes := count_people(codes, subject_ids)).min() < MIN_CLASS_SIZE:
        raise UserError(
            f"{source}: class {names[sizes.argmin()]!r} of the target {name!r} has {sizes.min()} "
            f"row(s), and each class needs at least {MIN_CLASS_SIZE}. If it is a typing "
            "error, correct it. Otherwise merge it with another class, or remove its rows."
        )
    order = order_class_names(names)
    return order.argsort()[codes], tuple(names[order])


def validate_class_count(names: Sequence[str], target_name: object, source: str) -> None:
    """Raise `UserError` unless a multiclass target has 3 to `MAX_CLASS_COUNT` classes."""
    if 2 < len(names) <= MAX_CLASS_COUNT:
        return
    hint = "Remove data.task"
    if len(names) > MAX_CLASS_COUNT:
        hint = "Merge some of them or, if it is an amount, set data.task to regression"
    raise UserError(
        f"{source}: data.task is multiclass, which takes 3 to {MAX_CLASS_COUNT} classes, but the "
        f"target {target_name!r} has {len(names)}: {format_names(names)}. {hint}."
    )


def order_class_names(names: np.ndarray) -> np.ndarray:
    """Return the indices that sort the numbers among `names`, and keep the others after them."""
    return np.argsort(parse_numeric(pd.Series(names, dtype="str")), kind="stable")


def read_target_amounts(target: ColumnExpression, table: pd.DataFrame, source: str) -> np.ndarray:
    """Return each row's amount, from the column of `table` that `target` names."""
    if target.satisfied_label:
        raise UserError(
            f"{source}: data.task is regression, and the target {target.values.name!r} is a "
            "threshold, which gives two labels. Name the column alone, or remove data.task."
        )
    validate_present(values := table[target.columns[0]], "target", source)
    amounts = parse_numeric(values)
    if len(invalid := values[~(np.abs(amounts) < MAX_AMOUNT)]):
        raise UserError(
            f"{source}: data.task is regression, so every {values.name!r} must be a finite number, "
            f"but {len(invalid):,} row(s) are not: row {invalid.index[0]} has "
            f"{str(invalid.iloc[0])!r}. Correct or remove those rows or, for classes, set "
            "data.task to multiclass."
        )
    return amounts
