"""Bounds, periods and pending outcomes, through the command and the Python call."""

import re
import shlex

import fairlearn.metrics as fair
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from typer.testing import CliRunner

import fairveil
from fairveil.runner.cli.main import app
from tests.support.commands import ROOT, get_mlflow_runs, run_python

COLUMNS = {"sensitive": ["sex", "race"], "prediction": "approved"}
OPTIONS = "decisions.csv --sensitive sex --sensitive race --prediction approved --out out"


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Return six months of decisions, which are fair until women's scores fall in June."""
    rng, row_count = np.random.default_rng(0), 24_000
    months, sex = rng.integers(1, 7, row_count), rng.choice(["F", "M"], row_count)
    score = rng.random(row_count) * np.where((months == 6) & (sex == "F"), 0.7, 1)
    frame = pd.DataFrame(
        {
            "date": [f"2026-0{month}" for month in months],
            "sex": sex,
            "race": rng.choice(["a", "b", "<i>c"], row_count),
            "score": score,
            "approved": (score > 0.5).astype(int),
            "repaid": (rng.random(row_count) < score).astype(int),
            "weight": rng.uniform(0.2, 3, row_count),
        }
    )
    monkeypatch.chdir(tmp_path)
    frame.to_csv("decisions.csv", index=False)
    return frame


def invoke_audit(options):
    return CliRunner().invoke(app, ["audit", *shlex.split(options)], catch_exceptions=False)


def compute_gap(rows, attribute, function=fair.demographic_parity_difference, **arguments):
    return function(
        rows["repaid"], rows["approved"], sensitive_features=rows[attribute], **arguments
    )


def test_documented_job_fails_on_one_month_after_writing_its_outputs(table, tmp_path):
    page = (ROOT / "docs/audits.md").read_text()
    result = invoke_audit(re.search(r"^fairveil audit (.*--period.*)", page, re.M)[1])
    assert result.exit_code == 3
    assert result.output.startswith("Bound dp_gap[sex] ≤ 0.05: it is violated in period '2026-06'")
    bounds = pd.read_csv("monitor/bounds.csv").query("verdict == 'violated'")
    assert bounds[["metric", "period"]].to_numpy().tolist() == [
        ["dp_gap[sex]", "2026-06"],
        ["selection_rate_ratio", "2026-06"],
    ]
    report = (tmp_path / "monitor/report.html").read_text()
    assert report.index("rates by sex in period “2026-06”") < report.index("Made on")
    expected = {"positive_rate by group", "bounds by period", "figures by period"}
    assert set(re.findall(r'alt="(.*?)(?:-\d+)?"', report)) == expected
    assert not re.search(r"<i>c|>nan|nan%|data-name=\"accuracy", report)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace := {})
    assert namespace["result"].verdicts == {"dp_gap[sex]": "violated", "dp_gap[race]": "holds"}


@pytest.mark.parametrize(
    ("bound", "exit_code", "expected"),
    [
        ("--max-gap '{sex: 0.1}'", 0, "dp_gap[sex] ≤ 0.1: it holds"),
        ("--max-gap sex:0.03", 0, "dp_gap[sex] ≤ 0.03: the rows are too few to tell"),
        ("--max-gap 0.005", 3, "dp_gap ≤ 0.005: it is violated"),
        ("--min-ratio sex=0.99", 3, "selection_rate_ratio[sex] ≥ 0.99: it is violated"),
        ("--max-gap 0.2 --fairness odds --target repaid", 0, "eo_gap ≤ 0.2: it holds"),
    ],
)
def test_exit_code_follows_the_whole_interval(table, bound, exit_code, expected):
    result = invoke_audit(f"{OPTIONS} {bound}")
    assert (result.exit_code, expected in result.output) == (exit_code, True), result.output


