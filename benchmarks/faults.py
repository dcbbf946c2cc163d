"""Inject faults into running studies at seeded random moments, and check that nothing is lost.

    python benchmarks/faults.py [FAULTS] [SEED]

The faults come one after another, and whenever the command ends it is run again. It all happens in
network, PID and mount namespaces of its own, so it needs root.
"""

import process_setup  # noqa: F401

# isort: split
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from safetensors.numpy import load_file

from fairveil.tasks.datasets.synthetic import generate_applicants

KINDS = ["actor", "trial", "driver", "disk", "tracking"]
NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
PORT = 5000
EPOCHS = 16
STUDY = f"""
name: faults
data: {{path: loans.csv, target: approved, positive: yes, sensitive: group, drop: [sector, age]}}
method: {{kind: encrypted, epochs: {EPOCHS}, workers: 2}}
grid: {{method.encryption: [none, ckks]}}
repeats: 2
explain: false
"""


class FaultyStudy:
    """One study, with a small disk of its own."""

    def __init__(self, directory: Path, server: "TrackingServer") -> None:
        self.directory, self.server, self.out = directory, server, directory / "disk" / "out"
        self.out.parent.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-osize=8m", "tmpfs", self.out.parent], check=True)
        generate_applicants(900).to_csv(directory / "loans.csv", index=False)
        (directory / "study.yaml").write_text(STUDY)
        self.written: dict[Path, int] = {}
        self.fit_seconds: set[float] = set()
        self.start()

    def start(self) -> None:
        command = [Path(sys.executable).with_name("fairveil"), "run", "study.yaml"]
        with (self.directory / "log").open("a") as log:
            self.command = subprocess.Popen(
                [*command, "--out", self.out], cwd=self.directory, stdout=log, stderr=log
            )

    def count_stored(self) -> int:
        """Count the stored steps and results, and check that none is written twice."""
        with suppress(FileNotFoundError):
            for path in [*self.out.glob(".unfinished/*/*"), *self.out.glob("records/*")]:
                if path.match("step-*") or path.match("trial-*.json"):
                    modified_time = path.stat().st_mtime_ns
                    if path.suffix == ".json" and path not in self.written:
                        self.fit_seconds.add(
                            json.loads(path.read_text())["output"]["other_metrics"]["fit_seconds"]
                        )
                    assert self.written.setdefault(path, modified_time) == modified_time, (
                        f"{path} was made again"
                    )
        return len(self.written)

    def wait(self, condition: Callable[[], object] = lambda: False) -> bool:
        """Whether the condition came before the command's end."""
        deadline = time.monotonic() + 600
        while self.count_stored() >= 0 and self.command.poll() is None:
            assert time.monotonic() < deadline, self.read_log()
            if condition():
                return True
            time.sleep(0.05)
        return False

    def inject(self, kind: str, rng: random.Random) -> bool:
        """Whether the study was still running."""
        target_count = self.count_stored() + rng.randint(1, 6)
        running = self.wait(lambda: self.count_stored() >= target_count)
        time.sleep(rng.uniform(0, 0.3))
        if kind in ("actor", "trial"):
            title = "ray::WorkerActor" if kind == "actor" else "ray::ImplicitFunc"
            running = self.wait(lambda: self.find_processes(title))
            if running:
                rng.choice(self.find_processes(title)).kill()
            return running
        if not running or self.command.poll() is not None:
            return False
        if kind == "driver":
            self.command.kill()
            self.command.wait()
        elif kind == "disk":
            with suppress(OSError):
                (self.out.parent / "filler").write_bytes(bytes(2**24))
            self.wait()
            assert self.command.returncode == 2, self.read_log()
            (self.out.parent / "filler").unlink()
        else:
            self.server.stop()
            self.wait()
            assert self.command.returncode == 2, self.read_log()
            self.server.start()
        self.start()
        return True

    def find_processes(self, title: str) -> list[psutil.Process]:
        matches = []
        with suppress(psutil.Error):
            for child in psutil.Process(self.command.pid).children(recursive=True):
                with suppress(psutil.Error):
                    matches += [child] * "".join(child.cmdline()).startswith(title)
        return matches

    def check_results(self) -> float:
        """Returns the largest difference between a weight and the plaintext model's."""
        import mlflow

        self.wait()
        assert self.command.returncode == 0, self.read_log()
        assert "runner/orchestration.py" not in self.read_log(), (
            self.read_log()
        )  # no traceback of ours
        results = pd.read_csv(self.out / "results.csv")
        assert list(results["status"]) == ["finished"] * 4
        for seconds in self.fit_seconds:
            assert (results["fit_seconds"] - seconds).abs().min() < 1e-9, "a trial ran again"
        assert not (self.out / ".unfinished").exists()
        runs = mlflow.search_runs(experiment_names=["faults"], run_view_type=3)
        (study_id,) = runs.loc[runs["tags.results_folder"] == str(self.out), "tags.study_id"]
        assert list(runs.loc[runs["tags.study_id"] == study_id, "status"]) == ["FINISHED"] * 5
        models = [load_file(self.out / model / "weights.safetensors") for model in results["model"]]
        pairs = zip(models[:2], models[2:], strict=True)
        max_difference = max(float(np.abs(a[name] - b[name]).max()) for a, b in pairs for name in a)
        assert max_difference < 0.02, (
            f"a weight is {max_difference} away from the plaintext model's"
        )
        return max_difference

    def read_log(self) -> str:
        return (self.directory / "log").read_text()


class TrackingServer:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{PORT}"
        os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        self.start()

    def start(self) -> None:
        store = ["--backend-store-uri", "sqlite:///mlflow.db", "--workers=1", f"--port={PORT}"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", *store],
            cwd=self.directory,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        while socket.socket().connect_ex(("127.0.0.1", PORT)):
            assert self.process.poll() is None
            time.sleep(0.2)

    def stop(self) -> None:
        os.killpg(self.process.pid, 9)
        self.process.wait()


def main(directory: Path, faults: int = 20, seed: int = 0) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    rng, server = random.Random(seed), TrackingServer(directory)
    os.environ["TMPDIR"] = str(directory)  # a killed driver leaves its scratch directory
    # The tracking server goes last in each five, as it stays down until the study's end.
    kinds = [kind for _ in range(faults) for kind in [*rng.sample(KINDS[:-1], 4), KINDS[-1]]]
    fault_count, study_count = 0, 0
    while fault_count < faults:
        study = FaultyStudy(directory / f"study-{(study_count := study_count + 1)}", server)
        injected = []
        while (
            fault_count < faults
            and "tracking" not in injected
            and study.inject(kinds[fault_count], rng)
        ):
            injected.append(kinds[fault_count])
            fault_count += 1
        print(
            f"{', '.join(injected)}: weights within {study.check_results():.1e} of plaintext",
            flush=True,
        )
    print(f"{faults} of {faults} faults lost nothing")


if __name__ == "__main__":
    if os.getpid() == 1:
        main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as name:
            inside = [*NAMESPACES, sys.executable, __file__, name, *sys.argv[1:]]
            sys.exit(subprocess.run(inside).returncode)
