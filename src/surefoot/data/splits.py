"""Splits rows into training, validation, calibration and test rows, at random or by time.

A group is a set of dependent rows, such as duplicates or the rows of one patient. An independent
row is a group of its own.
"""

import math
from dataclasses import dataclass

import numpy as np

# Classes with fewer rows form one stratum together. Stratifying each would ensure that a held-out
# row's class is in the training split, which is not true of a new row.
MIN_STRATUM_SIZE = 50
# Of the groups that span a time boundary, the fraction that is assigned to the later split.
LATE_GROUP_FRACTION = 0.25


@dataclass(frozen=True)
class Splits:
    """Disjoint, sorted row indices.

    Attributes:
        train: The rows that fit the weights and the preprocessor.
        validation: The rows for every selection: checkpoints, temperature and thresholds.
        calibration: The rows that only set the conformal quantiles and bound the error rate.
        test: The rows that only measure the final metrics.
    """

    train: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Fold:
    """The indices of the rows on which one network of an ensemble trains and validates.

    Attributes:
        train: Its training rows. An oversampled row occurs twice.
        validation: Its validation rows.
    """

    train: np.ndarray
    validation: np.ndarray


@dataclass(frozen=True)
class Splitter:
    """Holds out whole groups of rows, so that a held-out row is exchangeable with a new one.

    Attributes:
        validation: The fraction of the non-test groups in the validation split.
        calibration: The fraction of the non-test groups in the calibration split.
        test: The fraction of all groups in the test split.
        keep: The subsampling fraction, in (0, 1]. A split by time keeps the latest rows.
        seed: The seed of all random draws.
    """

    validation: float
    calibration: float
    test: float
    keep: float
    seed: int

    def split_randomly(
        self, groups: np.ndarray, labels: np.ndarray | None, test_rows: np.ndarray | None
    ) -> Splits:
        """Assign each group to a random split.

        Args:
            groups: Each row's group index, `[N]`.
            labels: The class indices to stratify by, `[N]`, or None.
            test_rows: The indices of a predefined test split, or None.

        Returns:
            The splits.
        """
        rows = np.arange(len(groups))
        # `pool` and its parts contain one row of each group.
        if test_rows is None:
            test, pool = _split_fraction(self._shuffle_groups(rows, groups, labels), self.test)
            test, _ = _split_fraction(test, self.keep)
            test = _expand_to_groups(test, rows, groups)
        else:
            rows = np.setdiff1d(rows, test_rows)
            pool = self._shuffle_groups(rows, groups, labels)
            test, _ = _split_fraction(shuffle_stratified(test_rows, labels, self.seed), self.keep)
            test = np.sort(test)
        pool, _ = _split_fraction(pool, self.keep)
        validation, remainder = _split_fraction(pool, self.validation)
        calibration, train = _split_fraction(remainder, self.calibration, total_count=len(pool))
        return Splits(
            train=_expand_to_groups(train, rows, groups),
            validation=_expand_to_groups(validation, rows, groups),
            calibration=_expand_to_groups(calibration, rows, groups),
            test=test,
        )

    def split_by_time(
        self,
        times: np.ndarray,
        groups: np.ndarray,
        labels: np.ndarray | None,
        test_rows: np.ndarray | None,
    ) -> Splits:
        """Test on the latest rows, and calibrate on the rows before them.

        No timestamp and no group is in two splits, so some rows of a group that spans a boundary
        are dropped. The validation rows are a random sample of the earliest period.

        Args:
            times: The rank of each row's timestamp, `[N]`.
            groups: Each row's group index, `[N]`.
            labels: The class indices to stratify the validation rows by, `[N]`, or None.
            test_rows: The indices of a predefined test split, or None.

        Returns:
            The splits.
        """
        rows = np.arange(len(times))
        if test_rows is None:
            kept, _ = _split_latest(rows, times, self.keep)
            test_rows, earlier = self._separate_groups(
                *_split_latest(kept, times, self.test), groups
            )
        else:
            earlier, _ = _split_latest(np.setdiff1d(rows, test_rows), times, self.keep)
        calibration, earlier = _split_latest(earlier, times, self.calibration)
        calibration, earlier = self._separate_groups(calibration, earlier, groups)
        train, validation = self.split_validation(earlier, groups, labels)
        return Splits(train, validation, calibration, np.sort(test_rows))

    def split_validation(
        self, rows: np.ndarray, groups: np.ndarray, labels: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Hold out random groups for validation.

        Args:
            rows: The indices of the rows to split.
            groups: The group index of every row of the data set.
            labels: The class indices to stratify by, or None.

        Returns:
            The indices of the training rows and of the validation rows.
        """
        pool = self._shuffle_groups(rows, groups, labels)
        validation, train = _split_fraction(pool, self.validation)
        return _expand_to_groups(train, rows, groups), _expand_to_groups(validation, rows, groups)

    def _separate_groups(
        self, late_rows: np.ndarray, early_rows: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each group that occurs in both arrays, drop its rows from one of them at random."""
        spanning_groups = np.intersect1d(groups[late_rows], groups[early_rows])
        shuffled_groups = np.random.default_rng(self.seed).permutation(spanning_groups)
        late_groups, early_groups = _split_fraction(shuffled_groups, LATE_GROUP_FRACTION)
        is_late_dropped = np.isin(groups[late_rows], early_groups)
        is_early_dropped = np.isin(groups[early_rows], late_groups)
        return late_rows[~is_late_dropped], early_rows[~is_early_dropped]

    def _shuffle_groups(
        self, rows: np.ndarray, groups: np.ndarray, labels: np.ndarray | None
    ) -> np.ndarray:
        """Return one row of each group, in stratified random order."""
        return shuffle_stratified(sample_one_per_group(rows, groups, self.seed), labels, self.seed)


def sample_one_per_group(rows: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Sample one row of each group.

    Args:
        rows: The indices of the rows to sample from.
        groups: The group index of every row of the data set.
        seed: The seed of the sample.

    Returns:
        The sampled row indices, in ascending order.
    """
    shuffled_rows = np.random.default_rng(seed).permutation(rows)
    _, first_occurrences = np.unique(groups[shuffled_rows], return_index=True)
    return np.sort(shuffled_rows[first_occurrences])


def shuffle_stratified(rows: np.ndarray, labels: np.ndarray | None, seed: int) -> np.ndarray:
    """Shuffle rows so that every contiguous slice has the overall class proportions.

    Args:
        rows: The row indices.
        labels: The class index of every row of the data set. None shuffles without stratification.
        seed: The seed of the order.

    Returns:
        A permutation of `rows`.
    """
    rng = np.random.RandomState(seed)  # The generator of scikit-learn's `train_test_split`.
    rows = rows[rng.permutation(len(rows))]
    if labels is None:
        return rows
    row_labels = labels[rows]
    class_sizes = np.bincount(row_labels)[row_labels]
    strata = np.where(class_sizes >= MIN_STRATUM_SIZE, row_labels, -1)
    sort_keys = np.empty(len(rows))  # Each stratum's keys are evenly spaced in (0, 1].
    for stratum, size in zip(*np.unique(strata, return_counts=True), strict=True):
        # A small stratum gets a random offset, or its last row would always be a training row.
        offset = 1 if size >= MIN_STRATUM_SIZE else 1 - rng.random()
        sort_keys[strata == stratum] = (np.arange(size) + offset) / size
    return rows[np.argsort(sort_keys, kind="stable")]


def _split_fraction(
    values: np.ndarray, fraction: float, total_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split after the first ⌈fraction × total_count⌉ values. It defaults to `len(values)`."""
    count = _compute_split_size(fraction, total_count or len(values))
    return values[:count], values[count:]


def _split_latest(
    rows: np.ndarray, times: np.ndarray, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the latest `fraction` of `rows`, including ties, and the earlier rows."""
    count = _compute_split_size(fraction, len(rows))
    row_times = times[rows]
    start_time = np.sort(row_times)[-count] if count else np.inf
    is_late = row_times >= start_time
    return rows[is_late], rows[~is_late]


def _compute_split_size(fraction: float, total_count: int) -> int:
    return math.ceil(round(fraction * total_count, 6))  # `round` removes floating-point error.


def _expand_to_groups(selected: np.ndarray, rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return all of `rows` that are in the group of a `selected` row."""
    return rows[np.isin(groups[rows], groups[selected])]
