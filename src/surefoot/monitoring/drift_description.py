"""Describes drift by the condition on a signal that best separates a batch from the reference.

A signal is an input column, or a value that the model computes. `reference` and `batch` are its
bin counts. An ordered signal's bins are: below the first edge, equal to it, between it and the next
edge, and so on, then above the last edge, then missing. See `Histogram.count_values`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np
from scipy.special import rel_entr

MISSING_LABEL = "missing"  # The text that a column encoder formats a missing value as.
# The condition with the largest weighted G statistic (log-likelihood ratio) is reported. The
# weights prefer the simpler of two similar conditions.
EQUALITY_WEIGHT = 1.0
ONE_SIDED_WEIGHT = 0.99
TWO_SIDED_WEIGHT = 0.8
DECREASE_WEIGHT = 0.999  # Of two complementary conditions, the more frequent in the batch is named.


@dataclass(frozen=True)
class _Condition:
    """`text` is true for the rows in the bins from `start` up to, but not including, `stop`."""

    text: str
    start: int
    stop: int
    weight: float = EQUALITY_WEIGHT


def describe_categorical_change(
    name: str, categories: Sequence[str], reference: np.ndarray, batch: np.ndarray
) -> str:
    """Describe the category whose frequency changed most significantly.

    Args:
        name: The signal's name.
        categories: The formatted categories that have a bin.
        reference: The reference rows' count in each category, then in all others.
        batch: The batch's counts in the same bins.

    Returns:
        The condition, with its frequency in the batch and in the reference rows.

    Examples:
        >>> reference = np.array([3, 7, 0])
        >>> describe_categorical_change("plan", ["a", "b"], reference, np.array([8, 2, 0]))
        'plan = a in 80% of rows, against 30%'
    """
    texts = [
        f"{name} is missing" if category == MISSING_LABEL else f"{name} = {category}"
        for category in categories
    ]
    texts.append(f"{name} has a rare or new value")
    conditions = [_Condition(text, index, index + 1) for index, text in enumerate(texts)]
    return _describe_best_condition(conditions, reference, batch)


def describe_ordered_change(
    name: str, edges: Sequence[str], reference: np.ndarray, batch: np.ndarray
) -> str:
    """Describe the value, range or missingness whose frequency changed most significantly.

    Args:
        name: The signal's name.
        edges: The formatted bin edges.
        reference: The reference rows' count in each bin, `[2 * len(edges) + 2]`.
        batch: The batch's counts in the same bins.

    Returns:
        The condition, with its frequency in the batch and in the reference rows.
    """
    missing_bin = len(reference) - 1
    conditions = [_Condition(f"{name} is missing", missing_bin, missing_bin + 1)]
    edge_bins = list(zip(edges, range(1, missing_bin, 2), strict=True))
    for edge, index in edge_bins:
        conditions += [
            _Condition(f"{name} = {edge}", index, index + 1),
            _Condition(f"{name} <= {edge}", 0, index + 1, ONE_SIDED_WEIGHT),
            _Condition(f"{name} < {edge}", 0, index, ONE_SIDED_WEIGHT),
            _Condition(f"{name} > {edge}", index + 1, missing_bin, ONE_SIDED_WEIGHT),
        ]
    for (lower, lower_index), (upper, upper_index) in combinations(edge_bins, 2):
        text = f"{lower} < {name} <= {upper}"
        conditions.append(_Condition(text, lower_index + 1, upper_index + 1, TWO_SIDED_WEIGHT))
    return _describe_best_condition(conditions, reference, batch)


def format_ordered_bins(edges: Sequence[str]) -> list[str]:
    """Return a label for each range that `edges` delimit, and one for missing values.

    Args:
        edges: The formatted bin edges.

    Examples:
        >>> format_ordered_bins(["11", "15"])
        ['x <= 11', '11 < x <= 15', 'x > 15', 'missing']
    """
    if not edges:
        return ["present", MISSING_LABEL]
    inner = [f"{lower} < x <= {upper}" for lower, upper in pairwise(edges)]
    return [f"x <= {edges[0]}", *inner, f"x > {edges[-1]}", MISSING_LABEL]


def _describe_best_condition(
    conditions: Sequence[_Condition], reference: np.ndarray, batch: np.ndarray
) -> str:
    """Describe the condition with the largest weighted G statistic, and its two frequencies.

    A difference of rates would instead favor the sampling noise of large bins.
    """
    starts = [condition.start for condition in conditions]
    stops = [condition.stop for condition in conditions]
    cumulative = np.pad(np.cumsum([reference, batch], axis=1), [(0, 0), (1, 0)])
    counts = cumulative[:, stops] - cumulative[:, starts]  # [2, condition_count]
    totals = cumulative[:, -1:]
    rates = counts / totals
    pooled_rates = counts.sum(0) / totals.sum()
    divergences = rel_entr(rates, pooled_rates) + rel_entr(1 - rates, 1 - pooled_rates)
    scores = (totals * divergences).sum(0) * [condition.weight for condition in conditions]
    scores[rates[1] < rates[0]] *= DECREASE_WEIGHT
    best = int(scores.argmax())
    reference_percent, batch_percent = 100 * rates[:, best]
    text = conditions[best].text
    return f"{text} in {batch_percent:.3g}% of rows, against {reference_percent:.3g}%"
