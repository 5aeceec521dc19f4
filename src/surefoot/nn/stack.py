"""Combines the M networks (*members*) of an ensemble into one module, a *stack*, for training."""

from collections.abc import Sequence
from itertools import chain
from typing import override

import torch
from torch import Tensor, nn

from surefoot.introspection.copying import copy_model
from surefoot.introspection.probing import use_eval_mode
from surefoot.nn.network import InputScaler, Network, collect_extra_tensors
from surefoot.nn.stacked_layers import PerMember, StackedLinear, StackedModule
from surefoot.noise.activation import StochasticActivation

_NORM_EPSILON = 1e-6  # As in `nn.utils.clip_grad_norm_`.
# The relative difference up to which a batched network counts as equivalent to its members.
_EQUIVALENCE_TOLERANCE = 1e-3


class Stack(nn.Module):
    """A trainable copy of M networks, mapping B rows each, `[M, B, ...]`, to `[M, B, outputs]`.

    The members share no trainable parameters. If the networks are `stackable`, their linear layers
    run as batched matrix products, provided that the result is the same. All other modules run one
    member at a time.

    Args:
        networks: The members, all of the same architecture. Training does not modify them, so the
            caller can keep each member's best checkpoint in them with `export_member`.
    """

    def __init__(self, networks: Sequence[Network]) -> None:
        super().__init__()
        self.member_count = len(networks)
        batched = None
        if self.member_count > 1 and networks[0].stackable:
            batched = _build_batched_network(networks)
        self.body = PerMember(map(copy_model, networks)) if batched is None else batched
        if batched is None and networks[0].channels_last:
            self.body.to(memory_format=torch.channels_last)

    @override
    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)

    def list_weights(self) -> list[list[Tensor]]:
        """Return the weights to regularize: a list per member, or one list if they are batched."""
        networks = self.body if isinstance(self.body, PerMember) else [self.body]
        return [list_weight_matrices(network) for network in networks]

    def clip_grad_norm(self, max_norm: float) -> None:
        """Clip each member's gradient separately, so that the members train independently.

        Args:
            max_norm: The maximum L2 norm of all the gradients of one member.
        """
        gradients_by_member: list[list[Tensor]] = [[] for _ in range(self.member_count)]
        for module in self._find_member_modules().values():
            for member, gradients in enumerate(gradients_by_member):
                if isinstance(module, PerMember):
                    gradients += _list_gradients(module[member])
                else:
                    gradients += [gradient[member] for gradient in _list_gradients(module)]

        for gradients in gradients_by_member:
            norm = nn.utils.get_total_norm(gradients)
            factor = (max_norm / (norm + _NORM_EPSILON)).clamp(max=1)
            for gradient in gradients:
                gradient.mul_(factor)

    def export_member(self, member: int, network: Network) -> None:
        """Copy one member's current parameters and buffers into a network.

        Args:
            member: The member's index.
            network: The destination, which has the members' architecture.
        """
        state = network.state_dict()
        for name, module in self._find_member_modules().items():
            state |= _prefix_keys(name, module.get_member_state(member))
            if isinstance(module, PerMember):
                extra_tensors = collect_extra_tensors(module[member])
                network.load_extra_tensors(_prefix_keys(name, extra_tensors))
        network.load_state_dict(state)

    def _find_member_modules(self) -> dict[str, StackedModule | PerMember]:
        """Return the modules that store the members' tensors, by their names in a member."""
        if isinstance(self.body, PerMember):
            return {"": self.body}
        return {
            name: module
            for name, module in self.body.named_modules()
            if isinstance(module, StackedModule | PerMember)
        }


def list_weight_matrices(model: nn.Module) -> list[Tensor]:
    """List the weights to regularize, which excludes biases and normalization parameters.

    Args:
        model: Any module.

    Returns:
        The weights of its linear and `nn.Conv2d` layers in module order, so that the output
        layer's is last.
    """
    weights = []
    for module in model.modules():
        if isinstance(module, StackedLinear):
            weights.append(module.get_weight_view())
        elif isinstance(module, nn.Linear | nn.Conv2d):
            weights.append(_get_trained_weight(module))
    return weights


def _get_trained_weight(layer: nn.Linear | nn.Conv2d) -> Tensor:
    """Return `layer.weight`, or if it is reparametrized, the parameter it is computed from."""
    candidates = [
        parameter
        for name, parameter in layer.named_parameters()
        if name.startswith(("weight", "parametrizations.weight.original"))
    ]
    # `weight_norm` has two: the magnitudes, and the directions in the shape of the weight.
    return max(candidates, key=Tensor.numel) if candidates else layer.weight


def _build_batched_network(networks: Sequence[Network]) -> Network | None:
    """Return one network with stacked layers, or None if it would not be equivalent."""
    template = networks[0]
    batched = copy_model(template)
    if _has_tied_parameters(template):
        return None  # Stacking each layer separately would untie them.

    for name, module in template.named_modules():
        layers = [network.get_submodule(name) for network in networks]
        if _is_stackable_linear(module):
            batched.set_submodule(name, StackedLinear(layers))  # type: ignore[arg-type]
        elif isinstance(module, StackedModule):
            batched.set_submodule(name, module.stack(layers))  # type: ignore[arg-type]
        elif _has_direct_tensors(module) and not isinstance(module, InputScaler):
            # A leaf module without weight matrices, such as a normalization, can run per member
            # inside a batched network. Any other module with tensors prevents batching.
            if list(module.children()) or list_weight_matrices(module):
                return None
            batched.set_submodule(name, PerMember(map(copy_model, layers)))

    for module in batched.modules():
        if isinstance(module, StochasticActivation):
            module.channel_axis = 2  # The layout is [M, B, channels].
    return batched if _is_equivalent(batched, networks) else None


@torch.no_grad()
def _is_equivalent(batched: Network, networks: Sequence[Network]) -> bool:
    """Return whether `batched` computes the same outputs as `networks` on random inputs.

    A `forward` that was written for `[B, ...]` may fail on `[M, B, ...]`, or use the wrong axes.
    """
    member_count = len(networks)
    # The row count differs from the member count, so that confusing the two axes is detected.
    shape = (member_count, member_count + 1, *batched.input_shape)
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(shape, generator=generator).to(batched.scale.shift.device)
    with use_eval_mode(nn.ModuleList([batched, *networks])):
        expected = torch.stack([network(rows) for network, rows in zip(networks, x, strict=True)])
        try:
            actual = batched(x)
            atol = _EQUIVALENCE_TOLERANCE * float(expected.abs().max())
            return torch.allclose(actual, expected, rtol=_EQUIVALENCE_TOLERANCE, atol=atol)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False


def _has_tied_parameters(model: nn.Module) -> bool:
    unique_count = len(list(model.parameters()))
    return unique_count < len(list(model.named_parameters(remove_duplicate=False)))


def _is_stackable_linear(module: nn.Module) -> bool:
    """Return whether it is exactly an `nn.Linear` with a trainable weight and bias."""
    if type(module) is not nn.Linear or module._forward_pre_hooks:  # `prune` adds such a hook.
        return False
    return sum(parameter.requires_grad for parameter in module.parameters()) == 2


def _has_direct_tensors(module: nn.Module) -> bool:
    """Return whether the module itself, excluding its children, stores a tensor."""
    values = chain(
        module.parameters(recurse=False), module.buffers(recurse=False), vars(module).values()
    )
    return any(isinstance(value, Tensor) for value in values)


def _list_gradients(module: nn.Module) -> list[Tensor]:
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


def _prefix_keys(module_name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{module_name}.{name}".lstrip("."): tensor for name, tensor in tensors.items()}
