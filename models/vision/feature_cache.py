"""The frozen layers' output, computed once an image and kept on disk.

An entry is one file of bfloat16 values, named by the backbone's fingerprint and the image's
digest, and it is written atomically. So studies share entries whatever their rows, a killed
run resumes, and a changed image, backbone or transform finds no stale entry. Features reveal much
of their image: the directory is private to its user, and as sensitive as the images are.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import PRIVATE_MODE, open_atomic
from fairveil.core.system.devices import create_autocast, get_default_device
from fairveil.core.system.threads import THREAD_COUNT
from fairveil.models.vision.backbone import Backbone, BackboneSpec, load_backbone
from fairveil.models.vision.cache_directory import (
    LIMIT_VARIABLE,
    create_write_error,
    get_cache_root,
    get_limit_bytes,
    reserve_entries,
)
from fairveil.models.vision.images import ImageFile, normalize_pixels, read_image

# Part of every entry's path. It changes whenever decoding, cropping or an entry's layout does.
FORMAT_VERSION = "v1"
STORAGE_DTYPE = torch.bfloat16
CHUNK_SIZE = 512
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 4, 64


@dataclass(frozen=True)
class CachedFeatures:
    """The features of a list of images. It holds only their names, and reads rows on demand."""

    spec: BackboneSpec
    fingerprint: str
    width: int
    root: Path
    files: tuple[ImageFile, ...]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, selection: ArrayLike | slice) -> Tensor:
        """Read the features of these rows, (rows, width)."""
        files = (
            self.files[selection] if isinstance(selection, slice) else self.select(selection).files
        )
        batch = torch.empty(len(files), self.width, dtype=STORAGE_DTYPE)
        for file, row in zip(files, batch.view(torch.uint8).numpy(), strict=True):
            try:
                with open(self.get_entry_path(file), "rb") as entry:
                    is_complete = entry.readinto(row) == len(row)
            except FileNotFoundError:
                is_complete = False
            if not is_complete:
                raise UserError(
                    f"The features of {file.path} are not in {self.root}. Run the study again "
                    "to compute them. On a cluster, every node that trains must see that directory."
                )
        return batch

    def select(self, selection: ArrayLike) -> "CachedFeatures":
        """Return the same cache over some of its rows, given as indices or as a mask."""
        indices = np.asarray(selection)
        if indices.dtype == bool:
            indices = np.flatnonzero(indices)
        return replace(self, files=tuple(self.files[row] for row in indices.tolist()))

    @property
    def entry_size_bytes(self) -> int:
        return self.width * STORAGE_DTYPE.itemsize

    def get_entry_name(self, file: ImageFile) -> str:
        """Return the path of the entry for `file`, relative to `root`."""
        return f"{FORMAT_VERSION}/{self.fingerprint[:24]}/{file.digest[:2]}/{file.digest}"

    def get_entry_path(self, file: ImageFile) -> Path:
        return self.root / self.get_entry_name(file)


def open_cache(
    backbone: Backbone, files: Sequence[ImageFile], root: Path | None = None
) -> CachedFeatures:
    """Return these images' cache, filled or not, by default in the user's cache directory."""
    root = root or get_cache_root()
    return CachedFeatures(backbone.spec, backbone.fingerprint, backbone.width, root, tuple(files))


def reserve_features(
    caches: Sequence[CachedFeatures], log: Callable[[str], None] = lambda _: None
) -> AbstractContextManager[None]:
    """Return a context in which no process evicts the entries of `caches`, which share a root.

    Enter it before `list_missing_chunks`. `log` gets a message if the entries exceed the limit.
    """
    entry_sizes = {
        cache.get_entry_name(file): cache.entry_size_bytes
        for cache in caches
        for file in cache.files
    }
    total_bytes, limit_bytes = sum(entry_sizes.values()), get_limit_bytes()
    if total_bytes > limit_bytes:
        log(
            f"The images' features take {total_bytes / 1e9:.3g} GB, and {LIMIT_VARIABLE} is "
            f"{limit_bytes / 1e9:g}. The cache exceeds that limit until the study ends."
        )
    return reserve_entries(caches[0].root, entry_sizes)


def list_missing_chunks(cache: CachedFeatures, size: int = CHUNK_SIZE) -> list[CachedFeatures]:
    """List the uncached images, in independent chunks of at most `size` distinct ones."""
    distinct = {file.digest: file for file in cache.files}.values()
    missing = tuple(file for file in distinct if not _is_cached(cache, file))
    return [replace(cache, files=missing[i : i + size]) for i in range(0, len(missing), size)]


def fill_chunk(chunk: CachedFeatures, device: str = "cpu") -> int:
    """Compute and store a chunk, and return its length."""
    backbone = load_backbone(chunk.spec)
    if backbone.fingerprint != chunk.fingerprint:
        raise UserError(
            f"The weights of {chunk.spec.weights or chunk.spec.name} differ from those that the "
            "study began with. Give every node the same weights, and run the study again."
        )
    outputs = _run_frozen_layers(backbone, chunk.files, torch.device(device))
    for file, features in zip(chunk.files, outputs, strict=True):
        try:
            chunk.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write_entry(chunk.get_entry_path(file), features)
        except OSError as error:
            raise create_write_error(chunk.root, error) from error
    return len(chunk)


def compute_features(backbone: Backbone, files: Sequence[ImageFile]) -> Tensor:
    """Compute what the cache would hold for a few images, and leave nothing on disk."""
    return torch.stack(list(_run_frozen_layers(backbone, files, get_default_device())))


def _run_frozen_layers(
    backbone: Backbone, files: Sequence[ImageFile], device: torch.device
) -> Iterator[Tensor]:
    """Yield each image's features. For a GPU, threads decode the images ahead of it."""
    is_cpu, frozen_layers = device.type == "cpu", _get_frozen_layers(backbone.frozen_layers, device)
    read = partial(read_image, preprocessing=backbone.preprocessing)
    with ThreadPoolExecutor(THREAD_COUNT) as threads:
        images = map(read, files) if is_cpu else threads.map(read, files)
        for batch in batched(images, CPU_BATCH_SIZE if is_cpu else GPU_BATCH_SIZE):
            inputs = normalize_pixels(torch.stack(batch).to(device), backbone.preprocessing)
            with create_autocast(device):
                features = frozen_layers(inputs)
            yield from features.to("cpu", STORAGE_DTYPE)


@lru_cache(maxsize=1)
def _get_frozen_layers(layers: nn.Module, device: torch.device) -> nn.Module:
    """Return `layers` on `device`. A GPU gets a copy, since the backbone is shared."""
    return layers if device.type == "cpu" else deepcopy(layers).to(device)


def _is_cached(cache: CachedFeatures, file: ImageFile) -> bool:
    entry = cache.get_entry_path(file)
    return entry.is_file() and entry.stat().st_size == cache.entry_size_bytes


def _write_entry(entry: Path, features: Tensor) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(entry, mode=PRIVATE_MODE, sync=False) as file:
        file.write(features.view(torch.uint8).numpy().tobytes())
