"""Matches and infers a table's own missing-value markers, such as -999 or "not recorded"."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from surefoot.tabular.parsing.numbers import try_cast_numbers
from surefoot.tabular.parsing.values import convert_to_text
from surefoot.tabular.type_inference import (
    LOW_CARDINALITY,
    count_values,
    is_date_column,
    is_numeric_column,
)

# A column that mixes numbers or dates with words is categorical, unless it has more than this many
# distinct numbers or dates per distinct word.
MIN_VALUES_PER_WORD = 4


def mask_na_values(column: pd.Series, na_values: Sequence[str]) -> pd.Series:
    """Replace the listed values with NA.

    Args:
        column: Values of any dtype. It is not modified.
        na_values: The values to replace. They match as numbers or as case-insensitive text.

    Returns:
        The masked column.
    """
    if not na_values:
        return column
    keys = {_normalize_value(value) for value in na_values}
    numeric_keys = [key for key in keys if isinstance(key, float)]
    is_na = pd.to_numeric(column, errors="coerce").isin(numeric_keys)
    if not pd.api.types.is_numeric_dtype(column):
        text_keys = [key for key in keys if isinstance(key, str)]
        is_na |= convert_to_text(column).str.lower().isin(text_keys)
    return column.mask(is_na) if is_na.any() else column


def contains_na_value(values: Sequence[Any], na_values: Sequence[str]) -> bool:
    """Check a few Python values for missing-value markers, without pandas.

    Args:
        values: One column's values in a small batch of rows.
        na_values: The markers. They match as numbers or as case-insensitive text.

    Returns:
        Whether any of `values` matches.
    """
    keys = {_normalize_value(value) for value in na_values}
    return bool(keys) and any(_normalize_value(value) in keys for value in values)


def find_na_words(column: pd.Series) -> list[str]:
    """Find the words, such as "not recorded", that repeat in a numeric or date column.

    Args:
        column: The unparsed values.

    Returns:
        The lowercase words, sorted. The list is empty for a column of another type.
    """
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return []
    if try_cast_numbers(column) is not None:
        return []
    counts = count_values(column)
    has_digit = counts.index.str.contains(r"\d")
    word_counts = counts[~has_digit].groupby(lambda word: word.lower()).sum()
    words = word_counts.index[word_counts > 1].tolist()
    value_counts = counts[has_digit]
    max_category_count = max(LOW_CARDINALITY, MIN_VALUES_PER_WORD * len(word_counts))
    if not words or len(value_counts) <= max_category_count:
        return []
    return sorted(words) if is_numeric_column(value_counts) or is_date_column(value_counts) else []


def _normalize_value(value: Any) -> float | str:
    text = str(value).strip().lower()
    try:
        return float(text)
    except ValueError:
        return text
