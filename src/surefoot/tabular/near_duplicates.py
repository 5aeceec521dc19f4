"""Near-duplicate detection: copies of a row that differ by jitter or in a few columns.

The distance of two rows is the number of columns in which they differ by more than a tolerance.
Independent rows have neighbors at every distance, whereas a set of copies is isolated: no other
row is nearly as close. A random sample of "query" rows is used to find the radius at which that gap
occurs, if any. Locality-sensitive hashing then finds the pairs of rows within that radius.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

# In standard deviations. The last one only serves to test the isolation of the one before it.
TOLERANCES = np.array([0, 1e-5, 3e-4, 0.005, 0.03, 0.1, 0.3], np.float32)
MAX_COLUMNS = 100  # A wider table's columns are subsampled.
MIN_QUERY_ROWS = 16
MAX_QUERY_ROWS = 64
MAX_COMPARED_VALUES = 15_000_000  # Query rows × rows × columns, unless MIN_QUERY_ROWS exceeds it.
MIN_ISOLATED_ROWS = 4  # A radius must isolate the copies of at least this many query rows.
# A row's target may differ from its copies' by this fraction of its difference from its neighbors'.
MAX_TARGET_ERROR_RATIO = 0.5
NORMAL_CENTRAL_RANGE = 3.3  # From the 5th to the 95th percentile of a standard normal.
# Matching rows are copies only if, with independent columns, a row would have fewer chance matches.
MAX_CHANCE_MATCHES = 0.05
HASH_ROUNDS = 32
CELL_WIDTH = 10  # The width of a hash grid cell, in multiples of the tolerance.


@dataclass(frozen=True)
class Radius:
    """The maximum distance between two copies of a row.

    Attributes:
        mismatch_count: The number of columns that may differ by more than the tolerance.
        tolerance_index: An index into `TOLERANCES`.
    """

    mismatch_count: int
    tolerance_index: int

    @property
    def tolerance(self) -> float:
        """The largest difference that counts as a match, in standard deviations."""
        return float(TOLERANCES[self.tolerance_index])


def find_near_duplicate_pairs(values: pd.DataFrame, targets: np.ndarray) -> np.ndarray:
    """Find pairs of rows that are copies of each other.

    Args:
        values: The features. Floats and timestamps are compared within a tolerance, and other
            types for equality.
        targets: Class indices or regression targets. Copies must predict each other's target much
            better than the nearest other rows do.

    Returns:
        Row indices [2, pair_count], whose connected components are the sets of copies.
    """
    no_pairs = np.empty((2, 0), int)
    coordinates = _compute_coordinates(values)
    feature_count = len(coordinates)
    if feature_count < 2:
        return no_pairs
    if targets.dtype.kind == "f":  # Equal targets distinguish copies where the features are dense.
        coordinates = np.vstack([coordinates, _scale_numbers(targets).astype(np.float32)])
    queries = _select_query_rows(coordinates)
    distances = np.stack([_count_mismatches(coordinates, query) for query in queries])
    radius, is_isolated = _select_radius(distances, len(coordinates))
    if radius is None:
        return no_pairs
    distances = distances[is_isolated]
    queries = queries[is_isolated]
    if not _have_similar_targets(coordinates[:feature_count], distances, radius, queries, targets):
        return no_pairs
    # Estimate the number of chance matches, in the columns where a query matches its farthest copy.
    mismatch_counts = distances[:, radius.tolerance_index].astype(int)
    mismatch_counts[mismatch_counts > radius.mismatch_count] = -1
    farthest_copies = mismatch_counts.argmax(axis=1)
    differences = _compute_differences(coordinates, queries, farthest_copies)
    matching_columns = radius.tolerance >= differences.T
    copy_counts = 1 + (mismatch_counts >= 0).sum(axis=1)
    probabilities = _compute_match_probabilities(coordinates[:feature_count], queries, radius)
    row_probabilities = probabilities.prod(axis=1, where=matching_columns[:, :feature_count])
    expected_matches = len(values) / copy_counts * row_probabilities
    if np.median(expected_matches) > MAX_CHANCE_MATCHES:
        return no_pairs
    return np.concatenate(list(_hash_pairs(coordinates, radius, matching_columns)), axis=1)


def _compute_coordinates(values: pd.DataFrame) -> np.ndarray:
    """Return the non-constant columns as scaled numbers or category codes [column, row]."""
    coordinates = []
    stride = 1 + values.shape[1] // MAX_COLUMNS
    for _, column in values.iloc[:, ::stride].items():
        if column.dtype.kind == "M":
            column = (column - column.min()).dt.total_seconds()
        if column.dtype.kind == "f":
            scaled = _scale_numbers(column.to_numpy())
        else:
            scaled = pd.factorize(column, use_na_sentinel=False)[0]
        if np.ptp(scaled) > 0:
            coordinates.append(scaled)
    return np.array(coordinates, np.float32)


def _scale_numbers(numbers: np.ndarray) -> np.ndarray:
    """Scale robustly. Missing values become 1 less than the minimum, so they match each other."""
    is_missing = np.isnan(numbers)
    if is_missing.all():
        return np.zeros(len(numbers))
    present = numbers[~is_missing]
    low, median, high = np.quantile(present, [0.05, 0.5, 0.95])
    scale = max((high - low) / NORMAL_CENTRAL_RANGE, present.std() / 4) or 1.0
    scaled = np.arcsinh((numbers - median) / scale)
    return np.where(is_missing, np.nanmin(scaled) - 1, scaled)


def _select_query_rows(coordinates: np.ndarray) -> np.ndarray:
    count = np.clip(MAX_COMPARED_VALUES // coordinates.size, MIN_QUERY_ROWS, MAX_QUERY_ROWS)
    row_count = coordinates.shape[1]
    return np.random.default_rng(0).choice(row_count, min(count, row_count), replace=False)


def _compute_differences(coordinates: np.ndarray, indices: Any, other_indices: Any) -> np.ndarray:
    """Return the absolute differences [column_count, row_count] of two selections of rows."""
    first = coordinates[:, indices]
    second = coordinates[:, other_indices]
    return np.abs(first - second)


def _count_mismatches(coordinates: np.ndarray, query: int) -> np.ndarray:
    """Return each row's distance from row `query`, as [tolerance_count, row_count]."""
    differences = _compute_differences(coordinates, slice(None), [query])
    counts = np.stack([(differences > limit).sum(0, dtype=np.uint8) for limit in TOLERANCES])
    counts[:, query] = len(coordinates) + 1  # A row is not its own neighbor.
    return counts


