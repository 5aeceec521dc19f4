"""CIFAR-10, from the official binary release, which needs no pickle."""

from typing import override

import numpy as np
import torch

from surefoot.data.download import Archive, ensure_downloaded
from surefoot.data.module import DataModule, Examples

DIRECTORY_NAME = "cifar-10-batches-bin"
RECORD_SIZE = 1 + 3 * 32 * 32  # A label byte, then the pixels.
FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
ARCHIVE = Archive(
    url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    md5="c32a1d4ab5d03f1284b67883e8d87530",
    files=dict.fromkeys(FILES, 10_000 * RECORD_SIZE),
)
CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


class CIFAR10(DataModule):
    """60,000 color photographs of 32 × 32 pixels (Krizhevsky 2009)."""

    @override
    def prepare_data(self) -> None:
        ensure_downloaded([ARCHIVE], self.data_dir / DIRECTORY_NAME)

    @override
    def read(self) -> Examples:
        directory = self.data_dir / DIRECTORY_NAME
        file_contents = [np.fromfile(directory / name, np.uint8) for name in FILES]
        records = np.concatenate(file_contents).reshape(-1, RECORD_SIZE)
        images = torch.tensor(records[:, 1:]).view(-1, 3, 32, 32)
        return Examples(images, records[:, 0], CLASSES, test_rows=np.arange(50_000, 60_000))
