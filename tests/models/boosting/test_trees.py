"""The stored trees, against scikit-learn's own predictions."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from fairveil.models.boosting.tree_shapley import attribute_logits
from fairveil.models.boosting.trees import TreeEnsemble
from fairveil.tasks.artifacts.saved_model import load_model
from tests.support.shapley import enumerate_shapley_values
from tests.support.trials import load_splits, run_method


def fit_trees(classes, max_depth=None, class_count=4):
    rng = np.random.default_rng(0)
    x = rng.random((2000, 4)).round(2)
    y = np.array(classes)[
        (len(classes) * x[:, 0] * x[:, 1] + rng.random(2000)).astype(int) % len(classes)
    ]
    classifier = HistGradientBoostingClassifier(max_iter=20, max_depth=max_depth).fit(x, y)
    trees = TreeEnsemble.from_estimator(classifier, np.ones(4), np.arange(4), class_count)
    return x, classifier, trees


@pytest.mark.parametrize("classes", [[0, 1], [1, 3], [0, 1, 3]])
def test_probabilities_equal_scikit_learns(classes):
    x, classifier, trees = fit_trees(classes)
    np.testing.assert_allclose(
        trees.compute_probabilities(x)[:, classes], classifier.predict_proba(x), atol=1e-12
    )


@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 3]])
def test_attributions_of_the_logits_equal_exact_enumeration(classes):
    x, _, trees = fit_trees(classes)
    column_ids = np.array([0, 1, 1, 2])
    independent = np.array(
        [[a[0], b[1], b[2], c[3]] for a, b, c in product(x[-6:], repeat=3)]  # by column
    )
    actual = attribute_logits(trees, x[:20], x[-6:], column_ids)
    for label in classes:
        expected = enumerate_shapley_values(
            lambda rows, k=label: trees.compute_logits(rows)[:, k], x[:20], independent, column_ids
        )
        np.testing.assert_allclose(actual[label].T, expected, atol=1e-5)


@pytest.mark.parametrize(("column", "value"), [(0, 4), (0, -1), (1, 10**6), (2, 0), (2, -1)])
def test_index_out_of_range_or_a_cycle_is_refused(column, value):
    _, _, trees = fit_trees([0, 1])
    nodes = trees.nodes.copy()
    nodes[0, column] = value
    with pytest.raises(ValueError, match="out of range"):
        replace(trees, nodes=nodes)


@pytest.mark.parametrize("kind", ["boosting", "laftr", "sklearn.linear_model:LogisticRegression"])
def test_saved_model_with_a_bound_loads_without_trust_and_reproduces_its_scores(kind, tmp_path):
    splits = load_splits("synthetic", segments=None, validation_share=0.25)
    result = run_method(splits, kind, max_gap=0.05)
    for name, content in result.model_files.items():
        (tmp_path / name).write_bytes(content)
    decisions = load_model(tmp_path).predictor.predict(splits.test.features).decisions
    assert (decisions == splits.test.labels).mean() == result.output.metrics["accuracy"] > 0.78
    assert 0.02 < result.output.metrics["validation_dp_gap"] < 0.04


def test_average_of_ensembles_has_the_mean_of_their_logits():
    x, _, first = fit_trees([0, 1, 2], class_count=3)
    second = fit_trees([0, 1, 2], class_count=3, max_depth=1)[2]
    expected = (first.compute_logits(x) + second.compute_logits(x)) / 2
    np.testing.assert_allclose(TreeEnsemble.average([first, second]).compute_logits(x), expected)
