"""A study of owners' files, in one process: the noise in every reply that its key holder decrypts.

The log of draws gives the same ε whether or not a part of the rows gets noise. So these tests
measure the noise in the decrypted slots that hold no sum.
"""

import json
import shutil
from contextlib import chdir, contextmanager

import numpy as np
import pytest
from opacus.accountants.analysis.gdp import eps_from_mu
from scipy.optimize import brentq

from fairveil.core.errors import UserError
from fairveil.models.ckks.packing import unpack_slots
from fairveil.models.ckks.parameters import COUNT_SCALE, MOMENT_SCALE
from fairveil.models.ckks.secret_key import SecretKey
from fairveil.models.privacy.cluster_noise import ClusterNoise, compute_logged_epsilon
from fairveil.models.privacy.mechanisms import GaussianMechanism
from fairveil.runner.backends.location import open_owner_location
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.attempts import TrialCallbacks, attempt_trial, get_steps_directory
from fairveil.runner.execution.encrypted_rows import GroupSetup
from fairveil.runner.execution.groups import open_group
from fairveil.runner.storage.directory import NOISE_LOG_FILE, UNFINISHED_DIRECTORY
from fairveil.tasks.config import DataConfig
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.multiparty.count_client import CountClient, Selection
from fairveil.tasks.multiparty.counted_columns import encode_columns
from fairveil.tasks.multiparty.key_files import read_public_bundle
from fairveil.tasks.multiparty.owner_scorer import CANDIDATES_FILE
from fairveil.tasks.multiparty.row_files import AUDIT_COLUMN_SET
from fairveil.tasks.multiparty.scoring_requests import write_scoring_request
from fairveil.tasks.trial import TrialOptions
from tests.support.commands import invoke_fairveil
from tests.support.parties import SCHEMA
from tests.support.planning import plan_groups

STUDY = """
data: {encrypted: [owner.rows], secret_key: keys/secret.key}
method: {kind: encrypted, epsilon: 8}
explain: false
"""
ALLOWANCE = 1.02
# The noise of one release that has the default ε of 8, by Opacus.
MULTIPLIER = 1 / brentq(lambda mu: eps_from_mu(mu=mu, delta=1e-5) - 8, 0.5, 3)


def invoke_command(directory, command):
    with chdir(directory):
        invoke_fairveil(*command.split())


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with keys, and an owner's table of which 100 rows are in no group."""
    directory = tmp_path_factory.mktemp("owner")
    (directory / "schema.yaml").write_text(SCHEMA)
    (directory / "study.yaml").write_text(STUDY)
    table = generate_applicants(1500)
    table.loc[:99, "group"] = "X"
    table.to_csv(directory / "owner.csv", index_label="id")
    invoke_command(directory, "keys schema.yaml --out keys")
    return directory


@pytest.fixture(scope="module")
def scored_directory(directory):
    """Return `directory` once the study in `out` waits for scores, and the owner has sent them."""
    inputs = "keys/public.key owner.csv --id id"
    invoke_command(directory, f"encrypt {inputs} --groups A,B --index-out index --out owner.rows")
    assert run_attempt(plan_group(directory), directory / "out").status == "waiting"
    (candidates_path,) = directory.rglob(CANDIDATES_FILE)
    key_id = read_public_bundle(directory / "keys/public.key").key_id
    write_scoring_request(directory / "request", key_id, [candidates_path.read_bytes()])
    invoke_command(directory, f"score {inputs} request --index index --out scores")
    return directory


@pytest.fixture(scope="module")
def audit_location(directory):
    invoke_command(
        directory, "encrypt keys/public.key owner.csv --score debt_ratio --groups A,B --out audit"
    )
    data = DataConfig(encrypted=[directory / "audit"], secret_key=directory / "keys/secret.key")
    return open_owner_location(data)


@pytest.fixture
def replies(monkeypatch):
    """Return a list that records each decrypted reply as [sum, lane]."""
    recorded, decrypt = [], SecretKey.decrypt

    def record_reply(self, ciphertexts, name):
        recorded.append(unpack_slots(slots := decrypt(self, ciphertexts, name)))
        return slots

    monkeypatch.setattr(SecretKey, "decrypt", record_reply)
    return recorded


def measure_noise_std(reply):
    """Return the standard deviation in the last 100 sums of `reply`, which no request uses."""
    return np.std([reply[-100:].real, reply[-100:].imag])


def plan_group(directory, *overrides):
    with chdir(directory):
        return plan_groups(load_study(directory / "study.yaml", overrides))[0]


@contextmanager
def open_key_holder(group, output_directory):
    (output_directory / "records").mkdir(parents=True, exist_ok=True)
    (steps_root := output_directory / UNFINISHED_DIRECTORY).mkdir(exist_ok=True)
    callbacks = TrialCallbacks(None, None, None)
    with (
        RaySession() as session,
        open_group(group, GroupSetup(session, steps_root), callbacks) as (key_holder, _),
    ):
        yield key_holder


def run_attempt(group, output_directory):
    (planned,) = group.pending
    steps_directory = get_steps_directory(output_directory / UNFINISHED_DIRECTORY, 0)
    with open_key_holder(group, output_directory) as key_holder:
        method, splits = planned.trial.configuration.method, planned.dataset.splits
        options = TrialOptions(planned.trial.seed)
        return attempt_trial(method, splits, options, key_holder, steps_directory).record


