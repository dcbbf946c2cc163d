"""Time the commands, the estimators and the MLflow model, and print each target beside its figure.

    python benchmarks/commands.py --baseline CHECKOUT
    python benchmarks/commands.py predict reasons --rows 50000 --columns 50

A figure is the median and the range of runs that are interleaved over all cases, sizes and
checkouts. Commands include start-up. The estimators (`fit`, then `predict`) and the MLflow model
are timed after a first call on few rows. Processor time and memory are those of the process and of
the children that it waits for. Wall time means something only on an idle machine.
"""

import process_setup  # noqa: F401

# isort: split
import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from threading import Timer
from typing import NamedTuple

from timing import format_target

# This process imports no large library, as Linux counts its memory toward each child's peak.
ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["fairveil", "runner", "tasks", "models"]
WORKLOADS = str(ROOT / "benchmarks" / "command_workloads.py")
STUDY = "data: {path: %s, target: approved, sensitive: group}\nmethod: {kind: laftr}\n"
MODEL_ROW_COUNT = 20_000  # of the table that the model of `predict` is trained on
COMMANDS = {
    "init": "init {table} --out {out}.yaml",
    "check": "check {study}",
    "run": "run {study} --out {out}",
    "predict": "predict {model} {table} --out {out}.csv",
    "reasons": "predict {model} {table} --out {out}.csv --reasons 3",
    "explain": "explain {model} {table} --out {out}.png",
    "audit": "audit {table} --target approved --sensitive group --prediction owns_home "
    "--score debt_ratio --out {out}",
    "monitor": "audit {decisions} --target repaid --sensitive sex --sensitive race --score score "
    "--selection-rate 0.3 --period date --max-gap sex=0.05,race=0.1 --min-ratio 0.5 --out {out}",
}
CALLS = {
    "laftr-estimator": "LAFTRClassifier {table}",
    "encrypted-estimator": "EncryptedClassifier {table}",
    "mlflow": "mlflow {table} {model}",
}
CASES = [*COMMANDS, *CALLS, "refusals"]
ABSENT_IN_FIRST_RELEASE = {"reasons", "audit", "monitor", "laftr-estimator", "encrypted-estimator"}

MIN_SPEEDUPS = {("predict", 500_000, 50): 5, ("check", 50_000, 50): 3, ("check", 500_000, 50): 5}
MAX_SECONDS = {
    ("audit", 1_000_000): 5,
    ("monitor", 1_000_000): 5,
    ("laftr-estimator", 500): 1,
    ("encrypted-estimator", 500): 8,
}
MAX_REASONS_RATIOS = {50_000: 3}  # by rows
MAX_TENFOLD_RATIO = 12
MAX_REFUSAL_SECONDS, MAX_REFUSAL_GIGABYTES = 3, 1


class Job(NamedTuple):
    case: str  # for a refusal, the name of its input
    row_count: int = 0
    column_count: int = 0
    checkout: Path = ROOT


class Usage(NamedTuple):
    wall: float
    cpu: float
    gigabytes: float


class ProcessFailedError(Exception):
    pass


def measure_process(
    arguments: list[str], checkout: Path, directory: Path, timeout: float, expected_code: int = 0
) -> Usage:
    """Run Python on `checkout`. The seconds that a workload prints replace its process's."""
    start, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-P", *arguments]
    with (
        TemporaryFile("w+") as output,
        subprocess.Popen(
            command, cwd=directory, env=environment, stdout=output, stderr=output
        ) as process,
    ):
        (timer := Timer(timeout, process.terminate)).start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds = [time.perf_counter() - start, usage.ru_utime + usage.ru_stime]
        output.seek(0)
        lines = output.read().splitlines() or [""]
    if os.waitstatus_to_exitcode(status) != expected_code:
        raise ProcessFailedError(f"over {timeout:g} s" if seconds[0] > timeout else lines[-1])
    for line in lines:
        if line.startswith("seconds: "):
            seconds = json.loads(line.removeprefix("seconds: "))
    return Usage(*seconds, usage.ru_maxrss / 2**20)


def get_entry_module(checkout: Path) -> str:
    return "fairveil" if (checkout / "fairveil" / "__main__.py").exists() else "runner"


class Workspace:
    """Creates each table and model on first use, and runs the jobs on them."""

    def __init__(self, directory: Path, timeout: float) -> None:
        self.directory, self.timeout = directory, timeout

    def measure_job(self, job: Job) -> Usage:
        output_directory = self.directory / "output"
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir()
        entry = ["-m", get_entry_module(job.checkout)]
        if not job.row_count:
            path = self.directory / "oversized" / job.case
            arguments = [*entry, "check" if path.suffix == ".yaml" else "init", str(path)]
            return measure_process(arguments, ROOT, output_directory, self.timeout, 2)
        template, values = (COMMANDS | CALLS)[job.case], dict[str, object](out="out")
        if "{decisions}" in template:
            values["decisions"] = self._write_decisions(job.row_count)
        else:
            study = self._write_study(job)
            values |= {"study": study, "table": study.with_suffix(".csv")}
        if "{model}" in template:
            values["model"] = self._train_model(job._replace(row_count=MODEL_ROW_COUNT))
        arguments = [WORKLOADS] if job.case in CALLS else entry
        arguments += [word.format(**values) for word in template.split()]
        return measure_process(arguments, job.checkout, output_directory, self.timeout)

    def write_oversized_inputs(self) -> list[str]:
        if not (directory := self.directory / "oversized").exists():
            self._run_workload("oversized", directory)
        return sorted(path.name for path in directory.iterdir())

    def _write_study(self, job: Job) -> Path:
        study = self.directory / f"{job.row_count}x{job.column_count}.yaml"
        if not study.exists():
            self._run_workload("table", study.with_suffix(".csv"), job.row_count, job.column_count)
            study.write_text(STUDY % study.with_suffix(".csv").name)
        return study

    def _write_decisions(self, row_count: int) -> Path:
        if not (path := self.directory / f"decisions-{row_count}.csv").exists():
            self._run_workload("decisions", path, row_count)
        return path

    def _train_model(self, job: Job) -> Path:
        name = f"model-{job.column_count}-{'current' if job.checkout == ROOT else 'baseline'}"
        if not (model := self.directory / name / "models" / "trial-0000").exists():
            arguments = ["-m", get_entry_module(job.checkout), "run", str(self._write_study(job))]
            arguments += ["explain=false", "--out", name]
            measure_process(arguments, job.checkout, self.directory, self.timeout)
        return model

    def _run_workload(self, *arguments: object) -> None:
        measure_process([WORKLOADS, *map(str, arguments)], ROOT, self.directory, self.timeout)


