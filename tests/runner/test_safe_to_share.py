"""The rows of a study with an ε reach its outputs only through its noise mechanisms.

A second run is given the first one's noised releases. So whatever else depends on a changed row
shows as a difference in the output directory, the console or MLflow.
"""

import json
import re
import time
from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest

import fairveil
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.tasks.datasets.synthetic import generate_applicants
from tests.support import outcomes
from tests.support.commands import get_mlflow_runs, invoke_fairveil

ROW_COUNT = 3000
ORDER = np.random.default_rng(0).permutation(ROW_COUNT)
CANARY_INDICES = {"test": ORDER[0], "validation": ORDER[900], "training": ORDER[-1]}
DATA = {"target": "approved", "sensitive": "group"}
METHODS = {
    "laftr": {"kind": "laftr", "epochs": 4, "adequacy_tries": 2},
    "encrypted": {"kind": "encrypted", "encryption": "none", "epochs": 3, "max_gap": 0.1},
}
UNRELATED = r'(study_id|fingerprint_key_id|data_fingerprint|model_uuid|utc_time_created)"?:.*?[,\n]'


@pytest.fixture
def run_study(tmp_path_factory, monkeypatch, capsys):
    """Return a function that runs a study, and returns every output of that study by name."""
    releases, position = [], [0]

    def wrap_with_replay(name):
        method = getattr(GaussianMechanism, name)

        def release(*arguments, **keywords):
            result = method(*arguments, **keywords)
            if position[0] == len(releases):
                releases.append(result)
            position[0] += 1
            stored = releases[position[0] - 1]
            return stored.copy() if name == "release" else stored

        return release

    select_keys = GaussianMechanism.select_keys
    monkeypatch.setattr(GaussianMechanism, "release", wrap_with_replay("release"))
    # The keys of that histogram are private too, so the release within it is not replayed.
    exact = SimpleNamespace(_add_noise=lambda total, noise_std: total)
    monkeypatch.setattr(
        GaussianMechanism,
        "select_keys",
        lambda self, counts: select_keys(SimpleNamespace(event=self.event, **vars(exact)), counts),
    )
    monkeypatch.setattr(GaussianMechanism, "select_keys", wrap_with_replay("select_keys"))
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=0))

    def run(table, method, **data):
        """Run a study. A test's first call records the releases, and later calls replay them."""
        position[0], directory = 0, tmp_path_factory.mktemp("study")
        study = {
            "name": "loans",
            "data": DATA | data,
            "method": method | {"epsilon": 4},
            "metrics": ["sklearn.metrics:roc_auc_score", "sklearn.metrics:f1_score"],
        }
        with chdir(directory):
            if table is None:  # `data` names a file
                (directory / "study.yaml").write_text(json.dumps(study))
                print(invoke_fairveil("run", "study.yaml", "--out", "out"))
            else:
                fairveil.run(table, study, out="out")
            assert list(pd.read_csv("out/results.csv")["status"]) == ["finished"]
        client, parent, (child,) = get_mlflow_runs(directory)
        outputs = {"console": capsys.readouterr().out}
        for name, run in [("parent", parent), ("child", child)]:
            history = {
                key: [metric.value for metric in client.get_metric_history(run.info.run_id, key)]
                for key in run.data.metrics
            }
            outputs[name] = json.dumps([history, run.data.params, run.data.tags], sort_keys=True)
        for path in directory.rglob("*"):
            if path.is_file() and path.name != "mlflow.db":
                outputs[str(path)] = path.read_bytes().decode("latin-1")

        def normalize(text):
            for value, name in [
                (directory, "."),
                (parent.info.run_id, "parent"),
                (child.info.run_id, "child"),
                (child.data.tags["model_id"], "model"),
            ]:
                text = text.replace(str(value), name)
            return re.sub(UNRELATED, "", text)

        return {normalize(name): normalize(text) for name, text in outputs.items()}

    return run


def add_canaries(table, parts):
    changed = table.copy()
    for offset, part in enumerate(parts):
        row = table.loc[CANARY_INDICES[part]]
        group, label = "AB".replace(row["group"], ""), "yesno".replace(row["approved"], "")
        changed.loc[row.name] = [
            9_999_999,
            0.999,
            np.nan,
            117 + offset,
            "astronaut",
            None,
            group,
            label,
        ]
    return changed


def list_differences(first, second):
    return sorted(name for name in first | second if first.get(name) != second.get(name))


@pytest.mark.parametrize("kind", METHODS)
def test_no_output_depends_on_a_row_except_through_a_mechanism(run_study, kind):
    table = generate_applicants(ROW_COUNT)
    outputs = run_study(table, METHODS[kind])
    assert {"./out/figures/decisions.png", "./out/figures/averages.png"} <= outputs.keys()
    assert "roc_auc_score" in outputs["child"]
    assert (
        "Everything that this study wrote is differentially private" in outputs["./out/report.html"]
    )
    assert (
        list_differences(outputs, run_study(add_canaries(table, CANARY_INDICES), METHODS[kind]))
        == []
    )


