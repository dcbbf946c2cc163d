"""Fit scikit-learn's histogram gradient boosting, to the label or to the group."""

from dataclasses import replace

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from fairveil.models.boosting.adjusted import AdjustedPredictor, shift_scores
from fairveil.models.boosting.config import BoostingConfig
from fairveil.models.boosting.trees import TreeEnsemble, sum_inputs
from fairveil.models.data import EncodedDataset, Predictor
from fairveil.models.fairness.adjustment import ScoreAdjustment
from fairveil.models.preprocessing.schema import Schema

MIN_EARLY_STOPPING_COUNT = 20  # rows of each class
MAX_GROUP_TREE_COUNT = 600
MAX_MOMENT_ROW_COUNT = 20_000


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
        n_iter_no_change=20,
        random_state=seed,
    )
    classifier.fit(sum_inputs(features, weights, starts), classes, sample_weight)
    return TreeEnsemble.from_classifier(classifier, weights, starts, class_count)


def build_tree_adjustment(
    base: Predictor, train: EncodedDataset, validation: EncodedDataset, schema: Schema, seed: int
) -> ScoreAdjustment:
    """Build a score adjustment for `base` from boosted trees that estimate each row's group.

    `base` may be any model that gives scores. This reads the training rows without noise.
    """
    config = BoostingConfig(
        learning_rate=0.15, max_iter=min(150, MAX_GROUP_TREE_COUNT // train.group_count)
    )
    group_model = fit_trees(
        train.features, train.sensitive_features, train.group_count, schema, config, seed
    )
    unadjusted = AdjustedPredictor(base, group_model, np.zeros(0))
    sample = train[:MAX_MOMENT_ROW_COUNT]
    _, terms = unadjusted.compute_terms(sample.features, sample.sensitive_features)
    scores, validation_terms = unadjusted.compute_terms(
        validation.features, validation.sensitive_features
    )
    adjustment = ScoreAdjustment.from_terms(
        terms, sample, lambda shift, t: replace(unadjusted, shift=shift, threshold=t)
    )
    return replace(
        adjustment,
        decide=lambda shift, t: shift_scores(scores, validation_terms @ shift, t) > t,
    )
