"""Both backends against autograd, which differentiates each row's own loss in double precision."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.cpu import BLOCK_SIZE, FusedBackend
from fairveil.models.laftr.cuda import TorchBackend
from fairveil.models.laftr.optimizers import Optimizer
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.models.target import BINARY_TARGET, AmountTarget, MulticlassTarget
from tests.support.markers import DEVICES, HAS_GPU

FAIRNESS_WEIGHT, THRESHOLD = 3.0, 0.2
AMOUNT_THRESHOLDS = np.array([-1.5, -0.6, -0.1, 0.05, 0.3, 0.4, 2])
targets = st.sampled_from(
    [
        BINARY_TARGET,
        AmountTarget(0, 1, 0.3, 0.1),
        *(MulticlassTarget(tuple(map(str, range(count)))) for count in (3, 9)),
    ]
) | st.just(BINARY_TARGET)
widths = st.sampled_from([1, 2, 5, 7, 8, 9, 15, 16, 17, 32, 33, 70])
architectures = st.just("none") | st.builds("{}x{}".format, st.integers(1, 3), widths)
clips = st.sampled_from([0.01, 1.0, 10.0, 1e4])
configs = st.fixed_dictionaries(
    {
        "fairness": st.sampled_from(["parity", "opportunity", "odds"]),
        "fairness_weight": st.sampled_from([1, 1, 1, 0]),
        "classifier_weight": st.sampled_from([1, 0.7, 0]),
        "reconstruction_weight": st.sampled_from([0, 2]),
        "epsilon": st.sampled_from([1, 1, None]),
        "private_adversary": st.sampled_from([True, True, False]),
        "reversal_clip": st.sampled_from([0.3, 0, 30]),
        "latent": widths,
    }
    | dict.fromkeys(["encoder", "classifier", "decoder", "adversary"], architectures)
    | dict.fromkeys(["clip", "adversary_clip"], clips)
)


def create_config(values, target):
    """Resolve the config of `values`, with parity in place of a criterion that `target` lacks."""
    config = LAFTRConfig(batch_size="full", **values).resolve(10**6)
    if target.task == "regression" or (target.score_shape and config.fairness == "odds"):
        return config.copy_with(fairness="parity")
    return config


def draw_penalties(game, rng):
    """Return random penalties, and the threshold that goes with them."""
    if game.target.task == "regression":
        return rng.normal(size=(game.group_count, len(AMOUNT_THRESHOLDS))), AMOUNT_THRESHOLDS
    shape = game.target.class_count, game.group_count, *game.target.score_shape
    return rng.normal(size=shape), THRESHOLD


def compute_row_losses(target, outputs, label, group, penalties):
    """Return a row's index in the counts, the loss of its label, and its penalty."""
    if target.task == "regression":
        value = outputs.item()
        derivative = np.interp(value, AMOUNT_THRESHOLDS, penalties[group])
        index = 0, group, np.searchsorted(AMOUNT_THRESHOLDS, value)
        return index, (outputs[0] - label) ** 2 / 8, derivative * outputs[0]
    label = int(label)
    if target.task == "multiclass":
        penalty = torch.tensor(penalties[label, group]) @ (1.5 * outputs).softmax(0)
        index = label, group, int(outputs.argmax())
        return index, -outputs.log_softmax(0)[label], 4 / 1.5 * penalty
    (logit,) = outputs
    return (
        (label, group, int(logit > THRESHOLD)),
        F.softplus(-logit if label else logit, threshold=100),
        penalties[label, group] * 4 / 1.5 * torch.sigmoid(1.5 * (logit - THRESHOLD)),
    )


