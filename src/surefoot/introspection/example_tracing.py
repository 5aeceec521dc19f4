"""Builds a computation graph by running an example batch and recording every operation.

This works for any model, but the graph contains only the branches that the example takes.
"""

from typing import Any, override

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from surefoot.introspection.graph import (
    INPUT,
    LAYER,
    OUTPUT,
    WEIGHT,
    GraphNode,
    find_instances,
    get_operation_name,
)
from surefoot.introspection.model_calls import Batch, call_model, list_tensors


def trace_with_example(
    replica: nn.Module, leaf_modules: set[nn.Module], example: Batch
) -> list[GraphNode]:
    """Record one forward pass.

    Args:
        replica: A disposable shallow copy of the model. The hooks added to it are not removed.
        leaf_modules: The submodules of `replica` to record as one node per call.
        example: The input batch, which is not modified.

    Returns:
        The nodes in execution order, from the `INPUT` node to the `OUTPUT` node.
    """
    recorder = _GraphRecorder()
    for leaf in leaf_modules - {replica}:
        if not isinstance(leaf, torch.jit.ScriptModule):  # TorchScript does not support hooks.
            leaf.register_forward_pre_hook(recorder.enter_leaf, prepend=True, with_kwargs=True)
            leaf.register_forward_hook(recorder.exit_leaf)

    with torch.no_grad():
        example = example.clone()
        recorder.add_node(GraphNode(INPUT), list_tensors(example))
        with recorder:
            output = call_model(replica, example)
    output_node = GraphNode(OUTPUT, recorder.find_producers(find_instances(output, Tensor)))
    return [*recorder.nodes, output_node]


class _GraphRecorder(TorchFunctionMode):
    """Adds a node for each call of a torch function or a leaf module, except inside a leaf."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[GraphNode] = []
        # The node that last wrote each tensor, by the tensor's id. The reference to the tensor
        # prevents Python from reusing the id.
        self.producers: dict[int, tuple[GraphNode, Tensor]] = {}
        # The input nodes of each leaf call in progress, outermost first.
        self.leaf_call_stack: list[list[GraphNode]] = []

    def add_node(self, node: GraphNode, output: Any) -> None:
        """Record `node` as the producer of the tensors in `output`, if there are any."""
        tensors = [item for item in pytree.tree_leaves(output) if isinstance(item, Tensor)]
        if tensors:
            self.nodes.append(node)
        for tensor in tensors:
            self.producers[id(tensor)] = (node, tensor)

    def find_producers(self, values: Any) -> list[GraphNode]:
        """Return the nodes that produced `values`, adding one for each parameter on first use."""
        items = pytree.tree_leaves(values)
        for item in items:
            if isinstance(item, nn.Parameter) and id(item) not in self.producers:
                self.add_node(GraphNode(WEIGHT), item)
        return [self.producers[id(item)][0] for item in items if id(item) in self.producers]

    def enter_leaf(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        """Suspend recording for the duration of a leaf's call. This is a forward pre-hook."""
        self.leaf_call_stack.append(self.find_producers((args, kwargs)))

    def exit_leaf(self, leaf: nn.Module, _: Any, output: Any) -> Any:
        """Record a leaf's whole call as one node. This is a forward hook."""
        if isinstance(output, Tensor) and not getattr(leaf, "inplace", False):
            # If the layer returns its input unchanged, that tensor must keep its own producer.
            output = output.clone()
        inputs = self.leaf_call_stack.pop()
        if not self.leaf_call_stack:
            self.add_node(GraphNode(LAYER, inputs, leaf), output)
        return output

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if not self.leaf_call_stack:
            node = GraphNode(get_operation_name(func), self.find_producers((args, kwargs)))
            # `x[index] = value` returns None, and its result is `x`.
            result = args[0] if node.name == "setitem" else output
            self.add_node(node, result)
        return output
