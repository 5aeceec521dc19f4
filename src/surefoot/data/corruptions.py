"""Common corruptions of images and tables, at five severities (Hendrycks and Dietterich 2019)."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

# A pair: a function `corrupt(rows, magnitude, rng)`, and the magnitude for each severity.
Corruption = tuple[Callable[[Any, float, Generator], Any], tuple[float, ...]]


def iter_corruptions(
    rows: Any, corruptions: dict[str, Corruption], seed: int
) -> Iterator[tuple[str, int, Any]]:
    """Apply each corruption at each severity.

    Args:
        rows: A DataFrame, or float images `[N, C, H, W]` with values in [0, 255].
        corruptions: The corruptions by name.
        seed: Every severity uses the same random numbers, so only the magnitude differs.

    Yields:
        The corruption's name, the severity (from 1) and the corrupted rows.
    """
    for name, (corrupt, magnitudes) in corruptions.items():
        for severity, magnitude in enumerate(magnitudes, start=1):
            yield name, severity, corrupt(rows, magnitude, np.random.default_rng(seed))


def _add_pixel_noise(images: Tensor, std: float, rng: Generator) -> Tensor:
    """Add Gaussian noise. `std` is a fraction of the pixel range."""
    return images + 255 * std * torch.as_tensor(rng.standard_normal(images.shape, np.float32))


def _apply_blur(images: Tensor, std: float, _: Generator) -> Tensor:
    """Apply a Gaussian blur. `std` is a fraction of the shorter side."""
    from torchvision.transforms.v2.functional import gaussian_blur  # Slow to import.

    pixel_std = std * min(images.shape[2:])
    kernel_size = 2 * int(3 * pixel_std + 0.5) + 1
    return gaussian_blur(images, [kernel_size] * 2, [pixel_std] * 2)


def _reduce_contrast(images: Tensor, factor: float, _: Generator) -> Tensor:
    """Multiply each pixel's deviation from its channel's mean by `factor`."""
    return torch.lerp(images.mean((2, 3), keepdim=True), images, factor)


def _rotate_images(images: Tensor, degrees: float, rng: Generator) -> Tensor:
    """Rotate each image by `degrees`, in a random direction."""
    angles = torch.as_tensor(np.radians(degrees) * rng.choice([-1, 1], len(images))).float()
    cos = angles.cos()
    sin = angles.sin()
    zero = torch.zeros(len(images))
    matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _occlude_images(images: Tensor, side_fraction: float, rng: Generator) -> Tensor:
    """Fill a random square of each image with its mean color."""

    def sample_interval_mask(length: int) -> Tensor:  # [N, length]
        centers = (np.arange(length) + 0.5) / length
        starts = rng.random((len(images), 1)) * (1 - side_fraction)
        return torch.as_tensor((centers >= starts) & (centers < starts + side_fraction))

    row_mask = sample_interval_mask(images.shape[2])
    column_mask = sample_interval_mask(images.shape[3])
    is_occluded = row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return torch.where(is_occluded, images.mean((2, 3), keepdim=True), images)


def _pixelate_images(images: Tensor, scale: float, _: Generator) -> Tensor:
    """Downsample by the factor `scale`, and upsample to the original size."""
    height, width = (max(1, round(scale * length)) for length in images.shape[2:])
    downsampled = functional.adaptive_avg_pool2d(images, (height, width))
    return functional.interpolate(downsampled, images.shape[2:], mode="nearest-exact")


IMAGE_CORRUPTIONS: dict[str, Corruption] = {
    "noise": (_add_pixel_noise, (0.06, 0.12, 0.18, 0.26, 0.38)),
    "blur": (_apply_blur, (0.02, 0.03, 0.04, 0.055, 0.07)),
    "contrast": (_reduce_contrast, (0.7, 0.5, 0.35, 0.2, 0.1)),
    "rotation": (_rotate_images, (10, 20, 30, 45, 60)),
    "occlusion": (_occlude_images, (0.2, 0.3, 0.4, 0.5, 0.6)),
    "pixelation": (_pixelate_images, (0.7, 0.55, 0.4, 0.3, 0.2)),
}


def _shift_numeric_columns(table: pd.DataFrame, offsets: np.ndarray) -> pd.DataFrame:
    """Add `offsets` to the numeric columns, in units of each column's standard deviation."""
    numbers = table.select_dtypes("float")
    shifted = numbers + numbers.std().fillna(0).to_numpy() * offsets[:, : numbers.shape[1]]
    return pd.concat([table.drop(columns=shifted.columns), shifted], axis=1)


def _add_numeric_noise(table: pd.DataFrame, std: float, rng: Generator) -> pd.DataFrame:
    return _shift_numeric_columns(table, std * rng.standard_normal(table.shape))


def _add_column_offsets(table: pd.DataFrame, magnitude: float, rng: Generator) -> pd.DataFrame:
    """Shift each numeric column by `magnitude` standard deviations, in a random direction."""
    column_offsets = magnitude * rng.choice([-1, 1], table.shape[1])
    return _shift_numeric_columns(table, np.tile(column_offsets, (len(table), 1)))


def _swap_values(table: pd.DataFrame, fraction: float, rng: Generator) -> pd.DataFrame:
    """Replace `fraction` of the values, each with the value of a random row in its column."""
    shuffled = {name: column.array[rng.permutation(len(column))] for name, column in table.items()}
    return table.mask(rng.random(table.shape) < fraction, pd.DataFrame(shuffled, table.index))


def _mask_values(table: pd.DataFrame, fraction: float, rng: Generator) -> pd.DataFrame:
    """Replace `fraction` of the values with missing values."""
    return table.mask(rng.random(table.shape) < fraction)


NUMERIC_CORRUPTIONS: dict[str, Corruption] = {
    "noise": (_add_numeric_noise, (0.1, 0.25, 0.5, 0.75, 1.0)),
    "offset": (_add_column_offsets, (0.1, 0.25, 0.5, 1.0, 1.5)),
}
# These apply to columns of any type. Their names are stored in a run's results.
TABLE_CORRUPTIONS: dict[str, Corruption] = {
    "swapped cells": (_swap_values, (0.05, 0.1, 0.2, 0.35, 0.5)),
    "blank cells": (_mask_values, (0.05, 0.1, 0.2, 0.35, 0.5)),
}
