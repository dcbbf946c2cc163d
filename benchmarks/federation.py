"""`fairveil host` and `fairveil join` against one private study of the pooled rows.

    python benchmarks/federation.py [accuracy] [time] [delay] [wide] [host]

Every party is a process on this machine. Adult's rows are divided among the sites by age.
"""

import process_setup  # noqa: F401  # isort: skip

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from timing import print_outcome

from fairveil.runner.federation.client import HostClient
from fairveil.runner.federation.invitation import VERSION, read_invitation
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.datasets.adult import load_adult
from fairveil.tasks.federation import messages

FAIRVEIL = str(Path(sys.executable).with_name("fairveil"))
ROLES = {"target": "income", "positive": ">50K", "sensitive": "sex"}
METHOD = {"kind": "laftr", "epsilon": 1, "fairness_weight": 0}
SIX_TRIALS = {"method.kind": ["laftr", "encrypted"], "method.max_gap": [None, 0.05, 0.1]}
ONE_WAY_SECONDS = 0.05


def divide_by(table: pd.DataFrame, column: str, site_count: int) -> list[pd.DataFrame]:
    order = np.argsort(table[column].astype(float).to_numpy(), kind="stable")
    return [table.iloc[np.sort(rows)] for rows in np.array_split(order, site_count)]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_delaying_proxy(target_port: int) -> int:
    """Forward a port to `target_port`, `ONE_WAY_SECONDS` late in each direction, and return it."""

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        while chunk := await reader.read(2**20):
            loop.call_later(ONE_WAY_SECONDS, writer.write, chunk)
        loop.call_later(2 * ONE_WAY_SECONDS, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(
            forward(reader, requests), forward(replies, writer), return_exceptions=True
        )

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()

    port = find_free_port()
    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
    return port


def start_command(directory: Path, *arguments: object) -> subprocess.Popen:
    directory.mkdir(exist_ok=True)
    command = ["env", f"XDG_STATE_HOME={directory}", FAIRVEIL, *map(str, arguments)]
    return subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)


def start_host(directory: Path, study: dict, site_count: int, *, is_delayed: bool = False):
    (directory / "study.yaml").write_text(json.dumps(study))
    port, names = find_free_port(), [f"site{index}" for index in range(site_count)]
    address = f"127.0.0.1:{start_delaying_proxy(port) if is_delayed else port}"
    options = "--sites", ",".join(names), "--address", address, "--listen", f"127.0.0.1:{port}"
    host = start_command(directory, "host", "study.yaml", *options, "--out", ".")
    while not (directory / f"{names[-1]}.invitation").exists():
        assert host.poll() is None
        time.sleep(0.05)
    return host, names


def run_sites(root: Path, study: dict, tables: list[pd.DataFrame], **options) -> tuple[Path, float]:
    """Return the first site's output directory, and the seconds until the last party has ended."""
    directory = Path(tempfile.mkdtemp(dir=root))
    for index, table in enumerate(tables):
        table.to_csv(directory / f"site{index}.csv", index=False)
    start = time.perf_counter()
    host, names = start_host(directory, study, len(tables), **options)
    flags = (
        "--max-epsilon",
        99,
        "--honest-sites",
        len(tables),
        "--no-copies",
        "--yes",
        "--out",
        "out",
    )
    sites = [
        start_command(directory / name, "join", f"../{name}.invitation", f"../{name}.csv", *flags)
        for name in names
    ]
    assert not any(process.wait() for process in (*sites, host))
    return directory / "site0/out", time.perf_counter() - start


def run_pooled(root: Path, study: dict, table: pd.DataFrame) -> tuple[Path, float]:
    directory = Path(tempfile.mkdtemp(dir=root))
    table.to_csv(directory / "pooled.csv", index=False)
    (directory / "study.yaml").write_text(json.dumps(study))
    start, keys = time.perf_counter(), ("data.path=pooled.csv", "data.copies=false")
    assert not start_command(directory, "run", "study.yaml", *keys, "--out", "out").wait()
    return directory / "out", time.perf_counter() - start


def score_models(directory: Path, test: pd.DataFrame) -> pd.DataFrame:
    """Return each configuration's mean accuracy and gap on `test`, which no site has."""

    def score_model(path: str) -> pd.Series:
        model = load_model(directory / path)
        features = model.encode(model.normalize_frame(test, "test"), "test")
        decisions = pd.Series(model.predictor.predict(features).decisions, test.index)
        accuracy = (decisions == test.income.str.startswith(">")).mean()
        return pd.Series({"accuracy": accuracy, "gap": np.ptp(decisions.groupby(test.sex).mean())})

    results = pd.read_csv(directory / "results.csv")
    return results["model"].apply(score_model).groupby(results["configuration"]).mean()


