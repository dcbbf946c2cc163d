"""Each row's main reasons: the columns that moved its score most toward its decision.

An amount's reasons are the columns that moved it most in either direction.
"""

import numpy as np
import pandas as pd

from fairveil.core.errors import UserError
from fairveil.core.parsing.columns import select_columns
from fairveil.core.parsing.values import factorize_values
from fairveil.core.system.threads import map_in_threads
from fairveil.models.target import AmountTarget
from fairveil.tasks.artifacts.saved_model import SavedModel
from fairveil.tasks.explainability.hybrids import list_batches
from fairveil.tasks.explainability.shapley import (
    STAGE_SAMPLE_COUNTS,
    ColumnRanking,
    ShapleyExplainer,
)
from fairveil.tasks.explainability.value_labels import format_value_label

NO_REASON = "none: a typical row gets this decision too"
NO_AMOUNT_REASON = "none: a typical row gets this prediction too"
DIRECTION_SUFFIXES = (" (lowers the prediction)", " (raises the prediction)")


def list_reasons(
    model: SavedModel,
    table: pd.DataFrame,
    features: np.ndarray,
    groups: np.ndarray | None,
    decisions: np.ndarray,
    count: int,
) -> pd.DataFrame:
    """Return each row's `count` main reasons as `column = value`, in `reason_1` and so on.

    A reason after the first is missing if no further column supports the row's decision. An
    amount's reasons end with their direction.
    """
    if model.image_encoder:
        raise UserError(
            "--reasons names columns, and this model reads images. Use `fairveil explain`."
        )
    names, explainer = model.metadata.input_columns, ShapleyExplainer(model)

    def rank_batch(batch: slice) -> ColumnRanking:
        batch_groups = None if groups is None else groups[batch]
        return explainer.rank_columns(features[batch], batch_groups, decisions[batch], count)

    batches = list_batches(len(table), explainer.batch_size)
    if model.metadata.has_estimator_file:  # a plug-in need not be thread-safe
        ranked = list(map(rank_batch, batches))
    else:
        ranked = list(map(rank_batch, batches[:1]))  # fills the explainer's caches
        hybrid_count = len(table) * STAGE_SAMPLE_COUNTS[0]
        ranked += map_in_threads(rank_batch, batches[1:], row_count=hybrid_count)
    empty = ColumnRanking(np.empty((0, count), np.int16), np.empty((0, count), bool))
    column_ids = np.concatenate([part.columns for part in (empty, *ranked)], dtype=np.int16)
    texts, text_ids = list[str](), np.full(column_ids.shape, -1)
    for index, values in enumerate(select_columns(table, names, "the table")):
        positions = np.flatnonzero(column_ids == index)
        codes, distinct_texts = factorize_values(values.iloc[positions // count])
        text_ids.flat[positions] = len(texts) + 1 + codes.astype(int)
        texts += [format_value_label(names[index], value) for value in [None, *distinct_texts]]
    no_reason = NO_REASON
    if isinstance(explainer.target, AmountTarget):
        is_positive = np.concatenate([part.is_positive for part in (empty, *ranked)])
        text_ids[is_positive & (column_ids >= 0)] += len(texts)
        texts = [text + suffix for suffix in DIRECTION_SUFFIXES for text in texts]
        no_reason = NO_AMOUNT_REASON
    text_ids[column_ids[:, 0] < 0, 0] = len(texts)
    distinct = pd.array([*texts, no_reason], "str")
    return pd.DataFrame(
        {
            f"reason_{rank}": distinct.take(ids, allow_fill=True)
            for rank, ids in enumerate(text_ids.T, 1)
        }
    )
