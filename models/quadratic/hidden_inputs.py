"""Choose the combinations of features that the hidden layer reads.

Few rows cannot tell the products of many features from noise, and every input makes an encrypted
step slower. So the hidden layer reads the linear fit's score, which keeps every feature's effect,
and only as many single features as the rows support.
"""

import numpy as np

from fairveil.models.linear.regression import MomentRegression
from fairveil.models.quadratic.labels import build_class_codes

MAX_GROUP_SCORE_COUNT = 6
SCORE_STD = 0.5  # that of an indicator of half the rows


def select_hidden_inputs(regression: MomentRegression, count: int) -> np.ndarray:
    """Return the matrix [feature, `count`] that maps the features to the hidden layer's inputs.

    The first input is the linear fit's score, and the scores of several classes take up to half of
    the inputs. The next are the scores that tell the groups apart, with which the steps can meet
    the fairness term. The rest are the features whose standardized slopes are largest.
    """
    slopes, covariance = regression.fit_label()[:-1], regression.covariance
    if count >= len(slopes):
        return np.eye(len(slopes))
    squared_slopes = slopes**2
    if (target := regression.schema.target).score_shape:
        # The code's two scores and those of the other classes determine the first three's.
        slopes = np.hstack([slopes @ build_class_codes(target), slopes[:, 3 : count // 2 + 1]])
        squared_slopes = squared_slopes.sum(axis=1)
    scores = np.column_stack([slopes, _fit_group_scores(regression)[:, : count // 4]])
    variances = np.einsum("ij,ik,kj->j", scores, covariance, scores)
    scores *= SCORE_STD / np.sqrt(variances.clip(1e-12))
    # Rounded, so that copies of a feature are ranked alike by every process.
    effects = (squared_slopes * covariance.diagonal()).astype(np.float32)
    features = np.argsort(-effects, kind="stable")[: count - scores.shape[1]]
    return np.column_stack([scores, np.eye(len(slopes))[:, np.sort(features)]])


def _fit_group_scores(regression: MomentRegression) -> np.ndarray:
    """Return the slopes [feature, score] of the linear scores that best tell the strata apart.

    The linear fit's score is one of them, so the strata are compared within each label.
    """
    target = regression.schema.target
    sums = target.unstack_strata(regression.moments[:, -1])[: regression.group_count]
    sizes, totals = sums[..., -1:], sums.sum(axis=0)
    deviations = (sums - sizes * totals / totals[:, -1:].clip(1))[..., :-1] / np.sqrt(sizes.clip(1))
    deviations = deviations.reshape(-1, len(regression.mean))
    scores = regression.precision @ deviations.T
    _, axes = np.linalg.eigh(deviations @ scores)
    count = min(MAX_GROUP_SCORE_COUNT, target.count_strata(regression.group_count - 1))
    return scores @ axes[:, ::-1][:, :count]
