"""Parses single Python values without pandas, as a fast path for predicting a few rows.

Each function returns None for a value that is not in a canonical form. The caller must then fall
back to the column parsers, which use pandas and accept more formats.
"""

import math
import re
from collections.abc import Container
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

_DECIMAL_LITERAL = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")
_ASCII_WORDS = re.compile(r"[A-Za-z][!-~]*( [!-~]+)*")
# Exclusive bounds on the year. Other dates may be sentinels for a missing value.
_MIN_YEAR = 1700
_MAX_YEAR = 2200
_SECONDS_PER_DAY = 86_400


def parse_primitive_number(value: Any, decimal: str | None) -> float | None:
    """Parse a finite number or a decimal literal.

    Args:
        value: One cell of an input row, of any type.
        decimal: The decimal separator, or None if it is undetermined.

    Returns:
        The number, NaN for a missing value, or None if the column parser is required.
    """
    if _is_missing(value):
        return math.nan
    if isinstance(value, str):
        return float(value) if decimal != "," and _DECIMAL_LITERAL.fullmatch(value) else None
    if isinstance(value, np.timedelta64):  # A subclass of np.integer, but it has a unit.
        return None
    if isinstance(value, int | float | np.integer | np.floating) and not math.isinf(value):
        return float(value)
    return None


def parse_primitive_date(value: Any, expects_time_zone: bool | None) -> float | None:
    """Parse a date object or an ISO 8601 string.

    Args:
        value: One cell of an input row, of any type.
        expects_time_zone: Whether the value must or must not have a time zone. None allows both.

    Returns:
        Days since 1970, NaN for a missing value, or None if the column parser is required.
    """
    if _is_missing(value):
        return math.nan
    if not isinstance(value, date | str):
        return None
    text = str(value)
    if not _ISO_DATE.fullmatch(text):
        return None
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        return None
    if not _MIN_YEAR < parsed.year < _MAX_YEAR:
        return None
    has_time_zone = parsed.tzinfo is not None
    if expects_time_zone is not None and has_time_zone != expects_time_zone:
        return None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() / _SECONDS_PER_DAY


def parse_primitive_category(value: Any, categories: Container[str]) -> str | None:
    """Convert a string or an integer to text, if that text needs no normalization.

    Args:
        value: One cell of an input row, of any type.
        categories: The categories seen in training.

    Returns:
        The text, "" for a missing value, or None if the column parser is required.
    """
    if _is_missing(value):
        return ""
    if not isinstance(value, str | int | np.integer):
        return None
    text = str(value)
    return text if text in categories or _ASCII_WORDS.fullmatch(text) else None


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))