def resume_trial(directory, output_directory):
    """Attempt the trial with the owner's scores, on a copy of the study's output directory."""
    if not output_directory.exists():
        shutil.copytree(directory / "out", output_directory)
    record = run_attempt(plan_group(directory, "data.scores=[scores]"), output_directory)
    assert record.status == "finished", record.error
    return record


def create_client(location, noise):
    """Return a client, and the selection of all the audited rows."""
    client = CountClient(location.keys.secret_key, 2, location.get_count_service(), noise)
    return client, Selection(location.files, AUDIT_COLUMN_SET)


def test_held_out_counts_get_the_cluster_noise_that_is_logged(scored_directory, tmp_path, replies):
    resume_trial(scored_directory, tmp_path / "out")
    expected = MULTIPLIER / np.sqrt([1, 0.75, 0.25])  # validation, test, and the test scores
    actual = [measure_noise_std(reply) / COUNT_SCALE / 4 for reply in replies]  # a mean of 16 lanes
    np.testing.assert_allclose(actual, ALLOWANCE * expected, rtol=0.04)
    lines = (tmp_path / "out" / NOISE_LOG_FILE).read_text().splitlines()
    draws = [json.loads(line) for line in lines if line]
    assert [draw[0] for draw in draws] == ["training", "validation", "test", "test"]
    np.testing.assert_allclose([draw[3] for draw in draws[1:]], expected, rtol=1e-3)


def test_held_out_counts_also_get_the_key_holder_noise(scored_directory, tmp_path, monkeypatch):
    """The cluster knows its own noise, so `method.epsilon` needs a release of each count."""
    release, sensitivities = GaussianMechanism.release, []

    def record_release(self, total, *, sensitivity):
        sensitivities.append(sensitivity)
        return release(self, total, sensitivity=sensitivity)

    monkeypatch.setattr(GaussianMechanism, "release", record_release)
    resume_trial(scored_directory, tmp_path / "out")
    assert sensitivities == pytest.approx([ALLOWANCE] * 3)


def test_resumed_trial_decrypts_nothing_twice(scored_directory, tmp_path, replies):
    first, second = (resume_trial(scored_directory, tmp_path / "out") for _ in range(2))
    assert len(replies) == 3
    assert first.metrics["accuracy"] == second.metrics["accuracy"]


def test_stored_moments_cover_the_training_rows_with_the_logged_noise(
    scored_directory, tmp_path, replies
):
    with open_key_holder(plan_group(scored_directory), tmp_path) as key_holder:
        row_count = key_holder.aggregate_moments()[:, -1, -1].sum() / key_holder.constant**2
    assert row_count == pytest.approx(sum(key_holder.batch_sizes) * 1400 / 1500, rel=0.05)
    actual = [measure_noise_std(reply) / MOMENT_SCALE for reply in replies]
    np.testing.assert_allclose(actual, ALLOWANCE * MULTIPLIER / np.sqrt([0.6, 0.4]), rtol=0.04)


def test_other_files_of_the_same_people_add_to_epsilon(scored_directory, tmp_path):
    """A new index holds out other people, so a row may be a training row and then a test row."""
    options = "--id id --groups A,B --index-out index-2 --out second.rows"
    invoke_command(scored_directory, f"encrypt keys/public.key owner.csv {options}")
    with open_key_holder(plan_group(scored_directory), tmp_path):
        pass
    encryption = plan_group(scored_directory, "data.encrypted=[second.rows]").encryption
    rows, splits = encryption.dataset.source.encrypted_rows, encryption.dataset.splits
    setup = GroupSetup(None, tmp_path / UNFINISHED_DIRECTORY)
    with rows.open_key_holder(splits, encryption.plan, setup) as key_holder:
        key_holder.noise.record_draw("test", MULTIPLIER)
    epsilon, _ = compute_logged_epsilon(tmp_path / NOISE_LOG_FILE, has_one_split=True)
    assert epsilon == pytest.approx(12.3, abs=0.05)


def test_noise_grows_with_the_norm_of_a_row_over_all_candidates(audit_location, tmp_path):
    client, selection = create_client(audit_location, ClusterNoise(8, 1e-5, tmp_path / "log"))
    row_norm = np.linalg.norm(encode_columns(np.array([[True], [False], [True]]), None))
    noise_std = client.count_decisions(selection, [0, 1, 2]).noise_std
    assert noise_std == pytest.approx(ALLOWANCE * MULTIPLIER * row_norm, rel=1e-3)


def test_noised_counts_are_rounded_to_the_grid_of_their_noise(audit_location, tmp_path):
    client, selection = create_client(audit_location, ClusterNoise(8, 1e-5, tmp_path / "log"))
    sums, noise_std = client.count_decisions(selection, [0])
    assert not (sums % 2.0 ** (round(np.log2(noise_std)) - 12)).any()


def test_all_lanes_hold_the_total_of_the_rows_that_are_not_null(audit_location, replies):
    client, selection = create_client(audit_location, None)
    sums, _ = client.count_decisions(selection, [0])
    assert 2 * sums[0].sum() == pytest.approx(1400, abs=0.01)
    assert np.abs(replies[0] - replies[0][:, :1]).max() < 0.01 * COUNT_SCALE


def test_table_with_too_few_rows_is_refused(directory):
    generate_applicants(63).to_csv(directory / "few.csv", index=False)
    with pytest.raises(UserError, match="63 training rows"):
        invoke_command(directory, "encrypt keys/public.key few.csv --out few.rows")
