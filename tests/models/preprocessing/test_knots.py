"""The piecewise-linear basis, and the kinds of column that need it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairveil import EncryptedClassifier
from fairveil.models.linear.inputs import transform_inputs
from fairveil.models.preprocessing.derivation import derive_schema
from fairveil.models.preprocessing.schema import NumericColumn, Schema, declare_numeric


def add_word(x, rng, fraction):
    return pd.Series(100 * x).round(1).astype(str).mask(rng.random(len(x)) < fraction, "withheld")


# Each function turns standard normal numbers, whose sign is the label, into a column.
DISTORTIONS = {
    "heavy tail": lambda x, _: np.exp(4 * x),
    "missing-value code": lambda x, rng: np.where(rng.random(len(x)) < 0.02, 999_999, x.round(2)),
    "spike": lambda x, _: np.where(x < 0, 0, np.exp(3 * x)),
    "codes": lambda x, _: np.array([3, 7, 1, 5, 2, 8, 4, 6])[(2 * x + 4).astype(int).clip(0, 7)],
    "rare word": lambda x, rng: add_word(x, rng, 0.04),
    "common word": lambda x, rng: add_word(x, rng, 0.15),
}


@pytest.mark.parametrize(("row_count", "epsilon"), [(600, None), (20_000, 3)])
@pytest.mark.parametrize("name", DISTORTIONS)
def test_distorted_column_needs_no_cleaning(name, row_count, epsilon):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count + 2000)
    X = pd.DataFrame({"amount": DISTORTIONS[name](x, rng), "noise": rng.normal(size=len(x))})
    model = EncryptedClassifier(
        encryption="none", fairness_weight=0, epsilon=epsilon, random_state=0
    )
    assert (
        model.fit(X[:row_count], x[:row_count] > 0).score(X[row_count:], x[row_count:] > 0) > 0.88
    )


def test_knots_go_where_the_label_needs_them():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((20_000, 3)), columns=["bent", "linear", "unrelated"])
    table.loc[::40, "unrelated"] = -999
    labels = rng.random(len(table)) < np.abs(table["bent"] - 0.3) + 0.3 * table["linear"]
    bent, linear, unrelated = derive_schema(table, labels.to_numpy(int)).columns
    assert bent.knots == pytest.approx([0.3], abs=0.03)
    assert (linear.knots, unrelated.knots, unrelated.codes) == ((), (), (-999,))
    assert [
        c.segment_count for c in derive_schema(table, labels.to_numpy(int), segment_count=5).columns
    ] == [5] * 3


@given(
    edges=st.lists(st.integers(-50, 50), min_size=2, max_size=9, unique=True).map(sorted),
    texts=st.lists(
        st.one_of(st.floats(-60, 60).map(str), st.sampled_from([None, "99", "n/k", "?!"])),
        min_size=1,
    ),
    flag_missing=st.booleans(),
)
def test_features_interpolate_the_number_within_the_norm_bound(edges, texts, flag_missing):
    changes = {
        "flag_missing": flag_missing,
        "codes": (99,),
        "words": ("n/k",),
        "accepts_text": True,
    }
    column = declare_numeric("x", *edges).model_copy(update=changes)
    schema, table = Schema(columns=(column,)), pd.DataFrame({"x": texts}, dtype="str")
    features, numbers = schema.encode(table, "t"), pd.to_numeric(table["x"], errors="coerce")
    assert ((features >= 0) & (features <= 1)).all()
    assert np.linalg.norm(transform_inputs(features, schema), axis=1).max() <= 1 + 1e-6
    decoded = edges[0] + np.ptp(edges) * features @ column.scaled_edges
    np.testing.assert_allclose(
        decoded[numbers < 99], numbers[numbers < 99].clip(edges[0], edges[-1]), atol=1e-3
    )
    np.testing.assert_array_equal(schema.encode(table[-1:], "t"), features[-1:])
    assert NumericColumn.model_validate_json(column.model_dump_json()) == column
