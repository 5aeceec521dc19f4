"""The quantiles and nonconformity scores of split conformal prediction (Vovk et al. 2005)."""

import math

import numpy as np


def compute_conformal_quantile(scores: np.ndarray, coverage: float) -> float:
    """Compute the quantile of nonconformity scores, with the finite-sample correction.

    Args:
        scores: The score of each calibration row.
        coverage: The target coverage, in (0, 1).

    Returns:
        A value that the score of an exchangeable new row does not exceed, with probability at
        least `coverage`. It is infinite if there are too few scores.

    Examples:
        >>> compute_conformal_quantile(np.arange(1.0, 20.0), 0.9)
        18.0
    """
    rank = compute_conformal_rank(len(scores), coverage)
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else math.inf


def compute_conformal_rank(row_count: int, coverage: float) -> int:
    """Compute the rank of the conformal quantile, ⌈(n + 1) × coverage⌉.

    Args:
        row_count: The number of scores, n.
        coverage: The target coverage, in (0, 1).

    Returns:
        The 1-based rank in ascending order. It exceeds n if there are too few scores.
    """
    return math.ceil(round((row_count + 1) * coverage, 9))  # `round` removes floating-point error.


def compute_min_calibration_rows(coverage: float) -> int:
    """Compute the minimum number of calibration rows for a finite conformal quantile.

    Args:
        coverage: The target coverage, in (0, 1).

    Returns:
        The row count.

    Examples:
        >>> compute_min_calibration_rows(0.9)
        9
    """
    return math.ceil(round(coverage / (1 - coverage), 9))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalize logits to log-probabilities.

    Args:
        logits: `[N, C]`.

    Returns:
        The log-probabilities, `[N, C]`.
    """
    return logits - _compute_log_sum_exp(logits)


def compute_nonconformity_scores(logits: np.ndarray) -> np.ndarray:
    """Compute each class's nonconformity score, log((1 − p) / p).

    It orders labels as 1 − p does, but does not tie confident rows where p would round to 1.

    Args:
        logits: `[N, C]`.

    Returns:
        The scores, `[N, C]`.
    """
    log_p = log_softmax(logits.astype(np.float64))
    is_top_class = np.arange(log_p.shape[1]) == log_p.argmax(1)[:, None]
    other_log_p = np.where(is_top_class, -np.inf, log_p)
    # For the top class, 1 − p is the sum of the other probabilities, which avoids cancellation.
    log_complement = np.where(
        is_top_class, _compute_log_sum_exp(other_log_p), np.log1p(-np.exp(other_log_p))
    )
    return log_complement - log_p


def _compute_log_sum_exp(logits: np.ndarray) -> np.ndarray:
    # The call overhead of SciPy's `logsumexp` exceeds the time to calibrate one row.
    return np.logaddexp.reduce(logits, axis=1, keepdims=True)
