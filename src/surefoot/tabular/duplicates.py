"""Partitions rows into independent units. A unit is a row with its duplicates and near-duplicates.

Conformal guarantees and significance tests assume independent rows, so they count units. Rows that
are equal by chance are separate units. A "pattern" is a distinct combination of column values.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from surefoot.tabular.near_duplicates import MAX_CHANCE_MATCHES, find_near_duplicate_pairs

MIN_EXCESS_RATIO = 3  # Equal rows are copies only if chance predicts this many times fewer.
# A set of matching rows that exceeds this count and this fraction of all rows is a frequent
# pattern, not a set of copies. Near-duplicates with equal targets use the greater fraction.
FREQUENT_ROW_COUNT = 20
FREQUENT_FRACTION = 0.02
FREQUENT_FRACTION_WITH_EQUAL_TARGETS = 0.05
# The number of patterns from which a common divisor of their row counts shows replication.
MIN_PATTERNS_FOR_DIVISOR = 10  # 10 random counts are all even with a probability of 0.001.
TARGET_TOLERANCE = 1e-3  # In standard deviations. Targets within it count as equal.
TEXT_WEIGHT = 3  # Equal free texts are as much evidence as this many equal columns.


def find_duplicates(
    values: pd.DataFrame, targets: np.ndarray, text_columns: Sequence[str] = ()
) -> np.ndarray:
    """Assign duplicate and near-duplicate rows to the same unit.

    Args:
        values: The features, as floats, timestamps or values of any other type.
        targets: Class indices as integers, or regression targets as floats.
        text_columns: The names of the columns that contain free text.

    Returns:
        Each row's unit [row_count], numbered from 0 in order of first appearance.
    """
    units = np.arange(len(values))
    if values.empty:
        return units
    repeated_text_columns = list(text_columns) * (TEXT_WEIGHT - 1)
    values = values[[*values.columns, *repeated_text_columns]]
    with_targets = pd.concat([values, pd.Series(targets, values.index)], axis=1)
    units = merge_groups(units, _find_exact_duplicates(values))
    # Features that may be equal by chance are duplicates after all if the targets are equal.
    units = merge_groups(units, _find_exact_duplicates(with_targets))
    units = merge_groups(units, _find_replicated_rows(with_targets))
    return merge_groups(units, _find_near_duplicates(values, targets))


def merge_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Merge the groups whose rows have an equal key, transitively.

    Args:
        groups: Each row's group [row_count], numbered from 0.
        keys: Each row's non-negative key [row_count], or -1 if it has none.

    Returns:
        Each row's merged group, numbered from 0.
    """
    has_key = keys >= 0
    if np.bincount(keys[has_key]).max(initial=0) < 2:
        return groups
    group_count = groups.max() + 1
    edges = np.stack([groups[has_key], group_count + keys[has_key]])
    components = _label_components(edges, group_count + keys.max() + 1)
    return pd.factorize(components[groups])[0]


def _find_exact_duplicates(values: pd.DataFrame) -> np.ndarray:
    """Return one key per row. Copies share a key, and other rows have a unique key or -1."""
    patterns = _factorize_rows(values)
    counts = np.bincount(patterns)
    if counts.max() == 1:
        return patterns
    _, first_indices = np.unique(patterns, return_index=True)
    distinct = values.iloc[first_indices]
    codes = [pd.factorize(column, use_na_sentinel=False)[0] for _, column in distinct.items()]
    # The probability of each distinct row, if the columns were independent.
    log_probability = sum(np.log(np.bincount(code)[code] / len(code)) for code in codes)
    expected_matches = len(distinct) * np.exp(np.asarray(log_probability))
    is_frequent = counts > max(FREQUENT_ROW_COUNT, FREQUENT_FRACTION * len(values))
    is_unlikely = (expected_matches < MAX_CHANCE_MATCHES) & ~is_frequent
    is_duplicate = is_unlikely & (counts > 1)
    has_excess = is_duplicate.sum() > MIN_EXCESS_RATIO * expected_matches[is_unlikely].sum()
    # If most repeated rows are also one column away from another row, correlated columns explain
    # the repeats, and they are not copies.
    if not has_excess or _find_adjacent_patterns(codes)[is_duplicate].mean() > 0.5:
        return np.full(len(values), -1)
    return np.where(is_duplicate[patterns], patterns, -1)


def _find_replicated_rows(values: pd.DataFrame) -> np.ndarray:
    """Return one key per row, shared by its copies if the entire table is repeated k times.

    k is the greatest common divisor of the patterns' row counts, since rows may also be equal by
    chance. If k is 1, every key is unique.
    """
    patterns = _factorize_rows(values)
    counts = np.bincount(patterns)
    copy_count = np.gcd.reduce(counts) if len(counts) >= MIN_PATTERNS_FOR_DIVISOR else 1
    ranks = np.argsort(np.argsort(patterns, kind="stable"))
    return ranks // copy_count


def _factorize_rows(values: pd.DataFrame) -> np.ndarray:
    """Return each row's pattern: its index among the distinct rows."""
    return pd.factorize(pd.util.hash_pandas_object(values, index=False))[0]


def _find_adjacent_patterns(codes: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the distinct rows that differ from another one in exactly one column."""
    rng = np.random.default_rng(0)
    hashes = [rng.integers(2**63, size=code.max() + 1, dtype=np.uint64)[code] for code in codes]
    row_hashes = np.sum(hashes, axis=0)
    is_adjacent = np.zeros(len(row_hashes), bool)
    for column_hashes in hashes:
        is_adjacent |= pd.Series(row_hashes - column_hashes).duplicated(keep=False).to_numpy()
    return is_adjacent


def _find_near_duplicates(values: pd.DataFrame, targets: np.ndarray) -> np.ndarray:
    """Return one key per row, shared by near-duplicates. The rows of a frequent pattern have -1."""
    keys = _label_components(find_near_duplicate_pairs(values, targets), len(values))
    counts = np.bincount(keys)
    by_key = pd.Series(targets).groupby(keys)
    has_equal_targets = by_key.max() - by_key.min() <= TARGET_TOLERANCE * targets.std()
    max_fraction = np.where(
        has_equal_targets, FREQUENT_FRACTION_WITH_EQUAL_TARGETS, FREQUENT_FRACTION
    )
    is_frequent = counts > np.maximum(FREQUENT_ROW_COUNT, max_fraction * len(values))
    return np.where(is_frequent[keys], -1, keys)


def _label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component, given `edges` [2, edge_count]."""
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]