@pytest.mark.parametrize(
    ("task", "method"),
    [
        ("multiclass", {"kind": "laftr", "epochs": 2}),
        ("multiclass", METHODS["encrypted"]),
        ("regression", {"kind": "laftr", "epochs": 2, "max_gap": 0.2}),
        ("regression", METHODS["encrypted"] | {"max_gap": None}),
    ],
)
def test_no_output_depends_on_a_class_or_an_amount_but_through_a_mechanism(run_study, task, method):
    table = generate_applicants(ROW_COUNT)
    changed = add_canaries(table, CANARY_INDICES).drop(columns="approved")
    table, indices = outcomes.add_outcome(table, task), list(CANARY_INDICES.values())
    changed["outcome"] = table.outcome
    changed.loc[indices, "outcome"] = (
        [-5, 1e12, 1e13]
        if task == "regression"
        else ["B" if grade == "A" else "A" for grade in table.outcome[indices]]
    )
    outputs = run_study(table, method, **outcomes.DATA[task])
    assert "./out/figures/averages.png" in outputs
    assert list_differences(outputs, run_study(changed, method, **outcomes.DATA[task])) == []


def test_public_holdout_exposes_the_held_out_rows_and_no_training_row(run_study):
    table, method = generate_applicants(ROW_COUNT), METHODS["laftr"]
    outputs = run_study(table, method, public_holdout=True)
    assert ("leak_auc" in outputs["child"], "./out/figures/t-sne.png" in outputs) == (True, True)
    assert (
        list_differences(
            outputs, run_study(add_canaries(table, ["training"]), method, public_holdout=True)
        )
        == []
    )
    differences = list_differences(
        outputs, run_study(add_canaries(table, ["test"]), method, public_holdout=True)
    )
    assert {"./out/groups.csv", "./out/figures/decisions.png", "child"} <= set(differences)


def exclude_groups(table):
    """Put a tenth of the people outside the kept groups, and in `changed` the canaries too."""
    table = table.assign(group=table["group"].mask(table.index % 10 == 7, "X"))
    changed = table.copy()
    changed.loc[list(CANARY_INDICES.values()), "group"] = "Y"
    return table, changed, {"groups": ["A", "B"]}


def remove_labels(table):
    changed = table.copy()
    changed.loc[list(CANARY_INDICES.values()), "approved"] = None
    return table, changed, {"drop_incomplete": True}


def copy_other_rows(table):
    table = table.iloc[[*range(ROW_COUNT - 300), *range(300)]].reset_index(drop=True)
    changed = table.copy()
    changed.loc[list(CANARY_INDICES.values())] = table.iloc[[1, 500, 501]].to_numpy()
    return table, changed, {"copies": True}


def change_identified_people(table):
    """Give each person three rows, and change three people in `changed`.

    One person's ID and values change. Some rows of a second person, and all of a third's, lose
    their label.
    """
    table = table.assign(person=[f"{4 * 10**15 + index // 3}" for index in table.index])
    changed = table.copy()
    changed.loc[:2, ["person", "sector", "income"]] = "12e45678", "astronaut", 9_999_999
    changed.loc[[3, 4, 6, 7, 8], "approved"] = None
    return table, changed, {"subject_id": "person", "drop_incomplete": True}


def add_third_label(table):
    changed = table.copy()
    changed.loc[CANARY_INDICES["training"], "approved"] = "withdrawn"
    changed.loc[CANARY_INDICES["test"], "approved"] = "YES"
    return table, changed, {"positive": ["yes"]}


@pytest.mark.parametrize(
    ("create_neighbors", "method"),
    [
        (exclude_groups, METHODS["encrypted"] | {"batch_size": 500, "selection_rate": 0.3}),
        (remove_labels, METHODS["laftr"]),
        (copy_other_rows, {"kind": "encrypted", "encryption": "none"}),
        (change_identified_people, {"kind": "laftr", "epochs": 2, "max_gap": 0.2}),
        (add_third_label, {"kind": "encrypted", "encryption": "none"}),
    ],
)
def test_no_output_shows_which_rows_were_left_out(run_study, create_neighbors, method):
    table, changed, data = create_neighbors(generate_applicants(ROW_COUNT))
    outputs = run_study(table, method, **data)
    assert list_differences(outputs, run_study(changed, method, **data)) == []


def test_no_output_shows_a_row_of_a_file_that_resembles_no_record(run_study, tmp_path):
    table, path = generate_applicants(ROW_COUNT).astype(object), tmp_path / "t.csv"
    data = {"path": str(path), "drop_incomplete": True}
    method = {"kind": "encrypted", "encryption": "none"}
    table.to_csv(path, index=False)
    outputs = run_study(None, method, **data)
    table.loc[list(CANARY_INDICES.values())] = "?"
    table.loc[0] = None
    table.loc[0, "age"] = "34 years"
    path.write_text(table.to_csv(index=False) + ",,,,,,,\n")
    assert list_differences(outputs, run_study(None, method, **data)) == []
