"""`fairveil init` and `fairveil check`, on exported files."""

import re
import sys

import numpy as np
import pytest

from fairveil.core.errors import UserError
from fairveil.runner.config.study import load_study
from fairveil.runner.preflight.drafting import draft_study
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.splits.table import load_labeled_table
from tests.support.commands import ROOT, invoke_fairveil, run_fairveil
from tests.support.markers import requires_data

UNUSUAL_NAME = 'id: "x" # [/b]\x85 😀'


def make_export(rows=600):
    table = generate_applicants(rows).rename(columns={"group": "Sex", "approved": "Decision"})
    yes = table["Decision"] == "yes"
    table["Decision"] = np.where(yes, "granted", "refused: no")
    table["paid out"] = np.where(yes, table["income"] / 4, np.nan)
    table["letter"] = np.where(yes, "welcome", "regret")
    table["purpose"] = np.where(np.arange(rows) % 50, np.arange(rows) % 11, 999)
    table["notes"] = [f"called about case {n}" for n in range(rows)]
    table[UNUSUAL_NAME] = np.arange(rows) + 1000
    table.loc[3, "Sex"] = None
    return table


def test_init_then_check_on_a_european_export(tmp_path):
    text = make_export().to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "loans.csv").write_text("Loans 2024\n\n" + text, encoding="utf-8")
    assert run_fairveil(tmp_path, "init", "loans.csv", "--out", "a/s.yaml").returncode == 0
    data = load_study(tmp_path / "a/s.yaml").configurations[0].data
    assert (data.target, data.sensitive, data.drop_incomplete) == ("Decision", "Sex", True)
    assert data.positive == "granted"
    assert list(load_labeled_table(data).inputs) == [*generate_applicants(1).columns[:6], "purpose"]
    assert run_fairveil(tmp_path, "init", "loans.csv", "--out", "a/s.yaml").returncode == 2

    traced = [sys.executable, "-X", "importtime"]
    changes = ["data.drop=null"]
    result = run_fairveil(
        tmp_path, "check", "a/s.yaml", *changes, prefix=["env", "COLUMNS=200", *traced]
    )
    lines = {line.split()[0]: line for line in result.stdout.splitlines() if line.strip()}
    assert re.findall("'(.*)': it leaks the target", result.stdout) == ["paid out", "letter"]
    assert "identifier" in lines["id:"]
    assert "[/b]" in lines["id:"]
    assert "free text" in lines["notes"]
    assert re.findall("'(.*)': fairveil reads 999 as a code", result.stdout) == ["purpose"]
    assert f" {(make_export()['Sex'] == 'B').sum()} " in lines["B"]
    assert "18 trial(s)" in result.stdout
    assert " GB " in lines["Expect"]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"pandas", "torch", "sklearn", "ray", "mlflow"} == {"pandas"}


def test_init_asks_for_columns_that_it_cannot_guess(tmp_path):
    generate_applicants(300).drop(columns=["group", "age"]).to_parquet(
        table := tmp_path / "t.parquet"
    )
    with pytest.raises(UserError, match=r"data\.sensitive=COLUMN"):
        draft_study(table, tmp_path / "s.yaml", [])
    given = ["data.sensitive=[owns_home, debt_ratio > 0.3]", "data.target=income > 40000"]
    (tmp_path / "s.yaml").write_text(draft_study(table, tmp_path / "s.yaml", given))
    study = load_study(tmp_path / "s.yaml", [])
    labeled = load_labeled_table(study.configurations[0].data)
    assert (len(labeled.metadata.group_names), labeled.metadata.label_names[1]) == (
        4,
        "income > 40000",
    )


def init_table(tmp_path, table):
    table.to_csv(tmp_path / "table.csv", index=False)
    return invoke_fairveil("init", tmp_path / "table.csv", "--out", tmp_path / "study.yaml")


@pytest.mark.parametrize("name", ["disability", "IsMarried", "foreign_born"])
def test_init_never_guesses_a_protected_attribute_as_the_target(tmp_path, name):
    table = generate_applicants(600)[["income", "group"]].assign(**{name: ["Y", "N"] * 300})
    with pytest.raises(UserError, match="cannot tell the target"):
        init_table(tmp_path, table)


def test_init_prefers_a_named_target_of_several_labels_to_any_binary_column(tmp_path):
    table = generate_applicants(600).drop(columns="approved").rename(columns={"sector": "result"})
    assert re.search(r'target: "result".*\n +task: "multiclass"', init_table(tmp_path, table))


def test_init_does_not_guess_a_column_whose_second_value_is_a_typing_error(tmp_path):
    table = generate_applicants(600)[["income", "group"]].assign(channel=[2] + [1] * 599)
    with pytest.raises(UserError, match="cannot tell the target"):
        init_table(tmp_path, table)


def test_init_drops_coarser_and_finer_codes_of_the_group(tmp_path):
    table = generate_applicants(3000)
    table["group"] = (table["age"] // 10).clip(upper=6)
    table["generation"] = table["group"] // 2
    dropped = init_table(tmp_path, table).partition("drop:")[2].partition("# categorical")[0]
    assert re.findall(r'- "(\w+)" +# it nearly copies', dropped) == ["age", "generation"]


@requires_data("adult")
def test_forecast_follows_the_networks_size_and_the_adequacy_rule():
    minutes = [
        float(re.search(r"roughly (\d+) min", invoke_fairveil("check", ROOT / name))[1])
        for name in ("configs/adult-laftr.yaml", "configs/adult-laftr-paper.yaml")
    ]
    assert minutes[1] > 5 * minutes[0]
