"""Stacked layers, which store the parameters of all M networks (*members*) of an ensemble.

Their inputs are `[M, B, ...]`: a batch of B rows for each member.
"""

from collections.abc import Sequence
from typing import Self, override

import torch
from torch import Tensor, nn


class StackedModule(nn.Module):
    """Base class of the layers whose input and parameters have the member index on axis 0."""

    @classmethod
    def stack(cls, layers: Sequence[Self]) -> Self:
        """Combine the members' layers of this class into one.

        A subclass needs this only if it also serves as a layer of a single network.

        Args:
            layers: One layer for each member.

        Returns:
            A layer with a copy of all their tensors.
        """
        raise NotImplementedError

    def get_member_state(self, member: int) -> dict[str, Tensor]:
        """Return the `state_dict` of one member's layer, as it was before stacking.

        Args:
            member: The member's index.
        """
        raise NotImplementedError


class StackedLinear(StackedModule):
    """M linear layers as one batched matrix product, from `[M, B, in]` to `[M, B, out]`.

    Args:
        layers: One layer with a bias for each member. Their parameters are copied.
    """

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        # [M, in, out] is the layout of the gradient. Any other would need a copy in every step.
        self.weight = nn.Parameter(torch.stack([layer.weight.detach().T for layer in layers]))
        biases = torch.stack([layer.bias.detach() for layer in layers])
        self.bias = nn.Parameter(biases[:, None])  # [M, 1, out]

    @override
    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)

    @override
    def get_member_state(self, member: int) -> dict[str, Tensor]:
        return {"weight": self.weight[member].T, "bias": self.bias[member, 0]}

    def get_weight_view(self) -> Tensor:
        """Return a view `[M, out, in]` of the weight and its `grad`, in `nn.Linear`'s layout."""
        view = self.weight.detach().mT
        view.grad = None if self.weight.grad is None else self.weight.grad.mT
        return view


class PerMember(nn.ModuleList):
    """M modules of any type, of which module `i` is applied to `x[i]`."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        if len(self) == 1:
            return self[0](x[0]).unsqueeze(0)  # Avoids the copy that `torch.stack` makes.
        return torch.stack([module(rows) for module, rows in zip(self, x, strict=True)])

    def get_member_state(self, member: int) -> dict[str, Tensor]:
        """Return the `state_dict` of one member's module.

        Args:
            member: The member's index.
        """
        return self[member].state_dict()
