"""Training and audits where another party holds the groups, through the commands.

    python benchmarks/split_columns.py adult
    python benchmarks/split_columns.py accuracy [REPEATS]
    python benchmarks/split_columns.py audit

An employer has Adult's features and labels, and an office has the sex of 80% of those people, in
another order. `accuracy` keeps a third of the people from both, and scores each model on those.
"""

import process_setup  # noqa: F401

# isort: split
import json
import shlex
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fairveil
from fairveil.tasks.datasets.adult import load_adult

ROLES = {"target": "income", "positive": ">50K", "sensitive": "sex"}
AUDIT_ROW_COUNT = 1_000_000


def run_command(arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "fairveil", *shlex.split(arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def create_keys(table: pd.DataFrame) -> None:
    table.to_csv("like.csv", index=False)
    Path("schema.yaml").write_text(json.dumps(ROLES | {"like": "like.csv"}))
    run_command("keys schema.yaml --out keys")


def encrypt_people(table: pd.DataFrame, *, is_split: bool) -> tuple[list[str], float]:
    """The files, and the seconds that encrypting them took."""
    table = table.assign(id=np.arange(len(table)))
    table.drop(columns=["sex"] * is_split).to_csv("employer.csv", index=False)
    table[["id", "sex"]].sample(frac=0.8).to_csv("hr.csv", index=False)
    common = "encrypt keys/public.key --id id --overwrite"
    seconds = run_command(f"{common} employer.csv --index-out people.index --out employer.rows")
    if is_split:
        seconds += run_command(f"{common} hr.csv --index people.index --out hr.rows")
    return ["employer.rows", *["hr.rows"] * is_split], seconds


def run_study(files: list[str], study: dict) -> tuple[pd.DataFrame, list[float]]:
    """The results, and the seconds of the first run, the employer's scoring and the second run."""
    data = {"encrypted": files, "secret_key": "keys/secret.key"}
    Path("study.yaml").write_text(
        json.dumps({"data": data, "method": {"kind": "encrypted"}} | study)
    )
    seconds = [
        run_command("run study.yaml --out out --overwrite"),
        run_command(
            "score keys/public.key employer.csv out/scoring.request --id id --index people.index "
            "--out employer.scores --overwrite"
        ),
        run_command("run study.yaml data.scores=[employer.scores] --out out"),
    ]
    return pd.read_csv("out/results.csv"), seconds


def load_people() -> pd.DataFrame:
    source = load_adult()
    return source.table[[*dict.fromkeys([*(c.name for c in source.declared), "sex", "income"])]]


def time_adult() -> None:
    create_keys(table := load_people())
    files, encryption_seconds = encrypt_people(table, is_split=True)
    results, seconds = run_study(files, {"grid": {"method.max_gap": [0.05]}})
    steps = " + ".join(f"{each:.0f}" for each in seconds)
    print(f"encrypting: {encryption_seconds:.0f} s")
    print(f"from the files to the report: {steps} = {sum(seconds):.0f} s (target ≤ 120 s)")
    print(f"accuracy {results['accuracy'][0]:.4f}; {results['verdict'][0]}")


def compare_accuracy(repeat_count: int = 3) -> None:
    table = load_people().sample(frac=1, random_state=0)
    test, people, rows = table[: len(table) // 3], table[len(table) // 3 :], []
    create_keys(people)
    for _, is_split in np.ndindex(repeat_count, 2):
        grid = {
            "method.fairness_weight": [0],
            "method.max_gap": [None, 0.05],
            "data.key_holder_epsilon": [8, None] if is_split else [8],
        }
        results, _ = run_study(encrypt_people(people, is_split=bool(is_split))[0], {"grid": grid})
        for _, result in results.iterrows():
            predictions = fairveil.predict(f"out/{result['model']}", test)["prediction"]
            rates = predictions.eq(">50K").groupby(test["sex"].to_numpy()).mean()
            rows.append(
                {
                    "files": "split" if is_split else "one",
                    "max_gap": str(result["method.max_gap"]),
                    "key_holder_epsilon": str(result["data.key_holder_epsilon"]),
                    "accuracy": predictions.eq(test["income"].str.rstrip(".")).mean(),
                    "dp_gap": np.ptp(rates),
                }
            )
    means = pd.DataFrame(rows).groupby(["max_gap", "files", "key_holder_epsilon"]).mean()
    print(means.round(4).to_string())
    print("targets: split within 0.005 and 0.01 of one file; ε = 8 within 0.01 of none")


def time_audit() -> None:
    rng, size = np.random.default_rng(0), AUDIT_ROW_COUNT
    scores, groups = rng.random(size).round(4), rng.choice(["F", "M"], size)
    table = pd.DataFrame({"id": np.arange(size), "score": scores, "sex": groups})
    table["y"] = (rng.random(size) < scores).astype(int)
    table.drop(columns="sex").to_csv("employer.csv", index=False)
    table[["id", "sex"]].sample(frac=1).to_csv("hr.csv", index=False)
    schema = {"target": "y", "positive": 1, "negative": 0, "sensitive": "sex", "groups": ["F", "M"]}
    Path("schema.yaml").write_text(json.dumps(schema))
    run_command("keys schema.yaml --out keys")
    common = "encrypt keys/public.key --id id"
    seconds = [
        run_command(f"{common} employer.csv --score score --index-out people.index --out a.rows"),
        run_command(f"{common} hr.csv --index people.index --out hr.rows"),
    ]
    print(f"encrypting {size:,} people: {seconds[0]:.0f} s and {seconds[1]:.0f} s")
    expected = table[scores > 0.5].groupby("sex").size().to_numpy()
    for epsilon in ("8", "none"):
        audit = f"audit a.rows hr.rows --key keys/secret.key --key-holder-epsilon {epsilon}"
        duration = run_command(f"{audit} --out {epsilon}")
        rates = pd.read_csv(f"{epsilon}/groups.csv")
        errors = (rates["rows"] * rates["positive_rate"] - expected).round(1).tolist()
        print(f"ε = {epsilon}: {duration:.1f} s (target ≤ 30 s); errors in the counts: {errors}")


if __name__ == "__main__":
    parts = {"adult": time_adult, "accuracy": compare_accuracy, "audit": time_audit}
    with TemporaryDirectory() as directory, chdir(directory):
        parts[sys.argv[1]](*map(int, sys.argv[2:]))
