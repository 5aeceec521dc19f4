"""Infers the type of each column of a table from its values."""

from typing import Literal

import pandas as pd

from surefoot.tabular.categories import factorize_strings, merge_category_variants
from surefoot.tabular.parsing.dates import match_dates
from surefoot.tabular.parsing.numbers import extract_units, match_numbers, try_cast_numbers
from surefoot.tabular.parsing.values import convert_to_text, drop_missing_values

ColumnType = Literal["number", "date", "category", "free text", "empty or constant"]

MAX_SAMPLE_SIZE = 20_000  # Distinct values from which a type is inferred.
LOW_CARDINALITY = 10  # Up to this many distinct values, a column tolerates at most one typo.
HIGH_CARDINALITY = 20  # Free text and identifiers need at least about this many distinct values.
MIN_SPACES = 2  # On average, in free text.
MIN_UNSPACED_LETTERS = 6  # On average, in free text of a script without spaces.
# Text that repeats is free text only if it exceeds those minimums by this factor, and has more than
# MIN_REPEATED_TEXTS distinct values.
REPEATED_TEXT_FACTOR = 3
MIN_REPEATED_TEXTS = 100
MIN_VALUES_PER_TYPO = 50  # Valid rows per invalid row, in a low-cardinality column.
MIN_VALID_RATIO = 4  # Of valid to invalid distinct values, if several rows are invalid.
# Integers mixed with other strings are categorical codes if those strings repeat and the column has
# at most MAX_CODE_CARDINALITY values, or if more than MAX_ALPHANUMERIC_TYPOS are like "PC 1000".
MAX_CODE_CARDINALITY = 100
MAX_ALPHANUMERIC_TYPOS = 3
MAX_UNIT_COUNT = 4  # Distinct unit suffixes in a numeric column.
_UNSPACED_LETTER = "[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]"  # Thai to Khmer, and CJK.


def infer_column_type(column: pd.Series) -> ColumnType:
    """Infer how to parse a column. Identifiers are detected separately, in `identifiers`.

    Args:
        column: The unparsed values.

    Returns:
        The column type.
    """
    numbers = try_cast_numbers(column)
    if numbers is not None and not _is_cast_lossy(column, numbers):  # The common, fast case.
        return "number" if numbers.nunique(dropna=False) > 1 else "empty or constant"
    if _has_one_category(column):
        return "empty or constant"
    counts = count_values(column).sort_index()
    stride = 1 + len(counts) // MAX_SAMPLE_SIZE
    sample = counts.iloc[::stride]
    text = sample.index.to_series()
    if text.str.contains(r"\d").any():  # Without digits, the slow patterns cannot match.
        if is_date_column(sample):
            return "date"
        if not isinstance(column.dtype, pd.CategoricalDtype) and is_numeric_column(sample):
            return "number"
    relative_length = _compute_relative_length(text)
    is_mostly_unique = len(counts) > max(HIGH_CARDINALITY, counts.sum() / 2)
    if is_mostly_unique and relative_length >= 1:
        return "free text"
    if len(counts) > MIN_REPEATED_TEXTS and relative_length >= REPEATED_TEXT_FACTOR:
        return "free text"
    return "category"


def count_values(column: pd.Series) -> pd.Series:
    """Count the occurrences of each value that is not missing.

    Args:
        column: Values of any dtype.

    Returns:
        The row counts, indexed by the values as text.
    """
    return drop_missing_values(column).value_counts(sort=False)


def is_date_column(counts: pd.Series) -> bool:
    """Check whether a column consists of dates, apart from a few typos.

    Args:
        counts: The column's value counts, from `count_values`.

    Returns:
        Whether the column should be parsed as dates.
    """
    return _is_valid_except_typos(counts, match_dates(counts.index.to_series()))


def is_numeric_column(counts: pd.Series) -> bool:
    """Check whether a column consists of numbers, apart from a few typos.

    The parser then reports the typos, instead of the column silently becoming categorical.

    Args:
        counts: The column's value counts, from `count_values`.

    Returns:
        Whether the column should be parsed as numbers.
    """
    text = counts.index.to_series()
    is_number = match_numbers(text)
    if _are_codes(counts, is_number):
        return False
    if len(text) > LOW_CARDINALITY:
        units = extract_units(text)
        has_unit = (units != "") & (units.nunique() <= MAX_UNIT_COUNT)
        is_inequality = text.str.fullmatch(r"[<>~≈≤≥]=? ?[\d.,]+")
        is_number = is_number | has_unit | is_inequality
    return _is_valid_except_typos(counts, is_number)


def _are_codes(counts: pd.Series, is_number: pd.Series) -> bool:
    """Return whether a column's integers are categorical codes, given its value counts."""
    text = counts.index.to_series()
    is_digits = text.str.isdigit()
    if is_digits.all() and text.str.len().nunique() == 1 and text.str.match(r"0\d").any():
        return True  # Zero-padded codes, such as 007.
    if is_number.all() or not is_number.any() or not is_digits[is_number].all():
        return False
    nonnumeric_counts = counts[~is_number]
    has_few_values = len(counts) <= min(MAX_CODE_CARDINALITY, counts.sum() / 2)
    if has_few_values and nonnumeric_counts.min() > 1:
        return True  # A typo does not repeat, but a code such as 10+ does.
    is_alphanumeric = nonnumeric_counts.index.str.fullmatch(r"[A-Za-z].*\d.*")  # Such as PC 1000.
    return bool(is_alphanumeric.sum() > MAX_ALPHANUMERIC_TYPOS)


def _compute_relative_length(text: pd.Series) -> float:
    """Return the mean length of `text`, in multiples of the minimum length of free text."""
    if text.empty:
        return 0
    space_ratio = text.str.count(" ").mean() / MIN_SPACES
    letter_ratio = text.str.count(_UNSPACED_LETTER).mean() / MIN_UNSPACED_LETTERS
    return max(space_ratio, letter_ratio)


def _has_one_category(column: pd.Series) -> bool:
    if convert_to_text(column).nunique() > LOW_CARDINALITY:
        return False
    codes, texts = factorize_strings(column)
    counts = pd.Series(codes).value_counts().rename(dict(enumerate(texts)))
    return len(merge_category_variants(counts.groupby(level=0).sum())) < 2


def _is_valid_except_typos(counts: pd.Series, is_valid: pd.Series) -> bool:
    """Return whether the invalid values are rare enough to be typos."""
    valid_counts = counts[is_valid]
    invalid_counts = counts[~is_valid]
    has_many_values = len(valid_counts) > LOW_CARDINALITY
    invalid_row_count = invalid_counts.sum()
    if invalid_row_count <= 1:
        return has_many_values or bool(valid_counts.sum() > MIN_VALUES_PER_TYPO * invalid_row_count)
    return has_many_values and len(valid_counts) >= MIN_VALID_RATIO * len(invalid_counts)


def _is_cast_lossy(column: pd.Series, numbers: pd.Series) -> bool:
    """Return whether casting integers to float64 lost leading zeros or trailing digits."""
    if (numbers % 1 > 0).any():
        return False
    if numbers.max() > 2**53:
        return True
    return column.dtype.kind == "O" and column.str.match(r"0\d").any()
