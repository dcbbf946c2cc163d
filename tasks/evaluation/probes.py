"""Fresh models fitted to a latent, to measure what it reveals.

They are fitted without noise, so under ε they may read public rows only.
"""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fairveil.models.data import EncodedDataset, decide_by_scores
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.nn.network import Network
from fairveil.models.target import BINARY_TARGET, AmountTarget, Target
from fairveil.tasks.evaluation.measurement import measure_exactly
from fairveil.tasks.evaluation.scoring import PROBE_METRICS

MAX_LEAK_ROW_COUNT = 50_000


def run_probes(network: Network, train: EncodedDataset, test: EncodedDataset) -> dict[str, float]:
    """Fit probes to the latent of `train`, and return `probe_*` and `leak_auc` on `test`."""
    if min(len(set(train.labels)), len(set(train.sensitive_features))) < 2:
        return {}
    latent, test_latent = (network.compute_representation(part.features) for part in (train, test))
    scores = fit_label_probe(latent, train.labels, test_latent, train.target)
    attributes = list_attributes("group", list(map(str, range(test.group_count))))
    measurement = measure_exactly(decide_by_scores(scores), test, attributes)
    metrics = measurement.metrics.compute_metrics(measurement.counts)
    names = {*PROBE_METRICS, measurement.metrics.names.main}
    auc = compute_leak_auc(latent, train.sensitive_features, test_latent, test.sensitive_features)
    return {f"probe_{name}": value for name, value in metrics.items() if name in names} | {
        "leak_auc": auc
    }


def fit_label_probe(
    latent: np.ndarray, y: np.ndarray, held_out_latent: np.ndarray, target: Target = BINARY_TARGET
) -> np.ndarray:
    """Return the held-out rows' `Predictions.scores`, predicted from the latent.

    The probe is a logistic regression on the training rows' `latent`, as in Eponeshnikov et al.
    (2023). For an amount it is a ridge regression.
    """
    latent, held_out_latent = latent.astype(np.float64), held_out_latent.astype(np.float64)
    if isinstance(target, AmountTarget):
        ridge = make_pipeline(StandardScaler(), Ridge()).fit(latent, y)
        return ridge.predict(held_out_latent).clip(0, 1)
    probe = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cholesky"))
    scores = np.zeros((len(held_out_latent), target.class_count))  # `y` may lack a class
    scores[:, np.unique(y).astype(int)] = probe.fit(latent, y).predict_proba(held_out_latent)
    return scores if target.score_shape else scores[:, 1]


def compute_leak_auc(
    latent: np.ndarray,
    group: np.ndarray,
    held_out_latent: np.ndarray,
    held_out_group: np.ndarray,
    *,
    seed: int = 0,
) -> float:
    """Measure how well boosted trees predict the group from the latent, from 0.5 (chance) to 1.

    This is the area under the ROC curve on held-out rows. With more than two groups it is that of
    the group most easily distinguished from the rest, among those that both sets of rows hold.
    """
    indices = np.random.default_rng(seed).permutation(len(group))[:MAX_LEAK_ROW_COUNT]
    trees = HistGradientBoostingClassifier(
        max_iter=50, learning_rate=0.2, l2_regularization=1, early_stopping=False, random_state=seed
    )
    probabilities = trees.fit(latent[indices], group[indices]).predict_proba(held_out_latent)
    areas = [
        float(roc_auc_score(members, probabilities[:, column]))
        for column, name in enumerate(trees.classes_)
        if 0 < (members := held_out_group == name).sum() < len(members)
    ]
    return max(areas, default=float("nan"))
