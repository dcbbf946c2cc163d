"""The notebook in examples/."""

import nbclient
import nbformat

from tests.support.commands import ROOT

ASSERTIONS = """
assert set(before.verdicts.values()) == {"violated"}
assert fair.meets_bounds_ and not after.is_violated
assert comparison.loc["after", "dp_gap[sex]"] <= 0.05
assert comparison.loc["after", "accuracy"] > 0.75
"""


def test_notebook_is_stored_without_outputs_and_bounds_both_gaps(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples/fair-model.ipynb", as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTIONS))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert (tmp_path / "results/audit-after/report.html").exists()
