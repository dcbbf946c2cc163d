"""The walk-through of docs/parties.md, encrypted audits, and files that do not belong together."""

import re
import shlex
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import fairveil
from fairveil.core.errors import UserError
from fairveil.runner.config.study import load_study
from fairveil.tasks.multiparty.index_files import read_index
from fairveil.tasks.multiparty.key_files import read_public_bundle
from fairveil.tasks.splits.identifiers import normalize_identifiers
from tests.support.commands import (
    ROOT,
    find_free_port,
    get_mlflow_runs,
    invoke_fairveil,
    read_unwrapped,
    run_fairveil,
    run_server,
)
from tests.support.parties import write_split_tables
from tests.support.planning import plan_groups

ADDRESS = f"127.0.0.1:{find_free_port()}"
PAGE = (ROOT / "docs/parties.md").read_text().replace("employer.example.org:7443", ADDRESS)
COMMANDS = [
    shlex.split(line)[1:]
    for block in re.findall(r"^```sh\n(.*?)^```", PAGE, re.S | re.M)
    for line in block.splitlines()
]
ENCRYPT = "encrypt keys/public.key"
LOCAL_AUDIT = "audit employer.audit hr.rows --key keys/secret.key --out local-audit"


def invoke(directory, command):
    with chdir(directory):
        return invoke_fairveil(*(command.split() if isinstance(command, str) else command))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("split")
    for name, text in re.findall(r"^```yaml\n# (\S+)\n(.*?)^```", PAGE, re.S | re.M):
        (directory / name).write_text(text)
    return directory


@pytest.fixture(scope="module")
def table(directory):
    """The truth, after the first three steps and the encryption of the decisions to audit."""
    table = write_split_tables(directory)
    outputs = [invoke(directory, command) for command in COMMANDS[:3]]
    invoke(directory, COMMANDS[8])
    assert "4,800 of the 4,800 people in hr.csv are among the index's 6,000" in outputs[2]
    return table


