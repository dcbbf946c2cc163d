"""The walk-through in docs/your-model.md."""

import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.support.commands import run_python
from tests.support.pages import read_blocks, read_commands
from tests.support.populations import generate_population


@pytest.mark.slow
def test_wrapped_pipeline_is_deployed_and_its_audit_fails_once_the_population_drifts(tmp_path):
    generate_population(20_000).to_csv(tmp_path / "loans.csv", index=False)
    month = generate_population(6000, seed=1).drop(columns="repaid")
    drifted = month.assign(income=month["income"] - 0.6 * (month["sex"] == "F"))
    command, _ = read_commands("your-model.md")
    for applications, expected in [(month, 0), (drifted, 3)]:
        applications.to_csv(tmp_path / "applications.csv", index=False)
        shutil.rmtree(tmp_path / "fair-model", ignore_errors=True)
        run_python(tmp_path, "\n".join(read_blocks("your-model.md", "python")))
        arguments = [sys.executable, "-m", "fairveil", *command]
        result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == expected, result.stdout + result.stderr
    verdicts = pd.read_csv(tmp_path / "audit/bounds.csv").set_index("metric")["verdict"]
    assert verdicts["dp_gap[sex]"] == "violated" != verdicts["dp_gap[race]"]
