"""Fit scikit-learn's histogram gradient boosting, to the label or to the group."""

from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from fairveil.models.boosting.config import BoostingConfig
from fairveil.models.boosting.trees import TreeEnsemble, sum_inputs
from fairveil.models.data import EncodedDataset
from fairveil.models.preprocessing.schema import Schema
from fairveil.models.target import AmountTarget

MAX_GROUP_ROW_COUNT = 100_000
MIN_EARLY_STOPPING_COUNT = 20  # rows of each class


def get_default_leaf_count(row_count: int) -> int:
    return int(np.clip(np.sqrt(row_count) / 10, 4, 63))


def fit_label_trees(
    rows: EncodedDataset, schema: Schema, config: BoostingConfig, seed: int
) -> TreeEnsemble:
    estimator_class, output_count = HistGradientBoostingClassifier, rows.target.class_count
    if isinstance(rows.target, AmountTarget):
        estimator_class, output_count = HistGradientBoostingRegressor, 1
        sizes = np.array([len(rows) // 2])
    else:
        sizes = np.bincount(rows.labels)
    stops_early = bool(sizes[sizes > 0].min() >= MIN_EARLY_STOPPING_COUNT)
    estimator = estimator_class(
        learning_rate=config.learning_rate,
        max_iter=config.max_iter if stops_early else min(config.max_iter, 50),
        max_leaf_nodes=config.max_leaf_nodes,
        min_samples_leaf=int(np.clip(len(rows) // 20, 1, 20)),
        l2_regularization=1,
        early_stopping=stops_early,
        n_iter_no_change=20,
        random_state=seed,
    )
    return _fit_trees(
        estimator, rows.features, rows.labels, output_count, schema, rows.unit_weights
    )


def fit_group_trees(rows: EncodedDataset, schema: Schema, seed: int) -> TreeEnsemble:
    """Fit trees that estimate each row's group.

    A bound's multipliers magnify the noise in that estimate, which would make the rates on new rows
    differ from the measured ones. So these trees are few, strongly regularized, and of a fixed
    number.
    """
    rows = rows[:MAX_GROUP_ROW_COUNT]
    classifier = HistGradientBoostingClassifier(
        learning_rate=0.3,
        max_iter=20,
        max_leaf_nodes=get_default_leaf_count(len(rows)),
        min_samples_leaf=int(np.clip(len(rows) // 20, 1, 20)),
        l2_regularization=20,
        early_stopping=False,
        random_state=seed,
    )
    return _fit_trees(classifier, rows.features, rows.sensitive_features, rows.group_count, schema)


def _fit_trees(
    estimator: Any,
    features: np.ndarray,
    labels: np.ndarray,
    output_count: int,
    schema: Schema,
    sample_weight: np.ndarray | None = None,
) -> TreeEnsemble:
    """Fit `estimator` to predict `labels` from the encoded `features`, and return its trees.

    The trees read each numeric column as one number, which rises by 1 from one knot to the next.
    """
    weights = schema.build_ramp_basis().sum(axis=1).astype(np.float32)
    starts = np.flatnonzero(weights == 1)
    estimator.fit(sum_inputs(features, weights, starts), labels, sample_weight)
    return TreeEnsemble.from_estimator(estimator, weights, starts, output_count)
