"""An ensemble member: a trained network and the components that post-process its activations.

The network's *cluster paths* assign a row to a k-means cluster in each layer. A path is *good* if
the network is reliable on such rows, and *bad* otherwise. To *trace* rows is to compute the paths.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from surefoot.cluster_paths.analysis import ClusterPaths, Trace
from surefoot.hardware import select_float64_device, use_onednn_layers
from surefoot.introspection.probing import get_model_device, split_into_batches
from surefoot.introspection.replica import replicate
from surefoot.nn.heads import Head
from surefoot.nn.network import Network
from surefoot.ood import LayerScore, NoveltyScore
from surefoot.outputs import MemberOutput
from surefoot.uncertainty.spreads import Spread

# Smaller batches use other kernels, which round differently. For a small dense network, which sets
# `Network.stackable`, padding a batch to this size costs almost nothing.
MIN_BATCH_ROWS = 32


def pad_batch(features: Tensor) -> Tensor:
    """Repeat the rows of a small batch cyclically, so that results do not depend on its size.

    Args:
        features: At least one row, `[N, ...]`.

    Returns:
        A batch of `max(N, MIN_BATCH_ROWS)` rows that starts with `features`.
    """
    if len(features) >= MIN_BATCH_ROWS:
        return features
    return features[torch.arange(MIN_BATCH_ROWS) % len(features)]


@dataclass(frozen=True)
class Member:
    """One trained network of an ensemble, with its fitted post-hoc methods.

    Attributes:
        network: The network, in evaluation mode. On a device without float64, it is moved to the
            CPU in place.
        head: Decodes the network's outputs.
        uncertainty_estimator: Computes the predictive standard deviation.
        ood_score: Computes the out-of-distribution (OOD) scores.
        paths: The network's cluster paths, if they were fitted.
    """

    network: Network
    head: Head
    uncertainty_estimator: Spread
    ood_score: NoveltyScore
    paths: ClusterPaths | None

    def __post_init__(self) -> None:
        # Heads, uncertainty estimators and OOD scores compute in float64, which MPS lacks.
        device = get_model_device(self.network)
        if select_float64_device(device) != device:
            self.network.cpu()

    @torch.no_grad()
    def compute_output(
        self, features: Tensor, trace: bool = True, score_ood: bool = True
    ) -> MemberOutput:
        """Predict for a set of rows.

        Args:
            features: The network's inputs, `[N, ...]`.
            trace: Whether to determine which rows are on good cluster paths. If false, the result
                may mark every row as bad.
            score_ood: Whether to compute the OOD scores. If false, they have no columns.

        Returns:
            The decoded outputs, standard deviations, good-path mask and OOD scores.
        """
        row_count = len(features)
        if self.network.stackable and 0 < row_count < MIN_BATCH_ROWS:
            padded_output = self.compute_output(pad_batch(features), trace, score_ood)
            return padded_output[np.arange(row_count)]

        raw_outputs, ood_scores, path_trace = self._run_network(features, trace, score_ood)
        outputs = self.head.decode(raw_outputs)
        std = torch.zeros(row_count)
        if row_count:
            outputs, std = self.uncertainty_estimator.predict(
                self.network, self.head, features, outputs
            )
        is_good = path_trace.good if path_trace else torch.zeros(row_count, dtype=torch.bool)
        return MemberOutput(
            outputs.cpu().numpy(),
            std.double().cpu().numpy(),
            is_good.cpu().numpy(),
            ood_scores.cpu().numpy(),
        )

    def _run_network(
        self, features: Tensor, trace: bool, score_ood: bool
    ) -> tuple[Tensor, Tensor, Trace | None]:
        """Return the raw outputs, OOD scores and path trace, from as few passes as possible."""
        ood_score = self.ood_score
        # A `LayerScore` reads activations. Any other OOD score takes the trace as an argument.
        needs_trace = trace or (score_ood and not isinstance(ood_score, LayerScore))
        path_trace = self.paths.trace(features) if self.paths and needs_trace else None

        if score_ood and isinstance(ood_score, LayerScore):
            output_batches = []
            score_batches = []
            for layers, outputs in ood_score.read_layers(self.network, features):
                output_batches.append(outputs)
                score_batches.append(ood_score.score_layers(layers, outputs))
            return torch.cat(output_batches), torch.cat(score_batches), path_trace

        outputs = path_trace.outputs if path_trace else self._compute_raw_outputs(features)
        if score_ood:
            return outputs, ood_score.score(self.network, features, path_trace), path_trace
        return outputs, torch.zeros(len(features), 0), path_trace

    def _compute_raw_outputs(self, features: Tensor) -> Tensor:
        replica = replicate(self.network)
        with use_onednn_layers(replica):
            return torch.cat([replica(batch) for batch in split_into_batches(replica, features)])