def create_game(config, rng, row_count, feature_count, group_count, spread=1, target=BINARY_TARGET):
    """Create a game with random biases and row weights.

    Most features are zero, and the others are at most `spread`.
    """
    shape, ramps = (row_count, feature_count), np.eye(feature_count)
    ramps[:4, :4] = np.tril(np.ones_like(ramps[:4, :4]))
    train = EncodedDataset(
        spread * rng.random(shape, np.float32) * (rng.random(shape) < 0.4),
        rng.random(row_count)
        if target.task == "regression"
        else rng.integers(target.class_count, size=row_count),
        rng.integers(group_count, size=row_count),
        group_count,
        rng.uniform(0.5, 2, row_count),
        target=target,
    )
    noiseless = GaussianMechanism(GaussianDpEvent(1e-9, 1, 1), row_count)
    mechanisms = LAFTRMechanisms(noiseless, noiseless, 1) if config.epsilon else None
    game = LAFTRTrainer(train, config, 0, mechanisms, ramps=ramps, is_sparse=True).game
    game.parameters[:] += rng.normal(0, 0.1, len(game.parameters))
    return game


def create_backends(game, expected_batch_size):
    """Create the dense and the sparse Numba backend, and the PyTorch one on the CPU."""
    return [
        FusedBackend(replace(game, sparse_features=None)),
        FusedBackend(game),
        TorchBackend(game, "cpu", expected_batch_size),
    ]


def compute_expected_sums(game, config, batch, penalties):
    encoder, classifier, decoder, adversary = (deepcopy(n).double() for n in game.networks)
    learner = [*encoder.parameters(), *classifier.parameters(), *decoder.parameters()]
    gradient, counts = np.zeros(len(game.parameters)), np.zeros(game.count_shape)

    def clip(vector, bound):
        return vector * (bound / vector.norm()).clamp(max=1) if config.epsilon and bound else vector

    def differentiate(loss, inputs):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, inputs, retain_graph=True)]
        )

    for row in batch:
        x, weight = torch.tensor(game.features[row]).double(), float(game.weights[row])
        label, group = float(game.labels[row]), game.groups[row]
        latent = encoder(x)
        index, loss, penalty = compute_row_losses(
            game.target, classifier(latent), label, group, penalties
        )
        counts[index] += weight
        loss = config.classifier_weight * loss + penalty
        if config.reconstruction_weight:
            loss += config.reconstruction_weight * F.mse_loss(decoder(latent), x)
        loss, parts = weight * loss, []
        if config.fairness_weight:
            inputs = F.pad(latent, (0, int(config.fairness == "odds")), value=label)
            logits = adversary(inputs)
            if config.fairness == "opportunity" and game.target.task == "multiclass":
                logits = logits.view(game.target.class_count, -1)[int(label)]
            elif config.fairness == "opportunity":
                weight *= label
            entropy = -weight * F.pad(logits, (1, 0)).log_softmax(0)[group]
            own = differentiate(entropy, list(adversary.parameters()))
            parts = [clip(own, config.private_adversary * config.adversary_clip)]
            reversal = differentiate(FAIRNESS_WEIGHT * entropy, latent)
            loss = loss - clip(reversal, config.reversal_clip) @ latent
        gradient += torch.cat([clip(differentiate(loss, learner), config.clip), *parts]).numpy()
    learner_size = sum(parameter.numel() for parameter in learner)
    return np.split(gradient, [learner_size]), counts


