"""Means with confidence intervals, and tests between configurations."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from fairveil.tasks.evaluation.scoring import FOLD_COUNT

CONFIDENCE = 0.95
NO_VARIANCE = 1e-12
SUMMARY_COLUMNS = ["configuration", "metric", "n", "mean", "sd", "ci_low", "ci_high", "min", "max"]
TEST_COLUMNS = [
    *("metric", "a", "b", "test", "mean_a", "mean_b", "difference"),
    *("t", "df", "p", "p_holm", "effect_size", "collapsed", "p_rows", "p_rows_holm"),
]
# Maps a configuration's name to a key that identifies its test rows, and to the
# `Evaluation.errors` of its first repeat.
RowErrors = Mapping[str, tuple[object, Mapping[str, Sequence[float]]]]


def summarize_metrics(results: pd.DataFrame, metrics: Sequence[str]) -> pd.DataFrame:
    """Return one row for each configuration and metric, with Student's interval of the mean."""
    long = results.melt("configuration", list(metrics), "metric", "value").dropna()
    values = long.astype({"value": float}).groupby(["configuration", "metric"], sort=False)["value"]
    table = values.agg(n="count", mean="mean", sd="std", min="min", max="max").reset_index()
    half_width = (
        stats.t.ppf((1 + CONFIDENCE) / 2, table["n"] - 1) * table["sd"] / np.sqrt(table["n"])
    )
    return table.assign(ci_low=table["mean"] - half_width, ci_high=table["mean"] + half_width)[
        SUMMARY_COLUMNS
    ]


def run_t_tests(
    results: pd.DataFrame,
    metrics: Sequence[str],
    pairing: Mapping[str, object],
    row_errors: RowErrors,
) -> pd.DataFrame:
    """Run two-sided tests of every pair of configurations, with Holm's correction for each metric.

    Two configurations with equal values in `pairing` get a test that is paired by repeat: they used
    the same sequence of splits, with a different split for each repeat.
    """
    collapsed = results.loc[results["collapsed"].eq(True), "configuration"]
    tables = [pd.DataFrame(columns=TEST_COLUMNS)]
    for metric in metrics:
        by_repeat = results.pivot(index="configuration", columns="repeat", values=metric).astype(
            float
        )
        by_repeat = by_repeat.loc[results["configuration"].unique()].dropna(how="all")
        names, (a, b) = by_repeat.index, np.triu_indices(len(by_repeat), 1)
        keys = pd.factorize(pd.Series([pairing.get(name) for name in names], dtype=object))[0]
        table = _compare_repeats(by_repeat, a, b, (keys[a] == keys[b]) & (keys[a] >= 0))
        table = table.assign(
            metric=metric,
            a=names[a],
            b=names[b],
            collapsed=names.isin(collapsed)[a] | names.isin(collapsed)[b],
        )
        table["p_rows"] = _compute_row_p_values(
            table["difference"].to_numpy(), by_repeat, metric, row_errors, a, b
        )
        tables.append(
            table.assign(
                p_holm=apply_holm_correction(table["p"]),
                p_rows_holm=apply_holm_correction(table["p_rows"]),
            )
        )
    return pd.concat(tables[1:] or tables, ignore_index=True)[TEST_COLUMNS]


def apply_holm_correction(p_values: pd.Series) -> pd.Series:
    """Apply Holm's step-down correction to `p_values`, ignoring those that are missing."""
    ordered = p_values.dropna().sort_values()
    return (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1).reindex(p_values.index)


@np.errstate(invalid="ignore", divide="ignore")
def _compare_repeats(
    by_repeat: pd.DataFrame, a: np.ndarray, b: np.ndarray, is_paired: np.ndarray
) -> pd.DataFrame:
    """Run a t-test over the repeats for each pair of rows `a[i]` and `b[i]` of `by_repeat`.

    The test is paired where `is_paired` is true, and Welch's otherwise. The effect size is Cohen's
    d, which a paired test computes from the differences.
    """
    means, variances, sizes = (
        getattr(by_repeat, name)(axis=1).to_numpy() for name in ("mean", "var", "count")
    )
    pairs = pd.DataFrame(by_repeat.to_numpy()[a] - by_repeat.to_numpy()[b])
    pair_variances, pair_counts = pairs.var(axis=1).to_numpy(), pairs.count(axis=1).to_numpy()
    errors = variances / sizes
    welch_df = (errors[a] + errors[b]) ** 2 / (
        errors[a] ** 2 / (sizes[a] - 1) + errors[b] ** 2 / (sizes[b] - 1)
    )
    variance = np.where(is_paired, pair_variances, (variances[a] + variances[b]) / 2)
    failure = np.select(
        [np.isnan(variance), variance < NO_VARIANCE**2],
        ["none: needs two repeats", "none: no variance"],
        "",
    )
    variance[failure != ""] = np.nan
    difference = np.where(is_paired & (failure == ""), pairs.mean(axis=1), means[a] - means[b])
    t = np.where(
        failure == "",
        difference
        / np.sqrt(np.where(is_paired, pair_variances / pair_counts, errors[a] + errors[b])),
        np.nan,
    )
    df = np.where(failure == "", np.where(is_paired, pair_counts - 1, welch_df), np.nan)
    return pd.DataFrame(
        {
            "test": np.where(failure == "", np.where(is_paired, "paired", "welch"), failure),
            "mean_a": means[a],
            "mean_b": means[b],
            "difference": difference,
            "t": t,
            "df": df,
            "p": 2 * stats.t.sf(np.abs(t), df),
            "effect_size": difference / np.sqrt(variance),
        }
    )


@np.errstate(invalid="ignore", divide="ignore")
def _compute_row_p_values(
    differences: np.ndarray,
    by_repeat: pd.DataFrame,
    metric: str,
    row_errors: RowErrors,
    a: np.ndarray,
    b: np.ndarray,
) -> np.ndarray:
    """Return the p-value of each of `differences`, with the test rows treated as a sample.

    The variance is that of sampling the test rows, plus that of the mean over the repeats. If both
    configurations have exact figures on the same rows, the jackknife pairs their errors.
    """
    entries = [row_errors.get(name, (None, {})) for name in by_repeat.index]
    vectors = [errors.get(metric, [np.nan]) for _, errors in entries]
    folds = np.zeros((len(vectors), max(map(len, vectors), default=1)))
    for row, vector in zip(folds, vectors, strict=True):
        row[: len(vector)] = vector
    keys = pd.factorize(
        pd.Series(
            [
                key if len(vector) > 1 else None
                for (key, _), vector in zip(entries, vectors, strict=True)
            ],
            dtype=object,
        )
    )[0]
    covariance, repeat_variances = folds @ folds.T, by_repeat.sem(axis=1).fillna(0).to_numpy() ** 2
    variances = covariance.diagonal() + repeat_variances
    variance = (
        variances[a] + variances[b] - 2 * covariance[a, b] * ((keys[a] == keys[b]) & (keys[a] >= 0))
    )
    t = np.where(differences == 0, 0 * variance, differences / np.sqrt(variance.clip(0)))
    return 2 * stats.t.sf(np.abs(t), FOLD_COUNT - 1)
