"""Vectorized augmentation of a batch or a whole epoch of uint8 images, on their device.

All random numbers come from torch's CPU generator, which the caller seeds for each epoch.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

Augmentation = Callable[[Tensor], Tensor]

AUTOAUGMENT_GROUP_SIZE = 256  # The maximum number of images that share one sub-policy draw.
MIN_AUTOAUGMENT_GROUPS = 100  # Groups shrink, down to one image, to reach this many draws.
FILL_VALUE = 128  # Gray.


def apply_random_crop(images: Tensor) -> Tensor:
    """Translate each image by up to an eighth of its size (4 of 32 pixels), padding with black.

    Args:
        images: `[N, C, H, W]`.

    Returns:
        New images of the same shape.
    """
    image_count, _, height, width = images.shape
    padding = max(1, min(height, width) // 8)
    padded = functional.pad(images, [padding] * 4)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # [N, C, top, left, H, W]
    top, left = torch.randint(2 * padding + 1, (2, image_count))
    return windows[torch.arange(image_count), :, top, left]


def apply_random_flip(images: Tensor) -> Tensor:
    """Flip each image horizontally with probability 0.5.

    Args:
        images: `[N, C, H, W]`.

    Returns:
        New images of the same shape.
    """
    is_flipped = torch.rand(len(images), 1, 1, 1) < 0.5
    return torch.where(is_flipped.to(images.device), images.flip(3), images)


def apply_cutout(images: Tensor) -> Tensor:
    """Apply Cutout (DeVries and Taylor 2017): fill a random square of each image with gray.

    Args:
        images: `[N, C, H, W]`. The square is H/2 × W/2, and may extend beyond an image's edges.

    Returns:
        New images of the same shape.
    """

    def sample_interval_mask(length: int) -> Tensor:  # [N, length]
        offsets = torch.arange(length) - torch.randint(length, (len(images), 1)) + length // 4
        return ((offsets >= 0) & (offsets < length // 2)).to(images.device)

    row_mask = sample_interval_mask(images.shape[2])
    column_mask = sample_interval_mask(images.shape[3])
    is_masked = row_mask[:, None, :, None] & column_mask[:, None, None, :]
    return images.masked_fill(is_masked, FILL_VALUE)


def apply_autoaugment(images: Tensor) -> Tensor:
    """Apply the CIFAR-10 policy of AutoAugment (Cubuk et al. 2019).

    torchvision draws one sub-policy per call, so it is called on random groups of images. Each
    image has the same distribution as with a call of its own, and a batch mixes many groups.

    Args:
        images: `[N, C, H, W]`.

    Returns:
        New images of the same shape.
    """
    from torchvision.transforms import v2  # Slow to import.

    policy = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10, fill=FILL_VALUE)
    group_size = max(1, min(AUTOAUGMENT_GROUP_SIZE, len(images) // MIN_AUTOAUGMENT_GROUPS))
    augmented = torch.empty_like(images)
    for indices in torch.randperm(len(images)).to(images.device).split(group_size):
        augmented[indices] = policy(images[indices])
    return augmented


_AUGMENTATIONS = {
    "crop": apply_random_crop,
    "flip": apply_random_flip,
    "autoaugment": apply_autoaugment,
    "cutout": apply_cutout,
}


def build_augmentation(names: Sequence[str]) -> Augmentation | None:
    """Compose augmentations.

    Args:
        names: Any of "crop", "flip", "autoaugment" and "cutout", from `model.recipe.augment`.

    Returns:
        A function that applies the augmentations in order, or None if `names` is empty.
    """
    return partial(_apply_augmentations, names) if names else None


def _apply_augmentations(names: Sequence[str], images: Tensor) -> Tensor:
    for name in names:
        images = _AUGMENTATIONS[name](images)
    return images
