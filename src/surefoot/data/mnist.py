"""MNIST and Fashion-MNIST, stored in the same subdirectories as torchvision uses."""

from collections.abc import Sequence
from typing import ClassVar, override

import numpy as np
import torch

from surefoot.data.download import Archive, ensure_downloaded
from surefoot.data.module import DataModule, Examples

# In bytes, after decompression. Each class's `md5s` are in the same order.
FILE_SIZES = {
    "train-images-idx3-ubyte": 47_040_016,
    "train-labels-idx1-ubyte": 60_008,
    "t10k-images-idx3-ubyte": 7_840_016,
    "t10k-labels-idx1-ubyte": 10_008,
}


class MNIST(DataModule):
    """70,000 handwritten digits (LeCun, Cortes and Burges; CC BY-SA 3.0)."""

    subdirectory = "MNIST/raw"
    url = "https://ossci-datasets.s3.amazonaws.com/mnist"
    labels: ClassVar[Sequence[str | int]] = range(10)
    md5s: ClassVar[Sequence[str]] = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )

    @override
    def prepare_data(self) -> None:
        archives = [
            Archive(f"{self.url}/{name}.gz", md5, {name: FILE_SIZES[name]})
            for name, md5 in zip(FILE_SIZES, self.md5s, strict=True)
        ]
        ensure_downloaded(archives, self.data_dir / self.subdirectory)

    @override
    def read(self) -> Examples:
        pixels = self._read_idx_files("images-idx3", header_size=16)
        images = torch.as_tensor(pixels).view(-1, 1, 28, 28)
        targets = self._read_idx_files("labels-idx1", header_size=8)
        return Examples(images, targets, list(self.labels), test_rows=np.arange(60_000, 70_000))

    def _read_idx_files(self, name: str, header_size: int) -> np.ndarray:
        """Concatenate the bytes of the training file and the test file, without their headers."""
        directory = self.data_dir / self.subdirectory
        files = [directory / f"{split}-{name}-ubyte" for split in ("train", "t10k")]
        return np.concatenate([np.fromfile(file, np.uint8, offset=header_size) for file in files])


class FashionMNIST(MNIST):
    """70,000 images of clothing (Xiao, Rasul and Vollgraf 2017; MIT license)."""

    subdirectory = "FashionMNIST/raw"
    url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    labels = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    md5s = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )
