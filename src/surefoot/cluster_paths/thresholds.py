"""The three thresholds that separate good paths from bad ones (Tao 2019), and their grid search.

A row's path is its k-means cluster in each layer of a network. It is good if the row is near its
cluster center in every layer, and every split (a transition between the clusters of consecutive
layers) has enough training rows and validation accuracy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# The candidate values of the three fields of `PathThresholds`, each from strict to lenient.
QUANTILE_GRID = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999, 1.0)
SIZE_GRID = (1000, 500, 200, 100, 50, 20, 10, 5, 2, 1)
ACCURACY_GRID = (
    *(1.0, 0.999, 0.998, 0.997, 0.995, 0.993, 0.99, 0.985, 0.98, 0.97, 0.96, 0.95),
    *(0.93, 0.9, 0.875, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.0),
)
DEFAULT_ERROR_REDUCTION_FACTOR = 5  # The model's error rate over the target for good paths.


@dataclass(frozen=True)
class PathStatistics:
    """The worst value of each thresholded statistic along each row's path. All are `[N]`.

    Attributes:
        quantile: The row's distance to its cluster center, as a quantile level of the training
            rows' distances, rounded up to `QUANTILE_GRID`. Infinite if it exceeds all of them.
        size: The smallest number of training rows on any split.
        accuracy: The lowest validation accuracy of any split. It is NaN, which fails every
            threshold, if a split has no validation rows.
    """

    quantile: Tensor
    size: Tensor
    accuracy: Tensor


@dataclass(frozen=True)
class PathThresholds:
    """The conditions that a good path meets.

    Attributes:
        max_quantile: The maximum distance to the cluster center, as a quantile level of the
            training rows' distances in the same layer.
        min_size: The minimum number of training rows on each split.
        min_accuracy: The minimum validation accuracy of each split.
    """

    max_quantile: float
    min_size: int
    min_accuracy: float

    def is_good(self, statistics: PathStatistics) -> Tensor:
        """Test the rows against all three thresholds.

        Args:
            statistics: The statistics of N rows.

        Returns:
            Whether each row's path is good, `[N]`.
        """
        return (
            (statistics.quantile <= self.max_quantile)
            & (statistics.size >= self.min_size)
            & (statistics.accuracy >= self.min_accuracy)
        )


def compute_default_target_accuracy(accuracy: float) -> float:
    """Compute the default target accuracy of good paths: a fifth of the model's error rate.

    Args:
        accuracy: The model's validation accuracy, in [0, 1].

    Returns:
        The target: 0.998 for an accuracy of 0.99, and 0.94 for 0.7.
    """
    return 1 - (1 - accuracy) / DEFAULT_ERROR_REDUCTION_FACTOR


def search_thresholds(
    statistics: PathStatistics, is_correct: Tensor, target_accuracy: float
) -> PathThresholds | None:
    """Find the thresholds that maximize the number of good rows at a target accuracy.

    Args:
        statistics: The statistics of the N validation rows.
        is_correct: Whether the model classifies each row correctly, `[N]`.
        target_accuracy: The minimum accuracy of the good rows.

    Returns:
        The best thresholds, the strictest in a tie; None if no thresholds reach the target.
    """

    def to_column(grid: tuple[float, ...]) -> Tensor:
        return torch.tensor(grid, dtype=torch.float64, device=is_correct.device)[:, None]

    # Each is [grid size, N].
    is_near = (statistics.quantile <= to_column(QUANTILE_GRID)).double()
    is_frequent = (statistics.size >= to_column(SIZE_GRID)).double()
    is_accurate = (statistics.accuracy >= to_column(ACCURACY_GRID)).double()
    # Each is [accuracies, sizes, quantiles].
    good_counts = torch.einsum("an,sn,qn->asq", is_accurate, is_frequent, is_near)
    correct_counts = torch.einsum("an,sn,qn->asq", is_accurate * is_correct, is_frequent, is_near)

    good_counts = good_counts.where(correct_counts / good_counts >= target_accuracy, 0)
    if not good_counts.any():
        return None
    best_indices = (good_counts == good_counts.max()).nonzero()
    accuracy_index, size_index, quantile_index = best_indices[0].tolist()
    return PathThresholds(
        QUANTILE_GRID[quantile_index], SIZE_GRID[size_index], ACCURACY_GRID[accuracy_index]
    )
