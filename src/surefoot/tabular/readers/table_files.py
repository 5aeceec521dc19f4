"""Reads a table file of any supported format as chunks of unparsed values.

A chunk's index contains the row numbers that a spreadsheet would display, for use in messages.
"""

import lzma
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook

from surefoot.errors import SurefootError
from surefoot.io.text_files import OPENERS, open_text
from surefoot.tabular.readers.delimited import read_delimited
from surefoot.tabular.readers.headers import HEADER_SEARCH_ROWS, describe_long_row, find_header
from surefoot.tabular.readers.json_records import read_json_array, read_json_lines

CHUNK_ROWS = 50_000
MAX_COLUMNS = 2_000
MAX_BYTES = 2 * 2**30  # After decompression.
_DELIMITED_SUFFIXES = [".csv", ".tsv", ".txt", ".dat", ".data"]
_JSON_READERS = {".json": read_json_array, ".jsonl": read_json_lines, ".ndjson": read_json_lines}
_WORKBOOK_SUFFIXES = [".xlsx", ".xlsm", ".xls", ".ods"]
_READ_ERRORS = (ValueError, OSError, EOFError, RecursionError, zlib.error, lzma.LZMAError)
_ERROR_CONTEXT_BYTES = 20  # Displayed on each side of a decoding error.


def read_table_chunks(path: Path, sheet: str | None = None) -> Iterator[pd.DataFrame]:
    """Read a delimited, JSON, Parquet or spreadsheet file.

    Args:
        path: The file. Its suffix determines the format and the compression.
        sheet: The worksheet name. It is required if a workbook has several non-empty sheets.

    Yields:
        Chunks of the rows below the header, with distinct string column names and scalar values.

    Raises:
        SurefootError: If the file does not exist, is malformed or exceeds a size limit.
    """
    if not path.is_file():
        raise SurefootError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise SurefootError(f"{path.name} exceeds the limit of 2 GB. Split it into smaller files.")
    try:
        for chunk in _read_by_suffix(path, sheet):
            yield normalize_frame(chunk, path.name)
    except CalamineError as error:
        hint = "Save it again as .xlsx, with no password and no values far outside the table"
        raise SurefootError(f"Cannot read {path.name} ({error}). {hint}.") from error
    except UnicodeDecodeError as error:
        start = max(error.start - _ERROR_CONTEXT_BYTES, 0)
        context = error.object[start : error.end + _ERROR_CONTEXT_BYTES]
        raise SurefootError(
            f"Cannot read {path.name}: its encoding changes or is corrupt at {context!r}. "
            "Save it as UTF-8."
        ) from error
    except _READ_ERRORS as error:
        cause = " ".join(str(error).split())
        raise SurefootError(f"Cannot read {path.name}: {cause}") from error


def _read_by_suffix(path: Path, sheet: str | None) -> Iterator[pd.DataFrame]:
    suffix = path.suffix.lower()
    if suffix in OPENERS:  # A compressed file, such as table.csv.gz.
        suffix = Path(path.stem).suffix.lower()
    if suffix in _DELIMITED_SUFFIXES:
        with open_text(path, MAX_BYTES) as file:
            yield from read_delimited(file, CHUNK_ROWS, MAX_COLUMNS)
    elif suffix in _JSON_READERS:
        with open_text(path, MAX_BYTES) as file:
            yield from _JSON_READERS[suffix](file, CHUNK_ROWS)
    elif suffix in _WORKBOOK_SUFFIXES:
        yield _read_workbook(path, sheet)
    elif suffix == ".parquet":
        yield from _read_parquet(path)
    else:
        suffixes = [*_DELIMITED_SUFFIXES, *_JSON_READERS, *_WORKBOOK_SUFFIXES, ".parquet"]
        raise SurefootError(f"Cannot read {path.name}. Save it as one of {', '.join(suffixes)}.")


def normalize_column_name(name: object) -> str:
    """Normalize a column name, so that names match regardless of case, spacing and underscores.

    Args:
        name: A column label of any type.

    Returns:
        The case-folded words, separated by single spaces.
    """
    return " ".join(str(name).replace("_", " ").split()).casefold()


def find_column(frame: pd.DataFrame, name: str | None) -> Any:
    """Look up a column by its exact name, or else by its normalized name.

    Args:
        frame: The table.
        name: The column name. None matches no column.

    Returns:
        The column as a Series, or None if there is no match.
    """
    if name in frame.columns:
        return frame[name]
    if not name:
        return None
    normalized_name = normalize_column_name(name)
    for candidate in frame.columns:
        if normalize_column_name(candidate) == normalized_name:
            return frame[candidate]
    return None


