"""A canary audit of all that a private study writes to its output directory and to MLflow.

    python benchmarks/canary_audit.py

One row is replaced by an extreme one, among the training, the validation or the test rows. Each
repeat of a study is one sample: every number in its record, its model, its card and its MLflow
run. Half the samples fit a distinguisher, and the others bound ε from below. The claim is the
card's ε for replacing a row's values.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import safetensors.numpy
from epsilon_bound import estimate_epsilon_lower_bound

from fairveil import EncryptedClassifier, declare_parameters
from fairveil.models.privacy.mechanisms import SecureRandom
from fairveil.runner.environment import disable_telemetry
from fairveil.runner.storage.records import TrialRecord
from fairveil.tasks.datasets.synthetic import SECTORS, generate_applicants

ROW_COUNT, REPEAT_COUNT = 2_000, 80
ORDER = np.random.default_rng(0).permutation(ROW_COUNT)
CANARY_INDICES = {"training": ORDER[-1], "validation": ORDER[600], "test": ORDER[0]}
STUDY = {
    "name": "audit",
    "data": {
        "path": "table.csv",
        "target": "approved",
        "sensitive": "group",
        "bounds": {
            "income": [0, 1.2e5],
            "debt_ratio": [0, 1],
            "years_employed": [0, 40],
            "age": [18, 80],
        },
        "categories": {"sector": SECTORS, "owns_home": ["yes"]},
    },
    "method": {"encryption": "none", "epsilon": 0.5},
    "repeats": REPEAT_COUNT,
}
KINDS = {
    "with noise": "canary_audit:FixedSeedClassifier",
    "without noise": "canary_audit:NoiselessClassifier",
}


@declare_parameters
class FixedSeedClassifier(EncryptedClassifier):
    """The seed is public, so only the privacy noise may vary between samples."""

    def fit_encoded(self, train, context):
        return super().fit_encoded(train, replace(context, seed=0))


@declare_parameters
class NoiselessClassifier(FixedSeedClassifier):
    def validate_config(self):
        SecureRandom.sample_normal = lambda _, size: np.zeros(size)
        return super().validate_config()


def collect_outputs(table: pd.DataFrame, kind: str) -> tuple[pd.DataFrame, float]:
    """A row of numbers for each trial, and the claimed ε."""
    from mlflow import MlflowClient

    with TemporaryDirectory() as name:
        directory, samples = Path(name), {}
        table.to_csv(directory / "table.csv", index=False)
        (directory / "study.yaml").write_text(json.dumps(STUDY))
        command = [
            sys.executable,
            "-m",
            "fairveil",
            "run",
            "study.yaml",
            f"method.kind={kind}",
            "--out",
            "out",
        ]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)}
        subprocess.run(
            command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL
        )
        client = MlflowClient(f"sqlite:///{directory}/mlflow.db")
        for run in client.search_runs(
            [client.get_experiment_by_name("audit").experiment_id], "tags.trial != 'none'"
        ):
            trial = f"trial-{int(run.data.tags['trial']):04d}"
            model = directory / "out/models" / trial
            record = TrialRecord.model_validate_json(
                (directory / f"out/records/{trial}.json").read_bytes()
            )
            explanation = record.output.explanation
            arrays = {
                **safetensors.numpy.load_file(model / "weights.safetensors"),
                **explanation.averages,
                **{
                    f"example {index}": each.values
                    for index, each in enumerate(explanation.examples)
                },
                "curves": pd.DataFrame(record.progress.curves).to_numpy(),
                **{
                    name: re.findall(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)", (model / name).read_text())
                    for name in ("model.json", "model-card.txt")
                },
                **{f"mlflow {name}": value for name, value in run.data.metrics.items()},
                **record.metrics,
            }
            samples[trial] = {
                f"{name} {index}": float(value)
                for name, array in arrays.items()
                for index, value in enumerate(np.ravel(array))
            }
        return pd.DataFrame(samples).T.sort_index(), record.progress.ledger.replacement_epsilon


def estimate_lower_bound(present: pd.DataFrame, absent: pd.DataFrame) -> float:
    """By a linear discriminant on the ten numbers that differ most in the first half."""
    present, absent = (each.fillna(-1) for each in present.align(absent, axis=1))
    first, second = present[: REPEAT_COUNT // 2], absent[: REPEAT_COUNT // 2]
    difference, variance = first.mean() - second.mean(), first.var() + second.var() + 1e-12
    names = (difference**2 / variance).nlargest(10).index
    scores = (
        (each[names] @ (difference / variance)[names]).to_numpy() for each in (present, absent)
    )
    return estimate_epsilon_lower_bound(*scores, delta=1e-5)


def replace_row(table: pd.DataFrame, index: int) -> pd.DataFrame:
    changed, row = table.copy(), table.loc[index]
    changed.loc[index, ["income", "debt_ratio", "years_employed", "age"]] = 1.2e5, 1, 40, 80
    changed.loc[index, "group"] = "A" if row["group"] == "B" else "B"
    changed.loc[index, "approved"] = "yes" if row["approved"] == "no" else "no"
    return changed


if __name__ == "__main__":
    table = generate_applicants(ROW_COUNT)
    with disable_telemetry():
        for label, kind in KINDS.items():
            absent, claim = collect_outputs(table, kind)
            for part, index in CANARY_INDICES.items():
                bound = estimate_lower_bound(
                    collect_outputs(replace_row(table, index), kind)[0], absent
                )
                target = "<" if label == "with noise" else ">"
                print(
                    f"{label}, canary among the {part} rows: ε ≥ {bound:.2f} (target {target} "
                    f"{claim:.2f})"
                )
