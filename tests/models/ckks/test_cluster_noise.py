"""What the key holder decrypts under `key_holder_epsilon`, and groups that another party holds."""

from dataclasses import fields, replace
from math import ceil

import numpy as np
import pytest
from opacus.accountants.analysis.gdp import eps_from_mu

from fairveil.models.ckks import decryption, moment_sources
from fairveil.models.ckks import key_holder as key_holder_module
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import Block
from fairveil.models.ckks.moment_sources import RowMoments
from fairveil.models.ckks.noise import NoiseAdder, NoisedPool
from fairveil.models.ckks.noised_key_holder import NoisedKeyHolder
from fairveil.models.ckks.owner import encrypt_groups, encrypt_rows
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.preprocessing.schema import CategoricalColumn
from fairveil.models.privacy.cluster_noise import ClusterNoise, compute_logged_epsilon
from fairveil.models.quadratic.aggregator import create_plaintext_aggregator
from tests.support.ckks import (
    RecordingPool,
    create_key_holder,
    get_evaluator,
    make_random_rows,
    make_random_weights,
)
from tests.support.markers import requires_data
from tests.support.trials import load_splits


class SilentAdder:
    """A `NoiseAdder` that adds nothing, which shows the sums under the noise."""

    def add_noise(self, reply, scales, last_index):
        return reply


def create_noised(keys, rows, log_path, epoch_count=0, *, is_noised=True):
    plain = create_key_holder(keys, rows)
    adder = NoiseAdder(*keys[1:]) if is_noised else SilentAdder()
    values = {field.name: getattr(plain, field.name) for field in fields(plain)}
    values["workers"] = NoisedPool(plain.workers, adder, rows.width)
    values["noise"] = ClusterNoise(8, 1e-5, log_path)
    return NoisedKeyHolder(**values, epoch_count=epoch_count)


@pytest.fixture
def views(monkeypatch):
    """Every decrypted value, those that hold no sum too, over its noise's standard deviation."""
    stds, values = [], []

    def encrypt_noise_scales(secret_key, requested):
        stds[:] = requested
        return decryption.encrypt_noise_scales(secret_key, requested)

    def decrypt_sums(secret_key, reply, count):
        sums = decryption.decrypt_sums(secret_key, reply, 256 * ceil(count / 256))
        scales = np.where(np.arange(len(sums)) == count - 1, stds[-1], stds[0])
        values.append(np.ascontiguousarray(sums / scales[:, None]).view(float))
        return sums[:count]

    for module in (key_holder_module, moment_sources):
        monkeypatch.setattr(module, "encrypt_noise_scales", encrypt_noise_scales)
        monkeypatch.setattr(module, "decrypt_sums", decrypt_sums)
    return values


@pytest.mark.parametrize("spread", [0.01, 3])
def test_whole_view_has_unit_noise_and_a_row_moves_it_within_epsilon(keys, views, tmp_path, spread):
    rows, weights = make_random_rows(100, 19), make_random_weights(20, spread)
    rows.x[0] = rows.x[0, -1]
    neighbor = replace(rows, x=np.vstack([0 * rows.x[:1], rows.x[1:]]))

    def observe(table, *, is_noised):
        views.clear()
        key_holder = create_noised(
            keys, table, tmp_path / f"{is_noised}.log", epoch_count=1, is_noised=is_noised
        )
        key_holder.aggregate_moments()
        key_holder.aggregate_batch(weights, 0)
        return np.array(views)

    exact = observe(rows, is_noised=False)
    noise = observe(rows, is_noised=True) - exact
    np.testing.assert_allclose(noise.std(axis=(1, 2)), 1, rtol=0.04)
    assert 0.6 < noise[-1, 20].std() < 1.5  # Σ δ has a scale of its own
    mu = np.linalg.norm(exact - observe(neighbor, is_noised=False))
    assert 5 < eps_from_mu(mu=mu, delta=1e-5) <= 8
    assert compute_logged_epsilon(tmp_path / "True.log", has_one_split=True) == pytest.approx(
        (8, 1e-5)
    )


