"""Converts the inputs of a table model (a file, DataFrame, records or an array) to DataFrames."""

import os
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from surefoot.errors import SurefootError
from surefoot.tabular.readers.table_files import CHUNK_ROWS, normalize_frame, read_table_chunks


def read_input_frames(
    inputs: Any, sheet: str | None, header: Sequence[str], used_names: Container[str]
) -> Iterator[tuple[pd.DataFrame, np.ndarray | None]]:
    """Read the inputs as chunks of unparsed values.

    Args:
        inputs: A file path, a DataFrame, a record (one row as a dict), a list of records, or a
            2-D array.
        sheet: The worksheet name, if `inputs` is a workbook.
        header: The names of the training table's columns, without the target.
        used_names: The names of the columns that the model uses. An array must have either these
            columns or all columns, in the order of `header`.

    Yields:
        A non-empty chunk, and the index labels of its rows. The labels are None for a file.

    Raises:
        SurefootError: If the file is unreadable, or the records or the array have an invalid shape.
    """
    if isinstance(inputs, str | os.PathLike):
        for chunk in read_table_chunks(Path(inputs).expanduser(), sheet):
            if len(chunk):
                yield chunk, None
        return
    frame = _convert_to_frame(inputs, header, used_names)
    normalized = normalize_frame(frame.reset_index(drop=True), "The DataFrame")
    for start in range(0, len(normalized), CHUNK_ROWS):
        row_slice = slice(start, start + CHUNK_ROWS)
        yield normalized.iloc[row_slice], frame.index[row_slice].to_numpy()


def _convert_to_frame(
    inputs: Any, header: Sequence[str], used_names: Container[str]
) -> pd.DataFrame:
    if isinstance(inputs, pd.DataFrame):
        return inputs
    if isinstance(inputs, Mapping | pd.Series):
        inputs = [dict(inputs)]
    if isinstance(inputs, list | tuple) and all(isinstance(item, Mapping) for item in inputs):
        return _convert_records(inputs)
    return _convert_array(np.atleast_1d(inputs), header, used_names)


def _convert_records(records: Sequence[Mapping[Any, Any]]) -> pd.DataFrame:
    if records and all(map(pd.api.types.is_list_like, records[0].values())):
        raise SurefootError(
            "Every field of the record is a sequence. Pass a record with one value for each "
            "column, a list of such records, or a DataFrame."
        )
    return pd.DataFrame(list(records), dtype=object)


def _convert_array(
    array: np.ndarray, header: Sequence[str], used_names: Container[str]
) -> pd.DataFrame:
    used_header = [name for name in header if name in used_names]
    names_by_width = {len(used_header): used_header, len(header): header}
    names = names_by_width.get(array.shape[-1])
    if array.ndim != 2 or names is None:
        raise SurefootError(
            f"The input has shape {list(array.shape)}. Pass a 2-D array with the columns "
            f"{', '.join(used_header)}."
        )
    return pd.DataFrame(array, columns=names)
