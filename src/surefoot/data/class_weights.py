"""Detects sample weights that are constant within each class."""

import numpy as np


def find_class_weights(
    weights: np.ndarray, labels: np.ndarray, class_count: int
) -> np.ndarray | None:
    """Convert sample weights to class weights, if they depend only on the class.

    Training on such weights would distort the probabilities. As misclassification costs they give
    the same decisions, and the probabilities stay calibrated.

    Args:
        weights: Positive sample weights, `[N]`.
        labels: The class indices, `[N]`.
        class_count: The number of classes. A class without rows gets the minimum weight.

    Returns:
        Each class's weight divided by the minimum. None if the weights are all equal, or vary
        within a class.

    Examples:
        >>> find_class_weights(np.array([0.5, 2.0, 0.5]), np.array([0, 1, 0]), 2).tolist()
        [1.0, 4.0]
    """
    class_weights = np.full(class_count, weights.min())
    class_weights[labels] = weights
    if np.ptp(weights) == 0 or not np.allclose(weights, class_weights[labels], rtol=1e-6, atol=0):
        return None
    return class_weights / weights.min()
