"""A user's own directory of images, from JPEG files to explanations."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from huggingface_hub.constants import HF_HOME
from PIL import Image

from fairveil.core.errors import UserError
from fairveil.models.vision.cache_directory import get_cache_root, list_entries
from fairveil.models.vision.estimator import FinetuneClassifier
from fairveil.runner.config.study import load_study
from fairveil.tasks.trial import TrialOptions
from tests.support.commands import read_unwrapped, run_fairveil
from tests.support.images import write_images
from tests.support.planning import plan_groups
from tests.support.trials import run_method

pytestmark = [pytest.mark.ray, pytest.mark.slow]
STUDY = """
data:
  {path: train.csv, test_path: test.csv, images: file, target: shade, positive: light,
   sensitive: tint, attention_path: test.csv}
method: {kind: finetune, backbone: resnet18.a1_in1k, pretrain_batch_size: 8, pretrain_epochs: 4}
grid:
  - {method.batch_size: [16], method.max_gap: [0.5]}
  - {method.kind: [encrypted], method.epochs: [3], method.fairness_weight: [0]}
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    table = pd.DataFrame({"file": [f"{n}.jpg" for n in range(140)]})
    table["shade"], table["tint"] = np.resize(["dark", "light"], 140), np.resize([0, 0, 1, 1], 140)
    for file, shade, tint in table.itertuples(index=False):
        pixels = rng.integers(0, 40, (48, 64, 3)) + 150 * (shade == "light") + [50 * tint, 0, 0]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / file)
    shutil.copy(directory / "136.jpg", directory / "0.jpg")
    table[:110].to_csv(directory / "train.csv", index=False)
    table[110:].to_csv(directory / "test.csv", index=False)
    (directory / "study.yaml").write_text(STUDY)
    result = run_fairveil(directory, "run", "study.yaml", "--out", "out")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "140 rows belong to 139 people" in result.stdout
    return directory


def test_both_architectures_learn_and_are_explained(directory):
    results = pd.read_csv(directory / "out" / "results.csv")
    assert (results["accuracy"] > 0.9).all()
    assert results[["fro", "ks"]].notna().all(axis=None)
    figures = {path.stem for path in (directory / "out/figures").iterdir()}
    assert ("averages" in figures, "decisions" in figures) == (True, False)  # no photo is shown


def test_summary_and_cards_name_the_plaintext_stages(directory):
    paths = "report.html", "models/trial-0000/model-card.txt", "models/trial-0001/model-card.txt"
    report, finetuned, encrypted = (read_unwrapped(directory / "out" / path) for path in paths)
    for text in (report.partition("<h2>")[0], finetuned, encrypted):
        assert "Every image passed unencrypted through the backbone" in text
    assert "Training was unencrypted too" in finetuned
    for text in (report, encrypted):
        assert "pretrained its last layers, unencrypted and with no privacy guarantee" in text


@pytest.mark.parametrize("has_public_images", [False, True])
def test_no_private_image_affects_the_bottleneck_under_epsilon(directory, has_public_images):
    train = pd.read_csv(directory / "train.csv")
    train[10:40].to_csv(directory / "public.csv", index=False)
    overrides = ["grid=null", "method.kind=laftr", "method.epsilon=8", "data.attention_path=null"]
    if has_public_images:
        overrides.append(f"data.pretrain_path={directory / 'public.csv'}")
    splits = []
    for rows in (
        train[40:],
        train[40:].assign(file=train["file"][40:].replace({"50.jpg": "1.jpg", "90.jpg": "2.jpg"})),
    ):
        rows.to_csv(directory / "private.csv", index=False)
        study = load_study(
            directory / "study.yaml", [*overrides, f"data.path={directory / 'private.csv'}"]
        )
        splits.append(plan_groups(study)[0].pending[0].dataset.splits)
    first, second = (dataset_splits.images.network for dataset_splits in splits)
    assert all(tensor.equal(second.tensors[name]) for name, tensor in first.tensors.items())
    assert len(splits[0].train) == 63
    images = splits[0].images.test
    np.testing.assert_allclose(
        first.build_network().compute_representations(images), splits[0].test.features
    )
    result = run_method(splits[0], "laftr", TrialOptions(explain=True), epsilon=8, epochs=2)
    assert (result.output.explanation.examples, result.output.explanation.embeddings) == ([], {})


