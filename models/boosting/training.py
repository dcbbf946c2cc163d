"""Fit scikit-learn's histogram gradient boosting, to the label or to the group."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from fairveil.models.boosting.config import BoostingConfig
from fairveil.models.boosting.trees import TreeEnsemble, sum_inputs
from fairveil.models.preprocessing.schema import Schema

STALL_LENGTH = 1.6  # training stops once its steps add up to this without a gain
MIN_EARLY_STOPPING_COUNT = 20  # rows of each class


def get_default_leaf_count(row_count: int) -> int:
    return int(np.clip(np.sqrt(row_count) / 10, 4, 63))


def fit_trees(
    features: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    schema: Schema,
    config: BoostingConfig,
    seed: int,
    sample_weight: np.ndarray | None = None,
) -> TreeEnsemble:
    """Fit boosted trees that predict `classes` from the encoded `features`.

    The trees read each numeric column as one number, which rises by 1 from one knot to the next.
    """
    ramps = schema.build_ramp_basis()
    weights = ramps.sum(axis=1).astype(np.float32)
    starts = np.flatnonzero(weights == 1)
    sizes = np.bincount(classes)
    stops_early = bool(sizes[sizes > 0].min() >= MIN_EARLY_STOPPING_COUNT)
    classifier = HistGradientBoostingClassifier(
        learning_rate=config.learning_rate,
        max_iter=config.max_iter if stops_early else min(config.max_iter, 50),
        max_leaf_nodes=config.max_leaf_nodes or get_default_leaf_count(len(features)),
        min_samples_leaf=int(np.clip(len(features) // 20, 1, 20)),
        l2_regularization=1,
        early_stopping=stops_early,
        n_iter_no_change=max(1, round(STALL_LENGTH / config.learning_rate)),
        random_state=seed,
    )
    classifier.fit(sum_inputs(features, weights, starts), classes, sample_weight)
    return TreeEnsemble.from_classifier(classifier, weights, starts, class_count)
