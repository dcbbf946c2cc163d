"""Map least squares fits of the classes' indicators to logits whose softmax is a probability."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from fairveil.models.linear.regression import MomentRegression

MIN_CLASS_RATE = 1e-4
MAX_EXPLAINED_FRACTION = 0.95  # keeps the logits finite where the classes are separable
PRIOR_PRECISION = 1.0  # of a logit's weight on a standardized score
SCORE_VARIANCE_FLOOR = 1e-4
MAX_ITERATION_COUNT = 50


def derive_logit_map(regression: MomentRegression, slopes: np.ndarray) -> np.ndarray:
    """Return [class + 1, class], which maps the scores and a 1 to a linear discriminant's logits.

    It reads only the moments. A least squares score covaries with the indicators as it does with
    the scores, so the scores' covariance gives the class means and the covariance within classes.
    """
    rates = regression.class_rates.clip(MIN_CLASS_RATE)
    roots = np.sqrt(np.outer(rates, rates))
    explained, axes = np.linalg.eigh(slopes.T @ regression.covariance @ slopes / roots)
    explained = explained.clip(0, MAX_EXPLAINED_FRACTION)
    weights = axes / (1 - explained) @ axes.T / roots
    distances = axes**2 @ (explained / (1 - explained)) / rates
    return np.vstack([weights, np.log(rates) - distances / 2 - rates @ weights])


def fit_logit_map(scores: np.ndarray, indicators: np.ndarray) -> np.ndarray:
    """Fit the matrix [class + 1, class] that maps the scores and a 1 to the classes' logits.

    It is a multinomial logistic regression, which reads its rows without noise.

    `scores` and `indicators` are [row, class]. Unlike scikit-learn's, this fit gives a logit to a
    class that no row has. Scores are whitened, except along directions in which they hardly vary.
    """
    mean, (row_count, class_count) = scores.mean(axis=0), scores.shape
    variances, axes = np.linalg.eigh((scores - mean).T @ (scores - mean) / row_count)
    whitening = axes / np.sqrt(variances.clip(0) + SCORE_VARIANCE_FLOOR)
    transform = np.block([[whitening, np.zeros((class_count, 1))], [-mean @ whitening, 1]])
    design = np.vstack([scores.T, np.ones(row_count)]).T @ transform
    # With the rows along the last axis, the reductions over the classes are vectorized.
    design, expected = design.T.copy(), indicators.T.copy()
    start = np.zeros((class_count, class_count + 1))
    start[:, -1] = np.log(expected.sum(axis=1) + 1)

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = flat.reshape(start.shape)
        log_scores = log_softmax((start + change) @ design, axis=0)
        loss = PRIOR_PRECISION / 2 * flat @ flat - np.vdot(expected, log_scores)
        gradient = PRIOR_PRECISION * change + (np.exp(log_scores) - expected) @ design.T
        return loss / row_count, gradient.ravel() / row_count

    options = {"maxiter": MAX_ITERATION_COUNT, "gtol": 1e-4}
    result = minimize(
        compute_loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
    )
    return transform @ (start + result.x.reshape(start.shape)).T
