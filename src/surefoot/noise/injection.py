"""Adds stochastic activations to an existing model in place, and removes them again.

A *noise layer* is a `StochasticActivation`, and a *site* is a position for one in the model's
computation graph. A *unit* is one neuron or channel, which must receive noise at most once.
"""

import warnings
from collections.abc import Sequence
from typing import Any, override

from torch import jit, nn

from surefoot.introspection.activation_types import is_activation
from surefoot.introspection.graph import UNKNOWN, GraphNode
from surefoot.introspection.probing import get_example_rows
from surefoot.introspection.tracing import INPUT_NOISE, trace_graph
from surefoot.noise.activation import StochasticActivation
from surefoot.noise.distributions import Distribution
from surefoot.noise.module_selection import (
    ModuleNames,
    collect_module_names,
    exclude_nested,
    flatten_names,
    format_names,
    select_by_patterns,
)
from surefoot.noise.placement import (
    NoiseSite,
    drop_redundant_sites,
    find_hidden_sites,
    list_layer_inputs,
)
from surefoot.noise.signal_flow import SignalFlow

_PATTERNS_HINT = (
    "Name the layers whose output should receive noise, as in add_noise(model, 'layer*.bn1')"
)
_EXAMPLE_HINT = "pass a batch as example="


class NoisePlacementError(ValueError):
    """`add_noise` found no valid layer for the noise, so the caller must name the layers.

    Args:
        reason: Why the placement failed, as a sentence without its period.
        hint: The fix for a direct caller of `add_noise`. Code that calls `add_noise` on a user's
            behalf can combine `reason` with another hint.
    """

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint

    @override
    def __str__(self) -> str:
        return f"{self.reason}. {self.hint}"


def add_noise(
    model: nn.Module,
    patterns: str | Sequence[str] = (),
    *,
    example: Any = None,
    distribution: Distribution | None = None,
    per_channel: bool = False,
) -> list[str]:
    """Make the activations of a model's hidden layers stochastic, in place.

    The model is traced to find its activations, and each is handled as follows:

    - An activation that feeds a skip connection or an output, or that gates another tensor, is
      not changed.
    - Any other activation module is wrapped in a `StochasticActivation`.
    - A function such as `F.gelu` cannot be wrapped, nor can a module that is also called in one of
      the excluded positions above. The noise is then applied to the input of the next layer with
      weights, which receives a child module named `input_noise`.
    - Neurons that already have noise receive no more, so a second call adds nothing.

    The `state_dict` keys and the outputs in evaluation mode do not change.

    Args:
        model: Any `nn.Module` that is not compiled with TorchScript.
        patterns: Glob patterns for the names in `model.named_modules()`, such as "layer*.bn1". If
            there are any, the matching modules are wrapped instead, whatever their type.
        example: Model inputs: a tensor or an array, a tuple or dict of them, or a DataLoader. The
            model is traced by running two of the rows. With None it is traced symbolically with
            `torch.fx`, which cannot follow code that needs real values.
        distribution: The noise distribution. The default is `Uniform()`, which is U(0, 2).
        per_channel: Whether to draw one value per row and channel of a feature map `[N, C, ...]`,
            instead of one per element.

    Returns:
        The qualified names of the new noise layers.

    Raises:
        NoisePlacementError: If the model has neither an eligible activation nor any noise, or if a
            module that `patterns` selects is on a skip connection. It is a `ValueError`.
        ValueError: If an argument is invalid, a pattern matches no module, the model fails on
            `example`, or tracing cannot rule out that neurons would receive noise twice.

    Warns:
        UserWarning: If symbolic tracing cannot follow some activation modules. They receive no
            noise.

    Examples:
        >>> add_noise(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
        ['1']
    """
    patterns = _parse_patterns(patterns)
    if isinstance(model, jit.ScriptModule):
        raise ValueError("A TorchScript model cannot be modified; pass the original nn.Module")

    module_names = collect_module_names(model)
    noise_layers: ModuleNames = {
        module: names
        for module, names in module_names.items()
        if isinstance(module, StochasticActivation)
    }
    candidates = _select_candidates(module_names, patterns, noise_layers)

    example_rows = None if example is None else get_example_rows(model, example)
    nodes = trace_graph(model, {*candidates, *noise_layers}, example_rows)
    flow = SignalFlow(nodes)
    is_fully_traced = all(node.name != UNKNOWN for node in nodes)

    if patterns:
        sites = [NoiseSite(names, flow.calls[module]) for module, names in candidates.items()]
        _check_not_on_skip_connection(flow, sites)
        if noise_layers and not is_fully_traced:
            _check_candidates_traced(flow, candidates, noise_layers)
    else:
        sites = find_hidden_sites(flow, candidates, module_names)
        if not sites and not noise_layers:
            raise NoisePlacementError(
                "No activation was found outside the model's skip connections and outputs",
                _PATTERNS_HINT if is_fully_traced else f"{_PATTERNS_HINT}, or {_EXAMPLE_HINT}",
            )
        if example is None:
            _warn_about_untraced(flow, candidates, sites, is_fully_traced)

    sites = drop_redundant_sites(flow, sites, _list_noisy_nodes(flow, module_names))
    added_names = [name for site in sites for name in site.names]
    for name in added_names:
        insert_noise_layer(model, name, distribution, per_channel)
    return added_names


