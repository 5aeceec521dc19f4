"""Feature visualizations of cluster paths, as in Figures 1 and 2 of Tao (2019).

A row's cluster path is its k-means cluster in each layer. A split is the transition from a cluster
of one layer to a cluster of the next.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.cluster_paths.analysis import ClusterPaths
from surefoot.introspection.axes import pool_to_vectors
from surefoot.introspection.probing import intercept_outputs
from surefoot.introspection.replica import replicate

OPTIMIZATION_STEPS = 200
LEARNING_RATE = 0.05


@dataclass(frozen=True)
class SplitMeans:
    """The mean inputs of S splits between the same two layers.

    Attributes:
        clusters: The source and target cluster of each split, `[S, 2]`.
        sizes: The number of training rows on each split, `[S]`.
        inputs: The mean input on each split, `[S, ...]`.
    """

    clusters: Tensor
    sizes: Tensor
    inputs: Tensor


def average_good_splits(
    paths: ClusterPaths, clusters: Tensor, inputs: Tensor, layer_index: int
) -> SplitMeans:
    """Average the inputs on each split with enough training rows and validation accuracy.

    Args:
        paths: Fitted cluster paths. Their `limits_` are the minimum row count and accuracy.
        clusters: The cluster of each input in each layer, `[N, layers]`.
        inputs: The rows to average, `[N, ...]`.
        layer_index: The layer at which the splits start.

    Returns:
        The means, in descending order of split size.
    """
    counts = paths.splits_
    thresholds = paths.limits_
    sizes = counts.train_counts[layer_index].cpu()
    is_good = torch.zeros_like(sizes, dtype=torch.bool)
    if thresholds:
        correct_counts = counts.correct_counts[layer_index].double()
        accuracies = (correct_counts / counts.validation_counts[layer_index]).cpu()
        is_good = (sizes >= thresholds.min_size) & (accuracies >= thresholds.min_accuracy)
    good_sizes = sizes[is_good]
    order = good_sizes.argsort(descending=True, stable=True)
    good_splits = is_good.nonzero()[order]  # [S, 2]
    row_splits = clusters[:, layer_index : layer_index + 2].cpu()  # [N, 2]
    means = inputs.new_empty(len(good_splits), *inputs.shape[1:], dtype=torch.float32)
    for mean, split in zip(means, good_splits, strict=True):
        is_on_split = (row_splits == split).all(1)
        mean.copy_(inputs[is_on_split].float().mean(0))
    return SplitMeans(good_splits, good_sizes[order], means)


def optimize_center_inputs(paths: ClusterPaths, layer_index: int, examples: Tensor) -> Tensor:
    """Find inputs whose activations match a layer's cluster centers, by gradient descent.

    The weights are frozen. Each pixel is clamped to the range of `examples`, and its step size is
    proportional to its standard deviation in them, so a constant border stays constant.

    Args:
        paths: Fitted cluster paths.
        layer_index: The index of a hidden layer in `paths.layers`.
        examples: Training inputs, `[N, ...]`.

    Returns:
        One input for each cluster, `[k, ...]`, on the CPU.
    """
    centers = paths.clusterings_[layer_index].centers
    examples = examples.to(centers)
    example_clusters = paths.transform(examples)[:, layer_index]
    # Start at each cluster's mean: at the global mean, every ReLU may be inactive.
    initial_inputs = _average_by_cluster(examples, example_clusters, len(centers))
    pixel_std = examples.std(0)
    min_value, max_value = examples.aminmax()
    offsets = torch.zeros_like(initial_inputs, requires_grad=True)

    def compute_inputs() -> Tensor:
        return (initial_inputs + pixel_std * offsets).clamp(min_value, max_value)

    optimizer = torch.optim.Adam([offsets], LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, OPTIMIZATION_STEPS)
    replica = replicate(paths.model)
    layer_name = paths.layers[layer_index]
    activations: list[Tensor] = []

    def record_activation(output: Tensor) -> Tensor:
        activations.append(pool_to_vectors(output, paths.axes_.get(layer_name)))
        return output

    handlers = {replica.get_submodule(layer_name): record_activation}
    with torch.enable_grad(), intercept_outputs(handlers):
        for _ in range(OPTIMIZATION_STEPS):
            replica(compute_inputs())
            loss = (activations.pop() - centers).square().sum()
            (offsets.grad,) = torch.autograd.grad(loss, offsets)
            optimizer.step()
            scheduler.step()
    return compute_inputs().detach().cpu()


def _average_by_cluster(examples: Tensor, clusters: Tensor, cluster_count: int) -> Tensor:
    """Return the mean example of each cluster, or the global mean for an empty cluster."""
    means = []
    for cluster in range(cluster_count):
        cluster_examples = examples[clusters == cluster]
        means.append(cluster_examples.mean(0) if len(cluster_examples) else examples.mean(0))
    return torch.stack(means)
