"""Derive an audited model's decisions, with or without the true labels."""

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError, format_names
from fairveil.core.parsing.labels import CONVENTIONAL_LABELS, find_positive_labels
from fairveil.core.parsing.values import factorize_labels
from fairveil.tasks.splits.roles import evaluate_expression


def select_top_scores(
    scores: np.ndarray, weights: np.ndarray | None, rate: float, column: str
) -> tuple[np.ndarray, str]:
    """Return whether each score is in the top fraction `rate`, and a sentence on that rule.

    Rows with equal scores get the same decision, so at most the fraction `rate` is positive.
    """
    level = max(0.0, 1 - rate - 1e-12)  # 1 - 0.7 is slightly over 0.3, which would skip a row
    threshold = np.quantile(scores, level, weights=weights, method="inverted_cdf")
    decisions = scores > threshold
    rule = (
        f"A decision is positive where {column!r} is strictly over {threshold:g}, which selects "
        f"{np.average(decisions, weights=weights):.1%} of all rows (--selection-rate {rate:g})."
    )
    if (tie_count := np.count_nonzero(scores == threshold)) > 1:
        rule += f" {tie_count:,} rows tie at {threshold:g}, and all of them are negative."
    return decisions, rule


def read_unlabeled_decisions(
    table: pd.DataFrame, expression: str, positive: object, location: str
) -> tuple[np.ndarray, str]:
    """Return whether each decision is positive, and a sentence that names the positive decision.

    There are no true labels to compare with, so `positive` or a conventional pair decides.
    """
    decisions = evaluate_expression(table, expression, location)
    values = decisions.values
    if len(empty := values.index[values.isna()]):
        raise UserError(
            f"{location}: {values.name!r} is empty in {len(empty)} row(s), first in row "
            f"{empty[0]}. Fill them in, or leave them out with --drop-incomplete."
        )
    if decisions.satisfied_label:
        rule = f"A decision is positive where {decisions.satisfied_label}."
        return (values == decisions.satisfied_label).to_numpy(), rule
    codes, forms = factorize_labels(values)
    if len(forms) > 2 and not isinstance(positive, tuple):
        raise UserError(
            f"{location}: {values.name!r} must have two decisions, but has {len(forms)}: "
            f"{format_names(forms)}. List the positive ones in square brackets, as in --positive "
            "[a, b], or give a column of scores in --score."
        )
    # A model may give one decision of a conventional pair to every row.
    known = next((pair for pair in CONVENTIONAL_LABELS if set(forms) <= pair), set(forms))
    listed = positive if isinstance(positive, tuple) else [] if positive is None else [positive]
    if not (positive_forms := find_positive_labels(known, listed)):
        raise UserError(
            f"{location}: set --positive to one of the decisions {format_names(sorted(known))}."
            if len(known) > 1
            else f"{location}: every row has the decision {forms[0]!r}, so no groups differ. "
            "Name a column with two decisions."
        )
    rule = f"A decision is positive where {values.name!r} is {format_names(positive_forms)}."
    return np.isin(forms, positive_forms)[codes], rule
