"""Reads a table file, parses its target column, and keeps the rows that have a target."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from surefoot.errors import SurefootError
from surefoot.tabular.dense_encoders import check_time_zone
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.dates import has_time_zone, parse_dates
from surefoot.tabular.parsing.numbers import infer_unit, parse_numbers
from surefoot.tabular.parsing.values import (
    convert_to_text,
    drop_missing_values,
    raise_invalid_value,
)
from surefoot.tabular.readers.table_files import find_column, read_table_chunks
from surefoot.tabular.targets import infer_task, parse_labels

MAX_ROWS = 2_000_000
_MAX_FOOTNOTE_ROWS = 10
_TOTALS_SEARCH_ROWS = 3  # This many last rows, and the first row, are checked for column totals.
_MIN_SUMMAND_COUNT = 10  # With fewer nonzero values, a row may equal the others' sum by chance.
_MAX_LISTED_COLUMNS = 60


@dataclass(frozen=True)
class LabeledTable:
    """The rows of one table that have a target. Its methods' errors start with the file name.

    Attributes:
        file_name: The name of the source, for messages.
        frame: The unparsed values, indexed by 1-based row number in the file.
        labels: The targets: strings for classification, floats for regression.
        task: "classification" or "regression".
        conventions: The table's decimal separator and date order.
        row_indices: The 0-based index of each row among all data rows, including the dropped ones.
        skipped_count: The number of rows that were dropped as footnotes or for having no target.
    """

    file_name: str
    frame: pd.DataFrame
    labels: pd.Series
    task: str
    conventions: ParsingConventions
    row_indices: np.ndarray
    skipped_count: int

    @classmethod
    def from_frame(
        cls,
        file_name: str,
        frame: pd.DataFrame,
        target: str,
        task: str | None,
        user_conventions: ParsingConventions,
        default_conventions: ParsingConventions,
    ) -> Self:
        """Parse the target column, and drop the footnotes and the rows with no target.

        Args:
            file_name: The name of the source, for messages.
            frame: The unparsed table.
            target: The name of the target column.
            task: "classification" or "regression", or None to infer it.
            user_conventions: The decimal separator and date order that the user set, if any. They
                take precedence over those inferred from `frame`.
            default_conventions: The fallback for those that are neither set nor inferable.

        Returns:
            The labeled rows.

        Raises:
            SurefootError: If the target column is absent or contains an invalid value.
        """
        conventions = user_conventions.infer_from(frame).merge_defaults(default_conventions)
        with _prefix_errors(file_name):
            column = _require_column(frame, target)
            features = frame.drop(columns=column.name)
            task = task or infer_task(column, features, conventions)
            if task == "regression":
                values = parse_numbers(column, conventions.decimal, infer_unit(column))
                labels = pd.Series(values, frame.index, name=column.name)
            else:
                labels = parse_labels(column, features)
        is_labeled = labels.notna().to_numpy() & ~_find_footnotes(frame)
        return cls(
            file_name,
            frame[is_labeled],
            labels[is_labeled],
            task,
            conventions,
            row_indices=np.flatnonzero(is_labeled),
            skipped_count=int((~is_labeled).sum()),
        )

    def resolve_column_name(self, name: str) -> str:
        """Find the exact name of a column.

        Args:
            name: The column name, with any case, spacing or underscores.

        Returns:
            The name as it appears in `frame`.

        Raises:
            SurefootError: If no column matches.
        """
        with _prefix_errors(self.file_name):
            return str(_require_column(self.frame, name).name)

    def infer_units(self, column_types: Mapping[str, str]) -> dict[str, str]:
        """Infer the unit of each numeric column, such as "kg" or "%".

        Args:
            column_types: The type of each column, by exact name.

        Returns:
            The unit, or "", of each column of type "number".

        Raises:
            SurefootError: If a column mixes units.
        """
        with _prefix_errors(self.file_name):
            return {
                name: infer_unit(self.frame[name])
                for name, column_type in column_types.items()
                if column_type == "number"
            }

    def parse(
        self, column_types: Mapping[str, str], units: Mapping[str, str], training: "LabeledTable"
    ) -> pd.DataFrame:
        """Parse the feature columns.

        Args:
            column_types: The type of each column to parse, by name. Any type other than "number"
                and "date" is read as text.
            units: The unit of each numeric column, by name.
            training: The training table, which determines whether dates have a time zone.

        Returns:
            The columns as floats, timestamps or strings.

        Raises:
            SurefootError: If a column is absent, a value is invalid, or a row contains totals.
        """
        columns: dict[str, np.ndarray | pd.Series] = {}
        with _prefix_errors(self.file_name):
            for name, column_type in column_types.items():
                column = _require_column(self.frame, name)
                if column_type == "number":
                    columns[name] = parse_numbers(column, self.conventions.decimal, units[name])
                elif column_type == "date":
                    columns[name] = self._parse_date_column(column, training.frame[name])
                else:
                    columns[name] = convert_to_text(column).fillna("")
            values = pd.DataFrame(columns, self.frame.index)
            _reject_totals_row(pd.concat([values, self.labels], axis=1).select_dtypes("float"))
        return values

    def parse_weights(self, name: str) -> np.ndarray:
        """Parse a column of sample weights.

        Args:
            name: The name of the weight column.

        Returns:
            Non-negative floats [row_count].

        Raises:
            SurefootError: If the column is absent, or a weight is missing, invalid or negative.
        """
        with _prefix_errors(self.file_name):
            column = _require_column(self.frame, name)
            weights = parse_numbers(column, self.conventions.decimal, infer_unit(column))
            is_invalid = pd.Series(~(weights >= 0), column.index)  # Includes NaN.
            if is_invalid.any():
                problem = "is not a valid weight. Each row needs a number of at least 0"
                raise_invalid_value(column, is_invalid, problem)
        return weights

    def drop_zero_weight_rows(self, name: str) -> Self:
        """Remove the rows with a sample weight of 0.

        Args:
            name: The name of the weight column.

        Returns:
            A table of the remaining rows.
        """
        return self.select_rows(self.parse_weights(name) > 0)

    def select_rows(self, mask: np.ndarray) -> Self:
        """Select a subset of the rows.

        Args:
            mask: Booleans [row_count], true for the rows to keep.

        Returns:
            A table of the selected rows.
        """
        return replace(
            self,
            frame=self.frame[mask],
            labels=self.labels[mask],
            row_indices=self.row_indices[mask],
        )

    def extract_id_columns(self, names: list[str]) -> pd.DataFrame:
        """Extract identifier columns, such as a customer id, as text.

        Args:
            names: The column names. They may be absent, since a test file need not have them.

        Returns:
            One string column per name. An absent column contains only NA.
        """
        texts = {}
        for name in names:
            column = find_column(self.frame, name)
            if column is not None:
                texts[name] = drop_missing_values(column)
        return pd.DataFrame(texts, index=self.frame.index, columns=names, dtype="string")

    def get_row_ids(self, id_column: str | None) -> np.ndarray:
        """Get the identifier of each row.

        Args:
            id_column: The name of the id column, or None.

        Returns:
            That column as integers or strings, or `row_indices` if the column is absent.
        """
        ids = find_column(self.frame, id_column)
        if ids is None:
            return self.row_indices
        return ids.to_numpy() if ids.dtype.kind in "iu" else ids.astype(str).fillna("").to_numpy()

    def _parse_date_column(self, column: pd.Series, training_column: pd.Series) -> pd.Series:
        """Return timestamps rounded to seconds. They have a zone if most training values do."""
        dates = parse_dates(column, self.conventions.day_first).dt.round("s").dt.as_unit("s")
        expects_time_zone = has_time_zone(training_column.drop_duplicates()).mean() > 0.5
        check_time_zone(column[dates.notna()], expects_time_zone)
        return dates if expects_time_zone else dates.dt.tz_localize(None)


def read_table(path: Path, sheet: str | None) -> pd.DataFrame:
    """Read an entire table file into memory.

    Args:
        path: The file.
        sheet: The worksheet name, if the file is a workbook with several sheets.

    Returns:
        The unparsed values, indexed by row number.

    Raises:
        SurefootError: If the file is unreadable, has no rows, or has more than `MAX_ROWS`.
    """
    chunks = []
    row_count = 0
    for chunk in read_table_chunks(path, sheet):
        chunks.append(chunk)
        row_count += len(chunk)
        if row_count > MAX_ROWS:
            raise SurefootError(
                f"{path.name} exceeds the limit of {MAX_ROWS:,} rows. Train on a sample."
            )
    if not row_count:
        raise SurefootError(f"{path.name} has a header but no rows.")
    # `pd.concat` drops the categorical dtype if the chunks have different categories.
    categorical_dtypes = dict.fromkeys(chunks[0].select_dtypes("category"), "category")
    return pd.concat(chunks).astype(categorical_dtypes)


def _find_footnotes(frame: pd.DataFrame) -> np.ndarray:
    """Return a mask of the trailing rows that have a value only in the first column.

    If that column is the target, their text would otherwise become a class.
    """
    tail = frame.tail(_MAX_FOOTNOTE_ROWS).iloc[:, 1:].to_numpy(object)
    texts = convert_to_text(pd.Series(tail.ravel(), dtype=object))
    is_empty_row = texts.isna().to_numpy().reshape(tail.shape).all(axis=1)
    footnote_count = np.cumprod(is_empty_row[::-1]).sum() if tail.size else 0
    return np.arange(len(frame)) >= len(frame) - footnote_count


def _reject_totals_row(numbers: pd.DataFrame) -> None:
    """Reject a spreadsheet's leading or trailing row of sums, which would be an extreme outlier."""
    values = np.nan_to_num(numbers.to_numpy())
    row_count = len(numbers)
    trailing_indices = range(max(row_count - _TOTALS_SEARCH_ROWS, 1), row_count)
    for index in [*trailing_indices, 0]:
        row = values[index]
        summands = values[:index] if index else values[1:]
        # If the summands include subtotals, their sum is twice the total.
        equals_sum = np.isclose([row, 2 * row], summands.sum(axis=0), rtol=1e-4, atol=0).any(axis=0)
        is_largest = np.abs(row) > np.abs(summands).max(axis=0, initial=0)
        has_enough_summands = (summands != 0).sum(axis=0) >= _MIN_SUMMAND_COUNT
        is_total = equals_sum & is_largest & has_enough_summands
        if is_total.any():
            raise SurefootError(
                f"Row {numbers.index[index]} contains totals: its "
                f"{numbers.columns[is_total.argmax()]!r} is the sum of the other rows. Delete it."
            )


def _require_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return the column that matches `name`, or raise an error that lists the columns."""
    column = find_column(frame, name)
    if column is None:
        available_names = ", ".join(frame.columns[:_MAX_LISTED_COLUMNS])
        raise SurefootError(f"There is no column {name!r}. Choose from: {available_names}.")
    return column


@contextmanager
def _prefix_errors(file_name: str) -> Iterator[None]:
    """Prepend `file_name` to the message of any `SurefootError`."""
    try:
        yield
    except SurefootError as error:
        raise SurefootError(f"{file_name}: {error}") from None