def remove_noise(model: nn.Module) -> list[str]:
    """Remove the noise layers that `add_noise` inserted, in place.

    The original modules are restored with their current weights. A `StochasticActivation` that is
    part of the model's own definition is not removed.

    Args:
        model: Any `nn.Module`.

    Returns:
        The qualified names of the removed noise layers. Empty if there were none.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> add_noise(model)
        ['1']
        >>> remove_noise(model)
        ['1']
        >>> model[1]
        ReLU()
    """
    removed_names = []
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if not (isinstance(layer, StochasticActivation) and layer.is_injected):
            continue
        removed_names.append(name)
        parent_name, _, child_name = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        hook_id = _find_input_noise_hook(parent)
        if hook_id is not None:
            del parent._forward_pre_hooks[hook_id]
            delattr(parent, child_name)
        # A parent that is registered twice may already have been restored under its other name.
        elif parent._modules.get(child_name) is layer:
            setattr(parent, child_name, layer.base)
    return removed_names


def insert_noise_layer(
    model: nn.Module, name: str, distribution: Distribution | None, per_channel: bool
) -> None:
    """Insert one `StochasticActivation`, unless the named module already is one.

    Args:
        model: The model to modify in place.
        name: A name as `add_noise` returns it: that of the module to wrap, or
            "<layer>.input_noise" for noise on the input of a layer.
        distribution: The noise distribution, or None for `Uniform()`.
        per_channel: Whether to draw one value per row and channel instead of one per element.
    """
    parent_name, _, child_name = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    is_layer_input = child_name == INPUT_NOISE and not hasattr(parent, child_name)
    base = None if is_layer_input else model.get_submodule(name)
    if isinstance(base, StochasticActivation):
        return

    layer = StochasticActivation(base, distribution, per_channel)
    layer.is_injected = True
    layer.training = parent.training if base is None else base.training
    setattr(parent, child_name, layer)
    if is_layer_input:
        # Unlike a wrapper, a hook preserves the layer's class. It also disables torch's fused
        # transformer kernels, which would bypass the noise.
        parent.register_forward_pre_hook(apply_input_noise)


def apply_input_noise(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pass a layer's first argument through its `input_noise` child. This is a forward pre-hook.

    Args:
        layer: The layer that is being called.
        args: Its positional arguments.

    Returns:
        The arguments to use instead.
    """
    noise_layer = layer.get_submodule(INPUT_NOISE)
    return (noise_layer(args[0]), *args[1:])


def _parse_patterns(patterns: Any) -> list[str]:
    if isinstance(patterns, str):
        return [patterns]
    if isinstance(patterns, list | tuple) and all(isinstance(item, str) for item in patterns):
        return list(patterns)
    raise ValueError(
        "patterns must be module names or glob patterns; pass the model's inputs as example="
    )


def _select_candidates(
    module_names: ModuleNames, patterns: Sequence[str], noise_layers: ModuleNames
) -> ModuleNames:
    """Return the modules that may be wrapped: the matches of `patterns`, or else activations."""
    if patterns:
        selected = select_by_patterns(module_names, patterns)
    else:
        selected = {
            module: names for module, names in module_names.items() if is_activation(module)
        }
    return exclude_nested(selected, flatten_names(noise_layers))


def _check_not_on_skip_connection(flow: SignalFlow, sites: Sequence[NoiseSite]) -> None:
    invalid_names = [
        site.names[0]
        for site in sites
        if any(flow.is_on_skip_connection(node) for node in site.nodes)
    ]
    if invalid_names:
        raise NoisePlacementError(
            f"Noise on {format_names(invalid_names)} would reach a skip connection", _PATTERNS_HINT
        )


def _check_candidates_traced(
    flow: SignalFlow, candidates: ModuleNames, noise_layers: ModuleNames
) -> None:
    """Reject candidates that are missing from the graph: their units may already have noise."""
    untraced_names = _list_uncalled_names(flow, candidates)
    if untraced_names:
        raise ValueError(
            f"The model has noise on {format_names(flatten_names(noise_layers))}, and tracing "
            f"cannot determine whether noise on {format_names(untraced_names)} would apply to the "
            f"same units; {_EXAMPLE_HINT}"
        )


def _warn_about_untraced(
    flow: SignalFlow, activations: ModuleNames, sites: Sequence[NoiseSite], is_fully_traced: bool
) -> None:
    """Warn about activation modules that receive no noise because tracing was incomplete."""
    if is_fully_traced:
        skipped_names = _list_uncalled_names(flow, activations)
    else:
        # The end of a separately traced submodule looks like an output, so any activation may have
        # been rejected by mistake.
        site_names = {name for site in sites for name in site.names}
        skipped_names = [names[0] for names in activations.values() if names[0] not in site_names]
    if skipped_names:
        warnings.warn(
            f"No noise was added to {format_names(skipped_names)}, because symbolic tracing cannot "
            f"determine how the output is used; {_EXAMPLE_HINT}",
            stacklevel=3,  # The caller of `add_noise`.
        )


def _list_uncalled_names(flow: SignalFlow, modules: ModuleNames) -> list[str]:
    """Return the first name of each of `modules` that has no node in `flow`."""
    return [names[0] for module, names in modules.items() if not flow.calls[module]]


def _list_noisy_nodes(flow: SignalFlow, module_names: ModuleNames) -> list[GraphNode]:
    """Return the nodes whose results already receive noise."""
    nodes = []
    for module in module_names:
        if isinstance(module, StochasticActivation):
            nodes += flow.calls[module]
        if _find_input_noise_hook(module) is not None:
            nodes += list_layer_inputs(flow, module)
    return nodes


def _find_input_noise_hook(layer: nn.Module) -> int | None:
    """Return the key of `apply_input_noise` in the layer's forward pre-hooks, or None."""
    for hook_id, hook in layer._forward_pre_hooks.items():
        if hook is apply_input_noise:
            return hook_id
    return None
