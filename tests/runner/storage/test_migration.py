"""Files that the earlier releases really wrote."""

import io
import os
import subprocess
import sys
import tarfile

import mlflow
import numpy as np
import pandas as pd
import pytest

import fairveil
from fairveil.core.errors import UserError
from fairveil.runner.storage.migration import migrate_directory
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.multiparty.holdout import load_holdout
from fairveil.tasks.multiparty.key_files import read_public_bundle
from fairveil.tasks.multiparty.row_files import read_row_file
from tests.support.commands import (
    LOANS_STUDY,
    ROOT,
    get_mlflow_runs,
    invoke_fairveil,
    run_fairveil,
    write_loans,
)
from tests.support.parties import (
    SCHEMA,
    assert_same_weights,
    fit_plaintext_equivalent,
    write_party_files,
)

pytestmark = pytest.mark.ray
FIRST_RELEASE, SECOND_RELEASE = "389d042", "9df04c6"
GRID = """
method: {kind: encrypted, encryption: none, epochs: 3}
grid: {method.kind: [logistic, laftr, encrypted]}
"""


def check_out_release(commit, module, source):
    """Return a function that runs a command of the release at `commit`."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")

    def invoke(*arguments, cwd=source):
        environment = os.environ | {"PYTHONPATH": str(source)}
        subprocess.run(
            [sys.executable, "-m", module, *arguments], cwd=cwd, env=environment, check=True
        )

    return invoke


@pytest.fixture(scope="module")
def invoke_first_release(tmp_path_factory):
    return check_out_release(FIRST_RELEASE, "runner", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def invoke_second_release(tmp_path_factory):
    return check_out_release(SECOND_RELEASE, "fairveil", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def directory(invoke_first_release, tmp_path_factory):
    directory = write_loans(tmp_path_factory.mktemp("format-1"), GRID, row_count=600)
    invoke_first_release("run", "study.yaml", "--out", "out", cwd=directory)
    invoke_first_release(
        "predict", "out/models/trial-0001", "loans.csv", "--out", "old.csv", cwd=directory
    )
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_format_1_models_predict_unchanged(directory, tmp_path):
    before, table = read_files(directory), pd.read_csv(directory / "loans.csv")
    test = table.iloc[np.random.default_rng(0).permutation(600)[:180]]
    for row in pd.read_csv(directory / "out/results.csv").itertuples():
        predictions = fairveil.predict(directory / "out" / row.model, test)
        assert (predictions["prediction"] == test["approved"]).mean() == pytest.approx(row.accuracy)
    invoke_fairveil(
        "predict",
        directory / "out/models/trial-0001",
        directory / "loans.csv",
        "--out",
        tmp_path / "new.csv",
    )
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "new.csv"), pd.read_csv(directory / "old.csv")
    )
    assert read_files(directory) == before


def test_format_1_results_are_neither_extended_nor_rebuilt(directory):
    before = read_files(directory)
    for arguments in (["run", directory / "study.yaml", "--out"], ["report"]):
        with pytest.raises(UserError, match=r"fairveil 0\.1"):
            invoke_fairveil(*arguments, directory / "out")
    assert read_files(directory) == before


def test_migration_survives_an_interruption_and_mlflow_then_loads_every_model(
    directory, monkeypatch
):
    before, replace, replaced = read_files(directory), os.replace, []

    def replace_twice(source, target):
        if len(replaced) == 2:
            raise KeyboardInterrupt
        replaced.append(replace(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_twice)
        with pytest.raises(KeyboardInterrupt):
            migrate_directory(directory)
    assert read_files(directory).keys() == before.keys()
    assert "Updated 4 model(s)" in invoke_fairveil("migrate", directory)
    (directory / "out/models/trial-0000/.0123456789abcdef.partial").touch()  # as a kill leaves it
    assert "Updated 0 model(s)" in invoke_fairveil("migrate", directory)
    assert read_files(directory).keys() == before.keys()
    changed = [
        path.name for path, content in read_files(directory).items() if content != before[path]
    ]
    assert changed == ["MLmodel"] * 6

    table, expected = pd.read_csv(directory / "loans.csv"), pd.read_csv(directory / "old.csv")
    (run,) = (run for run in get_mlflow_runs(directory)[2] if run.data.tags["trial"] == "1")
    for uri in (directory / "out/models/trial-0001", f"{run.info.artifact_uri}/model"):
        model = mlflow.pyfunc.load_model(str(uri))
        assert model.loader_module == "fairveil.mlflow_model"
        pd.testing.assert_frame_equal(model.predict(table), expected)


def test_format_1_keys_and_rows_still_train(invoke_first_release, tmp_path):
    write_party_files(tmp_path, invoke_first_release)
    result = run_fairveil(tmp_path, "run", "study.yaml", "--out", "out", "method.workers=2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert_same_weights(tmp_path / "out/models/trial-0000", fit_plaintext_equivalent(tmp_path))


def generate_percentages():
    table = generate_applicants(600, seed=1)
    return table.assign(debt_ratio=[f"{100 * ratio:.1f}%" for ratio in table["debt_ratio"]])


@pytest.mark.slow
@pytest.mark.parametrize("release", ["first", "second"])
def test_earlier_model_reads_percentages_and_durations_as_it_did(request, release, tmp_path):
    invoke, table = request.getfixturevalue(f"invoke_{release}_release"), generate_percentages()
    table["wait"] = pd.to_timedelta(table["years_employed"] // 10, "D")
    table.to_parquet(tmp_path / "loans.parquet")
    study = LOANS_STUDY.replace(".csv", ".parquet") + "method: {kind: logistic}"
    (tmp_path / "study.yaml").write_text(study)
    model = tmp_path / "out/models/trial-0000"
    invoke("run", "study.yaml", "--out", "out", cwd=tmp_path)
    invoke("predict", model, "loans.parquet", "--out", "old.csv", cwd=tmp_path)
    invoke_fairveil("predict", model, tmp_path / "loans.parquet", "--out", tmp_path / "new.csv")
    expected = pd.read_csv(tmp_path / "old.csv")
    for actual in (pd.read_csv(tmp_path / "new.csv"), fairveil.predict(model, table)):
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


@pytest.mark.parametrize("release", ["first", "second"])
def test_earlier_key_keeps_its_digest_and_its_percentages(request, release, tmp_path):
    invoke, table = request.getfixturevalue(f"invoke_{release}_release"), generate_percentages()
    table.to_csv(path := tmp_path / "t.csv", index=False)
    (tmp_path / "schema.yaml").write_text(SCHEMA.replace("[0, 1]", "[0, 100]"))
    key = tmp_path / "keys/public.key"
    invoke("keys", tmp_path / "schema.yaml", "--out", key.parent)
    invoke("encrypt", key, path, "--out", tmp_path / "old.rows")
    invoke_fairveil("encrypt", key, path, "--out", tmp_path / "new.rows")
    old, new = (read_row_file(tmp_path / name)[0] for name in ("old.rows", "new.rows"))
    assert new.schema_digest == old.schema_digest
    data = DataConfig(encrypted=["old.rows"], secret_key="secret.key", holdout=path)
    holdout = load_holdout(read_public_bundle(key).schema, data)
    expected = table["debt_ratio"].str.removesuffix("%").astype(float)
    np.testing.assert_array_equal(holdout.inputs["debt_ratio"].astype(float), expected)
    assert holdout.metadata.parser_options.percent == "number"  # for the models that it trains
