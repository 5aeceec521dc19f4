"""Clusters one layer with k-means, and selects k by the elbow method.

The search over k runs on a sample of the rows, projected onto its leading principal components.
Only the selected clustering is refined on all rows in all dimensions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.cluster_paths import kmeans
from surefoot.hardware import apply_onednn_linear

CLUSTER_COUNT_CANDIDATES = (2, 3, 4, 6, 8, 10, 12, 15, 20, 25, 30, 40)
SEARCH_SAMPLE_SIZE = 6000
SEARCH_COMPONENT_COUNT = 64
SEARCH_ITERATIONS = 10  # Of Lloyd's algorithm, on the projected sample.
REFINEMENT_ITERATIONS = 3  # Of Lloyd's algorithm, on all rows.
POWER_ITERATIONS = 2  # Of the randomized PCA.


@dataclass(frozen=True)
class Clustering:
    """The k-means clustering of one layer, and the inertia curve that selected its k.

    Attributes:
        centers: The cluster centers, `[k, units]`.
        candidates: The values of k that were evaluated, in ascending order.
        inertia: For each candidate, the sample's mean squared distance to the nearest center.
    """

    centers: Tensor
    candidates: Tensor
    inertia: Tensor

    def to(self, device: torch.device) -> "Clustering":
        """Return a copy on another device.

        Args:
            device: The device of the copy's tensors.
        """
        return Clustering(
            self.centers.to(device), self.candidates.to(device), self.inertia.to(device)
        )


def find_elbow(candidates: Tensor, inertia: Tensor) -> int:
    """Find the point of the normalized inertia curve farthest below the line between its ends.

    Args:
        candidates: The values of k, in ascending order.
        inertia: The inertia at each value.

    Returns:
        The index of the elbow in `candidates`; 0 if the curve does not decrease.

    Examples:
        >>> inertia = torch.tensor([100.0, 60.0, 12.0, 11.0, 10.0])
        >>> find_elbow(torch.tensor([1, 2, 3, 4, 5]), inertia)
        2
    """
    if inertia[0] <= inertia[-1]:
        return 0
    normalized_k = (candidates - candidates[0]) / (candidates[-1] - candidates[0])
    normalized_decrease = (inertia[0] - inertia) / (inertia[0] - inertia[-1])
    return int((normalized_decrease - normalized_k).argmax())


def fit_clustering(
    points: Tensor,
    candidates: Sequence[int] = CLUSTER_COUNT_CANDIDATES,
    k: int | None = None,
    seed: int = 0,
) -> Clustering:
    """Cluster points with k-means.

    Args:
        points: The points, `[N, units]`.
        candidates: The values of k at which the inertia curve is evaluated.
        k: The number of clusters. By default, the candidate at the elbow.
        seed: Seeds the sample, the projection and the initial centers.

    Returns:
        The clustering. Empty clusters are dropped, so it may have fewer than k centers.
    """
    rng = torch.Generator().manual_seed(seed)
    sample_indices = torch.randperm(len(points), generator=rng)[:SEARCH_SAMPLE_SIZE]
    sample = points[sample_indices]
    projected, residual_variance = _reduce_dimensions(sample - sample.mean(0), rng)

    cluster_counts = sorted({*candidates, k} if k else set(candidates))
    initial_centers = kmeans.initialize_centers(projected, max(cluster_counts), rng)
    centers_by_candidate = [
        kmeans.run_lloyd(projected, initial_centers[:count], SEARCH_ITERATIONS)
        for count in cluster_counts
    ]
    inertia = torch.tensor(
        [
            _compute_inertia(projected, centers) + residual_variance
            for centers in centers_by_candidate
        ]
    )

    evaluated_counts = torch.tensor(cluster_counts)
    selected_index = cluster_counts.index(k) if k else find_elbow(evaluated_counts, inertia)
    projected_centers = kmeans.run_lloyd(
        projected, centers_by_candidate[selected_index], SEARCH_ITERATIONS
    )
    # Averaging the unprojected sample maps the centers back to all dimensions.
    sample_clusters = kmeans.assign_clusters(projected, projected_centers)
    centers = kmeans.compute_cluster_means(sample, sample_clusters, len(projected_centers))
    centers = kmeans.run_lloyd(points, centers, REFINEMENT_ITERATIONS)
    return Clustering(centers, evaluated_counts, inertia)


def compute_principal_directions(
    centered_points: Tensor, direction_count: int, rng: torch.Generator
) -> Tensor:
    """Approximate the leading principal subspace by randomized subspace iteration.

    Args:
        centered_points: The points minus their center, `[N, units]`.
        direction_count: The dimension of the subspace, at most `min(N, units)`.
        rng: A CPU generator for the initial basis.

    Returns:
        An orthonormal basis, `[units, direction_count]`.
    """
    unit_count = centered_points.shape[1]
    basis = torch.randn(unit_count, direction_count, generator=rng).to(centered_points)
    for _ in range(POWER_ITERATIONS):
        scores = apply_onednn_linear(centered_points, basis.T)  # [N, direction_count]
        basis = torch.linalg.qr(apply_onednn_linear(scores.T, centered_points.T).T).Q
    return basis


def _reduce_dimensions(centered_points: Tensor, rng: torch.Generator) -> tuple[Tensor, float]:
    """Return the points in their leading principal components, and the variance that is lost."""
    if min(centered_points.shape) <= SEARCH_COMPONENT_COUNT:
        return centered_points, 0.0
    basis = compute_principal_directions(centered_points, SEARCH_COMPONENT_COUNT, rng)
    projected = apply_onednn_linear(centered_points, basis.T)
    total_variance = centered_points.square().sum(1).mean()
    projected_variance = projected.square().sum(1).mean()
    return projected, float(total_variance - projected_variance)


def _compute_inertia(points: Tensor, centers: Tensor) -> float:
    """Return the mean squared distance from a point to its nearest center."""
    clusters = kmeans.assign_clusters(points, centers)
    return float(kmeans.compute_distances(points, centers, clusters).square().mean())
