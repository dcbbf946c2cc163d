import os
from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from fairveil.models.vision.backbone import BackboneSpec, load_backbone
from tests.support.images import RESNET

IMAGES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def save_weights(state, path):
    safetensors.torch.save_file(state, path)
    return str(path)


def assert_computes(backbone, expected, images=IMAGES):
    features = backbone.frozen_layers(images)
    assert features.shape == (len(images), backbone.width)
    assert backbone.map_shape == expected.shape[1:]
    assert (backbone.trainable_layers(features) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("convolutions", [1, 2, 3, 6])
def test_split_backbone_equals_the_published_network(convolutions):
    backbone = load_backbone(replace(RESNET, convolutions=convolutions))
    published = timm.create_model(RESNET.name, pretrained=True).eval()
    assert_computes(backbone, published.forward_features(IMAGES))
    trainable = [
        layer for layer in backbone.trainable_layers.modules() if isinstance(layer, torch.nn.Conv2d)
    ]
    assert len(trainable) == convolutions


@pytest.mark.parametrize("name", ["convnext_atto", "tf_efficientnet_b0", "test_nfnet"])
def test_other_timm_families_load_from_a_file(name, tmp_path):
    model = timm.create_model(name).eval()
    weights = save_weights(model.state_dict(), tmp_path / "weights.safetensors")
    backbone = load_backbone(BackboneSpec(name, weights))
    size = backbone.preprocessing.size
    images = IMAGES[..., :size, :size]
    assert_computes(backbone, model.forward_features(images), images)
    assert sum(parameter.ndim > 1 for parameter in backbone.trainable_layers.parameters()) <= 2


def test_torchvision_model_loads_from_a_training_checkpoint(tmp_path):
    model = torchvision.models.resnet18(num_classes=7).eval()
    state = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "checkpoint.pt")
    backbone = load_backbone(BackboneSpec("torchvision:resnet18", str(tmp_path / "checkpoint.pt")))
    assert_computes(backbone, torch.nn.Sequential(*list(model.children())[:-2])(IMAGES))


def test_vgg16_has_25088_features_and_needs_no_classifier_weights(tmp_path):
    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    weights = save_weights(layers.state_dict(prefix="features."), tmp_path / "vgg.safetensors")
    backbone = load_backbone(BackboneSpec("vgg16", weights))
    assert_computes(backbone, layers(IMAGES))
    assert torch.Size(backbone.map_shape).numel() == 25_088


def test_fingerprint_depends_on_weights_split_and_normalization(tmp_path):
    state = timm.create_model("resnet18").state_dict()
    spec = BackboneSpec("resnet18", save_weights(state, tmp_path / "a.safetensors"))
    moved = replace(spec, weights=save_weights(state, tmp_path / "b.safetensors"))
    variants = [replace(spec, convolutions=2), replace(spec, mean=[0, 0, 0]), moved, spec]
    fingerprints = [load_backbone(variant).fingerprint for variant in variants]
    assert fingerprints[-1] == fingerprints[-2]
    state["conv1.weight"][0, 0, 0, 0] += 1
    save_weights(state, spec.weights)
    assert len({*fingerprints, load_backbone(spec).fingerprint}) == 4


def test_code_in_a_weights_file_is_not_run(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": CreatesDirectory()}, tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=r"weights\.pt is not a file of plain tensors"):
        load_backbone(BackboneSpec("resnet18", str(tmp_path / "weights.pt")))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (BackboneSpec("resnet81"), "'resnet81' could not be loaded"),
        (BackboneSpec("torchvision:resnet81"), "resnet81' could not be loaded"),
        (BackboneSpec("resnet18", "nowhere.pt"), "nowhere.pt does not exist"),
        (replace(RESNET, convolutions=21), "between 1 and 20"),
        (replace(RESNET, convolutions=0), "between 1 and 20"),
    ],
)
def test_invalid_spec_is_rejected(spec, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(spec)


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet18", "does not fit 'resnet18'"), ("vit_tiny_patch16_224", "convolutional network")],
)
def test_mismatched_weights_and_transformers_are_rejected(name, message, tmp_path):
    weights = save_weights({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match=message):
        load_backbone(BackboneSpec(name, weights))
