"""The multilayer perceptron. It also serves as the model on a frozen image backbone's features."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import override

from torch import Tensor, nn

from surefoot.nn.network import Activations, Network


class MLP(Network):
    """Dense layers with Glorot-uniform weights and zero biases, as in Whitehead (2021).

    Args:
        input_shape: The shape of one row, which is flattened.
        outputs: The number of outputs per row.
        activations: The factory for activation layers and input noise.
        hidden: The width of each hidden layer. If it is empty, the model is linear.

    Examples:
        >>> MLP([1, 28, 28], 10, Activations(), hidden=[800, 800]).layer_names
        ['input', 'hidden1', 'hidden2']
    """

    stackable = True

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        activations: Activations,
        hidden: Sequence[int],
    ) -> None:
        super().__init__(input_shape, outputs, activations, hidden=list(hidden))
        widths = [math.prod(input_shape), *hidden]
        # The axis is negative because a batched ensemble adds a leading axis: `[networks, N, ...]`.
        self.input = nn.Sequential(nn.Flatten(-len(input_shape)), activations.input_layer())
        self.layer_names = ["input"]
        self.add_hidden_layers(
            _create_linear(fan_in, fan_out) for fan_in, fan_out in pairwise(widths)
        )
        self.head = _create_linear(widths[-1], outputs)

    @override
    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():  # scale, input, hidden1, ..., head
            x = layer(x)
        return x


def _create_linear(fan_in: int, fan_out: int) -> nn.Linear:
    layer = nn.Linear(fan_in, fan_out)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
