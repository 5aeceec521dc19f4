"""The preprocessors for images and for tensors.

A preprocessor is saved with its model, so that prediction reads inputs as training did.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal, Self, override

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.introspection.batches import iterate_input_batches, to_widened_tensor
from surefoot.io.chunks import InputChunk
from surefoot.io.images import find_images
from surefoot.preprocessing.images import ImageFiles, Images, convert_to_pixels, load_images
from surefoot.preprocessing.non_tabular import NonTabularPreprocessor
from surefoot.tabular.categories import match_labels
from surefoot.tabular.near_duplicates import MAX_COLUMNS
from surefoot.tabular.preprocessor import TablePreprocessor
from surefoot.task import Label

IMAGE_CHUNK_SIZE = 512


@dataclass(frozen=True)
class ImagePreprocessor(NonTabularPreprocessor):
    """Converts images to uint8 tensors of one shape.

    Attributes:
        shape: The shape `(C, H, W)` of one image.
        kind: Identifies this class in a saved model.
    """

    shape: tuple[int, int, int]
    kind: Literal["images"] = "images"

    def read_chunks(self, inputs: Any, *_: Any) -> Iterator[InputChunk]:
        """Read images, `IMAGE_CHUNK_SIZE` at a time.

        Args:
            inputs: A directory, one or more files or Pillow images, or an array of images.

        Yields:
            Decoded uint8 images with their row ids: file paths (relative to the directory, if one
            is given), or indices from 0 for images in memory.

        Raises:
            SurefootError: If a file cannot be decoded, or an array has invalid shape or values.
        """
        ids, images = self._collect_images(inputs)
        for start in range(0, len(ids), IMAGE_CHUNK_SIZE):
            indices = slice(start, start + IMAGE_CHUNK_SIZE)
            chunk = images[indices]
            files = chunk if isinstance(chunk, ImageFiles) else None
            warnings = np.full(len(chunk), "", object)
            yield InputChunk(ids[indices], load_images(chunk), warnings, files=files)

    @override
    def infer_targets(self, ids: pd.Series, classes: Sequence[Label]) -> np.ndarray:
        """Label each image by the first directory in its row id, as in "cat/1.png".

        If no such directory is named after one of `classes`, every label is None.
        """
        path_parts = (PurePath(str(image_id)).parts for image_id in ids)
        directories = pd.Series([parts[0] if len(parts) > 1 else None for parts in path_parts])
        if classes:
            labels = match_labels(directories, classes)
            if pd.Series(labels).isin(classes).any():
                return labels
        return np.full(len(ids), None)

    def _collect_images(self, inputs: Any) -> tuple[np.ndarray, Images]:
        """Return the row ids and the images. Files are not decoded yet."""
        if isinstance(inputs, str | os.PathLike):
            directory = Path(inputs).expanduser()
            if directory.is_dir():
                files = find_images(directory)
                ids = [file.relative_to(directory).as_posix() for file in files]
                return np.array(ids, object), ImageFiles(files, self.shape)
        items = inputs if isinstance(inputs, list | tuple | np.ndarray | Tensor) else [inputs]
        if len(items) and isinstance(items[0], str | os.PathLike):
            files = [Path(item).expanduser() for item in items]
            ids = [str(item) for item in items]
            return np.array(ids, object), ImageFiles(files, self.shape)
        return np.arange(len(items)), convert_to_pixels(items, self.shape)


@dataclass(frozen=True)
class TensorPreprocessor(NonTabularPreprocessor):
    """Validates and casts tensors that the user has already preprocessed.

    Attributes:
        shape: The shape of one row.
        dtype: The dtype of the training rows.
        kind: Identifies this class in a saved model.
    """

    shape: tuple[int, ...]
    dtype: Literal["float32", "float64", "uint8", "int32", "int64", "bool"]
    kind: Literal["tensors"] = "tensors"

    @classmethod
    def from_example(cls, batch: Tensor) -> Self:
        """Return a preprocessor for rows with the shape and dtype of an example.

        Args:
            batch: Example rows, `[N, ...]`.
        """
        dtype: Any = str(batch.dtype).removeprefix("torch.")
        return cls(tuple(batch.shape[1:]), dtype)

    def read_chunks(self, inputs: Any, *_: Any) -> Iterator[InputChunk]:
        """Read and validate inputs, one batch at a time.

        Args:
            inputs: A tensor, an array, a DataLoader or the path of a .npy file.

        Yields:
            Each batch, with its row ids (counting from 0) and a warning for each row.

        Raises:
            SurefootError: If a file is not a NumPy array, or the shape or dtype does not match.
        """
        if isinstance(inputs, str | os.PathLike):
            inputs = _load_array(inputs)
        start = 0
        for batch in iterate_input_batches(inputs):
            encoded, warnings = self.encode(batch)
            yield InputChunk(np.arange(start, start + len(encoded)), encoded, warnings)
            start += len(encoded)

    def encode(self, batch: Any) -> tuple[Tensor, np.ndarray]:
        """Validate a batch, and cast it to `dtype`.

        Args:
            batch: A tensor or an array, `[N, ...]`.

        Returns:
            The tensor with non-finite values replaced by 0, and for each row a warning if it had
            any ("" otherwise).

        Raises:
            SurefootError: If the row shape differs from `shape`, the cast to an integer or boolean
                dtype would change a value, or a float model is given uint8 images.
        """
        tensor = to_widened_tensor(batch)
        if tensor.shape[1:] != self.shape:
            expected_shape = ", ".join(map(str, ["N", *self.shape]))
            raise SurefootError(
                f"The input has shape {list(tensor.shape)}, but this model takes "
                f"[{expected_shape}]."
            )
        encoded = tensor.to(getattr(torch, self.dtype))
        if encoded.is_floating_point():
            # A model that was trained on float images most likely expects rescaled pixels.
            is_compatible = not (tensor.dtype == torch.uint8 and tensor.ndim == 4)
        else:
            is_compatible = torch.equal(encoded.to(tensor), tensor)
        if not is_compatible:
            raise SurefootError(
                f"The input is {tensor.dtype}, but this model was trained on {encoded.dtype}. "
                "Preprocess it in the same way as the training data."
            )
        is_finite = encoded.isfinite().reshape(len(encoded), -1).all(1).cpu().numpy()
        warnings = np.where(is_finite, "", "the input is not finite").astype(object)
        return encoded.nan_to_num(0, 0, 0), warnings

    @override
    def to_comparable_values(self, inputs: Tensor) -> pd.DataFrame:
        """Convert rows to the values on which duplicates are detected.

        A float vector is represented by its first `MAX_COLUMNS` values, so that near duplicates are
        detected too. Any other row is represented by its hash.
        """
        if len(self.shape) == 1 and inputs.is_floating_point():
            return pd.DataFrame(inputs[:, :MAX_COLUMNS].detach().cpu().numpy())
        return super().to_comparable_values(inputs)


def _load_array(path: str | os.PathLike[str]) -> Any:
    """Memory-map a .npy file."""
    try:
        return np.load(Path(path).expanduser(), mmap_mode="r")
    except (EOFError, ValueError, IsADirectoryError):
        raise SurefootError(
            f"This model takes tensors, but {path} is not a .npy file. "
            "Save the rows with numpy.save."
        ) from None


BuiltinPreprocessor = TablePreprocessor | ImagePreprocessor | TensorPreprocessor
