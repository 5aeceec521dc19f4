"""The data module for a user's image files, with one subdirectory per class."""

from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd
import torch

from surefoot.data.module import DEFAULT_PIXEL_MEMORY_MB, DataModule, Examples
from surefoot.errors import SurefootError
from surefoot.io.images import find_files, find_images
from surefoot.preprocessing.images import ImageFiles
from surefoot.tabular.targets import check_class_count

MAX_DEFAULT_WORKERS = 8
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


class ImageFolder(DataModule):
    """Labeled image files (`dataset=image_folder`). Duplicate images stay in one split.

    Args:
        data_dir: Unused, because nothing is downloaded.
        path: A directory with one subdirectory per class.
        image_size: Images are resized to squares with this many pixels per side.
        test_path: A separate directory of test images, with the same structure.
        memory: Stream the images from disk if their decoded pixels exceed this many megabytes.
        workers: The number of decoding threads for streaming. None uses half of torch's thread
            count, up to 8.
        id: The row ids in the saved model: "path" for relative file paths, or None for indices.
        **split_options: The split fractions and seed of `DataModule`, such as `test`.

    Raises:
        SurefootError: If `id` has any other value.
    """

    def __init__(
        self,
        data_dir: Path,
        path: Path,
        image_size: int,
        test_path: Path | None = None,
        memory: float = DEFAULT_PIXEL_MEMORY_MB,
        workers: int | None = None,
        id: str | None = None,
        **split_options: Any,
    ) -> None:
        if id not in (None, "path"):
            raise SurefootError(
                f"dataset.id is {id!r}. For a directory of images, set dataset.id=path."
            )
        if workers is None:
            workers = min(MAX_DEFAULT_WORKERS, (torch.get_num_threads() + 1) // 2)
        self.stores_paths = id is not None
        self.memory = memory
        self.workers = workers
        self.directories = [path, test_path] if test_path else [path]
        self.image_size = image_size
        super().__init__(data_dir, **split_options)

    @override
    def read(self) -> Examples:
        files: list[Path] = []
        relative_paths: list[str] = []
        image_counts = []
        skipped_count = 0
        for directory in self.directories:
            paths, other_file_count = _list_labeled_images(directory)
            files += [directory / path for path in paths]
            relative_paths += paths
            image_counts.append(len(paths))
            skipped_count += other_file_count
        names = np.array(relative_paths, object)
        labels = np.array([path.partition("/")[0] for path in relative_paths], object)
        targets, classes = pd.factorize(labels, sort=True)
        check_class_count(len(classes), len(names), str(self.directories[0]))

        notes = [f"Task: classify {len(names):,} images into {len(classes)} classes."]
        if skipped_count:
            notes.append(
                f"Skipped {skipped_count:,} files that are not images, or are not in a class "
                "directory."
            )
        images = ImageFiles(files, (3, self.image_size, self.image_size), self.workers)
        has_test_directory = len(self.directories) > 1
        return Examples(
            images,
            targets,
            classes.tolist(),
            test_rows=np.arange(image_counts[0], len(names)) if has_test_directory else None,
            names=names,
            stored_ids=names if self.stores_paths else None,
            # Files with equal digests are one group. A note shows the column's name to the user.
            groups=pd.DataFrame({"an image": pd.factorize(images.digests)[0]}),
            notes=notes,
        )


def _list_labeled_images(directory: Path) -> tuple[list[str], int]:
    """Return the relative paths of the images in subdirectories, and the number of other files."""
    if not directory.is_dir():
        raise SurefootError(f"There is no directory {directory}.")
    all_paths = (file.relative_to(directory).as_posix() for file in find_images(directory))
    paths = [path for path in all_paths if "/" in path]
    classes = {path.partition("/")[0] for path in paths}
    if len(classes) < 2:
        raise SurefootError(
            f"{directory} needs a subdirectory of images for each of at least two classes."
        )
    if {name.lower() for name in classes} <= _SPLIT_NAMES:
        raise SurefootError(
            f"{directory} contains splits, not classes: {', '.join(sorted(classes))}. Set "
            "dataset.path to its training directory, and dataset.test_path to its test directory."
        )
    file_count = sum(1 for _ in find_files(directory))
    return paths, file_count - len(paths)
