"""A plug-in's fitted object keeps its pandas attributes when it is saved and loaded."""

import pandas as pd
from sklearn.dummy import DummyClassifier

from fairveil.tasks.artifacts.estimator_files import load_predictor, serialize_predictor


def test_categories_keep_their_order_and_their_unused_values(tmp_path):
    grades = pd.Categorical(["low", "high", None], ["low", "mid", "high"], ordered=True)
    estimator = DummyClassifier()
    estimator.table_ = pd.DataFrame({"grade": grades, "rate": 0.5}, pd.CategoricalIndex(grades))
    (path := tmp_path / "estimator.skops").write_bytes(serialize_predictor(estimator))
    pd.testing.assert_frame_equal(load_predictor(path, []).table_, estimator.table_)
