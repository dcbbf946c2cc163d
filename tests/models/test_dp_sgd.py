"""`OpacusClassifier`, which trains a user's module inside a fit's budget."""

import numpy as np
import pytest
import torch
from torch import nn

from fairveil import OpacusClassifier
from fairveil.models import dp_sgd
from fairveil.models.data import EncodedDataset
from fairveil.models.dp_sgd import RowGradients
from fairveil.models.privacy.mechanisms import GaussianMechanism
from tests.support.populations import INPUTS, generate_population, measure_gap


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum()
        return x


def create_module(feature_count, *layers):
    return nn.Sequential(nn.Linear(feature_count, 8), nn.Tanh(), *layers, nn.Linear(8, 1))


def fit_classifier(*layers, row_count=2000, **settings):
    class Classifier(OpacusClassifier):
        def create_module(self, feature_count):
            return create_module(feature_count, *layers)

    table = generate_population(row_count)
    classifier = Classifier(random_state=0, **{"epochs": 2} | settings)
    return classifier.fit(table[INPUTS], table["repaid"], sensitive_features=table["sex"])


def generate_rows(row_count):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(row_count, 3)).astype("f4"), rng.integers(2, size=row_count)
    return EncodedDataset(features, labels, labels, 2)


def test_clipped_sum_equals_that_of_autograd_row_by_row(monkeypatch):
    monkeypatch.setattr(dp_sgd, "_MAX_GRADIENT_VALUE_COUNT", 300)  # several chunks
    torch.manual_seed(0)
    module, rows, expected = create_module(3), generate_rows(20), 0
    for features, label in zip(torch.tensor(rows.features), rows.labels, strict=True):
        module.zero_grad()
        nn.BCEWithLogitsLoss()(module(features), torch.tensor([float(label)])).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.9)
        expected += torch.cat([parameter.grad.ravel() for parameter in module.parameters()])
    total = RowGradients(OpacusClassifier(), module).sum_gradients(rows, 0.9)
    np.testing.assert_allclose(total, expected, atol=1e-4)


@pytest.mark.parametrize("value", [0, 1e3, 3e38, np.inf, np.nan])
def test_one_row_moves_the_sum_by_at_most_clip(value):
    gradients, rows = RowGradients(OpacusClassifier(), nn.Linear(3, 1)), generate_rows(20)
    rows.features[0] = value
    difference = gradients.sum_gradients(rows, 0.1) - gradients.sum_gradients(rows[1:], 0.1)
    assert np.linalg.norm(difference) <= 0.1 + 1e-6
    assert not gradients.sum_gradients(rows[:0], 0.1).any()


def test_weights_depend_on_the_rows_only_through_the_reserved_releases(monkeypatch):
    calls, sampled_counts, seeds = [], [], []
    release, sum_gradients = GaussianMechanism.release, RowGradients.sum_gradients

    def release_zero_gradients(self, total, *, sensitivity):
        released = release(self, total, sensitivity=sensitivity)
        if self.event.sample_rate == 1:
            return released
        calls.append(sensitivity)
        return np.zeros_like(released)

    def record_sample(self, rows, clip):
        assert clip == 0.7
        sampled_counts.append(len(rows))
        seeds.append(torch.initial_seed())
        return sum_gradients(self, rows, clip)

    monkeypatch.setattr(GaussianMechanism, "release", release_zero_gradients)
    monkeypatch.setattr(RowGradients, "sum_gradients", record_sample)
    model = fit_classifier(nn.Dropout(), epsilon=3, clip=0.7, batch_size=200)
    event, predictor = model.privacy_ledger_.training[-1], model.predictor_.base
    assert (event.sample_rate, event.steps, calls) == (0.1, 20, [0.7] * 20)
    assert np.mean(sampled_counts) == pytest.approx(200, abs=20)
    assert len(set(sampled_counts)) > 1
    assert len(set(seeds)) == 20
    torch.manual_seed(predictor.seed)
    for name, initial in model.create_module(predictor.scaling.shape[1]).state_dict().items():
        np.testing.assert_array_equal(predictor.state[name], initial)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.BatchNorm1d(8)], "Opacus cannot train"),
        ([Lambda(lambda x: x - x.mean(0).detach())], "mixes the rows"),
        ([RunningSum()], "changes its state"),
        ([Lambda(lambda x: x.repeat(2, 1))], "one logit for each row"),
        (
            [Lambda(lambda x: x.view(-1, 4)), nn.Linear(4, 4), Lambda(lambda x: x.view(-1, 8))],
            "first dimension",
        ),
    ],
)
def test_module_that_clipping_cannot_bound_is_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        fit_classifier(*layers, epsilon=3)


def test_fit_without_epsilon_is_seeded_and_meets_its_bound_on_fresh_rows():
    state, fresh = torch.get_rng_state(), generate_population(20_000, seed=1)
    first, second = (fit_classifier(row_count=6000, epochs=6, max_gap=0.1) for _ in range(2))
    decisions = first.predict(fresh[INPUTS])
    assert (decisions == second.predict(fresh[INPUTS])).all()
    assert (first.meets_bounds_, first.privacy_ledger_) == (True, None)
    assert measure_gap(decisions, fresh["sex"]) <= 0.1
    assert np.mean(decisions == fresh["repaid"]) > 0.8
    assert torch.equal(state, torch.get_rng_state())
