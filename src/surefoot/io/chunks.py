"""The chunks of rows in which a preprocessor yields an input table, images or tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# A batch of rows that supports `len` and indexing by row. For a table it is a float32 array
# [row_count, feature_count]. For images and tensors, the preprocessor defines the type.
type Features = Any


@dataclass(frozen=True)
class InputChunk:
    """The rows that a preprocessor yields at one time.

    Attributes:
        ids: Each row's id [row_count], such as an id column's value, a row index or a file name.
        inputs: The encoded rows, as the model takes them.
        input_warnings: For each row, why its raw values are out of distribution, or "".
        targets: The class labels or regression targets [row_count], or None if the input has none.
        groups: The values of each column that groups dependent rows, such as a customer id, by
            name. Columns that the input lacks are omitted.
        missing_masks: A mask of the missing values of each numeric or date column, by name, if
            requested. `inputs` has missing indicators only for columns that needed one in training.
        files: The image files from which `inputs` were decoded, if any.
    """

    ids: np.ndarray
    inputs: Features
    input_warnings: np.ndarray
    targets: np.ndarray | None = None
    groups: Mapping[str, Any] = field(default_factory=dict)
    missing_masks: Mapping[str, np.ndarray] = field(default_factory=dict)
    files: Features | None = field(default=None, kw_only=True)


def join_reasons(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Join two arrays of messages element-wise with "; ", skipping the empty messages.

    Args:
        first: An object array of strings, `[N]`.
        second: The strings to append, `[N]`.

    Returns:
        A new array, `[N]`.
    """
    joined = first.copy()
    has_second = second != ""
    prefixes = first[has_second]
    suffixes = second[has_second]
    joined[has_second] = np.where(prefixes == "", suffixes, prefixes + "; " + suffixes)
    return joined
