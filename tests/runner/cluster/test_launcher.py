"""cluster.yaml as shipped, on a head and two workers. The tests share them, and run in order."""

import re
import shutil
import zipfile
from contextlib import chdir, contextmanager
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from safetensors.numpy import load_file

from fairveil.models.system.resources import ComputeResources
from fairveil.runner.config.study import load_study
from fairveil.tasks.io.container import read_container
from fairveil.tasks.multiparty.key_files import read_secret_bundle
from fairveil.tasks.multiparty.row_files import read_row_file
from tests.support import hosts
from tests.support.commands import ROOT, invoke_fairveil, wait_until, write_loans
from tests.support.parties import (
    STUDY,
    write_party_files,
    write_split_tables,
)
from tests.support.planning import plan_groups
from tests.support.trials import create_aggregator

pytestmark = [pytest.mark.ray, pytest.mark.root]
SUBMIT = "ray submit cluster.yaml runner/submit.py"
SUBMIT_JOB = ". .fairveil-env; ray job submit --address http://127.0.0.1:8265"
PLUGIN = """
import socket, time
from sklearn.linear_model import LogisticRegression

class HostRecorder(LogisticRegression):
    def fit(self, X, y):
        time.sleep(3)  # so that the head cannot run them all
        self.host_ = socket.gethostname()
        return super().fit(X, y)
"""
OWN_CLUSTER_STUDY = """
method: {kind: encrypted, epochs: 12, workers: 3}
grid: {method.encryption: [none, ckks]}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := hosts.get_skip_reason():
        pytest.skip(reason)
    with hosts.start_network(tmp_path_factory.mktemp("hosts"), nodes=3) as machines:
        submitter, head, first, second = machines
        home = submitter.home
        for name in ("fairveil", "runner", "tasks", "models", "configs"):
            shutil.copytree(ROOT / name, home / name, symlinks=True)
        for name in ("pyproject.toml", "setup.py", "README.md", ".python-version"):
            shutil.copy(ROOT / name, home)
        text = (ROOT / "cluster.yaml").read_text().replace("USER", "root")
        for name, node in {"HEAD": head, "FIRST_WORKER": first, "SECOND_WORKER": second}.items():
            text = text.replace(f"{name}_ADDRESS", node.address)
        (home / "cluster.yaml").write_text(text)
        (home / "inputs").mkdir()
        write_loans(home / "inputs", OWN_CLUSTER_STUDY)
        shutil.copy(home / "inputs/loans.csv", home / "configs")  # as a careless user might
        submitter.run("ray up cluster.yaml --yes --disable-usage-stats")
        yield machines


def list_plaintext_rows(home):
    """Training rows in each form that they take."""
    splits = (
        plan_groups(load_study(home / "inputs/study.yaml"), ComputeResources(4, 2**33))[0]
        .datasets[0]
        .splits
    )
    lines = (home / "inputs/loans.csv").read_bytes().splitlines()
    forms = {
        "text": lines[1:],
        "encoded": splits.train.features,
        "scaled": create_aggregator(splits).x,
    }
    return {f"{name} {i}": bytes(form[i]) for name, form in forms.items() for i in (0, 99, 500)}


def sample_bytes(name, data):
    return {f"{name} {i}": data[len(data) * i // 4 :][:32] for i in (1, 2, 3)}


@contextmanager
def serve_files(submitter, head, *names):
    submitter.run(
        f"mkdir -p outbox; cd key-holder; cp keys/public.key {' '.join(names)} ../outbox; cd ..;"
        "ray rsync-up cluster.yaml outbox/ fairveil/inputs/"
    )
    paths = " ".join(f"inputs/{name}" for name in ("public.key", *names))
    server, stdout = submitter.start(f"{SUBMIT} serve {paths}"), ""
    while "key holder needs" not in stdout:
        stdout += (line := server.stdout.readline())
        assert line, stdout
    assert "2 of 2 worker nodes have joined" in stdout
    assert "WARNING" not in stdout
    yield
    head.run("kill $(grep -al 'submit.py.serv[e]' /proc/[0-9]*/cmdline | cut -d/ -f3)")
    server.communicate(timeout=60)


@pytest.mark.slow
def test_remote_cluster_trains_on_split_columns_and_receives_only_ciphertexts(cluster):
    submitter, head, *workers = cluster
    own = submitter.home / "key-holder"
    own.mkdir()
    write_split_tables(write_party_files(own), 9000)
    remote = (
        f"cluster: '{head.address}:7443', certificate: cluster.pem, secret_key: keys/secret.key"
    )
    (own / "remote.yaml").write_text(
        f"data: {{{remote}}}\nmethod: {{kind: encrypted, max_gap: 0.1}}"
    )
    owner, study = "keys/public.key --id id", "cd key-holder; fairveil run remote.yaml --out out"
    with chdir(own):
        invoke_fairveil(
            *f"encrypt {owner} employer.csv --index-out index --out employer.rows".split()
        )
        invoke_fairveil(*f"encrypt {owner} hr.csv --index index --out hr.rows".split())
    with serve_files(submitter, head, "employer.rows", "hr.rows"):
        submitter.run("ray rsync-down cluster.yaml fairveil/cluster.pem key-holder/cluster.pem")
        assert "waiting for the scores" in submitter.run(study)
    request = Path(shutil.copy(own / "out/scoring.request", own))
    with chdir(own):
        invoke_fairveil(
            *f"score {owner} employer.csv out/scoring.request --index index --out scores".split()
        )
    with serve_files(submitter, head, "employer.rows", "hr.rows", "scores"):
        submitter.run(study)
    (result,) = pd.read_csv(own / "out/results.csv").itertuples()
    assert (result.accuracy > 0.75, result.validation_dp_gap <= 0.1) == (True, True)

    secrets = read_secret_bundle(own / "keys/secret.key")
    private = sample_bytes("key", secrets.secret_key.key) | {
        "tls": secrets.identity.private_key.split(b"\n")[2][:24]
    }
    private |= sample_bytes(
        "weights", (own / "out/models/trial-0000/weights.safetensors").read_bytes()
    )
    private |= {name: (own / name).read_bytes()[200:250] for name in ("employer.csv", "hr.csv")}
    private |= sample_bytes("index", (own / "index").read_bytes())
    private |= sample_bytes(
        "candidates", read_container(request, "scoring-request").parts[0].read()
    )
    ciphertexts = {}
    for name in ("employer.rows", "hr.rows"):
        for index, block in enumerate(read_row_file(own / name)[1]):
            ciphertexts |= sample_bytes(f"{name} {index}", block.read())
    receiver_count = 0
    for node in (head, *workers):
        seen = node.find_needles(private | ciphertexts)
        assert seen <= set(ciphertexts)
        receiver_count += bool(seen)
    assert receiver_count >= 2  # so the search can find what a worker node received


@pytest.mark.slow
def test_own_cluster_keeps_the_secret_key_on_the_head(cluster):
    submitter, head, *workers = cluster
    own = submitter.home / "key-holder"
    (own / "study.yaml").write_text(STUDY)
    submitter.run(
        "rm -r key-holder/out key-holder/*.request;"
        "ray rsync-up cluster.yaml key-holder/ fairveil/inputs/own/;"
        f"{SUBMIT} inputs/own/study.yaml name=owners repeats=2 method.workers=2 method.epochs=1"
    )
    needles = sample_bytes("key", read_secret_bundle(own / "keys/secret.key").secret_key.key)
    assert head.find_needles(needles) == set(needles)
    assert not any(worker.find_needles(needles) for worker in workers)


def test_own_cluster_keeps_rows_and_weights_and_survives_a_dead_node(cluster):
    submitter, head, *workers = cluster
    submitter.run("ray rsync-up cluster.yaml inputs/ fairveil/inputs/")
    study = submitter.start(f"{SUBMIT} -- inputs/study.yaml method.fairness_weight=3 --out own")
    out = head.home / "fairveil/own"
    wait_until(
        lambda: list(out.glob(".unfinished/*/step-000004.npz")) or study.poll() is not None, 600
    )
    with np.load(next(out.glob(".unfinished/*/step-000004.npz"))) as step:
        raw_weights = sample_bytes("step weights", step["arr_0"].tobytes())
    # One block has one actor, on either node. Later tests expect the dead node to be the last.
    workers.sort(key=lambda node: node.run("grep -ls WorkerActo[r] /proc/*/cmdline || true"))
    cluster[2:] = workers
    workers[1].run("grep -qs WorkerActo[r] /proc/*/cmdline")
    workers[1].power_off()
    assert not (out / "results.csv").exists()
    stdout, _ = study.communicate(timeout=900)
    assert study.returncode == 0, stdout
    assert "The other 2 get ciphertexts only" in stdout
    files = sorted(out.glob("models/*/weights.safetensors"))
    plaintext, model = map(load_file, files)
    for name in plaintext:
        np.testing.assert_allclose(model[name], plaintext[name], atol=0.02)

    private = list_plaintext_rows(submitter.home) | raw_weights
    for number, file in enumerate(files):
        private |= sample_bytes(f"weights {number}", file.read_bytes())
    assert head.find_needles(private) >= {"text 0", "weights 0 1"}
    assert not any(worker.find_needles(private) for worker in workers)


@pytest.mark.slow
def test_plaintext_grid_with_a_plugin_runs_on_all_nodes(cluster):
    submitter, head, worker, _ = cluster
    (head.home / "fairveil/inputs/models.py").write_text(PLUGIN)  # on the head alone
    grid = "method.kind=models:HostRecorder grid=null grid.method.alpha=[1,2,3] repeats=2"
    config = head.home / "ray_bootstrap_config.yaml"  # spares the wait for the dead node
    config.write_text(config.read_text().replace('"min_workers": 2', '"min_workers": 1'))
    job = f"python -m fairveil.runner.submit inputs/study.yaml {grid} --out spread"
    stdout = head.run(f"{SUBMIT_JOB} -- {job}")
    assert "1 other node(s) get the rows in plaintext" in stdout
    paths = (head.home / "fairveil/spread").glob("models/*/estimator.skops")
    schemas = [zipfile.ZipFile(path).read("schema.json").decode() for path in paths]
    assert len(schemas) == 6
    assert any(worker.disk.name in schema for schema in schemas)
    refused = head.run(
        f"{SUBMIT_JOB} --working-dir fairveil/configs -- fairveil run ~/fairveil/inputs/study.yaml",
        1,
    )
    assert "this job has a working_dir" in refused
    assert worker.find_needles(
        list_plaintext_rows(submitter.home)
    )  # so the search above can find rows


def test_fetch_copies_results_and_artifacts(cluster):
    submitter = cluster[0]
    submitter.run("fairveil fetch cluster.yaml --out fetched")
    fetched = submitter.home / "fetched"
    assert not (fetched / "inputs").exists()
    client = mlflow.MlflowClient(f"sqlite:///{fetched}/mlflow.db")
    experiment = client.get_experiment_by_name("loans").experiment_id
    (run,) = client.search_runs([experiment], "tags.results_folder LIKE '%/own'")
    report = f"mlflow.artifacts.load_text('runs:/{run.info.run_id}/report.html')"
    assert "<h1>loans" in submitter.run(f'cd fetched; python -c "import mlflow; print({report})"')


@pytest.mark.slow
def test_stale_code_and_failures_are_reported(cluster):
    submitter = cluster[0]
    (submitter.home / "configs/new.yaml").write_text("data: {dataset: adult}\nmethod: {kind: new}")
    with (submitter.home / "tasks/trial.py").open("a") as file:
        file.write("# edited\n")
    stdout = submitter.run(f"ray rsync-up cluster.yaml; {SUBMIT} configs/new.yaml", exit_code=1)
    assert "WARNING: stale code on the head" in stdout
    assert "method.kind is 'new'" in stdout
    assert "FAILED: fairveil ended with exit code 2" in stdout


def test_job_api_returns_401_without_token(cluster):
    command = "python -c \"import http.client as h; c = h.HTTPConnection('127.0.0.1', 8265)"
    command += "; c.request('GET', '/api/jobs/'); print(c.getresponse().status)\""
    assert cluster[1].run(command).strip() == "401"


def test_documented_cloud_config_matches_rays_schema():
    (lines,) = re.findall(
        r"```yaml\n(provider:.*?)```", (ROOT / "docs/cluster.md").read_text(), re.S
    )
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text()) | yaml.safe_load(lines)
    assert config["provider"]["type"] == "aws"
    validate_config(prepare_config(config))
