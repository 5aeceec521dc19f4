"""Stratified, grouped k-fold partitions of the training rows, and oversampling within a fold.

A group is a set of dependent rows, such as duplicates or the rows of one patient.
"""

import numpy as np
import pandas as pd

from surefoot.data.splits import Fold
from surefoot.errors import SurefootError

MAX_VALIDATION_ROWS = 4096  # The approximate limit for each fold of `create_bagging_folds`.


def partition_folds(
    rows: np.ndarray,
    labels: np.ndarray | None,
    groups: np.ndarray,
    method: str,
    fold_count: int,
    min_group_count: int = 2,
) -> list[Fold]:
    """Partition rows into folds with disjoint validation rows. No group is split.

    The folds are stratified, so that each has every class even if the rows are sorted by label.

    Args:
        rows: The indices of the rows to partition.
        labels: The value to stratify by for every row of the data set, or None.
        groups: The group index of every row of the data set.
        method: "block" holds out contiguous groups, and "stride" every `fold_count`-th group.
            "both" returns the folds of both methods.
        fold_count: The number of folds for each method.
        min_group_count: The minimum number of validation groups in a fold.

    Returns:
        `fold_count` folds, or twice as many if `method` is "both".

    Raises:
        SurefootError: If there are too few groups.
    """
    if method == "both":
        block_folds = partition_folds(rows, labels, groups, "block", fold_count, min_group_count)
        stride_folds = partition_folds(rows, labels, groups, "stride", fold_count, min_group_count)
        return block_folds + stride_folds
    group_indices = pd.factorize(groups[rows])[0]
    _, first_occurrences = np.unique(group_indices, return_index=True)
    group_count = len(first_occurrences)
    if group_count < min_group_count * fold_count:
        unit = "training rows" if group_count == len(rows) else "groups of training rows"
        raise SurefootError(
            f"{group_count} {unit} are too few for {fold_count} folds. Use more rows, or fewer "
            "folds."
        )
    first_rows = rows[first_occurrences]
    group_labels = np.zeros(group_count, int) if labels is None else labels[first_rows]
    # Round-robin assignment in label order balances the folds.
    group_folds = np.empty(group_count, int)
    group_folds[np.argsort(group_labels, kind="stable")] = np.arange(group_count) % fold_count
    if method == "block":  # Sorting each class's fold indices makes its folds contiguous.
        for label in np.unique(group_labels):
            has_label = group_labels == label
            group_folds[has_label] = np.sort(group_folds[has_label])
    row_folds = group_folds[group_indices]
    return [Fold(rows[row_folds != index], rows[row_folds == index]) for index in range(fold_count)]


def create_bagging_folds(
    rows: np.ndarray, targets: np.ndarray, groups: np.ndarray, fold_count: int, seed: int
) -> list[Fold]:
    """Create the random folds of a bagged model, stratified by target.

    Each fold has up to about MAX_VALIDATION_ROWS validation rows, and trains on all other rows.

    Args:
        rows: The indices of the training rows.
        targets: The class index or value of every row of the data set.
        groups: The group index of every row of the data set.
        fold_count: The number of folds. It is reduced to the number of groups, but not below 2.
        seed: The seed of the row order.

    Returns:
        Folds whose validation rows are disjoint.
    """
    shuffled_rows = np.random.default_rng(seed).permutation(rows)
    fold_count = max(2, min(fold_count, len(np.unique(groups[rows]))))
    # Take as many rows as the folds can validate on, together with the rest of their groups.
    shuffled_groups = groups[shuffled_rows]
    validation_groups = shuffled_groups[: fold_count * MAX_VALIDATION_ROWS]
    is_validation = np.isin(shuffled_groups, validation_groups)
    validation_rows = shuffled_rows[is_validation]
    folds = partition_folds(
        validation_rows, targets, groups, "stride", fold_count, min_group_count=1
    )
    return [Fold(rows[~np.isin(rows, fold.validation)], np.sort(fold.validation)) for fold in folds]


def oversample_fold(fold: Fold, is_bad: np.ndarray, rng: np.random.Generator | None = None) -> Fold:
    """Duplicate the training rows that are on bad cluster paths (Tao 2019).

    A row's cluster path is its cluster in each layer. A bad path has unreliable predictions.

    Args:
        fold: The fold to oversample.
        is_bad: Whether each row of `fold.train` is on a bad path.
        rng: If provided, as many random rows are duplicated instead, as a control.

    Returns:
        A fold whose training rows contain each selected row exactly twice.
    """
    is_duplicated = is_bad if rng is None else rng.permutation(is_bad)
    return Fold(np.concatenate([fold.train, fold.train[is_duplicated]]), fold.validation)
