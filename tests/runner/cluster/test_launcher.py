"""cluster.yaml as shipped, on a head and two workers.

The tests share one cluster, and each has its own files and rows on it. Those that stop a node are
last, because a test that follows them has to start a new cluster.
"""

import shutil
import zipfile
from contextlib import ExitStack, chdir, contextmanager
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from fairveil.core.system.resources import ComputeResources
from fairveil.runner.config.study import load_study
from fairveil.tasks.datasets.synthetic import generate_applicants
from fairveil.tasks.io.container import read_container
from fairveil.tasks.multiparty.key_files import read_secret_bundle
from fairveil.tasks.multiparty.row_files import read_row_file
from tests.support import hosts
from tests.support.commands import ROOT, invoke_fairveil, wait_until, write_loans
from tests.support.parties import (
    write_party_files,
    write_split_tables,
)
from tests.support.planning import plan_groups
from tests.support.trials import create_aggregator

pytestmark = [pytest.mark.ray, pytest.mark.root, pytest.mark.slow]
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
WAIT_FOR_WORKERS = """
import ray, time
ray.init("auto")
deadline = time.monotonic() + 300
while len(ray.nodes()) < 3:
    assert time.monotonic() < deadline, "the workers have not joined"
    time.sleep(0.2)
"""
OWN_CLUSTER_STUDY = """
method: {kind: encrypted, epochs: 12, workers: 3}
grid: {method.encryption: [none, ckks]}
"""


class Cluster:
    """A submitter's machine, and the three nodes on which it has run `ray up`."""

    def __init__(self, machines):
        self.submitter, self.head, *self.workers = machines
        self.is_up = True
        home = self.submitter.home
        for name in ("fairveil", "runner", "tasks", "models", "configs"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, home / name, symlinks=True, ignore=ignore)
        for name in ("pyproject.toml", "setup.py", "README.md", ".python-version"):
            shutil.copy(ROOT / name, home)
        text = (ROOT / "cluster.yaml").read_text().replace("USER", "root")
        for name, node in zip(("HEAD", "FIRST_WORKER", "SECOND_WORKER"), machines[1:], strict=True):
            text = text.replace(f"{name}_ADDRESS", node.address)
        (home / "cluster.yaml").write_text(text)
        (home / "inputs").mkdir()
        write_loans(home / "inputs", OWN_CLUSTER_STUDY)
        shutil.copy(home / "inputs/loans.csv", home / "configs")  # as a careless user might
        self.submitter.run("ray up cluster.yaml --yes --disable-usage-stats")
        self.head.run(f". .fairveil-env; python -c '{WAIT_FOR_WORKERS}'")

    @cached_property
    def plaintext_study(self):
        """Run a plaintext grid as a job, once. Return its output, and where its rows went."""
        directory = self.head.home / "fairveil/inputs/plaintext"
        directory.mkdir(parents=True)
        write_loans(directory, OWN_CLUSTER_STUDY)
        # Worker nodes receive these rows, so no other test may use them.
        generate_applicants(1500, seed=11).to_csv(directory / "loans.csv", index=False)
        (directory / "models.py").write_text(PLUGIN)  # on the head alone
        grid = "method.kind=models:HostRecorder grid=null grid.method.alpha=[1,2] repeats=2"
        job = f"python -m fairveil.runner.submit inputs/plaintext/study.yaml {grid} --out spread"
        stdout, rows = self.head.run(f"{SUBMIT_JOB} -- {job}"), list_plaintext_rows(directory)
        sources_with_rows = {  # searched now, because a later study overwrites the object store
            source
            for source in hosts.SOURCES
            if any(worker.find_needles(rows, [source]) for worker in self.workers)
        }
        return SimpleNamespace(stdout=stdout, rows=rows, sources_with_rows=sources_with_rows)


@pytest.fixture(scope="module")
def get_cluster(tmp_path_factory):
    """A function that returns a running cluster with at least `worker_count` worker nodes."""
    if reason := hosts.get_skip_reason():
        pytest.skip(reason)
    current = None

    def get_running_cluster(worker_count):
        nonlocal current
        if not (current and current.is_up and len(current.workers) >= worker_count):
            current = None
            stack.close()
            network = hosts.start_network(tmp_path_factory.mktemp("hosts"), nodes=3)
            current = Cluster(stack.enter_context(network))
        return current

    with ExitStack() as stack:
        yield get_running_cluster


@pytest.fixture
def cluster(get_cluster):
    return get_cluster(worker_count=2)