@pytest.mark.parametrize("weight", [None, "weight"])
def test_each_periods_figures_equal_the_libraries(table, weight):
    table = table[:3000]
    result = fairveil.audit(
        table, **COLUMNS, score="score", target="repaid", period="date", sample_weight=weight
    )
    for (name, rows), figures in zip(
        table.groupby("date"), result.periods.to_dict("records"), strict=True
    ):
        weights = {"sample_weight": rows.get(weight)}
        expected = {
            "period": name,
            "rows": len(rows),
            "accuracy": metrics.accuracy_score(rows["repaid"], rows["approved"], **weights),
            "auc": metrics.roc_auc_score(rows["repaid"], rows["score"], **weights),
            "dp_gap": compute_gap(rows, ["sex", "race"], **weights),
            "eo_gap[sex]": compute_gap(rows, "sex", fair.equalized_odds_difference, **weights),
            "fpr_gap[race]": compute_gap(
                rows, "race", fair.false_positive_rate_difference, **weights
            ),
        }
        assert {key: figures[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("drop_incomplete", [False, True])
def test_pending_rows_count_only_for_the_rates_of_decisions(table, drop_incomplete):
    known = table[table["date"] < "2026-06"]
    result = fairveil.audit(
        table.assign(repaid=known["repaid"]),
        **COLUMNS,
        score="score",
        target="repaid",
        period="date",
        max_gap={"sex": 0.1},
        drop_incomplete=drop_incomplete,
    )
    expected = {
        "dp_gap[sex]": compute_gap(table, "sex"),
        "positive_rate": table["approved"].mean(),
        "accuracy": (known["repaid"] == known["approved"]).mean(),
        "auc": metrics.roc_auc_score(known["repaid"], known["score"]),
        "tpr_gap[sex]": compute_gap(known, "sex", fair.true_positive_rate_difference),
    }
    assert result.results.loc[0, list(expected)].to_dict() == pytest.approx(expected)
    assert (result.is_violated, result.groups["rows"].sum()) == (True, len(table))
    assert list(result.periods["accuracy"].isna()) == [False] * 5 + [True]
    text = " ".join(result.findings)
    assert f"empty in {len(table) - len(known):,} of 24,000 rows" in text
    assert "In period '2026-06', no outcome is known" in text


@pytest.mark.parametrize("target", [None, "pending"])
def test_figures_that_need_labels_are_absent_without_them(table, target):
    result = fairveil.audit(table.assign(pending=np.nan), **COLUMNS, score="score", target=target)
    for frame in (result.results, result.groups):
        names = frame.select_dtypes("float").dropna(axis=1, how="all").columns
        assert names.str.match("positive_rate|dp_gap|selection_rate_ratio|gap_").all()
    assert result.results["dp_gap[sex]"][0] == pytest.approx(compute_gap(table, "sex"))


@pytest.mark.parametrize(
    ("values", "arguments", "expected"),
    [
        ([True, False, False, False], {}, 0.25),
        (["no"] * 4, {}, 0),
        ([1, 0, 0, 0], {"positive": 0}, 0.75),
        (["Grant", "deny", "deny", "deny"], {"positive": "grant"}, 0.25),
        (["grant", "refer", "deny", "deny"], {"positive": ["grant", "refer"]}, 0.5),
        ([7, 8, 9, 1], {"prediction": "decision >= 7"}, 0.75),
    ],
)
def test_positive_decision_is_found_without_a_target(values, arguments, expected):
    table = pd.DataFrame({"sex": list("FMFM"), "decision": values}, index=[0, 0, 1, 1])
    result = fairveil.audit(table, sensitive="sex", **{"prediction": "decision"} | arguments)
    assert result.results["positive_rate"][0] == expected


def test_selection_rate_takes_the_top_scores_and_no_tied_row():
    table = pd.DataFrame(
        {"sex": ["F", "M"] * 500, "score": np.random.default_rng(0).permutation(1000)}
    )
    for rate in (0.1, 0.7):
        result = fairveil.audit(table, sensitive="sex", score="score", selection_rate=rate)
        expected = table["score"].ge(round(1000 * (1 - rate))).groupby(table["sex"]).mean()
        assert list(result.groups["positive_rate"]) == list(expected)
    table["score"] //= 100
    result = fairveil.audit(table, sensitive="sex", score="score", selection_rate=0.25)
    assert re.search("selects 20.0% .* 100 rows tie at 7", result.findings[0])


def test_bad_periods_are_named_and_hide_no_other(table):
    table.loc[table["date"] == "2026-02", "sex"] = "F"
    table.loc[table["date"] == "2026-03", "approved"] = 0
    arguments = {"sensitive": "sex", "prediction": "approved", "period": "date", "min_ratio": 0.8}
    result = fairveil.audit(table, **arguments, out="out")
    verdicts = ["holds", "holds", "undefined", "undefined", "holds", "holds", "violated"]
    assert list(result.bounds["verdict"])[1:] == verdicts[1:]
    text = " ".join(result.findings)
    assert "In period '2026-02', 'sex' has only one group, 'F'" in text
    assert "In period '2026-03', there are no positive decisions" in text
    early = table[table["date"].isin(["2026-01", "2026-03"])]
    early = pd.concat([early, table[table["date"] == "2026-02"][:50]])
    assert not fairveil.audit(early, **arguments).is_violated


def test_absent_group_raises_no_alarm_for_the_others(table):
    table = table[(table["race"] != "a") | (table["date"] != "2026-01")]
    result = fairveil.audit(
        table, sensitive="race", prediction="approved", period="date", max_gap=0.2
    )
    assert set(result.bounds["verdict"]) == {"holds"}
    assert "In period '2026-01', there are no rows of 'a'" in result.findings[-1]


@pytest.mark.parametrize("is_hidden", [False, True])
def test_merged_values_are_reported_apart(table, is_hidden):
    if is_hidden:
        table["approved"] = table["score"] > table["race"].map({"a": 0.5, "b": 0.3, "<i>c": 0.7})
    groups = {"a": "a", "other": "*"}
    result = fairveil.audit(table, sensitive="race", prediction="approved", groups=groups)
    rates = result.unmerged_groups.set_index("group")["positive_rate"]
    assert rates.to_dict() == pytest.approx(table.groupby("race")["approved"].mean().to_dict())
    assert result.results["dp_gap"][0] < 0.02
    assert ("Merging hides a wider gap" in result.findings[-1]) == is_hidden


@pytest.mark.parametrize("key", ["weight", "weight>=1"])
def test_bound_on_a_threshold_is_keyed_by_its_column_or_its_text(table, key):
    result = invoke_audit(f"{OPTIONS} --sensitive weight>=1 --max-gap {key}=0.1")
    assert result.output.startswith("Bound dp_gap[weight >= 1] ≤ 0.1: it holds")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"max_gap": {"age": 0.1}}, "'age', which is not a sensitive attribute"),
        ({"max_gap": {"sex": 0.1, "SEX": 0.2}}, "are on one attribute"),
        ({"max_gap": 5}, "--max-gap: should be less than or equal to 1"),
        ({"max_gap": 0}, "--max-gap: should be greater than 0"),
        ({"min_ratio": {}}, "--min-ratio"),
        ({"fairness": "equal"}, "--fairness: should be 'parity'"),
        ({"fairness": "odds", "max_gap": 0.1}, "Name those in --target"),
        ({"selection_rate": 0.1}, "--selection-rate derives the decisions from --score"),
        ({"period": "data"}, "--period: no column 'data'. Did you mean 'date'"),
        ({"prediction": "sex"}, "set --positive to one of the decisions"),
        ({"prediction": "race", "positive": "a"}, "must have two decisions"),
        ({"prediction": "score > 0.5", "positive": 0}, "has no effect on a threshold"),
        ({"groups": {"x": "F × a", "y": "*"}, "max_gap": {"sex": 0.1}}, "cannot be bounded apart"),
        ({"table": [1, 2]}, "must be a DataFrame or a path"),
        ({"table": pd.DataFrame()}, "has no rows"),
        ({"table": "absent.csv"}, "no such file"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(table, tmp_path, arguments, expected):
    with pytest.raises(fairveil.StudyError, match=expected):
        fairveil.audit(**{"table": table, "out": "out"} | COLUMNS | arguments)
    assert not (tmp_path / "out").exists()


def test_overwriting_leaves_no_table_of_the_earlier_audit(table, tmp_path):
    fairveil.audit(table, **COLUMNS, period="date", max_gap=0.1, out="out")
    with pytest.raises(fairveil.StudyError, match="--overwrite"):
        fairveil.audit(table, **COLUMNS, out="out")
    fairveil.audit(table, **COLUMNS, out="out", overwrite=True)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"results.csv", "groups.csv", "report.html"}


