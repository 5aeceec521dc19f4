"""The time of `ClusterPaths.fit`, against k-means in scikit-learn and faiss.

    make bench BENCH=clustering

Each implementation runs a trained MNIST network on 48,000 rows, tries the same values of k in each
of its four layers, and assigns every row. Only Surefoot also computes the split statistics and
fits the path thresholds.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import faiss
import numpy as np
import torch
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.fitting import train_model
from benchmarks.timing import (
    MODEL,
    Comparison,
    QualityMetric,
    compare_with_baselines,
    select_timings,
    time_alternately,
)
from surefoot import ClusterPaths
from surefoot.cluster_paths.elbow import CLUSTER_COUNT_CANDIDATES, find_elbow

ROW_COUNT = 48_000
FAISS_INERTIA_ROWS = 6000


def find_elbow_index(inertias: list[float]) -> int:
    return find_elbow(torch.tensor(CLUSTER_COUNT_CANDIDATES), torch.tensor(inertias))


def fit_kmeans(points: np.ndarray, k: int) -> KMeans:
    # KMeans is slow without this limit. It sets the limit itself, but not on faiss's OpenBLAS.
    with threadpool_limits(1, "blas"):
        return KMeans(k, random_state=0).fit(points)


def cluster_with_scikit_learn(points: np.ndarray) -> np.ndarray:
    """Return the centers for the k at the elbow."""
    models = [fit_kmeans(points, k) for k in CLUSTER_COUNT_CANDIDATES]
    elbow_index = find_elbow_index([model.inertia_ for model in models])
    return models[elbow_index].cluster_centers_


def cluster_with_faiss(points: np.ndarray, iteration_count: int) -> np.ndarray:
    """Return the centers for the k at the elbow.

    faiss fits on 256 rows per center, so the inertias are computed on a common sample.
    """
    # With its default random initialization, faiss misses classes in the output layer.
    init_method = faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS
    models = [
        faiss.Kmeans(points.shape[1], k, niter=iteration_count, init_method=init_method)
        for k in CLUSTER_COUNT_CANDIDATES
    ]
    for model in models:
        model.train(points)
    inertias = []
    for model in models:
        squared_distances, _ = model.assign(points[:FAISS_INERTIA_ROWS])
        inertias.append(float(squared_distances.sum()))
    selected = models[find_elbow_index(inertias)]
    selected.assign(points)
    return selected.centroids


def compute_inertia(points: torch.Tensor, centers) -> float:
    return torch.cdist(points, torch.as_tensor(centers)).amin(1).square().sum().item()


def compute_activations(paths: ClusterPaths, x: torch.Tensor) -> list[torch.Tensor]:
    """Run the network, and return a (rows, units) tensor for each layer."""
    batches = [layer_vectors for layer_vectors, _ in paths.read_layer_vectors(x)]
    return [torch.cat(layer_batches) for layer_batches in zip(*batches, strict=True)]


def build_inertia_metric(activations: list[torch.Tensor]) -> QualityMetric:
    """The metric is the mean over layers of the inertia, relative to `KMeans` at the same k."""

    @cache
    def compute_reference_inertia(layer: int, k: int) -> float:
        return fit_kmeans(activations[layer].numpy(), k).inertia_

    def compute_relative_inertia(centers_by_layer: list) -> float:
        ratios = []
        for layer, centers in enumerate(centers_by_layer):
            inertia = compute_inertia(activations[layer], centers)
            ratios.append(inertia / compute_reference_inertia(layer, len(centers)))
        return float(np.mean(ratios))

    name = "inertia relative to `KMeans` at equal k"
    return QualityMetric(name, ".3f", 0.05, compute_relative_inertia)


def run_comparisons() -> Iterator[Comparison]:
    model = train_model("dataset=mnist", "trainer=cpu", "trainer.max_epochs=3")
    data = model.data
    paths = ClusterPaths(model.network)
    x = data.inputs[data.splits.train[:ROW_COUNT]]
    validation = data.splits.validation
    metric = build_inertia_metric(compute_activations(paths, x))

    def run_model() -> list:
        paths.fit(x, data.inputs[validation], data.targets[validation])
        return [clustering.centers for clustering in paths.clusterings_]

    def run_baseline(cluster: Callable, **options) -> list:
        return [cluster(points.numpy(), **options) for points in compute_activations(paths, x)]

    sklearn_baselines = {
        "scikit-learn's `KMeans`": partial(run_baseline, cluster_with_scikit_learn)
    }
    faiss_baselines = {
        f"faiss, k-means++, {count} iterations": partial(
            run_baseline, cluster_with_faiss, iteration_count=count
        )
        for count in (10, 25)
    }
    functions = {MODEL: run_model} | sklearn_baselines | faiss_baselines
    timings = time_alternately(functions, round_count=2)
    task = f"`ClusterPaths.fit`, {ROW_COUNT:,} MNIST rows, 4 layers"
    for names in (sklearn_baselines, faiss_baselines):
        yield compare_with_baselines(task, timings[MODEL], select_timings(timings, names), metric)
