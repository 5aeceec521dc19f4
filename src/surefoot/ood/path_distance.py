"""`ood=paths`: an out-of-distribution (OOD) score per layer, the distance to the nearest cluster.

The cluster paths (`ClusterPaths`) provide the layers and a coarse k-means clustering of each. Every
layer but the output is whitened by its covariance within those clusters, and clustered again, more
finely. A distance is divided by its cluster's radius, so that a tight cluster tolerates less
distance than a diffuse one. After the first layer it is also divided by the norm of the row's
activations, relative to the training mean: OOD inputs tend to have small activations, which are
near every center. The output is scored by its Euclidean distance to the nearest coarse center.
"""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from surefoot.cluster_paths import kmeans
from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.cluster_paths.elbow import compute_principal_directions
from surefoot.hardware import apply_onednn_linear
from surefoot.ood.scores import LayerScore, list_layer_reasons

MAX_TRAINING_ROWS = 8000  # Larger training sets are subsampled.
MAX_CLUSTERS = 64  # Fine clusters per layer.
MIN_CLUSTER_SIZE = 5  # The mean of fewer rows would nearly reproduce a training row.
LLOYD_ITERATIONS = 4
MAX_WHITENED_DIRECTIONS = 128  # The remaining directions have one pooled variance.
SHRINKAGE = 0.03  # This fraction of the mean variance is added to every direction's variance.
RADIUS_PRIOR_ROWS = 10  # The pseudo-count that shrinks each radius toward the mean radius.
MIN_RADIUS = 1e-3  # Avoids a division by zero for a cluster of identical rows.
MIN_RELATIVE_NORM = 0.05  # In a narrow layer, an in-distribution row may have a norm of 0.
MAX_FLOAT64_WIDTH = 256  # Wider layers are scored in float32, for speed.
EPSILON = 1e-12

# The tensors that score one layer. The keys are a file format:
#   "origin": [units], subtracted from each point.
#   "weight", "bias": the linear map that `_precompute_distance_terms` describes.
#   "radii": [k], the squared radius of each cluster.
#   "length": the mean norm of the training activations; only in layers that are scaled by it.
DistanceTerms = dict[str, Tensor]


class PathDistance(LayerScore):
    """One OOD score for each layer of the cluster paths; none if those were not fitted."""

    distance_terms: Sequence[DistanceTerms] = ()

    @override
    def fit_paths(self, paths: ClusterPaths, inputs: Tensor) -> None:
        self.layers = paths.layers
        self.axes = paths.axes_
        self.applies_softmax = paths.softmax_
        stride = 1 + len(inputs) // MAX_TRAINING_ROWS
        batches = [layers for layers, _ in paths.read_layer_vectors(inputs[::stride])]

        terms_by_layer = []
        for index, clustering in enumerate(paths.clusterings_[:-1]):
            points = torch.cat([layers[index] for layers in batches])
            terms = _fit_fine_clusters(points, clustering.centers)
            if index > 0:
                terms["length"] = points.norm(dim=1).mean().double() + EPSILON
            terms_by_layer.append(terms)

        # The output's clusters correspond to the classes, so the plain distance to them measures
        # low confidence.
        output_centers = paths.clusterings_[-1].centers
        no_discounts = output_centers[:0]
        unit_radii = output_centers.new_ones(len(output_centers))
        terms_by_layer.append(_precompute_distance_terms(output_centers, no_discounts, unit_radii))
        self.distance_terms = terms_by_layer

    @override
    def score_layers(self, layers: Sequence[Tensor], outputs: Tensor) -> Tensor:
        if not self.distance_terms:
            return torch.zeros(len(outputs), 0)
        output_points = outputs.double().softmax(1) if self.applies_softmax else outputs
        distances = [
            _compute_min_distances(points, terms)
            for points, terms in zip([*layers, output_points], self.distance_terms, strict=True)
        ]
        return torch.stack(distances, 1)

    @override
    def reasons(self, paths: ClusterPaths | None) -> list[str]:
        return list_layer_reasons(paths)


def _fit_fine_clusters(points: Tensor, coarse_centers: Tensor) -> DistanceTerms:
    """Whiten `points` by their covariance around `coarse_centers`, and cluster them again."""
    rng = torch.Generator().manual_seed(0)
    coarse_clusters = kmeans.assign_clusters(points, coarse_centers)
    basis, scales = _fit_whitening(points - coarse_centers[coarse_clusters], rng)
    removed_components = apply_onednn_linear(points, basis) * (1 - scales)  # [N, directions]
    whitened = points - apply_onednn_linear(removed_components, basis.T)

    clusters = _cluster_with_min_size(whitened, rng)
    cluster_count = int(clusters.max()) + 1
    radii = _estimate_radii(whitened, clusters, cluster_count)
    centers = kmeans.compute_cluster_means(points, clusters, cluster_count)
    # The squared whitened norm of v is |v|² − |discounts @ v|².
    discounts = basis * (1 - scales.square()).sqrt()[:, None]
    return _precompute_distance_terms(centers, discounts, radii)


