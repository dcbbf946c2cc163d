"""Images of three classes, from their files to a saved model and its Grad-CAM maps."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from fairveil.models.fairness.shifts import LinearTerms, ShiftedPredictor
from fairveil.models.vision.feature_cache import fill_chunk, list_missing_chunks
from fairveil.runner.execution.image_source import ImageSource
from fairveil.tasks.artifacts.saved_model import load_model
from fairveil.tasks.config import DataConfig
from fairveil.tasks.explainability.attributions import scale_to_peak
from fairveil.tasks.explainability.decisions import compute_attention
from fairveil.tasks.methods import create_method
from fairveil.tasks.plugins import PluginLoader
from fairveil.tasks.splits.table import load_labeled_table
from fairveil.tasks.trial import TrialOptions, run_trial


class LocalRunner:
    """A `BackboneRunner` that needs no Ray."""

    device, log = "cpu", print

    def extract_features(self, caches):
        for cache in caches:
            for chunk in list_missing_chunks(cache):
                fill_chunk(chunk, "cpu")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("classes"), np.random.default_rng(0)
    torch.manual_seed(0)
    backbone = timm.create_model("test_resnet", zero_init_last=False)
    safetensors.torch.save_file(backbone.state_dict(), directory / "tiny.safetensors")
    table = pd.DataFrame({"file": [f"{index}.png" for index in range(180)]})
    table["color"], table["group"] = (
        np.resize(["red", "green", "blue"], 180),
        np.resize([0, 1], 180),
    )
    for index, file in enumerate(table["file"]):
        pixels = rng.integers(0, 60, (16, 16, 3)) + 180 * np.eye(3)[index % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / file)
    table.to_csv(directory / "images.csv", index=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
        yield directory


def fit_saved_model(directory, output_directory, **settings):
    roles = {"images": "file", "target": "color", "sensitive": "group", "task": "multiclass"}
    data = DataConfig(path=directory / "images.csv", **roles)
    backbone = {"backbone": "test_resnet", "backbone_weights": directory / "tiny.safetensors"}
    method = create_method(settings | backbone, PluginLoader())
    source = ImageSource(data, load_labeled_table(data), LocalRunner())
    source.validate_method(method)
    partition = source.partition(method, 0)
    splits = source.encode(partition, source.fit_schema(partition, method), method, 0)
    result = run_trial(method, splits, TrialOptions(explain=True))
    for name, content in result.model_files.items():
        (output_directory / name).write_bytes(content)
    return load_model(output_directory), splits


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "finetune", "batch_size": 16, "fairness": "opportunity", "fairness_weight": 0.1},
        {"kind": "finetune", "batch_size": 16, "max_gap": 0.9},
        {"kind": "laftr", "fairness_weight": 0, "pretrain_batch_size": 8},
    ],
    ids=["finetune", "bound", "bottleneck"],
)
def test_saved_model_predicts_each_class(directory, tmp_path, settings):
    model, splits = fit_saved_model(directory, tmp_path, **settings)
    network = model.image_encoder.network
    predictions = model.predictor.predict(
        network.compute_representations(splits.images.test).numpy()
    )
    assert network.classifier.out_features == predictions.scores.shape[1] == 3
    assert (predictions.decisions == splits.test.labels).mean() > 0.9


@pytest.mark.parametrize("decision", [0, 2])
def test_grad_cam_explains_the_shifted_decision(directory, tmp_path, decision):
    model, splits = fit_saved_model(directory, tmp_path, kind="finetune", batch_size=16)
    network, features = model.network, splits.images.test
    weight, encoder = network.classifier[0].weight, model.image_encoder.network
    coefficients = np.zeros((3, weight.shape[1] + 1))
    coefficients[decision, -1] = 2
    shifted = ShiftedPredictor(model.raw_predictor, LinearTerms(), coefficients, np.zeros(0))
    model = replace(model, raw_predictor=shifted)
    # For a linear head on the average, Grad-CAM is the class activation map.
    importance = ((weight[decision] - weight.mean(dim=0)) / encoder.scale).float()
    maps = encoder.map_feature_maps(features, torch.Tensor.float)
    expected = scale_to_peak(torch.einsum("k,nkuv->nuv", importance, maps).relu())
    np.testing.assert_allclose(compute_attention(model, features), expected, atol=1e-3)
