"""Which rows a fit may read exactly, which settings are refused, and what its ledger charges."""

import pytest

from fairveil.core.errors import UserError
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.goals import PrivacyGoal
from fairveil.models.privacy.accounting import GaussianDpEvent, compute_epsilon
from fairveil.models.privacy.ledger import PrivacyLedger, compose_ledgers
from fairveil.runner.config.study import load_study
from tests.support.commands import write_loans
from tests.support.images import write_images
from tests.support.planning import create_catalog, plan_groups

GOAL = PrivacyGoal(epsilon=1)


@pytest.mark.parametrize(
    ("goal", "public_rows", "expected"),
    [
        (PrivacyGoal(), "none", {"training", "holdout", "auxiliary"}),
        (GOAL, "none", set()),
        (GOAL, "holdout", {"holdout", "displayed"}),
        (GOAL, "all", {"holdout", "auxiliary", "displayed"}),
    ],
)
def test_filters_return_only_unprotected_rows(goal, public_rows, expected):
    policy = DisclosurePolicy(goal, public_rows)
    names = "training", "holdout", "auxiliary", "displayed"
    assert {name for name in names if getattr(policy, f"filter_{name}_rows")([1])} == expected


@pytest.mark.parametrize(
    ("validate", "public_rows", "message"),
    [
        (DisclosurePolicy.validate_weights, "none", "sample_weight"),
        (DisclosurePolicy.validate_resplit, "holdout", "resplit"),
        (DisclosurePolicy.validate_attention_images, "none", "attention_path"),
    ],
)
def test_settings_that_break_the_guarantee_are_refused(validate, public_rows, message):
    validate(DisclosurePolicy(PrivacyGoal(), public_rows))
    with pytest.raises(UserError, match=message):
        validate(DisclosurePolicy(GOAL, public_rows))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.sample_weight=debt_ratio"], "sample_weight cannot be used under"),
        (["data.public_holdout=true", "resplit=true", "repeats=2"], "nobody to protect"),
    ],
    ids=["weights", "resplit"],
)
def test_study_validates_its_settings_by_the_policy(tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(write_loans(tmp_path, "method: {kind: laftr, epsilon: 1}"))
    with pytest.raises(UserError, match=message):
        plan_groups(load_study(tmp_path / "study.yaml", overrides))


def test_private_image_study_refuses_attention_images(tmp_path, monkeypatch):
    monkeypatch.chdir(write_loans(tmp_path, "method: {kind: laftr, epsilon: 1}"))
    paths = write_images(tmp_path, 60)
    lines = [f"{path.name},{'AB'[i % 2]},{['no', 'yes'][i // 30]}" for i, path in enumerate(paths)]
    (tmp_path / "loans.csv").write_text("\n".join(["file,group,approved", *lines]))
    study = load_study(
        tmp_path / "study.yaml", ["data.images=file", "data.attention_path=loans.csv"]
    )
    configuration = study.trials[0].configuration
    source = create_catalog(study).get_source(configuration.data)
    with pytest.raises(UserError, match="attention_path may hold training images"):
        source.validate_method(configuration.method)


def test_fit_with_an_unreserved_budget_has_no_final_ledger():
    budgets = DisclosurePolicy(GOAL).open_budgets(100, 100, 100)
    budgets.training.reserve(fraction=0.5)
    assert budgets.get_final_ledger() is None
    with pytest.raises(UserError, match="Estimator left part of its training budget unreserved"):
        budgets.validate_exhausted("Estimator")
    budgets.training.reserve()
    budgets.validate_exhausted("Estimator")
    assert budgets.get_final_ledger().epsilon == pytest.approx(1, abs=0.01)


def test_invalidated_budget_gives_no_ledger():
    budgets = DisclosurePolicy(GOAL).open_budgets(100, 100, 100)
    budgets.training.reserve()
    budgets.training.invalidate_guarantee()
    assert budgets.get_ledger() is None


@pytest.mark.parametrize(("validation", "test"), [(4, 8), (8, 4)])
def test_different_splits_are_charged_for_the_costlier_held_out_part(validation, test):
    def create_events(*multipliers):
        return tuple(GaussianDpEvent(multiplier, 1, 1) for multiplier in multipliers)

    ledger = PrivacyLedger(
        training=create_events(5),
        validation=create_events(validation),
        test=create_events(test),
        delta=1e-5,
    )
    expected = compute_epsilon(create_events(5, 4), delta=1e-5)
    assert compose_ledgers([ledger], has_one_split=False) == pytest.approx(expected)