def list_jobs(options: argparse.Namespace, workspace: Workspace) -> Iterator[Job]:
    cases = options.cases or CASES
    for row_count, column_count, case in product(options.rows, options.columns, cases):
        if case == "refusals":
            continue
        yield Job(case, row_count, column_count)
        if options.baseline and not (
            case in ABSENT_IN_FIRST_RELEASE and get_entry_module(options.baseline) == "runner"
        ):
            yield Job(case, row_count, column_count, options.baseline.resolve())
    if "refusals" in cases:
        yield from map(Job, workspace.write_oversized_inputs())


def describe_job(
    job: Job, usages: dict[Job, list[Usage]], clock: str, baseline: Path | None
) -> Iterator[str]:
    """The figures of `job`, and its ratios to the other jobs of the same round."""

    def list_values(field: str, other: Job = job) -> list[float]:
        return [getattr(usage, field) for usage in usages.get(other, [])]

    def list_ratios(field: str, numerator: Job, denominator: Job) -> list[float]:
        pairs = zip(list_values(field, numerator), list_values(field, denominator), strict=False)
        return [above / below for above, below in pairs]

    max_seconds = MAX_SECONDS.get(job[:2], 0) if job.row_count else MAX_REFUSAL_SECONDS
    max_gigabytes = 0 if job.row_count else MAX_REFUSAL_GIGABYTES
    for field in ("wall", "cpu"):
        yield format_target(field, list_values(field), " s", high=max_seconds * (field == clock))
    yield format_target("memory", list_values("gigabytes"), " GB", high=max_gigabytes)
    if baseline and (other := job._replace(checkout=baseline.resolve())) in usages:
        yield format_target(f"baseline {clock}", list_values(clock, other), " s")
        yield format_target("baseline memory", list_values("gigabytes", other), " GB")
        target = MIN_SPEEDUPS.get(job[:3], 0)
        yield format_target("speedup", list_ratios(clock, other, job), "×", low=target)
    if job.case == "reasons" and (ratios := list_ratios(clock, job, job._replace(case="predict"))):
        yield format_target("over predict", ratios, "×", high=MAX_REASONS_RATIOS.get(job[1], 0))
    for axis, (field, name) in product(("row", "column"), [(clock,) * 2, ("gigabytes", "memory")]):
        smaller = job._replace(**{f"{axis}_count": getattr(job, f"{axis}_count") / 10})
        if job.row_count and (ratios := list_ratios(field, job, smaller)):
            label = f"{name} over a tenth of the {axis}s"
            yield format_target(label, ratios, "×", high=MAX_TENFOLD_RATIO)


def format_job(job: Job) -> str:
    if not job.row_count:
        return f"refusal of {job.case}"
    label = f"{job.case}, {job.row_count:,} × {job.column_count}"
    return label if job.checkout == ROOT else f"{label}, baseline"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default, all")
    parser.add_argument("--rows", nargs="+", type=int, default=[500, 50_000, 500_000])
    parser.add_argument("--columns", nargs="+", type=int, default=[8, 50], help="8 or more")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--baseline", type=Path, help="a checkout; speedup targets are on 389d042")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="for the targets")
    parser.add_argument("--timeout", type=float, default=600, help="of one run, in seconds")
    parser.add_argument("--directory", type=Path, help="keeps tables and models for later calls")
    return parser.parse_args()


def main() -> None:
    options, usages, failed = parse_options(), defaultdict[Job, list[Usage]](list), set()
    for checkout, package in product(filter(None, [ROOT, options.baseline]), PACKAGES):
        compileall.compile_dir(checkout / package, quiet=1)  # an installation has bytecode too
    with TemporaryDirectory() as temporary:
        (directory := Path(options.directory or temporary).resolve()).mkdir(exist_ok=True)
        workspace = Workspace(directory, options.timeout)
        jobs = list(list_jobs(options, workspace))
        for _, job in product(range(options.runs), jobs):
            try:
                if job not in failed:
                    usage = workspace.measure_job(job)
                    usages[job].append(usage)
                    figures = "{:.2f} s wall, {:.2f} s cpu, {:.2f} GB".format(*usage)
                    print(f"{format_job(job)}: {figures}", file=sys.stderr)
            except ProcessFailedError as error:
                failed.add(job)
                print(f"{format_job(job)} FAILED: {error}", flush=True)
    print(f"{options.runs} run(s), at a load average of {os.getloadavg()[1]:.1f}")
    for job in usages:
        if job.checkout == ROOT:
            lines = describe_job(job, usages, options.clock, options.baseline)
            print(format_job(job), *lines, sep="\n    ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
