"""Map least squares fits of the classes' indicators to logits whose softmax is a probability."""

import numpy as np

from fairveil.models.linear.regression import MomentRegression

MIN_CLASS_RATE = 1e-4
MAX_EXPLAINED_FRACTION = 0.95  # keeps the logits finite where the classes are separable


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
