"""What owners' files show of their rows, and what the key holder is charged, on real actors."""

import json
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.ckks.layout import get_row_slots
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.parameters import ROW_SCALE
from fairveil.models.privacy.cluster_noise import ClusterNoise, compute_logged_epsilon
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.encrypted_rows import GroupSetup
from fairveil.runner.storage.directory import NOISE_LOG_FILE
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.multiparty.key_files import read_secret_bundle
from fairveil.tasks.multiparty.row_files import read_row_file
from tests.support.commands import invoke_fairveil
from tests.support.parties import write_party_files
from tests.support.planning import plan_groups


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_party_files(tmp_path_factory.mktemp("owners"))


def encrypt_table(directory, table, name, *options):
    table.to_csv(directory / f"{name}.csv", index=False)
    with chdir(directory):
        invoke_fairveil("encrypt", "keys/public.key", f"{name}.csv", "--out", name, *options)
    return read_row_file(directory / name)


@pytest.mark.parametrize("options", [["--groups", "A,B"], ["--copies"]])
def test_an_option_that_excludes_rows_keeps_the_row_count_with_null_rows(directory, options):
    table = generate_applicants(400)
    if options == ["--copies"]:
        table = table.iloc[[*range(350), *[0] * 50]]
    else:
        table.loc[:49, "group"] = "X"
    file, (part, *_) = encrypt_table(directory, table, options[0].strip("-"), *options)
    assert (file.row_count, file.has_null_rows) == (400, True)
    block, key = (
        Block.from_bytes(part.read(), ""),
        read_secret_bundle(directory / "keys/secret.key"),
    )
    slots = key.secret_key.decrypt([*block.features, *block.indicators], "")[
        :, get_row_slots(400)[0]
    ]
    assert np.sum(np.abs(slots).max(axis=0) < 1e-3 * ROW_SCALE) == 50


@pytest.mark.parametrize("options", [[], ["--sums-only"], ["--prediction", "owns_home"]])
def test_undeclared_copies_and_skipped_rows_are_refused(directory, options):
    table = generate_applicants(400)
    copied = table.iloc[[*range(400), *[0] * 50]].assign(seq=range(450))
    with pytest.raises(UserError, match=r"exact copies.*--no-copies"):
        encrypt_table(directory, copied, "refused", *options)
    file, _ = encrypt_table(directory, copied, "people", *options, "--no-copies", "--overwrite")
    assert file.row_count == 450
    table = table.astype(object)
    table.loc[7] = "?"
    with pytest.raises(UserError, match="row 9 has only missing values"):
        encrypt_table(directory, table, "refused", *options)


def test_under_epsilon_a_skipped_row_of_the_holdout_is_refused(directory):
    text = (directory / "holdout.csv").read_text()
    (directory / "marked.csv").write_text(text + "?,?,?,?,?,?,?,?\n")
    overrides = ["data.holdout=marked.csv", "method.epsilon=1"]
    with chdir(directory), pytest.raises(UserError, match="row 902 has only missing values"):
        plan_groups(load_study(directory / "study.yaml", overrides))


def test_a_table_that_was_encrypted_twice_is_refused(directory):
    table = pd.read_csv(directory / "north.csv").sample(frac=1, random_state=0).assign(note="copy")
    encrypt_table(directory, table, "again")
    with chdir(directory), pytest.raises(UserError, match="encrypted from the same table"):
        plan_groups(load_study(directory / "study.yaml", ["data.encrypted=[north.rows, again]"]))


