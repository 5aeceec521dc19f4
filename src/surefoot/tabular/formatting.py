"""Formats numbers and dates for messages."""

import math

import numpy as np


def format_number(value: float) -> str:
    """Format a number with 4 significant digits, or as a grouped integer from 10,000 to 1e15.

    Args:
        value: The number, or NaN for a missing value.

    Returns:
        The text, which is "missing" for NaN.

    Examples:
        >>> [format_number(value) for value in (2024.0, 1234567.8, 0.123456, -0.0, float("nan"))]
        ['2024', '1,234,568', '0.1235', '0', 'missing']
    """
    if math.isnan(value):
        return "missing"
    if 9999.5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value + 0:.4g}"  # Adding 0 converts -0.0 to 0.0.


def format_date(days: float) -> str:
    """Format a date as YYYY-MM-DD.

    Args:
        days: Days since 1970, or NaN for a missing value.

    Returns:
        The text, which is "missing" for NaN.
    """
    return "missing" if math.isnan(days) else str(np.datetime64(math.floor(days), "D"))
