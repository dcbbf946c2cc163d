"""Owners' files that store their moments, with or without their rows."""

from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
import ray

from fairveil.core.errors import UserError
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.messages import Reply
from fairveil.models.data import EncodedDataset
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.encrypted_rows import GroupSetup
from fairveil.tasks.io.tables import read_table
from fairveil.tasks.multiparty.key_files import read_public_bundle
from fairveil.tasks.multiparty.row_files import read_row_file, write_row_file
from tests.support.commands import invoke_fairveil, read_unwrapped
from tests.support.parties import write_party_files
from tests.support.planning import plan_groups


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_party_files(tmp_path_factory.mktemp("owners"))
    with chdir(directory):
        for owner in ("north", "south"):
            invoke_fairveil(
                "encrypt",
                "keys/public.key",
                f"{owner}.csv",
                "--sums-only",
                "--out",
                f"{owner}.sums",
            )
    file, parts = read_row_file(directory / "north.rows")
    without_moments = file.model_copy(update={"moment_section_count": 0})
    write_row_file(directory / "north.old", without_moments, [parts[0].read()])
    return directory


def plan_study(directory, files, *overrides):
    with chdir(directory):
        study = load_study(directory / "study.yaml", [f"data.encrypted=[{files}]", *overrides])
    return plan_groups(study)[0].encryption


def compute_moments(encryption, tmp_path):
    (tmp_path / "records").mkdir()
    rows, splits = encryption.dataset.source.encrypted_rows, encryption.dataset.splits
    with (
        RaySession() as session,
        rows.open_key_holder(
            splits, encryption.plan, GroupSetup(session, tmp_path / "steps")
        ) as key_holder,
    ):
        return key_holder, key_holder.compute_moments(), ray.is_initialized()


def compute_plaintext_moments(directory):
    table = pd.concat([read_table(directory / f"{name}.csv") for name in ("north", "south")])
    bundle = read_public_bundle(directory / "keys/public.key")
    rows = EncodedDataset(
        bundle.encode_inputs(table, ""), *bundle.schema.encode_labels_and_groups(table, ""), 2
    )
    return create_plaintext_aggregator(rows, bundle.schema.inputs, [len(rows)]).aggregate_moments()


@pytest.mark.parametrize(
    ("files", "needs_workers"),
    [
        ("north.rows, south.rows", False),
        ("north.sums, south.sums", False),
        ("north.rows, south.sums", False),
        pytest.param("north.old, south.rows", True, marks=pytest.mark.ray),
        pytest.param("north.old, south.sums", True, marks=pytest.mark.ray),
    ],
)
@pytest.mark.slow
def test_any_mix_of_files_gives_the_plaintext_moments(directory, tmp_path, files, needs_workers):
    encryption = plan_study(directory, files, "method.epochs=0")
    key_holder, actual, is_ray_started = compute_moments(encryption, tmp_path)
    np.testing.assert_allclose(actual, compute_plaintext_moments(directory), atol=2e-3)
    assert (sum(key_holder.batch_sizes), is_ray_started) == (1200, needs_workers)


@pytest.mark.parametrize(
    ("files", "source_count"),
    [
        ("north.sums, south.rows", 1),
        pytest.param("north.old, south.sums", 2, marks=pytest.mark.ray),
    ],
)
def test_each_source_of_moments_gets_the_whole_noise(directory, tmp_path, files, source_count):
    encryption = plan_study(directory, files, "method.epochs=0", "data.key_holder_epsilon=1")
    key_holder, actual, _ = compute_moments(encryption, tmp_path)
    expected, (second_std, first_std) = (
        compute_plaintext_moments(directory),
        key_holder._get_moment_stds(),
    )
    errors = (actual.sum(axis=0) - expected.sum(axis=0))[np.tril_indices(key_holder.width - 1)]
    assert errors.std() == pytest.approx(second_std * (2 * source_count) ** 0.5, rel=0.35)
    errors = (actual - expected)[:, -1] / key_holder.constant
    assert errors.std() == pytest.approx(first_std * source_count**0.5, rel=0.4)


