"""Reads JSON Lines and JSON arrays of objects in chunks, indexed by 1-based record number."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pandas as pd

from surefoot.io.text_files import BLOCK_SIZE, CHUNK_LENGTH, MAX_RECORD_LENGTH, read_lines

Record = tuple[int, dict[str, Any], int]  # The record number, the object, and its character count.

_SEPARATORS = re.compile(r"[\s,]*")
_LAYOUT_HINT = 'Write an array with one object per row, as to_json(orient="records") does.'


def read_json_lines(file: IO[str], max_chunk_rows: int) -> Iterator[pd.DataFrame]:
    """Read a JSON Lines file.

    Args:
        file: A text stream with one object per line.
        max_chunk_rows: The maximum number of records per chunk.

    Returns:
        An iterator over DataFrames of dtype object. It raises `ValueError` at an invalid line.
    """
    return _build_chunks(_parse_lines(file), max_chunk_rows)


def read_json_array(file: IO[str], max_chunk_rows: int) -> Iterator[pd.DataFrame]:
    """Read a JSON array of objects, or consecutive objects as Spark and BigQuery write them.

    Args:
        file: A text stream.
        max_chunk_rows: The maximum number of records per chunk.

    Returns:
        An iterator over DataFrames of dtype object. It raises `ValueError` at an invalid record.
    """
    return _build_chunks(_parse_values(file), max_chunk_rows)


def _parse_lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            continue
        try:
            record = {**json.loads(line)}
        except (ValueError, TypeError):
            message = f"line {number} is not a JSON object. Write one object per line."
            raise ValueError(message) from None
        yield number, record, len(line)


def _parse_values(file: IO[str]) -> Iterator[Record]:
    """Decode one object at a time, since `json.load` needs memory for the entire file."""
    decoder = json.JSONDecoder()
    buffer = file.read(BLOCK_SIZE).lstrip()
    is_array = buffer.startswith("[")
    position = 1 if is_array else 0
    terminator = "]" if is_array else ""
    number = 1
    while True:
        separators = _SEPARATORS.match(buffer, position)
        assert separators is not None  # The pattern matches the empty string.
        position = separators.end()
        try:
            value, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            buffer = buffer[position:]
            position = 0
            block = file.read(BLOCK_SIZE) if len(buffer) < MAX_RECORD_LENGTH else ""
            if block:
                buffer += block  # The value continues in the next block.
                continue
            if buffer.strip() == terminator:
                return
            raise ValueError(
                f"record {number} is truncated, too long or invalid JSON ({error.msg}). "
                f"{_LAYOUT_HINT}"
            ) from None
        if not isinstance(value, dict):
            raise ValueError(f"record {number} is not a JSON object. {_LAYOUT_HINT}")
        is_only_value = number == 1 and not is_array and not buffer[end:].strip()
        if is_only_value and _is_entire_table(value):
            raise ValueError(f"it contains one object for the entire table. {_LAYOUT_HINT}")
        yield number, value, end - position
        position = end
        number += 1


def _is_entire_table(value: dict[str, Any]) -> bool:
    """Return whether `value` maps names to columns, or wraps an array of records."""
    if all(isinstance(field, list | dict) for field in value.values()):
        return True
    arrays = (field for field in value.values() if isinstance(field, list))
    return any(isinstance(item, dict) for array in arrays for item in array)


def _build_chunks(records: Iterable[Record], max_chunk_rows: int) -> Iterator[pd.DataFrame]:
    """Group records into DataFrames. Once a key occurs, it is a column of every later chunk."""
    keys: dict[str, Any] = {}
    rows = {}
    chunk_length = 0
    for number, record, length in records:
        keys |= record
        rows[number] = record
        chunk_length += length
        if len(rows) == max_chunk_rows or chunk_length > CHUNK_LENGTH:
            yield pd.DataFrame(list(rows.values()), list(rows), list(keys), dtype=object)
            rows = {}
            chunk_length = 0
    if rows:
        yield pd.DataFrame(list(rows.values()), list(rows), list(keys), dtype=object)
