"""Extracts a backbone's features from images, optionally through a resumable disk cache."""

from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from tqdm import tqdm

from surefoot.backbones.backbone import Backbone
from surefoot.hashing import compute_digest
from surefoot.io.atomic import remove_partial_files, write_bytes
from surefoot.preprocessing.images import Images
from surefoot.progress import create_progress_bar, log

BATCHES_PER_SHARD = 32  # A shard is one cache file. An interruption loses at most one.


def extract_features(backbone: Backbone, images: Images) -> Tensor:
    """Compute features in batches, without the cache.

    Args:
        backbone: The feature extractor.
        images: N uint8 images, in memory or on disk.

    Returns:
        The features `[N, D]`, on the CPU.
    """
    with _create_extraction_progress_bar(images) as progress_bar:
        return _extract_in_batches(backbone, images, progress_bar)


def load_or_extract_features(backbone: Backbone, images: Images, cache_directory: Path) -> Tensor:
    """Read features from the cache, and compute and store any that are missing.

    A cache entry is keyed by a hash of the images and of the backbone's weights and settings. It is
    written in shards, so an interrupted call resumes at the first incomplete one.

    Args:
        backbone: The feature extractor.
        images: N uint8 images, in memory or on disk.
        cache_directory: Contains a subdirectory for each entry. It is created if necessary.

    Returns:
        The features `[N, D]`, on the CPU.
    """
    key = compute_digest(images, backbone.compute_fingerprint())
    entry_directory = cache_directory / f"{backbone.spec.name}-{backbone.spec.image_size}px-{key}"
    entry_directory.mkdir(parents=True, exist_ok=True)
    shard_size = BATCHES_PER_SHARD * backbone.batch_size
    shard_paths = {
        start: entry_directory / f"{start}.safetensors"
        for start in range(0, len(images), shard_size)
    }

    def iterate_shards(progress_bar: tqdm) -> Iterator[Tensor]:
        for start, path in shard_paths.items():
            features = _read_shard(path)
            if features is None:
                shard_images = images[start : start + shard_size]
                features = _extract_in_batches(backbone, shard_images, progress_bar)
                write_bytes(path, save({"features": features}))
            else:
                progress_bar.update(len(features))
            yield features

    # Parallel jobs wait for the first one, instead of all computing the same features.
    with (
        FileLock(entry_directory / "lock"),
        _create_extraction_progress_bar(images) as progress_bar,
    ):
        remove_partial_files(entry_directory)
        uncached_count = sum(
            min(shard_size, len(images) - start)
            for start, path in shard_paths.items()
            if not path.exists()
        )
        if uncached_count:
            log.info(
                f"Computing and caching {backbone.spec.name} features of {uncached_count:,} images"
            )
        return _concatenate_chunks(iterate_shards(progress_bar), len(images))


def _read_shard(path: Path) -> Tensor | None:
    """Return the features in a shard, or None if the file is missing or corrupt."""
    try:
        return load_file(path)["features"]
    except (FileNotFoundError, SafetensorError):
        return None


def _extract_in_batches(backbone: Backbone, images: Images, progress_bar: tqdm) -> Tensor:
    def iterate_batch_features() -> Iterator[Tensor]:
        for batch in images.split(backbone.batch_size):
            yield backbone.extract_batch(batch)
            progress_bar.update(len(batch))

    return _concatenate_chunks(iterate_batch_features(), len(images))


def _concatenate_chunks(chunks: Iterator[Tensor], row_count: int) -> Tensor:
    """Copy the chunks into one preallocated tensor `[row_count, D]`.

    Keeping the small chunks for `torch.cat`, between large temporaries, would fragment the heap.
    """
    result = torch.empty(0)
    start = 0
    for chunk in chunks:
        if start == 0:
            result = chunk.new_empty(row_count, chunk.shape[1])
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def _create_extraction_progress_bar(images: Images) -> tqdm:
    return create_progress_bar("Features", total=len(images), unit="image", delay=1)
