"""Statistics against SciPy and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from fairveil.models.data import EncodedDataset, Predictions
from fairveil.models.fairness.attributes import list_attributes
from fairveil.models.fairness.metrics.binary import compute_confusion_matrices
from fairveil.runner.analysis.statistics import run_t_tests, summarize_metrics
from fairveil.tasks.evaluation.measurement import Measurement
from fairveil.tasks.evaluation.scoring import evaluate_measurement


def make_results(**samples):
    return pd.DataFrame(
        {"configuration": name, "repeat": repeat, "accuracy": value, "collapsed": False}
        for name, values in samples.items()
        for repeat, value in enumerate(values)
    )


@pytest.mark.parametrize("paired", [False, True])
def test_t_tests_match_scipy(paired):
    rng = np.random.default_rng(0)
    samples = {name: rng.normal(i / 2, 1 + i, 6) for i, name in enumerate("abcd")}
    table = run_t_tests(
        make_results(**samples), ["accuracy"], dict.fromkeys(samples if paired else (), "split"), {}
    )
    assert len(table) == 6
    for row in table.itertuples():
        a, b = samples[row.a], samples[row.b]
        expected = stats.ttest_rel(a, b) if paired else stats.ttest_ind(a, b, equal_var=False)
        assert (row.t, row.p, row.df) == pytest.approx((*expected, expected.df))
        assert row.effect_size == pytest.approx(expected.statistic / np.sqrt(6 if paired else 3))
    np.testing.assert_allclose(table["p_holm"], multipletests(table["p"], method="holm")[1])


def test_baseline_without_variance_gives_a_one_sample_test():
    varied = [0.81, 0.83, 0.82]
    table = make_results(base=[0.85] * 3, other=varied, same=[0.85] * 3, single=[0.8])
    actual = run_t_tests(table, ["accuracy"], {}, {}).set_index(["a", "b"])
    assert actual.loc[("base", "other"), "p"] == pytest.approx(
        stats.ttest_1samp(varied, 0.85).pvalue
    )
    assert actual.loc[("base", "same"), "test"] == "none: no variance"
    assert actual.loc[("base", "single"), "test"] == "none: needs two repeats"
    assert actual["p_holm"].count() == 2


def test_interval_is_students():
    values = [0.81, 0.83, 0.82, 0.86]
    (row,) = summarize_metrics(make_results(a=values), ["accuracy"]).itertuples()
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert (row.ci_low, row.ci_high) == pytest.approx(tuple(interval))


def test_row_test_rejects_at_its_level_and_gains_power_from_pairing():
    """Compare two models that share most errors, and differ only by `extra_error_rate`."""
    rng = np.random.default_rng(0)

    def compute_p_value(extra_error_rate, *, is_paired):
        labels, groups = rng.integers(2, size=(2, 2000))
        rows = EncodedDataset(np.zeros((2000, 0)), labels, groups, 2)
        is_hard = rng.random(2000) < 0.3
        evaluations = {}
        for name, rate in [("a", 0.03), ("b", 0.03 + extra_error_rate)]:
            decisions = (labels == 1) ^ (is_hard | (rng.random(2000) < rate))
            counts = compute_confusion_matrices(decisions, rows)
            evaluations[name] = evaluate_measurement(
                Measurement(counts, Predictions(decisions), rows), list_attributes("group", "xy")
            )
        results = make_results(
            **{name: [evaluation.metrics["accuracy"]] for name, evaluation in evaluations.items()}
        )
        errors = {
            name: (is_paired or name, evaluation.errors) for name, evaluation in evaluations.items()
        }
        return run_t_tests(results, ["accuracy"], {}, errors)["p_rows"].item()

    null, paired, unpaired = (
        np.mean(
            [compute_p_value(extra_error_rate, is_paired=is_paired) < 0.05 for _ in range(count)]
        )
        for extra_error_rate, is_paired, count in [
            (0, True, 60),
            (0.03, True, 15),
            (0.03, False, 15),
        ]
    )
    assert null < 0.12
    assert paired > 0.8 > 0.5 > unpaired