def compare_accuracy(root: Path) -> None:
    source = load_adult()
    test = source.table.sample(frac=0.3, random_state=0)
    train = source.table.drop(test.index)
    declared = {
        "bounds": {c.name: [c.low, c.high] for c in source.declared if hasattr(c, "low")},
        "categories": {c.name: c.categories for c in source.declared if hasattr(c, "categories")},
    }
    for schema, keys in {"declared": declared, "estimated": {}}.items():
        data = ROLES | keys | {"test_share": 0.02}
        grid = {"method.kind": ["laftr", "encrypted"], "method.max_gap": [None, 0.05]}
        study = {"data": data, "method": METHOD, "grid": grid}
        study |= {"repeats": 5, "resplit": True, "explain": False}
        pooled = score_models(run_pooled(root, study, train)[0], test)
        print(f"{schema} columns, pooled:\n{pooled.round(4)}")
        for site_count, honest_count, target in [(3, 1, 0.003), (10, 1, 0.006), (10, 9, 0.006)]:
            study["federation"] = {"honest_sites": honest_count}
            scores = score_models(
                run_sites(root, study, divide_by(train, "age", site_count))[0], test
            )
            print(f"{site_count} sites, {honest_count} honest:\n{scores.round(4)}")
            loss = (pooled - scores).accuracy.max()
            print_outcome(f"largest loss {loss:.4f}, target ≤ {target}", loss <= target)


def compare_time(root: Path) -> None:
    table = load_adult().table
    for name, grid in {"one trial": {}, "six trials": SIX_TRIALS}.items():
        study = {"data": ROLES, "method": METHOD, "grid": grid}
        _, pooled = run_pooled(root, study, table)
        directory, seconds = run_sites(root, study, divide_by(table, "age", 3))
        text = f"{name}: 3 sites {seconds:.0f} s, pooled {pooled:.0f} s, target ≤ 3×"
        print_outcome(text, seconds <= 3 * pooled)
        if not grid:
            size = pd.read_csv(directory / "site-only/sent.csv")["bytes"].sum() / 1e6
            print_outcome(f"a site sent {size:.1f} MB, target ≤ 10 MB", size <= 10)


def measure_delay(root: Path) -> None:
    study = {"data": ROLES, "method": METHOD, "grid": SIX_TRIALS}
    tables = divide_by(load_adult().table, "age", 3)
    plain, delayed = (run_sites(root, study, tables, is_delayed=flag)[1] for flag in (False, True))
    text = f"six trials: {plain:.0f} s, and {delayed:.0f} s with the delay, target ≤ 60 s more"
    print_outcome(text, delayed - plain <= 60)


def time_ten_sites(root: Path) -> None:
    """Time the shape of POSEIDON's credit table, on generated numbers."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30_000, 23)).round(3)).add_prefix("x")
    merit = table.to_numpy() @ rng.normal(size=23) + rng.logistic(size=len(table))
    table = table.assign(group=np.where(table.x1 > 0.3, "A", "B"), default=(merit > 2).astype(int))
    study = {
        "data": {"target": "default", "sensitive": "group"},
        "method": METHOD | {"max_gap": 0.05},
    }
    _, seconds = run_sites(root, study, divide_by(table, "x0", 10))
    print_outcome(f"30,000 × 23 among 10 sites: {seconds:.0f} s, target ≤ 120 s", seconds <= 120)


def load_host(root: Path, site_count: int, round_count: int = 300) -> tuple[float, float]:
    """Send a real host the rounds of one LAFTR trial, and return its CPU seconds and peak MB."""
    directory = Path(tempfile.mkdtemp(dir=root))
    host, names = start_host(directory, {"data": ROLES, "method": METHOD}, site_count)
    process, credentials = psutil.Process(host.pid), {"version": VERSION, "token": bytes(32)}
    flags = {"has_subjects": False, "has_null_rows": False}
    description = messages.SiteDescription(
        public_key=bytes(32), row_counts=(1, 1, 1), columns=(), labels=(), groups=(), **flags
    )

    def send_rounds(name: str) -> None:
        client, approved = HostClient(read_invitation(directory / f"{name}.invitation"), len), None
        for _ in range(2):
            request = messages.Registration(
                **credentials, description=description, approved_roster=approved
            )
            approved = client.call("register", request, messages.RosterReply).roster.digest
        for number in range(round_count):
            entry = messages.Entry(task="trial 0", step=number, kind="sum", size=2_000)
            header = messages.RoundHeader(number=number, history=approved, entries=(entry,))
            request = messages.RoundRequest(
                **credentials, header=header, masked=bytes(16_000), shared=()
            )
            client.call("exchange", request, messages.RoundReply)

    start = sum(process.cpu_times()[:2])
    with ThreadPoolExecutor(site_count) as executor:
        list(executor.map(send_rounds, names))
    usage = sum(process.cpu_times()[:2]) - start, process.memory_info().rss / 1e6
    host.kill()
    return usage


def measure_host_scaling(root: Path) -> None:
    few, many = load_host(root, 10), load_host(root, 100)
    for unit, before, after in zip(("CPU seconds", "MB"), few, many, strict=True):
        text = f"host: {before:.1f} {unit} for 10 sites, {after:.1f} for 100, target ≤ 12×"
        print_outcome(text, after <= 12 * before)


BENCHMARKS = {
    "accuracy": compare_accuracy,
    "time": compare_time,
    "delay": measure_delay,
    "wide": time_ten_sites,
    "host": measure_host_scaling,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name in sys.argv[1:] or BENCHMARKS:
            BENCHMARKS[name](Path(root))
