"""Detects drift: tests a batch against histograms of the reference rows.

The reference rows are a sample of the model's training or recalibration data. Each `Signal` gets
Fisher's exact test in each bin and, if it is ordered, a Wilcoxon rank-sum test.
A Bonferroni correction combines them, so the false alarm rate holds under any dependence.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.special import log_ndtr

from surefoot.monitoring.drift_description import (
    describe_categorical_change,
    describe_ordered_change,
    format_ordered_bins,
)

type SignalType = Literal["column", "model"]
# Identifies a signal. The name alone does not: a user's column can be named like a model signal.
type SignalKey = tuple[SignalType, str]

DEFAULT_FALSE_ALARM_RATE = 0.05
EDGE_QUANTILES = (0.01, 0.05, *np.linspace(0.1, 0.9, 9), 0.95, 0.99)  # Deciles, and finer tails.
MAX_CATEGORY_BINS = 200
MIN_CATEGORY_ROWS = 10  # A category with fewer reference rows is rare.
SELECTION_FRACTION = 0.25  # With rare or too many categories, this fraction selects the bins.
MIN_SELECTION_ROWS = 2  # A category needs this many rows in that fraction to get a bin.
TESTABLE_P_VALUE = 0.01  # A bin is tested only if its most extreme outcome reaches this p-value.
# The rank-sum test's normal approximation needs this many rows outside the most frequent bin.
MIN_RANK_SUM_ROWS = 30


@dataclass(frozen=True)
class Signal:
    """A quantity that is tested for drift: an input column, or a value that the model computes.

    Attributes:
        name: The name that users see.
        signal_type: Whether it comes from a column or from the model.
        values: One number or category code per row. A missing number is NaN.
        is_ordered: Whether the values are numbers, as opposed to category codes.
        format_value: Formats one value for display.
    """

    name: str
    signal_type: SignalType
    values: np.ndarray
    is_ordered: bool
    format_value: Callable[[float], str]

    @property
    def key(self) -> SignalKey:
        """The type and the name, which together identify the signal."""
        return self.signal_type, self.name

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the signal for a subset of the rows.

        Args:
            indices: The rows to select.
        """
        return replace(self, values=self.values[indices])


def concatenate_signals(chunks: Sequence[Sequence[Signal]]) -> list[Signal]:
    """Concatenate the signals of consecutive chunks of rows.

    Args:
        chunks: Each chunk's signals. All chunks have the same signals in the same order.

    Returns:
        The signals for all rows.
    """
    signals = []
    for signal_chunks in zip(*chunks, strict=True):
        values = np.concatenate([chunk.values for chunk in signal_chunks])
        signals.append(replace(signal_chunks[0], values=values))
    return signals


@dataclass(frozen=True)
class Histogram:
    """The distribution of a signal in the reference rows.

    Attributes:
        key: The signal's type and name.
        is_ordered: Whether the signal's values are numbers, as opposed to category codes.
        edges: The bin edges or the category codes that have a bin, in ascending order.
        counts: The number of reference rows in each bin, as `count_values` returns them.
    """

    key: SignalKey
    is_ordered: bool
    edges: list[float]
    counts: list[int]

    @classmethod
    def from_signal(cls, signal: Signal) -> Self:
        """Return a histogram with bin edges at quantiles, or a bin for each frequent category.

        Args:
            signal: The signal in the reference rows.
        """
        values = signal.values
        if signal.is_ordered:
            edges = _select_quantiles(values)
        else:
            edges, values = _select_categories(values)
        empty = cls(signal.key, signal.is_ordered, np.unique(edges).astype(float).tolist(), [])
        return replace(empty, counts=empty.count_values(values).tolist())

    def count_values(self, values: np.ndarray) -> np.ndarray:
        """Count values in this histogram's bins.

        Args:
            values: The signal's values in any rows.

        Returns:
            The count in each bin. Ordered bins are: below the first edge, equal to it, between it
            and the next edge, and so on, then above the last edge, then missing. Categorical bins
            are: equal to each of `edges`, then all other values.
        """
        left = np.searchsorted(self.edges, values, "left")
        right = np.searchsorted(self.edges, values, "right")
        if self.is_ordered:
            last_bin = 2 * len(self.edges) + 1
            bin_indices = np.where(np.isnan(values), last_bin, left + right)
        else:
            last_bin = len(self.edges)
            bin_indices = np.where(right > left, left, last_bin)
        return np.bincount(bin_indices, minlength=last_bin + 1)


def _select_quantiles(values: np.ndarray) -> np.ndarray:
    """Return the values at `EDGE_QUANTILES`, or an empty array if all values are missing."""
    present = values[~np.isnan(values)]
    return np.quantile(present, EDGE_QUANTILES, method="lower") if len(present) else present


