"""Runs all member networks of a tabular ensemble in one batched forward pass, for speed."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot.introspection.probing import get_model_device
from surefoot.models.tabular import TabularNetwork
from surefoot.nn.stack import Stack
from surefoot.ood import LayerScore
from surefoot.torch_backend.member import MIN_BATCH_ROWS, Member, pad_batch
from surefoot.uncertainty.noise_sources import find_noise_sources
from surefoot.uncertainty.spreads import Linear

# These limits keep the activations of all members in the CPU cache.
MAX_BATCH_ROWS = 256
MAX_BATCH_VALUES = 2**15  # Rows times the width of the network's input embedding.


class StackedForward:
    """A copy of the members' networks, with their weights stacked on a leading axis.

    Args:
        members: Members with the same architecture and head.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        self.first_member = members[0]
        self.member_count = len(members)
        # `Stack` stacks only trainable layers, and trained members are frozen.
        networks = [copy.deepcopy(member.network).requires_grad_() for member in members]
        self.network: Any = Stack(networks).body.eval()
        self.device = get_model_device(self.network)

    @classmethod
    def from_members(cls, members: Sequence[Member]) -> Self | None:
        """Stack the members' weights, if prediction needs only one forward pass of each.

        Args:
            members: Members with the same architecture and head.

        Returns:
            An instance if there are at least two members, they are `TabularNetwork`s whose weights
            can be stacked, and their predictive standard deviation is always 0. Otherwise None.
        """
        first_member = members[0]
        has_zero_std = type(first_member.uncertainty_estimator) is Linear and (
            first_member.head.task == "classification"
            or not find_noise_sources(first_member.network)
        )
        is_tabular = type(first_member.network) is TabularNetwork
        if not (is_tabular and len(members) > 1 and has_zero_std):
            return None
        stacked = cls(members)
        return stacked if isinstance(stacked.network, TabularNetwork) else None

    @torch.inference_mode()
    def __call__(self, features: Tensor, score_ood: bool) -> tuple[np.ndarray, np.ndarray]:
        """Run all members.

        Args:
            features: At least one row, `[N, features]`.
            score_ood: Whether to compute the first member's out-of-distribution (OOD) scores.

        Returns:
            The decoded outputs `[members, N, outputs]`, and the OOD scores `[N, scores]`.
        """
        ood_score = self.first_member.ood_score
        batch_size = max(MIN_BATCH_ROWS, MAX_BATCH_VALUES // self.network.embedding.width)
        batch_size = min(batch_size, MAX_BATCH_ROWS)
        output_batches = []
        score_batches = []
        for batch in features.to(self.device).split(batch_size):
            row_count = len(batch)
            padded = pad_batch(batch)
            stacked_inputs = padded.expand(self.member_count, *padded.shape)
            activations = self.network.forward_intermediates(stacked_inputs)
            outputs = activations["head"][:, :row_count]
            output_batches.append(outputs)
            if score_ood and isinstance(ood_score, LayerScore):
                layers = [activations[name][0, :row_count] for name in ood_score.layers]
                score_batches.append(ood_score.score_layers(layers, outputs[0]).cpu().numpy())

        if score_batches:
            ood_scores = np.concatenate(score_batches)
        elif score_ood:
            ood_scores = self.first_member.compute_output(features, trace=False).ood_scores
        else:
            ood_scores = np.zeros((len(features), 0))
        decoded_outputs = self.first_member.head.decode(torch.cat(output_batches, 1))
        return decoded_outputs.cpu().numpy(), ood_scores
