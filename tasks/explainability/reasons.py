"""Each row's main reasons: the columns that moved its score most toward its decision."""

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import select_columns
from fairveil.core.parsing.values import factorize_values
from fairveil.core.system.threads import map_in_threads
from fairveil.tasks.artifacts.saved_model import SavedModel
from fairveil.tasks.explainability.attributions import compute_attributions

BATCH_SIZE = 2048  # a number of rows whose attributions fit in the CPU's cache
NO_REASON = "none: a typical row gets this decision too"


def list_reasons(
    model: SavedModel,
    table: pd.DataFrame,
    features: np.ndarray,
    groups: np.ndarray | None,
    decisions: np.ndarray,
    count: int,
) -> pd.DataFrame:
    """Return each row's `count` main reasons as `column = value`, in `reason_1` and so on.

    A reason after the first is missing if no further column supports the row's decision.
    """
    if model.image_encoder:
        raise UserError(
            "--reasons names columns, and this model reads images. Use `fairveil explain`."
        )
    names, signs = model.metadata.input_columns, np.where(decisions, 1, -1)[:, None]

    def rank_batch(start: int) -> np.ndarray:
        batch = slice(start, start + BATCH_SIZE)
        attributions = compute_attributions(
            model,
            np.ascontiguousarray(features[batch]),
            None if groups is None else groups[batch],
            is_quick=True,
        )
        return _rank_columns(attributions * signs[batch], count)

    starts = range(0, len(table), BATCH_SIZE)
    if model.metadata.has_estimator_file:  # a plug-in need not be thread-safe
        ranked = list(map(rank_batch, starts))
    else:
        ranked = map_in_threads(rank_batch, starts, row_count=len(table))
    column_ids = np.concatenate([np.empty((0, count), np.int16), *ranked], dtype=np.int16)
    texts, text_ids = list[str](), np.full(column_ids.shape, -1)
    for index, values in enumerate(select_columns(table, names, "the table")):
        positions = np.flatnonzero(column_ids == index)
        codes, distinct_texts = factorize_values(values.iloc[positions // count])
        text_ids.flat[positions] = len(texts) + 1 + codes.astype(int)
        texts.append(f"{names[index]} is missing")
        texts += [f"{names[index]} = {value.removesuffix('T00:00:00')}" for value in distinct_texts]
    text_ids[column_ids[:, 0] < 0, 0] = len(texts)
    distinct = pd.array([*texts, NO_REASON], "str")
    return pd.DataFrame(
        {
            f"reason_{rank}": distinct.take(ids, allow_fill=True)
            for rank, ids in enumerate(text_ids.T, 1)
        }
    )


def _rank_columns(support: np.ndarray, count: int) -> np.ndarray:
    """Return the column indices of each row's `count` largest positive entries of `support`.

    A row with fewer such entries is padded with -1. `support` is overwritten.
    """
    rows, column_ids = np.arange(len(support)), np.empty((len(support), count), int)
    for rank in range(count):
        largest = support.argmax(axis=1)
        column_ids[:, rank] = np.where(support[rows, largest] > 0, largest, -1)
        support[rows, largest] = 0
    return column_ids