def _select_categories(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the categories that get a bin, and the `codes` to count in the bins.

    Selecting rare categories by their counts biases those counts upward, and a large batch would
    detect that bias as drift. So one subset of the rows selects the bins, and the rest are counted.
    Negative codes, which stand for values outside the encoder's vocabulary, get no bin.
    """
    categories, counts = np.unique(codes[codes >= 0], return_counts=True)
    if len(categories) <= MAX_CATEGORY_BINS and (counts >= MIN_CATEGORY_ROWS).all():
        return categories, codes
    shuffled = np.random.default_rng(0).permutation(codes)
    selection, counted = np.split(shuffled, [int(SELECTION_FRACTION * len(codes))])
    categories, counts = np.unique(selection[selection >= 0], return_counts=True)
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_BINS]
    has_enough_rows = counts[most_frequent] >= MIN_SELECTION_ROWS
    return categories[most_frequent[has_enough_rows]], counted


@dataclass(frozen=True)
class DriftResult:
    """The drift test of one signal.

    Attributes:
        name: The signal's name.
        signal_type: Whether it comes from a column or from the model.
        log_p: The Bonferroni-corrected log p-value. It ranks p-values that would underflow.
        description: The main difference, such as "b is missing in 100% of rows, against 0%".
        bins: The labels of the nonempty bins.
        reference: The fraction of the reference rows in each of `bins`.
        batch: The fraction of the batch's rows in each of `bins`.
    """

    name: str
    signal_type: SignalType
    log_p: float
    description: str
    bins: list[str]
    reference: np.ndarray
    batch: np.ndarray

    @property
    def p_value(self) -> float:
        """The Bonferroni-corrected p-value, at most 1."""
        return math.exp(min(self.log_p, 0))


def run_drift_tests(
    histograms: Sequence[Histogram], signals: Sequence[Signal]
) -> list[DriftResult]:
    """Test each signal that has a reference histogram.

    Args:
        histograms: The distributions in the reference rows.
        signals: The values in the batch.

    Returns:
        One result per tested signal, most significant first.
    """
    signals_by_key = {signal.key: signal for signal in signals}
    pairs = []
    for histogram in histograms:
        signal = signals_by_key.get(histogram.key)
        if signal is not None and signal.is_ordered == histogram.is_ordered:
            pairs.append((histogram, signal))
    results = [_test_signal(histogram, signal, len(pairs)) for histogram, signal in pairs]
    return sorted(results, key=lambda result: result.log_p)


def _test_signal(histogram: Histogram, signal: Signal, test_count: int) -> DriftResult:
    """Compare `signal` with `histogram`, with a Bonferroni correction for `test_count` signals."""
    reference = np.array(histogram.counts)
    batch = histogram.count_values(signal.values)
    edges = [signal.format_value(edge) for edge in histogram.edges]
    if histogram.is_ordered:
        log_p = _compute_ordered_log_p(reference, batch)
        description = describe_ordered_change(signal.name, edges, reference, batch)
        bins = format_ordered_bins(edges)
        # For display, the rows at an edge are merged with the rows below it.
        starts = [*range(0, len(reference) - 1, 2), len(reference) - 1]
        reference = np.add.reduceat(reference, starts)
        batch = np.add.reduceat(batch, starts)
    else:
        log_p = _compute_fisher_log_p(reference, batch)
        description = describe_categorical_change(signal.name, edges, reference, batch)
        bins = [*edges, "any other"]
    nonempty = np.flatnonzero(reference + batch)
    return DriftResult(
        signal.name,
        signal.signal_type,
        log_p + math.log(test_count),
        description,
        [bins[index] for index in nonempty],
        reference[nonempty] / reference.sum(),
        batch[nonempty] / batch.sum(),
    )


def _compute_ordered_log_p(reference: np.ndarray, batch: np.ndarray) -> float:
    """Combine the per-bin tests with the rank-sum test of the values that are not missing."""
    # Each edge is the value of a reference row. That row is in the edge's bin by construction,
    # whereas a continuous signal puts no batch row there, so it is no evidence of drift.
    unbiased_reference = reference.copy()
    unbiased_reference[1:-1:2] -= 1
    fisher_log_p = _compute_fisher_log_p(unbiased_reference, batch)
    rank_sum_log_p = _compute_rank_sum_log_p(reference[:-1], batch[:-1])
    return math.log(2) + min(fisher_log_p, rank_sum_log_p)  # Bonferroni, for the two tests.


def _compute_fisher_log_p(reference: np.ndarray, batch: np.ndarray) -> float:
    """Return the minimum two-sided log p-value of a bin, corrected for the number of bins."""
    from scipy.stats import hypergeom  # Slow to import.

    pooled = reference + batch
    smaller_row_count = int(min(reference.sum(), batch.sum()))
    if not smaller_row_count:
        return 0.0
    # The most extreme outcome puts all of a bin's rows in the smaller sample, whichever that is.
    # The filter reads only the totals, so it leaves the exact tests valid (Tarone's correction).
    is_testable = pooled * math.log(smaller_row_count / pooled.sum()) < math.log(TESTABLE_P_VALUE)
    if not is_testable.any():
        return 0.0
    counts = batch[is_testable]
    parameters = (pooled.sum(), pooled[is_testable], batch.sum())
    tails = np.minimum(hypergeom.cdf(counts, *parameters), hypergeom.sf(counts - 1, *parameters))
    # Where a tail probability underflows, its largest term approximates it.
    log_tails = np.log(tails, out=hypergeom.logpmf(counts, *parameters), where=tails > 0)
    return float(log_tails.min() + math.log(2 * is_testable.sum()))


def _compute_rank_sum_log_p(reference: np.ndarray, batch: np.ndarray) -> float:
    """Return the two-sided log p-value of the rank-sum test, with the rows of each bin tied."""
    pooled = reference + batch
    reference_count = reference.sum()
    batch_count = batch.sum()
    pooled_count = pooled.sum()
    smaller_count = min(reference_count, batch_count)
    if not smaller_count or smaller_count * (1 - pooled.max() / pooled_count) < MIN_RANK_SUM_ROWS:
        return 0.0
    centered_ranks = pooled.cumsum() - pooled / 2 - pooled_count / 2
    sum_of_squares = pooled @ centered_ranks**2
    variance = sum_of_squares * reference_count / pooled_count * batch_count / (pooled_count - 1)
    z_score = abs(batch @ centered_ranks) / math.sqrt(variance)
    return float(math.log(2) + log_ndtr(-z_score))
