"""k-means (Lloyd's algorithm with greedy k-means++ seeding) on the device of the input tensors."""

import math

import torch
from torch import Tensor

from surefoot.hardware import apply_onednn_linear

# The differences between this many points and their centers fit in the CPU cache.
_CPU_CHUNK_SIZE = 1024
_ACCELERATOR_CHUNK_SIZE = 64 * _CPU_CHUNK_SIZE
# k-means++ adds no more centers once the inertia (the sum of squared distances to the nearest
# center) falls to this fraction of its value with one center.
_INERTIA_TOLERANCE = 1e-5


def assign_clusters(points: Tensor, centers: Tensor) -> Tensor:
    """Find the nearest center of each point.

    Args:
        points: The points, `[N, units]`.
        centers: The cluster centers, `[k, units]`.

    Returns:
        The cluster indices, `[N]`.
    """
    # The argmin of |x - c|² is that of |c|² / 2 - x · c, which is one linear map of x. Subtracting
    # the centers' mean keeps a large common offset from exhausting float32's precision.
    origin = centers.mean(0)
    directions = centers - origin
    bias = (directions * (directions / 2 + origin)).sum(1)
    return apply_onednn_linear(points, -directions, bias).min(1).indices


def compute_distances(points: Tensor, centers: Tensor, clusters: Tensor) -> Tensor:
    """Compute the Euclidean distance from each point to the center of its cluster.

    It subtracts the vectors instead of expanding the square, so it is accurate for tight clusters.

    Args:
        points: The points, `[N, units]`.
        centers: The cluster centers, `[k, units]`.
        clusters: The cluster index of each point, `[N]`.

    Returns:
        The distances, `[N]`.
    """
    chunk_size = _CPU_CHUNK_SIZE if points.is_cpu else _ACCELERATOR_CHUNK_SIZE
    chunks = zip(points.split(chunk_size), clusters.split(chunk_size), strict=True)
    distances = [
        centers.index_select(0, chunk_clusters).sub_(chunk_points).norm(dim=1)
        for chunk_points, chunk_clusters in chunks
    ]
    return torch.cat(distances)


def compute_cluster_means(points: Tensor, clusters: Tensor, cluster_count: int) -> Tensor:
    """Average the points of each cluster.

    Args:
        points: The points, `[N, units]`.
        clusters: The cluster index of each point, `[N]`.
        cluster_count: An exclusive upper bound on the cluster indices.

    Returns:
        The means of the non-empty clusters, `[at most cluster_count, units]`.
    """
    # A matrix product is faster than index_add, and on a GPU it is also deterministic.
    one_hot = points.new_zeros(cluster_count, len(points)).scatter_(0, clusters[None], 1.0)
    sizes = one_hot.sum(1, keepdim=True)
    means = apply_onednn_linear(one_hot, points.T) / sizes
    return means[sizes[:, 0] > 0]


def run_lloyd(points: Tensor, centers: Tensor, max_iterations: int) -> Tensor:
    """Refine cluster centers with Lloyd's algorithm, stopping early on convergence.

    Args:
        points: The points, `[N, units]`.
        centers: The initial centers, `[k, units]`.
        max_iterations: The maximum number of assignment and update steps.

    Returns:
        The refined centers, without those whose clusters became empty.
    """
    for _ in range(max_iterations):
        previous_centers = centers
        clusters = assign_clusters(points, centers)
        centers = compute_cluster_means(points, clusters, len(centers))
        if torch.equal(previous_centers, centers):
            break
    return centers


def initialize_centers(points: Tensor, cluster_count: int, rng: torch.Generator) -> Tensor:
    """Select initial centers with greedy k-means++ (Arthur and Vassilvitskii 2007).

    Args:
        points: The points, `[N, units]`.
        cluster_count: The number of centers to select.
        rng: A CPU generator.

    Returns:
        The centers, `[cluster_count, units]`, or fewer if there are fewer distinct points. The
        first k of them are also a valid initialization for k clusters.
    """
    trial_count = 2 + int(math.log(cluster_count))  # Candidates per center, as in scikit-learn.
    draws = torch.rand(cluster_count, trial_count, generator=rng).to(points.device)
    center_indices = [int(draws[0, 0] * len(points))]
    squared_norms = points.square().sum(1)
    # From each point to its nearest center so far, [N].
    squared_distances = (points - points[center_indices[0]]).square().sum(1)
    negligible_inertia = squared_distances.sum() * _INERTIA_TOLERANCE
    for draw in draws[1:]:
        cumulative = squared_distances.cumsum(0)
        if cumulative[-1] <= negligible_inertia:
            break
        # Sample candidates in proportion to their squared distances, and keep the one that
        # reduces the inertia most.
        candidates = torch.searchsorted(cumulative, draw * cumulative[-1])
        candidates.clamp_(max=len(points) - 1)
        to_candidates = apply_onednn_linear(-2 * points[candidates], points, squared_norms)
        to_candidates.add_(squared_norms[candidates, None])  # [trial_count, N]
        updated_distances = to_candidates.clamp_(min=0).minimum(squared_distances)
        best_trial = updated_distances.sum(1).argmin()
        center_indices.append(int(candidates[best_trial]))
        squared_distances = updated_distances[best_trial]
    return points[center_indices]
