"""Early exit: averages an ensemble's M members (networks) one at a time, until a row is decided.

A row exits once its top-2 margin, the difference between its two largest mean probabilities,
exceeds a threshold.
"""

from collections.abc import Callable, Sequence

import numpy as np

# The minimum margin, in probability summed over members, at which a row may exit. Without it, a
# small validation set on which the members happen to agree would let every row exit after one.
MIN_SUMMED_MARGIN = 0.5


def fit_exit_margins(log_probabilities: np.ndarray) -> list[float]:
    """Fit the early-exit thresholds on validation rows.

    The threshold after k members is the largest top-2 margin of any row whose predicted class,
    after k or more members, differs from the full ensemble's. It is at least
    `MIN_SUMMED_MARGIN / k`.

    Args:
        log_probabilities: The members' outputs, `[M, N, C]`.

    Returns:
        The margin above which a row exits after 1, ..., M − 1 members.
    """
    member_counts = np.arange(1, len(log_probabilities) + 1)
    running_means = np.exp(log_probabilities).cumsum(0) / member_counts[:, None, None]
    disagrees = running_means.argmax(2) != running_means[-1].argmax(1)
    thresholds = np.where(disagrees, _compute_margin(running_means), 0).max(1, initial=0)
    # Fewer members are never more reliable, so a later disagreement raises earlier thresholds too.
    thresholds = np.maximum.accumulate(thresholds[::-1])[::-1]
    thresholds = np.maximum(thresholds, MIN_SUMMED_MARGIN / member_counts)
    return thresholds[:-1].tolist()


def average_with_early_exit(
    run_member: Callable[[int, np.ndarray], np.ndarray],
    exit_margins: Sequence[float],
    row_count: int,
) -> np.ndarray:
    """Average the members' probabilities, and skip the remaining members for rows that exit.

    Args:
        run_member: Maps a member index and n row indices to log-probabilities, `[n, C]`.
        exit_margins: The margin above which a row exits after 1, ..., M − 1 members.
        row_count: The number of rows, N.

    Returns:
        The logarithm of each row's mean probabilities, `[N, C]`.
    """
    active_rows = np.arange(row_count)
    log_sums = run_member(0, active_rows).copy()
    member_counts = np.ones(row_count)
    for index, threshold in enumerate(exit_margins, start=1):
        margins = _compute_margin(np.exp(log_sums[active_rows])) / index
        active_rows = active_rows[margins <= threshold]
        if not len(active_rows):
            break
        log_sums[active_rows] = np.logaddexp(log_sums[active_rows], run_member(index, active_rows))
        member_counts[active_rows] += 1
    return log_sums - np.log(member_counts)[:, None]


def _compute_margin(probabilities: np.ndarray) -> np.ndarray:
    """Return the difference between the two largest values along the last axis."""
    partitioned = np.partition(probabilities, -2)
    return partitioned[..., -1] - partitioned[..., -2]
