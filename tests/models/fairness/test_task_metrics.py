"""The metrics of several classes and of an amount, against independent implementations."""

from itertools import combinations

import numpy as np
import pytest
from epsilon_bound import estimate_epsilon_lower_bound
from fairlearn.metrics import (
    MetricFrame,
    demographic_parity_difference,
    mean_prediction,
    true_positive_rate_difference,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import ks_2samp
from sklearn import metrics as expected

from fairveil.models.data import EncodedDataset, decide_by_scores
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.decision_rule import DecisionRule
from fairveil.models.fairness.metrics.lookup import get_task_metrics
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.target import KNOT_COUNT, AmountTarget, MulticlassTarget
from fairveil.tasks.evaluation.holdout import release_rankings
from fairveil.tasks.evaluation.measurement import measure_exactly
from fairveil.tasks.evaluation.scoring import evaluate_measurement

ATTRIBUTES = list_attributes("sex × age", ["f × old", "f × young", "m × old", "m × young"])
CLASSES = MulticlassTarget(tuple("abcde"))
AMOUNT = AmountTarget(10, 60, 0.3, 0.2)
PRIVATE_AMOUNT = AmountTarget(10, 60, 0.3, 0.2, KNOT_COUNT)


def generate_rows(target, seed, row_count=600):
    """Return rows, and predictions that follow their labels and their groups."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(4, size=row_count)
    if isinstance(target, MulticlassTarget):
        labels = rng.integers(5, size=row_count)
        logits = rng.normal(size=(row_count, 5)) + 2 * np.eye(5)[labels] + np.eye(5)[groups] / 2
        predictions = decide_by_scores(softmax(logits, axis=1))
    else:
        signal = 20 + 2 * groups + rng.normal(0, 5, row_count).round()  # with ties
        labels = signal + rng.lognormal(1, 1, row_count) - 4  # some are outside the range
        rule = DecisionRule(edges=tuple(np.linspace(0.05, 0.5, target.edge_count)))
        predictions = rule.convert(decide_by_scores(target.scale_amounts(signal).clip(0, 1)))
    rows = EncodedDataset(np.zeros((row_count, 0)), labels, groups, 4).with_target(target)
    return rows, predictions


def evaluate(rows, predictions):
    return evaluate_measurement(measure_exactly(predictions, rows, ATTRIBUTES), ATTRIBUTES)


def create_mechanism(noise_multiplier, step_count=1):
    return GaussianMechanism(GaussianDpEvent(noise_multiplier, 1, step_count), 600)


@settings(max_examples=4, deadline=None)
@given(st.integers(0, 1000))
def test_metrics_of_classes_equal_those_of_scikit_learn_and_fairlearn(seed):
    rows, (decisions, scores) = generate_rows(CLASSES, seed)
    evaluation, labels = evaluate(rows, decide_by_scores(scores)), rows.labels

    def compute_largest(function, groups):
        pairs = ((labels == k, decisions == k) for k in range(5))
        return max(function(*pair, sensitive_features=groups) for pair in pairs)

    groups = rows.sensitive_features
    figures = {
        "accuracy": expected.accuracy_score(labels, decisions),
        "balanced_accuracy": expected.balanced_accuracy_score(labels, decisions),
        "auc": expected.roc_auc_score(labels, scores, multi_class="ovr"),
        "dp_gap": compute_largest(demographic_parity_difference, groups),
        "dp_gap[sex]": compute_largest(demographic_parity_difference, groups // 2),
        "tpr_gap": compute_largest(true_positive_rate_difference, groups),
    }
    assert {name: evaluation.metrics[name] for name in figures} == pytest.approx(figures)
    recalls = expected.recall_score(labels[groups == 3], decisions[groups == 3], average=None)
    assert evaluation.group_rates["m × young"]["recall[c]"] == pytest.approx(recalls[2])


@settings(max_examples=6, deadline=None)
@given(st.integers(0, 1000))
def test_metrics_of_an_amount_equal_those_of_scikit_learn_and_scipy(seed):
    rows, predictions = generate_rows(AMOUNT, seed)
    evaluation, groups = evaluate(rows, predictions), rows.sensitive_features
    amounts, predicted = rows.amounts, AMOUNT.restore_amounts(predictions.scores)

    def compute_distance(ids):
        samples = [predicted[ids == index] for index in np.unique(ids)]
        return max(ks_2samp(*pair).statistic for pair in combinations(samples, 2))

    by_group = MetricFrame(
        metrics={"mean_prediction": mean_prediction, "mae": expected.mean_absolute_error},
        y_true=amounts,
        y_pred=predicted,
        sensitive_features=groups,
    )
    figures = {
        "rmse": expected.root_mean_squared_error(amounts, predicted),
        "mae": expected.mean_absolute_error(amounts, predicted),
        "r2": expected.r2_score(amounts, predicted),
        "mean_gap": by_group.difference()["mean_prediction"],
        "dp_gap": compute_distance(groups),
        "dp_gap[age]": compute_distance(groups % 2),
    }
    assert {name: evaluation.metrics[name] for name in figures} == pytest.approx(figures)
    first = evaluation.group_rates["f × old"]
    assert {name: first[name] for name in by_group.by_group} == pytest.approx(
        by_group.by_group.iloc[0].to_dict()
    )


@pytest.mark.parametrize("target", [CLASSES, AMOUNT], ids=["classes", "amount"])
def test_a_weight_of_two_counts_as_a_repeated_row(target):
    rows, predictions = generate_rows(target, 0)
    weights = 1 + np.arange(len(rows)) % 2
    indices = np.arange(len(rows)).repeat(weights)
    weighted = evaluate(EncodedDataset(**vars(rows) | {"weights": 1.0 * weights}), predictions)
    repeated = evaluate(rows[indices], predictions.select(indices))
    for name in get_task_metrics(target).names.paired:
        assert weighted.metrics[name] == pytest.approx(repeated.metrics[name])


@pytest.mark.parametrize("target", [CLASSES, PRIVATE_AMOUNT], ids=["classes", "amount"])
def test_intervals_cover_the_population_despite_the_noise(target):
    task = get_task_metrics(target)
    population, predictions = generate_rows(target, 0, 200_000)
    population = EncodedDataset(**vars(population) | {"amounts": None})  # as clipped under ε
    truth = task.compute_metrics(task.count_predictions(predictions, population))[task.names.main]
    covered_count, errors = 0, []
    for start in range(0, 160_000, 4_000):
        sample = slice(start, start + 4_000)
        arguments = predictions.select(sample), population[sample]
        counts = task.release_counts(*arguments, create_mechanism(8))
        draws = task.compute_metric_arrays(task.sample_counts(counts, 8, 300))[task.names.main]
        low, high = np.quantile(draws, [0.025, 0.975])
        covered_count += low <= truth <= high
        exact = task.compute_metrics(task.count_predictions(*arguments))
        errors.append(task.compute_metrics(counts)[task.names.main] - exact[task.names.main])
    assert covered_count >= 31
    assert 0.55 < np.std(errors) / task.compute_noise_stds(counts, 8)[task.names.main] < 1.6


def test_noise_never_gives_an_rmse_under_the_mae():
    task = get_task_metrics(PRIVATE_AMOUNT)
    rows, predictions = generate_rows(PRIVATE_AMOUNT, 0)
    counts = np.array(
        [task.release_counts(predictions, rows, create_mechanism(8)) for _ in range(50)]
    )
    metrics = task.compute_metric_arrays(counts)
    assert (metrics["rmse"] >= metrics["mae"] - 1e-9).all()


def test_noise_that_hides_the_variance_of_few_rows_leaves_it_near_the_public_one():
    rows, predictions = generate_rows(PRIVATE_AMOUNT, 0, 2_000)
    target = AmountTarget(10, 60, rows.labels.mean(), rows.labels.std(), KNOT_COUNT)
    rows, task = EncodedDataset(**vars(rows) | {"target": target}), get_task_metrics(target)
    draws = [task.release_counts(predictions, rows, create_mechanism(6)) for _ in range(30)]
    variances = [counts[:, 0, -4].sum() / len(rows) for counts in draws]  # the sums of y²
    assert np.median(np.abs(np.array(variances) / rows.labels.var() - 1)) < 0.15


class RecordingSums:
    """Records each sum in units of its sensitivity, and releases it without noise."""

    noise_multiplier = 1

    def __init__(self):
        self.totals = []

    def release(self, total, *, sensitivity):
        self.totals.append(np.ravel(total) / sensitivity)
        return total


def release_test_rows(rows, predictions, sums):
    counts = get_task_metrics(rows.target).release_counts(predictions, rows, sums)
    release_rankings(predictions, rows, counts, sums)


def create_single_amount(amount, score):
    rows = EncodedDataset(np.zeros((1, 0)), np.array([amount]), np.zeros(1, int), 2)
    rule = DecisionRule(edges=tuple(np.linspace(0, 1, KNOT_COUNT)))
    return rows.with_target(PRIVATE_AMOUNT), rule.convert(decide_by_scores(np.array([score])))


@settings(max_examples=60, deadline=None)
@given(st.floats(-1e12, 1e12) | st.floats(10, 60), st.floats(-1e6, 1e6) | st.floats(0, 1))
def test_one_amount_adds_at_most_the_sensitivity_whatever_it_and_its_prediction_are(amount, score):
    release_test_rows(*create_single_amount(amount, score), sums := RecordingSums())
    assert 0.7 < np.linalg.norm(sums.totals[0]) <= 1 + 1e-12


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_non_finite_prediction_adds_at_most_the_sensitivity(score):
    release_test_rows(*create_single_amount(30.0, score), sums := RecordingSums())
    assert np.linalg.norm(sums.totals[0]) <= 1 + 1e-12


def test_one_row_of_classes_adds_exactly_the_sensitivity():
    rows, predictions = generate_rows(CLASSES, 0, 20)
    for index in range(20):
        row = slice(index, index + 1)
        release_test_rows(rows[row], predictions.select(row), sums := RecordingSums())
        assert list(map(np.linalg.norm, sums.totals)) == pytest.approx([1, 1])


@pytest.mark.parametrize(("noise_factor", "is_refuted"), [(1, False), (0.1, True)])
@pytest.mark.parametrize("target", [CLASSES, PRIVATE_AMOUNT], ids=["classes", "amount"])
def test_a_canary_refutes_epsilon_only_with_too_little_noise(target, noise_factor, is_refuted):
    rows, predictions = generate_rows(target, 0, 4_000)
    if rows.amounts is not None:
        rows.amounts[0], rows.labels[0], predictions.scores[0] = 1e9, 1, 0
    noise = PrivacyBudget(epsilon=1, delta=1e-5, row_count=4_000).reserve().noise_multiplier
    task, mechanism = get_task_metrics(target), create_mechanism(noise_factor * noise, 1_000)

    def release(sums, start):
        return task.release_counts(predictions.select(slice(start, None)), rows[start:], sums)

    direction = release(RecordingSums(), 0) - release(RecordingSums(), 1)
    present, absent = (
        np.array([np.sum(direction * release(mechanism, start)) for _ in range(500)])
        for start in (0, 1)
    )
    assert (estimate_epsilon_lower_bound(present, absent, delta=1e-5) > 1) == is_refuted
