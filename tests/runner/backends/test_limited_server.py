"""`fairveil serve --max-epsilon`, with a key holder that does not follow the protocol."""

import re
import shutil
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pandas as pd
import pytest
from opacus.accountants.analysis.gdp import eps_from_mu
from scipy.optimize import brentq
from sklearn.metrics import roc_auc_score

import fairveil
from fairveil.core.errors import UserError, WorkersLostError
from fairveil.models.ckks.decryption import decrypt_lane_means, decrypt_sums
from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.messages import (
    CountRequest,
    HistogramRequest,
    MomentRequest,
    Request,
    StratumRequest,
)
from fairveil.models.ckks.parameters import COUNT_SCALE, MOMENT_SCALE
from fairveil.models.linear.inputs import transform_inputs
from fairveil.models.privacy.server_ledger import RefusedRequestError
from fairveil.runner.backends.channel import start_server
from fairveil.runner.backends.server import LimitedService
from fairveil.runner.backends.transport import SERVER_NAME
from fairveil.runner.config.study import load_study
from fairveil.tasks.io.container import read_container, write_container
from fairveil.tasks.multiparty.identity import load_or_generate_identity
from fairveil.tasks.multiparty.index_files import read_index
from fairveil.tasks.multiparty.key_files import read_public_bundle, read_secret_bundle
from fairveil.tasks.multiparty.row_files import read_row_file, write_row_file
from fairveil.tasks.splits.identifiers import normalize_identifiers
from tests.support.commands import find_free_port, invoke_fairveil
from tests.support.parties import SCHEMA, write_split_tables
from tests.support.planning import plan_groups

ADDRESS = f"127.0.0.1:{find_free_port()}"
STUDY = f"""
data: {{cluster: "{ADDRESS}", certificate: cluster.pem, secret_key: keys/secret.key}}
method: {{kind: encrypted, max_gap: 0.1}}
"""
INDEXED = "--id id --index people.index"
ROWS = ("employer.rows", "hr.rows")
SCORES = (*ROWS, "employer.scores")
# The noise of a release that takes a third of ε = 8, by Opacus, with the allowance for CKKS error.
MIN_STD = 1.02 * 3**0.5 / brentq(lambda mu: eps_from_mu(mu=mu, delta=1e-5) - 8, 0.5, 3)


def invoke(command):
    return invoke_fairveil(*command.split())


def open_service(ledger, names=ROWS, key="keys/public.key", log=print):
    return LimitedService(read_public_bundle(Path(key)), list(map(Path, names)), 8, ledger, log)


