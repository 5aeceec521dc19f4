"""Finds the columns that identify a row or a unit: an entity with several rows, such as a customer.

Future rows have unseen identifiers, so rows with the same identifier must be in the same data
split. This module does not read the target. `column_selection` then uses it to decide which of the
possible identifiers remain features.
"""

import re
from typing import Literal

import numpy as np
import pandas as pd

from surefoot.tabular.parsing.numbers import try_cast_numbers
from surefoot.tabular.type_inference import HIGH_CARDINALITY, count_values

# "id": an identifier that is never a feature.
# "code": an identifier whose characters may predict the target, such as a product code.
# "counter": distinct, nearly consecutive integers, which may be a row number or a dose.
# "integer": repeating integers, which may be quantities or categories.
IdentifierType = Literal["id", "code", "counter", "integer"]

MAX_UNIT_FRACTION = 0.2  # A value that occurs in a greater fraction of the rows is not a unit.
MIN_COUNTER_DENSITY = 0.5  # The fraction of the integers in its range that a counter contains.
MAX_UNSEEN_RATE = 0.02  # The fraction of future rows with a new value, in an "integer" column.
MIN_CODE_FRACTION = 0.9  # The fraction of a code's distinct values that are one token with a digit.
# With up to MIN_ROWS_PER_CATEGORY rows per value, a column identifies units. From there up to
# MAX_ROWS_PER_UNIT, an increasing fraction of the other columns must be constant within a unit.
MIN_ROWS_PER_CATEGORY = 7
MAX_ROWS_PER_UNIT = 33
# A column counts as constant if its within-unit variance is below this fraction of its variance.
MAX_WITHIN_VARIANCE = 0.5

# The values do not distinguish a person's repeated visits from a product's repeated sales, nor the
# row number of a sorted file from a dose. The column name decides such cases.
_UNIT_NAME = re.compile(
    r"(subject|patient|participant|person|customer|cust|client|user|member|account|student|employee"
    r"|household|device|session|order|invoice|serial|case|record)"
    r"[\W_]*(id|no|nr|nbr|num|number|code|key|ref|name)?\.?",
    re.IGNORECASE,
)
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|row|unnamed: \d+)$)|[a-z]I[Dd]$"
)


def classify_identifier(frame: pd.DataFrame, name: str, column_type: str) -> IdentifierType | None:
    """Determine whether a column is or may be an identifier.

    Args:
        frame: The unparsed values of all columns except the target.
        name: The name of the column to classify.
        column_type: Its inferred type. Only a "number" or a "category" can be an identifier.

    Returns:
        The identifier type, or None if the column is a regular feature.
    """
    column = frame[name]
    counts = _count_discrete_values(column, column_type)
    if len(counts) < HIGH_CARDINALITY or counts.max() > MAX_UNIT_FRACTION * counts.sum():
        return None
    if _UNIT_NAME.fullmatch(name):
        return "id"
    if column_type == "category" and _are_mostly_emails(counts.index):
        return "id"
    is_mostly_unique = len(counts) > counts.sum() / 2
    if _ID_NAME.search(name) and (is_mostly_unique or _is_unit_identifier(frame, name, counts)):
        return "id"
    if column_type == "number":
        return _classify_integers(counts)
    if is_mostly_unique:
        # Serial numbers such as S17 would be informative only through the order of the file.
        templates = counts.index.str.replace(r"\d+", "", regex=True)
        return "id" if templates.nunique() == 1 else "code"
    are_codes = counts.index.str.fullmatch(r"\S*\d\S*").mean() > MIN_CODE_FRACTION
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if are_codes and not is_categorical and _is_unit_identifier(frame, name, counts):
        return "code"
    return None


def _are_mostly_emails(values: pd.Index) -> bool:
    return values.str.fullmatch(r"\S+@\S+\.\S+").mean() > 0.5


def _classify_integers(counts: pd.Series) -> IdentifierType | None:
    """Classify an integer column from its value counts."""
    is_dense = len(counts) > MIN_COUNTER_DENSITY * np.ptp(counts.index)
    if is_dense and counts.max() == 1:
        return "counter"
    # To be categorical, the column must rarely have an unseen value. The fraction of singletons
    # estimates that rate (Good-Turing).
    has_few_singletons = (counts == 1).sum() <= MAX_UNSEEN_RATE * counts.sum()
    if has_few_singletons and _compute_rows_per_value(counts) > MIN_ROWS_PER_CATEGORY:
        return "integer"
    return None


def _count_discrete_values(column: pd.Series, column_type: str) -> pd.Series:
    """Return the row count of each integer or category. For other columns the result is empty."""
    if column_type == "category":
        return count_values(column)
    if column_type == "number" and (try_cast_numbers(column) is not None or column.dtype == object):
        numbers = pd.to_numeric(column, errors="coerce").dropna()
        if not (numbers % 1).any():
            return numbers.value_counts(sort=False)
    return pd.Series([], dtype=int)


def _compute_rows_per_value(counts: pd.Series) -> float:
    """Return the expected number of rows that have the same value as a random row."""
    return float((counts**2).sum() / counts.sum())


def _is_unit_identifier(frame: pd.DataFrame, name: str, counts: pd.Series) -> bool:
    """Return whether the values of column `name`, with row counts `counts`, identify units."""
    rows_per_value = _compute_rows_per_value(counts)
    if not MIN_ROWS_PER_CATEGORY < rows_per_value <= MAX_ROWS_PER_UNIT:
        return bool(rows_per_value <= MIN_ROWS_PER_CATEGORY)
    units = pd.factorize(frame[name], use_na_sentinel=False)[0]
    ratios = [
        _compute_variance_ratio(column, units) for _, column in frame.drop(columns=name).items()
    ]
    is_constant = [ratio < MAX_WITHIN_VARIANCE for ratio in ratios if not np.isnan(ratio)]
    required_fraction = np.interp(
        rows_per_value, [MIN_ROWS_PER_CATEGORY, MAX_ROWS_PER_UNIT], [0, 1]
    )
    return bool(is_constant) and bool(np.mean(is_constant) >= required_fraction)


def _compute_variance_ratio(column: pd.Series, units: np.ndarray) -> float:
    """Return the within-unit variance over the total variance, or NaN for a constant column.

    Numbers use the variance of their ranks, and other values use the Gini impurity.
    """
    numbers = try_cast_numbers(column)
    degrees_of_freedom = len(units) - units.max() - 1
    if numbers is not None:
        ranks = numbers.rank(na_option="bottom")
        within_sum_of_squares = ((ranks - ranks.groupby(units).transform("mean")) ** 2).sum()
        total_variance = ranks.var()
    else:
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        joint_counts = pd.Series(codes).groupby([units, codes]).transform("size")
        within_sum_of_squares = (1 - joint_counts / np.bincount(units)[units]).sum()
        total_variance = 1 - (np.bincount(codes)[codes] / len(codes)).mean()
    return within_sum_of_squares / degrees_of_freedom / total_variance if total_variance else np.nan