@pytest.mark.parametrize("trial", [0, 1])
def test_saved_model_reproduces_the_studys_accuracy(directory, trial):
    row = pd.read_csv(directory / "out" / "results.csv").iloc[trial]
    result = run_fairveil(
        directory, "predict", f"out/{row['model']}", "test.csv", "--out", f"{trial}.csv"
    )
    assert result.returncode == 0, result.stderr
    actual, truth = pd.read_csv(directory / f"{trial}.csv"), pd.read_csv(directory / "test.csv")
    assert (actual["prediction"] == truth["shade"]).mean() == pytest.approx(row["accuracy"])


def test_explain_draws_one_image(directory):
    result = run_fairveil(
        directory, "explain", "out/models/trial-0001", "139.jpg", "--out", "map.png"
    )
    assert "decision: light" in result.stdout
    assert Image.open(directory / "map.png").width > 300


def test_pretraining_reads_no_training_or_test_image(directory):
    planned_trials = (
        planned
        for group in plan_groups(load_study(directory / "study.yaml"))
        for planned in group.pending
    )
    partition = next(
        planned.dataset.partition
        for planned in planned_trials
        if planned.trial.configuration.method.kind == "encrypted"
    )
    used = np.concatenate(
        [partition.pretrain, partition.train, partition.validation, partition.test]
    )
    assert len(partition.pretrain) > 40
    assert sorted(used) == list(range(1, 140))


def test_train_rows_beyond_the_image_count_is_rejected(directory):
    with pytest.raises(UserError, match="train_rows is 500"):
        plan_groups(load_study(directory / "study.yaml", ["data.train_rows=500"]))


def test_finetune_classifier_fits_paths_and_pickles(directory):
    train, test = (pd.read_csv(directory / name) for name in ("train.csv", "test.csv"))
    train_paths, test_paths = (
        [directory / name for name in table["file"]] for table in (train, test)
    )
    model = FinetuneClassifier(backbone="resnet18.a1_in1k", batch_size=16, random_state=0)
    model.fit(train_paths, train["shade"], sensitive_features=train["tint"])
    assert model.score(test_paths, test["shade"]) > 0.9
    restored = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(
        restored.predict_proba(test_paths), model.predict_proba(test_paths)
    )


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    """Return the root of an empty feature cache whose limit is 1 MB."""
    monkeypatch.setenv("HF_HOME", HF_HOME)  # by default it is under XDG_CACHE_HOME too
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("FAIRVEIL_CACHE_GB", "0.001")
    return get_cache_root()


def test_study_larger_than_the_cache_limit_runs(directory, small_cache, tmp_path):
    overrides = ["grid=null", "explain=false", "method.epochs=1"]
    result = run_fairveil(tmp_path, "run", directory / "study.yaml", *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "FAIRVEIL_CACHE_GB is 0.001" in result.stdout
    assert 0 < sum(entry.size_bytes for entry in list_entries(small_cache)) <= 1e6


def test_fit_larger_than_the_cache_limit_runs(small_cache, tmp_path):
    paths = write_images(tmp_path, 40)
    model = FinetuneClassifier(backbone="resnet18.a1_in1k", epochs=1, random_state=0)
    model.fit(paths, np.resize([0, 1], 40), sensitive_features=np.resize([0, 0, 1, 1], 40))
    assert len(model.predict(paths)) == 40
    assert 0 < sum(entry.size_bytes for entry in list_entries(small_cache)) <= 1e6
