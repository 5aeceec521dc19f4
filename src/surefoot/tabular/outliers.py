"""Finds the values of a numeric column that a wide gap separates from all the others.

A heavy tail has no such gap. Data-entry errors and missing-value sentinels, such as -999, do.
"""

import re
from dataclasses import dataclass

import numpy as np

# "Regular" values are those that are not outliers. The gap must exceed their range times a factor:
# the ratio of that range to their interquartile range, clipped to these bounds.
MIN_GAP_FACTOR = 5
MAX_GAP_FACTOR = 100
# Outliers other than sentinels may fill this many rows or this fraction, whichever is greater.
MAX_ISOLATED_COUNT = 3
MAX_ISOLATED_FRACTION = 0.02
MAX_SENTINEL_COUNT = 5  # Distinct sentinel values at each end of a column.
MAX_SENTINEL_RANGE = 0.05  # The range of a column's sentinels, as a fraction of the gap.
MIN_REGULAR_VALUES = 10  # With fewer distinct regular values, a distant one may be a category code.


@dataclass(frozen=True)
class Outliers:
    """The outliers of a column, as boolean masks [row_count].

    Attributes:
        isolated: The outliers whose value occurs once. They are likely data-entry errors.
        repeated: The outliers whose value repeats. They are likely missing-value sentinels.
    """

    isolated: np.ndarray
    repeated: np.ndarray


def find_outliers(values: np.ndarray) -> Outliers:
    """Find the outliers at both ends of a column.

    Args:
        values: Floats [row_count], which may contain NaN.

    Returns:
        The masks of the isolated and of the repeated outliers.

    Examples:
        >>> values = np.array([*range(30), -999, -999, 1e6])
        >>> outliers = find_outliers(values)
        >>> values[outliers.isolated].tolist(), values[outliers.repeated].tolist()
        ([1000000.0], [-999.0, -999.0])
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    low_count = _count_upper_outliers(distinct[::-1], counts[::-1])
    high_count = _count_upper_outliers(distinct, counts)
    is_outlier = np.zeros(len(distinct), bool)
    is_outlier[:low_count] = True
    is_outlier[len(distinct) - high_count :] = True
    isolated = np.isin(values, distinct[is_outlier & (counts == 1)])
    repeated = np.isin(values, distinct[is_outlier & (counts > 1)])
    return Outliers(isolated, repeated)


def is_conventional_sentinel(value: float) -> bool:
    """Check whether a number has a form that is commonly used to encode a missing value.

    Args:
        value: An outlier.

    Returns:
        Whether it is a negative integer, or a number such as 99, 998 or 999.9.
    """
    is_negative_integer = value < 0 and value % 1 == 0
    return is_negative_integer or bool(re.fullmatch(r"-?99+[678]?(\.9*)?", f"{value:.15g}"))


def _count_upper_outliers(distinct: np.ndarray, counts: np.ndarray) -> int:
    """Return how many of the last values in `distinct` are outliers.

    `distinct` is sorted in either direction, and `counts` contains the row count of each value.
    """
    if len(distinct) < 3:
        return 0
    last_regular = np.arange(1, len(distinct) - 1)  # Candidate indices of the last inlier.
    regular = distinct[last_regular]
    following = distinct[last_regular + 1]
    lowest = distinct[last_regular // 20]  # The 5th percentile skips outliers at the other end.
    lower_quartiles = distinct[last_regular // 4]
    upper_quartiles = distinct[(3 * last_regular + 3) // 4]
    gaps = np.abs(following - regular)
    ranges = np.abs(regular - lowest)
    quartile_ranges = np.abs(upper_quartiles - lower_quartiles)
    has_gap = gaps > ranges * np.clip(ranges / quartile_ranges, MIN_GAP_FACTOR, MAX_GAP_FACTOR)

    outlier_row_counts = counts.sum() - counts.cumsum()[last_regular]
    are_rare = outlier_row_counts <= max(MAX_ISOLATED_COUNT, MAX_ISOLATED_FRACTION * counts.sum())
    are_rare &= (last_regular + 1 >= MIN_REGULAR_VALUES) | (gaps > MAX_GAP_FACTOR * ranges)
    is_boundary = has_gap & are_rare
    # Sentinels may be frequent. If there are several, they are close together, like -999 and -998.
    for index in range(max(0, len(last_regular) - MAX_SENTINEL_COUNT), len(last_regular)):
        regular_count = last_regular[index] + 1
        sentinels = distinct[regular_count:]
        is_repeated = counts[regular_count:] > 1
        if (
            not is_repeated.any()
            or np.ptp(sentinels[is_repeated]) > MAX_SENTINEL_RANGE * gaps[index]
        ):
            continue
        has_enough_values = regular_count >= MIN_REGULAR_VALUES
        # A negative integer is no evidence of a sentinel if regular values are negative too.
        has_distinctive_sign = sentinels[0] > 0 or regular[index] >= 0
        is_conventional = has_distinctive_sign and all(
            map(is_conventional_sentinel, sentinels[is_repeated])
        )
        is_boundary[index] |= has_gap[index] and (has_enough_values or is_conventional)
        # A value such as 999 needs only a gap that exceeds the range of the regular values.
        is_boundary[index] |= has_enough_values and is_conventional and gaps[index] > ranges[index]
    if not is_boundary.any():
        return 0
    return int(len(distinct) - 1 - last_regular[is_boundary.argmax()])
