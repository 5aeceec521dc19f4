"""Baseline out-of-distribution (OOD) scores.

Mahalanobis distance and k-nearest neighbors use the last hidden layer. The energy score and the
maximum softmax probability use a classifier's logits.
"""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.cluster_paths.layers import list_default_layers
from surefoot.errors import SurefootError
from surefoot.hardware import apply_onednn_linear
from surefoot.introspection.axes import find_layer_axes
from surefoot.introspection.probing import get_example_rows
from surefoot.ood.scores import LayerScore

RIDGE = 1e-6  # Regularizes the scatter matrix, which a constant feature makes singular.
SCATTER_CHUNK_SIZE = 1024  # Rows per float32 product. The products are summed in float64.


class FeatureScore(LayerScore):
    """An OOD score of the features: the activations of the last hidden layer."""

    def extract_features(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """Select the last hidden layer as the one to score, and compute its activations.

        Args:
            network: The trained network.
            inputs: Its training rows, `[N, ...]`.

        Returns:
            The features, `[N, units]`.
        """
        self.layers = list_default_layers(network)[-1:]
        self.axes = find_layer_axes(network, self.layers, get_example_rows(network, inputs))
        return torch.cat([layers[0] for layers, _ in self.read_layers(network, inputs)])


class Mahalanobis(FeatureScore):
    """The Mahalanobis distance to the nearest class mean, under a tied covariance.

    In regression, all rows form one class.

    Args:
        normalize: Whether to L2-normalize the features (Mahalanobis++, Müller and Hein 2025).
            Without it (Lee et al. 2018), inputs with a small feature norm score as in-distribution.
    """

    def __init__(self, normalize: bool = True) -> None:
        self.normalize = normalize

    @override
    def fit(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> None:
        features = self._scale_features(self.extract_features(network, inputs))
        # Floating-point targets mean regression.
        labels = torch.zeros_like(targets) if targets.is_floating_point() else targets
        # Renumber the classes, because some may have no training rows.
        _, labels = labels.unique(return_inverse=True)
        labels = labels.to(features.device)
        class_means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])

        residual_chunks = (features - class_means[labels]).split(SCATTER_CHUNK_SIZE)
        products = [apply_onednn_linear(chunk.T, chunk.T) for chunk in residual_chunks]
        scatter = torch.stack(products).double().sum(0)  # [units, units]
        eigenvalues, eigenvectors = torch.linalg.eigh(scatter)
        inverse_stds = (len(features) / (eigenvalues.clamp(min=0) + RIDGE)).sqrt()
        self.whitening = (eigenvectors * inverse_stds).contiguous()
        self.whitened_means = class_means.double() @ self.whitening

    @override
    def score_layers(self, layers: Sequence[Tensor], outputs: Tensor) -> Tensor:
        features = self._scale_features(layers[0]).double()
        return torch.cdist(features @ self.whitening, self.whitened_means).amin(1, keepdim=True)

    def _scale_features(self, features: Tensor) -> Tensor:
        return functional.normalize(features) if self.normalize else features


class NearestNeighbors(FeatureScore):
    """The distance to the k-th nearest training row in L2-normalized features (Sun et al. 2022).

    Args:
        k: The rank of the neighbor. It is capped at the number of training rows.

    Raises:
        SurefootError: If `k` is not a positive integer.
    """

    def __init__(self, k: int) -> None:
        if not (isinstance(k, int) and k > 0):
            raise SurefootError(f"ood.k={k}: it must be an integer above 0.")
        self.k = k

    @override
    def fit(self, network: nn.Module, inputs: Tensor, targets: Tensor) -> None:
        self.train_features = functional.normalize(self.extract_features(network, inputs))

    @override
    def score_layers(self, layers: Sequence[Tensor], outputs: Tensor) -> Tensor:
        features = functional.normalize(layers[0])
        similarities = apply_onednn_linear(features, self.train_features)  # [B, training rows]
        neighbor_indices = similarities.topk(min(self.k, len(self.train_features))).indices
        kth_neighbors = self.train_features[neighbor_indices[:, -1]]
        return (features - kth_neighbors).norm(dim=1, keepdim=True)


class LogitScore(LayerScore):
    """An OOD score of a classifier's logits alone."""

    @override
    def reasons(self, paths: object) -> list[str]:
        return ["out-of-distribution: the class scores are unusually low"]


class Energy(LogitScore):
    """The energy score (Liu et al. 2020), made positive: 1 / softplus(logsumexp(logits))."""

    @override
    def score_layers(self, layers: Sequence[Tensor], outputs: Tensor) -> Tensor:
        return 1 / functional.softplus(outputs.double().logsumexp(1, keepdim=True))


class MaxSoftmax(LogitScore):
    """One minus the maximum softmax probability (Hendrycks and Gimpel 2017)."""

    @override
    def score_layers(self, layers: Sequence[Tensor], outputs: Tensor) -> Tensor:
        return -outputs.double().log_softmax(1).amax(1, keepdim=True).expm1()
