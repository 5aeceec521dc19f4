"""Converts the components of fitted cluster paths to and from dicts.

A row's cluster path is its k-means cluster in each layer. A split is the transition between the
clusters of two consecutive layers, and a path is good if it meets the fitted thresholds. The string
keys are a file format, and are independent of the attribute names.
"""

from typing import Any

from torch import Tensor

from surefoot.cluster_paths.elbow import Clustering
from surefoot.cluster_paths.splits import SplitCounts
from surefoot.cluster_paths.thresholds import PathThresholds


def encode_clustering(clustering: Clustering) -> dict[str, Tensor]:
    """Return the stored form of a clustering.

    Args:
        clustering: The clustering of one layer.
    """
    return {
        "centres": clustering.centers,
        "candidates": clustering.candidates,
        "inertia": clustering.inertia,
    }


def decode_clustering(stored: dict[str, Tensor]) -> Clustering:
    """Return the clustering of one layer.

    Args:
        stored: The result of `encode_clustering`.
    """
    return Clustering(stored["centres"], stored["candidates"], stored["inertia"])


def encode_split_counts(counts: SplitCounts) -> dict[str, Tensor]:
    """Return the stored form of split counts.

    Args:
        counts: The training, validation and correctly classified row counts of each split.
    """
    return {
        "size": counts.train_counts,
        "judged": counts.validation_counts,
        "right": counts.correct_counts,
    }


def decode_split_counts(stored: dict[str, Tensor]) -> SplitCounts:
    """Return the row counts of all splits.

    Args:
        stored: The result of `encode_split_counts`.
    """
    return SplitCounts(stored["size"], stored["judged"], stored["right"])


def encode_thresholds(thresholds: PathThresholds | None) -> dict[str, Any] | None:
    """Return the stored form of good-path thresholds.

    Args:
        thresholds: The thresholds, or None if no path is good.
    """
    if thresholds is None:
        return None
    return {
        "max_quantile": thresholds.max_quantile,
        "min_size": thresholds.min_size,
        "min_accuracy": thresholds.min_accuracy,
    }


def decode_thresholds(stored: dict[str, Any] | None) -> PathThresholds | None:
    """Return the good-path thresholds, or None if no path is good.

    Args:
        stored: The result of `encode_thresholds`.
    """
    if not stored:
        return None
    return PathThresholds(stored["max_quantile"], stored["min_size"], stored["min_accuracy"])
