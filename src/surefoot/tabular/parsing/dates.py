"""Parses dates in common text formats. An ambiguous date raises an error."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from surefoot.tabular.parsing.values import drop_missing_values, raise_invalid_value

_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_ORDINAL_DAY = rf"{_DAY}(?:st|nd|rd|th|\.)?"
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:[ T,]+\d\d?[:.]\d\d.*)?"
# The text before the year: "31/12/" is a numeric prefix, and "31 Dec " is a named one.
_NUMERIC_PREFIX = rf"(?:{_DAY}[-/.]{_MONTH}|{_MONTH}[-/.]{_DAY})[-/.]"
_NAMED_PREFIX = (
    rf"(?:[a-z]+,? )?(?:{_ORDINAL_DAY}[-/ ]?{_MONTH_NAME},?[-/ ]?"
    rf"|{_MONTH_NAME} {_ORDINAL_DAY},?[- ]|{_MONTH_NAME}-)"
)
_BEFORE_YEAR = rf"(?:{_NUMERIC_PREFIX}|{_NAMED_PREFIX})"
_DATE = (
    rf"(?i)(?:(?:[a-z]+day,? )?\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_BEFORE_YEAR}(?:\d\d|\d{{4}})"
    rf"|\d{{4}}[-/](?:0[1-9]|1[0-2])|(?:{_MONTH_NAME},?[- ]|{_MONTH}/)\d{{4}}){_TIME}"
)
_SHORT_YEAR = rf"(?i)^({_BEFORE_YEAR})(\d\d)({_TIME})$"
_TIME_ZONE = r"(?i):\d\d(?:\.\d+)? ?(?:[ap]m )?(?:z|utc|gmt|[+-]\d\d)"
# Databases store a missing date as the year 0, 1 or 9999.
_SENTINEL_DATE = r"(?:000[01]|9999)[-/.]|.*[-/.](?:0001|9999)(?: |$)"
_AMBIGUOUS_ORDER = "has an ambiguous day and month order. Set dataset.day_first or --day-first"
_INCONSISTENT_ORDER = "has a different day and month order than the other dates"
_INVALID_DATE = "is not a date in a supported format. Write it as 2024-12-31"

_MONTH_COUNT = 12
_MIN_CENTURY_GAP = 10  # Years. A smaller gap between two-digit years is not a century boundary.
_MAX_YEARS_AHEAD = 60  # A two-digit year is never read as further in the future.


def match_dates(text: pd.Series) -> pd.Series:
    """Detect the strings that have a date format.

    Args:
        text: Stripped strings, none missing.

    Returns:
        A boolean mask with the index of `text`.
    """
    return text.str.fullmatch(_DATE).astype(bool)


def infer_day_first(columns: Sequence[pd.Series]) -> bool | None:
    """Infer the date order by which field exceeds 12 more often. In a tie, dots mean day first.

    Args:
        columns: The strings of at least one column. Only columns of mostly dates are used.

    Returns:
        Whether the day precedes the month, or None if the dates do not determine it.
    """
    date_columns = [text for text in columns if match_dates(text).sum() > len(text) / 2]
    if not date_columns:
        date_columns = [columns[0][:0]]  # `pd.concat` rejects an empty list.
    first, separator, second = _split_numeric_dates(pd.concat(date_columns, ignore_index=True))
    day_first_count = (first > _MONTH_COUNT).sum()
    month_first_count = (second > _MONTH_COUNT).sum()
    if day_first_count == month_first_count and not (separator == ".").any():
        return None
    return bool(day_first_count >= month_first_count)


def has_time_zone(column: pd.Series) -> pd.Series:
    """Detect the dates that specify a time zone.

    Args:
        column: Timestamps or date strings.

    Returns:
        A boolean mask, indexed by the rows that are not missing.
    """
    if column.dtype.kind == "M":
        return pd.Series(column.dt.tz is not None, column.dropna().index)
    return drop_missing_values(column).str.contains(_TIME_ZONE).astype(bool)


def parse_dates(
    column: pd.Series, day_first: bool | None, last_year: int | None = None, strict: bool = True
) -> pd.Series:
    """Parse a column of dates.

    Args:
        column: Timestamps or date strings.
        day_first: Whether the day precedes the month, or None if that is undetermined.
        last_year: A two-digit year is in the 100 years that end with this one. None infers it.
        strict: If false, an invalid date is returned as NaT.

    Returns:
        UTC timestamps with the index of `column`, and NaT for missing values.

    Raises:
        SurefootError: If `strict` is true and a date is invalid or ambiguous.
    """
    if column.dtype.kind == "M":
        is_valid = column.dt.year.between(2, 9998)  # Excludes the years of `_SENTINEL_DATE`.
        return pd.to_datetime(column, utc=True).where(is_valid)
    distinct = column.drop_duplicates().dropna()
    text = drop_missing_values(distinct)
    text = text[~text.str.match(_SENTINEL_DATE)]
    dates = _parse_strings(text, day_first, last_year, strict)
    dates_by_value = dates.set_axis(distinct[dates.index])
    return dates_by_value.reindex(column).set_axis(column.index)


def _parse_strings(
    text: pd.Series, day_first: bool | None, last_year: int | None, strict: bool
) -> pd.Series:
    """Parse strings of which none is missing. The parameters are those of `parse_dates`."""
    first, _, second = _split_numeric_dates(text)
    if strict:
        if day_first is None and (first != second).any():
            raise_invalid_value(text, first != second, _AMBIGUOUS_ORDER)
        months = second if day_first else first
        if (months > _MONTH_COUNT).any():
            raise_invalid_value(text, months > _MONTH_COUNT, _INCONSISTENT_ORDER)

    is_date = match_dates(text) | text.str.fullmatch(r"\d{8}")
    expanded = _expand_two_digit_years(text[is_date], last_year)
    # pandas' `dayfirst` would also swap the day and month of 2020-01-02, so it is applied only to
    # the dates such as 01/02/2020.
    numeric_dates = _convert_to_timestamps(expanded[first.index], bool(day_first))
    other_dates = _convert_to_timestamps(expanded.drop(first.index), day_first=False)
    dates = pd.concat([numeric_dates, other_dates]).reindex(text.index)
    if strict and dates.isna().any():
        raise_invalid_value(text, dates.isna(), _INVALID_DATE)
    return dates


def _convert_to_timestamps(text: pd.Series, day_first: bool) -> pd.Series:
    """Return UTC timestamps, and NaT for invalid strings. The time 13.45 is read as 13:45."""
    text = _normalize_offsets(text)
    text = text.str.replace(r"( \d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3", regex=True)
    text = text.str.replace(r"( \d\d?)\.(\d\d)$", r"\1:\2", regex=True)
    return pd.to_datetime(text, errors="coerce", dayfirst=day_first, utc=True, format="mixed")


def _normalize_offsets(text: pd.Series) -> pd.Series:
    """Rewrite "GMT+0200 (zone name)" as "+0200". dateutil would invert its sign, as POSIX does."""
    text = text.str.replace("−", "-")
    text = text.str.replace(r"(?i) ?(?:GMT|UTC?) ?([+-]) ?(\d)", r" \1\2", regex=True)
    return text.str.replace(r"( [+-][\d:]+) \(.*\)$", r"\1", regex=True)


def _split_numeric_dates(text: pd.Series) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Return the first number, separator and second number of the dates such as 01/02/2024."""
    numeric = text[text.str.fullmatch(rf"{_NUMERIC_PREFIX}(?:\d\d|\d{{4}}){_TIME}")]
    fields = numeric.str.extract(r"(\d+)(.)(\d+)")
    return fields[0].astype(int), fields[1], fields[2].astype(int)


def _expand_two_digit_years(text: pd.Series, last_year: int | None) -> pd.Series:
    """Replace each two-digit year with the matching one of the 100 years up to `last_year`."""
    fields = text[text.str.match(_SHORT_YEAR)].str.extract(_SHORT_YEAR)  # Prefix, year and time.
    if fields.empty:
        return text
    short_years = fields[1].astype(int)
    last_year = last_year or _infer_last_year(np.unique(short_years))
    years = last_year - (last_year - short_years) % 100
    expanded = fields[0] + years.astype(str) + fields[2]
    return expanded.combine_first(text)


def _infer_last_year(short_years: np.ndarray) -> int:
    """Return the last year of the 100-year window in which to place sorted two-digit years.

    The window ends in their widest gap, which keeps them contiguous, and at most
    `_MAX_YEARS_AHEAD` years from now. Without a wide gap, it ends in the current year.
    """
    current_year = pd.Timestamp.now().year
    gaps = np.diff(short_years, append=short_years[0] + 100)
    if gaps.max() < _MIN_CENTURY_GAP:
        return current_year
    gap_center = short_years[gaps.argmax()] + gaps.max() // 2
    max_year = current_year + _MAX_YEARS_AHEAD
    return int(max_year - (max_year - gap_center) % 100)
