"""Finds the header among a table's first rows, and rejects tables with none or with two."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd

from surefoot.tabular.parsing.dates import match_dates
from surefoot.tabular.parsing.numbers import match_numbers
from surefoot.tabular.parsing.values import drop_missing_values

HEADER_SEARCH_ROWS = 50

# A header has at least this fraction of the fullest row's non-empty fields. A title has fewer.
_MIN_FILLED_FRACTION = 0.7
_MIN_VALUE_COUNT = 5  # Fewer values do not show a column's type.
_MIN_TYPE_FRACTION = 0.9  # Of a column's values, for it to count as numbers or dates.
_MIN_PROSE_WORDS = 3
_LONG_SAMPLE_ROWS = 20
_MAX_COMPARED_LENGTH = 200  # Characters per field.
_YEAR = r"(?:19|20)\d\d"

# How a field of a possible header compares with the values below it:
# "type mismatch": it is text above numbers or dates, as a column name is.
# "same type": it is a number above numbers, or a date above dates.
# "repeated": it recurs in its column. "prose": it and most values below it have several words.
Evidence = Literal["type mismatch", "same type", "repeated", "prose", "unknown"]


def find_header(first_rows: Mapping[int, Sequence[str]], max_columns: int) -> tuple[int, list[str]]:
    """Find the header, skipping any title rows above it.

    Args:
        first_rows: The fields of the table's first rows, by row number.
        max_columns: The maximum number of columns.

    Returns:
        The header's row number, and the column names.

    Raises:
        ValueError: If the table is empty, exceeds `max_columns`, or has no header row or two.
    """
    row_numbers = list(first_rows)
    width = max(map(len, first_rows.values()), default=0)
    if width > max_columns:
        raise ValueError(f"it has {width:,} columns; the limit is {max_columns:,}.")
    rows = []
    for row in first_rows.values():
        padding = [""] * (width - len(row))
        rows.append([field.strip() for field in row] + padding)
    index = _find_first_full_row(rows)
    header = rows[index]

    if _is_data_row(header, rows[index + 1 :]):
        raise ValueError("it has no header. Add a first row that names the columns.")
    if index and _is_split_header(rows[index - 1], header):
        raise ValueError(_describe_two_headers(row_numbers[index - 1]))
    if index + 2 < len(rows) and _is_second_header(header, rows[index + 1], rows[index + 2 :]):
        raise ValueError(_describe_two_headers(row_numbers[index]))
    last_index = max(column_index for column_index, name in enumerate(header) if name)
    return row_numbers[index], header[: last_index + 1]


def describe_long_row(row_number: int, column_count: int) -> str:
    """Build the error message for a row that has more fields than the header.

    Args:
        row_number: The 1-based number of the row.
        column_count: The number of fields in the header.

    Returns:
        A lowercase message, to which the caller prefixes "Cannot read FILE: ".
    """
    return (
        f"row {row_number} has more fields than the header's {column_count}. "
        "Name every column, and put quotes around values that contain the separator."
    )


def _find_first_full_row(rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the first row that has nearly as many values as the fullest row."""
    # The first field always counts, since an index column has no name.
    value_counts = [1 + sum(map(bool, row[1:])) if any(row) else 0 for row in rows]
    if not any(value_counts):
        raise ValueError("it is empty.")
    sorted_counts = sorted(count for count in value_counts if count)
    # In a long sample, skip the two fullest rows: surplus fields must not disqualify the header.
    full_count = sorted_counts[-3] if len(sorted_counts) >= _LONG_SAMPLE_ROWS else sorted_counts[-1]
    min_count = _MIN_FILLED_FRACTION * full_count
    return next(index for index, count in enumerate(value_counts) if count >= min_count)


def _describe_two_headers(first_row_number: int) -> str:
    return (
        f"it has two header rows, rows {first_row_number} and {first_row_number + 1}. "
        "Merge them into one row with a distinct name for each column."
    )


