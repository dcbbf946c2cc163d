"""Columns that nearly determine the label or the group."""

import numpy as np

from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.evaluation.inspection import (
    COPY_ADVICE,
    LEAKAGE_ADVICE,
    SUSPECT_ADVICE,
    detect_leakage,
)
from fairveil.tasks.splits.encoded import fit_training_schema
from fairveil.tasks.splits.partition import partition_rows
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.tables import generate_defaults


def test_leaks_and_copies_are_named_and_strong_predictors_are_not(tmp_path):
    table, rng = generate_applicants(3000), np.random.default_rng(0)
    is_positive, is_flipped = table["approved"] == "yes", rng.random(3000) < 0.02
    has_letter = is_positive ^ is_flipped
    table.assign(
        reply=np.where(has_letter & (rng.random(3000) < 0.7), "received", None),
        has_pass=is_positive & (rng.random(3000) < 0.1),  # it follows the label, not the letter
        wait=is_positive + rng.normal(0, 0.38, 3000),
        letter=np.where(has_letter, "welcome", "regret"),
        paid_on=np.where(is_positive & (rng.random(3000) < 0.6), rng.random(3000), np.nan),
        title=np.where((table["group"] == "A") ^ is_flipped, "Mr", "Ms"),
        rating=is_positive + rng.normal(0, 0.5, 3000),
    ).to_csv(tmp_path / "t.csv", index=False)
    data = DataConfig(path=tmp_path / "t.csv", target="approved", sensitive="group")
    labeled = load_labeled_table(data)
    partition = partition_rows(labeled, data, 0)
    assert detect_leakage(labeled, partition, fit_training_schema(labeled, partition)) == {
        "letter": LEAKAGE_ADVICE,
        "paid_on": LEAKAGE_ADVICE,
        "reply": LEAKAGE_ADVICE,
        "wait": SUSPECT_ADVICE,
        "title": COPY_ADVICE,
    }


def test_leak_of_a_rare_label_is_named(tmp_path):
    table, rng = generate_defaults(10_000), np.random.default_rng(0)
    is_positive = table["defaulted"] == table["defaulted"].value_counts().idxmin()
    is_late = is_positive | (rng.random(10_000) < 0.01)
    table.assign(days_late=is_late * rng.integers(1, 90, 10_000)).to_csv(
        tmp_path / "t.csv", index=False
    )
    data = DataConfig(path=tmp_path / "t.csv", target="defaulted", sensitive="group")
    labeled = load_labeled_table(data)
    partition = partition_rows(labeled, data, 0)
    advice = detect_leakage(labeled, partition, fit_training_schema(labeled, partition))
    assert advice == {"days_late": LEAKAGE_ADVICE}
