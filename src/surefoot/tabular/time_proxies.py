"""Clamps time proxies, in a model that predicts later rows than it was trained on.

A time proxy is a column that increases with time, such as a date, a year or a row counter. Its
future values are clamped to its training maximum, so the model carries the last observation forward
and extrapolates no trend. Values within the training range are unchanged.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from surefoot.tabular.dense_encoders import DateEncoder, DenseEncoder, NumberEncoder

# Thresholds on a column's rank correlation with time. A counter is an integer that rises by 1.
MIN_DATE_CORRELATION = 0.9  # For a date to be a proxy.
MIN_COUNTER_CORRELATION = 0.5  # A year that changes once, after a tenth of the rows, has 0.52.
MIN_COPY_CORRELATION = 0.99  # For a column to count as a copy of the time.
MIN_NON_COUNTER_CORRELATION = 0.999  # For a number other than a counter to be a proxy.
# A number that exceeds the training maximum by over this many training ranges is not clamped.
MAX_COUNTER_GROWTH = 100


def clamp_time_proxies(
    encoders: list[DenseEncoder], values: pd.DataFrame, times: np.ndarray
) -> list[DenseEncoder]:
    """Configure the encoders of time proxies to clamp future values.

    Args:
        encoders: The fitted encoders of the numeric, date and one-hot columns.
        values: The parsed columns of all rows.
        times: Each row's chronological rank [row_count].

    Returns:
        The encoders, with each proxy's `latest` set to its training maximum. A date loses its trend
        feature if both it and a numeric column are copies of the time.
    """
    ordered = values.select_dtypes(["float", "datetime", "datetimetz"])
    ordered = ordered.loc[:, ordered.nunique() > 1].reset_index(drop=True)
    correlations = ordered.rank().corrwith(pd.Series(times).rank())
    is_copy = correlations > MIN_COPY_CORRELATION
    # Given two copies of the time, the network would divide a seasonal effect between them.
    has_numeric_copy = any(
        isinstance(encoder, NumberEncoder) and is_copy.get(encoder.name, False)
        for encoder in encoders
    )

    clamped = []
    for encoder in encoders:
        column = ordered.get(encoder.name)
        correlation = correlations.get(encoder.name, 0)
        if isinstance(encoder, DateEncoder) and correlation > MIN_DATE_CORRELATION:
            day_encoder = replace(encoder.day_encoder, latest=encoder.day_encoder.high)
            is_redundant = has_numeric_copy and is_copy[encoder.name]
            encoder = replace(encoder, day_encoder=day_encoder, has_trend=not is_redundant)
        elif isinstance(encoder, NumberEncoder) and _is_time_proxy(column, times, correlation):
            limit = encoder.high + MAX_COUNTER_GROWTH * (encoder.high - encoder.low)
            encoder = replace(encoder, latest=encoder.high, clamp_limit=limit)
        clamped.append(encoder)
    return clamped


def _is_time_proxy(numbers: pd.Series | None, times: np.ndarray, correlation: float) -> bool:
    """Return whether `numbers` never decrease, and are a counter or correlate closely with time."""
    if numbers is None or correlation < MIN_COUNTER_CORRELATION:
        return False
    chronological_order = np.lexsort((numbers, times))
    steps = numbers.iloc[chronological_order].dropna().diff().dropna()
    if (steps < 0).any():
        return False
    are_integers = (numbers.dropna() % 1 == 0).all()
    increments = steps[steps > 0]
    is_counter = are_integers and (increments == 1).mean() > 0.5
    return bool(is_counter or correlation > MIN_NON_COUNTER_CORRELATION)
