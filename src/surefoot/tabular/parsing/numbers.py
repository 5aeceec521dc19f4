"""Parses numbers with locale separators, currencies and units. An ambiguous one raises an error."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from surefoot.tabular.parsing.durations import (
    extract_single_units,
    get_unit_length,
    match_compound_durations,
    match_durations,
    parse_durations,
)
from surefoot.tabular.parsing.values import drop_missing_values, raise_invalid_value

DecimalSeparator = Literal[".", ","]

_CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|BRL|MXN|ZAR|SGD|HKD|KRW|AED|Rs|kr"
)
_CURRENCY = rf"[A-Z]{{0,2}}[$¢£¥฿₠-₿]|\b(?:{_CURRENCY_CODES})\b\.?"
_SPACE = "[ \u00a0\u2009\u202f]"
_APOSTROPHE = "['\u2019]"
# An integer with optional thousands separators. Two-digit groups are Indian style: 12,34,567.
_INTEGER = r"(?:\d+|[1-9]\d?\d?(?:{thousands}\d\d\d?)*{thousands}\d\d\d)"
_NUMBER = r"[+-]?(?:" + _INTEGER + r"(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][+-]?\d+)?"
_PATTERNS = {  # By decimal separator.
    ".": _NUMBER.format(decimal=r"\.", thousands=","),
    ",": _NUMBER.format(decimal=",", thousands=r"\."),
}
# A number that is valid with either decimal separator, such as 12 or 1,234.
_AMBIGUOUS_NUMBER = r"[+-]?(?:\d+|[1-9]\d?\d?[.,]\d\d\d)(?:[eE][+-]?\d+)?"
_CLOCK = r"(?i)\d+(?::[0-5]\d|(?:[:.][0-5]\d){2})(?: ?[ap]m)?"

_HOUR = pd.Timedelta(hours=1)
_BOOLEANS = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}

_MISSING_STRINGS = pa.array(["", "NA"])
_CAST_PROBE_SIZE = 100  # Values that are cast first, to fail early on a text column.
_AMBIGUOUS_SEPARATOR = "has an ambiguous decimal separator. Set dataset.decimal or --decimal"
_HINT = (
    "Correct the value. In training, you can instead add it to dataset.na_values, or add the "
    "column to dataset.categories or dataset.ignore"
)
_INCONSISTENT_UNIT = f"has a different unit than the other values. {_HINT}"
_INVALID_NUMBER = f"is not a number in this column's format. {_HINT}"
_INFINITE_NUMBER = "is not finite. Replace it with a number, or leave it empty"


def try_cast_numbers(column: pd.Series) -> pd.Series | None:
    """Cast a column to floats without locale-aware parsing. This is the fast path for most columns.

    Args:
        column: Values of any dtype. Timedeltas are converted to hours.

    Returns:
        The floats, or None unless every value is missing, numeric or a float literal.
    """
    if column.dtype.kind in "iuf":
        return column.astype("float64")
    if column.dtype.kind == "m":
        return (column / _HOUR).astype("float64")
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    text = pa.array(column)
    text = pc.if_else(pc.is_in(text, _MISSING_STRINGS), pa.scalar(None, text.type), text)
    try:
        text[:_CAST_PROBE_SIZE].cast(pa.float64())  # Arrow is slow to fail on a long column.
        values = text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return pd.Series(values.to_numpy(zero_copy_only=False), column.index)


def match_numbers(text: pd.Series) -> pd.Series:
    """Detect numbers with either decimal separator, amounts, percentages, times and durations.

    Args:
        text: Stripped strings, none missing.

    Returns:
        A boolean mask with the index of `text`.
    """
    pattern = "|".join(_PATTERNS.values())
    is_number = _strip_formatting(text, "%").str.fullmatch(pattern) | text.str.fullmatch(_CLOCK)
    is_number = is_number.astype(bool)
    return is_number if is_number.all() else is_number | match_durations(text)


def infer_decimal_separator(columns: Sequence[pd.Series]) -> DecimalSeparator | None:
    """Infer the decimal separator by a majority vote of the unambiguous numbers.

    Args:
        columns: The strings of each column. Only columns of at least half numbers are used.

    Returns:
        The separator, or None if the vote is tied.
    """
    point_count = 0
    comma_count = 0
    for text in columns:
        without_unit = text.str.replace(r"[^\d)]+$", "", regex=True)
        numbers = _strip_formatting(without_unit)
        if match_numbers(numbers).sum() < len(numbers) / 2:
            continue
        unambiguous = numbers[~numbers.str.fullmatch(_AMBIGUOUS_NUMBER)]
        point_count += unambiguous.str.fullmatch(_PATTERNS["."]).sum()
        comma_count += unambiguous.str.fullmatch(_PATTERNS[","]).sum()
    if point_count == comma_count:
        return None
    return "." if point_count > comma_count else ","


def extract_units(text: pd.Series) -> pd.Series:
    """Extract the suffix of each number: a unit of up to 8 characters, or a sign as in "10+".

    Args:
        text: Stripped strings, none missing.

    Returns:
        The unit of each string, or "" if it has none.
    """
    leading_number = r"^\W?[\d.,]*\d(?:[eE][+-]?\d+)?\s*"
    masked = _strip_formatting(text).str.replace(leading_number, "#", regex=True)
    has_unit = masked.str.fullmatch(r"#(?:[A-Za-z%°µ]\S{0,7}|[+-])")
    return masked.str[1:].where(has_unit, "")


def infer_unit(column: pd.Series) -> str:
    """Infer the unit of a numeric column.

    Args:
        column: The unparsed values.

    Returns:
        The unit, such as "kg" or "%", or "" if there is none.

    Raises:
        SurefootError: If the column mixes units, such as 7 and 9%, or $5 and €4.
    """
    if column.dtype.kind == "m":
        return "h"  # Timedeltas are converted to hours.
    if try_cast_numbers(column) is not None:
        return ""
    text = drop_missing_values(column).drop_duplicates()
    if text.empty:
        return ""
    is_duration = match_durations(text)
    if is_duration.any():
        return _choose_duration_unit(text, is_duration)
    unit = str(extract_units(text).mode()[0]).strip("+-")
    # Removing the number leaves each value's unit or currency symbol.
    symbols = text.str.replace(rf"(?i)[ap]m$|[\d.,()e+−-]|{_SPACE}|{_APOSTROPHE}", "", regex=True)
    # Zero needs no unit, and an amount needs no currency symbol.
    is_compared = (text != "0") if unit else (symbols != "") & match_numbers(text)
    symbols = symbols[is_compared]
    if symbols.nunique() > 1:
        raise_invalid_value(text, symbols != symbols.mode()[0], _INCONSISTENT_UNIT)
    return unit


def _choose_duration_unit(text: pd.Series, is_duration: pd.Series) -> str:
    """Return the time unit common to all values, or else "h". Reject numbers with no time unit."""
    is_clock = text.str.fullmatch(_CLOCK).astype(bool)
    single_units = extract_single_units(text)
    is_number = match_numbers(text) | text.index.isin(single_units.index)
    is_ambiguous = is_number & ~is_duration & ~is_clock & (text != "0")
    if is_ambiguous.any():
        is_minority = is_ambiguous if is_ambiguous.sum() <= is_duration.sum() else is_duration
        raise_invalid_value(text, is_minority, _INCONSISTENT_UNIT)
    lengths = {get_unit_length(unit) for unit in single_units.unique()}
    has_common_unit = len(single_units) == (is_duration | is_clock).sum() and len(lengths) == 1
    return str(single_units.mode()[0]) if has_common_unit else "h"


def parse_numbers(
    column: pd.Series, decimal: DecimalSeparator | None, unit: str = "", strict: bool = True
) -> np.ndarray:
    """Parse a column of numbers. 9% is 0.09, and 9:30 is 9.5.

    Args:
        column: Numbers, timedeltas or strings.
        decimal: The decimal separator, or None if it is undetermined.
        unit: The suffix that a number may have. Durations are converted to it if it is a time
            unit, and otherwise to hours.
        strict: If false, an invalid value is returned as NaN.

    Returns:
        A float64 array [row_count], with NaN for missing values.

    Raises:
        SurefootError: If `strict` is true and a value is invalid, ambiguous or infinite.
    """
    if column.dtype.kind == "m":
        values = (column / (get_unit_length(unit) or _HOUR)).astype("float64")
    elif pd.api.types.is_numeric_dtype(column):
        values = column.astype("float64")
    else:
        values = _parse_text_column(column, decimal, unit, strict)
    numbers = values.to_numpy()
    is_infinite = np.isinf(numbers)
    if strict and is_infinite.any():
        raise_invalid_value(column, np.isinf(values), _INFINITE_NUMBER)
    return np.where(is_infinite, np.nan, numbers)


def _parse_text_column(
    column: pd.Series, decimal: DecimalSeparator | None, unit: str, strict: bool
) -> pd.Series:
    """Parse a column that does not have a numeric dtype."""
    if decimal:
        ambiguous_separators = ""
    elif column.attrs.get("separator") == ";":
        # In a semicolon-separated file, a point may be a thousands separator.
        ambiguous_separators = "[.,]"
    else:
        ambiguous_separators = ","

    if decimal != "," and "." not in ambiguous_separators:
        values = try_cast_numbers(column)
        if values is not None:
            return values

    if isinstance(column.dtype, pd.StringDtype):
        is_parsed = column.isna()
    else:  # A spreadsheet column mixes numbers with strings.
        is_parsed = column.astype(object).map(pd.api.types.is_number)
    text = drop_missing_values(column[~is_parsed])
    values = _parse_strings(text, decimal or ".", ambiguous_separators, unit, strict)
    return column[is_parsed].astype("float64").reindex(column.index).fillna(values)


def _parse_strings(
    text: pd.Series, decimal: DecimalSeparator, ambiguous_separators: str, unit: str, strict: bool
) -> pd.Series:
    """Parse strings of which none is missing.

    `ambiguous_separators` is a pattern of the characters that could be either a decimal or a
    thousands separator, or "" if there are none.
    """
    stripped = _strip_formatting(text, unit)
    if ambiguous_separators:
        has_separator = stripped.str.contains(ambiguous_separators)
        is_ambiguous = stripped.str.fullmatch(_AMBIGUOUS_NUMBER) & has_separator
    else:
        is_ambiguous = stripped.isna()
    if strict and is_ambiguous.any():
        raise_invalid_value(text, is_ambiguous, _AMBIGUOUS_SEPARATOR)

    is_valid = stripped.str.fullmatch(_PATTERNS[decimal]) & ~is_ambiguous
    thousands_separator = "." if decimal == "," else ","
    literals = stripped.where(is_valid).str.replace(thousands_separator, "").str.replace(",", ".")
    values = literals.astype("float64").fillna(_parse_clock_times(stripped))
    if values.isna().any():
        is_zero = stripped.str.fullmatch(r"0+([.,]0+)+")  # With either separator.
        values = values.mask(is_zero, 0)
        values = values.fillna(_convert_durations(text[values.isna()], unit))
        lowercase = text.str.lower()
        if lowercase.isin(list(_BOOLEANS)).all():
            values = lowercase.map(_BOOLEANS).astype("float64")
    if strict and values.isna().any():
        raise_invalid_value(text, values.isna(), _INVALID_NUMBER)
    return values / np.where(text.str.contains("%"), 100, 1)


def _convert_durations(text: pd.Series, unit: str) -> pd.Series:
    """Return the durations in `text`, in `unit` or else hours. `45m` needs a time `unit`."""
    unit_length = get_unit_length(unit)
    if unit_length is None and unit not in ("", "%"):
        return pd.Series(np.nan, text.index)
    is_duration = match_compound_durations(text)
    if unit_length is not None:
        is_duration |= text.index.isin(extract_single_units(text).index)
    return parse_durations(text[is_duration]) / (unit_length or _HOUR)


def _parse_clock_times(text: pd.Series) -> pd.Series:
    """Return the times such as 7:45 PM among `text`, in hours since midnight."""
    times = text[text.str.fullmatch(_CLOCK)].str.lower()
    # The fields are the hours, minutes and seconds.
    fields = times.str.extract(r"(\d+).(\d\d)\W?(\d\d)?").astype(float).fillna(0)
    has_am_or_pm = times.str.endswith("m")
    pm_offsets = np.where(times.str.endswith("pm"), 12, 0)
    hours = np.where(has_am_or_pm, fields[0] % 12 + pm_offsets, fields[0])
    return hours + fields[1] / 60 + fields[2] / 3600


def _strip_formatting(text: pd.Series, unit: str = "") -> pd.Series:
    """Remove currencies, `unit`, and digit-group spaces or apostrophes. (5) and −5 become -5."""
    if not text.str.contains("[^0-9.,eE+-]").any():  # Fast path for the common case.
        return text
    text = text.str.replace(_CURRENCY, "", regex=True)
    text = text.str.replace(_SPACE + "+", " ", regex=True)
    text = text.str.replace(r"^ ?[(−-] ?(.*?) ?\)?$", r"-\1", regex=True).str.strip()
    text = text.str.replace(rf"(?: |{_APOSTROPHE})(\d\d\d)\b", r"\1", regex=True)
    if unit:
        text = text.str.removesuffix(unit)
    return text.str.strip()
