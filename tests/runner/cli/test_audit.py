"""`fairveil audit`, against scikit-learn and fairlearn."""

import fairlearn.metrics as fair
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from fairveil.core.errors import UserError
from tests.support.commands import invoke_fairveil

COLUMN_OPTIONS = ["--target", "repaid", "--sensitive", "region"]


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    region = rng.choice(["east", "north", "<b>west"], 3000)
    score = (rng.random(3000) * np.where(region == "east", 0.7, 1)).round(3)
    frame = pd.DataFrame(
        {
            "repaid": (rng.random(3000) < score**1.5).astype(int),
            "region": region,
            "score": score,
            "decision": (score > 0.6).astype(int),
            "weight": rng.uniform(0.2, 3, 3000),
        }
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame


def run_audit(directory, *options):
    invoke_fairveil(
        "audit", directory / "t.csv", *COLUMN_OPTIONS, *options, "--out", directory / "out"
    )
    return (pd.read_csv(directory / "out" / name) for name in ("results.csv", "groups.csv"))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_figures_equal_the_libraries(table, tmp_path, is_weighted):
    weighting = ["--sample-weight", "weight"] if is_weighted else []
    results, groups = run_audit(
        tmp_path, "--prediction", "decision", "--score", "score", *weighting
    )
    y, decisions = table["repaid"], table["decision"]
    weights = {"sample_weight": table["weight"] if is_weighted else None}
    by_group = {"sensitive_features": table["region"], **weights}
    expected = {
        "accuracy": metrics.accuracy_score(y, decisions, **weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, decisions, **weights),
        "precision": metrics.precision_score(y, decisions, **weights),
        "auc": metrics.roc_auc_score(y, table["score"], **weights),
        "dp_gap": fair.demographic_parity_difference(y, decisions, **by_group),
        "selection_rate_ratio": fair.demographic_parity_ratio(y, decisions, **by_group),
        "eo_gap": fair.equalized_odds_difference(y, decisions, **by_group),
    }
    assert results.loc[0, list(expected)].to_dict() == pytest.approx(expected)
    for row in groups.itertuples():
        members = table[table["region"] == row.group]
        auc = metrics.roc_auc_score(
            members["repaid"],
            members["score"],
            sample_weight=members["weight"] if is_weighted else None,
        )
        assert row.auc_low < row.auc == pytest.approx(auc)
    report = (tmp_path / "out/report.html").read_text()
    assert "fails the four-fifths rule" in report
    assert "<b>west" not in report


def test_calibration_error_is_the_weighted_distance_of_scikit_learns_curve(table, tmp_path):
    results, _ = run_audit(tmp_path, "--score", "score")
    rates, means = calibration_curve(table["repaid"], table["score"], n_bins=10, strategy="uniform")
    sizes = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], table["score"]))
    assert results["calibration_error"][0] == pytest.approx(
        np.average(abs(rates - means), weights=sizes)
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "--prediction"),
        (["--score", "weight"], "no probability"),
        (["--prediction", "decision", "--threshold", "0.2"], "Remove one"),
        (["--prediction", "score"], r"row \d+ has"),
    ],
)
def test_invalid_request_is_named(table, tmp_path, options, expected):
    with pytest.raises(UserError, match=expected):
        run_audit(tmp_path, *options)
    assert not (tmp_path / "out").exists()


def test_scores_that_fall_with_the_positive_label_are_reported(table, tmp_path):
    run_audit(tmp_path, "--score", "score", "--positive", "0")
    assert "higher scores go with the other label" in (tmp_path / "out/report.html").read_text()


def test_incomplete_rows_are_refused_or_left_out(table, tmp_path):
    table.assign(
        region=table["region"].mask(table.index < 5), score=table["score"].mask(table.index > 2994)
    ).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UserError, match="--drop-incomplete"):
        run_audit(tmp_path, "--score", "score")
    _, groups = run_audit(tmp_path, "--score", "score", "--drop-incomplete")
    assert groups["rows"].sum() == 2990


def test_audit_states_its_rule_and_the_rows_that_tie_at_the_threshold(tmp_path):
    table = pd.DataFrame(
        {"site": ["a", "b"] * 50, "y": [0, 1, 1, 0] * 25, "band": [*range(10)] * 10}
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    options = ["--target", "y", "--sensitive", "site", "--score", "band", "--threshold", "7"]
    stdout = invoke_fairveil("audit", tmp_path / "t.csv", *options, "--out", tmp_path / "out")
    for text in (stdout, (tmp_path / "out/report.html").read_text()):
        assert "is strictly over 7. 10 rows (10.0%) have exactly 7" in text
