"""Decodes batches of image files in background threads, for data that does not fit in memory.

Pillow releases the GIL while it decodes and resizes. Unlike DataLoader worker processes, threads
import nothing when an epoch starts, and they work inside a launcher's own worker process.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from surefoot.data.augmentation import Augmentation
from surefoot.hashing import derive_seed
from surefoot.preprocessing.images import ImageFiles

PREFETCH_FACTOR = 2  # Batches that are decoded in advance, per worker thread.


@dataclass(frozen=True)
class FileBatches:
    """One pass over image files. The batches do not depend on the number of worker threads.

    Attributes:
        images: The files of all rows.
        indices: The row indices of each batch, `[steps, B]`.
        augment: The augmentation, or None.
        seed: With the step's index, it determines a batch's augmentation.
    """

    images: ImageFiles
    indices: np.ndarray
    augment: Augmentation | None = None
    seed: int = 0

    def iter_on_device(self, device: torch.device) -> Iterator[Tensor]:
        """Decode, transfer and augment each batch.

        Args:
            device: The training device.

        Yields:
            uint8 images on `device`, `[B, C, H, W]`.
        """
        for step, pixels in enumerate(self._decode_batches()):
            yield self._augment_batch(pixels.to(device, non_blocking=True), step)

    def _decode_batches(self) -> Iterator[Tensor]:
        batches = (self.images[indices] for indices in self.indices)
        worker_count = self.images.worker_count
        if worker_count == 0:
            yield from (batch.load() for batch in batches)
            return

        pending: deque[Future[Tensor]] = deque()
        pool = ThreadPoolExecutor(worker_count, thread_name_prefix="surefoot-decode")
        try:
            for batch in batches:
                pending.append(pool.submit(batch.load, thread_count=1))
                if len(pending) > PREFETCH_FACTOR * worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _augment_batch(self, pixels: Tensor, step: int) -> Tensor:
        """Augment in the training thread, because all threads share torch's default generator."""
        if self.augment is None:
            return pixels
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, step))
            return self.augment(pixels)
