"""Keys, owners' files, and studies on them. test_launcher.py has the key holder outside."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fairveil.core.errors import UserError
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import Block, Request
from fairveil.models.ckks.planning import WorkerRequest, plan_sharding
from fairveil.models.ckks.serialization import parse_ciphertext, serialize_ciphertext
from fairveil.models.ckks.sharding import WorkerResources
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.ckks.worker import Worker, create_evaluator
from fairveil.models.disclosure import NO_GUARANTEE
from fairveil.models.linear.inputs import transform_inputs
from fairveil.models.nn.network import create_linear_network
from fairveil.models.preprocessing.schema import Schema, declare_numeric
from fairveil.models.vision.backbone import load_backbone
from fairveil.models.vision.feature_cache import fill_chunk, list_missing_chunks
from fairveil.models.vision.network import ImageNetwork
from fairveil.runner.backends import channel
from fairveil.runner.backends.server import WorkerService
from fairveil.runner.backends.transport import SERVER_NAME
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import load_study
from fairveil.runner.storage.model_flavor import save_model
from fairveil.tasks.artifacts.saved_model import ImageEncoder, ModelMetadata, SavedModel, load_model
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.io.container import read_container, write_container
from fairveil.tasks.io.tables import read_table
from fairveil.tasks.multiparty.identity import generate_identity, load_or_generate_identity
from fairveil.tasks.multiparty.key_files import read_public_bundle, read_secret_bundle
from fairveil.tasks.multiparty.key_holder_table import (
    encode_holdout,
    load_holdout,
    partition_holdout,
)
from fairveil.tasks.multiparty.row_files import (
    BlockLayout,
    create_row_file,
    read_row_file,
    write_row_file,
)
from fairveil.tasks.trial import TrialOptions
from tests.support.commands import find_free_port, invoke_fairveil, run_fairveil
from tests.support.images import RESNET, write_images
from tests.support.parties import (
    SCHEMA,
    assert_same_model,
    fit_plaintext_equivalent,
    write_party_files,
)
from tests.support.planning import LAPTOP, plan_groups
from tests.support.trials import run_method


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_party_files(tmp_path_factory.mktemp("parties"))


@pytest.fixture(scope="module")
def trained(directory):
    result = run_fairveil(directory, "run", "study.yaml", "--out", "out")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "1,200 training" in result.stdout
    return pd.read_csv(directory / "out/results.csv").iloc[0]


@pytest.mark.ray
def test_owners_files_train_the_plaintext_model(directory, trained):
    plaintext = fit_plaintext_equivalent(directory)
    assert_same_model(directory / "out" / trained["model"], plaintext)
    assert trained["accuracy"] == pytest.approx(plaintext.output.metrics["accuracy"], abs=0.004)
    assert trained["accuracy"] > 0.75


@pytest.mark.ray
def test_rows_with_valid_checksums_and_a_bad_residue_exit_with_code_2(directory, tmp_path):
    original = read_container(directory / "north.rows", "encrypted-rows")
    block = Block.from_bytes(original.parts[0].read(), "block")
    residues = parse_ciphertext(block.features[0], 4, "feature")
    block.features[0] = serialize_ciphertext(residues)[:-8] + b"\xff" * 8
    write_container(
        bad := tmp_path / "bad.rows",
        "encrypted-rows",
        original.header,
        [block.to_bytes(), *(part.read() for part in original.parts[1:])],
    )
    result = run_fairveil(
        directory, "run", "study.yaml", f"data.encrypted=[{bad}]", "--out", tmp_path / "o"
    )
    assert result.returncode == 2
    assert f"{bad} is invalid: a ciphertext has a residue that is out of range" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.ray
def test_encrypted_rows_score_like_their_table(directory, trained):
    new = directory / "new.csv"
    rows = directory / "new.rows"
    model = directory / "out" / trained["model"]
    table = generate_applicants(4200, seed=4).drop(columns=["group", "approved"])
    header, *lines = table.to_csv(index=False).splitlines()
    totals = f"{table['income'].sum():.2f},,,,Total,"
    lines = ["EUR,%,years,years,,", *lines[:5], ",,,,,", "", "?,?,?,?,?,?", *lines[5:], totals]
    new.write_text("\n".join([header, *lines, ",,,,,", ""]))
    invoke_fairveil("encrypt", directory / "keys/public.key", new, "--to-score", "--out", rows)
    invoke_fairveil("predict", model, new, "--out", directory / "plain.csv")
    invoke_fairveil(
        "predict", model, rows, "--key", directory / "keys/secret.key", "--out", directory / "e.csv"
    )
    plain, actual = (pd.read_csv(directory / name)["score"] for name in ("plain.csv", "e.csv"))
    assert plain.std() > 0.1
    assert list(actual.index[actual.isna()]) == [0, 6, 7, 8, 4204, 4205]
    np.testing.assert_allclose(actual, plain, atol=1e-3)
    assert "has no labels" in get_error_message(directory, f"data.encrypted=[{rows}]")
    with pytest.raises(UserError, match="add --key"):
        invoke_fairveil("predict", model, rows, "--out", directory / "never.csv")


@pytest.mark.ray
@pytest.mark.slow
def test_figures_stay_empty_if_no_row_is_held_out(directory):
    noised = ["data.key_holder_epsilon=4", "method.epsilon=8", "data.holdout=null", "explain=true"]
    result = run_fairveil(directory, "run", "study.yaml", *noised, "--out", "empty")
    assert "scores and explanations stay empty" in result.stdout, result.stderr
    assert "repeated requests included, has ε = 4 at" in result.stdout
    assert "no holdout" in (directory / "empty/report.html").read_text()
    results = pd.read_csv(directory / "empty/results.csv")
    assert results[["accuracy", "dp_gap"]].isna().all(axis=None)
    assert 7.9 < results["epsilon_spent"][0] <= 8


def test_channel_retries_large_request_until_cluster_restarts(monkeypatch):
    monkeypatch.setitem(channel._RETRY_CONFIG["retryPolicy"], "initialBackoff", "1s")
    address, server = f"127.0.0.1:{find_free_port()}", generate_identity(SERVER_NAME)
    own, request = generate_identity("fairveil-key-holder"), bytes(2**23)
    client = channel.ClusterClient(address, server.certificate, own)
    with ThreadPoolExecutor() as executor:
        reply = executor.submit(client.count_columns, request)
        assert wait([reply], timeout=0.5).not_done
        listening = channel.start_server(
            address, server, own.certificate, None, None, SimpleNamespace(count_columns=bytes)
        )
        try:
            assert reply.result() == request
        finally:
            listening.stop(None)


def test_channel_needs_both_pinned_identities(directory):
    address, server = f"127.0.0.1:{find_free_port()}", generate_identity(SERVER_NAME)
    own = read_secret_bundle(directory / "keys/secret.key").identity
    info = channel.ClusterInfo(files=[read_row_file(directory / "north.rows")[0]], resources=LAPTOP)
    listening = channel.start_server(address, server, own.certificate, lambda: info, None, None)
    try:
        assert channel.ClusterClient(address, server.certificate, own).get_cluster_info() == info
        mismatches = [
            (server.certificate, generate_identity("fairveil-key-holder")),
            (generate_identity(SERVER_NAME).certificate, own),
        ]
        for certificate, identity in mismatches:
            with pytest.raises(UserError, match=r"data\.certificate"):
                channel.ClusterClient(address, certificate, identity).get_cluster_info()
    finally:
        listening.stop(None)


def get_error_message(directory, *overrides):
    with pytest.raises(UserError) as caught:
        plan_groups(load_study(directory / "study.yaml", overrides))
    return str(caught.value)


def flip_bit(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: data[:-1], "truncated or altered"),
        (lambda data: data[:40], "truncated or altered"),
        (lambda data: data + b"\n", "truncated or altered"),
        (lambda data: flip_bit(data, len(data) // 2), "truncated or altered"),
        (lambda data: flip_bit(data, -60), "truncated or altered"),
        (lambda data: flip_bit(data, -33), "truncated or altered"),
        (lambda data: data.replace(b"rows 3\n", b"rows 4\n", 1), "newer fairveil"),
        (lambda data: b"", "is not a file of encrypted rows"),
        (lambda data: data, "same file as"),
    ],
)
def test_corrupt_file_is_rejected_by_name(directory, tmp_path, change, expected):
    bad = tmp_path / "bad.rows"
    bad.write_bytes(change((directory / "north.rows").read_bytes()))
    message = get_error_message(directory, f"data.encrypted=[{directory / 'north.rows'}, {bad}]")
    assert message.startswith(str(bad))
    assert expected in message


def test_other_key_or_schema_is_rejected_by_name(directory, tmp_path, keys):
    bundle = read_public_bundle(directory / "keys/public.key")
    others = {
        "key": replace(bundle, public_key=keys[1]),
        "schema": replace(bundle, schema_digest="0" * 64),
    }
    for what, public_bundle in others.items():
        write_row_file(
            tmp_path / what, create_row_file(public_bundle, BlockLayout(block_rows=[64])), [b""]
        )
        message = get_error_message(directory, f"data.encrypted=[{tmp_path / what}]")
        assert message.startswith(str(tmp_path / what))
        assert f"another {what}" in message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("method.kind=logistic", "only `kind: encrypted`"),
        ("method.encryption=none", "only `kind: encrypted`"),
        ("data.train_rows=100", "`train_rows` cannot change"),
        ("data.secret_key=null", "give `secret_key`"),
    ],
)
def test_unsupported_setting_is_rejected_for_encrypted_rows(directory, override, expected):
    assert expected in get_error_message(directory, override)


def test_max_gap_needs_a_holdout(directory):
    assert "data.holdout" in get_error_message(
        directory, "method.max_gap=0.05", "data.holdout=null"
    )


def test_secret_key_is_private_and_never_overwritten(directory, tmp_path):
    secret, table = directory / "keys/secret.key", directory / "north.csv"
    before = secret.read_bytes()
    assert secret.stat().st_mode & 0o777 == 0o600
    assert (
        read_secret_bundle(secret).secret_key.key[-64:]
        not in (directory / "keys/public.key").read_bytes()
    )
    invocations = {
        "never overwritten: rows": ["keys", directory / "schema.yaml", "--out", secret.parent],
        "is a secret key. Expected a public": ["encrypt", secret, table, "--out", tmp_path / "x"],
        "Expected a public key": ["serve", secret, directory / "north.rows"],
        "which is never": ["encrypt", "public.key", table, "--out", secret, "--overwrite"],
    }
    for expected, arguments in invocations.items():
        with pytest.raises(UserError, match=expected):
            invoke_fairveil(*arguments)
    assert secret.read_bytes() == before
    shutil.copy(secret, tmp_path)
    (tmp_path / "secret.key").chmod(0o644)
    assert "chmod 600" in get_error_message(directory, f"data.secret_key={tmp_path / 'secret.key'}")


def test_unknown_group_is_named(directory, tmp_path):
    generate_applicants(100).replace({"B": "C"}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(UserError, match=r"t\.csv: row \d+ has 'C' under 'group'"):
        invoke_fairveil(
            "encrypt", directory / "keys/public.key", tmp_path / "t.csv", "--out", tmp_path / "x"
        )


def test_schema_can_be_derived_from_the_holdout(directory, tmp_path):
    like = (
        f"like: {directory / 'holdout.csv'}\ntarget: approved\npositive: yes\nsensitive: age >= 40"
    )
    (tmp_path / "schema.yaml").write_text(like + "\ndrop: [income]")
    invoke_fairveil("keys", tmp_path / "schema.yaml", "--out", tmp_path)
    public_schema = read_public_bundle(tmp_path / "public.key").schema
    assert (public_schema.labels, public_schema.groups) == (
        ("no", "yes"),
        ("age < 40", "age >= 40"),
    )
    table = read_table(directory / "north.csv")
    assert list(public_schema.encode_labels_and_groups(table, "")[1]) == list(
        table["age"].astype(float) >= 40
    )
    assert "sector = care" in public_schema.inputs.feature_names
    assert not {"age", "income"} & set(public_schema.inputs.feature_names)


def test_owner_encrypts_images(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    state = ImageNetwork(load_backbone(RESNET), bottleneck=4).get_state()
    inputs = Schema(columns=tuple(declare_numeric(f"bottleneck {n}", 0, 1) for n in range(4)))
    network = create_linear_network(np.zeros((1, 4)), np.zeros(1))
    metadata = ModelMetadata(
        method={},
        trained_on="",
        labels=(),
        inputs=inputs,
        baseline_features=[],
        layers=network.get_layer_names(),
        image_column="file",
        vision=state.description,
    )
    pretrained = SavedModel(metadata, network, ImageEncoder("file", state))
    save_model(pretrained.serialize()[0], tmp_path / "pretrained")
    (tmp_path / "schema.yaml").write_text(SCHEMA.split("bounds")[0] + "bottleneck: pretrained")
    files = [path.name for path in write_images(tmp_path, 64)]
    table = generate_applicants(64).assign(file=files)[["file", "group", "approved"]]
    table.to_csv(tmp_path / "faces.csv", index=False)
    table[:24].to_csv(tmp_path / "holdout.csv", index=False)
    invoke_fairveil("keys", tmp_path / "schema.yaml", "--out", tmp_path)
    invoke_fairveil(
        "encrypt", tmp_path / "public.key", tmp_path / "faces.csv", "--out", tmp_path / "rows"
    )

    secrets = read_secret_bundle(tmp_path / "secret.key")
    _, (block, *_) = read_row_file(tmp_path / "rows")
    data = DataConfig(encrypted=["rows"], secret_key="secret.key", holdout=tmp_path / "holdout.csv")
    holdout = load_holdout(secrets.public_bundle.schema, data)
    splits = encode_holdout(
        holdout,
        partition_holdout(holdout, data, 0, NO_GUARANTEE),
        data,
        secrets.public_bundle,
        lambda caches: list(map(fill_chunk, list_missing_chunks(*caches))),
    )
    layout = Layout(5, 2, (64,))
    evaluator = create_evaluator(secrets.public_bundle.evaluation_keys, layout, WorkerResources())
    worker = Worker(evaluator, layout, [BlockSource(0, "rows", block.read)])
    holder = KeyHolder(secrets.secret_key, layout, 5**-0.5, worker)
    features = pretrained.encode(table, str(tmp_path / "faces.csv"))
    x = transform_inputs(features, inputs)
    np.testing.assert_allclose(holder.aggregate_moments().sum(axis=0), x.T @ x, atol=1e-3)

    result = run_method(splits, "encrypted", TrialOptions(aggregator=holder), epochs=1)
    save_model(result.model_files, tmp_path / "model")
    actual = load_model(tmp_path / "model").encode(table[:4], str(tmp_path / "faces.csv"))
    np.testing.assert_allclose(actual, features[:4], atol=0.02)
    assert splits.test.features.std(axis=0).all()


def test_failed_write_leaves_no_file(tmp_path):
    def parts():
        yield b"one"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_container(tmp_path / "x.rows", "encrypted-rows", {}, parts())
    assert not list(tmp_path.iterdir())


def test_encrypt_rejects_a_misfitting_column_and_its_own_input(directory):
    table = generate_applicants(100)
    table.assign(income=table["income"] * 100).to_csv(directory / "cents.csv", index=False)
    for options, cause in [
        (["cents.rows"], "--as-is"),
        (["cents.csv", "--overwrite"], "the input"),
    ]:
        result = run_fairveil(
            directory, "encrypt", "keys/public.key", "cents.csv", "--out", *options
        )
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert not (directory / "cents.rows").exists()


@pytest.mark.parametrize("name", ["public.key", "people.csv"])
def test_index_never_replaces_an_input(directory, tmp_path, name):
    key, table = shutil.copy(directory / "keys/public.key", tmp_path), tmp_path / "people.csv"
    generate_applicants(600).to_csv(table, index_label="person")
    content = (tmp_path / name).read_bytes()
    options = "--id", "person", "--index-out", tmp_path / name, "--overwrite"
    with pytest.raises(UserError, match="Choose another --index-out"):
        invoke_fairveil("encrypt", key, table, "--out", tmp_path / "people.rows", *options)
    assert (tmp_path / name).read_bytes() == content


def test_threshold_of_zero_without_scores_writes_no_training_rows(directory, tmp_path):
    inputs = directory / "keys/public.key", directory / "north.csv"
    with pytest.raises(UserError, match="its scores in --score"):
        invoke_fairveil("encrypt", *inputs, "--threshold", 0, "--out", tmp_path / "audit.rows")
    assert not (tmp_path / "audit.rows").exists()


def test_certificate_without_its_private_key_is_refused(tmp_path):
    identity = load_or_generate_identity(path := tmp_path / "cluster.pem", SERVER_NAME)
    assert load_or_generate_identity(path, SERVER_NAME) == identity
    (tmp_path / "cluster.pem.private").unlink()
    with pytest.raises(UserError, match=r"has no private key .* --certificate"):
        load_or_generate_identity(path, SERVER_NAME)


def test_server_rejects_a_request_for_per_row_outputs(directory):
    with RaySession() as session:
        service = WorkerService(
            read_public_bundle(directory / "keys/public.key"), [directory / "north.rows"], session
        )
        sharding = channel.ShardingRequest(
            fingerprint="other", plan=plan_sharding(Layout(5, 2, (700,)), LAPTOP, WorkerRequest(1))
        )
        for task, message in [
            ("outputs", "no output for a single row"),
            ("gradient", "other files"),
        ]:
            with pytest.raises(ValueError, match=message):
                service.execute_request(
                    sharding, Request(task=task, weights=[b"x"], packing_factor=8).to_bytes()
                )
