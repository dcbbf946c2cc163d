"""Grad-CAM (Selvaraju et al., 2017), as Franco et al. use it in Eqs. 7 to 9."""

from collections.abc import Callable

import torch
from torch import Tensor

from fairveil.models.vision.network import FeatureStore, ImageNetwork

Head = Callable[[Tensor], Tensor]


def compute_grad_cam(head: Head, feature_map: Tensor, target: int | None = None) -> Tensor:
    """Return maps (images, height, width) of where each image has evidence for an output.

    `head` takes (images, channels, height, width) to (images, outputs), each image by itself.
    `target` is the output to explain, by default the one that is highest for the image.
    """
    activations = feature_map.detach().float().requires_grad_()
    with torch.enable_grad():
        outputs = head(activations)
        explained = outputs.max(dim=1).values if target is None else outputs[:, target]
        (gradients,) = torch.autograd.grad(explained.sum(), activations)
    importance = gradients.mean(dim=(2, 3))
    return torch.einsum("nk,nkuv->nuv", importance, activations.detach()).relu()


def compute_attention_maps(
    network: ImageNetwork,
    features: FeatureStore,
    head: Head | None = None,
    target: int | None = None,
) -> Tensor:
    """Return the Grad-CAM map at the last convolution for every row, as a CPU tensor.

    `head` takes the network's representation, on the CPU, to the outputs. By default it is the
    network's own classifier.
    """

    def compute_outputs(feature_map: Tensor) -> Tensor:
        representation = network.represent(feature_map)
        return network.classifier(representation) if head is None else head(representation.cpu())

    return network.map_feature_maps(
        features, lambda maps: compute_grad_cam(compute_outputs, maps, target)
    )
