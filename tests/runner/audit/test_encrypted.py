"""Bounds in an audit of encrypted decisions."""

import pandas as pd
import pytest
from typer.testing import CliRunner

from fairveil.core.errors import UserError
from fairveil.runner.cli.main import app
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support.commands import invoke_fairveil
from tests.support.parties import SCHEMA


def test_bounds_are_checked_with_the_noise_and_validated_before_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = generate_applicants(2000, seed=1)
    table["decision"] = table.index % 10 < table["group"].map({"A": 6, "B": 4})
    table.to_csv("t.csv", index=False)
    (tmp_path / "schema.yaml").write_text(SCHEMA)
    invoke_fairveil("keys", "schema.yaml", "--out", "keys")
    invoke_fairveil("encrypt", "keys/public.key", "t.csv", "--prediction=decision", "--out=t.audit")

    def run_audit(out, *options):
        arguments = ["audit", "t.audit", "--key=keys/secret.key", "--out", out, *options]
        exit_code = CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code
        return exit_code, pd.read_csv(f"{out}/bounds.csv").iloc[0]

    exit_code, exact = run_audit("exact", "--max-gap=group=0.1", "--key-holder-epsilon=none")
    rates = table.groupby("group")["decision"].mean()
    assert (exit_code, exact["value"]) == (3, pytest.approx(rates["A"] - rates["B"]))
    exit_code, noised = run_audit("noised", "--max-gap=0.22", "--key-holder-epsilon=0.1")
    assert (exit_code, noised["verdict"]) == (0, "inconclusive")
    assert noised["high"] - noised["low"] > 1.5 * (exact["high"] - exact["low"])
    for option, expected in [("--max-gap=age=0.1", "not a sensitive"), ("--period=x", "--period")]:
        with pytest.raises(UserError, match=expected):
            run_audit("refused", option)
        assert not (tmp_path / "refused").exists()
