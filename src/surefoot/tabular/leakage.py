"""Target leakage detection with Chatterjee's (2021) rank correlation coefficient xi.

A column leaks if it alone nearly determines the target, as one recorded after the outcome does.
"""

import numpy as np
import pandas as pd

MAX_SAMPLE_SIZE = 5000
MIN_LEAKAGE_CORRELATION = 0.9


def find_leaking_columns(
    values: pd.DataFrame, targets: np.ndarray, is_classification: bool
) -> list[str]:
    """Find the columns of which the target is nearly a function.

    When the rows are sorted by such a column, consecutive targets differ much less than they do
    in a random order.

    Args:
        values: The parsed feature columns.
        targets: Class indices or regression targets [row_count].
        is_classification: Whether `targets` are class indices, which have no order.

    Returns:
        The names of the columns whose xi exceeds `MIN_LEAKAGE_CORRELATION`.
    """
    # Shuffle, since tied rows would otherwise keep the order of a file sorted by its target.
    indices = np.random.default_rng(0).permutation(len(values))[:MAX_SAMPLE_SIZE]
    ranks = pd.Series(targets[indices]).rank().to_numpy()
    max_variation = (1 - MIN_LEAKAGE_CORRELATION) * _compute_variation(ranks, is_classification)
    names = []
    for name, column in values.iloc[indices].items():
        codes, _ = pd.factorize(column, sort=True)
        order = np.argsort(codes, kind="stable")
        if _compute_variation(ranks[order], is_classification) < max_variation:
            names.append(str(name))
    return names


def _compute_variation(ranks: np.ndarray, is_classification: bool) -> float:
    """Return the number of class changes along `ranks`, or for regression their total variation."""
    steps = np.abs(np.diff(ranks))
    if is_classification:
        return float((steps > 0).sum())
    return float(steps.sum())