def test_audit_is_logged_as_one_mlflow_run(table, tmp_path):
    assert invoke_audit(f"{OPTIONS} --period date --max-gap sex=0.1 --mlflow loans").exit_code == 3
    client, run, others = get_mlflow_runs(tmp_path)
    assert (run.info.status, others, run.data.params["period"]) == ("FINISHED", [], "date")
    assert (run.data.tags["violated"], run.data.tags["verdict/dp_gap/sex"]) == ("true", "violated")
    assert run.data.metrics["dp_gap/sex"] == pytest.approx(compute_gap(table, "sex"))
    history = client.get_metric_history(run.info.run_id, "period/dp_gap/sex")
    expected = dict(enumerate(pd.read_csv("out/periods.csv")["dp_gap[sex]"]))
    assert {metric.step: metric.value for metric in history} == pytest.approx(expected)
    fairveil.audit(table, **COLUMNS, mlflow="python")
    _, run, _ = get_mlflow_runs(tmp_path, "python")
    assert "report.html" in [file.path for file in client.list_artifacts(run.info.run_id)]
    client.delete_experiment(run.info.experiment_id)
    with pytest.raises(fairveil.StudyError, match=r"has been deleted.*--mlflow"):
        fairveil.audit(table, **COLUMNS, mlflow="python", out="kept")
    assert (tmp_path / "kept/report.html").exists()


def test_audit_imports_no_training_or_tracking_library(table, tmp_path):
    script = f"""
import sys, fairveil
from fairveil.runner.cli.main import app
fairveil.audit("decisions.csv", **{COLUMNS!r})
code = app({f"audit {OPTIONS} --period date --max-gap 0.1".split()!r}, standalone_mode=False)
print(code, {{"mlflow", "ray", "torch", "sklearn"}} & set(sys.modules))
"""
    assert run_python(tmp_path, script).endswith("3 set()\n")
