"""Encodes the rows of a table as model features, with the column encoders fitted in training."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from surefoot.errors import SurefootError
from surefoot.io.chunks import InputChunk, join_reasons
from surefoot.tabular.categories import match_labels
from surefoot.tabular.dense_encoders import (
    CategoryEncoder,
    DateEncoder,
    DenseEncoder,
    EncodedColumn,
    NumberEncoder,
)
from surefoot.tabular.input_ambiguity import flag_ambiguous_formats, flag_ambiguous_nans
from surefoot.tabular.input_frames import read_input_frames
from surefoot.tabular.na_values import contains_na_value, mask_na_values
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.parsing.numbers import parse_numbers
from surefoot.tabular.read_options import ReadOptions
from surefoot.tabular.readers.frames import convert_to_pandas
from surefoot.tabular.readers.table_files import find_column, normalize_column_name
from surefoot.tabular.row_hashing import hash_array_rows
from surefoot.tabular.small_batches import extract_small_batch
from surefoot.tabular.sparse_encoders import SparseEncoder

_MAX_LISTED_COLUMNS = 30


@dataclass(frozen=True)
class TablePreprocessor:
    """Reads an input table and encodes its rows. Implements the `Preprocessor` protocol.

    A sparse column (text, or a category with many values) is encoded as a fixed number of slots.
    A slot is one embedding-bag entry: a vocabulary index and its weight.

    The features are a float32 array [row_count, feature_count]. Each row contains the dense
    features, then the vocabulary indices of all slots, then the weights of all slots.

    Attributes:
        dense_encoders: The encoders of the numeric, date and one-hot columns.
        header: The training table's column names without the target. They name the columns of an
            input that is an array.
        target: The name of the target column.
        id_column: The name of the column that identifies the rows, if any.
        conventions: The training table's decimal separator and date order, which apply where an
            input is ambiguous.
        target_unit: The unit of a regression target, such as "kg", or "".
        sparse_encoders: The encoders of the text and high-cardinality columns.
        group_columns: Columns such as a customer id, in which rows with equal values are dependent.
        na_values: The missing-value markers, by column name.
        kind: The preprocessor type.
    """

    dense_encoders: Sequence[DenseEncoder]
    header: Sequence[str]
    target: str
    id_column: str | None = None
    conventions: ParsingConventions = field(default_factory=ParsingConventions)
    target_unit: str = ""
    sparse_encoders: Sequence[SparseEncoder] = ()
    group_columns: Sequence[str] = ()
    na_values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    kind: Literal["table"] = "table"

    @property
    def has_columns(self) -> bool:
        """True, because the inputs are the rows of a table."""
        return True

    @cached_property
    def encoders(self) -> list[DenseEncoder | SparseEncoder]:
        """The dense encoders, followed by the sparse ones."""
        return [*self.dense_encoders, *self.sparse_encoders]

    @cached_property
    def feature_to_column(self) -> np.ndarray:
        """For each feature, the index of its column in `encoders`."""
        indices = np.arange(len(self.encoders))
        dense_count = len(self.dense_encoders)
        widths = [encoder.width for encoder in self.dense_encoders]
        slot_counts = [encoder.slot_count for encoder in self.sparse_encoders]
        dense_indices = indices[:dense_count].repeat(widths)
        sparse_indices = indices[dense_count:].repeat(slot_counts)
        return np.concatenate([dense_indices, sparse_indices, sparse_indices])

    @cached_property
    def time_proxies(self) -> dict[int, NumberEncoder]:
        """The encoders of the columns that track time, such as a year, by index in `encoders`.

        Each clamps future values to the column's training maximum.
        """
        proxies = {}
        for index, encoder in enumerate(self.dense_encoders):
            trend = encoder.day_encoder if isinstance(encoder, DateEncoder) else encoder
            if isinstance(trend, NumberEncoder) and trend.latest is not None:
                proxies[index] = trend
        return proxies

    @property
    def slot_count(self) -> int:
        """The number of embedding-bag entries per row, over all sparse columns."""
        return sum(encoder.slot_count for encoder in self.sparse_encoders)

    @property
    def vocabulary_size(self) -> int:
        """The size of the embedding table including padding, or 0 with no sparse columns."""
        if not self.sparse_encoders:
            return 0
        return 1 + sum(encoder.vocabulary_size for encoder in self.sparse_encoders)

    def read_chunks(
        self, inputs: Any, options: ReadOptions, classes: Sequence[Any] = ()
    ) -> Iterator[InputChunk]:
        """Read and encode the inputs, one chunk at a time.

        Args:
            inputs: A file path, a data frame, a record (one row as a dict), a list of records, or a
                2-D array.
            options: The user's parsing conventions, worksheet name and other read options.
            classes: The model's class labels, to which targets are matched. Empty for regression.

        Yields:
            The encoded rows. Their row ids are the values of `id_column`, or else the DataFrame's
            index, or else the 0-based row indices.

        Raises:
            SurefootError: If the inputs are unreadable, lack a column or contain an invalid value.
        """
        inputs = convert_to_pandas(inputs)
        # The small-batch path infers no conventions: it uses the user's, then those of training.
        default_conventions = options.conventions.merge_defaults(self.conventions)
        chunk = self._try_encode_small_batch(inputs, default_conventions)
        if chunk is not None and not options.with_missing_masks:
            yield chunk
            return

        used_names = {encoder.name for encoder in self.encoders}
        inferred_conventions = options.conventions
        start = 0
        for frame, index in read_input_frames(inputs, options.sheet, self.header, used_names):
            frame = self._mask_na_values(frame)
            inferred_conventions = inferred_conventions.infer_from(frame)
            conventions = inferred_conventions.merge_defaults(self.conventions)
            features, input_warnings = self.encode(frame, conventions)

            single_row_conventions = default_conventions.merge_defaults(inferred_conventions)
            if single_row_conventions != conventions:
                format_warnings = flag_ambiguous_formats(
                    frame, self.dense_encoders, conventions, single_row_conventions
                )
                input_warnings = join_reasons(input_warnings, format_warnings)
            if index is not None:  # Not a file, so it may come from `pd.read_csv`.
                nan_warnings = flag_ambiguous_nans(frame, self.dense_encoders)
                input_warnings = join_reasons(input_warnings, nan_warnings)

            ids = self._get_row_ids(frame, index, start)
            targets = self._parse_targets(frame, classes, conventions, options.strict_targets)
            groups = self._get_group_values(frame)
            missing_masks = {}
            if options.with_missing_masks and any(input_warnings):
                missing_masks = self._compute_missing_masks(frame, conventions)
            yield InputChunk(ids, features, input_warnings, targets, groups, missing_masks)
            start += len(frame)

    def encode(
        self, frame: pd.DataFrame, conventions: ParsingConventions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Parse and encode a DataFrame.

        Args:
            frame: The rows. Columns are matched by normalized name, and extra ones are ignored.
            conventions: The decimal separator and the date order.

        Returns:
            The features [row_count, feature_count] and the input warnings [row_count].

        Raises:
            SurefootError: If a column is absent or contains an invalid value.
        """
        pairs = [(encoder, find_column(frame, encoder.name)) for encoder in self.encoders]
        absent_names = [encoder.name for encoder, column in pairs if column is None]
        if absent_names:
            present_names = frame.columns[:_MAX_LISTED_COLUMNS]
            raise SurefootError(
                f"The input has no column {', '.join(map(repr, absent_names))}. "
                f"It has {', '.join(map(repr, present_names))}."
            )
        encoded_columns = (encoder.encode(column, conventions) for encoder, column in pairs)
        return self._concatenate_columns(encoded_columns, len(frame))

    def encode_parsed(self, values: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Encode rows that are already parsed.

        Args:
            values: The feature columns as floats, timestamps or strings (`ParsedTable.values`).

        Returns:
            The features [row_count, feature_count] and the input warnings [row_count].
        """
        return self.encode(values, ParsingConventions())

    def decode(self, features: ArrayLike) -> list[np.ndarray]:
        """Invert the encoding of each column.

        Args:
            features: The encoded rows [row_count, feature_count].

        Returns:
            One array of values [row_count] for each of `encoders`.
        """
        array = np.asarray(features)
        values = []
        id_offset = 0
        for index, encoder in enumerate(self.encoders):
            column_features = array[:, self.feature_to_column == index]
            if isinstance(encoder, SparseEncoder):
                column_features = column_features - id_offset
                id_offset += encoder.vocabulary_size
            values.append(encoder.decode(column_features))
        return values

    def move_to_latest(self, features: ArrayLike, keep_cycles: bool = True) -> np.ndarray:
        """Set each column that tracks time to its training maximum, as in a future row.

        Args:
            features: The encoded rows [row_count, feature_count]. They are not modified.
            keep_cycles: If false, those columns' other features are zeroed: a date's time-of-day,
                weekly and yearly features, and the missing indicator.

        Returns:
            The updated features.
        """
        result = np.asarray(features).copy()
        for index, trend in self.time_proxies.items():
            trend_index, *other_indices = np.flatnonzero(self.feature_to_column == index).tolist()
            encoder = self.dense_encoders[index]
            if not isinstance(encoder, DateEncoder) or encoder.has_trend:
                latest_features, _ = trend.encode_values(np.array([trend.latest]))
                result[:, trend_index] = latest_features[0, 0].item()
            if not keep_cycles:
                result[:, other_indices] = 0
        return result

    def infer_targets(self, ids: pd.Series, classes: Sequence[Any]) -> np.ndarray | None:
        """Return None. Only image inputs imply their targets, through their directory names.

        Args:
            ids: Unused.
            classes: Unused.
        """
        return None

    def to_hashable_array(self, inputs: ArrayLike) -> np.ndarray:
        """Return the features as a NumPy array, whose rows can be hashed.

        Args:
            inputs: The encoded rows [row_count, feature_count].
        """
        return np.asarray(inputs)

    def to_comparable_values(self, inputs: ArrayLike) -> pd.DataFrame:
        """Decode the features for duplicate detection.

        Args:
            inputs: The encoded rows [row_count, feature_count].

        Returns:
            The decoded columns, with a hash in place of each text.
        """
        features = np.asarray(inputs)
        decoded = self.decode(features)
        values = {}
        for index, encoder in enumerate(self.encoders):
            if encoder.kind == "text":
                values[encoder.name] = hash_array_rows(features[:, self.feature_to_column == index])
            else:
                values[encoder.name] = decoded[index]
        return pd.DataFrame(values)

    def _try_encode_small_batch(
        self, inputs: Any, conventions: ParsingConventions
    ) -> InputChunk | None:
        """Encode a few unlabeled records without pandas, or return None if they need parsing."""
        columns = extract_small_batch(inputs)
        if not columns or normalize_column_name(self.target) in columns:
            return None
        encoded_columns = []
        for encoder in self.encoders:
            values = columns.get(normalize_column_name(encoder.name))
            if values is None:
                return None
            encoded = encoder.encode_primitives(values, conventions)
            if encoded is None or contains_na_value(values, self.na_values.get(encoder.name, ())):
                return None
            encoded_columns.append(encoded)

        row_count = len(next(iter(columns.values())))
        ids = inputs.index.to_numpy() if isinstance(inputs, pd.DataFrame) else np.arange(row_count)
        if self.id_column:
            id_values = columns.get(normalize_column_name(self.id_column))
            if id_values is not None:
                ids = pd.Series(id_values).to_numpy()
        groups = {}
        for name in self.group_columns:
            group_values = columns.get(normalize_column_name(name))
            if group_values is not None:
                groups[name] = group_values
        features, input_warnings = self._concatenate_columns(encoded_columns, row_count)
        return InputChunk(ids, features, input_warnings, None, groups)

    def _concatenate_columns(
        self, encoded_columns: Iterable[EncodedColumn], row_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Combine the results of all `encoders` into one feature array and one warning per row."""
        blocks = []
        input_warnings = np.full(row_count, "", object)
        for column_features, column_warnings in encoded_columns:
            blocks.append(column_features.astype(np.float32))
            if any(column_warnings):
                input_warnings = join_reasons(input_warnings, column_warnings)

        dense_count = len(self.dense_encoders)
        id_blocks = []
        weight_blocks = []
        id_offset = 0  # All columns share one embedding table, each with its own index range.
        for encoder, block in zip(self.sparse_encoders, blocks[dense_count:], strict=True):
            ids = block[:, : encoder.slot_count]
            id_blocks.append(np.where(ids > 0, ids + id_offset, 0))
            weight_blocks.append(block[:, encoder.slot_count :])
            id_offset += encoder.vocabulary_size
        features = np.empty((row_count, len(self.feature_to_column)), np.float32)
        np.concatenate([*blocks[:dense_count], *id_blocks, *weight_blocks], axis=1, out=features)
        return features, input_warnings

    def _mask_na_values(self, frame: pd.DataFrame) -> pd.DataFrame:
        masked = frame.copy(deep=False)
        for name, na_values in self.na_values.items():
            column = find_column(frame, name)
            if column is not None:
                masked[column.name] = mask_na_values(column, na_values)
        return masked

    def _get_row_ids(self, frame: pd.DataFrame, index: np.ndarray | None, start: int) -> np.ndarray:
        """Return the id column, or else `index`, or else consecutive integers from `start`."""
        column = find_column(frame, self.id_column)
        if column is not None:
            return column.to_numpy()
        return np.arange(start, start + len(frame)) if index is None else index

    def _parse_targets(
        self,
        frame: pd.DataFrame,
        classes: Sequence[Any],
        conventions: ParsingConventions,
        strict: bool,
    ) -> np.ndarray | None:
        """Return the labels or regression targets, or None if `frame` has no target column."""
        column = find_column(frame, self.target)
        if column is None:
            return None
        if classes:
            return match_labels(column, classes)
        return parse_numbers(column, conventions.decimal, self.target_unit, strict)

    def _get_group_values(self, frame: pd.DataFrame) -> dict[str, Any]:
        columns = {name: find_column(frame, name) for name in self.group_columns}
        return {name: column.array for name, column in columns.items() if column is not None}

    def _compute_missing_masks(
        self, frame: pd.DataFrame, conventions: ParsingConventions
    ) -> dict[str, np.ndarray]:
        return {
            encoder.name: np.isnan(encoder.parse(find_column(frame, encoder.name), conventions))
            for encoder in self.dense_encoders
            if not isinstance(encoder, CategoryEncoder)
        }
