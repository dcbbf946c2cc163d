import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from fairveil.core.errors import UserError
from fairveil.models.vision.backbone import load_backbone
from fairveil.models.vision.feature_cache import (
    compute_features,
    fill_chunk,
    list_missing_chunks,
    open_cache,
)
from fairveil.models.vision.images import load_image_files
from tests.support.images import RESNET, read_image_batch, write_images


@pytest.fixture(scope="module")
def backbone():
    return load_backbone(RESNET)


@pytest.fixture
def paths(tmp_path):
    return write_images(tmp_path, 5)


@pytest.fixture
def cache(backbone, paths, tmp_path):
    return open_cache(backbone, load_image_files(paths), tmp_path / "cache")


def fill_cache(cache):
    """As a cluster would: each chunk is pickled for its worker."""
    return sum(
        fill_chunk(pickle.loads(pickle.dumps(chunk))) for chunk in list_missing_chunks(cache, 2)
    )


def test_rows_are_returned_in_the_requested_order(backbone, cache):
    assert fill_cache(cache) == 5
    exact = backbone.frozen_layers(read_image_batch(cache.files, backbone.preprocessing))
    rows = torch.tensor([4, 0, 4, 2])
    errors = (cache[rows] - exact[rows]).norm(dim=1) / exact[rows].norm(dim=1)
    assert errors.max() < 0.1
    assert torch.cdist(cache[rows].float(), exact).argmin(dim=1).equal(rows)
    assert cache.select([False, True, False, True, False])[[1]].equal(cache[[3]])
    assert compute_features(backbone, cache.files[:2]).equal(cache[[0, 1]])


def test_identical_image_is_computed_once(backbone, cache, paths, tmp_path):
    copy = shutil.copy(paths[0], tmp_path / "copy.jpg")
    assert (
        fill_cache(open_cache(backbone, load_image_files([copy, paths[0], paths[3]]), cache.root))
        == 2
    )
    assert fill_cache(cache) == 3
    assert list_missing_chunks(cache) == []


def test_interrupted_chunk_resumes(cache, monkeypatch):
    def fail_at_fourth_entry(source, entry):
        if entry == cache.get_entry_path(cache.files[3]):
            raise KeyboardInterrupt
        os.rename(source, entry)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail_at_fourth_entry)
        with pytest.raises(KeyboardInterrupt):
            fill_chunk(cache)
    assert [chunk.files for chunk in list_missing_chunks(cache)] == [cache.files[3:]]


def test_changed_image_split_or_transform_is_recomputed(backbone, cache, paths, tmp_path):
    fill_cache(cache)
    shutil.copy(write_images(tmp_path, 1, seed=1)[0], paths[2])
    (chunk,) = list_missing_chunks(open_cache(backbone, load_image_files(paths), cache.root))
    assert [file.path for file in chunk.files] == [str(paths[2])]
    for spec in (replace(RESNET, convolutions=3), replace(RESNET, std=(1, 1, 1))):
        (chunk,) = list_missing_chunks(open_cache(load_backbone(spec), cache.files, cache.root))
        assert len(chunk) == 5


def test_truncated_or_deleted_entry_is_rejected_and_recomputed(cache):
    fill_cache(cache)
    os.truncate(cache.get_entry_path(cache.files[1]), 100)
    cache.get_entry_path(cache.files[2]).unlink()
    for row in (1, 2):
        with pytest.raises(UserError, match=f"0-{row}.jpg are not in"):
            cache[[row]]
    assert fill_cache(cache) == 2


def test_worker_with_other_weights_writes_nothing(cache):
    with pytest.raises(UserError, match="differ from those"):
        fill_chunk(replace(cache, fingerprint="0" * 64))
    assert not cache.root.exists()


def test_unwritable_cache_directory_is_named(cache):
    cache.root.write_text("a file")
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        fill_cache(cache)


def test_cache_is_private_to_its_user(cache):
    fill_cache(cache.select([0]))
    assert cache.root.stat().st_mode & 0o077 == 0