def test_the_digest_of_a_table_needs_its_owners_secret(directory, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    file, _ = encrypt_table(directory, pd.read_csv(directory / "north.csv"), "other-user")
    assert file.table_digest != read_row_file(directory / "north.rows")[0].table_digest


@pytest.mark.ray
@pytest.mark.slow
def test_score_finds_the_rows_that_encrypt_kept_of_each_person(directory):
    table = generate_applicants(3000).assign(visit=range(3000), patient=np.arange(3000) // 3)
    table.loc[::7, "group"] = "X"
    table.loc[:29, "group"] = "X"
    options = ["--id", "visit", "--subject-id", "patient"]
    file, _ = encrypt_table(
        directory, table, "visits", *options, "--groups", "A,B", "--index-out", "visits.index"
    )
    assert file.row_count == 1000
    study = {"encrypted": ["visits"], "secret_key": "keys/secret.key"}
    (directory / "visits.yaml").write_text(
        json.dumps({"data": study, "method": {"kind": "encrypted"}})
    )
    with chdir(directory):
        exact = ["data.key_holder_epsilon=null", "method.epochs=0"]
        invoke_fairveil("run", "visits.yaml", *exact, "--out", "visits-out")
        invoke_fairveil("run", "visits.yaml", "--out", "visits-out", "--overwrite")
        invoke_fairveil(
            *("score", "keys/public.key", "visits.csv", "visits-out/scoring.request", *options),
            *("--index", "visits.index", "--out", "scores"),
        )
        invoke_fairveil("run", "visits.yaml", "data.scores=[scores]", "--out", "visits-out")
    assert pd.read_csv(directory / "visits-out/results.csv")["accuracy"].item() > 0.7
    for name in ("report.html", "models/trial-0000/model-card.txt"):
        assert "No ε holds against the key holder" in (directory / "visits-out" / name).read_text()


@pytest.mark.ray
@pytest.mark.parametrize("source", ["stored moments", "rows"])
def test_the_cluster_adds_the_noise_that_the_key_holder_is_charged_for(directory, tmp_path, source):
    with chdir(directory):
        study = load_study(directory / "study.yaml", ["data.key_holder_epsilon=1"])
    encryption, log_path = plan_groups(study)[0].encryption, tmp_path / NOISE_LOG_FILE
    log_path.parent.mkdir()
    rows, splits = encryption.dataset.source.encrypted_rows, encryption.dataset.splits
    with (
        RaySession() as session,
        rows.open_key_holder(
            splits, encryption.plan, GroupSetup(session, tmp_path / "steps")
        ) as key_holder,
    ):
        if source == "rows":
            key_holder = replace(key_holder, moment_sources=None)
        first, second = (key_holder.compute_moments()[0, :-1, :-1] for _ in range(2))
    multiplier = key_holder.noise.compute_noise_multiplier(0.6)
    differences = (first - second)[np.tril_indices(len(first))]
    assert differences.std() == pytest.approx(2 * multiplier, rel=0.3)  # two labels, two draws
    assert compute_logged_epsilon(log_path, has_one_split=True)[0] == pytest.approx(1.47, abs=0.03)


def test_draws_on_different_splits_of_the_rows_add_up(tmp_path):
    noise = ClusterNoise.create(8, 1000, tmp_path / "log", "first index")
    noise.record_draw("training", noise.compute_noise_multiplier(1))
    replace(noise, split_id="second index").record_draw("test", noise.compute_noise_multiplier(1))
    epsilon, _ = compute_logged_epsilon(noise.log_path, has_one_split=True)
    assert epsilon == pytest.approx(12.3, abs=0.05)


def test_a_line_that_was_cut_short_hides_no_other_draw(tmp_path):
    epsilons = []
    for name, fragment in [("whole", ""), ("cut", '["training", 1, 0, 3')]:
        noise = ClusterNoise.create(1, 1000, log_path := tmp_path / name, "split")
        noise.record_draw("training", 5)
        log_path.write_text(log_path.read_text() + fragment)
        first, _ = compute_logged_epsilon(log_path, has_one_split=True)
        noise.record_draw("training", 5)
        epsilons.append((first, compute_logged_epsilon(log_path, has_one_split=True)[0]))
    assert epsilons[0] == epsilons[1]
    assert epsilons[0][0] < epsilons[0][1]


def test_a_log_without_draws_has_no_epsilon(tmp_path):
    (log_path := tmp_path / "log").touch()
    assert compute_logged_epsilon(log_path, has_one_split=True) is None
