"""64-bit hashes of the rows of an array."""

import numpy as np
import xxhash

HASH_COLUMN = "\0hash"  # The name of a column of row hashes. NUL avoids a clash with user columns.


def hash_array_rows(values: np.ndarray) -> np.ndarray:
    """Hash the bytes of each row.

    Args:
        values: An array [row_count, width] of any numeric dtype.

    Returns:
        An int64 array [row_count].
    """
    row_bytes = np.ascontiguousarray(values).view(np.uint8)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, row_bytes), np.uint64, len(row_bytes))
    return hashes.view(np.int64)
