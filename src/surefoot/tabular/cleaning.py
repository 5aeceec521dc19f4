"""Detects and reports a training table's outliers and missing-value sentinels, such as -999.

An outlier is isolated if its value occurs once, and repeated otherwise. A missing-value marker is
any string that is read as missing: a sentinel, or a word such as "not recorded".
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from surefoot.tabular.formatting import format_number
from surefoot.tabular.na_values import find_na_words, mask_na_values
from surefoot.tabular.outliers import MAX_ISOLATED_FRACTION, find_outliers, is_conventional_sentinel
from surefoot.tabular.parsing.values import convert_to_text
from surefoot.tabular.readers.table_files import normalize_column_name

MAX_LISTED_ROWS = 3
MAX_WARNINGS = 10
KEEP_HINT = "Set dataset.keep_outliers=true if such values are real."


@dataclass
class Cleaner:
    """Infers missing-value markers from the training table, and collects warnings about them.

    Attributes:
        user_na_values: The markers in the config key `dataset.na_values`, for every column.
        keep_outliers: If true, no outlier is masked or reported (`dataset.keep_outliers`).
        inferred_na_values: The inferred missing-value markers, by normalized column name.
        warnings: A message for each column that was modified or has outliers.
    """

    user_na_values: Sequence[str] = ()
    keep_outliers: bool = False
    inferred_na_values: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def get_na_values(self, name: str) -> list[str]:
        """List the missing-value markers of a column.

        Args:
            name: The column name.

        Returns:
            The user's markers, followed by the inferred ones.
        """
        inferred = self.inferred_na_values.get(normalize_column_name(name), [])
        return [*self.user_na_values, *inferred]

    def mask_table(self, frame: pd.DataFrame, exempt: Container[str] = ()) -> pd.DataFrame:
        """Replace each column's missing-value markers with NA.

        Args:
            frame: The unparsed table. It is not modified.
            exempt: The names of the columns to leave unchanged.

        Returns:
            The masked table.
        """
        masked = frame.copy(deep=False)
        for name in frame:
            na_values = self.get_na_values(name)
            if na_values and name not in exempt:
                masked[name] = mask_na_values(frame[name], na_values)
        return masked

    def learn_na_words(self, column: pd.Series) -> None:
        """Record the words that repeat in a numeric or date column as missing-value markers.

        Args:
            column: The unparsed values.
        """
        words = find_na_words(mask_na_values(column, self.user_na_values))
        if not words:
            return
        self.inferred_na_values[normalize_column_name(column.name)] = words
        row_count = (mask_na_values(column, words).isna() & column.notna()).sum()
        listed_words = " and ".join(map(repr, words))
        self.warnings.append(
            f"Column {column.name!r}: {listed_words} is read as a missing value "
            f"in {row_count:,} rows, since the other values are numbers or dates."
        )

    def clean_feature(self, values: pd.Series, column: pd.Series) -> pd.Series:
        """Mask a numeric feature's repeated outliers as sentinels, and report isolated ones.

        Args:
            values: The parsed floats.
            column: The unparsed values of the same rows.

        Returns:
            `values`, with NaN in place of the sentinels.
        """
        if self.keep_outliers:
            return values
        outliers = find_outliers(values.to_numpy())
        if outliers.isolated.any():
            self._warn_of_isolated_outliers(
                values[outliers.isolated], "It is clipped for training."
            )
        if outliers.repeated.any():
            self._learn_sentinels(values[outliers.repeated], column[outliers.repeated])
        return values.mask(outliers.repeated)

    def clean_target(self, values: pd.Series, column: pd.Series) -> pd.Series:
        """Mask and report the regression targets that are likely errors or sentinels.

        Zero is always kept. Repeated outliers in more than `MAX_ISOLATED_FRACTION` of the rows are
        only reported, unless they look like a sentinel, as -1 and 999 do.

        Args:
            values: The parsed floats.
            column: The unparsed values of the same rows.

        Returns:
            `values`, with NaN in place of the masked outliers.
        """
        if self.keep_outliers:
            return values
        outliers = find_outliers(values.to_numpy())
        is_isolated = outliers.isolated & (values != 0)
        if is_isolated.any():
            self._warn_of_isolated_outliers(values[is_isolated], "Each such row is excluded.")
        is_sentinel = outliers.repeated & (values != 0)
        if not is_sentinel.any():
            return values.mask(is_isolated)
        sentinels = values[is_sentinel]
        if is_sentinel.mean() <= MAX_ISOLATED_FRACTION or is_conventional_sentinel(
            sentinels.iloc[0]
        ):
            self._learn_sentinels(sentinels, column[is_sentinel])
            return values.mask(is_isolated | is_sentinel)
        self.warnings.append(
            f"{_describe_sentinels(sentinels)} If it denotes a missing value, add it to "
            "dataset.na_values."
        )
        return values.mask(is_isolated)

    def list_warnings(self) -> list[str]:
        """Return the last `MAX_WARNINGS` warnings, followed by a count of any omitted ones."""
        if len(self.warnings) <= MAX_WARNINGS:
            return self.warnings
        omitted_count = len(self.warnings) - MAX_WARNINGS
        summary = f"{omitted_count:,} more columns have outliers or missing-value sentinels."
        return [*self.warnings[-MAX_WARNINGS:], summary]  # The target's warnings are the last.

    def _learn_sentinels(self, sentinels: pd.Series, column: pd.Series) -> None:
        """Record the parsed `sentinels`, and their text in `column`, as missing-value markers."""
        markers = {*convert_to_text(column.drop_duplicates()), *map(str, sentinels.unique())}
        key = normalize_column_name(sentinels.name)
        self.inferred_na_values.setdefault(key, []).extend(sorted(markers))
        self.warnings.append(
            f"{_describe_sentinels(sentinels)} It is likely a sentinel, and is read as a missing "
            f"value. {KEEP_HINT}"
        )

    def _warn_of_isolated_outliers(self, outliers: pd.Series, consequence: str) -> None:
        listed = [f"{format_number(value)} in row {row}" for row, value in outliers.items()]
        text = ", ".join(listed[:MAX_LISTED_ROWS])
        if len(listed) > MAX_LISTED_ROWS:
            text += f" and {len(listed) - MAX_LISTED_ROWS:,} more"
        self.warnings.append(
            f"Column {outliers.name!r} has an outlier far from all other values: {text}. "
            f"{consequence} {KEEP_HINT}"
        )


def _describe_sentinels(sentinels: pd.Series) -> str:
    listed = " or ".join(map(format_number, np.unique(sentinels)[:MAX_LISTED_ROWS]))
    return (
        f"Column {sentinels.name!r} has {listed} in {len(sentinels):,} rows, far from all other "
        f"values (first in row {sentinels.index[0]})."
    )