@pytest.mark.parametrize(
    ("south", "epsilon", "tolerance"),
    [
        ("south.rows", 100, 3),
        ("south.sums", 100, 3),
        pytest.param("south.rows", "null", 0.02, marks=[pytest.mark.ray, pytest.mark.slow]),
    ],
)
def test_split_columns_beside_a_whole_file_give_the_plaintext_sums(
    directory, tmp_path, south, epsilon, tolerance
):
    """Only exact moments need workers, as each group then has its own second moments."""
    if not (directory / "split.rows").exists():
        table = pd.read_csv(directory / "north.csv")
        table.drop(columns="group").to_csv(directory / "split.csv", index_label="id")
        table["group"].to_csv(directory / "groups.csv", index_label="id")
        with chdir(directory):
            for options in (
                "split.csv --index-out split.index --test-share 0 --out split.rows",
                "groups.csv --index split.index --out groups.rows",
            ):
                invoke_fairveil("encrypt", "keys/public.key", "--id", "id", *options.split())
    overrides = "method.epochs=0", f"data.key_holder_epsilon={epsilon}"
    encryption = plan_study(directory, f"split.rows, groups.rows, {south}", *overrides)
    key_holder, actual, is_ray_started = compute_moments(encryption, tmp_path)
    expected = np.pad(compute_plaintext_moments(directory)[:, -1], [(0, 2), (0, 0)])
    np.testing.assert_allclose(actual[:, -1], expected, atol=tolerance * key_holder.constant)
    assert is_ray_started == (epsilon == "null")


def test_sums_alone_train_the_default_private_fit_and_the_card_says_so(directory):
    assert (directory / "north.sums").stat().st_size < 1e6
    with chdir(directory):
        defaults = "method.epochs=null", "data.key_holder_epsilon=8"
        invoke_fairveil(
            "run",
            "study.yaml",
            "data.encrypted=[north.sums, south.sums]",
            *defaults,
            "--out",
            "out",
        )
    results = pd.read_csv(directory / "out/results.csv")
    assert (results["auc"].item() > 0.8, results["encrypted_steps"].item()) == (True, 0)
    for name in ("models/trial-0000/model-card.txt", "report.html"):
        assert "No gradient step ran" in read_unwrapped(directory / "out" / name)


def test_sums_alone_are_refused_for_steps(directory):
    with pytest.raises(UserError, match=r"south\.sums holds only sums.* without --sums-only"):
        plan_study(directory, "north.rows, south.sums")


def test_rows_and_sums_of_one_table_are_refused(directory):
    with pytest.raises(UserError, match="encrypted from the same table"):
        plan_study(directory, "north.rows, north.sums", "method.epochs=0")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--to-score"], "for training rows"),
        (["--id", "id", "--index-out", "index"], "has no groups"),
    ],
)
def test_sums_only_is_refused_where_the_rows_are_needed(directory, tmp_path, options, cause):
    table = pd.read_csv(directory / "north.csv").drop(columns="group")
    table.to_csv(tmp_path / "t.csv", index_label="id")
    with chdir(tmp_path), pytest.raises(UserError, match=cause):
        invoke_fairveil(
            "encrypt", directory / "keys/public.key", "t.csv", "--sums-only", "--out", "f", *options
        )
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


@pytest.mark.parametrize("fault", ["another level", "two ciphertexts", "too few sections"])
def test_malformed_sums_are_refused_by_name(directory, tmp_path, keys, fault):
    file, parts = read_row_file(directory / "north.sums")
    sections = [part.read() for part in parts]
    ciphertexts = Reply.from_bytes(sections[0], "").ciphertexts * 2
    if fault == "another level":
        ciphertexts = [keys[0].create_encryptor()(np.zeros(4096))]
    sections[0] = Reply(ciphertexts=ciphertexts).to_bytes()
    if fault == "too few sections":
        file, sections = file.model_copy(update={"moment_section_count": 2}), sections[1:]
    write_row_file(tmp_path / "bad.sums", file, sections)
    with pytest.raises(MalformedDataError, match=r"bad\.sums is invalid"):
        compute_moments(plan_study(directory, tmp_path / "bad.sums", "method.epochs=0"), tmp_path)
