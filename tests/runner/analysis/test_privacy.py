"""A study's total ε, against the exact ε of composed Gaussian releases."""

import math
from types import SimpleNamespace

import pytest
from scipy import optimize, stats

from fairveil.models.config import MethodTags
from fairveil.models.goals import PrivacyGoal
from fairveil.models.privacy.accounting import GaussianDpEvent
from fairveil.models.privacy.ledger import PrivacyLedger
from fairveil.runner.analysis.privacy import compute_total_privacy
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.manifest import build_manifest
from fairveil.runner.storage.checkpoint import open_checkpoint
from fairveil.runner.storage.records import TrialRecord
from fairveil.tasks.output import TrainingProgress
from tests.support.commands import write_loans
from tests.support.planning import create_catalog

DELTA, EPSILON = 1e-5, 1.0
EVENT = GaussianDpEvent(noise_multiplier=4.2, sample_rate=1, steps=1)
LEDGER = PrivacyLedger(training=(EVENT,), validation=(EVENT,), test=(EVENT,), delta=DELTA)


def compute_exact_epsilon(release_count):
    """Return the ε of `release_count` Gaussian releases, by Balle and Wang (2018), Theorem 8."""
    mu = math.sqrt(release_count) / EVENT.noise_multiplier

    def compute_delta(epsilon):
        above, below = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return above - math.exp(epsilon) * below

    return optimize.brentq(lambda epsilon: compute_delta(epsilon) - DELTA, 0, 20)


def compute_total(
    ledgers,
    attempt_counts,
    *,
    has_one_split=True,
    is_encrypted=False,
    is_adaptive=False,
    is_extended=False,
):
    tags = MethodTags(input_types={"ciphertext" if is_encrypted else "tabular"})
    manifest = SimpleNamespace(
        configurations=[SimpleNamespace(key="", tags=tags, privacy=PrivacyGoal(EPSILON))],
        trials=[
            SimpleNamespace(index=index, configuration="", extension=is_extended and index == 2)
            for index in range(len(attempt_counts))
        ],
        has_one_split=has_one_split,
        proposed_points=[{}] if is_adaptive else [],
    )
    records = [
        TrialRecord(status="stopped", seconds=0, progress=TrainingProgress(ledger=ledger))
        for ledger in ledgers
    ]
    return compute_total_privacy(
        manifest, dict(enumerate(records)), dict(enumerate(attempt_counts))
    )


@pytest.mark.parametrize(
    ("attempt_counts", "options", "release_count"),
    [
        ([1, 1, 1], {}, 3),
        ([1, 1, 1], {"has_one_split": False}, 6),  # a row may train one trial and validate another
        ([1, 3, 1], {}, 5),
        ([1, 3, 1], {"has_one_split": False, "is_encrypted": True}, 8),  # training is replayed
    ],
)
def test_total_composes_every_release_that_a_row_may_be_in(attempt_counts, options, release_count):
    total = compute_total([LEDGER] * 3, attempt_counts, **options)
    exact = compute_exact_epsilon(release_count)
    assert total.epsilon == pytest.approx(exact)
    assert total.delta == DELTA


def test_failed_and_interrupted_attempts_add_their_epsilon_and_delta():
    total = compute_total([LEDGER, None], [1, 2, 1, 0])  # failed twice; interrupted; never started
    assert total.epsilon == pytest.approx(LEDGER.epsilon + 3 * EPSILON)
    assert total.delta == pytest.approx(4 * DELTA)
    assert compute_total([], [0]) is None


def test_extension_is_added_to_the_earlier_total():
    total = compute_total([LEDGER] * 3, [1, 1, 1], is_extended=True)
    assert total.epsilon == pytest.approx(compute_exact_epsilon(2) + compute_exact_epsilon(1))


def test_adaptive_search_is_charged_by_the_plain_sum():
    total = compute_total([LEDGER] * 3, [1, 1, 2], is_adaptive=True)
    assert (total.epsilon, total.delta) == pytest.approx((4 * EPSILON, 4 * DELTA))


@pytest.mark.parametrize("resplit", [False, True])
def test_manifest_records_whether_the_splits_differ(tmp_path, resplit):
    write_loans(tmp_path, f"method: {{kind: laftr, epsilon: 1}}\nrepeats: 2\nresplit: {resplit}")
    study = load_study(tmp_path / "study.yaml")
    catalog = create_catalog(study)
    with open_checkpoint(study, tmp_path / "out", False, catalog.compute_fingerprint) as checkpoint:
        manifest = build_manifest(study, catalog, checkpoint)
    assert manifest.has_one_split == (not resplit)
