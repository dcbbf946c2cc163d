"""Audits of predicted classes and amounts, against scikit-learn, fairlearn and SciPy."""

import re
from itertools import combinations

import mlflow
import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference, true_positive_rate_difference
from scipy.stats import ks_2samp
from sklearn import metrics
from typer.testing import CliRunner

import fairveil
from fairveil.core.errors import UserError
from fairveil.runner.cli.main import app
from tests.support.commands import invoke_fairveil
from tests.support.graded_tables import GRADES, generate_workers

WORKERS = generate_workers()
CLASSES = {"prediction": "predicted_grade", "target": "grade"}
AMOUNTS = {"prediction": "predicted_wage", "target": "wage"}


def audit(table=WORKERS, sensitive="sex", **options):
    return fairveil.audit(table, sensitive=sensitive, **options)


def hide_outcomes(table):
    """Return `table` with the outcomes of its last month, and of every fifth row, pending."""
    is_known = (table["month"] != "2026-03") & (table.index % 5 > 0)
    return table.assign(grade=table["grade"].where(is_known), wage=table["wage"].where(is_known))


def compute_class_gap(difference, table, sensitive, weights=None):
    return max(
        difference(
            table["grade"] == grade,
            table["predicted_grade"] == grade,
            sensitive_features=table[sensitive],
            sample_weight=None if weights is None else table[weights],
        )
        for grade in GRADES
    )


def compute_ks_distance(table, sensitive):
    samples = [values for _, values in table.groupby(sensitive)["predicted_wage"]]
    return max(ks_2samp(*pair, method="asymp").statistic for pair in combinations(samples, 2))


@pytest.mark.parametrize("weights", [None, "weight"])
def test_figures_of_classes_equal_the_oracles(weights):
    table, rng = hide_outcomes(WORKERS), np.random.default_rng(0)
    scores = rng.dirichlet(np.ones(4), len(table)) + (table[["predicted_grade"]].values == GRADES)
    table[[f"p_{grade}" for grade in GRADES]] = scores / 2
    bounds = {"max_gap": {"region": 0.5}, "fairness": "opportunity"}
    result = audit(table, ["sex", "region"], **CLASSES, **bounds, score="p", sample_weight=weights)
    known = table.dropna()
    pair, weighting = (
        (known["grade"], known["predicted_grade"]),
        {"sample_weight": known.get(weights)},
    )
    expected = {
        "accuracy": metrics.accuracy_score(*pair, **weighting),
        "balanced_accuracy": metrics.balanced_accuracy_score(*pair, **weighting),
        "auc": np.mean(
            [metrics.roc_auc_score(pair[0] == g, known[f"p_{g}"], **weighting) for g in GRADES]
        ),
        "dp_gap[sex]": compute_class_gap(demographic_parity_difference, table, "sex", weights),
        "tpr_gap[region]": compute_class_gap(
            true_positive_rate_difference, known, "region", weights
        ),
    }
    assert result.results.loc[0, list(expected)].to_dict() == pytest.approx(expected)
    assert result.bounds["value"].tolist() == pytest.approx([expected["tpr_gap[region]"]])


@pytest.mark.parametrize("weights", [None, "weight"])
def test_figures_of_amounts_equal_the_oracles(weights):
    table = hide_outcomes(WORKERS)
    table.loc[table.dropna().index[:2], ["wage", "predicted_wage"]] = [[-4e6, 10], [5, 9e6]]
    limits = {"sex": 0.1, "region": 0.5}
    result = audit(table, ["sex", "region"], **AMOUNTS, max_gap=limits, sample_weight=weights)
    table = table.loc[table.index.repeat(table[weights] if weights else 1)]
    known = table.dropna()
    pair = known["wage"], known["predicted_wage"]
    expected = {
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
        "r2": metrics.r2_score(*pair),
        "dp_gap": compute_ks_distance(table, ["sex", "region"]),
        "dp_gap[sex]": compute_ks_distance(table, "sex"),
        "dp_gap[region]": compute_ks_distance(table, "region"),
        "mean_gap[sex]": np.ptp(table.groupby("sex")["predicted_wage"].mean()),
    }
    assert result.results.loc[0, list(expected)].to_dict() == pytest.approx(expected)
    assert result.bounds["value"].tolist() == pytest.approx(
        [expected["dp_gap[sex]"], expected["dp_gap[region]"]]
    )
    assert result.verdicts == {"dp_gap[sex]": "violated", "dp_gap[region]": "holds"}
    group = result.groups.set_index("group").loc["F × east"]
    members = table.query("sex == 'F' and region == 'east'")
    assert group["mean_prediction"] == pytest.approx(members["predicted_wage"].mean())
    assert group["mean_error"] == pytest.approx(
        (members["predicted_wage"] - members["wage"]).mean()
    )