def _is_data_row(row: Sequence[str], rows_below: Sequence[Sequence[str]]) -> bool:
    """Return whether `row` resembles the rows below it, and is therefore not a header."""
    fields = pd.Series(row, dtype=str)
    fields = fields[fields != ""]
    if fields.tolist() == [str(index) for index in range(len(fields))]:
        return False  # pandas' default column names.
    is_numeric = match_numbers(fields)
    if is_numeric.any() and _are_repeated_below(fields[~is_numeric], rows_below):
        return True

    evidence = _compare_with_columns(row, rows_below)
    if (evidence == "type mismatch").any():
        return False
    if (evidence == "repeated").any() and evidence.isin(["repeated", "prose"]).all():
        return True
    # Years, doses and wavelengths also name columns, but in ascending order.
    numbers = pd.to_numeric(fields[is_numeric], errors="coerce")
    is_ascending = len(numbers) > 1 and (numbers.diff().iloc[1:] > 0).all()
    if is_ascending:
        evidence = evidence.drop(numbers.index, errors="ignore")
    years = fields.index[fields.str.fullmatch(_YEAR)]
    return bool((evidence.drop(years, errors="ignore") == "same type").any())


def _are_repeated_below(fields: pd.Series, rows_below: Sequence[Sequence[str]]) -> bool:
    """Return whether each of `fields`, which are indexed by column, recurs in its column."""
    return all(any(row[index] == field for row in rows_below) for index, field in fields.items())


def _is_split_header(upper_row: Sequence[str], lower_row: Sequence[str]) -> bool:
    """Return whether `upper_row` is needed to name the columns. Otherwise it is a title."""
    if not any(upper_row[2:]):
        return False
    pairs = zip(upper_row, lower_row, strict=True)
    has_name_only_above = any(upper and not lower for upper, lower in pairs)
    return has_name_only_above or _has_duplicates(lower_row)


def _is_second_header(
    header: Sequence[str], row: Sequence[str], rows_below: Sequence[Sequence[str]]
) -> bool:
    """Return whether `row`, just below `header`, has names or units above numbers or dates."""
    evidence = _compare_with_columns(row, rows_below)
    if evidence.isin(["same type", "repeated"]).any():
        return False
    # A single mismatch under a valid header may be a typo, which the number parser reports.
    min_mismatch_count = 1 if _has_duplicates(header) else 2
    return bool((evidence == "type mismatch").sum() >= min_mismatch_count)


def _has_duplicates(row: Sequence[str]) -> bool:
    names = [name for name in row if name]
    return len(set(names)) < len(names)


def _compare_with_columns(row: Sequence[str], rows_below: Sequence[Sequence[str]]) -> pd.Series:
    """Return the `Evidence` of each field of `row` that has a value, by column index."""
    # One long series, since a pandas call per column is slow for a wide table.
    width = len(row)
    flattened = [field[:_MAX_COMPARED_LENGTH] for field in chain(row, *rows_below)]
    text = drop_missing_values(pd.Series(flattened, dtype=str))
    fields = pd.DataFrame(
        {
            "column": text.index % width,
            "text": text,
            "is_number": match_numbers(text),
            "is_date": match_dates(text),
            "is_prose": text.str.count(" ") + 1 >= _MIN_PROSE_WORDS,
        }
    )
    row_fields = fields[fields.index < width].set_index("column")
    fields_below = fields[fields.index >= width]
    fields_below = fields_below.assign(
        is_repeat=fields_below["text"] == fields_below["column"].map(row_fields["text"])
    )
    grouped = fields_below.drop(columns="text").astype(float).groupby(fields_below["column"])
    fractions = grouped.mean().where(grouped.count() >= _MIN_VALUE_COUNT).reindex(row_fields.index)

    has_numbers = fractions["is_number"] > _MIN_TYPE_FRACTION
    has_dates = fractions["is_date"] > _MIN_TYPE_FRACTION
    conditions: dict[Evidence, pd.Series] = {
        "same type": (has_numbers & row_fields["is_number"]) | (has_dates & row_fields["is_date"]),
        "repeated": fractions["is_repeat"] > 0,
        "type mismatch": has_numbers | has_dates,
        "prose": (fractions["is_prose"] > 0.5) & row_fields["is_prose"],
    }
    evidence = np.select(list(conditions.values()), list(conditions), default="unknown")
    return pd.Series(evidence, row_fields.index)
