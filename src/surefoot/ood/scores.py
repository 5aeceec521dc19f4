"""The base classes of out-of-distribution (OOD) scores, and one score that needs no fitting.

"Novelty" is the public name for an OOD score. A network's *cluster paths* are a k-means clustering
of each layer, and a *trace* is a batch's clusters and distances in them. A training run
standardizes the scores and sets their threshold on validation rows, so their scale is arbitrary.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn

from surefoot.cluster_paths.analysis import ClusterPaths, Trace
from surefoot.cluster_paths.layers import read_layers
from surefoot.introspection.axes import LayerAxes


class NoveltyScore(ABC):
    """The base class of out-of-distribution (OOD) scores.

    To add a choice to the `ood` config group, subclass it and implement `score`. A run calls `fit`
    and then `fit_paths` after training, and sets the threshold on the scores of validation rows.
    The instance's attributes are saved with the model.

    Examples:
        >>> class DistanceToMean(NoveltyScore):
        ...     def fit(self, network, inputs, targets):
        ...         self.mean = inputs.mean(0)
        ...
        ...     def score(self, network, inputs, trace):
        ...         return (inputs - self.mean).norm(dim=1, keepdim=True)
    """

    def fit(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> None:  # noqa: B027
        """Fit the score to a trained network. The default does nothing.

        Args:
            network: The trained network, in evaluation mode.
            inputs: Its training rows, `[N, ...]`.
            targets: Their class indices or regression targets, `[N]`.
        """

    def fit_paths(self, paths: ClusterPaths, inputs: Tensor) -> None:  # noqa: B027
        """Fit the score to the network's cluster paths, if it has any. The default does nothing.

        Args:
            paths: The fitted cluster paths.
            inputs: The network's training rows, `[N, ...]`.
        """

    @abstractmethod
    def score(self, network: nn.Module, inputs: Tensor, trace: Trace | None) -> Tensor:
        """Compute one or more OOD scores for each row.

        Args:
            network: The trained network, in evaluation mode.
            inputs: The rows to score, `[N, ...]`.
            trace: The rows' cluster paths, or None if the network has none.

        Returns:
            The scores, `[N, scores]`, of any sign and scale. Higher means more likely OOD.
        """

    def reasons(self, paths: ClusterPaths | None) -> list[str]:
        """Describe each column of `score`, for the `reason` column of the predictions.

        Args:
            paths: The network's cluster paths, or None if it has none.

        Returns:
            One message per score. When the model abstains on an OOD row, it reports the message
            of the row's highest standardized score.
        """
        return ["out-of-distribution: unlike the training data"]


class LayerScore(NoveltyScore):
    """An OOD score of layer activations and raw outputs, which needs no extra forward pass.

    Attributes:
        layers: The names of the layers that `score_layers` receives.
        axes: For each layer name, the `LayerAxes` that pool its output to one vector per row.
    """

    layers: Sequence[str] = ()
    axes: dict[str, Any] | None = None

    @abstractmethod
    def score_layers(self, layers: Sequence[Tensor], outputs: Tensor) -> Tensor:
        """Compute the OOD scores of one batch.

        Args:
            layers: The vectors `[B, units]` of each layer in `self.layers`.
            outputs: The network's raw outputs, `[B, outputs]`.

        Returns:
            The scores, `[B, scores]`. Higher means more likely OOD.
        """

    def read_layers(
        self, network: nn.Module, inputs: Tensor
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Run the network, and record the layers that this score uses.

        Args:
            network: The trained network.
            inputs: The rows, `[N, ...]`.

        Returns:
            An iterator of the arguments of `score_layers` for each batch.
        """
        # After loading, each `LayerAxes` is a plain sequence.
        axes = {name: LayerAxes(*fields) for name, fields in (self.axes or {}).items()}
        return read_layers(network, self.layers, inputs, axes)

    @override
    def score(self, network: nn.Module, inputs: Tensor, trace: Trace | None) -> Tensor:
        batches = self.read_layers(network, inputs)
        return torch.cat([self.score_layers(layers, outputs) for layers, outputs in batches])


class TraceDistance(NoveltyScore):
    """Each layer's scaled distance to the nearest cluster center (`Trace.novelty`).

    It needs cluster paths, but no other fitting.
    """

    @override
    def score(self, network: nn.Module, inputs: Tensor, trace: Trace | None) -> Tensor:
        return trace.novelty if trace else torch.zeros(len(inputs), 0)

    @override
    def reasons(self, paths: ClusterPaths | None) -> list[str]:
        return list_layer_reasons(paths)


def list_layer_reasons(paths: ClusterPaths | None) -> list[str]:
    """List the abstention reasons of an OOD score that has one column per analyzed layer.

    Args:
        paths: The network's cluster paths, or None if it has none.

    Returns:
        One message for each layer of `paths`, including the output. Empty if `paths` is None.
    """
    if paths is None:
        return []
    return [
        f"out-of-distribution: far from the training data in layer {name}" for name in paths.names
    ]
