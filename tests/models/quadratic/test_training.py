"""The training loop and its fairness term."""

from itertools import combinations

import numpy as np
import pytest
import torch

from fairveil.core.errors import UserError
from fairveil.models.disclosure import NO_GUARANTEE
from fairveil.models.encrypted.config import EncryptedConfig
from fairveil.models.encrypted.estimator import EncryptedClassifier
from fairveil.models.fitting import FitContext
from fairveil.models.quadratic.aggregator import PlaintextAggregator, create_plaintext_aggregator
from fairveil.models.quadratic.config import QuadraticConfig
from fairveil.models.quadratic.conversion import build_network
from fairveil.models.quadratic.penalties import compute_decision_avg, compute_hidden_avg
from fairveil.models.quadratic.training import _create_optimizer, train_network
from fairveil.models.quadratic.weights import QuadraticWeights
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.ckks import make_random_rows, make_random_weights
from tests.support.markers import requires_data
from tests.support.trials import create_aggregator, load_splits, run_method

LITERAL = QuadraticConfig(fairness_weight=1, penalty="literal")


def fit_plaintext(splits, **settings):
    return run_method(splits, "encrypted", encryption="none", **settings).output.metrics


@pytest.mark.parametrize(
    ("criterion", "label_sets"),
    [("parity", [[0, 1]]), ("opportunity", [[1]]), ("odds", [[0], [1]])],
)
@pytest.mark.parametrize("groups", [2, 4])
def test_avg_from_moments_is_equation_6_on_the_rows(criterion, label_sets, groups):
    rows, weights = make_random_rows(300, 5, groups), make_random_weights(6)
    r, expected = (rows.x @ weights.w1) ** 2, 0
    for labels in label_sets:
        means = [
            r[(rows.sensitive_features == g) & np.isin(rows.labels, labels)].mean(0)
            for g in range(groups)
        ]
        expected += np.mean([np.sum((a - b) ** 2) for a, b in combinations(means, 2)])
    w1, w2, moments = map(
        torch.tensor, (weights.w1 / np.sqrt(6), weights.w2, 6 * rows.aggregate_moments())
    )
    actual = compute_hidden_avg(w1, w2, moments, LITERAL.copy_with(fairness=criterion))
    assert actual.item() == pytest.approx(expected)


def test_weighted_penalty_is_invariant_to_rescaling():
    moments = torch.tensor(make_random_rows(300, 5).aggregate_moments())
    w1, w2, _ = map(torch.tensor, make_random_weights(6))
    for penalty, ratio in [("literal", 1e-4), ("weighted", 1)]:
        settings = LITERAL.copy_with(penalty=penalty)
        rescaled = compute_hidden_avg(w1 / 10, w2 * 100, moments, settings)
        assert rescaled.item() == pytest.approx(
            ratio * compute_hidden_avg(w1, w2, moments, settings).item()
        )


@pytest.mark.parametrize("epochs", [20, 400])
def test_gap_stays_small_for_any_epoch_count(epochs):
    splits = load_splits("synthetic")
    assert fit_plaintext(splits, fairness_weight=0, epochs=epochs)["dp_gap"] > 0.15
    fair = fit_plaintext(splits, fairness_weight=50, epochs=epochs)
    assert fair["dp_gap"] < 0.04
    assert fair["accuracy"] > 0.8


def test_plaintext_and_ckks_models_agree():
    splits = load_splits("synthetic", train_rows=500)
    estimators = (
        EncryptedClassifier(batch_size=250, epochs=8, penalty="literal", encryption=mode)
        for mode in ("ckks", "none")
    )
    context = FitContext(
        splits.schema, splits.validation, NO_GUARANTEE.open_budgets(*splits.count_split_rows())
    )
    a, b = (
        estimator.fit_encoded(splits.train, context).predictor_.predict(splits.test.features)
        for estimator in estimators
    )
    assert np.mean(a.decisions == b.decisions) >= 0.999
    assert 0 < np.abs(a.scores - b.scores).max() < 1e-2


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_divergence_raises_an_error(optimizer):
    with pytest.raises(UserError, match="learning_rate"):
        fit_plaintext(
            load_splits("synthetic"), learning_rate=10, optimizer=optimizer, precondition=False
        )


def test_batches_are_disjoint_complete_and_large_enough():
    splits = load_splits("synthetic", train_rows=130)
    rows = create_aggregator(splits, batch_size=64)
    assert [len(batch) for batch in rows.batches] == [65, 65]
    assert sorted(np.concatenate(rows.batches)) == list(range(130))


@requires_data("adult")
def test_defaults_learn_adult():
    splits = load_splits("adult")
    assert fit_plaintext(splits, fairness_weight=0)["validation_accuracy"] >= 0.845
    fair = fit_plaintext(splits, fairness_weight=20)
    assert fair["validation_accuracy"] >= 0.83
    assert fair["validation_dp_gap"] <= 0.07


