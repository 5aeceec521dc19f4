"""The input embedding for tabular data.

A numeric column is embedded as a learned linear combination of its value and two fixed bases,
following Gorishniy, Rubachev and Babenko (2022), "On Embeddings for Numerical Features in Tabular
Deep Learning":

- piecewise-linear bins between its quantiles, extended by step functions at a decision tree's
  split thresholds;
- a periodic embedding: cosines with random frequencies and phases.

Words and rare categories are summed by an embedding bag. Each row has a fixed number of *slots* for
them, and a slot is a vocabulary index (*id*) and a weight. The remaining *passthrough* columns,
such as one-hot categories, are only centered and scaled.
"""

import copy
from collections.abc import Sequence
from typing import Self, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.nn.stacked_layers import StackedModule

# The numbers of basis functions for each numeric column.
QUANTILE_BIN_COUNT = 12
TREE_BIN_COUNT = 8
BIN_COUNT = QUANTILE_BIN_COUNT + TREE_BIN_COUNT
FREQUENCY_COUNT = 12

NUMERIC_EMBEDDING_WIDTH = 4  # Output features for each numeric column.
BAG_WIDTH = 16  # Output features of the embedding bag.

_BIN_OUTPUT_SCALE = 0.25  # Multiplies the bins' term of a numeric column's embedding.


class TableEmbedding(StackedModule):
    """Maps a batch `[B, columns]` to `[B, width]`.

    `stack` combines the embeddings of M ensemble members into one, which maps `[M, B, columns]` to
    `[M, B, width]`. Axis 0 of every parameter and buffer is the member index, and has size 1 before
    stacking. The bins are zero until `tabular_initialization.initialize_from_data` fits them.

    Args:
        columns: The number of input columns, including the embedding bag's.
        numbers: The indices of the numeric columns to embed.
        slots: The number of embedding bag entries per row. The last `2 * slots` columns contain
            their ids, with 0 for an empty entry, followed by their weights.
        ids: The embedding bag's vocabulary size, including id 0.

    Attributes:
        width: The number of output features: the numeric embeddings, the passthrough columns and
            the embedding bag, in that order.
    """

    column_order: Tensor
    bin_slope: Tensor
    bin_offset: Tensor
    frequency: Tensor
    phase: Tensor
    passthrough_mean: Tensor

    def __init__(self, columns: int, numbers: Sequence[int], slots: int = 0, ids: int = 0) -> None:
        super().__init__()
        passthrough_columns = sorted(set(range(columns - 2 * slots)) - set(numbers))
        self.numeric_count = len(numbers)
        self.passthrough_count = len(passthrough_columns)
        self.slot_count = slots
        self.width = self.numeric_count * NUMERIC_EMBEDDING_WIDTH + self.passthrough_count
        if slots:
            self.width += BAG_WIDTH

        column_order = torch.tensor([[*numbers, *passthrough_columns]], dtype=torch.long)
        bin_shape = (1, self.numeric_count, BIN_COUNT, 1)
        periodic_shape = (1, self.numeric_count, FREQUENCY_COUNT, 1)
        passthrough_shape = (1, self.passthrough_count, 1)
        self.register_buffer("column_order", column_order)
        self.register_buffer("bin_slope", torch.zeros(bin_shape))
        self.register_buffer("bin_offset", torch.zeros(bin_shape))
        self.register_buffer("frequency", torch.pi * torch.randn(periodic_shape))
        self.register_buffer("phase", 2 * torch.pi * torch.rand(periodic_shape))
        self.register_buffer("passthrough_mean", torch.zeros(passthrough_shape))

        # The last axis of each weight below indexes the basis functions.
        embedding_shape = (1, self.numeric_count, NUMERIC_EMBEDDING_WIDTH)
        self.linear_weight = nn.Parameter(torch.zeros(*embedding_shape, 1))
        self.linear_weight.data[:, :, 0] = 1  # The first feature starts with the column's value.
        self.bin_weight = nn.Parameter(torch.zeros(*embedding_shape, BIN_COUNT))
        self.periodic_weight = nn.Parameter(
            torch.randn(*embedding_shape, FREQUENCY_COUNT) * 0.5 / FREQUENCY_COUNT**0.5
        )

        self.numeric_scale = nn.Parameter(torch.ones(1, self.numeric_count, 1, 1))
        self.passthrough_scale = nn.Parameter(torch.ones(passthrough_shape))
        self.bag_weight = nn.Parameter(torch.zeros(1, ids, BAG_WIDTH))
        # An empty parameter receives no gradient, and DDP would wait for it.
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.numel() > 0)

    @classmethod
    @override
    def stack(cls, layers: Sequence[Self]) -> Self:
        stacked = copy.deepcopy(layers[0])
        for name, tensor in stacked.state_dict(keep_vars=True).items():
            tensor.data = torch.cat([getattr(layer, name).detach() for layer in layers])
        return stacked

    @override
    def get_member_state(self, member: int) -> dict[str, Tensor]:
        return {name: tensor[member : member + 1] for name, tensor in self.state_dict().items()}

    @override
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self.forward(x[None])[0]
        # With the rows on the last axis, one batched product applies every column's weights.
        dense = x.mT.index_select(1, self.column_order[0])  # [M, numeric + passthrough, B]
        features = []
        if self.numeric_count:
            features.append(self._embed_numeric(dense[:, : self.numeric_count, None]))
        if self.passthrough_count:
            centered = dense[:, self.numeric_count :] - self.passthrough_mean
            features.append(centered * self.passthrough_scale)
        if self.slot_count:
            bag_start = self.numeric_count + self.passthrough_count
            ids, weights = x[..., bag_start:].chunk(2, 2)
            features.append(self._embed_bag(ids, weights))
        embedded = torch.cat(features, 1) if len(features) > 1 else features[0]  # [M, width, B]
        return embedded.mT

    def _embed_numeric(self, x: Tensor) -> Tensor:
        """Map n numeric columns `[M, n, 1, B]` to `[M, n × NUMERIC_EMBEDDING_WIDTH, B]`."""
        # Each basis is [M × n, basis functions, B]. A bin rises from -0.5 to 0.5 between its edges.
        bins = (self.bin_slope * x).add_(self.bin_offset).clamp_(-0.5, 0.5).flatten(0, 1)
        cosines = (self.frequency * x).add_(self.phase).cos_().flatten(0, 1)

        embedded = (self.linear_weight * x).flatten(0, 1)  # [M × n, NUMERIC_EMBEDDING_WIDTH, B]
        embedded = embedded.baddbmm(self.bin_weight.flatten(0, 1), bins, alpha=_BIN_OUTPUT_SCALE)
        embedded = embedded.baddbmm(self.periodic_weight.flatten(0, 1), cosines)
        return (embedded.unflatten(0, x.shape[:2]) * self.numeric_scale).flatten(1, 2)

    def _embed_bag(self, ids: Tensor, weights: Tensor) -> Tensor:
        """Map ids and weights `[M, B, slots]` to weighted sums `[M, BAG_WIDTH, B]`."""
        member_count, vocabulary_size, _ = self.bag_weight.shape
        # The members' embedding matrices are concatenated, so each member's ids need an offset.
        id_offsets = vocabulary_size * torch.arange(member_count, device=ids.device)[:, None, None]
        sums = functional.embedding_bag(
            (ids.long() + id_offsets).flatten(0, 1),
            self.bag_weight.flatten(0, 1),
            per_sample_weights=weights.flatten(0, 1),
            mode="sum",
        )
        return sums.unflatten(0, ids.shape[:2]).mT