def test_repeated_draw_is_charged_and_a_disjoint_one_is_not(tmp_path):
    noise = ClusterNoise(8, 1e-5, tmp_path / "log")
    multiplier = noise.compute_noise_multiplier(1)
    for arguments in [
        ("training", multiplier, 2, 0),
        ("training", multiplier, 2, 1),
        ("test", multiplier),
    ]:
        noise.record_draw(*arguments)
    assert compute_logged_epsilon(noise.log_path, has_one_split=True)[0] == pytest.approx(8)
    twice = eps_from_mu(mu=2**0.5 / multiplier, delta=1e-5)
    assert twice == pytest.approx(12.3, abs=0.05)  # as docs/threat-model.md states
    assert compute_logged_epsilon(noise.log_path, has_one_split=False)[0] == pytest.approx(twice)
    noise.record_draw("test", multiplier)
    assert compute_logged_epsilon(noise.log_path, has_one_split=True)[0] == pytest.approx(twice)


@requires_data("german")
def test_rows_are_recovered_from_the_decrypted_moments_only_without_noise(keys, views, tmp_path):
    """Where one row of a label has a category, that category's products are that row."""
    splits = load_splits("german")
    schema, features = splits.schema, splits.train.features
    rows = create_plaintext_aggregator(splits.train, schema, [len(features)])
    is_category = np.concatenate(
        [[isinstance(c, CategoricalColumn)] * len(c.feature_names) for c in schema.columns]
    )
    request = RowMoments.request_total_moments

    def count_recovered(*, is_noised):
        decrypted = []
        key_holder = create_noised(keys, rows, tmp_path / "log", is_noised=is_noised)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                RowMoments,
                "request_total_moments",
                lambda *a: decrypted.append(request(*a)) or decrypted[-1],
            )
            key_holder.compute_moments()
        products = decrypted[0][:, :-1][:, is_category, :-1] / key_holder.constant**2
        guesses = products.reshape(-1, len(is_category))[:, is_category] > 0.5
        return (guesses[:, None] == (features[:, is_category] > 0.5)).all(axis=2).any(axis=0).sum()

    assert count_recovered(is_noised=True) == 0
    assert count_recovered(is_noised=False) > 0


def test_split_and_whole_blocks_give_the_plaintext_sums(keys):
    """Group 2 is that of the people who have none, whom only the split block can hold."""
    secret_key, public_key, evaluation_keys = keys
    rows, encrypt = make_random_rows(300, 4, group_count=3), public_key.create_encryptor()
    rows.sensitive_features[200:] %= 2
    zeros = np.zeros(300, int)
    (features,) = encrypt_rows(
        replace(rows, sensitive_features=zeros, group_count=1, batches=[np.arange(200)]), encrypt
    )
    (whole,) = encrypt_rows(replace(rows, group_count=2, batches=[np.arange(200, 300)]), encrypt)
    groups = Block(
        features=[], indicators=encrypt_groups(rows.sensitive_features[:200], 2, encrypt)
    )
    blocks = [
        BlockSource(0, "split", lambda: features, groups.to_bytes),
        BlockSource(0, "whole", lambda: whole),
    ]
    layout = Layout(5, 3, (300,), view_count=4, block_batches=(0, 0), has_ungrouped=True)
    pool = RecordingPool(get_evaluator(evaluation_keys), layout, blocks, 1)
    key_holder, weights = KeyHolder(secret_key, layout, rows.x[0, -1], pool), make_random_weights(5)
    assert key_holder.group_count == 2
    np.testing.assert_allclose(key_holder.aggregate_moments(), rows.aggregate_moments(), atol=1e-3)
    for actual, expected in zip(
        key_holder.aggregate_batch(weights, 0), rows.aggregate_batch(weights, 0), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=0.01)