def list_plaintext_rows(directory):
    """Training rows in each form that they take."""
    splits = (
        plan_groups(load_study(directory / "study.yaml"), ComputeResources(4, 2**33))[0]
        .datasets[0]
        .splits
    )
    lines = (directory / "loans.csv").read_bytes().splitlines()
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
    try:
        assert "2 of 2 worker nodes have joined" in stdout
        assert "WARNING" not in stdout
        yield
    finally:
        head.run("kill $(grep -al 'submit.py.serv[e]' /proc/[0-9]*/cmdline | cut -d/ -f3)")
        server.communicate(timeout=60)


def test_remote_cluster_trains_on_split_columns_and_receives_only_ciphertexts(cluster):
    submitter, head, workers = cluster.submitter, cluster.head, cluster.workers
    own = submitter.home / "key-holder"
    own.mkdir()
    write_split_tables(write_party_files(own), 9000)
    remote = (
        f"cluster: '{head.address}:7443', certificate: cluster.pem, secret_key: keys/secret.key"
    )
    (own / "remote.yaml").write_text(
        f"data: {{{remote}}}\nmethod: {{kind: encrypted, max_gap: 0.1, epochs: 1}}"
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
    assert (result.accuracy > 0.73, result.validation_dp_gap <= 0.1) == (True, True)

    secrets = read_secret_bundle(own / "keys/secret.key")
    private = sample_bytes("key", secrets.secret_key.key) | {
        "tls": secrets.identity.private_key.split(b"\n")[2][:24]
    }
    # The file's other tensors have runs of zeros and ones, which any process's memory has too.
    weights = load_file(own / "out/models/trial-0000/weights.safetensors")["encoder.0.weight"]
    private["weights"] = weights[0].tobytes()[:32]
    private |= {name: (own / name).read_bytes()[200:250] for name in ("employer.csv", "hr.csv")}
    private |= sample_bytes("index", (own / "index").read_bytes())
    private |= sample_bytes(
        "candidates", read_container(request, "scoring-request").parts[0].read()
    )
    ciphertexts = {}
    for name in ("employer.rows", "hr.rows"):
        for index, block in enumerate(read_row_file(own / name)[1]):
            ciphertexts |= sample_bytes(f"{name} {index}", block.read())
    assert [node.find_needles(private) for node in (head, *workers)] == [set()] * 3
    # The positive control: the search finds what a worker node has received under TLS.
    assert any(worker.find_needles(ciphertexts, ["worker inputs"]) for worker in workers)


def test_own_cluster_keeps_the_secret_key_on_the_head(cluster):
    submitter, head, workers = cluster.submitter, cluster.head, cluster.workers
    own = submitter.home / "owners"
    own.mkdir()
    write_party_files(own)
    (head.home / "fairveil/inputs").mkdir(exist_ok=True)
    submitter.run("ray rsync-up cluster.yaml owners/ fairveil/inputs/owners/")
    head.run(
        ". .fairveil-env; cd fairveil; RAY_ADDRESS=auto fairveil run inputs/owners/study.yaml "
        "name=owners method.workers=2 method.epochs=1"
    )
    secrets = read_secret_bundle(own / "keys/secret.key")
    secret_key = sample_bytes("key", secrets.secret_key.key)
    assert head.find_needles(secret_key, ["disk"]) == set(secret_key)
    assert not any(worker.find_needles(secret_key) for worker in workers)
    evaluation_key = sample_bytes("public", secrets.public_bundle.evaluation_keys.relinearization)
    assert any(worker.find_needles(evaluation_key, ["worker inputs"]) for worker in workers)


def test_plaintext_grid_with_a_plugin_runs_on_all_nodes(cluster):
    assert "2 other node(s) get the rows in plaintext" in cluster.plaintext_study.stdout
    paths = (cluster.head.home / "fairveil/spread").glob("models/*/estimator.skops")
    schemas = [zipfile.ZipFile(path).read("schema.json").decode() for path in paths]
    assert len(schemas) == 4
    assert any(worker.disk.name in schema for worker in cluster.workers for schema in schemas)


def test_search_of_a_worker_node_finds_the_rows_of_a_plaintext_study(cluster):
    assert cluster.plaintext_study.sources_with_rows >= {"worker inputs", "object store"}


def test_tls_keeps_the_token_and_plaintext_rows_off_the_network(cluster):
    rows = cluster.plaintext_study.rows
    token = {"token": (cluster.submitter.home / ".ray/auth_token").read_bytes().strip()}
    needles = rows | token | {"SSH banner": b"SSH-2.0-OpenSSH"}  # the banner is never encrypted
    for node in (cluster.head, *cluster.workers):
        assert node.find_needles(needles, ["traffic"]) == {"SSH banner"}
        assert node.find_needles(token, ["memory"])  # the positive control for memory


def test_job_with_a_working_directory_is_refused(cluster):
    directory = cluster.head.home / "upload"
    directory.mkdir()
    (directory / "notes.txt").write_text("Ray sends this file to every node.")
    cluster.submitter.run("ray rsync-up cluster.yaml inputs/ fairveil/inputs/")
    job = "fairveil run ~/fairveil/inputs/study.yaml"
    stdout = cluster.head.run(f"{SUBMIT_JOB} --working-dir upload -- {job}", exit_code=1)
    assert "this job has a working_dir" in stdout


def test_fetch_copies_results_and_artifacts(cluster):
    assert cluster.plaintext_study
    submitter = cluster.submitter
    submitter.run("python -m fairveil fetch cluster.yaml --out fetched")
    fetched = submitter.home / "fetched"
    assert not (fetched / "inputs").exists()
    client = mlflow.MlflowClient(f"sqlite:///{fetched}/mlflow.db")
    experiment = client.get_experiment_by_name("loans").experiment_id
    (run,) = client.search_runs([experiment], "tags.results_folder LIKE '%/spread'")
    report = f"mlflow.artifacts.load_text('runs:/{run.info.run_id}/report.html')"
    assert "<h1>loans" in submitter.run(f'cd fetched; python -c "import mlflow; print({report})"')


def test_stale_code_and_failures_are_reported(cluster):
    submitter = cluster.submitter
    (submitter.home / "configs/new.yaml").write_text("data: {dataset: adult}\nmethod: {kind: new}")
    with (submitter.home / "tasks/trial.py").open("a") as file:
        file.write("# edited\n")
    try:
        stdout = submitter.run(f"ray rsync-up cluster.yaml; {SUBMIT} configs/new.yaml", exit_code=1)
    finally:
        for source in (submitter.home, cluster.head.home / "fairveil-source"):
            shutil.copy(ROOT / "tasks/trial.py", source / "tasks")
    assert "WARNING: stale code on the head" in stdout
    assert "method.kind is 'new'" in stdout
    assert "FAILED: fairveil ended with exit code 2" in stdout


def test_job_api_returns_401_without_token(cluster):
    command = "python -c \"import http.client as h; c = h.HTTPConnection('127.0.0.1', 8265)"
    command += "; c.request('GET', '/api/jobs/'); print(c.getresponse().status)\""
    assert cluster.head.run(command).strip() == "401"


def test_own_cluster_keeps_rows_and_weights_and_survives_a_dead_node(cluster):
    submitter, head, workers = cluster.submitter, cluster.head, list(cluster.workers)
    submitter.run("ray rsync-up cluster.yaml inputs/ fairveil/inputs/")
    study = submitter.start(f"{SUBMIT} -- inputs/study.yaml method.fairness_weight=3 --out own")
    out = head.home / "fairveil/own"
    wait_until(
        lambda: list(out.glob(".unfinished/*/step-000004.npz")) or study.poll() is not None, 600
    )
    with np.load(next(out.glob(".unfinished/*/step-000004.npz"))) as step:
        raw_weights = sample_bytes("step weights", step["arr_0"].tobytes())
    # One block has one actor, on either node.
    find_actor = "grep -ls WorkerActo[r] /proc/*/cmdline || true"
    (actor_node,) = (worker for worker in workers if worker.run(find_actor))
    cluster.workers.remove(actor_node)
    actor_node.power_off()
    assert not (out / "results.csv").exists()
    stdout, _ = study.communicate(timeout=900)
    assert study.returncode == 0, stdout
    assert "The other 2 get ciphertexts only" in stdout
    files = sorted(out.glob("models/*/weights.safetensors"))
    plaintext, model = map(load_file, files)
    for name in plaintext:
        np.testing.assert_allclose(model[name], plaintext[name], atol=0.02)

    private = list_plaintext_rows(submitter.home / "inputs") | raw_weights
    for number, file in enumerate(files):
        private |= sample_bytes(f"weights {number}", load_file(file)["encoder.0.weight"].tobytes())
    assert head.find_needles(private, ["disk"]) >= {"text 0", "weights 0 1"}
    assert not any(worker.find_needles(private) for worker in workers)


def test_ray_down_stops_ray_on_the_head(get_cluster):
    cluster = get_cluster(worker_count=0)
    find_ray = "grep -ls -e 'gcs_serve[r]' -e 'raylet/rayle[t]' /proc/[0-9]*/cmdline || true"
    assert cluster.head.run(find_ray)
    cluster.is_up = False
    cluster.submitter.run("ray down cluster.yaml --yes")
    assert not cluster.head.run(find_ray)
