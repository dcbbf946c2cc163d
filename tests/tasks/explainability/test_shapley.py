"""Contributions, reasons and the background, against exact enumeration."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fairveil.core.errors import UserError
from fairveil.models.data import Predictions
from fairveil.models.disclosure import NO_GUARANTEE, DisclosurePolicy
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.goals import PrivacyGoal
from fairveil.models.linear.inputs import compute_feature_means, transform_inputs
from fairveil.models.nn.mlp import build_mlp
from fairveil.models.nn.network import Network, Square
from fairveil.models.preprocessing.schema import CategoricalColumn, NumericColumn, Schema
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.config import IN_MEMORY_PATH, DataConfig
from fairveil.tasks.datasets.loading import load_source
from fairveil.tasks.explainability.background import sample_from_means, sample_from_rows
from fairveil.tasks.explainability.explainer import create_background
from fairveil.tasks.explainability.hybrids import create_batch_factory, predict_scores
from fairveil.tasks.explainability.reasons import NO_REASON
from fairveil.tasks.explainability.shapley import ShapleyExplainer, draw_samples
from fairveil.tasks.explainability.value_labels import decode_value_labels
from fairveil.tasks.inference import predict_frame
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import extract_labels_and_groups
from fairveil.tasks.trial import TrialOptions
from tests.support.shapley import enumerate_shapley_values
from tests.support.trials import derive_splits, load_splits, run_method

METHODS = {
    "logistic": ("logistic", {}),
    "laftr with a bound": ("laftr", {"max_gap": 0.05, "encoder": "2x32", "classifier": "2x32"}),
    "head": ("encrypted", {"encryption": "none"}),
    "boosting": ("boosting", {"max_iter": 30}),
    "boosting with a bound": ("boosting", {"max_iter": 10, "max_gap": 0.05}),
    "postprocess": ("postprocess", {"max_gap": 0.05}),
    "plug-in": ("sklearn.tree:DecisionTreeClassifier", {"max_depth": 5}),
}
SCHEMA = Schema(
    columns=(
        NumericColumn(name="gain", low=0, high=9000, fill=0, knots=(100, 2000), codes=(-1,)),
        NumericColumn(name="age", low=18, high=90, fill=40, flag_missing=True),
        CategoricalColumn(name="job", categories=("a", "b", ""), pools=(("c", "d"),)),
    )
)


def generate_earners(row_count):
    """Generate a table whose `gain` is mostly 0. A small gain is bad, and a large one is good."""
    rng = np.random.default_rng(0)
    gain = rng.choice([0, 1, 20], row_count, p=[0.88, 0.06, 0.06]) * rng.uniform(
        500, 1500, row_count
    )
    group, age = rng.integers(2, size=row_count), rng.integers(18, 70, row_count)
    school, job = rng.integers(8, 17, row_count), rng.choice(["care", "law", "farm"], row_count)
    merit = (age - 50) / 15 + (school - 12) * (0.3 + 0.3 * (job == "law")) + 0.5 * group - 0.5
    merit += np.select([gain > 5000, gain > 0], [5, -5])
    table = {"gain": gain.round(), "age": age, "school": school, "job": job}
    hours, label = rng.normal(36 + 6 * group, 5), merit + 0.5 * rng.logistic(size=row_count) > 0
    return pd.DataFrame(table).assign(hours=hours, group=group, y=label.astype(int))


@cache
def create_splits(*, has_score=False):
    frame = generate_earners(4_000)
    data = DataConfig(path=IN_MEMORY_PATH, target="y", sensitive="group", validation_share=0.2)
    if has_score:
        frame["score"] = 1 / (1 + np.exp(7 - frame["school"] / 3 - frame["hours"] / 15))
        data = data.model_copy(update={"baseline_score": "score"})
    table = extract_labels_and_groups(load_source(data, frames={"path": frame}), data)
    table = table.add_score_input() if has_score else table
    return derive_splits(table, partition_rows(table, data, 0))


def save_and_load(files, directory):
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return load_model(directory, ["sklearn"])


def train_model(name, directory, *, explain=False):
    kind, settings = METHODS[name]
    splits = create_splits(has_score=kind == "postprocess")
    result = run_method(splits, kind, TrialOptions(explain=explain), **settings)
    return splits, save_and_load(result.model_files, directory), result.output.explanation


def enumerate_values(model, rows, background):
    sizes = [len(column.feature_names) for column in model.metadata.inputs.columns]
    column_ids = np.repeat(np.arange(len(sizes)), sizes)
    return enumerate_shapley_values(
        lambda x: predict_scores(model.predictor, x, None), rows, background, column_ids
    )


def compute_agreement(model, rows, expected):
    """Return the fraction of first reasons that are among the top two of `expected`, by sign."""
    decisions = model.predictor.predict(rows).decisions
    first = ShapleyExplainer(model).rank_columns(rows, None, decisions, 2).columns[:, 0]
    support = expected * np.where(decisions, 1, -1)[:, None]
    own = support[np.arange(len(rows)), first]
    return np.mean((first >= 0) & (own > 0) & (own >= np.sort(support)[:, -2]))


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return train_model("boosting", tmp_path_factory.mktemp("trees"))[1]


@pytest.mark.parametrize("name", METHODS)
def test_every_method_agrees_with_exact_enumeration(name, tmp_path):
    splits, model, explanation = train_model(name, tmp_path, explain=True)
    rows, groups, explainer = splits.test.features[:60], np.zeros(5, int), ShapleyExplainer(model)
    precise = explainer.compute_values(rows[:5], groups)
    exact = enumerate_values(model, rows[:5], model.background)
    np.testing.assert_allclose(precise, exact, atol=0.015)
    np.testing.assert_allclose(precise.sum(axis=1), exact.sum(axis=1), atol=1e-5)
    expected = enumerate_values(model, rows, splits.train.features[:150])  # real rows
    assert compute_agreement(model, rows, expected) >= 0.95
    np.testing.assert_allclose(explanation.importances, abs(expected).mean(axis=0), atol=0.04)


@pytest.mark.parametrize(
    ("sizes", "has_shift"),
    [([], False), ([7], True), ([40, 5, 13], False), ([32, 8], True), (None, False)],
)
def test_a_networks_additive_form_equals_its_predictions(sizes, has_shift):
    torch.manual_seed(0)
    parts = nn.Sequential(nn.Linear(6, 4), Square()), nn.Sequential(nn.Linear(4, 2))
    if sizes is not None:
        parts = nn.Sequential(), build_mlp([6, *sizes, 1])
    network = Network(*parts, nn.Sequential(nn.Linear(6, 1)) if has_shift else None)
    rows, background = np.random.default_rng(0).random((2, 37, 6), np.float32)
    rule = DecisionRule(0.4, tuple(np.linspace(0, 1, 25)))
    pairs = np.indices((37, 4)).reshape(2, -1)[:, 3::5]
    actual, expected = (
        create_batch_factory(predictor, rule, background, np.array([0, 1, 1, 1, 2, 3]))(
            rows, None, None
        ).compute_differences(*pairs, draw_samples(4, 37, 10))
        for predictor in (network.to_arrays(), network)  # the second is only asked to predict
    )
    assert abs(expected).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_reasons_of_a_wide_table_are_found_by_screening_and_refinement(trees):
    """Check 30 columns, of which five matter. Enumerating those five is then exact."""
    schema = Schema(columns=[NumericColumn(name=f"x{n}", low=0, high=1, fill=0) for n in range(30)])
    network = Network(nn.Sequential(), build_mlp([30, 32, 32, 1], generator=torch.manual_seed(0)))
    network.classifier[0].weight[:, :-5] = 0
    rows, background = np.random.default_rng(0).random((2, 256, 30), np.float32)
    network.classifier[-1].weight.mul_(8)
    network.classifier[-1].bias.sub_(network(torch.tensor(rows)).median())
    metadata = trees.metadata.model_copy(update={"inputs": schema, "rule": DecisionRule()})
    model = replace(
        trees, metadata=metadata, raw_predictor=network.to_arrays(), background=background
    )
    expected = enumerate_shapley_values(
        lambda x: model.predictor.predict(x).scores, rows, background, np.arange(-25, 5).clip(0)
    )
    decisions, explainer = model.predictor.predict(rows).decisions, ShapleyExplainer(model)
    ranked = explainer.rank_columns(rows, None, decisions, 3).columns
    assert np.mean(ranked[:, 0] == 25 + (expected * (2 * decisions[:, None] - 1)).argmax(1)) > 0.95
    assert set(ranked.ravel()) <= {-1, *range(25, 30)}
    np.testing.assert_array_equal(
        explainer.rank_columns(rows[7:9], None, decisions[7:9], 3).columns, ranked[7:9]
    )


@pytest.mark.filterwarnings("ignore:.*Check its units")
@pytest.mark.parametrize("has_background", [True, False], ids=["format 3", "only a mean row"])
def test_a_common_zero_is_no_reason_for_a_positive_decision(trees, has_background):
    """Check the fault of a mean row as the baseline: the mean gain is a small, and bad, one."""
    model = trees if has_background else replace(trees, background=None)
    frame = generate_earners(600).query("gain == 0")
    actual = predict_frame(model, frame, "rows", reason_count=1).query("prediction == '1'")
    assert len(actual) > 50
    assert not actual["reason_1"].str.startswith("gain").any()
    rows = create_splits().test.features[:60]
    expected = enumerate_values(model, rows, create_splits().train.features[:150])
    assert compute_agreement(model, rows, expected) >= 0.95


def test_a_model_with_no_known_distribution_refuses_to_give_reasons(trees):
    metadata = trees.metadata.model_copy(update={"baseline_error": 1})
    model = replace(trees, metadata=metadata, background=None)
    with pytest.raises(UserError, match="Train it again"):
        predict_frame(model, generate_earners(5), "rows", reason_count=1)


def test_a_constant_model_has_no_reasons(trees):
    model = replace(trees, raw_predictor=replace(trees.raw_predictor, trees=np.zeros((0, 2), int)))
    actual = predict_frame(model, generate_earners(5), "rows", reason_count=9)
    assert set(actual["reason_1"]) == {NO_REASON}
    assert actual["reason_9"].isna().all()
    assert not ShapleyExplainer(model).compute_values(model.background[:2], np.zeros(2, int)).any()


def test_a_model_that_reads_the_group_and_has_no_scores_is_explained_in_each_group(trees):
    starts = np.cumsum(
        [0, *(len(column.feature_names) for column in trees.metadata.inputs.columns)]
    )
    farm = starts[3] + trees.metadata.inputs.columns[3].categories.index("farm")

    class GroupRule:
        def predict(self, features, groups):
            return Predictions((features[:, farm] == 1) & (groups == 1))

    rows = trees.background[trees.background[:, farm] == 1][:2]
    explainer = ShapleyExplainer(replace(trees, raw_predictor=GroupRule()))
    expected = np.outer([0, 1 - trees.background[:, farm].mean()], np.eye(5)[3])
    np.testing.assert_allclose(
        explainer.compute_values(rows, np.array([0, 1])), expected, atol=1e-6
    )


def test_a_background_of_the_wrong_shape_is_refused(trees, tmp_path):
    files, _ = replace(trees, background=trees.background[:, 1:]).serialize()
    with pytest.raises(UserError, match="its background has the shape"):
        save_and_load(files, tmp_path)


def encode_people(row_count):
    rng = np.random.default_rng(0)
    job = rng.choice(["a", "b", None, "c", "z"], row_count)
    gain = np.where(
        job == "a", rng.uniform(2000, 9000, row_count), rng.choice([0, 0, -1], row_count)
    )
    age = np.where(rng.random(row_count) < 0.2, np.nan, rng.uniform(18, 60, row_count))
    return SCHEMA.encode(pd.DataFrame({"gain": gain, "age": age, "job": job}), "people")


def test_background_has_the_rows_means_and_dependence():
    features = encode_people(3_000)
    background = sample_from_rows(SCHEMA, features)
    for rows in (background, sample_from_means(SCHEMA, features.mean(axis=0))):
        np.testing.assert_allclose(rows.mean(axis=0), features.mean(axis=0), atol=0.012)
    gain, _, job = SCHEMA.split_by_column(background)
    assert np.mean(gain[:, :3].any(axis=1) == job[:, 0]) > 0.95


def test_background_holds_no_persons_value():
    features = encode_people(40)
    ages = SCHEMA.split_by_column(features)[1]
    drawn_ages = SCHEMA.split_by_column(sample_from_rows(SCHEMA, features))[1]
    assert not np.isin(drawn_ages[:, 0], ages[ages[:, 1] == 0, 0]).any()


def test_noised_means_give_valid_rows():
    means = np.random.default_rng(0).normal(0.3, 2, (20, SCHEMA.feature_count))
    for background in (sample_from_means(SCHEMA, mean) for mean in means):
        assert ((background >= 0) & (background <= 1)).all()
        assert (background**2).sum(axis=1).max() <= SCHEMA.max_squared_norm


@pytest.mark.parametrize("epsilon", [None, 1])
def test_under_epsilon_the_background_reads_no_row(epsilon):
    splits, baseline = create_splits(), (create_splits().schema.center, 0.1)
    policy = DisclosurePolicy(PrivacyGoal(epsilon=1), "all") if epsilon else NO_GUARANTEE
    first, second = (
        create_background(replace(splits, train=train), policy, baseline, None)
        for train in (splits.train, splits.train[:100])
    )
    assert np.array_equal(first, second) == bool(epsilon)


def test_under_epsilon_the_importances_read_no_test_row(tmp_path):
    splits = load_splits("synthetic", public_holdout=False)
    result = run_method(
        splits, "encrypted", TrialOptions(explain=True), encryption="none", epsilon=2
    )
    model = save_and_load(result.model_files, tmp_path)
    values = ShapleyExplainer(model).estimate_values(model.background, np.zeros(256, int))
    np.testing.assert_allclose(result.output.explanation.importances, abs(values).mean(axis=0))


def test_moments_give_the_feature_means():
    features = encode_people(50)
    x = transform_inputs(features, SCHEMA)
    moments = np.stack([x[:20].T @ x[:20], x[20:].T @ x[20:]])
    np.testing.assert_allclose(compute_feature_means(moments, SCHEMA), features.mean(0), atol=1e-6)


def test_labels_show_the_values_that_were_encoded():
    table = pd.DataFrame(
        {"gain": [0, 4321, -1, 99], "age": [39, None, 18.5, 200], "job": ["b", None, "d", "z"]}
    )
    assert [decode_value_labels(SCHEMA, row) for row in SCHEMA.encode(table, "rows")] == [
        ["gain = 0", "age = 39", "job = b"],
        ["gain = 4321", "age is missing", "job is missing"],
        ["gain = -1", "age = 18.5", "job = one of c, d"],
        ["gain = 99", "age = 90", "job = (another value)"],
    ]
