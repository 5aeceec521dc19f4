"""The locale conventions of a table: its decimal separator and its date order."""

from dataclasses import dataclass

import pandas as pd

from surefoot.tabular.parsing.dates import infer_day_first
from surefoot.tabular.parsing.numbers import (
    DecimalSeparator,
    infer_decimal_separator,
    try_cast_numbers,
)

MAX_SAMPLE_SIZE = 5000  # Distinct values per column from which the conventions are inferred.


@dataclass(frozen=True)
class ParsingConventions:
    """How a table formats its numbers and dates. A field is None if it is undetermined.

    Attributes:
        decimal: The decimal separator.
        day_first: Whether the day precedes the month in dates such as 01/02/2024.
    """

    decimal: DecimalSeparator | None = None
    day_first: bool | None = None

    def merge_defaults(self, other: "ParsingConventions") -> "ParsingConventions":
        """Fill the undetermined fields from other conventions.

        Args:
            other: The conventions with lower precedence.

        Returns:
            The merged conventions.
        """
        day_first = other.day_first if self.day_first is None else self.day_first
        return ParsingConventions(self.decimal or other.decimal, day_first)

    def infer_from(self, frame: pd.DataFrame) -> "ParsingConventions":
        """Infer the undetermined fields from a table. One column may disambiguate another.

        Args:
            frame: The unparsed table.

        Returns:
            The merged conventions. A field stays None if the values are ambiguous.
        """
        columns = [column for _, column in frame.items() if column.dtype.kind == "O"]
        if not columns or None not in (self.decimal, self.day_first):
            return self
        castable = {
            column.name: column for column in columns if try_cast_numbers(column) is not None
        }
        samples = [_sample_strings(column) for column in columns if column.name not in castable]
        if castable:  # Columns of float literals all use a decimal point, so they share one sample.
            samples.append(_sample_strings(pd.concat(castable.values(), ignore_index=True)))
        inferred = ParsingConventions(infer_decimal_separator(samples), infer_day_first(samples))
        return self.merge_defaults(inferred)


def _sample_strings(column: pd.Series) -> pd.Series:
    """Return a sample of the distinct values of `column` that are stored as `str`, stripped."""
    distinct = column.drop_duplicates()
    stride = 1 + len(distinct) // MAX_SAMPLE_SIZE
    sample = distinct.iloc[::stride].astype(object)
    is_string = sample.map(type).isin([str])
    return sample[is_string].astype("string").str.strip()
