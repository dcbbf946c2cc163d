"""Only the privacy code, settings' validation and reports may ask whether there is an ε."""

import ast

from tests.support.commands import ROOT

PRIVACY_NAMES = {
    *("epsilon", "protects_people", "covers_model", "covers_figures"),
    *("public_rows", "public_holdout", "has_public_holdout"),
}
ALLOWED_PREFIXES = (
    # The privacy code.
    *("models/disclosure.py", "models/goals.py", "models/privacy/"),
    "models/preprocessing/private_schema.py",
    # A site's limit on the total ε.
    *("tasks/federation/table_ledger.py", "runner/federation/membership.py"),
    "runner/federation/study.py",
    # The validation of settings and their defaults.
    *("models/base.py", "models/config.py", "models/encrypted/config.py"),
    *("models/laftr/config.py", "tasks/config.py", "tasks/methods.py"),
    # These apply the policy to a table, before any trial reads it.
    *("tasks/splits/partition.py", "tasks/splits/table.py", "runner/execution/preparation.py"),
    # The wording of cards, reports and the console.
    *("tasks/artifacts/model_card.py", "runner/analysis/", "runner/reporting/"),
    *("runner/execution/manifest.py", "runner/execution/overview.py"),
    "runner/preflight/checking.py",
)


def list_conditions(tree):
    for node in ast.walk(tree):
        match node:
            case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test):
                yield test
            case ast.comprehension(ifs=tests) | ast.BoolOp(values=tests):
                yield from tests


def list_aliases(tree):
    """Yield the variables that are assigned an attribute in `PRIVACY_NAMES`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            targets, values = (getattr(n, "elts", [n]) for n in (node.targets[0], node.value))
            for target, value in zip(targets, values, strict=False):
                if isinstance(target, ast.Name) and getattr(value, "attr", None) in PRIVACY_NAMES:
                    yield target.id


def has_privacy_branch(path):
    tree = ast.parse(path.read_text())
    names = PRIVACY_NAMES | set(list_aliases(tree))
    nodes = (node for test in list_conditions(tree) for node in ast.walk(test))
    return any(getattr(node, "attr", getattr(node, "id", None)) in names for node in nodes)


def test_a_branch_on_an_alias_is_found(tmp_path):
    (path := tmp_path / "module.py").write_text("a, b = 1, policy.protects_people\nif b: pass")
    assert has_privacy_branch(path)


def test_no_other_module_branches_on_epsilon_or_on_public_rows():
    paths = (path for name in ("models", "tasks", "runner") for path in (ROOT / name).rglob("*.py"))
    branching = [path.relative_to(ROOT).as_posix() for path in paths if has_privacy_branch(path)]
    assert "models/disclosure.py" in branching
    assert [name for name in branching if not name.startswith(ALLOWED_PREFIXES)] == []
