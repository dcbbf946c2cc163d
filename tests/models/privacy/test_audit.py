"""Canary audits of LAFTR. Row 0 is the canary; in the neighboring table it is a null row."""

import numpy as np
import pytest
from epsilon_bound import estimate_epsilon_lower_bound

from fairveil.models.data import EncodedDataset
from fairveil.models.laftr.config import LAFTRConfig
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.mechanisms import GaussianMechanism

EPSILON, DELTA, ROW_COUNT = 1.0, 1e-5, 16
CONFIG = LAFTRConfig(
    encoder="none",
    classifier="none",
    adversary="1x4",
    batch_size="full",
    epochs=1,
    clip=10,
    adversary_clip=4,
    reversal_clip=0.3,
).resolve(ROW_COUNT)
X = np.vstack([np.full((1, 3), 100), np.zeros((ROW_COUNT - 1, 3))]).astype(np.float32)
Y, GROUP = np.arange(ROW_COUNT) % 2, np.arange(ROW_COUNT) // 2 % 2


class AuditedMechanism(GaussianMechanism):
    """A reserved mechanism, with its noise scaled by `noise` and the canary present or absent."""

    def __init__(self, event, *, noise, canary, runs=1):
        multiplier = max(noise, 1e-9) * event.noise_multiplier
        super().__init__(
            GaussianDpEvent(multiplier, event.sample_rate, runs * event.steps), ROW_COUNT
        )
        self.canary = canary

    def sample_rows(self, row_count):
        batch = super().sample_rows(row_count)
        return batch if self.canary else batch[batch > 0]


def create_trainer(config, **changes):
    """Create a trainer whose feature scaling has no noise, which can only help the auditor."""
    reserved = LAFTRMechanisms.from_budget(
        PrivacyBudget(epsilon=EPSILON, delta=DELTA, row_count=ROW_COUNT), config
    )
    mechanisms = LAFTRMechanisms(
        AuditedMechanism(reserved.scaling.event, noise=0, canary=True),
        AuditedMechanism(reserved.gradients.event, **changes),
        reserved.sample_rate,
    )
    return LAFTRTrainer(EncodedDataset(X, Y, GROUP, 2), config, 0, mechanisms)


@pytest.mark.parametrize(("noise", "refuted"), [(1, False), (0, True)])
def test_audit_of_the_model_refutes_epsilon_only_without_noise(noise, refuted):
    config = CONFIG.copy_with(epochs=2, batch_size=12, optimizer="sgd", learning_rate=1e-3)

    def compute_score(canary):
        trainer = create_trainer(config, noise=noise, canary=canary)
        list(trainer.train_epochs())
        network = trainer.export_network()
        return -network.compute_representation(X[:1]) @ network.classifier[0].weight.numpy()[0]

    present, absent = (
        np.concatenate([compute_score(c) for _ in range(150)]) for c in (True, False)
    )
    assert (estimate_epsilon_lower_bound(present, absent, delta=DELTA) > EPSILON) == refuted


@pytest.mark.parametrize(("noise", "refuted"), [(1, False), (0.1, True)])
def test_audit_of_each_release_detects_too_little_noise(noise, refuted):
    def collect_releases(runs, **changes):
        trainer = create_trainer(CONFIG, runs=runs, **changes)
        actual, batches = [], trainer.iterate_batches()
        for _ in range(runs):
            trainer.decision_adversary.penalties[:] = 0
            actual.append(trainer.compute_gradients(next(batches), fairness_weight=1).gradient)
        return np.stack(actual)

    direction = (
        collect_releases(1, noise=0, canary=True)[0] - collect_releases(1, noise=0, canary=False)[0]
    )
    present, absent = (
        collect_releases(600, noise=noise, canary=c) @ direction for c in (True, False)
    )
    assert (estimate_epsilon_lower_bound(present, absent, delta=DELTA) > EPSILON) == refuted


def test_lower_bound_approaches_a_known_epsilon():
    rng = np.random.default_rng(0)
    absent, present = rng.laplace(size=(2, 20_000)) + np.array([[0], [2]])
    assert 1.8 < estimate_epsilon_lower_bound(present, absent, delta=0) <= 2
    assert estimate_epsilon_lower_bound(absent[:5000], absent[5000:], delta=0) == 0