def _select_radius(distances: np.ndarray, column_count: int) -> tuple[Radius | None, np.ndarray]:
    """Return the radius that best isolates copies, or None, and a mask of the isolated queries.

    `distances` is [query_count, tolerance_count, row_count]. A query is isolated if it has rows
    within the radius, and gains none when the mismatch count or the tolerance is increased. The
    result is the smallest radius that isolates about 90% as many queries as any radius does.
    """
    histograms = [
        [np.bincount(row, minlength=column_count + 2) for row in query] for query in distances
    ]
    neighbor_counts = np.cumsum(histograms, axis=2)  # [query, tolerance, mismatch_count]
    candidates = {}
    for mismatch_count in range(column_count // 2 + 1):
        outer_count = mismatch_count + 1 + mismatch_count // 3
        for index in range(len(TOLERANCES) - 1):
            inside_counts = neighbor_counts[:, index, mismatch_count]
            with_more_mismatches = neighbor_counts[:, index, outer_count]
            with_more_tolerance = neighbor_counts[:, index + 1, mismatch_count]
            is_isolated = (inside_counts > 0) & (inside_counts == with_more_mismatches)
            is_isolated &= inside_counts == with_more_tolerance
            if is_isolated.sum() >= max(MIN_ISOLATED_ROWS, (inside_counts > 0).sum() / 2):
                candidates[Radius(mismatch_count, index)] = is_isolated
    if not candidates:
        return None, np.zeros(len(distances), bool)
    max_count = max(mask.sum() for mask in candidates.values())
    min_count = 0.9 * max_count - 1
    radius = next(radius for radius, mask in candidates.items() if mask.sum() >= min_count)
    return radius, candidates[radius]


def _have_similar_targets(
    features: np.ndarray,
    distances: np.ndarray,
    radius: Radius,
    queries: np.ndarray,
    targets: np.ndarray,
) -> bool:
    """Return whether copies predict the queries' targets much better than nearest non-copies do.

    This is false for rows that differ in an informative column, such as one concrete mixture
    tested at several ages.
    """
    copy_errors = []
    neighbor_errors = []
    for query, distance in zip(queries, distances, strict=True):
        is_copy = distance[radius.tolerance_index] <= radius.mismatch_count
        coarse_distance = np.where(is_copy, np.inf, _count_mismatches(features, query)[-1])
        is_neighbor = coarse_distance == coarse_distance.min()
        errors = np.abs(targets - targets[query])
        if targets.dtype.kind != "f":
            errors = errors > 0
        copy_errors.append(errors[is_copy].mean())
        neighbor_errors.append(errors[is_neighbor].mean())
    return bool(np.sum(copy_errors) <= MAX_TARGET_ERROR_RATIO * np.sum(neighbor_errors))


def _compute_match_probabilities(
    coordinates: np.ndarray, queries: np.ndarray, radius: Radius
) -> np.ndarray:
    """Return the fraction of rows that match each query's value, as [query_count, column_count]."""
    differences = (_compute_differences(coordinates, slice(None), [query]) for query in queries)
    return np.stack([(difference <= radius.tolerance).mean(axis=1) for difference in differences])


def _hash_pairs(
    coordinates: np.ndarray, radius: Radius, matching_columns: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield pairs of copies by locality-sensitive hashing on randomly shifted grids.

    Each round compares rows that fall in the same grid cell. `matching_columns` is a mask
    [query_count, column_count] of the columns in which each query row matches its farthest copy.
    """
    rng = np.random.default_rng(0)
    row_count = coordinates.shape[1]
    is_one_round_enough = not radius.tolerance and (matching_columns == matching_columns[0]).all()
    round_count = 1 if is_one_round_enough else HASH_ROUNDS
    for round_index in range(round_count):
        key_columns = np.flatnonzero(matching_columns[round_index % len(matching_columns)])
        if round_index % 2:  # Other copies may differ in other columns than the detected ones.
            key_columns = rng.permutation(key_columns)[: (len(key_columns) + 1) // 2]
        grid_coordinates = coordinates[key_columns]
        if radius.tolerance:
            offsets = rng.random((len(key_columns), 1))
            grid_coordinates = np.floor(
                grid_coordinates / (CELL_WIDTH * radius.tolerance) + offsets
            )
        grid_frame = pd.DataFrame(grid_coordinates.T + 0.0)  # Adding 0 converts -0.0 to 0.0.
        keys = pd.util.hash_pandas_object(grid_frame, index=False).to_numpy()
        order = rng.permutation(row_count)
        order = order[np.argsort(keys[order], kind="stable")]
        pairs = np.stack([order[:-1], order[1:]])
        sorted_keys = keys[order]
        pairs = pairs[:, sorted_keys[:-1] == sorted_keys[1:]]
        differences = _compute_differences(coordinates, pairs[0], pairs[1])
        mismatch_counts = (differences > radius.tolerance).sum(axis=0)
        yield pairs[:, mismatch_counts <= radius.mismatch_count]
