"""The base class of the preprocessors for images and tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from surefoot.introspection.model_calls import list_tensors
from surefoot.io.chunks import Features
from surefoot.preprocessing.images import ImageFiles
from surefoot.tabular.dense_encoders import DenseEncoder, NumberEncoder
from surefoot.tabular.row_hashing import HASH_COLUMN, hash_array_rows
from surefoot.tabular.sparse_encoders import SparseEncoder
from surefoot.task import Label


class NonTabularPreprocessor:
    """Implements the preprocessor interface for inputs that have no columns.

    Every collection of columns is empty, so code that iterates over columns needs no special case.
    Subclasses add `read_chunks`.
    """

    @property
    def has_columns(self) -> bool:
        """Whether the inputs are the rows of a table: False."""
        return False

    @property
    def header(self) -> Sequence[str]:
        """The column names: none."""
        return ()

    @property
    def encoders(self) -> Sequence[DenseEncoder | SparseEncoder]:
        """The column encoders: none."""
        return ()

    @property
    def sparse_encoders(self) -> Sequence[SparseEncoder]:
        """The encoders of the columns that are encoded as vocabulary indices: none."""
        return ()

    @property
    def slot_count(self) -> int:
        """The number of embedding bag entries (a vocabulary index and a weight) per row: 0."""
        return 0

    @property
    def vocabulary_size(self) -> int:
        """The number of distinct vocabulary indices: 0."""
        return 0

    @property
    def feature_to_column(self) -> np.ndarray:
        """The column index of each feature: an empty array."""
        return np.empty(0, int)

    @property
    def time_proxies(self) -> Mapping[int, NumberEncoder]:
        """The encoders of the time proxies, the columns that increase with time: none."""
        return {}

    @property
    def group_columns(self) -> Sequence[str]:
        """The columns that identify groups of dependent rows, such as a patient id: none."""
        return ()

    def decode(self, features: Features) -> list[np.ndarray]:
        """Return the values of each column: an empty list.

        Args:
            features: Ignored.
        """
        return []

    def move_to_latest(self, features: Features, keep_cycles: bool = True) -> Features:
        """Return the features unchanged: there are no time columns to set to their latest value.

        Args:
            features: A batch of model inputs.
            keep_cycles: Ignored.
        """
        return features

    def encode_parsed(self, values: Any) -> tuple[Features, np.ndarray]:
        """Return rows unchanged, and an empty warning for each.

        Args:
            values: Rows of the data set, which need no encoding.
        """
        return values, np.full(len(values), "", object)

    def infer_targets(self, ids: pd.Series, classes: Sequence[Label]) -> np.ndarray | None:
        """Return None, because no labels can be inferred from row numbers.

        Args:
            ids: The row ids. An override may infer labels from them, such as from file paths.
            classes: The model's class labels.
        """
        return None

    def to_hashable_array(self, inputs: Features) -> np.ndarray:
        """Convert each row to bytes, so that identical rows have identical bytes.

        Args:
            inputs: N rows. Image files are represented by their digests, without decoding.

        Returns:
            A uint8 array, `[N, bytes per row]`.
        """
        if isinstance(inputs, ImageFiles):
            return inputs.digests[:, None].view(np.uint8)
        byte_arrays = []
        for tensor in list_tensors(inputs):
            if tensor.ndim:
                flattened = tensor.detach().cpu().reshape(len(tensor), -1).contiguous()
                byte_arrays.append(flattened.view(torch.uint8).numpy())
        return np.hstack(byte_arrays)

    def to_comparable_values(self, inputs: Features) -> pd.DataFrame:
        """Convert rows to the values on which duplicates are detected.

        Args:
            inputs: N rows, as a tensor, a multi-argument batch or image files.

        Returns:
            One column of row hashes, so that only exact copies are duplicates.
        """
        return pd.DataFrame({HASH_COLUMN: hash_array_rows(self.to_hashable_array(inputs))})
