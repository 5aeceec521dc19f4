"""Reads CSV and other delimited text in chunks, indexed by 1-based row number."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from string import whitespace
from threading import Lock
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from surefoot.io.text_files import CHUNK_LENGTH, MAX_RECORD_LENGTH, read_lines
from surefoot.tabular.readers.headers import HEADER_SEARCH_ROWS, describe_long_row, find_header

RowsByNumber = dict[int, list[str]]

_SNIFF_LENGTH = 20_000  # Characters from which the separator is inferred.
# A short row has fewer fields than the header. If a chunk has this count and this fraction of them,
# the file is assumed to omit trailing empty fields. Otherwise a short row is an error.
_MIN_SHORT_ROW_COUNT = 3
_MIN_SHORT_ROW_FRACTION = 0.05
_FIELD_LIMIT_LOCK = Lock()


def read_delimited(file: IO[str], max_chunk_rows: int, max_columns: int) -> Iterator[pd.DataFrame]:
    """Read a delimited text file, inferring its separator, quoting and header row.

    Args:
        file: A seekable text stream.
        max_chunk_rows: The maximum number of lines per chunk.
        max_columns: The maximum number of columns.

    Yields:
        The non-empty rows below the header, as strings. `attrs["separator"]` is the separator.

    Raises:
        ValueError: If the file is malformed. The caller prefixes "Cannot read FILE: ".
    """
    dialect = _sniff_dialect(file)
    separator = dialect["delimiter"]
    file.seek(0)
    lines = _read_text_lines(file)
    first_rows = _parse_rows(_read_block(lines, HEADER_SEARCH_ROWS), lines, dialect, 0)
    header_number, names = find_header(first_rows, max_columns)

    file.seek(0)
    lines = _read_text_lines(file)
    row_count = 0
    omits_trailing_fields = False
    while block := _read_block(lines, max_chunk_rows):
        chunk = _parse_regular_block(block, dialect, names, row_count, header_number)
        if chunk is not None:
            row_count += len(block)
        else:
            rows = _parse_rows(block, lines, dialect, row_count)
            row_count += len(rows)
            short_rows = _find_short_rows(rows, len(names), header_number)
            chunk = _build_frame(_select_data_rows(rows, header_number), names)
            _check_quotes(chunk, separator)
            threshold = max(_MIN_SHORT_ROW_COUNT, _MIN_SHORT_ROW_FRACTION * len(chunk))
            omits_trailing_fields |= len(short_rows) >= threshold
            if omits_trailing_fields:
                short_rows = []
            _check_short_rows(chunk, short_rows, separator)
        chunk.attrs["separator"] = separator
        yield chunk


def _sniff_dialect(file: IO[str]) -> dict[str, Any]:
    """Return the arguments of `csv.reader`: the separator, and whether quotes delimit fields."""
    lines = _read_sample_lines(file)
    if lines and "\0" in lines[0]:
        raise ValueError("it is binary, or UTF-16 with no byte-order mark. Save it as CSV UTF-8.")
    sample = re.sub(r'"[^"]*("|$)|\0', "x", "".join(lines))  # Quoted prose misleads the sniffer.
    candidates = [separator for separator in ",;\t|" if separator in sample]
    if all(" " in line for line in sample.splitlines()):
        candidates.append(" ")
    separator = _select_separator(sample, candidates)
    # Where each line is a complete row, an unbalanced quote is a literal character.
    separator_counts = {line.count(separator) for line in lines}
    lines_are_rows = bool(candidates) and len(separator_counts) == 1
    has_literal_quotes = lines_are_rows and any(line.count('"') % 2 for line in lines)
    quoting = csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL
    return {"delimiter": separator, "quoting": quoting, "skipinitialspace": True}


def _read_sample_lines(file: IO[str]) -> list[str]:
    """Return the first non-empty lines, from which the dialect is inferred."""
    lines = []
    sample_length = 0
    for line in islice(filter(str.strip, read_lines(file)), HEADER_SEARCH_ROWS):
        lines.append(line)
        # The cap prevents a single long field from filling the sample.
        sample_length += min(len(line), _SNIFF_LENGTH // 10)
        if sample_length > _SNIFF_LENGTH:
            break
    return lines


def _select_separator(sample: str, candidates: list[str]) -> str:
    """Return the separator of `sample`. The default is the first candidate, or a comma."""
    if not candidates:
        return ","
    if len(candidates) > 1:
        from clevercsv import Sniffer  # Slow to import, and most files have one candidate.

        # The sniffer's time grows with the sample, and it has its own limit on a field's length.
        truncated = re.sub(rf"([^\n]{{{_SNIFF_LENGTH}}})[^\n]+", r"\1", sample)
        detected = Sniffer().sniff(truncated, delimiters=candidates)
        if detected and detected.delimiter:
            return detected.delimiter
    return candidates[0]


def _read_text_lines(file: IO[str]) -> Iterator[str]:
    return (line.replace("\0", "") for line in read_lines(file))  # NUL pads fixed-width text.


def _read_block(lines: Iterator[str], max_line_count: int) -> list[str]:
    """Return the next lines, up to `max_line_count` lines or `CHUNK_LENGTH` characters."""
    block = []
    length = 0
    for line in islice(lines, max_line_count):
        block.append(line)
        length += len(line)
        if length > CHUNK_LENGTH:
            break
    return block


def _parse_regular_block(
    block: list[str],
    dialect: dict[str, Any],
    names: Sequence[str],
    previous_row_count: int,
    header_number: int,
) -> pd.DataFrame | None:
    """Parse with Arrow, which is faster, if each line is a complete data row. Else return None."""
    separator = dialect["delimiter"]
    skipped_count = max(0, header_number - previous_row_count)
    data_lines = block[skipped_count:]
    text = "".join(data_lines)
    if separator == " " or not data_lines or text.startswith("\ufeff"):
        return None
    # Arrow does not recognize an opening quote that follows a space.
    if ' "' in text and re.search(f'(^|[\\n{separator}]) +"', text):
        return None
    filler_characters = f'{separator}{whitespace}"`-'
    if any(line.count('"') % 2 for line in block):  # A quoted field may span lines.
        return None
    # Empty rows and Markdown lines must be dropped, which `_select_data_rows` does.
    if not all(line.strip(filler_characters) for line in data_lines):
        return None
    keys = [str(index) for index in range(len(names))]
    quote_char = False if dialect["quoting"] == csv.QUOTE_NONE else '"'
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(text.encode()),
            arrow_csv.ReadOptions(column_names=keys, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, quote_char=quote_char),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(data_lines):
        return None
    columns = {key: pd.array(pc.utf8_ltrim(table[key], " "), dtype="str") for key in keys}
    row_numbers = previous_row_count + skipped_count + 1 + np.arange(len(table))
    return pd.DataFrame(columns, row_numbers).set_axis(names, axis=1)


def _parse_rows(
    block: list[str], lines: Iterator[str], dialect: dict[str, Any], previous_row_count: int
) -> RowsByNumber:
    """Parse the rows that start in `block`. A quoted field may continue into `lines`."""
    rows: RowsByNumber = {}
    sentinel = iter([""])  # Only a quote that is open at the end of the file consumes it.
    reader = csv.reader(chain(block, lines, sentinel), **dialect)
    with _increase_field_limit():
        try:
            while reader.line_num < len(block):
                rows[previous_row_count + len(rows) + 1] = next(reader)
        except csv.Error as error:
            raise ValueError(_describe_open_quote(previous_row_count + len(rows) + 1)) from error
    if next(sentinel, None) is None:
        raise ValueError(_describe_open_quote(previous_row_count + len(rows)))
    return rows


@contextmanager
def _increase_field_limit() -> Iterator[None]:
    """Temporarily increase the csv module's process-wide limit of 128 kB per field."""
    with _FIELD_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(MAX_RECORD_LENGTH)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


