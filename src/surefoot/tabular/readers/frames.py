"""Converts the data frames of other libraries to pandas, with their column names."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa


def convert_to_pandas(data: Any) -> Any:
    """Convert a structured array, Arrow data or a data frame that Narwhals supports to pandas.

    Args:
        data: Any input. A lazy frame is collected.

    Returns:
        A DataFrame if `data` has named columns, and otherwise `data` unchanged.
    """
    if isinstance(data, pd.DataFrame | pd.Series | dict | list | tuple):
        return data
    if isinstance(data, np.ndarray):
        return pd.DataFrame(data) if data.dtype.names else data
    if isinstance(data, pa.RecordBatch | pa.RecordBatchReader):
        data = pa.table(data)
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return frame.to_pandas() if isinstance(frame, nw.DataFrame) else data
