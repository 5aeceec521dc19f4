"""A table with parsed, typed columns, on which the preprocessor is fitted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from surefoot.errors import SurefootError
from surefoot.tabular.dense_encoders import (
    MAX_ONE_HOT_WIDTH,
    CategoryEncoder,
    DateEncoder,
    DenseEncoder,
    NumberEncoder,
)
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.preprocessor import TablePreprocessor
from surefoot.tabular.sparse_encoders import HighCardinalityEncoder, SparseEncoder, TextEncoder
from surefoot.tabular.time_proxies import clamp_time_proxies

MAX_VALUES = 500_000_000  # The limit on rows times encoded features: 2 GB of float32.


@dataclass(frozen=True)
class ParsedTable:
    """The parsed feature columns of a data set, and the metadata needed to read new rows.

    Attributes:
        values: The feature columns, as floats, timestamps or strings.
        header: The names of all columns except the target.
        target: The name of the target column.
        id_columns: The names of the columns that may provide row ids, in order of preference.
        conventions: The decimal separator and date order of the source file.
        units: The unit, such as "kg" or "", of each numeric column and of the target, by name.
        rescale: Whether the preprocessor scales numeric columns.
        text_columns: The names of the free-text columns.
        group_columns: Columns such as a customer id, in which rows with equal values are dependent.
        identifier_candidates: The inferred type of each feature column that may be an identifier,
            by name. `select_columns` keeps, converts or drops each.
        dropped_columns: The reason why each unused column was dropped, by name.
        na_values: The missing-value markers, by column name.
    """

    values: pd.DataFrame
    header: Sequence[str]
    target: str
    id_columns: Sequence[str] = ()
    conventions: ParsingConventions = field(default_factory=ParsingConventions)
    units: Mapping[str, str] = field(default_factory=dict)
    rescale: bool = True
    text_columns: Sequence[str] = ()
    group_columns: Sequence[str] = ()
    identifier_candidates: Mapping[str, str] = field(default_factory=dict)
    dropped_columns: Mapping[str, str] = field(default_factory=dict)
    na_values: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def id_column(self) -> str | None:
        """The first of `id_columns` that is not a feature, or None. It provides the row ids."""
        return next((name for name in self.id_columns if name not in self.values), None)

    def describe_columns(self) -> list[str]:
        """Return one line per column type and drop reason, such as `Numbers: age, income.`."""
        names_by_heading = defaultdict(list)
        for name, dtype in self.values.dtypes.items():
            if name in self.text_columns:
                heading = "Text"
            else:
                heading = {"f": "Numbers", "M": "Dates"}.get(dtype.kind, "Categories")
            names_by_heading[heading].append(name)
        for name, reason in self.dropped_columns.items():
            names_by_heading[f"Dropped ({reason})"].append(name)
        return [f"{heading}: {', '.join(names)}." for heading, names in names_by_heading.items()]

    @classmethod
    def from_numbers(
        cls, values: np.ndarray, names: Sequence[str] = (), target: str = "target"
    ) -> Self:
        """Wrap a numeric array, unscaled. The network scales it (config key `model.scaling`).

        Args:
            values: The features [row_count, column_count].
            names: The column names. The default is x0, x1 and so on.
            target: The name of the target.

        Returns:
            A table of float columns.
        """
        names = list(names) or [f"x{index}" for index in range(values.shape[1])]
        return cls(pd.DataFrame(values, columns=names, dtype=float), names, target, rescale=False)

    def fit_preprocessor(
        self,
        indices: np.ndarray,
        time_ranks: np.ndarray | None = None,
        uses_embeddings: bool = False,
        independent_indices: np.ndarray | None = None,
    ) -> TablePreprocessor:
        """Fit an encoder for each column. A column with no value in the training rows is dropped.

        Args:
            indices: The indices of the training rows.
            time_ranks: Each row's chronological rank, or None without a time split. Columns that
                track time are clamped to their training maximum.
            uses_embeddings: Whether the network has an embedding table. If so, columns with over
                `MAX_ONE_HOT_WIDTH` categories are encoded as vocabulary indices instead of one-hot,
                and numbers are scaled regardless of `rescale`.
            independent_indices: The index of one training row from each group of dependent rows,
                such as one customer's, to estimate the rate of unseen categories. None uses all
                training rows.

        Returns:
            The fitted preprocessor.

        Raises:
            SurefootError: If the encoded table would exceed `MAX_VALUES`.
        """
        training = self.values.iloc[indices].dropna(axis=1, how="all")
        independent = training
        if independent_indices is not None:
            independent = self.values.iloc[independent_indices]
        sparse_encoders: list[SparseEncoder] = [
            TextEncoder.fit(name, training.pop(name)) for name in self.text_columns
        ]
        dense_encoders: list[DenseEncoder] = []
        rescale = self.rescale or uses_embeddings
        for name, column in training.items():
            encoder = self._fit_dense_encoder(str(name), column, rescale)
            if (
                uses_embeddings
                and isinstance(encoder, CategoryEncoder)
                and len(encoder.categories) > MAX_ONE_HOT_WIDTH
            ):
                sparse_encoders.append(
                    HighCardinalityEncoder.fit(encoder, column, independent[name])
                )
            else:
                dense_encoders.append(encoder)
        if time_ranks is not None:
            dense_encoders = clamp_time_proxies(dense_encoders, self.values, time_ranks)
        self._check_encoded_size(dense_encoders, sparse_encoders)
        return TablePreprocessor(
            dense_encoders=dense_encoders,
            header=self.header,
            target=self.target,
            id_column=self.id_column,
            conventions=self.conventions,
            target_unit=self.units.get(self.target, ""),
            sparse_encoders=sparse_encoders,
            group_columns=self.group_columns,
            na_values={name: list(values) for name, values in self.na_values.items() if values},
        )

    def _fit_dense_encoder(self, name: str, column: pd.Series, rescale: bool) -> DenseEncoder:
        if pd.api.types.is_datetime64_any_dtype(column):
            return DateEncoder.fit(name, column)
        if pd.api.types.is_float_dtype(column):
            return NumberEncoder.fit(name, column.to_numpy(), rescale, self.units.get(name, ""))
        return CategoryEncoder.fit(name, column)

    def _check_encoded_size(
        self, dense_encoders: Sequence[DenseEncoder], sparse_encoders: Sequence[SparseEncoder]
    ) -> None:
        dense_width = sum(encoder.width for encoder in dense_encoders)
        slot_count = sum(encoder.slot_count for encoder in sparse_encoders)
        # A slot is one embedding-bag entry, with two features: a vocabulary index and a weight.
        feature_count = dense_width + 2 * slot_count
        row_count = len(self.values)
        if row_count * feature_count > MAX_VALUES:
            raise SurefootError(
                f"{row_count:,} rows of {feature_count:,} features exceed the limit of "
                f"{MAX_VALUES:,} values. Use fewer rows, or drop columns with dataset.ignore."
            )
