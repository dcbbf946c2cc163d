"""Files that the earlier releases really wrote."""

import io
import os
import pickle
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
from fairveil.tasks.multiparty.key_files import read_public_bundle
from fairveil.tasks.multiparty.key_holder_table import load_holdout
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
    assert_same_model,
    fit_plaintext_equivalent,
    write_party_files,
    write_split_tables,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow]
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

    def invoke(*arguments, cwd=source, module=module):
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
    options = "--latent", "--out", "old.csv"
    invoke_first_release("predict", "out/models/trial-0001", "loans.csv", *options, cwd=directory)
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
        "--latent",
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
        pd.testing.assert_frame_equal(model.predict(table), expected[["prediction", "score"]])


def test_format_1_keys_and_rows_still_train(invoke_first_release, tmp_path):
    write_party_files(tmp_path, invoke_first_release)
    result = run_fairveil(tmp_path, "run", "study.yaml", "--out", "out", "method.workers=2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert_same_model(tmp_path / "out/models/trial-0000", fit_plaintext_equivalent(tmp_path))


def generate_percentages():
    table = generate_applicants(600, seed=1)
    return table.assign(debt_ratio=[f"{100 * ratio:.1f}%" for ratio in table["debt_ratio"]])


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


PICKLING_SCRIPT = """
import pickle, sys, fairveil, pandas
table = pandas.read_parquet(sys.argv[1])
X, y, groups = table.drop(columns=["approved", "group"]), table["approved"], table["group"]
models = [
    fairveil.LAFTRClassifier(epsilon=8, max_gap=0.1),
    fairveil.EncryptedClassifier(encryption="none", max_gap=0.1),
    fairveil.BoostingClassifier(max_gap=0.1),
    fairveil.LogisticClassifier(),
]
fits = [(model.fit(X, y, sensitive_features=groups), model.predict_proba(X)) for model in models]
pickle.dump((fits, models[0].transform(X)), open(sys.argv[2], "wb"))
"""


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_estimators_that_the_second_release_pickled_predict_unchanged(
    invoke_second_release, tmp_path
):
    table, paths = generate_percentages(), [tmp_path / "t.parquet", tmp_path / "fits.pickle"]
    table["wait"] = pd.to_timedelta(table["years_employed"] // 10, "D")
    table.to_parquet(paths[0])
    (tmp_path / "pickling.py").write_text(PICKLING_SCRIPT)
    invoke_second_release(*paths, cwd=tmp_path, module="pickling")
    (fits, latent), X = (
        pickle.loads(paths[1].read_bytes()),
        table.drop(columns=["approved", "group"]),
    )
    for model, expected in fits:
        np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)
    np.testing.assert_allclose(fits[0][0].transform(X), latent, atol=1e-6)


def test_format_2_directory_gives_the_same_results_and_report(invoke_second_release, tmp_path):
    grid = """
method: {kind: laftr, max_gap: 0.1}
grid: {method.kind: [laftr, boosting], method.epsilon: [null]}
"""
    write_loans(tmp_path, grid, row_count=1500)
    invoke_second_release("run", "study.yaml", "--out", "out", cwd=tmp_path)
    expected = pd.read_csv(tmp_path / "out/results.csv")
    (tmp_path / "out/results.csv").unlink()
    invoke_fairveil("report", tmp_path / "out")
    actual = pd.read_csv(tmp_path / "out/results.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


def test_format_2_keys_and_rows_still_train(invoke_second_release, tmp_path):
    write_party_files(tmp_path, invoke_second_release)
    result = run_fairveil(tmp_path, "run", "study.yaml", "--out", "out")
    assert result.returncode == 0, result.stdout + result.stderr
    assert_same_model(tmp_path / "out/models/trial-0000", fit_plaintext_equivalent(tmp_path))


def test_format_1_index_still_takes_groups(invoke_second_release, tmp_path):
    table, key = write_split_tables(tmp_path, 1000), tmp_path / "keys/public.key"
    (tmp_path / "schema.yaml").write_text(SCHEMA)
    invoke_second_release("keys", "schema.yaml", "--out", "keys", cwd=tmp_path)
    options = "--id", "id", "--index-out", "people.index", "--out", "employer.rows"
    invoke_second_release("encrypt", key, "employer.csv", *options, cwd=tmp_path)
    options = "--id", "id", "--index", tmp_path / "people.index", "--out", tmp_path / "hr.rows"
    output = invoke_fairveil("encrypt", key, tmp_path / "hr.csv", *options)
    assert f"{(table['group'] == 'A').sum()} with 'A'" in output
