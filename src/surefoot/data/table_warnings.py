"""Warnings about an input table: target leakage, inferred groups and dropped columns."""

import numpy as np

from surefoot.data.examples import Examples
from surefoot.tabular.groups import Grouping
from surefoot.tabular.leakage import find_leaking_columns
from surefoot.tabular.table import ParsedTable

MAX_LEAK_WARNINGS = 5


def list_leak_warnings(examples: Examples, training_indices: np.ndarray) -> list[str]:
    """Check each column of a table for target leakage.

    Args:
        examples: The data set.
        training_indices: The rows to check.

    Returns:
        A warning for each of up to MAX_LEAK_WARNINGS columns. Empty if `examples` is not a table.
    """
    table = examples.table
    if table is None or table.values.shape[1] < 2:
        return []
    values = table.values.iloc[training_indices]
    targets = examples.targets[training_indices]
    leaks = find_leaking_columns(values, targets, bool(examples.classes))
    return [
        f"Possible target leakage: column {name!r} alone predicts {table.target!r}. "
        "Add it to dataset.ignore if it is unavailable at prediction time."
        for name in leaks[:MAX_LEAK_WARNINGS]
    ]


def list_column_warnings(table: ParsedTable, grouping: Grouping) -> list[str]:
    """Warn about automatic decisions on columns. Only the scikit-learn estimators emit these.

    Args:
        table: The input table, with the reason for each dropped column.
        grouping: The groups of rows that must stay in one data split.

    Returns:
        A warning for each inferred group column, and one for all columns that were dropped without
        the user's request.
    """
    dropped = [
        f"{name!r} ({reason})"
        for name, reason in table.dropped_columns.items()
        if reason not in ("ignored", "group", "row id")
    ]
    warnings = [
        f"Rows that share a value of column {name!r} are one group, and share a split. List it in "
        "dataset.categories if new rows will have the same values."
        for name in grouping.inferred_columns
    ]
    if dropped:
        warnings.append(
            f"Columns that are not features: {', '.join(dropped)}. List a column in "
            "dataset.numbers, dataset.categories or dataset.text to use it, or in dataset.ignore."
        )
    return warnings