def normalize_frame(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Normalize whitespace in column names, and convert object columns to scalars or timedeltas.

    Args:
        frame: The table. It is not modified.
        source: The table's name in error messages.

    Returns:
        A frame with distinct string column names, in which nested values are strings.

    Raises:
        SurefootError: If there are over `MAX_COLUMNS` columns, or two normalized names are equal.
    """
    if frame.shape[1] > MAX_COLUMNS:
        raise SurefootError(
            f"{source} has {frame.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}."
        )
    names = [
        " ".join(str(name).split()) or f"Unnamed: {index}"
        for index, name in enumerate(frame.columns)
    ]
    for name, count in Counter(map(normalize_column_name, names)).items():
        if count > 1:
            raise SurefootError(f"{source} has {count} columns named {name!r}. Rename them.")
    frame = frame.set_axis(names, axis=1)
    for name, column in frame.items():
        if column.dtype == object:
            frame[name] = _normalize_objects(column)
    return frame


def _normalize_objects(column: pd.Series) -> pd.Series:
    """Return a timedelta column if all values are durations, and otherwise scalar objects."""
    is_duration = np.array(
        [isinstance(value, timedelta | np.timedelta64) for value in column], bool
    )
    if is_duration.any() and column[~is_duration].fillna("").map(str).eq("").all():
        return pd.to_timedelta(column.where(is_duration))
    return pd.Series(map(_convert_to_scalar, column), column.index, object)


def _convert_to_scalar(value: Any) -> Any:
    """Convert a duration to hours, and bytes or a nested value to a string."""
    if isinstance(value, timedelta | np.timedelta64):
        return pd.Timedelta(value) / pd.Timedelta(hours=1)
    return value if pd.api.types.is_scalar(value) and not isinstance(value, bytes) else str(value)


def _read_workbook(path: Path, sheet: str | None) -> pd.DataFrame:
    """Return the non-empty rows below the header of one worksheet."""
    rows = _read_worksheet_rows(path, sheet)
    frame = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    first_rows = frame.head(HEADER_SEARCH_ROWS).astype(str).T.to_dict("list")
    header_number, names = find_header(first_rows, MAX_COLUMNS)
    frame = frame[frame.index > header_number]
    is_too_long = _find_filled_rows(frame.iloc[:, len(names) :])
    if is_too_long.any():
        raise ValueError(describe_long_row(is_too_long.idxmax(), len(names)))
    frame = frame.loc[_find_filled_rows(frame)]
    return frame.iloc[:, : len(names)].set_axis(names, axis=1)


def _read_worksheet_rows(path: Path, sheet: str | None) -> dict[int, list[Any]]:
    """Return the non-empty rows by row number. Integer-valued floats are converted to `int`."""
    with CalamineWorkbook.from_path(path) as workbook:
        worksheets = {name: workbook.get_sheet_by_name(name) for name in workbook.sheet_names}
    sheet_names = [name for name, worksheet in worksheets.items() if worksheet.height]
    if sheet is None and len(sheet_names) == 1:
        sheet = sheet_names[0]
    if sheet is None or sheet not in sheet_names:
        raise ValueError(f"select one of its sheets, {sheet_names}, with dataset.sheet or --sheet.")
    rows = {}
    for row_number, row in enumerate(worksheets[sheet].iter_rows(), 1):
        # A single value far below the table can extend a sheet by a million empty rows.
        if row.count("") < len(row):
            rows[row_number] = [
                int(value) if isinstance(value, float) and value % 1 == 0 else value
                for value in row
            ]
    return rows


def _find_filled_rows(frame: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows that contain at least one value."""
    is_filled = pd.Series(False, frame.index)
    for _, column in frame.items():
        is_filled |= column.notna() & (column.astype(str).str.strip() != "")
        if is_filled.all():  # Usually true after the first column.
            break
    return is_filled


def _read_parquet(path: Path) -> Iterator[pd.DataFrame]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path)
    # Only pandas' metadata records numeric categoricals and a RangeIndex. Arrow copies it unchanged
    # to a slice or a column subset, so each entry is checked against the file.
    metadata = file.schema_arrow.pandas_metadata or {"columns": [], "index_columns": []}
    stored_names = file.schema_arrow.names
    categorical_dtypes = {
        name: "category"
        for entry in metadata["columns"]
        if entry["pandas_type"] == "categorical"
        and (name := entry.get("field_name", entry["name"])) in stored_names
    }
    ranges = {
        entry["name"]: pd.RangeIndex(entry["start"], entry["stop"], entry["step"])
        for entry in metadata["index_columns"]
        if isinstance(entry, dict) and entry["name"] and entry["name"] not in stored_names
    }
    unnamed_indexes = [name for name in stored_names if name.startswith("__index_level_")]
    start = 0
    for batch in file.iter_batches(CHUNK_ROWS):
        stop = start + len(batch)
        chunk = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        chunk = chunk.astype(categorical_dtypes).set_axis(pd.RangeIndex(start + 1, stop + 1))
        for name, index in ranges.items():
            if len(index) == file.metadata.num_rows:
                chunk.insert(0, name, index[start:stop])
        yield chunk.drop(columns=unnamed_indexes)
        start = stop
