"""Pool the less common categories of a column by their effect on the label.

A feature for each of hundreds of categories would make every method slow. So those that are not
among the commonest share a few features, where the rows estimate their effects well enough.
"""

import numpy as np
import pandas as pd

from fairveil.core.parsing.values import count_people, factorize_labels
from fairveil.models.preprocessing.schema import CategoricalColumn

POOL_COUNT = 8
MIN_POOLED_COUNT = 16  # the fewest categories from which their effects' variance is estimated
MAX_POOLED_COUNT = 20_000
MIN_EVIDENCE_STDS = 4  # the standard deviations by which the effects' F statistic must exceed 1


def add_pools(
    column: CategoricalColumn,
    values: pd.Series,
    residuals: np.ndarray,
    subject_ids: np.ndarray | None,
    min_size: int,
) -> CategoricalColumn:
    """Pool the unlisted categories that have `min_size` people, by their mean `residuals`.

    By a one-way analysis of variance, a category is pooled only if its mean holds more signal than
    noise. A model then gains more from the mean than it loses by trusting it on its own rows.
    """
    ids, names = factorize_labels(values)
    sizes, person_counts = np.bincount(ids), count_people(ids, subject_ids)
    is_candidate = (person_counts >= min_size) & ~pd.Index(names).isin(column.categories)
    if not MIN_POOLED_COUNT <= (count := np.count_nonzero(is_candidate)) <= MAX_POOLED_COUNT:
        return column
    means, is_used = np.bincount(ids, residuals) / sizes, is_candidate[ids]
    within = np.sum((residuals - means[ids])[is_used] ** 2) / (is_used.sum() - count)
    effects = means - residuals[is_used].mean()
    mean_square = np.sum((person_counts * effects**2)[is_candidate]) / (count - 1)
    if mean_square <= within * (1 + MIN_EVIDENCE_STDS * np.sqrt(2 / count)):
        return column
    between = (mean_square - within) / person_counts[is_candidate].mean()
    pooled = np.flatnonzero(is_candidate & (between * person_counts > within))
    if not len(pooled):
        return column
    low, high = np.quantile(effects[pooled], [0.02, 0.98])
    edges = np.linspace(low, high, POOL_COUNT + 1)[1:-1]
    pool_ids = np.searchsorted(edges, effects[pooled])
    pools = (tuple(names[i] for i in pooled[pool_ids == index]) for index in np.unique(pool_ids))
    return column.model_copy(update={"pools": tuple(pools)})
