"""Creates distribution shifts to evaluate on: corruptions, another data set or held-out classes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from surefoot.data.adapter import DataModuleAdapter
from surefoot.data.corruptions import (
    IMAGE_CORRUPTIONS,
    NUMERIC_CORRUPTIONS,
    TABLE_CORRUPTIONS,
    iter_corruptions,
)
from surefoot.data.module import DataModule, Examples
from surefoot.errors import SurefootError
from surefoot.io.chunks import InputChunk
from surefoot.tabular.read_options import ReadOptions
from surefoot.task import Label, find_class_index


@dataclass(frozen=True)
class ShiftedRows:
    """Rows whose distribution differs from that of the training rows.

    Attributes:
        name: The name of the distribution shift in the report, such as "blur".
        strength: The severity of a corruption, from 1 to 5. None for other shifts.
        inputs: The preprocessed inputs.
        input_warnings: The preprocessor's warning for each row, or one string for all rows.
        test_rows: For a corruption, the indices into the test split of the original rows.
    """

    name: str
    strength: int | None
    inputs: Tensor
    input_warnings: np.ndarray | str = ""
    test_rows: np.ndarray | None = None


def check_corruptible(data: DataModule) -> None:
    """Check that `corrupt_test_rows` supports a data set.

    Args:
        data: A data module that is set up.

    Raises:
        SurefootError: If its inputs are neither a table nor uint8 images.
    """
    if data.preprocessor.kind not in ("table", "images"):
        raise SurefootError(
            "shift=corruptions supports tables and uint8 images, but this data set has other "
            "tensors. Use shift=foreign."
        )


def corrupt_test_rows(data: DataModule, max_rows: int) -> Iterator[ShiftedRows]:
    """Corrupt a sample of the test rows.

    Args:
        data: A data module of a table or of images, which is set up.
        max_rows: The maximum size of the sample.

    Yields:
        The same sample under each corruption and severity.
    """
    sample = _subsample_indices(len(data.splits.test), max_rows)
    values = data.examples.load_rows(data.source_indices[data.splits.test[sample]])
    if data.preprocessor.has_columns:
        corruptions = TABLE_CORRUPTIONS
        if len(values.select_dtypes("float").columns):
            corruptions = NUMERIC_CORRUPTIONS | TABLE_CORRUPTIONS
        for name, severity, table in iter_corruptions(values, corruptions, seed=0):
            inputs, warnings = _encode_rows(data, table)
            yield ShiftedRows(name, severity, inputs, warnings, test_rows=sample)
    else:
        for name, severity, images in iter_corruptions(values.float(), IMAGE_CORRUPTIONS, seed=0):
            yield ShiftedRows(name, severity, images.round().clamp(0, 255).byte(), test_rows=sample)


def read_foreign_rows(data: DataModule, source: Any, name: str, max_rows: int) -> ShiftedRows:
    """Preprocess the rows of another ("foreign") data set as out-of-distribution inputs.

    Args:
        data: The data module that the model was trained on.
        source: A data module, whose test rows are sampled; or raw inputs, such as a table file or
            an image directory, whose first rows are read.
        name: The name of `source` in the report and in errors.
        max_rows: The maximum number of rows to read.

    Returns:
        The preprocessed rows.

    Raises:
        SurefootError: If `source` is empty, or incompatible with the preprocessor of `data`.
    """
    if isinstance(source, DataModule):
        sample = _subsample_indices(len(source.splits.test), max_rows)
        source = source.examples.load_rows(source.source_indices[source.splits.test[sample]])
    chunks: list[InputChunk] = []
    row_count = 0
    try:
        for chunk in data.preprocessor.read_chunks(source, ReadOptions(), data.task.classes):
            chunks.append(chunk)
            row_count += len(chunk.ids)
            if row_count >= max_rows:
                break
    except (SurefootError, TypeError, ValueError) as error:
        raise SurefootError(
            f"The shift=foreign data, {name}, is incompatible with this model: {error}"
        ) from None
    if not chunks:
        raise SurefootError(f"The shift=foreign data, {name}, has no rows.")
    warnings = np.concatenate([chunk.input_warnings for chunk in chunks])[:max_rows]
    inputs = torch.cat([torch.as_tensor(chunk.inputs) for chunk in chunks])
    return ShiftedRows(name, None, inputs[:max_rows], warnings)


class HeldOutClassesData(DataModule):
    """Removes some classes from a data set, to use their rows as out-of-distribution inputs.

    Args:
        full_data: The data module with all classes. Its split settings are copied.
        classes: The labels of the classes to hold out. None selects the last fifth.

    Raises:
        SurefootError: If `full_data` wraps a user's LightningDataModule.
    """

    def __init__(self, full_data: DataModule, classes: Sequence[Any] | None) -> None:
        if isinstance(full_data, DataModuleAdapter):
            raise SurefootError(
                "shift=held_out_classes cannot remove classes from custom data loaders. Remove "
                "them in your data module, and pass their rows to shift=foreign."
            )
        super().__init__(full_data.data_dir)
        vars(self).update(vars(full_data))
        self.full_data = full_data
        self.requested_classes = classes

    @override
    def prepare_data(self) -> None:
        self.full_data.prepare_data()

    @override
    def read(self) -> Examples:
        """Return the rows of the remaining classes. Store the others for `sample_held_out_rows`."""
        self.full_data.requirements = self.requirements
        examples = self._convert_matrix_to_table(self.full_data.read())
        classes = list(examples.classes or ())
        held_out_classes = self._select_held_out_classes(classes)
        kept_classes = np.setdiff1d(np.arange(len(classes)), held_out_classes)
        if len(kept_classes) < 2 or not held_out_classes:
            raise SurefootError(
                "shift=held_out_classes must hold out a class and leave two, but the data set has "
                f"{len(classes)} classes. Use shift=corruptions."
            )
        is_kept = np.isin(examples.targets, kept_classes)
        self._held_out_examples = examples.select_rows(np.flatnonzero(~is_kept))
        self._held_out_names = ", ".join(str(classes[index]) for index in held_out_classes)
        kept_examples = examples.select_rows(np.flatnonzero(is_kept))
        return replace(
            kept_examples,
            targets=np.searchsorted(kept_classes, kept_examples.targets),
            classes=[classes[index] for index in kept_classes],
            notes=[*kept_examples.notes, f"Held out of training: {self._held_out_names}."],
        )

    def _select_held_out_classes(self, classes: Sequence[Label]) -> list[int]:
        """Return the indices of the requested classes, or else of the last fifth."""
        if self.requested_classes is None:
            held_out_count = math.ceil(len(classes) / 5)
            return list(range(len(classes) - held_out_count, len(classes)))
        return [
            find_class_index(str(name), classes, "shift.classes") for name in self.requested_classes
        ]

    def sample_held_out_rows(self, data: DataModule, max_rows: int) -> ShiftedRows:
        """Sample rows of the held-out classes, from a predefined test split if it has any.

        Args:
            data: The data module whose preprocessor encodes the rows.
            max_rows: The maximum size of the sample.

        Returns:
            The preprocessed rows.
        """
        examples = self._held_out_examples
        indices = examples.test_rows
        if indices is None or not len(indices):
            indices = np.arange(len(examples.targets))
        values = examples.load_rows(indices[_subsample_indices(len(indices), max_rows)])
        inputs, warnings = _encode_rows(data, values)
        return ShiftedRows(f"classes {self._held_out_names}", None, inputs, warnings)


def _subsample_indices(row_count: int, max_rows: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(row_count)[:max_rows])


def _encode_rows(data: DataModule, values: Any) -> tuple[Tensor, np.ndarray]:
    """Return the preprocessed inputs, and the preprocessor's warning (or "") for each row."""
    features, warnings = data.preprocessor.encode_parsed(values)
    return torch.as_tensor(features), warnings
