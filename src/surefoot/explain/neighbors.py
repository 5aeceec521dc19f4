"""Example-based explanations: the nearest training rows that share an input's cluster path.

A cluster path is the sequence of a row's activation clusters, one per layer. A transition is a
step from one layer's cluster to the next layer's. D is the number of principal components.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

MAX_INDEXED_ROWS = 100_000


@dataclass(frozen=True)
class PathTrace:
    """The cluster paths of N rows through L layers.

    Attributes:
        layer_names: The L names.
        mean_distances: For each layer, the training rows' mean distance to their cluster centers.
        clusters: The cluster indices, `[N, L]`.
        distances: The distances to the cluster centers, `[N, L]`.
        support: The number of training rows on each transition between layers, `[N, L - 1]`.
        accuracy: The validation accuracy of each transition, `[N, L - 1]`.
        positions: The last hidden layer, projected onto `NeighborIndex.basis`, `[N, D]`.
    """

    layer_names: list[str]
    mean_distances: list[float]
    clusters: np.ndarray
    distances: np.ndarray
    support: np.ndarray
    accuracy: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class NeighborIndex:
    """A nearest-neighbor index of N training rows. It contains none of their inputs.

    Attributes:
        ids: Each row's index in the data set, or its value of `dataset.id`.
        targets: Each row's target.
        clusters: The cluster indices in each of L layers, `[N, L]`.
        positions: The last hidden layer, projected onto `basis`, `[N, D]`.
        basis: That layer's principal components, `[hidden_width, D]`.
    """

    ids: list[Any]
    targets: list[Any]
    clusters: np.ndarray
    positions: np.ndarray
    basis: np.ndarray

    def explain_paths(
        self, trace: PathTrace, neighbor_count: int
    ) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        """Tabulate the cluster path and the nearest training rows of each traced row.

        Args:
            trace: The rows' cluster paths.
            neighbor_count: The maximum number of neighbors per row.

        Returns:
            Two tables for each row: its cluster path, with one row per layer, and its neighbors.
            `Explanation.path` and `Explanation.nearest` describe their columns.
        """
        # Building one table for all rows and splitting it is faster than building one per row.
        row_count = len(trace.clusters)
        paths = pd.DataFrame(
            {
                "layer": trace.layer_names * row_count,
                "cluster": trace.clusters.ravel(),
                "distance": trace.distances.ravel().astype(float),
                "usual_distance": trace.mean_distances * row_count,
                "support": pd.array(_flatten_transitions(trace.support), "Int64"),
                "accuracy": _flatten_transitions(trace.accuracy),
            }
        )
        neighbors = self._find_neighbors(trace, neighbor_count)
        path_tables = _split_table(paths, row_count)
        neighbor_tables = _split_table(neighbors, row_count)
        return list(zip(path_tables, neighbor_tables, strict=True))

    def _find_neighbors(self, trace: PathTrace, neighbor_count: int) -> pd.DataFrame:
        """Return the neighbors of all traced rows, concatenated in row order."""
        clusters_by_layer = np.ascontiguousarray(self.clusters.T)  # [L, N]
        records = []
        for path, position in zip(trace.clusters.astype(np.int16), trace.positions, strict=True):
            shared_counts = (clusters_by_layer == path[:, None]).sum(0, dtype=np.int16)
            candidates = _select_candidates(shared_counts, len(path), neighbor_count)
            distances = np.linalg.norm(self.positions[candidates] - position, axis=1)
            order = np.lexsort((distances, -shared_counts[candidates]))[:neighbor_count]
            for index, distance in zip(candidates[order], distances[order], strict=True):
                shared_count = int(shared_counts[index])
                records.append(
                    (self.ids[index], self.targets[index], float(distance), shared_count)
                )
        return pd.DataFrame(records, columns=["id", "target", "distance", "shared_layers"])


def subsample_indices(indices: np.ndarray) -> np.ndarray:
    """Return the at most `MAX_INDEXED_ROWS` evenly spaced rows that a `NeighborIndex` keeps.

    Args:
        indices: The indices of the training rows.
    """
    stride = 1 + (len(indices) - 1) // MAX_INDEXED_ROWS
    return indices[::stride]


def _select_candidates(shared_counts: np.ndarray, layer_count: int, min_count: int) -> np.ndarray:
    """Return the indices of the rows whose cluster matches the input's in the most layers.

    The required number of layers is lowered until `min_count` rows qualify, or all rows do.
    """
    for min_shared_count in range(layer_count, 0, -1):
        is_candidate = shared_counts >= min_shared_count
        if np.count_nonzero(is_candidate) >= min_count:
            return np.flatnonzero(is_candidate)
    return np.arange(len(shared_counts))


def _flatten_transitions(values: np.ndarray) -> np.ndarray:
    """Convert `[N, L - 1]` to `[N * L]`, with NaN for each first layer, which has no transition."""
    return np.insert(values.astype(float), 0, np.nan, axis=1).ravel()


def _split_table(table: pd.DataFrame, chunk_count: int) -> list[pd.DataFrame]:
    """Split `table` into chunks of equal length."""
    size = len(table) // chunk_count
    return [
        table.iloc[i * size : (i + 1) * size].reset_index(drop=True) for i in range(chunk_count)
    ]
