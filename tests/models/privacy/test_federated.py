"""A site's guarantee, against a host and other sites that add no noise and see its messages."""

import numpy as np
import pytest
from epsilon_bound import estimate_epsilon_lower_bound
from opacus.accountants import PRVAccountant

from fairveil import LAFTRClassifier
from fairveil.core.errors import UserError
from fairveil.models.data import EncodedDataset
from fairveil.models.goals import PrivacyGoal
from fairveil.models.laftr.trainer import LAFTRMechanisms, LAFTRTrainer
from fairveil.models.privacy.budget import PrivacyBudget
from fairveil.models.privacy.federated import FederatedBudget, NoiseSharing, SiteAccountant
from fairveil.models.privacy.ledger import PrivacyLedger

GOAL = {"epsilon": 1, "delta": 1e-5, "row_count": 1000}
STD_AT_EPSILON_1 = 3.7306  # Balle and Wang (2018), at δ = 1e-5


class SilentPeers:
    """A `SiteLink` whose other sites send zeros, so the total is this site's own message."""

    def __init__(self):
        self.names = []

    def sum_integers(self, values, unit):
        return values

    def share_counts(self, counts):
        self.names += counts
        return counts


@pytest.mark.parametrize(("site_count", "honest_count"), [(3, 1), (10, 1), (10, 9)])
def test_sites_own_noise_is_there_when_no_other_party_sends_any(site_count, honest_count):
    budget = FederatedBudget(SilentPeers(), NoiseSharing(site_count, honest_count), **GOAL)
    sums = budget.reserve()
    own = sums.release(np.zeros(50_000), sensitivity=2)
    assert own.std() == pytest.approx(2 * STD_AT_EPSILON_1 / honest_count**0.5, rel=0.02)
    total_std = STD_AT_EPSILON_1 * (site_count / honest_count) ** 0.5
    assert sums.noise_multiplier == pytest.approx(total_std, rel=1e-3)
    assert budget.estimate_noise_multiplier(1) == pytest.approx(total_std, rel=1e-3)


def test_canary_stays_within_epsilon_and_is_found_without_the_noise():
    def audit(honest_count):
        sharing = NoiseSharing(honest_count, honest_count)
        sums = (FederatedBudget(SilentPeers(), sharing, **GOAL).reserve() for _ in range(2))
        # Each coordinate is an independent run, in which the canary adds 1 or nothing.
        runs = [
            s.release(np.full(100_000, v), sensitivity=1) for s, v in zip(sums, [1, 0], strict=True)
        ]
        return estimate_epsilon_lower_bound(*runs, delta=1e-5)

    assert 0.2 < audit(1) <= 1 < audit(100)


def test_a_site_names_a_category_only_under_its_own_full_noise():
    link = SilentPeers()
    sums = FederatedBudget(link, NoiseSharing(100, 100), **GOAL).reserve(selects=True)
    selected = sums.select_keys({f"rare {i}": 8 for i in range(2000)} | {"common": 300})
    assert link.names == list(selected) == ["common"]


def test_impossible_total_and_infinite_sum_are_refused():
    link = SilentPeers()
    sums = FederatedBudget(link, NoiseSharing(3), **GOAL).reserve(steps=2)
    with pytest.raises(FloatingPointError):
        sums.release(np.array([np.inf]), sensitivity=1)
    link.sum_integers = lambda values, unit: values + int(2000 / unit)
    with pytest.raises(UserError, match="sent wrong sums"):
        sums.release(np.zeros(1), sensitivity=1)


@pytest.mark.parametrize("trusted_fraction", [1, 1 / 3])
def test_total_counts_only_the_trusted_noise(trusted_fraction):
    budget = PrivacyBudget(**GOAL)
    event = budget.charge(fraction=1, sample_rate=0.05, steps=200)
    oracle = PRVAccountant()
    oracle.history = [(event.noise_multiplier * trusted_fraction**0.5, 0.05, 4 * 200)]
    accountant = SiteAccountant(1e-5, trusted_fraction, has_one_split=True)
    actual = accountant.compute_epsilon([PrivacyLedger(training=(event,), delta=1e-5)] * 4)
    assert actual == pytest.approx(oracle.get_epsilon(1e-5), rel=0.02)
    assert accountant.forecast_epsilon([PrivacyGoal(1)] * 4) == pytest.approx(actual, rel=0.1)


def test_weights_at_which_one_row_would_overflow_are_refused_before_any_row_is_read():
    features = np.zeros((200, 2), np.float32)
    features[0] = 1
    labels = np.arange(200) % 2
    train = EncodedDataset(features, labels, labels, 2, remote_row_count=800)
    config = LAFTRClassifier(epsilon=1, epochs=1, encoder="2x32").validate_config().resolve(1000)
    budget = FederatedBudget(SilentPeers(), NoiseSharing(3), **GOAL)
    trainer = LAFTRTrainer(train, config, 0, LAFTRMechanisms.from_budget(budget, config))
    assert np.isfinite(trainer.compute_gradients(np.arange(200), fairness_weight=1).gradient).all()
    trainer.game.parameters[:] *= 1e14
    with pytest.raises(UserError, match="weights are too large"):
        trainer.compute_gradients(np.arange(200), fairness_weight=1)


def test_a_site_names_at_most_256_categories():
    link = SilentPeers()
    sums = FederatedBudget(link, NoiseSharing(2), **GOAL).reserve(selects=True)
    assert (
        len(sums.select_keys({str(index): 500 for index in range(300)})) == len(link.names) == 256
    )


def test_forecast_charges_a_row_that_trains_some_models_and_tests_others():
    one_split, many = (SiteAccountant(1e-5, 1, flag).forecast_epsilon for flag in (True, False))
    assert many([PrivacyGoal(1)] * 2) == pytest.approx(one_split([PrivacyGoal(1)] * 4))


@pytest.mark.parametrize(("epsilon", "trial_count"), [(0.5, 2), (1, 4), (1, 20), (4, 6)])
def test_forecast_covers_a_grid_of_sampled_and_unsampled_trials(epsilon, trial_count):
    def create_ledger(**schedule):
        budget = PrivacyBudget(**GOAL | {"epsilon": epsilon})
        budget.charge(fraction=0.4, steps=1)
        budget.charge(fraction=1, **schedule)
        return PrivacyLedger(training=budget.events, delta=1e-5)

    ledgers = [create_ledger(steps=1), create_ledger(sample_rate=0.07, steps=460)]
    accountant = SiteAccountant(1e-5, 1, has_one_split=True)
    forecast = accountant.forecast_epsilon([PrivacyGoal(epsilon)] * trial_count)
    assert 0.95 * forecast < accountant.compute_epsilon(ledgers * (trial_count // 2)) <= forecast
