"""NumPy implementations of calibration, selective-prediction and ranking metrics."""

import numpy as np

BIN_COUNT = 15  # The confidence bins of the reliability curve and the expected calibration error.
Z_95 = 1.96  # The half-width of a standard normal's 95% interval.


def compute_risk_coverage_curve(confidence: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Compute the risk–coverage curve (El-Yaniv and Wiener 2010).

    Args:
        confidence: Each row's confidence, `[N]`.
        losses: Each row's loss, `[N]`.

    Returns:
        The mean loss of the 1, 2, ..., N most confident rows, `[N]`. Rows of equal confidence
        each count with their mean loss.

    Examples:
        >>> curve = compute_risk_coverage_curve(np.array([0.9, 0.5, 0.5]), np.array([0, 1, 0]))
        >>> curve.round(2).tolist()
        [0.0, 0.25, 0.33]
    """
    _, ranks, tie_counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    mean_losses = np.bincount(ranks, losses) / tie_counts
    sorted_losses = np.repeat(mean_losses, tie_counts)
    return sorted_losses.cumsum() / np.arange(1, len(losses) + 1)


def compute_aurc(confidence: np.ndarray, losses: np.ndarray) -> float:
    """Compute the area under the risk–coverage curve (Geifman et al. 2019).

    Args:
        confidence: Each row's confidence, `[N]`.
        losses: Each row's loss, `[N]`.

    Returns:
        The area. Lower is better.
    """
    return float(compute_risk_coverage_curve(confidence, losses).mean())


def compute_reliability_curve(
    confidence: np.ndarray, is_correct: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Compute the points of a reliability diagram, with bins of equal width.

    Args:
        confidence: The probability of each row's prediction, `[N]`.
        is_correct: Whether each prediction is correct, `[N]`.

    Returns:
        The mean confidence, the accuracy and the row count of each non-empty bin.
    """
    bin_indices = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    row_counts = np.bincount(bin_indices)
    has_rows = row_counts > 0
    confidence_sums = np.bincount(bin_indices, confidence)[has_rows]
    correct_counts = np.bincount(bin_indices, is_correct)[has_rows]
    row_counts = row_counts[has_rows]
    return confidence_sums / row_counts, correct_counts / row_counts, row_counts


def compute_ece(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Compute the expected calibration error (Naeini et al. 2015).

    Args:
        confidence: The probability of each row's prediction, `[N]`.
        is_correct: Whether each prediction is correct, `[N]`.

    Returns:
        The mean absolute difference of confidence and accuracy, with bins weighted by row count.
    """
    mean_confidence, accuracy, row_counts = compute_reliability_curve(confidence, is_correct)
    return float(np.average(np.abs(mean_confidence - accuracy), weights=row_counts))


def compute_gaussian_nll(residuals: np.ndarray, std: np.ndarray) -> float:
    """Compute the Gaussian negative log-likelihood.

    Args:
        residuals: Each row's target minus its prediction, `[N]`.
        std: Each row's predictive standard deviation, `[N]`.

    Returns:
        The mean over the rows, in nats.
    """
    return float(np.mean(np.log(2 * np.pi * std**2) + (residuals / std) ** 2) / 2)


def compute_auroc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Compute the area under the ROC curve.

    Args:
        scores: Each row's score, `[N]`. Higher indicates a positive row.
        is_positive: Whether each row is positive, `[N]`.

    Returns:
        The probability that a positive row scores higher than a negative one. A tie counts half.
    """
    true_positives, false_positives = _count_positives_by_threshold(scores, is_positive)
    pair_count = true_positives[-1] * false_positives[-1]
    return float(np.trapezoid(true_positives, false_positives) / pair_count)


def compute_average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Compute the average precision, without interpolation.

    Args:
        scores: Each row's score, `[N]`. Higher indicates a positive row.
        is_positive: Whether each row is positive, `[N]`.

    Returns:
        The mean of the precision at each threshold, weighted by the increase in recall.
    """
    true_positives, false_positives = _count_positives_by_threshold(scores, is_positive)
    predicted_positives = true_positives + false_positives
    precision = true_positives[1:] / predicted_positives[1:]
    return float(np.diff(true_positives) @ precision / true_positives[-1])


def compute_fpr95(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Compute the false positive rate at a true positive rate of 95%.

    Args:
        scores: Each row's score, `[N]`. Higher indicates a positive row.
        is_positive: Whether each row is positive, `[N]`.

    Returns:
        The false positive rate at the highest threshold that detects 95% of the positive rows.
    """
    true_positives, false_positives = _count_positives_by_threshold(scores, is_positive)
    threshold_index = np.argmax(true_positives >= 0.95 * true_positives[-1])
    return float(false_positives[threshold_index] / false_positives[-1])


def _count_positives_by_threshold(
    scores: np.ndarray, is_positive: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true and false positive counts at each descending threshold, starting from 0."""
    _, ranks = np.unique(-scores, return_inverse=True)
    true_positives = np.bincount(ranks, is_positive).cumsum()
    false_positives = np.bincount(ranks, ~is_positive).cumsum()
    return np.append(0, true_positives), np.append(0, false_positives)


def compute_mean(values: np.ndarray) -> float:
    """Compute the mean of an array that may be empty.

    Args:
        values: The array.

    Returns:
        The mean; or NaN, without a warning, if `values` is empty.
    """
    return float(values.mean()) if len(values) else np.nan


def compute_paired_half_width(
    model_values: np.ndarray,
    baseline_values: np.ndarray,
    model_mask: np.ndarray | bool = True,
    baseline_mask: np.ndarray | bool = True,
) -> float:
    """Compute the 95% confidence interval of a paired difference of means (delta method).

    Args:
        model_values: The model's value for each row, `[N]`.
        baseline_values: The baseline's value for each of the same rows, `[N]`.
        model_mask: Whether each row counts in the model's mean. Defaults to all.
        baseline_mask: Whether each row counts in the baseline's mean. Defaults to all.

    Returns:
        The interval's half-width.
    """
    model_influence = _compute_influence(model_values, model_mask)
    baseline_influence = _compute_influence(baseline_values, baseline_mask)
    differences = model_influence - baseline_influence
    return float(Z_95 * differences.std() / np.sqrt(len(differences)))


def _compute_influence(values: np.ndarray, row_mask: np.ndarray | bool) -> np.ndarray:
    """Return the influence function of the masked mean at each row."""
    return row_mask * (values - values.mean(where=row_mask)) / np.mean(row_mask)
