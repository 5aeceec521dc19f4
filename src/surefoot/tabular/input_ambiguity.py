"""Input warnings for the values of a new table that have more than one plausible interpretation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from surefoot.io.chunks import join_reasons
from surefoot.tabular.dense_encoders import CategoryEncoder, DateEncoder, DenseEncoder
from surefoot.tabular.parsing.conventions import ParsingConventions
from surefoot.tabular.readers.table_files import find_column


def flag_ambiguous_formats(
    frame: pd.DataFrame,
    encoders: Sequence[DenseEncoder],
    conventions: ParsingConventions,
    single_row_conventions: ParsingConventions,
) -> np.ndarray:
    """Warn of values that have a second plausible reading under the training table's conventions.

    For example, 01/02/2024 is flagged if `frame` puts the day first, the training table put the
    month first, and January 2 is not far outside the training range.

    Args:
        frame: The unparsed rows.
        encoders: The fitted encoders of the numeric, date and one-hot columns.
        conventions: The decimal separator and date order with which `frame` is parsed.
        single_row_conventions: Those that would apply to a row predicted alone: the user's
            settings, or else the training table's.

    Returns:
        The input warnings [row_count], with "" for an unambiguous row.
    """
    input_warnings = np.full(len(frame), "", object)
    for encoder in encoders:
        if isinstance(encoder, CategoryEncoder):
            continue
        if isinstance(encoder, DateEncoder):
            number_encoder = encoder.day_encoder
            convention = "day and month order"
            option = "--day-first or --no-day-first"
        else:
            number_encoder = encoder
            convention = "decimal separator"
            option = "--decimal"
        column = find_column(frame, encoder.name)
        alternative_values = encoder.parse(column, single_row_conventions, strict=False)
        _, alternative_warnings = number_encoder.encode_values(alternative_values)
        is_plausible = alternative_warnings == ""
        is_different = np.abs(alternative_values - encoder.parse(column, conventions)) > 0
        input_warnings[is_plausible & is_different] = (
            f"{encoder.name} has a different {convention} than in training: confirm with {option}"
        )
    return input_warnings


def flag_ambiguous_nans(frame: pd.DataFrame, encoders: Sequence[DenseEncoder]) -> np.ndarray:
    """Warn of NaN values that `pd.read_csv` may have produced from one of several categories.

    For example, it reads both of the categories "NA" and "None" as NaN.

    Args:
        frame: The unparsed rows of a user's DataFrame.
        encoders: The fitted encoders of the numeric, date and one-hot columns.

    Returns:
        The input warnings [row_count], with "" for an unambiguous row.
    """
    input_warnings = np.full(len(frame), "", object)
    for encoder in encoders:
        if isinstance(encoder, CategoryEncoder):
            column_warnings = encoder.flag_ambiguous_nan(find_column(frame, encoder.name))
            input_warnings = join_reasons(input_warnings, column_warnings)
    return input_warnings
