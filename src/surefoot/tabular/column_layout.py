"""The mapping between a model's features and the input table's columns that they encode."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from surefoot.io.chunks import Features
from surefoot.tabular.dense_encoders import DenseEncoder, NumberEncoder
from surefoot.tabular.sparse_encoders import SparseEncoder


class ColumnLayout(Protocol):
    """What monitoring and explanations need to know about a model's columns.

    Every preprocessor implements it. Images and tensors have no columns, so their collections are
    empty, and code that iterates over columns needs no special case for them.
    """

    @property
    def has_columns(self) -> bool:
        """Whether the inputs are the rows of a table."""

    @property
    def header(self) -> Sequence[str]:
        """The names of the training table's columns, without the target."""

    @property
    def encoders(self) -> Sequence[DenseEncoder | SparseEncoder]:
        """The encoders of the columns that the model uses: dense ones first, then sparse ones."""

    @property
    def sparse_encoders(self) -> Sequence[SparseEncoder]:
        """The encoders of the text and high-cardinality columns, which use an embedding table."""

    @property
    def feature_to_column(self) -> np.ndarray:
        """For each feature, the index of its column in `encoders`."""

    @property
    def time_proxies(self) -> Mapping[int, NumberEncoder]:
        """The encoders of the columns that track time, such as a year, by index in `encoders`.

        Each clamps future values to the column's training maximum.
        """

    @property
    def group_columns(self) -> Sequence[str]:
        """The names of columns such as a customer id. Rows with an equal value are dependent."""

    def decode(self, features: Features) -> list[np.ndarray]:
        """Invert the encoding of each column.

        Args:
            features: The encoded rows.

        Returns:
            One array of values [row_count] for each of `encoders`.
        """

    def move_to_latest(self, features: Features, keep_cycles: bool = True) -> Features:
        """Set each column that tracks time to its training maximum, as in a future row.

        Args:
            features: The encoded rows. They are not modified.
            keep_cycles: If false, a date's time-of-day, weekly and yearly features are zeroed too.

        Returns:
            The updated features.
        """
