"""Vectorized image augmentation."""

import pytest
import torch
from torch.nn import functional

from surefoot.data.augmentation import (
    apply_autoaugment,
    apply_cutout,
    apply_random_crop,
    apply_random_flip,
    build_augmentation,
)


def create_identical_images(image_count, device="cpu"):
    """Return copies of one random image, which has neither of the fill values 0 and 128."""
    image = torch.randint(1, 128, (1, 3, 32, 32), dtype=torch.uint8)
    return image.repeat(image_count, 1, 1, 1).to(device)


@pytest.mark.slow
def test_random_crop_produces_every_translation_up_to_4_pixels(device):
    images = create_identical_images(1000, device)
    padded = functional.pad(images[0], [4] * 4)
    crops = torch.stack([padded[:, i : i + 32, j : j + 32] for i in range(9) for j in range(9)])
    assert torch.equal(apply_random_crop(images).unique(dim=0), crops.unique(dim=0))


def test_random_flip_mirrors_about_half_of_images(device):
    images = create_identical_images(400, device)
    augmented = apply_random_flip(images)
    is_flipped = (augmented == images.flip(3)).flatten(1).all(1)
    is_unchanged = (augmented == images).flatten(1).all(1)
    assert (is_flipped ^ is_unchanged).all()
    assert 160 < is_flipped.sum() < 240


def test_cutout_fills_16_pixel_square_clipped_at_edges(device):
    is_filled = (apply_cutout(create_identical_images(500, device)) == 128).all(1)
    areas = is_filled.sum((1, 2))
    assert areas.max() == 16 * 16
    assert 8 * 8 <= areas.min() < 100


@pytest.mark.slow
def test_autoaugment_varies_between_images(device):
    augmented = apply_autoaugment(create_identical_images(100, device))
    assert len(augmented.unique(dim=0)) > 20


@pytest.mark.slow
def test_composed_augmentation_is_seeded_and_keeps_input_unchanged():
    images = create_identical_images(20)
    original = images.clone()
    augment = build_augmentation(["crop", "flip", "autoaugment", "cutout"])
    results = []
    for _ in range(2):
        torch.manual_seed(3)
        results.append(augment(images))
    assert torch.equal(*results)
    assert torch.equal(images, original)
    assert not torch.equal(results[0], images)
