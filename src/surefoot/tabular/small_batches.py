"""Converts a few records (rows as dicts) to columns of Python values, to predict without pandas."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from surefoot.tabular.readers.table_files import normalize_column_name

MAX_FAST_PATH_ROWS = 32  # Up to this size, Python loops are faster than pandas.


def extract_small_batch(inputs: Any) -> dict[str, tuple[Any, ...]]:
    """Transpose a small batch of records into columns.

    Args:
        inputs: A DataFrame, a record or a list of records. Any other input gives an empty result.

    Returns:
        The values of each column, by normalized name. The result is empty unless `inputs` has 1 to
        `MAX_FAST_PATH_ROWS` records with the same distinct keys in the same order.
    """
    records = _extract_records(inputs)
    if not records:
        return {}
    names = [normalize_column_name(name) for name in records[0]]
    rows = [record.values() for record in records]
    columns = dict(zip(names, zip(*rows, strict=True), strict=True))
    has_duplicate_names = len(columns) < len(names)
    return {} if has_duplicate_names else columns


def _extract_records(inputs: Any) -> Sequence[Mapping[Any, Any]]:
    """Return the records of a small batch, or an empty list for any other input."""
    if isinstance(inputs, pd.DataFrame):
        if len(inputs) > MAX_FAST_PATH_ROWS or not inputs.columns.is_unique:
            return []
        names = inputs.columns.tolist()
        return [dict(zip(names, row, strict=True)) for row in inputs.to_numpy(object)]
    records = [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(records, list | tuple) or len(records) > MAX_FAST_PATH_ROWS:
        return []
    have_equal_keys = all(
        isinstance(record, Mapping) and list(record) == list(records[0]) for record in records
    )
    return records if have_equal_keys else []