@pytest.mark.slow
def test_walk_through_meets_the_bound_and_reports_the_held_out_rows(
    directory, table, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with run_server(directory, *COMMANDS[3]) as log:
        first = run_fairveil(directory, *COMMANDS[4])
    assert (first.returncode, "scoring.request" in first.stdout) == (0, True), first.stderr
    assert re.findall(r"Spent: ε = (\S+) of 8", "".join(log))[::2] == ["0", "4.18"]
    assert list(pd.read_csv(directory / "out/results.csv")["status"]) == ["waiting"]
    table.drop(columns="group")[:3000].to_csv(directory / "part.csv", index=False)
    with pytest.raises(UserError, match=r"part\.csv lacks .* whom the index holds out"):
        invoke(directory, [word.replace("employer.csv", "part.csv") for word in COMMANDS[5]])
    invoke(directory, COMMANDS[5])
    with run_server(directory, *COMMANDS[6]) as log:
        second = run_fairveil(directory, *COMMANDS[7])
    assert second.returncode == 0, second.stderr
    assert re.findall(r"Spent: ε = (\S+) of 8", "".join(log)) == ["4.18"] * 4
    with run_server(directory, *COMMANDS[9]) as log:
        audits = [invoke(directory, [*COMMANDS[10], "--overwrite"]) for _ in range(2)]
    assert audits[0] == audits[1]
    assert "ε = 4.18 at" in " ".join(audits[0].split())
    assert re.findall(r"Spent: ε = (\S+) of 8", "".join(log))[2:] == ["6.28"] * 3
    report = (directory / "out/report.html").read_text()
    assert "repeated requests included, has ε = 4.18 at" in report
    assert "holds all its replies to ε = 8 in total" in report
    assert not any(
        (directory / "out" / name).exists() for name in ("scoring.request", ".unfinished")
    )
    _, parent, (_,) = get_mlflow_runs(directory, "study")
    assert parent.data.metrics["total_key_holder_epsilon"] == pytest.approx(4.18, abs=0.01)

    results = pd.read_csv(directory / "out/results.csv")
    result = results.iloc[0]
    index = read_index(
        directory / "people.index", read_public_bundle(directory / "keys/public.key")
    )
    test = table.iloc[index.find_rows(normalize_identifiers(table["id"], ""))[-1800:]]
    outputs = fairveil.predict(directory / "out" / result["model"], test)
    predictions, auc = outputs["prediction"], roc_auc_score(test["approved"], outputs["score"])
    assert result["auc"] == pytest.approx(auc, abs=0.04)
    gap = np.ptp(predictions.eq("yes").groupby(test["group"]).mean())
    assert result["accuracy"] == pytest.approx((predictions == test["approved"]).mean(), abs=0.01)
    assert result["dp_gap"] == pytest.approx(gap, abs=0.02)
    assert (result["accuracy"] > 0.6, result["validation_dp_gap"] <= 0.1) == (True, True)
    assert np.isnan(result["lost_starts"])
    card = read_unwrapped(directory / "out" / result["model"] / "model-card.txt")
    assert "repeated requests included, has ε = 4.18 at" in card
    assert "holds all its replies to ε = 8 in total" in card


def test_local_audit_is_noised_and_each_run_is_charged(directory, table):
    stdout = invoke(directory, LOCAL_AUDIT)
    assert "ε = 8 at" in stdout
    groups = pd.read_csv(directory / "local-audit/groups.csv")
    expected = table["old_score"].gt(0.5).groupby(table["group"]).mean()
    errors = abs(groups["positive_rate"] - expected.to_numpy())
    assert 1e-7 < errors.max() < 0.003
    again = [*LOCAL_AUDIT.split(), "--overwrite"]
    assert "ε = 12.3 at" in invoke(directory, again)
    invoke(directory, [*again, "--key-holder-epsilon", "none"])
    assert "No ε holds for this directory" in invoke(directory, again)


def test_audit_refuses_a_group_that_is_mostly_noise(directory, table):
    is_kept = table["group"].eq("A") | table.index.isin(table.index[table["group"].eq("B")][:1])
    table.loc[is_kept, ["id", "group"]].to_csv(directory / "one.csv", index=False)
    invoke(directory, f"{ENCRYPT} one.csv --id id --index people.index --out one.rows")
    with pytest.raises(UserError, match=r"too small to measure.* group 'B'"):
        invoke(directory, "audit employer.audit one.rows --key keys/secret.key --out one")


def test_exact_audit_of_two_owners_equals_the_plaintext_figures(directory, table):
    north, south = table[:1000].dropna(subset="group"), table[1000:]
    north.to_csv(directory / "north.csv", index=False)
    south.drop(columns="group").to_csv(directory / "south.csv", index=False)
    invoke(directory, f"{ENCRYPT} north.csv --score old_score --out north.audit")
    invoke(
        directory,
        f"{ENCRYPT} south.csv --score old_score --id id --index-out s.index --out south.audit",
    )
    invoke(directory, f"{ENCRYPT} hr.csv --id id --index s.index --out south.groups")
    files = "north.audit south.audit south.groups"
    invoke(directory, f"audit {files} --key keys/secret.key --key-holder-epsilon none --out exact")
    results = pd.read_csv(directory / "exact/results.csv")
    assert list(results["configuration"]) == ["all owners", "north.audit", "south.audit"]
    for result, rows in zip(
        results.itertuples(), [pd.concat([north, south]), north, south], strict=True
    ):
        y = rows["approved"] == "yes"
        decisions = rows["old_score"] > 0.5
        is_known = rows["group"].notna()
        gap = demographic_parity_difference(
            y[is_known], decisions[is_known], sensitive_features=rows["group"][is_known]
        )
        assert (result.accuracy, result.dp_gap) == pytest.approx(((y == decisions).mean(), gap))
        assert result.auc == pytest.approx(roc_auc_score(y, rows["old_score"]), abs=0.005)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("employer.rows", "employer.rows has no groups"),
        ("hr.rows", "hr.rows holds the groups of an index, but no other file"),
        ("other.rows, hr.rows", "other.rows has no groups.* not with an earlier one"),
        ("employer.rows, hr.rows, again.rows", "groups of the same index"),
        ("employer.rows, people.index", "is an index.* attribute owner alone"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(directory, table, files, expected):
    if not (directory / "other.rows").exists():
        invoke(
            directory, f"{ENCRYPT} employer.csv --id id --index-out other.index --out other.rows"
        )
        invoke(directory, f"{ENCRYPT} hr.csv --id id --index people.index --out again.rows")
    data = f"data: {{encrypted: [{files}], secret_key: keys/secret.key}}"
    (directory / "local.yaml").write_text(f"{data}\nmethod: {{kind: encrypted}}")
    with chdir(directory), pytest.raises(UserError, match=expected):
        plan_groups(load_study(directory / "local.yaml"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda ids: ids.mask(ids.index == 7, "3.0"), "repeat an identifier.* '00003' and '3.0'"),
        (lambda ids: ids.mask(ids.index == 7, "1.23E+15"), "rounded as a number"),
        (lambda ids: ids.mask(ids.index == 7), "is empty in 1 row"),
        (lambda ids: ids.where(ids.index < 10, "x" + ids), "only 10 of .* too small to measure"),
    ],
)
def test_invalid_identifiers_are_refused(directory, table, change, expected):
    table.assign(id=change(table["id"]), group="A").to_csv(directory / "bad.csv", index=False)
    with pytest.raises(UserError, match=expected):
        invoke(directory, f"{ENCRYPT} bad.csv --id id --index people.index --out bad.rows")
    assert not (directory / "bad.rows").exists()


def test_one_score_outside_the_probabilities_does_not_change_the_files_header(directory, table):
    scores = [1.01, *table["old_score"][1:]]
    table.assign(old_score=scores).to_csv(directory / "bad.csv", index=False)
    with pytest.raises(UserError, match=r"outside \[0, 1\] in only 1 row"):
        invoke(directory, f"{ENCRYPT} bad.csv --score old_score --threshold 0.5 --out bad.audit")


def test_index_of_another_key_is_refused(directory, table):
    invoke(directory, "keys schema.yaml --out second")
    with pytest.raises(UserError, match=r"people\.index was made for another key"):
        invoke(directory, "encrypt second/public.key hr.csv --id id --index people.index --out x")


def test_long_identifiers_keep_every_digit(directory, table):
    long = table[:300].assign(id=[str(10**19 + number) for number in range(300)])
    long.to_csv(directory / "long.csv", index=False)
    long[::2].to_csv(directory / "half.csv", index=False)
    invoke(
        directory, f"{ENCRYPT} long.csv --score old_score --id id --index-out l.index --out l.audit"
    )
    assert "150 of the 150" in invoke(
        directory, f"{ENCRYPT} half.csv --id id --index l.index --out l.groups"
    )


@given(st.lists(st.integers(0, 10**15), min_size=1, max_size=20, unique=True))
def test_spreadsheet_spellings_match_and_different_numbers_do_not(numbers):
    for template in ["{:07d}", "{}.0", " {} ", "{:,}", "{},00", "'{}"]:
        cells = pd.Series([template.format(number) for number in numbers])
        assert list(normalize_identifiers(cells, "t")) == list(map(str, numbers))