@contextmanager
def serve(ledger, names=ROWS):
    """Serve by gRPC in this process, and yield the list of the server's log lines."""
    service = open_service(ledger, names, log=(lines := []).append)
    server = start_server(
        ADDRESS,
        load_or_generate_identity(Path("cluster.pem"), SERVER_NAME),
        read_public_bundle(Path("keys/public.key")).certificate,
        service.get_cluster_info,
        service.execute_request,
        service.count_service,
    )
    try:
        yield lines
    finally:
        server.stop(None).wait()


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Yield the joined table in the index's order, from a directory with both parties' files."""
    with chdir(directory := tmp_path_factory.mktemp("limited")):
        table = write_split_tables(directory)
        Path("schema.yaml").write_text(SCHEMA)
        Path("study.yaml").write_text(STUDY)
        invoke("keys schema.yaml --out keys")
        encrypt = "encrypt keys/public.key"
        invoke(f"{encrypt} employer.csv --id id --index-out people.index --out employer.rows")
        invoke(f"{encrypt} hr.csv {INDEXED} --out hr.rows")
        invoke(f"{encrypt} employer.csv {INDEXED} --score old_score --out employer.audit")
        index = read_index(Path("people.index"), read_public_bundle(Path("keys/public.key")))
        yield table.iloc[index.find_rows(normalize_identifiers(table["id"], ""))]


@pytest.fixture(scope="module")
def scored_ledger(table):
    """Return the ledger after the default study in `out` has trained, and has been scored."""
    with serve(ledger := Path("scored.sqlite")):
        invoke("run study.yaml --out out")
    shutil.copy("out/scoring.request", ".")
    invoke(f"score keys/public.key employer.csv scoring.request {INDEXED} --out employer.scores")
    return ledger


@pytest.fixture(scope="module")
def grid_scores(scored_ledger):
    """Return the name of the scores for a request of four trials, which repeats its candidates."""
    container = read_container(Path("scoring.request"), "scoring-request")
    header, parts = container.header | {"trial_count": 4}, [container.parts[0].read()] * 2
    write_container(Path("grid.request"), "scoring-request", header, parts)
    invoke(f"score keys/public.key employer.csv grid.request {INDEXED} --out grid.scores")
    return "grid.scores"


@pytest.fixture
def ledger(table, tmp_path):
    return tmp_path / "ledger"


def get_secret_key():
    return read_secret_bundle(Path("keys/secret.key")).secret_key


def create_request(request_class, *names, parts=("training",), noise_std=0.0, **fields):
    digests = [read_row_file(Path(name), verify=False)[0].digest for name in names]
    request = request_class(digests=digests, parts=list(parts), noise_std=noise_std, **fields)
    return request.to_bytes()


def create_count_request(*names, **fields):
    (column_set,) = read_row_file(Path(names[0]), verify=False)[0].column_sets or ["audit"]
    return create_request(CountRequest, *names, column_set=column_set, **fields)


def measure_noise_std(reply, scale):
    """Return the standard deviation in the lanes of the last 60 sums, which no request uses."""
    lanes = decrypt_sums(get_secret_key(), reply, 256)[-60:] / scale
    return np.std([lanes.real, lanes.imag])


def test_request_for_no_noise_gets_the_servers_noise_on_the_right_sums(table, ledger):
    service = open_service(ledger).count_service
    moments = service.sum_moments(create_request(MomentRequest, "employer.rows", order=2))
    assert measure_noise_std(moments, MOMENT_SCALE) == pytest.approx(MIN_STD, rel=0.06)
    strata = service.sum_strata(create_request(StratumRequest, "employer.rows"))
    assert measure_noise_std(strata, 4 * COUNT_SCALE) == pytest.approx(MIN_STD, rel=0.06)

    bundle, rows = read_public_bundle(Path("keys/public.key")), table[:3150]
    x = transform_inputs(bundle.encode_inputs(rows, ""), bundle.schema.inputs)
    indicators = [rows["group"].eq("A"), rows["group"].eq("B"), rows["group"].isna()]
    expected = (indicators * np.where(rows["approved"] == "yes", 1j, 1) @ x).T.ravel()
    actual = decrypt_lane_means(get_secret_key(), strata, expected.size)
    np.testing.assert_allclose(actual, expected, atol=5 * MIN_STD)


@pytest.mark.parametrize(
    ("name", "columns", "norm"),
    [
        ("employer.audit", [0, 1], 1),
        ("employer.audit", range(2, 26), 1),
        ("employer.audit", range(26), 2**0.5),
        ("employer.scores", range(2, 26), (24 * 0.75) ** 0.5),  # 24 models, and no bins
    ],
)
def test_noise_follows_the_norm_of_the_requested_columns(
    scored_ledger, ledger, name, columns, norm
):
    service = open_service(ledger, [*ROWS, name]).count_service
    reply = service.count_columns(create_count_request(name, parts=["test"], columns=list(columns)))
    assert measure_noise_std(reply, 4 * COUNT_SCALE) == pytest.approx(norm * MIN_STD, rel=0.06)


def test_histogram_gets_the_servers_noise(scored_ledger, ledger):
    service = open_service(ledger, SCORES).count_service
    fields = {"column_set": read_row_file(Path(SCORES[2]))[0].column_sets[0], "candidate": 3}
    request = create_request(HistogramRequest, SCORES[2], parts=["test"], **fields)
    noise_std = measure_noise_std(service.sum_histograms(request), MOMENT_SCALE)
    assert noise_std == pytest.approx(MIN_STD, rel=0.06)
    with pytest.raises(RefusedRequestError, match="test rows alone"):  # else charged to others
        service.sum_histograms(create_request(HistogramRequest, SCORES[2], **fields))


@pytest.mark.parametrize("noise_std", [-1.0, np.nan, np.inf])
def test_invalid_noise_is_refused(ledger, noise_std):
    fields = msgpack.unpackb(create_request(MomentRequest, "employer.rows", order=2))
    with pytest.raises(MalformedDataError, match="not a MomentRequest"):
        open_service(ledger).count_service.sum_moments(
            msgpack.packb(fields | {"noise_std": noise_std})
        )


@pytest.mark.parametrize("task", ["gradient", "outputs", "moments"])
def test_request_with_weights_is_refused_by_name(ledger, task):
    request = Request(task=task, weights=[], packing_factor=1).to_bytes()
    with pytest.raises(RefusedRequestError, match=f"--max-epsilon it refuses .* '{task}'"):
        open_service(ledger).execute_request(None, request)


def test_request_that_counts_a_person_twice_is_refused(grid_scores, ledger):
    assert len(read_row_file(Path(grid_scores))[0].column_sets) == 1
    service = open_service(ledger, [*SCORES, grid_scores]).count_service
    for names, columns, expected in [
        (["employer.scores"], [1, 1], "each column once"),
        (["employer.scores", grid_scores], [1], "have the same people"),
        (["employer.rows"], [1], "cannot read .*employer.rows, a file of rows"),
    ]:
        with pytest.raises(RefusedRequestError, match=expected):
            service.count_columns(create_count_request(*names, parts=["test"], columns=columns))


def spend_limit(ledger):
    """Make three different requests, each to a restarted server, and return their replies."""
    return [
        open_service(ledger).count_service.sum_moments(
            create_request(MomentRequest, "employer.rows", order=2, parts=parts)
        )
        for parts in (["training"], ["training", "test"], [])
    ]


def test_restarted_server_repeats_its_replies_and_refuses_past_the_limit(ledger):
    assert spend_limit(ledger) == spend_limit(ledger)
    service = open_service(ledger).count_service
    assert "ε = 8 of 8" in service.describe_spending()
    with pytest.raises(RefusedRequestError, match="over --max-epsilon 8"):
        service.sum_strata(create_request(StratumRequest, "employer.rows", noise_std=100.0))


def test_reply_with_huge_noise_is_not_free(ledger):
    service = open_service(ledger).count_service
    service.sum_moments(create_request(MomentRequest, "employer.rows", order=2, noise_std=1e5))
    assert float(re.search(r"ε = ([\d.]+)", service.describe_spending())[1]) > 0.01


def test_ledger_recognizes_the_people_under_a_new_key_schema_and_index(table, ledger):
    spend_limit(ledger)
    Path("other.yaml").write_text(SCHEMA.replace(", years_employed: [0, 40]", ""))
    invoke("keys other.yaml --out other")
    edited = table.dropna(axis="columns").assign(income=table["income"] + 1, group="A")
    for name, rows, expected in [
        ("same", edited, "8"),
        ("rest", edited.assign(id=edited["id"] + "x", debt_ratio=0.5), "0"),
    ]:
        rows.to_csv(f"{name}.csv", index=False)
        options = f"--sums-only --no-copies --id id --index-out {name}.index --out {name}.rows"
        invoke(f"encrypt other/public.key {name}.csv {options}")
        service = open_service(ledger, [f"{name}.rows"], "other/public.key")
        assert f"ε = {expected} of 8" in service.count_service.describe_spending()
    assert not service.get_cluster_info().files[0].people_keys


def test_file_that_the_ledger_cannot_recognize_is_refused(ledger):
    file, parts = read_row_file(Path("employer.rows"))
    old = file.model_copy(update={"people_keys": ()})
    write_row_file(Path("old.rows"), old, (part.read() for part in parts))
    with pytest.raises(UserError, match=r"old\.rows is from an earlier release"):
        open_service(ledger, ["old.rows", "hr.rows"])


@pytest.mark.parametrize("indicators", [(1e6, 0, 0), (3, -2, 0), (1, 1, 1)])
def test_forged_indicators_of_one_person_mask_the_reply(ledger, monkeypatch, tmp_path, indicators):
    """The honest groups are served first, so the stored reply must not answer for the new ones."""

    def forge_groups(groups, group_count):
        forged = (groups == np.arange(group_count)[:, None]).astype(complex)
        forged[:, 0] = indicators
        return forged

    request = create_request(StratumRequest, "employer.rows")
    open_service(ledger).count_service.sum_strata(request)
    monkeypatch.setattr("fairveil.models.ckks.owner._encode_groups", forge_groups)
    invoke(f"encrypt keys/public.key hr.csv {INDEXED} --out {tmp_path}/forged.rows")
    service = open_service(ledger, ["employer.rows", tmp_path / "forged.rows"]).count_service
    noise_std = measure_noise_std(service.sum_strata(request), 4 * COUNT_SCALE)
    assert noise_std > 5 * np.linalg.norm(indicators) * MIN_STD


def test_noise_needs_no_evaluation_key(ledger):
    bundle = read_public_bundle(Path("keys/public.key"))
    bundle = replace(bundle, evaluation_keys=None)
    service = LimitedService(bundle, list(map(Path, ROWS)), 8, ledger, print).count_service
    reply = service.sum_moments(create_request(MomentRequest, "employer.rows", order=2))
    assert measure_noise_std(reply, MOMENT_SCALE) == pytest.approx(MIN_STD, rel=0.06)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("method.epochs=2", "takes no gradient steps.* Remove method.epochs"),
        ("data.key_holder_epsilon=null", "returns no exact sums"),
    ],
)
def test_study_that_the_server_would_refuse_spends_nothing(ledger, override, expected):
    with serve(ledger) as lines, pytest.raises(UserError, match=expected):
        plan_groups(load_study(Path("study.yaml"), [override]))
    assert not lines


def test_study_past_the_limit_gets_the_servers_reason(ledger, tmp_path):
    spend_limit(ledger)
    with serve(ledger), pytest.raises(WorkersLostError, match=r"refused: .*over --max-epsilon 8"):
        invoke(f"run study.yaml --out {tmp_path}/out")


def test_repeated_study_costs_nothing_and_has_an_auc_under_its_bound(table, scored_ledger, ledger):
    shutil.copy(scored_ledger, ledger)
    with serve(ledger, SCORES) as lines:
        invoke("run study.yaml --out again")
    assert [line.split()[0] for line in lines] == ["Repeated"] * 2 + ["Answered"] * 3
    assert all("ε = 4.18 of 8" in line for line in lines)
    (result,), test = pd.read_csv("again/results.csv").itertuples(), table[-1800:]
    auc = roc_auc_score(test["approved"], fairveil.predict(f"again/{result.model}", test)["score"])
    assert result.auc == pytest.approx(auc, abs=0.02)
    assert result.auc_low < auc < result.auc_high
    groups = pd.read_csv("again/groups.csv")
    assert "auc" not in groups or groups["auc"].isna().all()


def test_trials_of_a_grid_divide_one_studys_budget(scored_ledger, grid_scores, ledger):
    """Each trial may count another candidate on the test rows."""
    shutil.copy(scored_ledger, ledger)
    with serve(ledger, [*ROWS, grid_scores]) as lines:
        invoke("run study.yaml --out grid")
    noise_stds = [float(line.split("deviation ")[1].split(". ")[0]) for line in lines[-2:]]
    assert noise_stds == pytest.approx(MIN_STD * 2 / np.sqrt([0.75, 0.25]), rel=0.01)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--max-epsilon 0", "--max-epsilon is 0"),
        ("--max-epsilon nan", "--max-epsilon is nan"),
        ("--ledger file", "requires --max-epsilon"),
        ("--address 127.0.0.1:99999", "Give HOST or HOST:PORT"),
    ],
)
def test_invalid_options_are_refused(options, expected):
    with pytest.raises(UserError, match=expected):
        invoke(f"serve public.key employer.rows {options}")
