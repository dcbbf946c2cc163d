"""`fairveil init` and `fairveil check`, for a target with several classes and for an amount."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.runner.config.study import create_study, load_study
from tests.support.commands import invoke_fairveil
from tests.support.graded_tables import generate_workers

WORKERS = generate_workers()
INPUTS = WORKERS[["skill", "sector", "sex"]]


@pytest.fixture
def draft(tmp_path):
    def draft_data(table, *arguments):
        table.to_csv(tmp_path / "table.csv", index=False)
        invoke_fairveil("init", tmp_path / "table.csv", *arguments, "--out", tmp_path / "s.yaml")
        return load_study(tmp_path / "s.yaml").configurations[0].data

    return draft_data


@pytest.mark.parametrize(
    ("target", "arguments", "task"),
    [
        (WORKERS["grade"], [], "multiclass"),
        (WORKERS["wage"], [], "regression"),
        (WORKERS["wage"].map("${:,.2f}".format), [], "regression"),
        (WORKERS["wage"].where(WORKERS["wage"] > 50_000, 0), [], "regression"),
        (WORKERS["weight"], [], "multiclass"),
        (np.random.default_rng(0).poisson(2, len(WORKERS)), [], "regression"),
        (WORKERS["weight"], ["--task", "regression"], "regression"),
        (WORKERS["weight"], ["data.task=regression"], "regression"),
        (WORKERS["grade"], ["data.positive=top"], "binary"),
        (WORKERS["wage"], ["data.target=outcome > 20000"], "binary"),
    ],
)
def test_init_proposes_the_task(draft, target, arguments, task):
    data = draft(INPUTS.assign(outcome=target, is_new=WORKERS.index % 2), *arguments)
    assert (data.target.split()[0], data.task, data.drop) == ("outcome", task, ())


@pytest.mark.parametrize(
    ("columns", "arguments", "target"),
    [
        (["is_new", "wage"], [], "wage"),
        (["wage", "is_new"], [], "is_new"),
        (["wage", "is_new"], ["--task", "regression"], "wage"),
        (["grade", "wage"], ["--task", "multiclass"], "grade"),
        (["wage", "predicted_wage"], [], "wage"),
        (["wage", "outcome_date", "loan_id"], [], "wage"),
    ],
)
def test_init_guesses_the_target_by_its_name_and_position(draft, columns, arguments, target):
    dates = pd.date_range("2020-01-01", periods=len(WORKERS))
    others = WORKERS.assign(is_new=WORKERS.index % 2, outcome_date=dates, loan_id=WORKERS.index)
    assert draft(INPUTS.join(others[columns]), *arguments).target == target


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (np.where(WORKERS["skill"] > 0, "yes", "no"), r"two labels, but has 3.*data\.task"),
        (WORKERS["grade"], "class 'yse' .* typing error"),
        (WORKERS["wage"], "finite number.*row 7 has 'yse'"),
    ],
)
def test_init_refuses_a_typing_error_in_the_target(draft, target, message):
    table = INPUTS.assign(outcome=target).astype({"outcome": object})
    table.loc[5, "outcome"] = "yse"
    with pytest.raises(UserError, match=message):
        draft(table)


def test_init_drops_the_columns_that_leak_a_class(draft):
    table = INPUTS.assign(
        points=WORKERS["wage"] / 100,
        has_passed=WORKERS["grade"].isin(["good", "top"]),
        appeal=WORKERS["skill"].abs().where(WORKERS["grade"] == "fair"),
        grade=WORKERS["grade"],
    )
    assert draft(table).drop == ("points", "has_passed", "appeal")


def test_init_drops_the_columns_that_leak_an_amount(draft, tmp_path):
    wage, noise = WORKERS["wage"], np.random.default_rng(1).normal(0, 0.1, len(WORKERS))
    table = INPUTS.assign(
        tax=(wage**1.2 / 100).round(),
        bracket=WORKERS["grade"],
        bonus=WORKERS["skill"].abs().where(wage > 30_000),
        last_year=wage * np.exp(noise),
        wage=wage,
    )
    assert draft(table).drop == ("tax", "bracket", "bonus")
    assert "'last_year': it alone predicts" in (tmp_path / "s.yaml").read_text()


def test_check_describes_classes(draft, tmp_path):
    draft(INPUTS.join(WORKERS["grade"]))
    arguments = "check", tmp_path / "s.yaml"
    output = " ".join(invoke_fairveil(*arguments).split())
    assert "'grade' has 4 classes: 'fair', 'good', 'low', 'top'" in output
    assert len(re.findall(r"top: \d+\.\d%", output)) == 2
    assert "Expect very roughly" in output
    with pytest.raises(UserError, match=r"min_ratio.* several classes"):
        invoke_fairveil(*arguments, "method.min_ratio=0.8")


def test_check_describes_an_amount_and_its_outliers(draft, tmp_path):
    draft(INPUTS.assign(wage=WORKERS["wage"].where(WORKERS.index % 200 > 0, 1e9)))
    output = invoke_fairveil("check", tmp_path / "s.yaml")
    assert "'wage' is an amount" in output
    assert re.search(r"[1-6] training row\(s\) lie outside that range", output)
    assert "Expect very roughly" in output


def test_check_refuses_resplit_with_a_time_column_as_run_does(draft, tmp_path):
    draft(INPUTS.assign(year=2000 + WORKERS.index % 20, grade=WORKERS["grade"]))
    with pytest.raises(UserError, match="fixes the split"):
        invoke_fairveil("check", tmp_path / "s.yaml", "data.time_column=year", "resplit=true")


@pytest.mark.parametrize(
    ("data", "grid", "threshold"),
    [({"task": None}, {}, 0.5), ({}, {"data.task": ["multiclass"]}, "auto")],
)
def test_existing_predictions_get_the_threshold_of_the_resolved_task(data, grid, threshold):
    data = {"path": "t.csv", "target": "y", "sensitive": "sex", "baseline_prediction": "p"} | data
    raw = {"name": "study", "data": data, "method": {"kind": "logistic"}, "grid": [grid]}
    existing = create_study(raw, {}, Path.cwd()).configurations[-1].method
    assert (existing.kind, existing.settings["threshold"]) == ("existing", threshold)
