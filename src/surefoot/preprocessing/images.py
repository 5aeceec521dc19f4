"""Converts image files, Pillow images and arrays to uint8 tensors `[N, C, H, W]`."""

import copy
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.hashing import compute_digest
from surefoot.introspection.probing import LazyTensor
from surefoot.io.images import convert_image, read_image

CHANNEL_COUNTS = (1, 3)  # Grayscale and RGB.
CHECK_BATCH_SIZE = 1024  # The number of files that `check_readable` decodes at a time.


class ImageFiles(LazyTensor):
    """A lazy substitute for a uint8 tensor `[N, C, H, W]`, for images that may not fit in memory.

    Selecting a subset reads nothing. `load` and `split` decode the files into tensors.

    Args:
        files: The paths of the N image files.
        image_shape: The shape `(C, H, W)` to which each image is converted.
        workers: The number of threads that decode batches in advance during training.
    """

    dtype = torch.uint8

    def __init__(
        self, files: Iterable[str | Path], image_shape: tuple[int, int, int], workers: int = 0
    ) -> None:
        self.worker_count = workers
        self.files = np.array([os.fsencode(file) for file in files], bytes)
        self.image_shape = image_shape
        self._digests: np.ndarray | None = None

    @property
    def shape(self) -> torch.Size:
        """The shape `[N, C, H, W]` of the decoded images."""
        return torch.Size([len(self.files), *self.image_shape])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, key: Any) -> Any:
        """Return the decoded image for an integer `key`, and otherwise a subset of the files."""
        if isinstance(key, int | np.integer):
            return self[[key]].load()[0]
        indices = key.numpy() if isinstance(key, Tensor) else key
        subset = copy.copy(self)
        subset.files = self.files[indices]
        if self._digests is not None:
            subset._digests = self._digests[indices]
        return subset

    def load(self, thread_count: int | None = None) -> Tensor:
        """Decode all files.

        Args:
            thread_count: The number of decoding threads. By default, torch's thread count.

        Returns:
            The uint8 pixels, `[N, C, H, W]`.

        Raises:
            SurefootError: If a file cannot be decoded.
        """
        pixels = torch.empty(self.shape, dtype=self.dtype)

        def decode_file(index: int) -> None:
            pixels.numpy()[index] = read_image(self._get_path(index), self.image_shape)

        with ThreadPoolExecutor(thread_count or torch.get_num_threads()) as pool:
            list(pool.map(decode_file, range(len(self))))  # Iterating re-raises any error.
        return pixels

    def split(self, batch_size: int) -> Iterator[Tensor]:
        """Decode the files one batch at a time.

        Args:
            batch_size: The maximum number of images per batch.

        Returns:
            An iterator of uint8 tensors. Like `Tensor.split`, it has one empty batch if N is 0.
        """
        starts = range(0, max(len(self), 1), batch_size)
        return (self[start : start + batch_size].load() for start in starts)

    def to(self, device: torch.device | str) -> Self:
        """Return this object unchanged. The caller moves each batch after decoding it.

        Args:
            device: Ignored. It is accepted for compatibility with `Tensor.to`.
        """
        return self

    def check_readable(self) -> None:
        """Decode every file once, so that a corrupt file is reported before training.

        Raises:
            SurefootError: If a file cannot be decoded.
        """
        # A JPEG decodes much faster at a reduced size.
        thumbnails = copy.copy(self)
        thumbnails.image_shape = (1, 1, 1)
        for _ in thumbnails.split(CHECK_BATCH_SIZE):
            pass

    def __repr__(self) -> str:
        return self.format_fingerprint()

    def format_fingerprint(self) -> str:
        """Return a string that identifies the files' contents and `image_shape`.

        It is hashed into cache keys and saved data set fingerprints, so its format must not change.
        """
        digest = compute_digest(*self.digests.astype(str).tolist())
        return f"ImageFiles({digest}, {self.image_shape})"

    @property
    def digests(self) -> np.ndarray:
        """The digest of each file's content. The files are read on first access."""
        if self._digests is None:
            paths = (self._get_path(index) for index in range(len(self)))
            self._digests = np.array([compute_digest(path.read_bytes()) for path in paths], bytes)
        return self._digests

    def _get_path(self, index: int) -> Path:
        return Path(os.fsdecode(self.files[index]))


Images = Tensor | ImageFiles


def load_images(images: Images) -> Tensor:
    """Return images as a tensor.

    Args:
        images: Files, which are decoded, or a tensor, which is returned unchanged.
    """
    return images.load() if isinstance(images, ImageFiles) else images


def convert_to_pixels(images: Any, image_shape: tuple[int, int, int]) -> Tensor:
    """Convert in-memory images to one size and channel count.

    Args:
        images: A sequence of Pillow images, or an array of integers in [0, 255] with shape
            `[N, C, H, W]` or `[N, H, W, C]`. If `image_shape` is grayscale, also `[N, H, W]`.
        image_shape: The shape `(C, H, W)` of each image in the result.

    Returns:
        The uint8 pixels, `[N, C, H, W]`.

    Raises:
        SurefootError: If an array has none of these shapes, or values that are not such integers.
    """
    if len(images) and isinstance(images[0], Image.Image):
        arrays = [convert_image(image, image_shape) for image in images]
        return torch.from_numpy(np.stack(arrays)).contiguous()

    pixels = (
        images.detach().cpu() if isinstance(images, Tensor) else torch.tensor(np.asarray(images))
    )
    if pixels.ndim == 3 and image_shape[0] == 1:
        pixels = pixels.unsqueeze(1)
    if pixels.ndim == 4 and pixels.shape[1] not in CHANNEL_COUNTS:
        pixels = pixels.permute(0, 3, 1, 2)  # From channels last.
    if pixels.ndim != 4 or pixels.shape[1] not in CHANNEL_COUNTS:
        expected_shape = ", ".join(map(str, image_shape))
        raise SurefootError(
            f"The input has shape {list(pixels.shape)}, but this model takes [N, {expected_shape}]."
        )
    if pixels.dtype != torch.uint8 and (pixels != pixels.round().clamp(0, 255)).any():
        raise SurefootError("Pass images as integers from 0 to 255, not rescaled.")
    pixels = pixels.byte()
    if pixels.shape[1:] == image_shape:
        return pixels
    # Resize with Pillow, so that the result equals that for image files.
    pillow_images = [Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()) for image in pixels]
    return convert_to_pixels(pillow_images, image_shape)
