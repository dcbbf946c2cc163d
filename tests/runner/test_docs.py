"""The examples of the Python API and of plug-ins, on an installation from a wheel."""

import re
import shutil
import subprocess
import sys
import venv

import pandas as pd
import pytest

import fairveil
from tests.support.commands import ROOT, run_python, write_loans
from tests.support.hosts import LIBRARIES
from tests.support.pages import read_blocks, read_commands, write_example_files

PIP = [sys.executable, "-m", "pip", "--quiet"]
PLUGIN_PAGES = ["your-method.md", "extending.md"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def copy_source(directory):
    for name in ("fairveil", "runner", "tasks", "models"):
        shutil.copytree(
            ROOT / name,
            directory / name,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Return the interpreter of an environment that has the wheel and this one's dependencies."""
    source = copy_source(tmp_path_factory.mktemp("source"))
    environment = tmp_path_factory.mktemp("venv")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source], check=True)
    venv.create(environment, symlinks=True)
    interpreter = environment / "bin/python"
    subprocess.run(
        [*PIP, "--python", interpreter, "install", *OFFLINE, *source.glob("dist/*.whl")], check=True
    )
    (packages,) = environment.glob("lib/*/site-packages")
    assert sorted(path.name.partition("-")[0] for path in packages.iterdir()) == ["fairveil"] * 2
    (packages / "dependencies.pth").write_text("\n".join(LIBRARIES))
    return interpreter


@pytest.fixture
def directory(tmp_path):
    """Return a directory with the examples' files, and a user's own models.py and tasks/."""
    write_loans(tmp_path, "", row_count=3000)
    for page in PLUGIN_PAGES:
        write_example_files(page, tmp_path)
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/__init__.py").write_text("raise SystemExit('shadowed')")
    return tmp_path


def test_api_examples_run_without_starting_ray(python, directory):
    check = "\nimport models, ray\nassert not ray.is_initialized()"
    check += "\nprint(fairveil.__file__, len(decisions))"
    stdout = run_python(
        directory, "\n".join(read_blocks("api.md", "python")) + check, python=python
    )
    assert re.search(rf"{python.parents[1]}/.*/fairveil/__init__.py 3000\n$", stdout)
    (scores,) = re.findall(r"^\[(0\.\d+) +(0\.\d+) *\]$", stdout, re.M)
    assert min(map(float, scores)) > 0.75


@pytest.mark.ray
@pytest.mark.slow
def test_extending_examples_compare_plugins_with_built_in_methods(python, directory):
    for arguments in (command for page in PLUGIN_PAGES for command in read_commands(page)):
        command = [python.with_name("fairveil"), *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    results = pd.read_csv(directory / "comparison/results.csv")
    assert len(results) == 10
    assert pd.read_csv(directory / "comparison/ttests.csv")["p_rows"].notna().any()
    results = results.query("repeat == repeat.min()").set_index("configuration")
    assert results.loc["models:Reweighing alpha=10", "dp_gap"] < results.loc["logistic", "dp_gap"]
    assert results["lowest_recall"].between(0.5, 1).all()
    report = (directory / "comparison/report.html").read_text()
    assert [name in report for name in results.index] == [True] * 5
    assert len(pd.read_csv(directory / "decisions.csv")) == 3000
    (_, private) = pd.read_csv(next(directory.glob("results/*/results.csv"))).itertuples()
    assert 7.9 < private.epsilon_spent <= 8
    assert private.accuracy > 0.55


def test_build_fails_without_the_symbolic_links(tmp_path):
    link = copy_source(tmp_path) / "fairveil/tasks"
    link.unlink()
    link.write_text("../tasks")  # as git checks a link out with core.symlinks=false
    result = subprocess.run(
        [*PIP, "wheel", *OFFLINE, tmp_path], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode
    assert "fairveil/tasks must be a symbolic link" in result.stderr


def test_api_reference_names_every_export():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in fairveil.__all__ if not re.search(rf"`{name}[`(]", reference)] == []
    assert all(getattr(fairveil, name).__doc__ for name in fairveil.__all__)


def test_links_between_pages_resolve():
    def list_anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken
