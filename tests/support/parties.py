"""A key holder and two owners, and the plaintext fit that their study must reproduce."""

from dataclasses import replace

import numpy as np
import pandas as pd
from safetensors.numpy import load, load_file

from fairveil.models.data import EncodedDataset
from fairveil.runner.config.study import load_study
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.io.tables import read_table
from fairveil.tasks.multiparty.key_files import read_public_bundle
from tests.support.commands import invoke_fairveil
from tests.support.planning import plan_groups
from tests.support.trials import run_method

SCHEMA = """
target: approved
positive: yes
negative: no
sensitive: group
groups: [A, B]
bounds: {income: [0, 120000], debt_ratio: [0, 1], years_employed: [0, 40]}
categories: {owns_home: [yes]}
"""
STUDY = """
data: {encrypted: [north.rows, south.rows],
  secret_key: keys/secret.key, holdout: holdout.csv, key_holder_epsilon: null}
method: {kind: encrypted, epochs: 3, fairness_weight: 3}
explain: false
"""


def write_party_files(directory, invoke=invoke_fairveil):
    (directory / "schema.yaml").write_text(SCHEMA)
    (directory / "study.yaml").write_text(STUDY)
    generate_applicants(900, seed=3).to_csv(directory / "holdout.csv", index=False)
    generate_applicants(700, seed=1).to_csv(directory / "north.csv", index=False)
    generate_applicants(500, seed=2).iloc[:, ::-1].to_csv(
        directory / "south.csv", index=False, sep=";"
    )
    invoke("keys", directory / "schema.yaml", "--out", directory / "keys")
    for owner in ("north", "south"):
        table, rows = directory / f"{owner}.csv", directory / f"{owner}.rows"
        invoke("encrypt", directory / "keys/public.key", table, "--out", rows)
    return directory


def write_split_tables(directory, row_count=6000):
    """The employer's table, and HR's with 80% of its people, as a spreadsheet spells them."""
    table = generate_applicants(row_count, seed=5)
    table["id"] = [f"{number:05d}" for number in range(row_count)]
    table["old_score"] = (table["income"].rank(pct=True) * (1 - table["debt_ratio"]) ** 0.5).round(
        3
    )
    table.drop(columns="group").to_csv(directory / "employer.csv", index=False)
    known = table[["group", "id"]].sample(frac=0.8, random_state=0)
    known.astype({"id": float}).to_csv(directory / "hr.csv", index=False)
    return table.assign(group=known["group"])


def assert_same_model(model, result):
    """Compare the scores' quadratic forms, which no reordering or scaling of units changes."""

    def compute_form(tensors):
        names = sorted(tensors.keys() - {"background"}, key=order)
        first_bias, first, bias, second = (tensors[name] for name in names)
        w1 = np.column_stack([first, first_bias])
        form = w1.T * (second[1] - second[0]) @ w1
        form[-1, -1] += bias[1] - bias[0]
        return form

    def order(name):
        return not name.startswith("encoder"), name

    actual, expected = (
        load_file(model / "weights.safetensors"),
        load(result.model_files["weights.safetensors"]),
    )
    np.testing.assert_allclose(compute_form(actual), compute_form(expected), atol=0.01)


def fit_plaintext_equivalent(directory):
    (planned,) = plan_groups(load_study(directory / "study.yaml"))[0].pending
    both = pd.concat([read_table(directory / f"{name}.csv") for name in ("north", "south")])
    bundle = read_public_bundle(directory / "keys/public.key")
    train = EncodedDataset(
        bundle.encode_inputs(both, "both"), *bundle.schema.encode_labels_and_groups(both, "both"), 2
    )
    settings = planned.trial.configuration.method.settings | {"encryption": "none"}
    return run_method(replace(planned.dataset.splits, train=train), **settings)
