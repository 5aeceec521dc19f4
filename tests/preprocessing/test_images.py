"""Decoding image files, and discovering them in an `ImageFolder`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from surefoot.data.image_folder import ImageFolder
from surefoot.errors import SurefootError
from surefoot.hashing import compute_digest
from surefoot.preprocessing.images import ImageFiles

# The left half is black, and the right half is white.
TEST_IMAGE = Image.fromarray(np.uint8(np.repeat([[0, 255]], 24, 1).repeat(32, 0)))
EXIF_ROTATE_CLOCKWISE = 6


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ROTATE_CLOCKWISE
    TEST_IMAGE.rotate(90, expand=True).save(path, exif=exif, quality=95)


def save_with_transparency(path):
    """Save a black image that is transparent where `TEST_IMAGE` is white."""
    luminance = TEST_IMAGE.point(lambda _: 0)
    alpha = TEST_IMAGE.point(lambda value: 255 - value)
    Image.merge("LA", [luminance, alpha]).convert("RGBA").save(path, lossless=True)


SAVE_FUNCTIONS = {
    "grayscale.png": TEST_IMAGE.save,
    "rgb.BMP": TEST_IMAGE.convert("RGB").save,
    "palette.gif": TEST_IMAGE.convert("P").save,
    "cmyk.jpg": TEST_IMAGE.convert("CMYK").save,
    "large.jpeg": TEST_IMAGE.resize((960, 640), Image.Resampling.NEAREST).save,
    "one bit.tif": TEST_IMAGE.convert("1").save,
    "16-bit.png": Image.fromarray(np.uint16(TEST_IMAGE) * 16).save,
    "transparent.webp": save_with_transparency,
    "rotated.jpg": save_with_exif_rotation,
}


@pytest.mark.parametrize("file_name", SAVE_FUNCTIONS)
def test_load_returns_same_pixels_for_every_format_and_mode(file_name, tmp_path):
    path = tmp_path / file_name
    SAVE_FUNCTIONS[file_name](path)
    (pixels,) = ImageFiles([path], (3, 16, 16)).load()
    assert pixels.shape == (3, 16, 16)
    assert pixels[..., :6].max() < 8
    assert pixels[..., 10:].min() > 247


def test_image_folder_skips_and_counts_unexpected_files(photos, tmp_path):
    data = ImageFolder(tmp_path, photos, 16).prepare_and_setup()
    assert data.task.classes == ["0", "1", "=2"]
    assert data.display_ids[0] == "0/0.png"
    assert data.notes[-1].startswith("Skipped 2 files")


def test_image_files_digest_changes_with_file_contents(tmp_path):
    path = tmp_path / "a.png"
    TEST_IMAGE.save(path)
    initial_digest = compute_digest(ImageFiles([path], (3, 8, 8)))
    TEST_IMAGE.rotate(180).save(path)
    assert compute_digest(ImageFiles([path], (3, 8, 8))) != initial_digest


@pytest.mark.parametrize("byte_count", [0, 60])
def test_load_error_names_truncated_file(byte_count, tmp_path):
    path = tmp_path / "a.png"
    pixels = torch.randint(256, (32, 32), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(SurefootError, match=r"Cannot read the image .*a\.png"):
        ImageFiles([path], (3, 8, 8)).load()


def test_image_folder_rejects_split_directories_as_classes(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split / "cats").mkdir(parents=True)
        TEST_IMAGE.save(tmp_path / split / "cats" / "a.png")
    with pytest.raises(SurefootError, match="splits, not classes"):
        ImageFolder(tmp_path, tmp_path, 16).prepare_and_setup()


def test_image_folder_follows_symlinks_but_not_cycles(photos, tmp_path):
    class_directory = tmp_path / "regular"
    class_directory.mkdir()
    shutil.copy(photos / "0/0.png", class_directory)
    (tmp_path / "linked").symlink_to(photos / "1")
    (class_directory / "parent").symlink_to(tmp_path)
    (class_directory / "self").symlink_to(class_directory / "self")
    data = ImageFolder(tmp_path, tmp_path, 8).prepare_and_setup()
    assert data.task.classes == ["linked", "regular"]
    assert len(data.source_indices) == 1 + len(list(photos.glob("1/*.png")))
