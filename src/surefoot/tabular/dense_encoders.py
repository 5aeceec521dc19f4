"""Encoders that convert a numeric, date or categorical column to dense features.

Each encoder is fitted on the training rows and has these methods:

- `encode` returns the features [row_count, width] and an input warning for each row. The warning
  states why the value is out of distribution, and is "" otherwise.
- `encode_primitives` is a fast path of `encode` for a few records (rows passed as dicts).
- `decode` converts the features back to one number per row, and `format_value` formats that number.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from surefoot.tabular.categories import (
    PANDAS_NA,
    factorize_strings,
    fold_case,
    match_categories,
    merge_category_variants,
)
from surefoot.tabular.formatting import format_date, format_number
from surefoot.tabular.outliers import find_outliers
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.dates import has_time_zone, parse_dates
from surefoot.tabular.parsing.numbers import parse_numbers
from surefoot.tabular.parsing.primitives import (
    parse_primitive_category,
    parse_primitive_date,
    parse_primitive_number,
)
from surefoot.tabular.parsing.values import raise_invalid_value

MAX_ONE_HOT_WIDTH = 100  # A column's rarer categories are pooled in the last feature.
# A value gets a warning if it is outside the training range by more than this fraction of its size.
RANGE_TOLERANCE = 0.5
PERIOD_DAYS = (1, 7, 365.2425)  # The daily, weekly and yearly cycles.
_NORMAL_IQR = 1.35  # The interquartile range of a standard normal distribution.
_MAX_DISPLAYED_LENGTH = 40  # Characters of a category in a message.

EncodedColumn = tuple[np.ndarray, np.ndarray]  # The features and the input warnings.


@dataclass(frozen=True)
class NumberEncoder:
    """Encodes a numeric column as a robustly scaled value and an optional missing indicator.

    Attributes:
        name: The column name.
        low: The training minimum, excluding isolated outliers (extreme values that occur once).
        high: The training maximum, excluding isolated outliers.
        median: The training median, which is imputed for missing values.
        scale: A robust standard deviation, or None to leave the values unscaled.
        has_missing_indicator: Whether a second feature flags missing values.
        unit: The suffix that a number may have, such as "kg" or "%".
        latest: If the column tracks time, as a year does, its training maximum, to which greater
            values are clamped. Otherwise None.
        clamp_limit: Values above it are implausible, so they are not clamped and get a warning.
        clips_outliers: Whether values are clipped to the training range, widened by
            `RANGE_TOLERANCE`. It is set if the training rows had isolated outliers.
        kind: The encoder type.
    """

    name: str
    low: float
    high: float
    median: float
    scale: float | None
    has_missing_indicator: bool
    unit: str
    latest: float | None
    clamp_limit: float | None
    clips_outliers: bool
    kind: Literal["number"] = "number"

    @classmethod
    def fit(cls, name: str, values: np.ndarray, rescale: bool = True, unit: str = "") -> Self:
        """Fit the encoder on the training rows.

        Args:
            name: The column name.
            values: Floats [row_count], with NaN for missing values.
            rescale: Whether to scale the values and to detect outliers.
            unit: The suffix of the column's numbers, such as "kg", or "".

        Returns:
            The fitted encoder.
        """
        is_outlier = find_outliers(values).isolated if rescale else np.zeros(len(values), bool)
        regular = values[~is_outlier & ~np.isnan(values)]
        quantiles = np.quantile(regular, [0, 0.02, 0.25, 0.5, 0.75, 0.98, 1]).tolist()
        low, lower_tail, lower_quartile, median, upper_quartile, upper_tail, high = quantiles
        scale = float(regular.std())
        # The scale is based on the interquartile range, but is at least a quarter of the std.
        if upper_quartile > lower_quartile:  # The quartiles coincide where most values are equal.
            scale = max((upper_quartile - lower_quartile) / _NORMAL_IQR, scale / 4)
        if upper_tail > lower_tail:  # Extreme values must not compress the others.
            scale = min(scale, upper_tail - lower_tail)
        scale = scale or 1.0
        # 9% unambiguously means 0.09 only if all training values are in [-1, 1].
        default_unit = "%" if max(-low, high) <= 1 else ""
        return cls(
            name,
            low,
            high,
            median,
            scale=scale if rescale else None,
            has_missing_indicator=bool(np.isnan(values).any()),
            unit=unit or default_unit,
            latest=None,
            clamp_limit=None,
            clips_outliers=bool(is_outlier.any()),
        )

    @property
    def width(self) -> int:
        """The number of features."""
        return 2 if self.has_missing_indicator else 1

    def parse(
        self, column: pd.Series, conventions: ParsingConventions, strict: bool = True
    ) -> np.ndarray:
        """Parse a column in this encoder's unit.

        Args:
            column: The unparsed values.
            conventions: Specifies the decimal separator.
            strict: Whether an invalid value raises `SurefootError` instead of becoming NaN.

        Returns:
            Floats [row_count], with NaN for missing values.
        """
        return parse_numbers(column, conventions.decimal, self.unit, strict)

    def encode(self, column: pd.Series, conventions: ParsingConventions) -> EncodedColumn:
        """Parse and encode a column.

        Args:
            column: The unparsed values.
            conventions: Specifies the decimal separator.

        Returns:
            The features [row_count, width] and the input warnings [row_count].

        Raises:
            SurefootError: If a value is not a valid number.
        """
        return self.encode_values(self.parse(column, conventions))

    def encode_primitives(
        self, values: Sequence[Any], conventions: ParsingConventions
    ) -> EncodedColumn | None:
        """Encode a few Python values without pandas.

        Args:
            values: One value per record.
            conventions: Specifies the decimal separator.

        Returns:
            The result of `encode`, or None if a value requires that method.
        """
        numbers = [parse_primitive_number(value, conventions.decimal) for value in values]
        return None if None in numbers else self.encode_values(np.array(numbers))

    def encode_values(
        self, values: np.ndarray, format_value: Callable[..., str] = format_number
    ) -> EncodedColumn:
        """Encode parsed numbers.

        Args:
            values: Floats [row_count], with NaN for missing values.
            format_value: Formats a number for the warnings.

        Returns:
            The features [row_count, width] and the input warnings [row_count].
        """
        if self.latest is not None:
            limit = math.inf if self.clamp_limit is None else self.clamp_limit
            values = np.where(values > limit, values, np.minimum(values, self.latest))
        tolerance = RANGE_TOLERANCE * (self.high - self.low)
        min_value = self.low - tolerance
        max_value = self.high + tolerance
        is_missing = np.isnan(values)
        is_out_of_range = (values < min_value) | (values > max_value)

        input_warnings = np.full(len(values), "", object)
        if is_out_of_range.any():
            training_range = f"{format_value(self.low)} to {format_value(self.high)}"
            input_warnings[is_out_of_range] = [
                f"{self.name} is far outside its training range: {format_value(value)} "
                f"(training: {training_range})"
                for value in values[is_out_of_range]
            ]
        if not self.has_missing_indicator:
            input_warnings[is_missing] = _describe_missing_value(self.name)

        values = np.where(is_missing, self.median, values)
        if self.clips_outliers:
            values = values.clip(min_value, max_value)
        if self.scale:
            # Linear near the median and logarithmic in the tails, so no outlier dominates a layer.
            values = 2 * np.arcsinh((values - self.median) / (2 * self.scale))
        features = [values, is_missing] if self.has_missing_indicator else [values]
        return np.array(features).T, input_warnings

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Invert the scaling.

        Args:
            features: This column's features [row_count, width].

        Returns:
            Floats [row_count], with NaN where the missing indicator is set.
        """
        values = features[:, 0].astype(float)
        if self.scale:
            values = self.median + 2 * self.scale * np.sinh(values / 2)
            # Remove the float32 rounding error, so that a round number is recovered exactly.
            values = values.round(5 - math.floor(math.log10(self.scale)))
        if self.has_missing_indicator:
            values = np.where(features[:, 1] > 0, np.nan, values)
        return values

    def format_value(self, value: float) -> str:
        """Format a decoded value.

        Args:
            value: A number, or NaN.

        Returns:
            The rounded number, or "missing".
        """
        return format_number(value)


