"""A representation in two dimensions, and how far apart the groups lie there.

Franco et al., Sections 4.4 and 5.6.
"""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike, NDArray
from openTSNE import TSNE
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from fairveil.tasks.explainability.attributions import Array
from fairveil.tasks.explainability.tsne_gradient import compute_kl_gradient

COMPONENT_COUNT = 50
MAX_CANDIDATE_COUNT = 2_048
FOLD_COUNT = 3
PERPLEXITY = 30


def compute_tsne(representation: ArrayLike, labels: ArrayLike, seed: int = 0) -> Array:
    """Embed `representation` in two dimensions with t-SNE, as an array [row, 2].

    A wide representation is first reduced by L1 feature selection and PCA. `labels` are class
    indices.
    """
    points = np.asarray(representation, dtype=np.float32)
    if points.shape[1] > COMPONENT_COUNT:
        points = points[:, select_features(points, np.asarray(labels), seed)]
    if len(points) < 4 or not np.ptp(points, axis=0).any():
        return np.zeros((len(points), 2))
    if points.shape[1] > COMPONENT_COUNT:
        points = PCA(min(COMPONENT_COUNT, len(points)), random_state=seed).fit_transform(points)
    embedder = TSNE(
        perplexity=min(PERPLEXITY, (len(points) - 1) / 3),
        initialization="pca" if points.shape[1] > 1 else "random",
        neighbors="exact",
        negative_gradient_method=compute_kl_gradient,
        early_exaggeration_iter=75,
        n_iter=175,
        random_state=seed,
    )
    return np.array(embedder.fit(points.astype(np.float64)))


def select_features(points: NDArray, labels: NDArray, seed: int = 0) -> NDArray[np.intp]:
    """Return the indices of the features that a cross-validated L1 logistic regression keeps.

    The candidates are the `MAX_CANDIDATE_COUNT` features that correlate most with a class. All of
    them are kept if the labels are too few to validate on, or if the regression keeps none.
    """
    standard = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-12)
    classes, counts = np.unique(labels, return_counts=True)
    indicators = [labels == index for index in (classes if len(classes) > 2 else classes[-1:])]
    correlation = np.max(
        [np.abs((values - values.mean()).astype(points.dtype) @ standard) for values in indicators],
        axis=0,
    )
    candidates = np.sort(np.argsort(-correlation)[:MAX_CANDIDATE_COUNT])
    if len(classes) < 2 or counts.min() < FOLD_COUNT:
        return candidates
    lasso = LogisticRegression(l1_ratio=1, solver="newton-cd", tol=1e-3, random_state=seed)
    # Chance correlations fall with the root of the number of rows, and the penalty follows them.
    strengths = {"alpha": np.sqrt(len(points)) / np.array([0.5, 1.5, 4.5])}
    search = GridSearchCV(lasso, strengths, cv=FOLD_COUNT).fit(standard[:, candidates], labels)
    kept = candidates[search.best_estimator_.coef_.any(axis=0)]
    return kept if len(kept) else candidates


def compute_ks_distance(points: ArrayLike, groups: ArrayLike) -> float:
    """Return KS, the largest two-dimensional Kolmogorov–Smirnov distance between two groups.

    Fasano and Franceschini's (1987) statistic: the largest difference between two groups' fractions
    in a quadrant around one group's points, averaged over the two choices of that group. It is
    NaN without two groups.
    """
    plane, members = np.asarray(points), np.asarray(groups)
    samples = [plane[members == group] for group in np.unique(members)]
    distances = [
        (_compute_max_difference(first, second) + _compute_max_difference(second, first)) / 2
        for first, second in combinations(samples, 2)
    ]
    return max(distances, default=float("nan"))


def _compute_max_difference(own: Array, other: Array) -> float:
    return float(
        np.abs(
            _compute_quadrant_fractions(own, own) - _compute_quadrant_fractions(other, own)
        ).max()
    )


def _compute_quadrant_fractions(sample: Array, origins: Array) -> Array:
    right, above = (sample[None, :, axis] > origins[:, None, axis] for axis in (0, 1))
    return np.array([(x & y).mean(axis=1) for x in (right, ~right) for y in (above, ~above)])
