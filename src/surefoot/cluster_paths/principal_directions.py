"""The distance to a cluster center, discounted along the cluster's principal directions.

A cluster's training rows vary mostly along a few directions. Distance along them is weak evidence
that a row is out-of-distribution, and distance orthogonal to them is strong evidence.
"""

import torch
from torch import Tensor

from surefoot.cluster_paths.elbow import compute_principal_directions

MAX_DIRECTIONS = 16  # Per cluster.
MIN_UNITS_PER_DIRECTION = 16  # A layer of width W gets at most W // 16 directions per cluster.
MIN_ROWS_PER_DIRECTION = 4  # A cluster of n rows gets at most n // 4 directions.
MAX_ROWS_PER_CLUSTER = 500  # Larger clusters are subsampled.
DISCOUNT = 0.9  # The fraction of the squared distance along the directions that is subtracted.


def fit_cluster_directions(points: Tensor, centers: Tensor, clusters: Tensor, seed: int) -> Tensor:
    """Find the leading principal directions of each cluster.

    Args:
        points: The training rows' vectors in one layer, `[N, units]`.
        centers: The cluster centers, `[k, units]`.
        clusters: The cluster index of each point, `[N]`.
        seed: Seeds the randomized PCA.

    Returns:
        The directions, `[k, units, directions]`, zero-padded for a cluster with too few rows.
    """
    rng = torch.Generator().manual_seed(seed)
    max_direction_count = min(MAX_DIRECTIONS, points.shape[1] // MIN_UNITS_PER_DIRECTION)
    directions = points.new_zeros(*centers.shape, max_direction_count)
    for cluster, center in enumerate(centers):
        indices = (clusters == cluster).nonzero()[:, 0]
        stride = 1 + len(indices) // MAX_ROWS_PER_CLUSTER
        indices = indices[::stride]
        direction_count = min(max_direction_count, len(indices) // MIN_ROWS_PER_DIRECTION)
        if direction_count:
            directions[cluster, :, :direction_count] = compute_principal_directions(
                points[indices] - center, direction_count, rng
            )
    return directions


def compute_discounted_distances(
    points: Tensor, centers: Tensor, directions: Tensor, clusters: Tensor, distances: Tensor
) -> Tensor:
    """Discount the component of each distance that lies along its cluster's directions.

    Args:
        points: The rows' vectors in one layer, `[N, units]`.
        centers: The cluster centers, `[k, units]`.
        directions: Each cluster's orthonormal principal directions, `[k, units, directions]`.
        clusters: The cluster index of each point, `[N]`.
        distances: The Euclidean distance from each point to its center, `[N]`.

    Returns:
        The discounted distances, `[N]`.
    """
    if directions.shape[2] == 0 or len(points) == 0:
        return distances
    # Sorting by cluster allows one matrix product per cluster.
    sorted_clusters, order = clusters.sort()
    offsets = points.index_select(0, order).sub_(centers.index_select(0, sorted_clusters))
    offsets_by_cluster = offsets.split(sorted_clusters.bincount().tolist())
    projections = [
        cluster_offsets @ basis
        for cluster_offsets, basis in zip(offsets_by_cluster, directions, strict=False)
        if len(cluster_offsets)
    ]
    squared_projections = torch.cat(projections).square().sum(1)
    return distances.square().index_add_(0, order, squared_projections, alpha=-DISCOUNT).sqrt()
