"""The interface through which a predictor reads its inputs."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from surefoot.io.chunks import Features, InputChunk
from surefoot.tabular.column_layout import ColumnLayout
from surefoot.tabular.read_options import ReadOptions
from surefoot.task import Label


class Preprocessor(ColumnLayout, Protocol):
    """Converts a user's inputs to model inputs, and contains all logic specific to an input type.

    `TablePreprocessor` implements it with NumPy. The implementations in `surefoot.preprocessing`
    produce torch tensors.
    """

    def read_chunks(
        self, inputs: Any, options: ReadOptions, classes: Sequence[Label], /
    ) -> Iterator[InputChunk]:
        """Read and encode `inputs`, one chunk at a time.

        Args:
            inputs: The raw rows: a table, images or tensors. See `Predictor.predict`.
            options: The parsing options for tabular input.
            classes: The labels to which targets are matched. Empty for a regression.

        Yields:
            The encoded rows, with their row ids, targets and warnings about unusual raw values.
        """

    def infer_targets(self, ids: pd.Series, classes: Sequence[Label]) -> np.ndarray | None:
        """Infer labels from row ids, such as the directory names in image paths.

        Args:
            ids: The row ids, as `read_chunks` yielded them.
            classes: The class labels that the model was trained on.

        Returns:
            Each row's label, or None if the ids imply no labels.
        """

    def to_hashable_array(self, inputs: Features) -> np.ndarray:
        """Convert rows to a NumPy array for hashing. Equal input rows yield equal array rows.

        Args:
            inputs: The encoded rows.

        Returns:
            `[row_count, width]`: a table's features, or the bytes of any other input.
        """

    def to_comparable_values(self, inputs: Features) -> pd.DataFrame:
        """Convert rows to the values that duplicate detection (`find_duplicates`) compares.

        Args:
            inputs: The encoded rows.

        Returns:
            One row per input. Numbers are floats, and other values are integer codes or hashes.
        """
