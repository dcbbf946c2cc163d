import pytest
import timm
import torch
from captum.attr import LayerGradCam

from fairveil.models.vision.backbone import load_backbone
from fairveil.models.vision.grad_cam import compute_attention_maps, compute_grad_cam
from fairveil.models.vision.images import load_image_files
from fairveil.models.vision.network import ImageNetwork
from tests.support.images import RESNET, read_image_batch, write_images


class Square(torch.nn.Module):
    def forward(self, x):
        return x.square()


@pytest.mark.parametrize("target", [0, 1, None])
@pytest.mark.parametrize("bottleneck", [None, 32])
def test_maps_match_captum(bottleneck, target, tmp_path):
    backbone = load_backbone(RESNET)
    images = read_image_batch(load_image_files(write_images(tmp_path, 4)), backbone.preprocessing)
    torch.manual_seed(0)
    network = ImageNetwork(backbone, bottleneck=bottleneck)
    network.classifier.reset_parameters()
    weights = None
    if bottleneck:
        weights = torch.nn.Sequential(torch.nn.Linear(32, 16), Square(), torch.nn.Linear(16, 2))
    uncut = timm.create_model(RESNET.name, pretrained=True).eval()
    uncut.fc = torch.nn.Sequential(network.bottleneck, weights or network.classifier)
    targets = uncut(images).argmax(dim=1) if target is None else target
    expected = LayerGradCam(uncut, uncut.layer4).attribute(images, targets, relu_attributions=True)

    actual = compute_attention_maps(network, backbone.frozen_layers(images), weights, target)

    assert actual.shape == (4, 7, 7)
    # These layers may use bfloat16.
    assert (actual - expected[:, 0]).norm() < 0.03 * expected.norm()


def test_default_target_is_each_images_decision():
    feature_map = torch.zeros(2, 2, 2, 2)
    feature_map[:, 0, 0, 0] = torch.tensor([3.0, 1.0])
    feature_map[:, 1, 1, 1] = 2
    with torch.no_grad():
        maps = compute_grad_cam(lambda activations: activations.sum(dim=(2, 3)), feature_map)
    assert maps.tolist() == [[[3, 0], [0, 0]], [[0, 0], [0, 2]]]