def _select_data_rows(rows: RowsByNumber, header_number: int) -> RowsByNumber:
    """Drop empty rows, a closing Markdown code fence, and a row of dashes under the header."""
    selected = {
        row_number: row
        for row_number, row in rows.items()
        if row_number > header_number and "".join(row).strip() not in ("", "```")
    }
    if not "".join(selected.get(header_number + 1, [])).strip("- "):
        selected.pop(header_number + 1, None)
    return selected


def _find_short_rows(rows: RowsByNumber, column_count: int, header_number: int) -> list[int]:
    """Return the numbers of the rows with too few fields, excluding footnotes.

    A footnote is a row that has a single value or follows an empty row.
    """
    return [
        row_number
        for row_number, row in rows.items()
        if 1 < len(row) < column_count
        and row_number > header_number
        and "".join(row[1:]).strip()
        and "".join(rows.get(row_number - 1, row)).strip()
    ]


def _check_short_rows(chunk: pd.DataFrame, short_rows: Sequence[int], separator: str) -> None:
    """Reject rows with too few fields, since their values may be in the wrong columns."""
    if separator == " ":
        is_short = chunk.iloc[:, -1] == ""
        if is_short.any():
            raise ValueError(
                f"row {is_short.idxmax()} has too few fields. Write NA for each missing value."
            )
    if short_rows:
        raise ValueError(
            f"row {short_rows[0]} has fewer fields than the header's {chunk.shape[1]}. "
            "Add a separator for each empty field, or delete the row."
        )


def _build_frame(rows: RowsByNumber, names: Sequence[str]) -> pd.DataFrame:
    """Pad short rows with empty fields, and reject a row with a value after the last column."""
    for row_number, row in rows.items():
        if len(row) > len(names) and "".join(row[len(names) :]).strip():
            raise ValueError(describe_long_row(row_number, len(names)))
    # Transpose the rows. Prepending `names` pads them to the header's length.
    columns = islice(zip_longest(names, *rows.values(), fillvalue=""), len(names))
    arrays = {index: pd.array(column[1:], dtype="str") for index, column in enumerate(columns)}
    return pd.DataFrame(arrays, pd.Index(list(rows), dtype=int)).set_axis(names, axis=1)


def _check_quotes(chunk: pd.DataFrame, separator: str) -> None:
    """Reject a field that spans several rows because two stray quotes were read as a pair."""
    separators_per_row = chunk.shape[1] - 1
    for _, column in chunk.items():
        multiline = column[column.str.contains("\n", regex=False)]
        if multiline.empty:
            continue
        # Such a field contains about one row's number of separators per line break.
        line_counts = multiline.str.count("\n")
        separator_counts = multiline.str.count(re.escape(separator))
        excess = (separator_counts - line_counts * separators_per_row).abs()
        contains_rows = (excess == 0) | ((excess < separators_per_row) & (line_counts > 2))
        if contains_rows.mean() > 0.5:
            raise ValueError(_describe_open_quote(contains_rows.idxmax()))


def _describe_open_quote(row_number: int) -> str:
    return (
        f"row {row_number} opens a quote that extends over the rows below it. "
        'Remove the ", or close it.'
    )