def test_the_decision_term_is_the_squared_gap_in_rates_on_gaussian_rows():
    rng = np.random.default_rng(0)
    group, y = rng.integers(2, size=(2, 100_000))
    x = np.column_stack([rng.normal(size=(len(y), 4)) + 0.4 * group[:, None], np.ones(len(y))])
    w1 = np.vstack([0.05 * np.outer(np.ones(4), np.resize([1, -1], 16)), np.ones(16)])
    weights = QuadraticWeights(w1, np.outer(np.resize([1.0, -1], 16), [-1, 1]), np.zeros(2))
    decided = weights.compute_outputs(x).argmax(axis=1)
    moments = PlaintextAggregator(x, y, group, 2, []).aggregate_moments()
    actual = compute_decision_avg(*map(torch.tensor, (*weights, moments)), "parity").sqrt().item()
    assert actual == pytest.approx(
        decided[group == 1].mean() - decided[group == 0].mean(), abs=0.01
    )


@pytest.mark.parametrize(
    ("row_count", "settings", "expected"),
    [
        (4096, {}, (1, 20)),
        (30_770, {}, (8, 3)),
        (1_000_000, {}, (25, 1)),
        (30_770, {"epochs": 5}, (8, 5)),
        (30_770, {"batch_size": "full"}, (1, 20)),
        (30_770, {"batch_size": 16_000}, (2, 12)),
        (30_770, {"epsilon": 1}, (1, 0)),
        (30_770, {"precondition": False}, (1, 20)),
        (30_770, {"optimizer": "sgd", "batch_size": 4096}, (8, 20)),
    ],
)
def test_default_batch_and_epoch_counts(row_count, settings, expected):
    method = EncryptedConfig(**settings)
    batch_count = method.get_batch_count(row_count)
    assert (batch_count, method.get_epoch_count(batch_count)) == expected


def test_default_schedule_matches_full_batches_on_a_file_sorted_by_label(tmp_path):
    table = generate_applicants(30_000, seed=7).sort_values(["approved", "group"])
    table.to_csv(path := tmp_path / "sorted.csv", index=False)
    splits = load_splits(None, path=path, target="approved", sensitive="group")
    default, full = (fit_plaintext(splits, batch_size=size) for size in (None, "full"))
    assert default["validation_accuracy"] > full["validation_accuracy"] - 0.005


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_optimizer_matches_pytorchs_classes(name):
    actual, expected = (torch.ones(3, dtype=float, requires_grad=True) for _ in range(2))
    update, oracle = _create_optimizer([actual], name, 0.1, 5), torch.optim.SGD([expected], 0.1)
    if name == "adam":
        oracle = torch.optim.Adam([expected], betas=(0.6, 0.95), eps=1e-6)
    for rate in [0.1 / 3, 0.1 * 2 / 3 * 0.8, 0.06, 0.04] if name == "adam" else [0.1] * 4:
        oracle.param_groups[0]["lr"], expected.grad = rate, expected.detach() - torch.arange(3)
        oracle.step()
        update([actual.detach() - torch.arange(3)])
    torch.testing.assert_close(actual, expected)


def test_preactivation_penalty_is_the_distance_of_the_groups_mean_z():
    rows, weights = make_random_rows(300, 5), make_random_weights(6)
    first, second = ((rows.x @ weights.w1)[rows.sensitive_features == g].mean(0) for g in (0, 1))
    w1, w2, moments = map(
        torch.tensor, (weights.w1 / np.sqrt(6), weights.w2, 6 * rows.aggregate_moments())
    )
    actual = compute_hidden_avg(w1, w2, moments, LITERAL.copy_with(penalty="preactivation"))
    assert actual.item() == pytest.approx(np.sum((first - second) ** 2))


def test_papers_settings_take_plain_gradient_steps_on_unscaled_features():
    splits = load_splits("synthetic")
    train, schema = splits.train, splits.schema
    config = QuadraticConfig(
        precondition=False,
        optimizer="sgd",
        penalty="preactivation",
        fairness_weight=10,
        learning_rate=0.02,
        epochs=2,
    )
    rows = create_plaintext_aggregator(train, schema, [len(train)])
    first, second = (
        build_network(e.weights, schema) for e in train_network(rows, schema, config, 0)
    )
    x, groups = torch.tensor(train.features).double(), train.sensitive_features
    z = first.requires_grad_().encoder[0](x)
    loss = (first(x) - torch.eye(2)[train.labels]).square().mean()
    (loss + 10 * (z[groups == 0].mean(0) - z[groups == 1].mean(0)).square().sum()).backward()
    for before, after in zip(first.parameters(), second.parameters(), strict=True):
        torch.testing.assert_close(after, before - 0.02 * before.grad, rtol=0, atol=1e-8)
