import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fairveil import LAFTRClassifier


@pytest.mark.parametrize(
    ("row_count", "settings"),
    [
        (1500, {}),
        (5000, {}),
        (5000, {"fairness": "odds"}),
        (5000, {"fairness_weight": 1}),
        (5000, {"epsilon": 3}),
    ],
)
def test_weak_signal_and_unequal_base_rates_do_not_collapse_the_model(row_count, settings):
    rng = np.random.default_rng(3)
    groups = rng.integers(3, size=2 * row_count)
    X = rng.normal(size=(len(groups), 8)) + 0.4 * np.outer(groups, np.arange(8) < 3)
    y = 0.35 * X[:, :5].sum(axis=1) + 0.3 * groups + rng.logistic(size=len(X)) > 1.2
    model = LAFTRClassifier(random_state=0, **settings).fit(
        X[::2], y[::2], sensitive_features=groups[::2]
    )
    assert model.predict(X[1::2]).mean() > 0.1
    assert roc_auc_score(y[1::2], model.predict_proba(X[1::2])[:, 1]) > 0.56
