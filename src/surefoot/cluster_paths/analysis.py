"""`ClusterPaths`: traces each input through the clusters of a model's layers (Tao 2019, 3.1).

A row's *path* is its k-means cluster in each layer. A *split* is not a data split, but Tao's term
for the transition from a cluster of one layer to a cluster of the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.cluster_paths import kmeans
from surefoot.cluster_paths.elbow import CLUSTER_COUNT_CANDIDATES, Clustering, fit_clustering
from surefoot.cluster_paths.layers import (
    check_layers,
    check_widths,
    concatenate_layers,
    is_metric_input,
    list_default_layers,
    read_layers,
    select_called_layers,
)
from surefoot.cluster_paths.principal_directions import (
    compute_discounted_distances,
    fit_cluster_directions,
)
from surefoot.cluster_paths.splits import SplitCounts
from surefoot.cluster_paths.state import (
    decode_clustering,
    decode_split_counts,
    decode_thresholds,
    encode_clustering,
    encode_split_counts,
    encode_thresholds,
)
from surefoot.cluster_paths.thresholds import (
    QUANTILE_GRID,
    PathStatistics,
    PathThresholds,
    compute_default_target_accuracy,
    search_thresholds,
)
from surefoot.errors import UnsupportedError
from surefoot.hardware import move_to_float64_device, select_float64_device
from surefoot.introspection.axes import LayerAxes, find_layer_axes
from surefoot.introspection.labels import check_zero_based, parse_validation_labels
from surefoot.introspection.loaders import read_labeled_batches
from surefoot.introspection.model_calls import expand_binary_output
from surefoot.introspection.operations import has_final_sigmoid
from surefoot.introspection.probing import get_example_rows, read_batches
from surefoot.introspection.replica import replicate

MIN_MEAN_CLUSTER_SIZE = 10  # Rows per cluster that a k derived from the class count needs.
MIN_MEAN_DISTANCE = 1e-6  # Avoids a division by zero in the out-of-distribution scores.
# For a tensor or an array of more than twice this many rows, the centers are fitted on a sample
# of this size. All rows are then assigned to clusters one batch at a time.
CLUSTERING_SAMPLE_SIZE = 10_000

_MISSING_LABELS_MESSAGE = (
    "A classifier needs validation rows and one label for each of them: fit(x, x_val, y_val)"
)


@dataclass(frozen=True)
class Trace:
    """The cluster paths of N rows, as `ClusterPaths.trace` returns them.

    L is the number of analyzed layers, including the output, so each path has L - 1 splits.

    Attributes:
        outputs: The model's outputs, `[N, outputs]`. A classifier's single logit or probability
            is expanded to two columns.
        clusters: The path: the index of the nearest cluster in each layer, `[N, L]`.
        distances: The Euclidean distance to that cluster's center, `[N, L]`.
        support: The number of training rows on each split, `[N, L - 1]`.
        accuracy: The validation accuracy of each split, `[N, L - 1]`. It is NaN for a split
            without validation rows, and in regression.
        good: Whether the path meets the thresholds on distance, support and accuracy, `[N]`.
        novelty: The out-of-distribution score in each layer, `[N, L]`: the distance to the center,
            with its components along the cluster's principal directions downweighted, divided by
            the training rows' mean distance to their centers.
    """

    outputs: Tensor
    clusters: Tensor
    distances: Tensor
    support: Tensor
    accuracy: Tensor
    good: Tensor
    novelty: Tensor


class ClusterPaths:
    """Cluster-path analysis (Tao 2019): identifies the inputs on which a model is reliable.

    `fit` clusters the activations of each layer with k-means. A row's *path* is its cluster in
    each layer, and a *split* is one transition of a path, from a layer to the next. A path is
    *good* if the row is near its cluster centers and each split has enough training rows and
    validation accuracy; otherwise it is *bad*. The model runs in evaluation mode, without noise.

    Args:
        model: A trained torch model that returns logits or probabilities, or any values with
            `regression`. It is never modified, so threads may share it.
        layers: Module names in call order; "input" is the model's input. By default,
            `model.layer_names` if it exists, or else the input and each activation module. If the
            input is token indices or several arguments, up to five hidden layers replace those.
            The model's output is always appended. Feature maps and sequences are averaged over
            their positions, excluding padding.
        clusters: The number of clusters in every layer, or one number for each layer and one for
            the output. By default, the elbow method selects each layer's number.
        target_accuracy: The validation accuracy, in (0, 1], that the rows on good paths must
            reach. By default, the accuracy at a fifth of the model's validation error rate.
        regression: Whether to cluster the raw output, without a softmax. `fit` then needs no
            labels, and no path is good.
        seed: Seeds the subsampling and k-means.

    Attributes:
        clusterings_: The cluster centers and the inertia curve of each layer.
        splits_: The training, validation and correct row counts of each split.
        limits_: The thresholds on distance, split size and split accuracy that define a good
            path. None in regression or if no thresholds reach the target: no path is then good.
        target_accuracy_: The target accuracy that was used; None in regression.

    Raises:
        ValueError: If `layers` is empty or names an unknown module, or if `clusters` or
            `target_accuracy` is invalid.

    Examples:
        >>> x = torch.randn(600, 2) + 8 * torch.randint(2, (600, 1)) - 4
        >>> y = (x.sum(1) > 0).long()
        >>> model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU())
        >>> _ = model[0].weight.data.copy_(torch.tensor([[-1.0, -1.0], [1.0, 1.0]]))
        >>> paths = ClusterPaths(model, clusters=2).fit(x[:400], x[400:], y[400:])
        >>> paths.predict(torch.tensor([[4.0, 4.0], [40.0, 40.0]]))
        tensor([ True, False])
    """

    clusterings_: list[Clustering]
    splits_: SplitCounts
    limits_: PathThresholds | None
    target_accuracy_: float | None
    radii_: Tensor  # [L, len(QUANTILE_GRID)]: quantiles of the training rows' center distances.
    mean_distances_: Tensor  # [L]: the mean of those distances.
    directions_: list[Tensor]  # For each layer, the principal directions of its clusters.

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[str] | None = None,
        *,
        clusters: int | Sequence[int] | None = None,
        target_accuracy: float | None = None,
        regression: bool = False,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.layers = list_default_layers(model) if layers is None else list(layers)
        # Whether `fit` may replace the default layers once the type of the inputs is known.
        self._can_reselect_layers = layers is None and not (
            hasattr(model, "layer_names") or isinstance(clusters, Sequence)
        )
        self.clusters = clusters
        self.target_accuracy = target_accuracy
        self.regression = regression
        self.seed = seed
        self.axes_: dict[str, LayerAxes] = {}
        self.softmax_ = not regression  # Whether the output is clustered after a softmax.

        check_layers(model, self.layers)
        if not self.layers:
            raise ValueError("layers is empty; a path needs at least one layer before the output")
        self._resolve_cluster_counts()
        if target_accuracy is not None and not 0 < target_accuracy <= 1:
            raise ValueError(f"target_accuracy is {target_accuracy}; pass a fraction such as 0.99")

    @property
    def names(self) -> list[str]:
        """The names of the L analyzed layers: `layers`, followed by "output"."""
        return [*self.layers, "output"]

    def fit(self, x: Any, x_val: Any = None, y_val: Any = None) -> Self:
        """Cluster the training rows, and select the good-path thresholds on validation rows.

        Args:
            x: The model's training rows, each exactly once: a tensor, an array, a tuple of
                arguments, a dict of keyword arguments, or a DataLoader of those.
            x_val: Held-out rows in any of those forms. Not used in regression.
            y_val: The class of each validation row, as an output index or one-hot. Omit it if
                `x_val` is a loader whose batches contain the labels.

        Returns:
            This object.

        Raises:
            ValueError: If `x` has no rows, the labels are missing or invalid, or the model's
                output is not finite or has an unsupported shape.
        """
        if not self.regression:
            if x_val is None or (y_val is None and hasattr(x_val, "shape")):
                raise ValueError(_MISSING_LABELS_MESSAGE)
            if y_val is None:
                x_val, y_val = read_labeled_batches(self.model, x_val)
        sample = _subsample_rows(x, self.seed)
        layers = self._configure_and_read_layers(sample)
        class_count = layers[-1].shape[1]
        labels = None if self.regression else parse_validation_labels(y_val, class_count)

        self.clusterings_ = self._cluster_layers(layers)
        paths, distances = self._find_nearest_centers(layers)
        self.directions_ = [
            fit_cluster_directions(points, centers, clusters, self.seed)
            for points, centers, clusters in zip(layers, self._centers, paths.T, strict=True)
        ]
        if sample is not x:
            _, paths, distances = self._compute_paths(x)
        self.radii_ = distances.quantile(distances.new_tensor(QUANTILE_GRID), dim=0).T.contiguous()
        self.mean_distances_ = distances.mean(0).clamp(min=MIN_MEAN_DISTANCE)

        cluster_count = max(len(centers) for centers in self._centers)
        if labels is None:
            self.limits_ = None
            self.target_accuracy_ = None
            no_paths = paths[:0]
            self.splits_ = SplitCounts.from_paths(
                paths, no_paths, no_paths[:, 0].bool(), cluster_count
            )
        else:
            self._fit_thresholds(paths, x_val, labels, cluster_count)
        return self

    def trace(self, x: Any) -> Trace:
        """Compute each row's path and its statistics, in one forward pass.

        Args:
            x: Rows in any form that `fit` accepts.

        Returns:
            The outputs, paths, distances, split statistics and out-of-distribution scores.
        """
        batches = []
        for layers, output in self.read_layer_vectors(x):
            paths, distances = self._find_nearest_centers(layers)
            ood_scores = self._compute_ood_scores(layers, paths, distances)
            batches.append((output, paths, distances, ood_scores))
        outputs, paths, distances, ood_scores = _concatenate_batches(batches)

        is_good = paths.new_zeros(len(paths), dtype=torch.bool)
        if self.limits_:
            is_good = self.limits_.is_good(self._compute_statistics(paths, distances))
        support = self.splits_.get_support(paths)
        accuracy = self.splits_.compute_accuracy(paths)
        return Trace(outputs, paths, distances, support, accuracy, is_good, ood_scores)

    def transform(self, x: Any) -> Tensor:
        """Compute each row's path.

        Args:
            x: Rows in any form that `fit` accepts.

        Returns:
            The index of the nearest cluster in each layer, `[N, L]`.
        """
        return torch.cat([self.assign_clusters(layers) for layers, _ in self.read_layer_vectors(x)])

    def predict(self, x: Any) -> Tensor:
        """Test whether each row follows a good path.

        Args:
            x: Rows in any form that `fit` accepts.

        Returns:
            A boolean mask, `[N]`.
        """
        return self.trace(x).good

    def read_layer_vectors(self, x: Any) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Compute the vectors that are clustered.

        Args:
            x: Rows in any form that `fit` accepts.

        Yields:
            For each batch, the vectors `[B, units]` of the L layers, and the model's output.
        """
        for layers, output in self._read_raw_batches(x):
            output = self._expand_output(output)
            yield [*layers, output.softmax(1) if self.softmax_ else output], output

    def assign_clusters(self, layers: Sequence[Tensor]) -> Tensor:
        """Compute the paths of one batch from its layer vectors.

        Args:
            layers: The vectors of the L layers, from `read_layer_vectors`.

        Returns:
            The index of the nearest cluster in each layer, `[B, L]`.

        Raises:
            ValueError: If `fit` has not been called, or a layer's width has changed since.
        """
        check_widths(self.names, layers, self._centers)
        clusters = [
            kmeans.assign_clusters(points, centers)
            for points, centers in zip(layers, self._centers, strict=True)
        ]
        return torch.stack(clusters, 1)

    def get_state(self) -> dict[str, Any]:
        """Return the fitted state as nested tensors and primitives. Its keys are a file format."""
        return {
            "layers": self.layers,
            "regression": self.regression,
            "axes": {
                name: [axes.batch_axis, axes.channel_axis, axes.is_masked]
                for name, axes in self.axes_.items()
            },
            "softmax": self.softmax_,
            "clusterings": [encode_clustering(clustering) for clustering in self.clusterings_],
            "splits": encode_split_counts(self.splits_),
            "radii": self.radii_,
            "mean_distances": self.mean_distances_,
            "directions": self.directions_,
            "limits": encode_thresholds(self.limits_),
            "target_accuracy": self.target_accuracy_,
        }

    @classmethod
    def from_state(cls, model: nn.Module, state: dict[str, Any]) -> Self:
        """Restore fitted cluster paths.

        Args:
            model: The model that they were fitted on, or a copy of it.
            state: The dict that `get_state` returned.

        Returns:
            A fitted object that analyzes `model`.
        """
        paths = cls(model, state["layers"], regression=state["regression"])
        paths.axes_ = {name: LayerAxes(*axes) for name, axes in state["axes"].items()}
        paths.softmax_ = state["softmax"]
        paths.clusterings_ = [decode_clustering(stored) for stored in state["clusterings"]]
        paths.splits_ = decode_split_counts(state["splits"])
        paths.radii_ = state["radii"]
        paths.mean_distances_ = state["mean_distances"]
        paths.directions_ = state["directions"]
        paths.limits_ = decode_thresholds(state["limits"])
        paths.target_accuracy_ = state["target_accuracy"]
        return paths

    def to(self, device: torch.device | str) -> Self:
        """Move the fitted tensors in place. The model is not moved.

        Args:
            device: The target device. For "mps", which has no float64, the CPU is used.

        Returns:
            This object.
        """
        if not self._is_fitted:
            return self
        device = select_float64_device(device)
        self.clusterings_ = [clustering.to(device) for clustering in self.clusterings_]
        self.splits_ = self.splits_.to(device)
        self.radii_ = self.radii_.to(device)
        self.mean_distances_ = self.mean_distances_.to(device)
        self.directions_ = [directions.to(device) for directions in self.directions_]
        return self

    @property
    def _is_fitted(self) -> bool:
        return hasattr(self, "clusterings_")

    @property
    def _centers(self) -> list[Tensor]:
        if not self._is_fitted:
            raise ValueError("This ClusterPaths is not fitted; call fit first")
        return [clustering.centers for clustering in self.clusterings_]

    def _resolve_cluster_counts(self) -> Sequence[int | None]:
        """Validate `clusters`, and return each layer's k; None stands for the elbow method."""
        clusters = self.clusters
        counts = clusters if isinstance(clusters, Sequence) else [clusters] * len(self.names)
        if len(counts) != len(self.names) or any(k is not None and k < 1 for k in counts):
            raise ValueError(
                f"clusters is {clusters}; pass a positive number, or one for each of "
                + ", ".join(self.names)
            )
        return counts

    def _configure_and_read_layers(self, x: Any) -> list[Tensor]:
        """Infer `layers`, `axes_` and `softmax_` from `x`, and return its vectors in each layer."""
        batches = read_batches(self.model, x)
        first_batch = next(batches)
        if len(first_batch) == 0:
            raise ValueError("x has no rows")
        example_rows = get_example_rows(self.model, first_batch)
        if self._can_reselect_layers and not is_metric_input(example_rows):
            self.layers = select_called_layers(self.model, example_rows)
        self.axes_ = find_layer_axes(self.model, self.layers, example_rows)
        raw_batches = self._read_raw_batches(chain([first_batch], batches))
        *layers, outputs = concatenate_layers(raw_batches, self.names)

        # Outputs that are already probabilities get no softmax. A single output in [0, 1] may
        # still be a logit, so it counts as a probability only if a sigmoid produced it.
        is_probability = bool(((outputs >= 0) & (outputs <= 1)).all())
        if is_probability and outputs.shape[1] == 1 and not self.regression:
            is_probability = has_final_sigmoid(replicate(self.model), example_rows)
        self.softmax_ = not (self.regression or is_probability)
        outputs = self._expand_output(outputs)
        return [*layers, outputs.softmax(1) if self.softmax_ else outputs]

    def _cluster_layers(self, layers: Sequence[Tensor]) -> list[Clustering]:
        candidates = list(CLUSTER_COUNT_CANDIDATES)
        if not self.regression:
            # A classifier's last layers have about one cluster per class, given enough rows.
            row_count, class_count = layers[-1].shape
            for k in (class_count, 2 * class_count):
                if k * MIN_MEAN_CLUSTER_SIZE <= row_count:
                    candidates.append(k)
        return [
            fit_clustering(points, candidates, k, self.seed)
            for points, k in zip(layers, self._resolve_cluster_counts(), strict=True)
        ]

    def _fit_thresholds(
        self, train_paths: Tensor, x_val: Any, labels: Tensor, cluster_count: int
    ) -> None:
        """Set `splits_`, `target_accuracy_` and `limits_` from the validation rows."""
        outputs, paths, distances = self._compute_paths(x_val)
        if len(outputs) != len(labels):
            raise ValueError(_MISSING_LABELS_MESSAGE)
        predictions = outputs.argmax(1)
        check_zero_based(labels, predictions.cpu())
        is_correct = predictions == labels.to(outputs.device)
        self.splits_ = SplitCounts.from_paths(train_paths, paths, is_correct, cluster_count)
        accuracy = float(is_correct.double().mean())
        self.target_accuracy_ = self.target_accuracy or compute_default_target_accuracy(accuracy)
        statistics = self._compute_statistics(paths, distances, is_correct)
        self.limits_ = search_thresholds(statistics, is_correct, self.target_accuracy_)

    def _read_raw_batches(self, x: Any) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Yield each batch's vectors in `self.layers`, and its output as `[B, outputs]`."""
        for layers, output in read_layers(self.model, self.layers, x, self.axes_):
            if not self.regression and sum(size > 1 for size in output.shape[1:]) > 1:
                raise UnsupportedError(
                    f"The model's output has shape {list(output.shape)}, not that of logits "
                    "[N, classes]; pass regression=True to cluster the raw output"
                )
            output = output.float().unsqueeze(-1).flatten(1)
            # The split statistics and the thresholds are computed in float64.
            layers = [move_to_float64_device(vectors) for vectors in layers]
            yield layers, move_to_float64_device(output)

    def _expand_output(self, output: Tensor) -> Tensor:
        """Expand a binary classifier's single column to one column per class."""
        if self.regression or output.shape[1] != 1:
            return output
        return expand_binary_output(output, not self.softmax_)

    def _find_nearest_centers(self, layers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the paths of one batch and its distances to their centers, both `[B, L]`."""
        paths = self.assign_clusters(layers)
        distances = [
            kmeans.compute_distances(points, centers, clusters)
            for points, centers, clusters in zip(layers, self._centers, paths.T, strict=True)
        ]
        return paths, torch.stack(distances, 1)

    def _compute_paths(self, x: Any) -> list[Tensor]:
        """Return the outputs, paths and distances of all rows, reading one batch at a time."""
        batches = []
        for layers, output in self.read_layer_vectors(x):
            paths, distances = self._find_nearest_centers(layers)
            batches.append((output, paths, distances))
        return _concatenate_batches(batches)

    def _compute_ood_scores(
        self, layers: Sequence[Tensor], paths: Tensor, distances: Tensor
    ) -> Tensor:
        """Return the discounted distances relative to the mean training distances, `[B, L]`."""
        arguments_by_layer = zip(
            layers, self._centers, self.directions_, paths.T, distances.T, strict=True
        )
        discounted = [compute_discounted_distances(*arguments) for arguments in arguments_by_layer]
        return torch.stack(discounted, 1) / self.mean_distances_

    def _compute_statistics(
        self, paths: Tensor, distances: Tensor, is_correct: Tensor | None = None
    ) -> PathStatistics:
        """Return each path's largest distance quantile, and its lowest split size and accuracy.

        For the validation rows, pass `is_correct` to exclude each row from its own accuracies.
        """
        grid = torch.tensor([*QUANTILE_GRID, torch.inf], dtype=torch.float64, device=paths.device)
        grid_indices = torch.searchsorted(self.radii_, distances.T.contiguous())  # [L, N]
        return PathStatistics(
            quantile=grid[grid_indices.amax(0)],
            size=self.splits_.get_support(paths).amin(1),
            accuracy=self.splits_.compute_accuracy(paths, is_correct).amin(1),
        )


def _subsample_rows(x: Any, seed: int) -> Any:
    """Return a random sample of the rows if `x` is a large tensor or array, and otherwise `x`."""
    is_array = isinstance(x, Tensor | np.ndarray) and x.ndim > 0
    if not is_array or len(x) <= 2 * CLUSTERING_SAMPLE_SIZE:
        return x
    order: np.ndarray = np.random.default_rng(seed).permutation(len(x))
    return x[order[:CLUSTERING_SAMPLE_SIZE]]


def _concatenate_batches(batches: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Concatenate the corresponding tensors of all batches."""
    return [torch.cat(tensors) for tensors in zip(*batches, strict=True)]
