"""Chooses the *sites* of noise layers: their positions in a model's computation graph.

Noise belongs on each *hidden activation*: a call of an activation that is not on a skip connection,
does not feed an output and does not gate another tensor. An activation module is wrapped in a noise
layer if all its calls are hidden activations. Any other module, and a function such as `F.relu`,
cannot be wrapped, so the input of the next layer with weights receives the noise instead.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from surefoot.introspection.activation_types import ACTIVATION_FUNCTION_NAMES, is_gate
from surefoot.introspection.graph import GraphNode
from surefoot.introspection.tracing import INPUT_NOISE
from surefoot.noise.module_selection import ModuleNames
from surefoot.noise.signal_flow import SignalFlow


class NoiseSite(NamedTuple):
    """A position for a noise layer.

    Attributes:
        names: The noise layer's qualified names: several if it wraps a module that has several.
        nodes: The graph nodes whose results it would multiply.
        is_layer_input: Whether it applies to one layer's input. Other consumers of `nodes` then
            receive no noise from it.
    """

    names: list[str]
    nodes: list[GraphNode]
    is_layer_input: bool = False


def find_hidden_sites(
    flow: SignalFlow, activations: ModuleNames, module_names: ModuleNames
) -> list[NoiseSite]:
    """Find the sites that put noise on the hidden activations.

    Args:
        flow: The model's graph, in which each call of one of `activations` is a single node.
        activations: The activation modules that may be wrapped.
        module_names: All submodules of the model.

    Returns:
        The sites that wrap an activation module, followed by those on a layer's input.
    """
    hidden_nodes = [node for node in flow.order if _is_hidden_activation(flow, node, activations)]

    sites = []
    wrapped_modules = set()
    for module, names in activations.items():
        calls = flow.calls[module]
        if calls and set(calls).issubset(hidden_nodes):
            sites.append(NoiseSite(names, calls))
            wrapped_modules.add(module)

    next_layer_calls = []
    for node in hidden_nodes:
        if node.module not in wrapped_modules:
            next_layer_calls += flow.find_next_layers(node)
    for layer in dict.fromkeys(call.module for call in next_layer_calls):
        # Input noise applies to every call of the layer, so each must follow a hidden activation.
        if layer in module_names and set(flow.calls[layer]).issubset(next_layer_calls):
            name = f"{module_names[layer][0]}.{INPUT_NOISE}"
            sites.append(NoiseSite([name], list_layer_inputs(flow, layer), is_layer_input=True))
    return sites


def drop_redundant_sites(
    flow: SignalFlow, sites: Iterable[NoiseSite], noisy_nodes: Iterable[GraphNode]
) -> list[NoiseSite]:
    """Drop the sites that would apply noise to the same neurons a second time.

    Args:
        flow: The model's graph.
        sites: The candidate sites. Of two on the same neurons, the earlier is retained, and the
            later too if the earlier applies only to one layer's input.
        noisy_nodes: The nodes whose results already receive noise.

    Returns:
        The remaining sites, in their original order.
    """
    covered_nodes = list(noisy_nodes)
    retained_sites = []
    for site in sites:
        if any(flow.have_same_units(node, other) for node in site.nodes for other in covered_nodes):
            continue
        retained_sites.append(site)
        if not site.is_layer_input:
            covered_nodes += site.nodes
    return retained_sites


def list_layer_inputs(flow: SignalFlow, layer: nn.Module) -> list[GraphNode]:
    """Return the nodes whose results are passed to any call of a layer.

    Args:
        flow: The model's graph.
        layer: A module whose calls are single nodes of the graph.
    """
    return [node for call in flow.calls[layer] for node in flow.predecessors[call]]


def _is_hidden_activation(flow: SignalFlow, node: GraphNode, activations: ModuleNames) -> bool:
    if node.module is None:
        is_activation = node.name in ACTIVATION_FUNCTION_NAMES
    else:
        is_activation = node.module in activations
    if not is_activation:
        return False
    function = node.name if node.module is None else node.module
    if flow.multiplies_signal(node) and is_gate(function):
        return False
    return not (flow.is_on_skip_connection(node) or flow.feeds_output(node))
