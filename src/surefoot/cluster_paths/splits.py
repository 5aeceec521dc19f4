"""Row counts and accuracies of the transitions between the clusters of a network's layers.

A path, `[layers]`, is a row's k-means cluster index in each layer. A split (Tao 2019) is the
transition from a cluster of one layer to a cluster of the next, and not a data split.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SplitCounts:
    """Row counts, indexed by `[layer, cluster in that layer, cluster in the next layer]`.

    Attributes:
        train_counts: The number of training rows on each split.
        validation_counts: The number of validation rows on each split.
        correct_counts: The number of those validation rows that the model classifies correctly.
    """

    train_counts: Tensor
    validation_counts: Tensor
    correct_counts: Tensor

    @classmethod
    def from_paths(
        cls,
        train_paths: Tensor,
        validation_paths: Tensor,
        is_correct: Tensor,
        cluster_count: int,
    ) -> "SplitCounts":
        """Count the rows on each split.

        Args:
            train_paths: The paths of the training rows, `[N, layers]`.
            validation_paths: The paths of the validation rows, `[V, layers]`.
            is_correct: Whether the model classifies each validation row correctly, `[V]`.
            cluster_count: The largest number of clusters in any layer.

        Returns:
            The counts, each `[layers - 1, cluster_count, cluster_count]`.
        """
        return cls(
            count_splits(train_paths, cluster_count),
            count_splits(validation_paths, cluster_count),
            count_splits(validation_paths[is_correct], cluster_count),
        )

    def get_support(self, paths: Tensor) -> Tensor:
        """Look up the number of training rows on each split of each path.

        Args:
            paths: The paths, `[N, layers]`.

        Returns:
            The counts, `[N, layers - 1]`.
        """
        return self.train_counts[_get_split_indices(paths)]

    def compute_accuracy(self, paths: Tensor, is_correct: Tensor | None = None) -> Tensor:
        """Compute the validation accuracy of each split of each path.

        Args:
            paths: The paths, `[N, layers]`.
            is_correct: If `paths` are those of the validation rows, whether each is classified
                correctly. Each row is then excluded from its own accuracies (leave-one-out).

        Returns:
            The accuracies, `[N, layers - 1]`; NaN for a split without validation rows.
        """
        split_indices = _get_split_indices(paths)
        validation_counts = self.validation_counts[split_indices]
        correct_counts = self.correct_counts[split_indices]
        if is_correct is not None:
            validation_counts = validation_counts - 1
            correct_counts = correct_counts - is_correct.long()[:, None]
        return correct_counts.double() / validation_counts

    def to(self, device: torch.device) -> "SplitCounts":
        """Return a copy on another device.

        Args:
            device: The device of the copy's tensors.
        """
        return SplitCounts(
            self.train_counts.to(device),
            self.validation_counts.to(device),
            self.correct_counts.to(device),
        )


def count_splits(paths: Tensor, cluster_count: int, weights: Tensor | None = None) -> Tensor:
    """Count the rows on each split, or sum their weights.

    Args:
        paths: The paths, `[N, layers]`.
        cluster_count: The largest number of clusters in any layer.
        weights: The weight of each row, `[N]`. By default, 1.

    Returns:
        The totals, `[layers - 1, cluster_count, cluster_count]`.
    """
    if weights is None:
        weights = paths.new_ones(len(paths))
    totals = weights.new_zeros(paths.shape[1] - 1, cluster_count, cluster_count)
    return totals.index_put_(_get_split_indices(paths), weights[:, None], accumulate=True)


def _get_split_indices(paths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the layer, source cluster and target cluster of each split, for indexing counts."""
    layer_indices = torch.arange(paths.shape[1] - 1, device=paths.device)
    return layer_indices, paths[:, :-1], paths[:, 1:]
