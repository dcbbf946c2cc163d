"""The tables, summary, cards and page of a study of several classes or of an amount."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mlflow.utils.validation import _validate_metric_name
from scipy import stats

import fairveil
from fairveil.runner.analysis.selection import build_results_table, list_recommendations
from fairveil.runner.analysis.summary import summarize_recommendation
from fairveil.runner.analysis.wording import format_amount
from fairveil.runner.reporting.console import create_console, print_summary
from fairveil.runner.reporting.outputs import write_outputs
from fairveil.runner.storage.directory import list_report_files
from fairveil.runner.storage.experiment import list_group_metrics
from fairveil.runner.storage.records import TrialRecord
from tests.support.browser import assert_legible, launch_chromium
from tests.support.studies import run_trials

TARGETS = {"multiclass": "grade", "regression": "wage"}
LINEAR = {"kind": "logistic"}
GRID = [{"method.kind": ["boosting"], "method.max_gap": [None, 0.2]}, {"method.kind": ["logistic"]}]
BINARY_WORDS = r"positive|threshold|majority label|commoner|selects|selected|selection.rate|eo_gap"
CLASS_NAMES = [
    *(">50K", "<=50K", "長い名前" * 20, "مجموعة 12", "x" * 90, "<script>alert(1)</script> $a_$"),
    *("a[1]_low", *(f"class {index}" for index in range(9))),
]


def generate_workers(row_count, seed=0):
    rng = np.random.default_rng(seed)
    is_male = rng.random(row_count) < 0.5
    skill = rng.normal(0.8 * is_male)
    latent = skill + 0.5 * rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "skill": skill,
            "hobby": rng.normal(is_male, 0.4),
            "sex": np.where(is_male, "M", "F"),
            "grade": np.take(["low", "middle", "high"], np.digitize(latent, [-0.2, 0.6])),
            "wage": 40_000 + 9_000 * latent,
        }
    )


def run_study(task, directory, row_count=3000, data=None, **keys):
    table = generate_workers(row_count)[["skill", "hobby", "sex", TARGETS[task]]]
    data = {"target": TARGETS[task], "sensitive": "sex", "task": task} | (data or {})
    return run_trials(table, {"data": data, "method": LINEAR} | keys, directory)


def get_facts(results):
    return dict(summarize_recommendation(results, *list_recommendations(results)).facts)


def read_page_text(results):
    return re.sub(
        r"(?s)<style>.*?</style>|<[^>]*>", "", (results.directory / "report.html").read_text()
    )


@pytest.fixture(scope="module", params=TARGETS)
def results(request, tmp_path_factory):
    results = run_study(request.param, tmp_path_factory.mktemp("study"), grid=GRID, repeats=2)
    write_outputs(results)
    return results


@pytest.fixture(scope="module")
def page():
    with launch_chromium() as browser:
        yield browser.new_page()


def test_tables_have_the_columns_of_the_task_and_no_others(results):
    is_amount = results.trials[0].dataset.task == "regression"
    expected = {"rmse", "mae", "r2", "mean_gap"} if is_amount else {"accuracy", "auc", "tpr_gap"}
    excluded = "accuracy|auc(?<!leak_auc)|tpr|recall" if is_amount else "rmse|r2|mean_gap"
    tables = {
        name: pd.read_csv(results.directory / f"{name}.csv")
        for name in ("results", "groups", "summary", "ttests")
    }
    assert tables["results"][[*expected, "dp_gap"]].notna().all(axis=None)
    assert expected <= set(tables["summary"]["metric"]) & set(tables["ttests"]["metric"])
    names = [*tables["results"], *tables["groups"], *tables["summary"]["metric"]]
    assert not re.findall(f"{BINARY_WORDS}|fpr|precision|{excluded}", " ".join(names))
    tested = tables["ttests"].query("metric == @results.columns.names.main")
    assert tested["p_rows"].notna().tolist() == [True] * 3


def test_fair_model_is_recommended_and_its_cost_is_in_the_main_metric(results):
    (recommendation,) = list_recommendations(results)
    means = results.trial_table.groupby("configuration")[recommendation.metric].mean()
    change = abs(means["boosting"] - means["boosting max_gap=0.2"])
    expected = {"r2": f"{change:.3f} of R²", "accuracy": f"{100 * change:.1f} points of accuracy"}
    assert recommendation.name == "boosting max_gap=0.2"
    assert expected[recommendation.metric] in recommendation.costs[0]
    assert build_results_table(results)["recommended"].sum() == 1


def test_no_output_speaks_of_a_positive_decision(results):
    with (console := create_console()).capture() as capture:
        print_summary(results, console)
    cards = [path.read_text() for path in results.directory.glob("models/*/model-card.txt")]
    assert len(cards) == 6
    for text in (read_page_text(results), capture.get(), *cards):
        assert not re.findall(BINARY_WORDS, text)


def test_every_figure_is_one_that_a_rebuild_replaces(results):
    figures = set((results.directory / "figures").iterdir())
    assert results.directory / "figures/groups-2.png" in figures
    assert figures <= set(list_report_files(results.directory))


@pytest.mark.browser
def test_page_is_legible(results, page):
    assert_legible(page, results.directory / "report.html")


@pytest.mark.browser
def test_study_whose_trials_all_failed_has_a_page(results, page, tmp_path):
    failed = TrialRecord(status="failed", seconds=1, error="the loss diverged")
    records = dict.fromkeys(results.records, failed)
    write_outputs(replace(results, records=records, directory=tmp_path))
    assert_legible(page, tmp_path / "report.html")
    assert "Every trial failed." in page.locator(".answer").inner_text()
    assert results.columns.names.main in pd.read_csv(tmp_path / "results.csv")


def predict_test_rows(task, directory):
    """Return the summary's facts, and the saved model's predictions for a separate test table."""
    table, test = (generate_workers(2000, seed) for seed in range(2))
    columns = ["skill", "sex", TARGETS[task]]
    data = {"target": TARGETS[task], "sensitive": "sex", "task": task, "test_path": test[columns]}
    study = {"data": data, "method": LINEAR}
    facts = get_facts(run_trials(table[columns], study, directory))
    predictions = fairveil.predict(directory / "models/trial-0000", test)["prediction"]
    return facts, test.assign(prediction=predictions)


def test_summary_names_the_class_and_the_groups_that_differ_most(tmp_path):
    facts, test = predict_test_rows("multiclass", tmp_path)
    rates = pd.crosstab(test["sex"], test["prediction"], normalize="index")
    widest = rates[(rates.max() - rates.min()).idxmax()]
    assert facts["Fairness"].endswith(
        f"It predicts “{widest.name}” for {widest.max():.1%} of “{widest.idxmax()}”, against "
        f"{widest.min():.1%} of “{widest.idxmin()}”."
    )


def test_summary_names_the_amount_of_the_ks_distance_and_each_mean(tmp_path):
    facts, test = predict_test_rows("regression", tmp_path)
    men, women = (test[test["sex"] == sex] for sex in "MF")
    expected = stats.ks_2samp(men["prediction"], women["prediction"])
    amount, *rates = re.search(
        r"over (\S+) for (\S+)% of “M”, against (\S+)%", facts["Fairness"]
    ).groups()
    amount = float(amount.replace(",", ""))
    assert f"we measured {100 * expected.statistic:.1f}," in facts["Fairness"]
    assert float(rates[0]) - float(rates[1]) == pytest.approx(100 * expected.statistic, abs=0.1)
    for rows, rate in zip((men, women), rates, strict=True):
        assert 100 * (rows["prediction"] > amount).mean() == pytest.approx(float(rate), abs=0.2)
        error = (rows["prediction"] - rows["wage"]).mean()
        assert (
            f"{rows['prediction'].mean():,.0f} for “{rows['sex'].iloc[0]}” "
            f"({abs(error):,.0f} {'over' if error > 0 else 'under'} its true mean)"
        ) in facts["Means"]
    assert f"off by {(test['prediction'] - test['wage']).abs().mean():,.0f} " in facts["Error"]
    assert "clipped" not in facts["Error"]


@pytest.mark.parametrize(
    ("task", "key", "event"),
    [
        ("multiclass", "baseline_prediction", "“high” is predicted"),
        ("regression", "baseline_score", "the prediction is over"),
    ],
)
def test_existing_model_has_findings_on_its_groups(task, key, event, tmp_path):
    table = generate_workers(3000)[["skill", "sex", TARGETS[task]]]
    grades = np.take(["low", "middle", "high"], np.digitize(table["skill"], [-1, 0.4]))
    table["old"] = grades if task == "multiclass" else 40_000 + 8000 * table["skill"]
    data = {"target": TARGETS[task], "sensitive": "sex", "task": task, key: "old"}
    write_outputs(results := run_trials(table, {"data": data, "method": LINEAR}, tmp_path))
    assert f"difference is between “M” and “F”, in how often {event}" in read_page_text(results)
    assert not re.findall(BINARY_WORDS, read_page_text(results))


def test_private_amount_is_chosen_by_released_figures_and_says_what_they_cover(tmp_path):
    method = {"kind": "encrypted", "encryption": "none", "epsilon": 4, "epochs": 2}
    data = {"bounds": {"wage": [20_000, 70_000]}}
    results = run_study("regression", tmp_path, 10_000, data, method=method, acceptable_gap=0.5)
    facts, card = get_facts(results), tmp_path / "models/trial-0000/model-card.txt"
    assert list_recommendations(results)[0].publishing_cost.epsilon == pytest.approx(4, abs=0.01)
    assert "measured at 16 amounts" in facts["Fairness"]
    assert re.search("clipped to .* 20,000 to 70,000", facts["Error"])
    assert "those of the clipped amounts" in card.read_text()


@pytest.mark.browser
def test_sixteen_classes_with_awkward_names_have_a_page_and_valid_metric_names(page, tmp_path):
    table = generate_workers(2400)
    table["grade"] = np.take(CLASS_NAMES, pd.qcut(table.pop("wage"), 16, labels=False))
    data = {"target": "grade", "sensitive": "sex", "task": "multiclass"}
    results = run_trials(table, {"data": data, "method": LINEAR}, tmp_path)
    write_outputs(results)
    assert_legible(page, tmp_path / "report.html")
    assert page.locator(".answer").bounding_box()["height"] < 650
    names = list(list_group_metrics(results.records[0].output.evaluation))
    for name in names:
        _validate_metric_name(name)
    assert sum(bool(re.search("/(rate|recall)/", name)) for name in names) == 2 * 2 * 16


@pytest.mark.browser
@pytest.mark.parametrize(
    ("task", "expected"),
    [("multiclass", "It predicts “high” for 100.0%"), ("regression", "It predicts one amount")],
)
def test_constant_model_has_a_page(task, expected, page, tmp_path):
    table = generate_workers(1000)[["sex", TARGETS[task]]].assign(skill=np.arange(1000) % 2)
    data = {"target": TARGETS[task], "sensitive": "sex", "task": task}
    method = {"kind": "boosting", "learning_rate": 1e-30}
    write_outputs(results := run_trials(table, {"data": data, "method": method}, tmp_path))
    assert_legible(page, tmp_path / "report.html")
    assert expected in page.locator(".answer").inner_text()
    assert not re.findall(rf"{BINARY_WORDS}|\bnan\b", read_page_text(results))


@pytest.mark.parametrize(
    ("amount", "scale", "expected"),
    [
        (41_234.56, 9000, "41,235"),
        (40.44, 12, "40.4"),
        (0.000123456, 0.0004, "0.000123"),
        (-0.001, 12, "0.0"),
        (1.2345, 0, "1.23"),
    ],
)
def test_amount_has_the_decimals_of_its_scale(amount, scale, expected):
    assert format_amount(amount, scale) == expected


def test_results_have_the_probe_columns_even_if_no_trial_has_a_latent(results):
    expected = {
        "multiclass": {"probe_accuracy", "probe_dp_gap", "probe_tpr_gap"},
        "regression": {"probe_r2", "probe_dp_gap"},
    }
    columns = build_results_table(results).filter(like="probe_").columns
    assert set(columns) == expected[results.trials[0].dataset.task]
