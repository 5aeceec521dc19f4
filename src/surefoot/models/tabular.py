"""The network for tabular data: a multilayer perceptron on an embedding of each column."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import override

from torch import Tensor, nn

from surefoot.models.table_embedding import TableEmbedding
from surefoot.nn.network import Activations, Network


class TabularNetwork(Network):
    """A `TableEmbedding` followed by dense layers.

    Args:
        input_shape: The shape of one encoded row, which is flattened to its columns.
        outputs: The number of outputs per row.
        activations: The factory for activation layers, and for the noise on the embedding.
        hidden: The width of each hidden layer.
        numbers: The indices of the numeric columns to embed.
        slots: The number of embedding bag entries per row. The last `2 * slots` columns contain
            their vocabulary indices, followed by their weights.
        ids: The embedding bag's vocabulary size, including index 0 for an empty entry.
    """

    stackable = True
    float32_only = True

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        activations: Activations,
        hidden: Sequence[int],
        numbers: Sequence[int] = (),
        slots: int = 0,
        ids: int = 0,
    ) -> None:
        super().__init__(input_shape, outputs, activations)
        self.embedding = TableEmbedding(math.prod(input_shape), numbers, slots, ids)
        self.noise = activations.input_layer()
        self.layer_names = ["embedding"]
        widths = [self.embedding.width, *hidden]
        self.add_hidden_layers(
            _create_linear(fan_in, fan_out) for fan_in, fan_out in pairwise(widths)
        )
        self.head = _create_linear(widths[-1], outputs)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.forward_intermediates(x)["head"]

    def forward_intermediates(self, x: Tensor) -> dict[str, Tensor]:
        """Run the network and keep the output of every layer.

        Args:
            x: Encoded rows `[B, *input_shape]`, or `[M, B, *input_shape]` if this module combines
                the M networks of an ensemble.

        Returns:
            The outputs of "embedding", "noise", "hidden1", ... and "head", by those names.
        """
        (_, scaler), *named_layers = self.named_children()
        x = scaler(x).flatten(-len(self.input_shape))
        outputs = {}
        for name, layer in named_layers:
            x = layer(x)
            outputs[name] = x
        return outputs


def _create_linear(fan_in: int, fan_out: int) -> nn.Linear:
    """Create a layer whose initial weights have twice the range of torch's default."""
    layer = nn.Linear(fan_in, fan_out)
    bound = 2 / fan_in**0.5
    nn.init.uniform_(layer.weight, -bound, bound)
    return layer
