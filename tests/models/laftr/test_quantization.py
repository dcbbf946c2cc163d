"""The representation that LAFTR publishes with fairness on."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from fairveil import LAFTRClassifier
from fairveil.models.data import EncodedDataset
from fairveil.models.laftr import estimator
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.quantization import (
    Cut,
    estimate_leak,
    release_cumulative_scores,
    release_leak,
)
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.runner.config.yaml_files import parse_yaml
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.evaluation.probes import compute_leak_auc
from tests.support.commands import ROOT
from tests.support.trials import load_splits, run_method


def generate_rows(row_count, group_count=2, seed=0):
    """Generate rows in which the mean of `proxy` and the spread of `spread` reveal the group.

    The label depends on `proxy` and `merit`. `other` is independent of both it and the group.
    """
    rng = np.random.default_rng(seed)
    groups = rng.integers(group_count, size=row_count)
    X = pd.DataFrame(
        rng.uniform(-1, 1, (row_count, 4)), columns=["proxy", "merit", "spread", "other"]
    )
    X["proxy"] = 0.6 * X["proxy"] + 0.8 * groups / (group_count - 1) - 0.4
    X["spread"] = np.where(groups == 0, X["spread"] / 4, X["spread"])
    y = 2 * X["proxy"] + 5 * X["merit"] + rng.logistic(size=row_count) > 0
    return X, y.to_numpy(), groups


def fit_model(rows, **settings):
    X, y, groups = rows
    model = LAFTRClassifier(random_state=0, bounds=dict.fromkeys(X, (-1, 1)), **settings)
    return model.fit(X, y, sensitive_features=groups)


def measure_leak(model, train, test):
    return compute_leak_auc(model.transform(train[0]), train[2], model.transform(test[0]), test[2])


@pytest.fixture(scope="module")
def tables():
    return generate_rows(12_000), generate_rows(12_000, seed=1)


@pytest.mark.parametrize(
    ("settings", "group_count", "limit"),
    [
        ({}, 2, 0.58),
        ({}, 4, 0.58),
        ({"epsilon": 3}, 2, 0.58),
        ({"fairness": "odds"}, 2, 0.58),
        ({"max_gap": 0.05}, 2, 0.58),
        ({"min_ratio": 0.9, "selection_rate": 0.3}, 2, 0.555),
    ],
)
def test_latent_hides_the_group_and_holds_the_decision(settings, group_count, limit):
    train, test = (generate_rows(12_000, group_count, seed) for seed in (0, 1))
    model = fit_model(train, **settings)
    assert model.config_.max_leak_auc == limit
    assert measure_leak(model, train, test) < limit + 0.025
    levels, decisions = model.transform(test[0])[:, 0], model.predict(test[0])
    assert levels[decisions].min() > levels[~decisions].max()


def test_leak_falls_as_the_fairness_weight_rises(tables):
    leaks = [
        measure_leak(fit_model(tables[0], fairness_weight=w), *tables) for w in (0, 0.3, 4, 20)
    ]
    assert leaks[0] > 0.7
    assert np.diff(leaks).max() < 0.01
    assert leaks[-1] < 0.55


def test_latent_predicts_a_second_label(tables):
    model = fit_model(tables[0])
    (X, _, _), (test_X, _, _) = tables
    trees = HistGradientBoostingClassifier(max_iter=20).fit(model.transform(X), X["other"] > 0)
    assert trees.score(model.transform(test_X), test_X["other"] > 0) > 0.75


def test_limit_changes_the_latent_and_no_prediction(tables):
    quantized, raw = (fit_model(tables[0], max_leak_auc=limit) for limit in (None, 1))
    X = tables[1][0]
    np.testing.assert_array_equal(quantized.predict_proba(X), raw.predict_proba(X))
    assert len(np.unique(raw.transform(X), axis=0)) == len(X)
    assert measure_leak(raw, *tables) > measure_leak(quantized, *tables) + 0.05


@pytest.mark.parametrize("width", [1, 2, 12])
def test_latent_has_the_requested_width(width):
    rows = generate_rows(2000)
    model = fit_model(rows, latent=width, max_leak_auc=0.9)
    assert model.transform(rows[0]).shape == (2000, width)
    assert len(model.get_feature_names_out()) == width


def test_column_with_hundreds_of_categories_is_left_out_of_the_components():
    X, y, groups = generate_rows(3000)
    X["city"] = [f"c{index % 300}" for index in range(len(X))]
    model = LAFTRClassifier(epochs=2, categories={"city": X["city"].unique().tolist()})
    for columns in (list(X), ["city"]):
        model.fit(X[columns], y, sensitive_features=groups)
        latent, moved = (model.transform(t[columns]) for t in (X, X.assign(city="c0")))
        np.testing.assert_array_equal(latent[:, 1:], moved[:, 1:])


def test_small_private_table_publishes_the_decision_and_spends_nothing_on_it():
    rows = generate_rows(1500)
    quantized, raw = (fit_model(rows, epsilon=1, max_leak_auc=limit) for limit in (None, 1))
    expected = np.outer(quantized.predict(rows[0]), np.eye(8)[0])
    np.testing.assert_array_equal(quantized.transform(rows[0]), expected)
    assert quantized.privacy_ledger_ == raw.privacy_ledger_
    assert "leak_auc" not in quantized.fit_metrics_


def test_private_estimate_is_near_the_leak_on_new_rows(tables):
    model = fit_model(tables[0], epsilon=8)
    assert model.fit_metrics_["leak_auc"] == pytest.approx(measure_leak(model, *tables), abs=0.04)


def test_private_estimate_is_absent_for_a_group_smaller_than_the_noise(tables):
    X, y, groups = tables[0]
    model = fit_model((X, y, np.where(np.arange(len(X)) < 20, 2, groups)), epsilon=1, epochs=2)
    assert "leak_auc" not in model.fit_metrics_


def test_private_latent_depends_on_rows_only_through_releases(monkeypatch):
    """Fit other rows with the first fit's releases, and expect the same representation."""
    first, second, released = generate_rows(4000), generate_rows(4000, seed=1), []

    def record_release(self, total, *, sensitivity):
        released.append(total.copy())
        return total

    def replay_release(self, total, *, sensitivity):
        assert total.shape == released[0].shape
        return released.pop(0)

    latents = []
    for rows, release in [(first, record_release), (second, replay_release)]:
        monkeypatch.setattr(GaussianMechanism, "release", release)
        model = fit_model(rows, epsilon=20, epochs=3, max_leak_auc=0.7)
        latents.append(model.transform(first[0]))
    assert not released
    assert latents[0][:, 1].any()
    np.testing.assert_array_equal(*latents)


