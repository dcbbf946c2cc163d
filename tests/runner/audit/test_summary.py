"""An audit names the group that is worst off, in which way, and how sure that is."""

import re

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.proportion import confint_proportions_2indep

import fairveil
from tests.support.commands import invoke_fairveil

# By group: true negatives, false positives, false negatives and true positives.
COUNTS = {
    "north": (600, 400, 250, 750),
    "south": (800, 200, 400, 400),
    "east": (180, 20, 70, 30),
    "isle": (4, 5, 1, 8),
}
COLUMNS = {"sensitive": "region", "target": "relapsed", "prediction": "flagged"}


def build_table(counts):
    rows = [
        (group, *divmod(cell, 2))
        for group, cells in counts.items()
        for cell, count in enumerate(cells)
        for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["region", "relapsed", "flagged"])


def audit_counts(counts, **options):
    return fairveil.audit(build_table(counts), **COLUMNS | options).findings


def test_harmful_decision_names_the_group_with_most_false_positives():
    headline, finding, set_apart, *others = audit_counts(COUNTS, positive_is="harmful")
    assert headline == "Worst off: “north”, wrongly selected more often."
    assert "is “0”, it selects 40.0% of “north”, against 20.0% of “south” and 10.0% of" in finding
    actual = map(float, re.search(r"30.0 points, and could be (\S+) to (\S+),", finding).groups())
    expected = confint_proportions_2indep(400, 1000, 20, 200, "agresti-caffo", alpha=0.05 / 3)
    assert list(actual) == pytest.approx(100 * np.array(expected), abs=0.5)
    assert set_apart.startswith("Set apart: With under 50 rows, rates are unreliable: “isle” (18")
    assert f"we measured {(850 / 2000) / (250 / 300):.1%}" in others[-1]  # of those not selected


def test_both_cases_are_named_unless_the_effect_is_given(tmp_path):
    assert audit_counts(COUNTS)[0] == (
        "Worst off: “north” if selection harms, “east” if selection helps."
    )
    build_table(COUNTS).to_csv(tmp_path / "t.csv", index=False)
    options = [f"--{name}={column}" for name, column in COLUMNS.items()]
    output = invoke_fairveil(
        "audit", tmp_path / "t.csv", *options, "--positive-is=favorable", "--out", tmp_path / "out"
    )
    for text in (output, (tmp_path / "out/report.html").read_text()):
        assert "Worst off: “east”, wrongly rejected more often." in text
    with pytest.raises(fairveil.StudyError, match="--positive-is: should be 'harmful' or"):
        audit_counts(COUNTS, positive_is="bad")


def test_selection_rates_decide_without_outcomes():
    findings = audit_counts(COUNTS, target=None, positive_is="harmful")
    assert "Worst off: “north”, selected more often." in findings


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": (50, 52, 50, 50), "b": (50, 48, 50, 50)}, "No group is shown to be worse off."),
        ({"a": (50, 0, 50, 0), "b": (70, 0, 30, 0)}, "Every row gets the same decision."),
        # An extreme but uncertain rate hides no clear disparity.
        ({"a": (600, 400, 9, 9), "b": (700, 300, 9, 9), "c": (2, 3, 30, 30)}, "Worst off: “a”"),
        # A very small group is named if it alone is clearly worse off.
        ({"a": (90, 10, 9, 9), "b": (90, 10, 9, 9), "c": (0, 30, 2, 2)}, "Worst off: “c”"),
    ],
)
def test_headline_follows_the_evidence(counts, expected):
    assert audit_counts(counts, positive_is="harmful")[0].startswith(expected)


def test_very_small_group_that_is_clearly_worse_off_is_mentioned():
    findings = audit_counts(COUNTS | {"isle": (0, 30, 2, 2)}, positive_is="harmful")
    assert findings[0].startswith("Worst off: “north”")
    assert findings[2].endswith("Even so, “isle” is clearly wrongly selected more often.")
