"""Traces a model's forward pass into a computation graph, without modifying the model."""

import copy
from collections.abc import Collection

from torch import nn

from surefoot.introspection.example_tracing import trace_with_example
from surefoot.introspection.graph import GraphNode
from surefoot.introspection.model_calls import Batch
from surefoot.introspection.padding import disable_nested_tensors
from surefoot.introspection.replica import replicate
from surefoot.introspection.symbolic_tracing import trace_symbolically

# The name of the child module through which `add_noise` passes a layer's input.
INPUT_NOISE = "input_noise"

# Each call of these layers is a single node, even if they are subclassed or have children.
_LEAF_TYPES = (nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention)


def trace_graph(
    model: nn.Module, leaf_modules: Collection[nn.Module], example: Batch | None
) -> list[GraphNode]:
    """Trace the forward pass in evaluation mode.

    Args:
        model: The model to trace.
        leaf_modules: Submodules to record as one node per call, besides torch's built-in layers.
        example: A batch to run the model on. With None, the model is traced symbolically.

    Returns:
        The nodes in execution order. Their `module` attributes refer to submodules of `model`.
    """
    replica = disable_nested_tensors(replicate(model))
    _copy_mutable_attributes(replica)
    originals = dict(zip(replica.modules(), model.modules(), strict=True))
    replica_leaves = {
        module
        for module, original in originals.items()
        if original in leaf_modules or _is_builtin_layer(original)
    }

    if example is None:
        nodes = trace_symbolically(replica, replica_leaves)
    else:
        nodes = trace_with_example(replica, replica_leaves, example)
    for node in nodes:
        if node.module is not None:
            node.module = originals.get(node.module)
    return nodes


def _copy_mutable_attributes(replica: nn.Module) -> None:
    """Copy the lists, dicts and sets shared with the model, as a forward pass may modify them."""
    for module in replica.modules():
        attributes = vars(module)
        for name, value in list(attributes.items()):
            if type(value) in (list, dict, set):
                attributes[name] = copy.copy(value)


def _is_builtin_layer(module: nn.Module) -> bool:
    """Return whether `module` is one of torch's layers, as opposed to a container of layers."""
    is_builtin = type(module).__module__.startswith(("torch.nn.", "torch.ao.nn."))
    has_children = any(name != INPUT_NOISE for name, _ in module.named_children())
    return isinstance(module, _LEAF_TYPES) or (is_builtin and not has_children)