@pytest.mark.parametrize("columns", [CLASSES, AMOUNTS])
def test_periods_are_measured_apart_and_a_violation_exits_with_3(columns, tmp_path):
    hide_outcomes(WORKERS).to_csv(tmp_path / "t.csv", index=False)
    options = [f"--{name}={column}" for name, column in columns.items()]
    options += ["--sensitive=sex", "--period=month", "--max-gap=0.05", f"--out={tmp_path}"]
    result = CliRunner().invoke(app, ["audit", str(tmp_path / "t.csv"), *options])
    assert result.exit_code == 3, result.exception
    expected = [
        compute_ks_distance(rows, "sex")
        if columns is AMOUNTS
        else compute_class_gap(demographic_parity_difference, rows, "sex")
        for _, rows in WORKERS.groupby("month")
    ]
    periods = pd.read_csv(tmp_path / "periods.csv")
    assert periods["dp_gap"].tolist() == pytest.approx(expected)
    main = periods["rmse" if columns is AMOUNTS else "accuracy"]
    assert main.isna().tolist() == [False, False, True]
    assert "In period '2026-03', no outcome is known" in result.output


@pytest.mark.parametrize("columns", [CLASSES, AMOUNTS])
def test_gaps_need_no_target(columns, tmp_path):
    result = audit(prediction=columns["prediction"], out=tmp_path)
    figures, expected = result.results.iloc[0], audit(**columns).results.iloc[0]
    assert figures["dp_gap"] == pytest.approx(expected["dp_gap"])
    assert figures.filter(regex="^(accuracy|rmse|mae|r2|tpr_gap)").isna().all()
    assert "nan" not in " ".join(result.findings).split()


@pytest.mark.parametrize("columns", [CLASSES, AMOUNTS])
def test_merged_groups_are_also_measured_apart(columns):
    table = WORKERS.assign(team=WORKERS["sex"] + WORKERS["sector"].eq("farm").map(int).map(str))
    result = audit(table, "team", **columns, groups={"a": ["F0", "M0"], "b": ["F1", "M1"]})
    assert len(result.unmerged_groups) == 4
    assert any("Merging hides a wider gap" in line for line in result.findings)


@pytest.mark.parametrize(
    ("columns", "headline", "sentence"),
    [
        (CLASSES, "how often “(top|low)” is predicted", r"It predicts “\w+” for [\d.]+% of"),
        (AMOUNTS, r"how often the prediction is over [\d,]+", r"“F” \([\d,]+ under its true mean"),
    ],
)
def test_the_report_and_mlflow_say_which_groups_differ(
    columns, headline, sentence, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    result = audit(**columns, period="month", max_gap=0.05, out="out", mlflow="audits")
    first_screen = (tmp_path / "out/report.html").read_text().partition("<figure")[0]
    assert re.search(f"widest clear difference is between .*, in {headline}", first_screen)
    assert re.search(sentence, first_screen)
    assert "positive" not in " ".join(result.findings)
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("audits").experiment_id])
    assert run.data.metrics["dp_gap"] == pytest.approx(result.results.loc[0, "dp_gap"])
    assert run.data.tags["violated"] == "true"


@pytest.mark.parametrize(("task", "value"), [("multiclass", "top"), ("regression", 7.5)])
def test_a_constant_model_is_reported(task, value):
    target = "grade" if task == "multiclass" else "wage"
    table = hide_outcomes(WORKERS).assign(constant=value)
    result = audit(table, prediction="constant", target=target, task=task)
    assert "Every row gets the same prediction." in result.findings
    assert result.results.loc[0, "dp_gap"] == 0


def test_r2_is_undefined_for_amounts_that_do_not_vary():
    table = WORKERS.assign(wage=WORKERS["wage"].where(WORKERS["sex"] == "M", 100))
    assert audit(table, **AMOUNTS).groups["r2"].isna().tolist() == [True, False]


@pytest.mark.parametrize(("pattern", "marks"), [("${:,.2f}", ",."), ("{:,.2f} €", ".,")])
def test_formatted_amounts_are_read_as_numbers(pattern, marks, tmp_path):
    amounts = WORKERS[list(AMOUNTS.values())]
    texts = amounts.map(lambda amount: pattern.format(amount).translate(str.maketrans(",.", marks)))
    texts.join(WORKERS["sex"]).to_csv(tmp_path / "t.csv", sep=";", index=False)
    expected = audit(**AMOUNTS).results
    pd.testing.assert_frame_equal(audit(tmp_path / "t.csv", **AMOUNTS).results, expected)


