"""Converts a column's values to text, drops missing values, and reports invalid ones."""

from typing import NoReturn

import pandas as pd

from surefoot.errors import SurefootError

# In a numeric or date column, both sets denote a missing value. Elsewhere they may be categories.
# NA_MARKERS are abbreviations and symbols, and NA_WORDS are words and spreadsheet errors.
NA_MARKERS = {"na", "n/a", "n.a.", "nan", "nat", "null", "\\n", "<na>", "#n/a", "--", *"?.-–—"}
NA_WORDS = {"none", "nil", "missing", "unknown", "#div/0!", "#value!", "#ref!", "#num!"}
_MAX_DISPLAYED_LENGTH = 60


def convert_to_text(column: pd.Series) -> pd.Series:
    """Convert values to stripped strings. An integer has no ".0", regardless of its dtype.

    Args:
        column: Values of any dtype. Timedeltas are converted to hours.

    Returns:
        The strings, with NA in place of empty ones.
    """
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(hours=1)
    text = column.astype("string").str.strip().str.replace(r"^(-?\d+)[.,]00?$", r"\1", regex=True)
    return text.mask(text.isin([""]))


def drop_missing_values(column: pd.Series) -> pd.Series:
    """Convert values to text, and drop those that a numeric or date column treats as missing.

    Args:
        column: Values of any dtype.

    Returns:
        The remaining strings, with their original index labels.
    """
    text = convert_to_text(column).dropna()
    return text[~text.str.lower().isin(NA_MARKERS | NA_WORDS)]


def raise_invalid_value(column: pd.Series, is_invalid: pd.Series, problem: str) -> NoReturn:
    """Raise an error that names the row, column and text of the first invalid value.

    Args:
        column: The values, indexed by row number.
        is_invalid: A mask over some or all rows of `column`, with at least one true element.
        problem: The text that follows the value, such as "is not finite", with no final period.

    Raises:
        SurefootError: Always.
    """
    row_number = is_invalid.astype(bool).idxmax()
    text = str(column[row_number])[:_MAX_DISPLAYED_LENGTH]
    raise SurefootError(f"Row {row_number}, column {column.name!r}: {text!r} {problem}.")
