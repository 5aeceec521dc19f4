"""Groups dependent rows: duplicates, and rows with equal values in an id column such as `patient`.

If such rows were in different data splits (training, test and so on), a model would be scored on
rows that it has memorized.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from surefoot.tabular.duplicates import find_duplicates, merge_groups

# An inferred id column is ignored if it would put a greater fraction of the rows in one group.
MAX_GROUP_FRACTION = 0.2
# Duplicates do not merge the id groups if the result would exceed this multiple of the size limit.
DUPLICATE_SIZE_FACTOR = 2


@dataclass(frozen=True)
class Grouping:
    """The groups of rows that must each stay within one split.

    Attributes:
        groups: Each row's group [row_count], numbered from 0.
        notes: Messages that describe the grouping to the user.
        inferred_columns: The automatically detected id columns that grouped rows. The column in the
            config key `dataset.group` is not included.
        has_duplicates_across_groups: Whether duplicates remain in different groups, because
            merging those would exceed the size limit.
    """

    groups: np.ndarray
    notes: list[str]
    inferred_columns: list[str]
    has_duplicates_across_groups: bool = False


def find_groups(
    values: pd.DataFrame,
    targets: np.ndarray,
    ids: pd.DataFrame,
    group_column: str | None = None,
    text_columns: Sequence[str] = (),
) -> Grouping:
    """Group the rows by their ids, and then merge the groups that contain duplicates.

    Args:
        values: The features, as floats, timestamps or values of any other type.
        targets: Class indices as integers, or regression targets as floats.
        ids: The id columns. Rows with an equal value in any of them are in one group.
        group_column: The column of `ids` that `dataset.group` names. It has no group size limit.
        text_columns: The names of the columns of `values` that contain free text.

    Returns:
        The groups, and notes on how they were formed.
    """
    groups = np.arange(len(values))
    notes = []
    inferred_columns = []
    for name in sorted(ids, key=lambda name: name != group_column):  # `group_column` is first.
        merged = merge_groups(groups, pd.factorize(ids[name])[0])
        max_size = int(np.bincount(merged).max())
        if name != group_column and max_size > _compute_size_limit(groups):
            notes.append(
                f"Rows with the same {name} may be in different splits: grouping by it would put "
                f"{max_size:,} rows in one group. Set dataset.group to group by it anyway."
            )
        elif merged.max() < groups.max():
            groups = merged
            notes.append(
                f"Rows with the same {name} are kept in one split: {groups.max() + 1:,} groups."
            )
            if name != group_column:
                inferred_columns.append(name)

    merged = merge_groups(groups, find_duplicates(values, targets, text_columns))
    has_ids = groups.max() + 1 < len(groups)
    if has_ids and np.bincount(merged).max() > DUPLICATE_SIZE_FACTOR * _compute_size_limit(groups):
        notes.append(
            "Duplicate rows would merge most groups into one, so they remain in different splits "
            "and the held-out metrics are optimistic. Remove the duplicates to get a guarantee."
        )
        return Grouping(groups, notes, inferred_columns, has_duplicates_across_groups=True)
    duplicate_count = groups.max() - merged.max()
    if duplicate_count:
        notes.append(
            f"Duplicates and near-duplicates are kept in one split: {duplicate_count:,} found."
        )
    return Grouping(merged, notes, inferred_columns)


def _compute_size_limit(groups: np.ndarray) -> float:
    """Return the maximum group size, which is at least that of the largest existing group."""
    return max(MAX_GROUP_FRACTION * len(groups), int(np.bincount(groups).max()))
