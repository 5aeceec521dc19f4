"""Estimates the effective sample size of consecutive rows in time, by the method of batch means.

A signal is a per-row quantity that is tested for drift, such as an input column.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from surefoot.monitoring.drift import Histogram, Signal

BLOCK_COUNT = 20  # The number of blocks of consecutive rows whose means are compared.
MAX_P_VALUE = 0.01  # With weaker evidence of autocorrelation, rows count as independent.
MIN_INDICATOR_ROWS = 2 * BLOCK_COUNT  # A bin indicator needs this many true and false rows each.


def estimate_autocorrelation_time(series: np.ndarray) -> float:
    """Estimate how many consecutive rows are equivalent to one independent row.

    Args:
        series: `[row_count]` or `[row_count, series_count]`, in chronological order.

    Returns:
        The longest integrated autocorrelation time of any series, or 1 if it is not significant.
    """
    block_length = len(series) // BLOCK_COUNT
    if block_length < 2:
        return 1.0
    row_count = block_length * BLOCK_COUNT
    values = series[-row_count:].reshape(row_count, -1)
    values = values[:, values.var(axis=0) > 0]
    if not values.size:
        return 1.0
    block_means = values.reshape(BLOCK_COUNT, block_length, -1).mean(axis=1)
    variance_ratios = block_length * block_means.var(axis=0, ddof=1) / values.var(axis=0)
    max_ratio = float(np.max(variance_ratios))
    # A chi-squared test, with a Bonferroni correction for the number of series.
    degrees_of_freedom = BLOCK_COUNT - 1
    p_value = values.shape[1] * chdtrc(degrees_of_freedom, max_ratio * degrees_of_freedom)
    return max_ratio if p_value < MAX_P_VALUE else 1.0


def estimate_signal_autocorrelation(signal: Signal) -> float:
    """Estimate the autocorrelation time of a drift signal.

    Args:
        signal: Its values must be in chronological order.

    Returns:
        The longest autocorrelation time among the bin indicators that the drift test compares.
    """
    edges = np.array(Histogram.from_signal(signal).edges)
    values = signal.values[:, None]
    bin_indicators = values <= edges if signal.is_ordered else values == edges
    indicators = np.column_stack([bin_indicators, np.isnan(values)])
    minority_counts = np.minimum(indicators.sum(0), (~indicators).sum(0))
    return estimate_autocorrelation_time(indicators[:, minority_counts >= MIN_INDICATOR_ROWS])


def subsample_signal(signal: Signal, row_count: int) -> Signal:
    """Reduce a signal to evenly spaced quantiles, which preserves its distribution.

    Args:
        signal: The signal to reduce.
        row_count: The maximum number of values to keep.

    Returns:
        The reduced signal, or `signal` itself if it has at most `row_count` values.
    """
    if row_count >= len(signal.values):
        return signal
    indices = ((np.arange(row_count) + 0.5) * len(signal.values) / row_count).astype(int)
    return replace(signal, values=np.sort(signal.values)[indices])
