"""LAFTR's studies through the command line, from start to report.

    python benchmarks/laftr_study.py grid --baseline CHECKOUT [--repeats 10] [--rounds 1]
    python benchmarks/laftr_study.py explanations --baseline CHECKOUT [--rounds 5]
    python benchmarks/laftr_study.py report [--rounds 5]

`grid` runs `configs/adult-laftr.yaml`. `explanations` is the time that `explain` adds to a study of
one trial on Adult, with its imports and figures. `report` rebuilds the tables and the report of 300
configurations. CHECKOUT holds commit 389d042, whose runs alternate with this version's.

Each figure is the median and the range over the rounds, in wall time, so the machine must be idle.
The exit code is 1 if a median misses its target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ruamel.yaml import YAML
from timing import format_range, print_outcome

ROOT = Path(__file__).resolve().parents[1]
GRID_FILE = "configs/adult-laftr.yaml"
TARGET_GRID_SPEEDUP, TARGET_EXPLANATION_SPEEDUP, TARGET_REPORT_SECONDS = 2.5, 3, 30
SINGLE_TRIAL = {"name": "single", "data": {"dataset": "adult"}, "method": {"kind": "laftr"}}
MANY_CONFIGURATIONS = {
    "name": "many",
    "data": {"dataset": "german"},
    "method": {"kind": "laftr", "epochs": 5},
    "grid": {
        "method.fairness_weight": list(range(1, 31)),
        "method.epsilon": [None, 1, 3, 10, 30],
        "method.fairness": ["parity", "odds"],
    },
    "repeats": 2,
    "explain": False,
}


def time_command(checkout: Path, directory: str, *arguments: str) -> float:
    """The seconds that the command line of `checkout` takes in `directory`."""
    command = [sys.executable, "-m", "fairveil" if checkout == ROOT else "runner", *arguments]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    start = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def time_study(checkout: Path, study: dict, directory: str | None = None) -> float:
    """It writes to `results` under `directory`, which is by default a temporary one."""
    with TemporaryDirectory() as temporary:
        directory = directory or temporary
        Path(directory, "study.yaml").write_text(json.dumps(study))
        return time_command(checkout, directory, "run", "study.yaml", "--out", "results")


def compare_seconds(label: str, seconds: list[list[float]], target: float) -> bool:
    """`seconds` has the baseline's and this version's time of each round."""
    baseline, current = np.transpose(seconds)
    print(f"{label}: {format_range(current, ' s')}, baseline {format_range(baseline, ' s')}")
    # Of the medians, since one round's difference of two noisy times can be negative.
    speedup = statistics.median(baseline) / statistics.median(current)
    return print_outcome(f"speedup {speedup:.2f}×, target ≥ {target}×", speedup >= target)


def measure_grid(baseline: Path, round_count: int, repeat_count: int) -> bool:
    studies = {
        checkout: YAML(typ="safe").load((checkout / GRID_FILE).read_text())
        | {"repeats": repeat_count}
        for checkout in (baseline, ROOT)
    }
    seconds = [[time_study(*pair) for pair in studies.items()] for _ in range(round_count)]
    return compare_seconds(f"{GRID_FILE}, repeats={repeat_count}", seconds, TARGET_GRID_SPEEDUP)


def measure_explanations(baseline: Path, round_count: int) -> bool:
    def time_explanations(checkout: Path) -> float:
        explained, plain = (
            time_study(checkout, SINGLE_TRIAL | {"explain": explain}) for explain in (True, False)
        )
        return explained - plain

    for checkout in (baseline, ROOT):  # fills the caches of bytecode and of Numba
        time_study(checkout, SINGLE_TRIAL | {"explain": True})
    seconds = [list(map(time_explanations, (baseline, ROOT))) for _ in range(round_count)]
    return compare_seconds("explanations of one trial", seconds, TARGET_EXPLANATION_SPEEDUP)


def measure_report(round_count: int) -> bool:
    with TemporaryDirectory() as directory:
        time_study(ROOT, MANY_CONFIGURATIONS, directory)
        seconds = [time_command(ROOT, directory, "report", "results") for _ in range(round_count)]
    return print_outcome(
        f"report of 300 configurations: {format_range(seconds, ' s')}, "
        f"target ≤ {TARGET_REPORT_SECONDS} s",
        statistics.median(seconds) <= TARGET_REPORT_SECONDS,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=["grid", "explanations", "report"])
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve(strict=True))
    parser.add_argument("--repeats", type=int, default=10, help="of each configuration of `grid`")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    if options.subject == "report":
        return int(not measure_report(options.rounds or 5))
    if not options.baseline:
        parser.error(f"{options.subject} needs --baseline")
    if options.subject == "grid":
        return int(not measure_grid(options.baseline, options.rounds or 1, options.repeats))
    return int(not measure_explanations(options.baseline, options.rounds or 5))


if __name__ == "__main__":
    sys.exit(main())
