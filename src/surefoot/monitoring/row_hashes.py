"""Hashes a model's training rows, so that it can recognize them in a later batch.

A group is a set of dependent rows, such as duplicates. Equal hashes in different groups are chance
collisions. A tolerant hash rounds the features or omits dates, so it survives small changes.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import bdtrc

from surefoot.tabular.column_layout import ColumnLayout
from surefoot.tabular.row_hashing import hash_array_rows

ROUNDING_STEPS_PER_UNIT = 256  # The grid to which a table's scaled features are rounded.
# A tolerant hash is used only if at most this fraction of independent rows collide under it.
MAX_COLLISION_RATE = 0.01
REUSE_P_VALUE = 1e-3  # The significance level at which matching hashes mean reused training rows.


@dataclass(frozen=True)
class RowHasher:
    """Maps each row of preprocessed inputs to 64 bits.

    Attributes:
        feature_indices: The features of a table to hash, or None for all.
        is_rounded: Whether features are rounded first, so that export as text preserves the hash.
        reads_files: Whether an image is hashed by its file instead of its pixels.
    """

    feature_indices: list[int] | None = None
    is_rounded: bool = False
    reads_files: bool = False

    def hash_rows(self, values: np.ndarray) -> np.ndarray:
        """Return an int64 hash for each row.

        Args:
            values: `[row_count, width]`: a table's features, or the bytes of any other input.
        """
        if self.feature_indices is not None:
            values = values[:, self.feature_indices]
        if self.is_rounded:
            # Adding 0 converts -0.0 to 0.0.
            values = (values * ROUNDING_STEPS_PER_UNIT).round() + 0.0
        return hash_array_rows(values)


@dataclass(frozen=True)
class RowHashes:
    """The distinct hashes of the training rows.

    Attributes:
        hasher: Computes comparable hashes for new rows.
        unique: The hashes that occur in one group of dependent rows only.
        recurring: The hashes that occur in several groups, by chance.
        unique_rate: An upper bound on the probability that a new row's hash is in `unique`.
    """

    hasher: RowHasher
    unique: np.ndarray
    recurring: np.ndarray
    unique_rate: float

    @classmethod
    def from_rows(
        cls, values: np.ndarray, groups: np.ndarray, layout: ColumnLayout, reads_files: bool = False
    ) -> Self:
        """Hash rows with the most tolerant hasher that keeps independent groups distinct.

        Args:
            values: `[row_count, width]`: a table's features, or the bytes of any other input.
            groups: Each row's group index, `[row_count]`.
            layout: Maps the features to the input columns that they encode.
            reads_files: Whether `values` are the digests of image files.

        Returns:
            The hashes, and the hasher that produced them.
        """
        for hasher in [*_list_tolerant_hashers(layout), RowHasher(reads_files=reads_files)]:
            hashes, group_counts = _count_groups_per_hash(hasher.hash_rows(values), groups)
            if _compute_collision_rate(group_counts) <= MAX_COLLISION_RATE:
                break
        unique_rate = 0.0
        if group_counts.max() > 1 or _has_partial_collisions(hasher, values, groups, layout):
            unique_rate = _estimate_unique_rate(group_counts)
        is_unique = group_counts == 1
        return cls(hasher, hashes[is_unique], hashes[~is_unique], unique_rate)

    def find_reused_rows(self, hashes: np.ndarray) -> np.ndarray:
        """Find the training rows in a batch.

        Args:
            hashes: The batch's row hashes, from `hasher`.

        Returns:
            A mask of the matching rows. It is all false if chance explains the matches.
        """
        matches_unique = np.isin(hashes, self.unique)
        matches_recurring = np.isin(hashes, self.recurring)
        match_count = len(np.unique(hashes[matches_unique]))
        row_count = len(np.unique(hashes[~matches_recurring])) + int(matches_recurring.sum())
        # `bdtrc` is the binomial survival function.
        if not match_count or bdtrc(match_count - 1, row_count, self.unique_rate) > REUSE_P_VALUE:
            return np.zeros(len(hashes), bool)
        return matches_unique | matches_recurring

    def estimate_chance_matches(self, distinct_count: int) -> float:
        """Estimate how many rows of a batch share one row's hash by chance.

        The estimate applies to a row whose hash is not in `recurring`.

        Args:
            distinct_count: The number of independent rows in the batch.

        Returns:
            The expected number of collisions.
        """
        # A pair's collision rate is estimated from the training rows, with add-one smoothing.
        pair_count = len(self.unique) ** 2 / 2
        return distinct_count * (len(self.recurring) + 1) / max(pair_count, 1)


def _count_groups_per_hash(hashes: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `hashes`, and the number of groups in which each occurs."""
    order = np.lexsort((groups, hashes))
    sorted_hashes = hashes[order]
    differs_from_previous = (np.diff(sorted_hashes) != 0) | (np.diff(groups[order]) != 0)
    is_first = np.r_[True, differs_from_previous]
    return np.unique(sorted_hashes[is_first], return_counts=True)


def _compute_collision_rate(group_counts: np.ndarray) -> float:
    """Return the fraction of the (hash, group) pairs whose hash also occurs in another group."""
    return float(group_counts[group_counts > 1].sum() / group_counts.sum())


def _estimate_unique_rate(group_counts: np.ndarray) -> float:
    """Return an upper confidence bound on the total probability of the hashes that occur once."""
    # Good-Turing: that probability is the fraction of the rows whose hash occurs twice.
    match_count = 2 * (group_counts == 2).sum()
    # A margin of four Poisson standard deviations, and a constant for counts near 0.
    upper_bound = match_count + 4 * np.sqrt(match_count) + 8
    return min(1.0, float(upper_bound / group_counts.sum()))


def _has_partial_collisions(
    hasher: RowHasher, values: np.ndarray, groups: np.ndarray, layout: ColumnLayout
) -> bool:
    """Return whether independent rows of a table often collide when half the features are hashed.

    If so, a new row may match in all features by chance, even though no training rows did.
    """
    if not layout.has_columns:
        return False
    feature_indices = hasher.feature_indices or list(range(values.shape[1]))
    partial_hasher = replace(hasher, feature_indices=feature_indices[::2])
    _, group_counts = _count_groups_per_hash(partial_hasher.hash_rows(values), groups)
    return _compute_collision_rate(group_counts) > MAX_COLLISION_RATE


def _list_tolerant_hashers(layout: ColumnLayout) -> list[RowHasher]:
    """Return a table's approximate hashers, the most tolerant first."""
    if not layout.has_columns:
        return []
    hashers = [RowHasher(is_rounded=True)]
    is_date_column = np.array([encoder.kind == "date" for encoder in layout.encoders])
    is_date_feature = is_date_column[layout.feature_to_column]
    if is_date_feature.any() and not is_date_feature.all():
        # This hasher omits the dates, because an export may update them.
        hashers.insert(0, RowHasher(np.flatnonzero(~is_date_feature).tolist(), is_rounded=True))
    return hashers
