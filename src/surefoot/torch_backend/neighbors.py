"""The forward passes that build and query the index of nearest training rows for explanations.

They run the ensemble's first network through its *cluster paths*, which assign a row to a k-means
cluster in each layer. The last of those layers is the output, so `layers[-2]` is the last hidden
layer.
"""

import numpy as np
import torch
from torch import Tensor

from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.cluster_paths.elbow import compute_principal_directions
from surefoot.explain.neighbors import NeighborIndex, PathTrace

MAX_DIMENSIONS = 32  # The number of principal components that are stored per row.
MAX_BASIS_ROWS = 2000  # The principal components are fitted on a sample of at most this size.


def build_neighbor_index(
    paths: ClusterPaths, features: Tensor, ids: np.ndarray, targets: np.ndarray
) -> NeighborIndex:
    """Index training rows by their clusters and their last hidden layer's principal components.

    Args:
        paths: The network's fitted cluster paths.
        features: The network's input features for the training rows, `[N, ...]`.
        ids: The row id that explanations show for each row, `[N]`.
        targets: The target of each row, in the user's labels or units.

    Returns:
        Each row's id, target, clusters and projection, with the projection's basis.
    """
    stride = 1 + len(features) // MAX_BASIS_ROWS
    sample = _read_last_hidden_layer(paths, features[::stride])
    dimension_count = min(MAX_DIMENSIONS, *sample.shape)
    rng = torch.Generator().manual_seed(0)
    basis = compute_principal_directions(sample - sample.mean(0), dimension_count, rng)
    clusters = []
    positions = []
    for layers, _ in paths.read_layer_vectors(features):
        clusters.append(paths.assign_clusters(layers).cpu().short())
        positions.append(layers[-2].cpu() @ basis)
    return NeighborIndex(
        ids.tolist(),
        targets.tolist(),
        torch.cat(clusters).numpy(),
        torch.cat(positions).numpy(),
        basis.numpy(),
    )


def trace_rows(paths: ClusterPaths, features: Tensor, basis: np.ndarray) -> PathTrace:
    """Trace rows through the cluster paths, and project them into the neighbor index's space.

    Args:
        paths: The network's fitted cluster paths.
        features: The network's input features, `[N, ...]`.
        basis: The index's principal directions of the last hidden layer, `[units, dimensions]`.

    Returns:
        The rows' paths, their statistics and their projections, as NumPy arrays.
    """
    trace = paths.trace(features)
    # `torch.tensor` copies to aligned memory. The alignment affects the rounding of the product.
    positions = _read_last_hidden_layer(paths, features) @ torch.tensor(basis)
    return PathTrace(
        layer_names=paths.names,
        mean_distances=paths.mean_distances_.tolist(),
        clusters=trace.clusters.cpu().numpy(),
        distances=trace.distances.cpu().numpy(),
        support=trace.support.cpu().numpy(),
        accuracy=trace.accuracy.cpu().numpy(),
        positions=positions.numpy(),
    )


def _read_last_hidden_layer(paths: ClusterPaths, features: Tensor) -> Tensor:
    return torch.cat([layers[-2] for layers, _ in paths.read_layer_vectors(features)]).cpu()