@settings(max_examples=160, deadline=None, derandomize=True)
@given(
    values=configs,
    target=targets,
    feature_count=widths,
    group_count=st.sampled_from([2, 3, 9, 10, 32]),
    batch_size=st.sampled_from([5, 0, 1, 7, 48, 49]),
    spread=st.sampled_from([1, 0, 10]),
    seed=st.integers(0, 2**31),
)
@example(
    values={"epsilon": 1},
    target=BINARY_TARGET,
    feature_count=96,
    group_count=2,
    batch_size=100,
    spread=1,
    seed=0,
)
def test_sums_match_autograd(values, target, feature_count, group_count, batch_size, spread, seed):
    rng, config = np.random.default_rng(seed), create_config(values, target)
    game = create_game(config, rng, 100, feature_count, group_count, spread, target)
    batch, (penalties, threshold) = rng.permutation(100)[:batch_size], draw_penalties(game, rng)
    gradients, counts = compute_expected_sums(game, config, batch, penalties)
    for backend in create_backends(game, 20) + (
        [TorchBackend(game, "cuda", 20)] if HAS_GPU else []
    ):
        backend.compute_sums(np.arange(3, 60), 1, -penalties, 2 * threshold)  # must leave no state
        sums = backend.compute_sums(batch, FAIRNESS_WEIGHT, penalties, threshold)
        np.testing.assert_allclose(sums.counts, counts, rtol=1e-5)
        actual_gradients = np.split(sums.gradient, [len(gradients[0])])
        for actual, expected in zip(actual_gradients, gradients, strict=True):
            tolerance = 2e-4 * np.linalg.norm(expected) + 1e-5 * batch_size
            assert np.linalg.norm(actual - expected) <= tolerance


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    values=configs,
    target=targets,
    spread=st.sampled_from([1, 1e3, 1e6]),
    seed=st.integers(0, 2**31),
)
def test_no_row_exceeds_a_clipping_bound(values, target, spread, seed):
    values = values | {"epsilon": 1, "private_adversary": True}
    rng, config = np.random.default_rng(seed), create_config(values, target)
    game = create_game(config, rng, 20, 9, 3, spread, target)
    learner_size = len(game.parameters) - sum(map(torch.numel, game.networks[3].parameters()))
    for backend in create_backends(game, 1):
        for batch in np.arange(20)[:, None]:
            sums = backend.compute_sums(batch, FAIRNESS_WEIGHT, *draw_penalties(game, rng))
            assert np.linalg.norm(sums.gradient[:learner_size]) <= config.clip * (1 + 1e-6)
            assert np.linalg.norm(sums.gradient[learner_size:]) <= config.adversary_clip * (
                1 + 1e-6
            )


@pytest.mark.parametrize("device", DEVICES)
def test_backends_agree_over_several_blocks_as_the_parameters_change(device):
    rng, row_count = np.random.default_rng(0), 2 * BLOCK_SIZE + 1
    config = LAFTRConfig(epsilon=1, batch_size="full", fairness="odds").resolve(10**6)
    game = create_game(config, rng, row_count, 20, 3)
    backends = FusedBackend(game), TorchBackend(game, device, 2000)
    for _ in range(2):
        arguments = np.arange(row_count), FAIRNESS_WEIGHT, rng.normal(size=(2, 3)), THRESHOLD
        actual, expected = (backend.compute_sums(*arguments) for backend in backends)
        difference = np.linalg.norm(actual.gradient - expected.gradient)
        assert difference < 1e-3 * np.linalg.norm(expected.gradient)
        assert actual.counts.sum() == pytest.approx(row_count)
        game.parameters[:] *= 0.5


@pytest.mark.parametrize("momentum", [0, 0.5, 0.9])
@pytest.mark.parametrize("kind", ["nadam", "adam", "sgd"])
def test_optimizer_matches_pytorch(kind, momentum):
    rng = np.random.default_rng(0)
    actual = rng.normal(size=37).astype(np.float32)
    expected = torch.tensor(actual).double()
    optimizer = Optimizer(kind, actual, momentum=momentum, weight_decay=0.3)
    options = {"betas": (float(momentum), 0.999), "decoupled_weight_decay": True}
    reference = {"nadam": torch.optim.NAdam, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}[
        kind
    ]([expected], weight_decay=0.3, **({"momentum": momentum} if kind == "sgd" else options))
    for rate in np.linspace(0.05, 0.001, 100):
        gradient = rng.normal(size=37) * np.logspace(-9, 1, 37)
        optimizer.step(gradient, rate)
        expected.grad, reference.param_groups[0]["lr"] = torch.tensor(gradient), float(rate)
        reference.step()
    np.testing.assert_allclose(actual, expected, atol=2e-5)
