"""Writes and reads CSV that is safe to open in a spreadsheet: formula injection is escaped."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

# Matches the start of a cell that a spreadsheet would run as a formula. Numbers are exempt.
_FORMULA_PATTERN = r"(?![+-]?\d+\.?\d*$)(?=[=+\-@\t\r])"
# Arrow formats floats ten times as fast as pandas, but writes 3.0 as 3, which would change a class
# label. So it formats only the columns with more distinct values than a label column can have.
MAX_DISTINCT_LABELS = 1000


def format_csv(table: pd.DataFrame, header: bool = True) -> str:
    """Format a table as CSV, and prefix each value that looks like a formula with an apostrophe.

    Args:
        table: The table. Its index is not written.
        header: Whether to write the column names.

    Returns:
        The CSV text, with Unix line endings.
    """
    escaped = table.copy()
    for name, column in table.items():
        if pd.api.types.is_string_dtype(column.dtype):
            distinct = pd.Series(column.dropna().unique(), dtype=object)
            formulas = distinct[distinct.astype(str).astype(object).str.match(_FORMULA_PATTERN)]
            if len(formulas):
                escaped[name] = column.replace({text: f"'{text}" for text in formulas})
        elif column.dtype == "float64" and column.nunique() > MAX_DISTINCT_LABELS:
            escaped[name] = pd.array(pa.array(column).cast(pa.string()), "str")
    return escaped.to_csv(index=False, header=header, lineterminator="\n")


def read_csv(file: Path, text_columns: Sequence[str]) -> pd.DataFrame:
    """Read a file that contains the output of `format_csv`.

    Args:
        file: The file's path.
        text_columns: The columns to read as strings, and to unescape.

    Returns:
        The table. Empty cells and "NA" are not converted to missing values.
    """
    table = pd.read_csv(file, dtype=dict.fromkeys(text_columns, object), keep_default_na=False)
    unescaped = {
        name: table[name].str.replace(f"^'{_FORMULA_PATTERN}", "", regex=True)
        for name in text_columns
    }
    return table.assign(**unescaped)