def _fit_whitening(residuals: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the principal directions `[D, units]`, and the scale in (0, 1] of each, `[D]`.

    Scaling a direction reduces its variance to the pooled variance of the remaining directions.
    """
    row_count, unit_count = residuals.shape
    direction_count = min(MAX_WHITENED_DIRECTIONS, row_count, unit_count)
    basis = compute_principal_directions(residuals, direction_count, rng)
    projections = (residuals @ basis).double()
    variances, rotation = torch.linalg.eigh(projections.T @ projections / row_count)

    total_variance = residuals.square().sum() / row_count
    pooled_variance: Tensor | int = 0
    if unit_count > direction_count:
        remaining_variance = (total_variance - variances.sum()).clamp(min=0)
        pooled_variance = remaining_variance / (unit_count - direction_count)
    ridge = SHRINKAGE * total_variance / unit_count + EPSILON
    scales = ((pooled_variance + ridge) / (variances.clamp(min=0) + ridge)).clamp(max=1).sqrt()
    return (basis @ rotation.float()).T.contiguous(), scales.float()


def _cluster_with_min_size(points: Tensor, rng: torch.Generator) -> Tensor:
    """Run k-means, drop the small clusters, and return consecutive cluster indices, `[N]`."""
    cluster_count = max(1, min(MAX_CLUSTERS, len(points) // (2 * MIN_CLUSTER_SIZE)))
    initial_indices = torch.randperm(len(points), generator=rng)[:cluster_count]
    centers = kmeans.run_lloyd(points, points[initial_indices], LLOYD_ITERATIONS)
    sizes = kmeans.assign_clusters(points, centers).bincount(minlength=len(centers))
    min_size = min(MIN_CLUSTER_SIZE, int(sizes.max()))
    centers = centers[sizes >= min_size]
    _, clusters = kmeans.assign_clusters(points, centers).unique(return_inverse=True)
    return clusters


def _estimate_radii(points: Tensor, clusters: Tensor, cluster_count: int) -> Tensor:
    """Return each cluster's mean distance to its center, shrunk toward the overall mean."""
    centers = kmeans.compute_cluster_means(points, clusters, cluster_count)
    distances = kmeans.compute_distances(points, centers, clusters)
    sizes = clusters.bincount()
    mean_distances = kmeans.compute_cluster_means(distances[:, None], clusters, cluster_count)
    distance_sums = mean_distances[:, 0] * sizes
    radii = (distance_sums + RADIUS_PRIOR_ROWS * distances.mean()) / (sizes + RADIUS_PRIOR_ROWS)
    return radii.clamp(min=MIN_RADIUS)


def _precompute_distance_terms(centers: Tensor, discounts: Tensor, radii: Tensor) -> DistanceTerms:
    """Expand the squared distance |x − c|² − |discounts (x − c)|² into one linear map of x.

    The map's first k outputs are the terms that depend on each center c. The other outputs are
    `discounts @ x`.
    """
    dtype = torch.float64 if centers.shape[1] <= MAX_FLOAT64_WIDTH else torch.float32
    origin = centers.mean(0).to(dtype)
    discounts = discounts.to(dtype)
    centers = centers - origin
    discounted_centers = centers - centers @ discounts.T @ discounts
    squared_norms = (centers * discounted_centers).sum(1)
    return {
        "origin": origin,
        # Contiguous, so that the product rounds the same before and after saving.
        "weight": torch.cat([-2 * discounted_centers, discounts]).contiguous(),
        "bias": torch.cat([squared_norms, origin.new_zeros(len(discounts))]),
        "radii": radii.to(dtype).square(),
    }


def _compute_min_distances(points: Tensor, terms: DistanceTerms) -> Tensor:
    """Return each point's smallest ratio of whitened distance to cluster radius, `[N]`.

    If `terms` has a "length", the ratio is divided by the point's norm relative to that length.
    """
    origin = terms["origin"]
    squared_radii = terms["radii"]
    cluster_count = len(squared_radii)
    x = points.to(origin.dtype) - origin
    products = apply_onednn_linear(x, terms["weight"], terms["bias"])
    projections = products[:, cluster_count:]
    squared_norms = (x * x).sum(1, keepdim=True) - (projections * projections).sum(1, keepdim=True)
    squared_distances = products[:, :cluster_count] + squared_norms  # [N, k]
    distances = (squared_distances / squared_radii).amin(1).double().clamp_(min=0).sqrt_()
    if "length" not in terms:
        return distances
    relative_norms = points.norm(dim=1) / terms["length"]
    return distances / relative_norms.clamp_(min=MIN_RELATIVE_NORM)