@dataclass(frozen=True)
class DateEncoder:
    """Encodes a date column as a trend, and the sine and cosine of each calendar cycle.

    Attributes:
        name: The column name.
        day_encoder: Encodes the trend, in days since 1970.
        periods: The lengths in days of the cycles that the training dates span at least twice.
            A cycle whose phase is constant, such as the daily one without times, is omitted.
        last_year: A two-digit year is in the 100 years that end with this one.
        has_time_zone: Whether values must or must not have a time zone. None allows both.
        has_trend: If false, the trend feature is zero, because a numeric column duplicates it.
        kind: The encoder type.
    """

    name: str
    day_encoder: NumberEncoder
    periods: list[float]
    last_year: int
    has_time_zone: bool | None
    has_trend: bool = True
    kind: Literal["date"] = "date"

    @classmethod
    def fit(cls, name: str, dates: pd.Series) -> Self:
        """Fit the encoder on the training rows.

        Args:
            name: The column name.
            dates: Timestamps, with NaT for missing values.

        Returns:
            The fitted encoder.
        """
        days = _convert_to_days(parse_dates(dates, None))
        day_encoder = NumberEncoder.fit(name, days)
        span = day_encoder.high - day_encoder.low
        present_days = days[~np.isnan(days)]
        periods = [
            period
            for period in PERIOD_DAYS
            if span >= 2 * period and np.ptp(present_days % period) > 0
        ]
        middle_year = (dates.min().year + dates.max().year) // 2
        last_year = middle_year + 50  # Centers the 100-year window on the training dates.
        return cls(name, day_encoder, periods, last_year, has_time_zone=dates.dt.tz is not None)

    @property
    def width(self) -> int:
        """The number of features."""
        return self.day_encoder.width + 2 * len(self.periods)

    def parse(
        self, column: pd.Series, conventions: ParsingConventions, strict: bool = True
    ) -> np.ndarray:
        """Parse a column of dates.

        Args:
            column: The unparsed values.
            conventions: Specifies the order of day and month.
            strict: Whether an invalid date raises `SurefootError` instead of becoming NaN.

        Returns:
            Days since 1970 [row_count], with NaN for missing values.

        Raises:
            SurefootError: If a date contradicts `has_time_zone`.
        """
        days = _convert_to_days(parse_dates(column, conventions.day_first, self.last_year, strict))
        if self.has_time_zone is not None:
            check_time_zone(column[~np.isnan(days)], self.has_time_zone)
        return days

    def encode(self, column: pd.Series, conventions: ParsingConventions) -> EncodedColumn:
        """Parse and encode a column.

        Args:
            column: The unparsed values.
            conventions: Specifies the order of day and month.

        Returns:
            The features [row_count, width] and the input warnings [row_count].

        Raises:
            SurefootError: If a value is not a valid date, or contradicts `has_time_zone`.
        """
        return self._encode_days(self.parse(column, conventions))

    def encode_primitives(
        self, values: Sequence[Any], _: ParsingConventions
    ) -> EncodedColumn | None:
        """Encode a few Python values without pandas.

        Args:
            values: One value per record.

        Returns:
            The result of `encode`, or None if a value requires that method.
        """
        days = [parse_primitive_date(value, self.has_time_zone) for value in values]
        return None if None in days else self._encode_days(np.array(days))

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Recover the dates from the trend feature.

        Args:
            features: This column's features [row_count, width].

        Returns:
            Days since 1970 [row_count], with NaN where the missing indicator is set.
        """
        return self.day_encoder.decode(features)

    def format_value(self, days: float) -> str:
        """Format a decoded value.

        Args:
            days: Days since 1970, or NaN.

        Returns:
            The date as YYYY-MM-DD, or "missing".
        """
        return format_date(days)

    def _encode_days(self, days: np.ndarray) -> EncodedColumn:
        trend, input_warnings = self.day_encoder.encode_values(days, format_date)
        if not self.has_trend:
            trend[:, 0] *= 0
        angles = 2 * np.pi * days[:, None] / self.periods  # [row_count, period_count]
        features = np.column_stack([trend, np.sin(angles), np.cos(angles)])
        return np.nan_to_num(features), input_warnings


@dataclass(frozen=True)
class CategoryEncoder:
    """One-hot encodes a categorical column. An unseen category has all-zero features.

    Attributes:
        name: The column name.
        categories: The training categories, most frequent first. "" is the missing value. A
            category's code is its index in this list.
        is_case_folded: Whether values are lowercased before matching, which is true only in models
            saved in file format 1.
        kind: The encoder type.
    """

    name: str
    categories: list[str]
    is_case_folded: bool
    kind: Literal["category"] = "category"

    @classmethod
    def fit(cls, name: str, column: pd.Series) -> Self:
        """Fit the encoder on the training rows.

        Args:
            name: The column name.
            column: Values of any dtype.

        Returns:
            The fitted encoder.
        """
        text_indices, texts = factorize_strings(column)
        counts = pd.Series(np.bincount(text_indices), texts).groupby(level=0).sum()
        return cls(name, merge_category_variants(counts).index.tolist(), is_case_folded=False)

    @property
    def width(self) -> int:
        """The number of features."""
        return min(len(self.categories), MAX_ONE_HOT_WIDTH)

    def encode(self, column: pd.Series, _: ParsingConventions) -> EncodedColumn:
        """Encode a column.

        Args:
            column: Values of any dtype.

        Returns:
            The features [row_count, width] and the input warnings [row_count].
        """
        codes, input_warnings = self.compute_codes(column)
        return self._encode_one_hot(codes), input_warnings

    def encode_primitives(
        self, values: Sequence[Any], _: ParsingConventions
    ) -> EncodedColumn | None:
        """Encode a few Python values without pandas.

        Args:
            values: One value per record.

        Returns:
            The result of `encode`, or None if a value requires that method.
        """
        result = self.compute_primitive_codes(values)
        if result is None:
            return None
        codes, input_warnings = result
        return self._encode_one_hot(codes), input_warnings

    def decode(self, features: np.ndarray) -> np.ndarray:
        """Recover the category codes.

        Args:
            features: This column's features [row_count, width].

        Returns:
            The index of each row's nonzero feature, or -1 for an unseen category.
        """
        return np.where(features.any(axis=1), features.argmax(axis=1), -1)

    def format_value(self, code: float) -> str:
        """Format a decoded value.

        Args:
            code: The index of a one-hot feature, or -1 for an unseen category.

        Returns:
            The category, or a placeholder for an unseen or pooled one.
        """
        is_pooled = len(self.categories) > MAX_ONE_HOT_WIDTH and code == MAX_ONE_HOT_WIDTH - 1
        return self.get_category_name(-1 if is_pooled else code)

    def get_category_name(self, code: float) -> str:
        """Look up the display name of a category.

        Args:
            code: An index into `categories`, or -1 for a value that has no code.

        Returns:
            The truncated category, "missing", or "a rare or unseen value".
        """
        if code < 0:
            return "a rare or unseen value"
        return self.categories[int(code)][:_MAX_DISPLAYED_LENGTH] or "missing"

    def compute_codes(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Match a column's values to `categories`.

        Args:
            column: Values of any dtype.

        Returns:
            Each row's index into `categories`, or -1 if it is unseen, and the input warnings.
        """
        text_indices, texts = factorize_strings(column)
        codes, input_warnings = self._match_texts(texts)
        return codes[text_indices], input_warnings[text_indices]

    def compute_primitive_codes(
        self, values: Sequence[Any]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Match a few Python values to `categories` without pandas.

        Args:
            values: One value per record.

        Returns:
            The result of `compute_codes`, or None if a value requires that method.
        """
        texts: Any = [parse_primitive_category(value, self._code_by_category) for value in values]
        if None in texts:
            return None
        if "" in texts and self._ambiguous_na_categories:  # Needs `flag_ambiguous_nan`.
            return None
        return self._match_texts(texts)

    def flag_ambiguous_nan(self, column: pd.Series) -> np.ndarray:
        """Warn of NaN values that `pd.read_csv` may have produced from one of several categories.

        For example, it reads both of the categories "NA" and "None" as NaN.

        Args:
            column: A column of a user's DataFrame.

        Returns:
            The input warnings [row_count].
        """
        listed_categories = " or ".join(map(repr, self._ambiguous_na_categories))
        warning = (
            f"{self.name} is NaN, which may have been {listed_categories}: "
            "read the file with keep_default_na=False"
        )
        is_ambiguous = column.isna().to_numpy() & bool(self._ambiguous_na_categories)
        return np.where(is_ambiguous, np.array(warning, object), "")

    @cached_property
    def _code_by_category(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _ambiguous_na_categories(self) -> list[str]:
        """The categories that pandas reads as NaN, if there are several."""
        categories = [category for category in self.categories if category in PANDAS_NA]
        return categories if len(categories) > 1 else []

    def _match_texts(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the code and the input warning of each normalized string."""
        if self.is_case_folded:
            texts = [fold_case(text) for text in texts]
        codes = [self._code_by_category.get(text, -1) for text in texts]
        if -1 in codes and not self.is_case_folded:
            codes = match_categories(texts, self.categories).tolist()
        input_warnings = [
            "" if code >= 0 else self._describe_unseen_category(text)
            for text, code in zip(texts, codes, strict=True)
        ]
        return np.array(codes, int), np.array(input_warnings, object)

    def _describe_unseen_category(self, text: str) -> str:
        if not text:
            return _describe_missing_value(self.name)
        category = text[:_MAX_DISPLAYED_LENGTH]
        return f"{self.name} has the category {category!r}, which was not seen in training"

    def _encode_one_hot(self, codes: np.ndarray) -> np.ndarray:
        pooled_codes = np.minimum(codes, self.width - 1)
        return pooled_codes[:, None] == np.arange(self.width)


DenseEncoder = NumberEncoder | DateEncoder | CategoryEncoder


def check_time_zone(column: pd.Series, expects_time_zone: bool) -> None:
    """Reject a mixture of times with and without a time zone, which are not comparable.

    Args:
        column: Timestamps or date strings.
        expects_time_zone: Whether the training rows have a time zone.

    Raises:
        SurefootError: If a value contradicts `expects_time_zone`.
    """
    is_mismatch = has_time_zone(column.drop_duplicates()) != expects_time_zone
    if not is_mismatch.any():
        return
    if expects_time_zone:
        problem = "has no time zone, unlike the training rows. Add it, as in 12:00+01:00"
    else:
        problem = "has a time zone, unlike the training rows. Convert it to local time"
    raise_invalid_value(column, is_mismatch, problem)


def _describe_missing_value(column_name: str) -> str:
    return f"{column_name} is missing, but had no missing values in training"


def _convert_to_days(dates: pd.Series) -> np.ndarray:
    """Convert UTC timestamps to days since 1970."""
    epoch = pd.Timestamp(0, unit="s", tz="UTC")
    return ((dates - epoch) / np.timedelta64(1, "D")).to_numpy()