def test_removing_a_row_moves_each_histogram_by_its_sensitivity(releases):
    rng, sums = np.random.default_rng(0), GaussianMechanism(GaussianDpEvent(1, 1, 1), 20)
    values, groups = rng.normal(0, 100, (2, 20)), rng.integers(3, size=20)
    rows, cuts = EncodedDataset(values.T, groups % 2, groups, 4), [Cut(0, 0), Cut(1, 5), Cut(0, 9)]
    for removed in (None, *range(20)):
        is_kept = np.arange(20) != removed
        release_leak(values[:, is_kept], cuts, rows[is_kept], sums)
        release_cumulative_scores(np.linspace(0, 1, 20)[is_kept], sums)
    for totals in (np.array(releases[::2]), np.array(releases[1::2])):
        np.testing.assert_array_equal(np.linalg.norm(totals[1:] - totals[0], axis=1), 1)


def test_estimate_is_the_auc_of_the_best_ranking_of_the_cells():
    counts = np.random.default_rng(0).integers(0, 30, (3, 4))
    groups, cells = (indices.repeat(counts.ravel()) for indices in np.divmod(np.arange(12), 4))
    expected = [
        max(roc_auc_score(groups == g, np.array(ranks)[cells]) for ranks in permutations(range(4)))
        for g in range(3)
    ]
    assert estimate_leak(counts, 0).aucs == pytest.approx(expected)


def test_standard_error_matches_the_spread_of_noised_estimates():
    rng, means = np.random.default_rng(0), np.array([[350, 450, 550, 650], [1300, 1100, 900, 700]])
    estimates = [
        estimate_leak(rng.poisson(means) + rng.normal(0, 30, means.shape), 30) for _ in range(500)
    ]
    aucs, errors = np.array(estimates)[:, :, 0].T
    assert errors.mean() == pytest.approx(aucs.std(), rel=0.2)


def test_limit_without_groups_is_refused():
    X, y, _ = generate_rows(200)
    with pytest.raises(ValueError, match=r"max_leak_auc=0\.6 requires sensitive_features"):
        LAFTRClassifier(fairness_weight=0, max_leak_auc=0.6).fit(X, y)


def test_interrupted_fit_leaves_no_model(monkeypatch):
    def interrupt_fit(*arguments, **settings):
        raise KeyboardInterrupt

    monkeypatch.setattr(estimator, "fit_quantizer", interrupt_fit)
    (X, y, groups), model = generate_rows(200), LAFTRClassifier(epochs=1)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, sensitive_features=groups)
    with pytest.raises(ValueError, match="not fitted"):
        model.transform(X)


def test_saved_model_keeps_the_latent_that_was_measured(tmp_path):
    splits = load_splits("synthetic")
    result = run_method(splits, "laftr")
    for name, content in result.model_files.items():
        (tmp_path / name).write_bytes(content)
    train, test = splits.train, splits.test
    encode_rows = load_model(tmp_path).network.compute_representation
    latent, test_latent = encode_rows(train.features), encode_rows(test.features)
    assert set(latent[:, 1:].flat) <= {0, 1}
    expected = compute_leak_auc(
        latent, train.sensitive_features, test_latent, test.sensitive_features
    )
    assert result.output.metrics["leak_auc"] == expected


def test_trial_with_private_held_out_rows_reports_the_estimate():
    splits = load_splits("synthetic")
    splits = replace(splits, metadata=replace(splits.metadata, public_rows="none"))
    metrics = run_method(splits, "laftr", epsilon=10).output.metrics
    assert 0.5 < metrics["leak_auc"] <= 0.58
    assert "probe_accuracy" not in metrics


def test_papers_configuration_publishes_the_encoders_output():
    method = parse_yaml((ROOT / "configs/adult-laftr-paper.yaml").read_text(), "paper")["method"]
    del method["kind"]
    assert LAFTRConfig(**method).get_max_leak_auc() == 1