def test_classes_are_compared_without_their_letter_case():
    table = WORKERS.assign(predicted_grade=WORKERS["predicted_grade"].str.upper())
    assert audit(table, **CLASSES).results.equals(audit(**CLASSES).results)


IS_HIGH = np.where(WORKERS["skill"] > 0, "yes", "no")
TABLE_WITH_ERRORS = WORKERS.assign(
    is_high=IS_HIGH,
    mistyped=np.where(WORKERS.index == 5, "yse", IS_HIGH),
    mistyped_grade=WORKERS["grade"].mask(WORKERS.index == 5, "goood"),
    probability=WORKERS["skill"].rank(pct=True),
    infinite=WORKERS["wage"].mask(WORKERS.index == 5, np.inf),
    empty=np.nan,
    incomplete=WORKERS["grade"].mask(WORKERS.index == 5),
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": "is_high", "target": "mistyped"}, "two labels.*'yse'.*--task multiclass"),
        ({"prediction": "mistyped", "target": "is_high"}, "'yse'.*--task multiclass"),
        ({"prediction": "mistyped"}, "two decisions.*--task multiclass"),
        ({"prediction": "weight"}, "--task multiclass or --task regression"),
        ({"prediction": "probability"}, "--score.*--task regression"),
        ({"prediction": "probability", "target": "is_high"}, "--task regression"),
        (CLASSES | {"target": "mistyped_grade"}, "'goood' occurs 1 time.*--task multiclass"),
        (CLASSES | {"prediction": "weight"}, "only --prediction has '1', '2', '3'"),
        (CLASSES | {"prediction": "incomplete"}, "empty in 1 row.*--drop-incomplete"),
        (CLASSES | {"prediction": "empty"}, "'empty' is empty in 1200 row"),
        (CLASSES | {"min_ratio": 0.8}, "--min-ratio .* several classes.*--max-gap"),
        (CLASSES | {"fairness": "odds"}, "--fairness odds .*parity or opportunity"),
        (CLASSES | {"task": "multiclass", "positive": "top"}, "--positive .* several classes"),
        (CLASSES | {"score": "probability"}, "--score .*probability_fair"),
        (AMOUNTS | {"task": "multiclass"}, "2 to 16 classes.*--task regression"),
        (AMOUNTS | {"task": "regression", "threshold": 0}, "--threshold .* amounts"),
        (AMOUNTS | {"task": "regression", "target": "wage > 9"}, "is a threshold"),
        (AMOUNTS | {"task": "binary"}, "two labels"),
        (AMOUNTS | {"fairness": "opportunity"}, "not defined for amounts"),
        (AMOUNTS | {"positive_is": "harmful"}, "--positive-is .* amounts"),
        (AMOUNTS | {"score": "probability"}, "--score names probabilities"),
        (AMOUNTS | {"target": "infinite"}, "must be a number from .*, but row 5 has 'inf'"),
        (CLASSES | {"task": "regression"}, "must be a number"),
        ({"task": "multiclass", "score": "probability"}, "Add --prediction"),
    ],
)
def test_invalid_input_names_its_cause(options, message):
    with pytest.raises(UserError, match=message):
        audit(TABLE_WITH_ERRORS, **options)


def test_a_rare_class_is_accepted_if_the_task_is_declared():
    result = audit(TABLE_WITH_ERRORS, **CLASSES | {"target": "mistyped_grade"}, task="multiclass")
    assert "recall[goood]" in result.groups


def test_a_positive_label_keeps_an_audit_of_several_labels_binary():
    assert "positive_rate" in audit(**CLASSES, positive="top").groups


def test_an_encrypted_audit_is_binary(tmp_path):
    with pytest.raises(UserError, match="two labels, so --task cannot be regression"):
        invoke_fairveil("audit", "a.rows", "--key=s.key", "--task=regression", "--out", tmp_path)


@pytest.mark.parametrize("is_file", [False, True])
def test_drop_incomplete_omits_a_row_that_lacks_a_class_score(is_file, tmp_path):
    table = WORKERS.assign(p_comment=None)  # it has the scores' prefix, but names no class
    scores = np.random.default_rng(0).dirichlet(np.ones(4), len(table))
    table[[f"p_{grade}" for grade in GRADES]] = scores
    table.loc[7, "p_top"] = np.nan
    table.to_csv(path := tmp_path / "t.csv", index=False)
    result = audit(path if is_file else table, **CLASSES, score="p", drop_incomplete=True)
    assert "1 incomplete rows are left out." in result.findings
    complete = table.drop(index=7)
    areas = [metrics.roc_auc_score(complete["grade"] == g, complete[f"p_{g}"]) for g in GRADES]
    assert result.results.loc[0, "auc"] == pytest.approx(np.mean(areas))
