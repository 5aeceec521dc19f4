"""Finds image files, and decodes any size, format and color mode to uint8 `[C, H, W]`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from surefoot.errors import SurefootError

MAX_IMAGES = 1_000_000
IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
# Pillow cannot decode these. They count as images, so that they raise an error and are not skipped.
_UNSUPPORTED_SUFFIXES = {".heic", ".heif"}


def find_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """List the files below a directory recursively, except dotfiles and `__MACOSX` metadata.

    Args:
        directory: The directory to search. Symbolic links are followed, unless they form a cycle.
        ancestors: The resolved directories that the recursion is inside, to detect cycles.

    Yields:
        Each file's path, in arbitrary order.
    """
    ancestors |= {directory.resolve()}
    for entry in directory.iterdir():
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.is_dir():
            yield entry
        elif not any(ancestor.is_relative_to(entry.resolve()) for ancestor in ancestors):
            yield from find_files(entry, ancestors)


def find_images(directory: Path) -> list[Path]:
    """List the image files below a directory recursively, by their suffixes.

    Args:
        directory: The directory to search. Dotfiles are skipped.

    Returns:
        The sorted paths.

    Raises:
        SurefootError: If there are more than MAX_IMAGES.
    """
    suffixes = IMAGE_SUFFIXES | _UNSUPPORTED_SUFFIXES
    images = (file for file in find_files(directory) if file.suffix.lower() in suffixes)
    files = sorted(islice(images, MAX_IMAGES + 1))
    if len(files) > MAX_IMAGES:
        raise SurefootError(f"{directory} contains more than the limit of {MAX_IMAGES:,} images.")
    return files


def read_image(file: Path, shape: tuple[int, int, int]) -> np.ndarray:
    """Decode an image file, and convert it to the color mode and size of `shape`.

    Args:
        file: The file's path.
        shape: The number of channels (1 or 3), the height and the width.

    Returns:
        A uint8 array of that shape.

    Raises:
        SurefootError: If the file cannot be decoded.
    """
    try:
        with Image.open(file) as image:
            return convert_image(image, shape)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise SurefootError(
            f"Cannot read the image {file} ({cause}). Save it again as JPEG or PNG, or remove it."
        ) from error


def convert_image(image: Image.Image, shape: tuple[int, int, int]) -> np.ndarray:
    """Apply the EXIF orientation, composite transparency on white, and resize without cropping.

    Args:
        image: An image in any color mode.
        shape: The number of channels (1 or 3), the height and the width.

    Returns:
        A uint8 array of that shape.
    """
    channels, height, width = shape
    # Let the JPEG decoder downscale a large image, which is much faster.
    image.draft(None, (2 * width, 2 * height))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow would clip 16- and 32-bit grayscale at 255. Its range is unknown, so min-max scale.
        values = np.nan_to_num(np.asarray(image, float))
        scaled = (values - values.min()) * 255 / (np.ptp(values) or 1)
        image = Image.fromarray(np.uint8(scaled + 0.5))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
