import json

import pytest
import safetensors.torch
import timm
import torch
from sklearn.linear_model import LogisticRegression

from fairveil.models.vision.backbone import BackboneSpec, load_backbone
from fairveil.models.vision.config import FinetuneConfig
from fairveil.models.vision.network import ImageNetworkState
from fairveil.models.vision.training import train_image_network
from tests.support.markers import DEVICES

ROW_COUNT, CHANNELS, POSITIONS = 1_024, 96, 25
QUICK = FinetuneConfig(epochs=2, batch_size=16, fairness_weight=0)
THOROUGH = FinetuneConfig(epochs=6, learning_rate=5e-3, fairness_weight=0)


def predict_scores(network, features):
    outputs = network.classifier(network.compute_representations(features))
    return outputs.softmax(dim=1)[:, 1].detach()


@pytest.fixture(autouse=True)
def slow_pretrained_layers(monkeypatch):
    monkeypatch.setattr("fairveil.models.vision.training.PRETRAINED_RATE_SCALE", 0.03)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """timm's tiny ResNet for tests, with random weights."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    model = timm.create_model("test_resnet", zero_init_last=False)
    safetensors.torch.save_file(model.state_dict(), path)
    return load_backbone(BackboneSpec("test_resnet", str(path)))


@pytest.fixture(scope="module")
def samples(backbone):
    """Cached features that show a label, and a group that goes with the label."""
    random = torch.Generator().manual_seed(0)
    groups = torch.arange(ROW_COUNT) % 2
    labels = (torch.rand(ROW_COUNT, generator=random) < 0.3 + 0.4 * groups).long()
    channels = torch.rand(ROW_COUNT, CHANNELS, generator=random)
    channels[:, :16] += 0.2 * labels[:, None]
    channels[:, 16:32] += 0.5 * groups[:, None]
    return channels.repeat(1, backbone.width // CHANNELS), labels, groups


def take_head(samples):
    return [column[:32] for column in samples]


def compute_accuracy_and_gap(network, samples):
    features, labels, groups = samples
    decisions = (predict_scores(network, features) > 0.5).float()
    gap = decisions[groups == 1].mean() - decisions[groups == 0].mean()
    return (decisions == labels).float().mean(), gap.abs()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bottleneck", [None, 32])
def test_both_architectures_learn_the_label_and_its_bias(backbone, samples, bottleneck, device):
    network = train_image_network(
        backbone, *samples, THOROUGH, bottleneck=bottleneck, device=device
    )
    accuracy, gap = compute_accuracy_and_gap(network, samples)
    assert accuracy > 0.87
    assert gap > 0.35


@pytest.mark.parametrize("divergence", ["avg", "mmd", "sinkhorn"])
def test_the_fairness_term_closes_the_gap(backbone, samples, divergence):
    training = THOROUGH.copy_with(fairness_weight=3, divergence=divergence)
    accuracy, gap = compute_accuracy_and_gap(
        train_image_network(backbone, *samples, training), samples
    )
    assert accuracy > 0.72
    assert gap < 0.1


def test_reconstruction_keeps_information_in_the_bottleneck(backbone, samples, monkeypatch):
    features, labels, _ = samples
    unrelated = torch.arange(ROW_COUNT) // 2 % 2
    shown = torch.arange(backbone.width) % CHANNELS >= 80
    features = features + 0.3 * unrelated[:, None] * shown

    def compute_probe_accuracy(weight):
        training = THOROUGH
        monkeypatch.setattr("fairveil.models.vision.training.RECONSTRUCTION_WEIGHT", weight)
        network = train_image_network(backbone, features, labels, unrelated, training, bottleneck=4)
        kept = network.compute_representations(features)
        return LogisticRegression().fit(kept, unrelated).score(kept, unrelated)

    assert compute_probe_accuracy(1) > compute_probe_accuracy(0) + 0.15


def test_trainable_layers_are_a_copy_with_frozen_statistics(backbone, samples):
    before = {key: value.clone() for key, value in backbone.trainable_layers.state_dict().items()}
    trainable_layers = (
        train_image_network(backbone, *take_head(samples), QUICK).train().trainable_layers
    )
    trainable_layers(samples[0][:8])
    changed = {
        key for key, value in trainable_layers.state_dict().items() if not value.equal(before[key])
    }
    assert changed == set(dict(trainable_layers.named_parameters())) != set()
    assert all(
        value.equal(before[key]) for key, value in backbone.trainable_layers.state_dict().items()
    )


def test_seed_determines_the_result(backbone, samples):
    first, again, other = (
        predict_scores(
            train_image_network(backbone, *take_head(samples), QUICK, bottleneck=32, seed=seed),
            samples[0][:8],
        )
        for seed in (1, 1, 2)
    )
    assert first.equal(again)
    assert not first.equal(other)


def test_literal_training_reports_equation_6_of_the_flattened_map(backbone, samples):
    features, labels, groups = take_head(samples)
    training = QUICK.copy_with(
        batch_size=150, optimizer="adadelta", penalty="literal", pooling="flatten"
    )
    epochs = []
    train_image_network(
        backbone,
        features,
        labels,
        groups,
        training,
        on_epoch=epochs.append,
    )
    maps = backbone.trainable_layers(features)
    distance = (maps[groups == 0].mean(dim=0) - maps[groups == 1].mean(dim=0)).square().sum()
    assert len(epochs) == 2
    assert epochs[0].penalty == pytest.approx(distance.item(), rel=0.05)


@pytest.mark.parametrize(
    ("pooling", "bottleneck", "width"),
    [("average", None, CHANNELS), ("flatten", None, CHANNELS * POSITIONS), ("average", 32, 32)],
)
def test_network_state_round_trips(backbone, samples, pooling, bottleneck, width):
    network = train_image_network(
        backbone, *take_head(samples), QUICK.copy_with(pooling=pooling), bottleneck=bottleneck
    )
    description = json.loads(json.dumps(network.description))
    tensors = safetensors.torch.load(safetensors.torch.save(network.get_state().tensors))
    rebuilt = ImageNetworkState(description, tensors).build_network()
    features = samples[0][-8:]
    assert predict_scores(rebuilt, features).equal(predict_scores(network, features))
    assert rebuilt.compute_representations(features).shape == (8, width)
    with pytest.raises(ValueError, match="not those that this model was trained on"):
        ImageNetworkState({**description, "fingerprint": "other"}, tensors).build_network()


def test_divergence_raises_an_error(backbone, samples):
    training = QUICK.copy_with(epochs=3, optimizer="sgd", learning_rate=1e30)
    with pytest.raises(ValueError, match="Lower the learning rate"):
        train_image_network(backbone, *take_head(samples), training)
