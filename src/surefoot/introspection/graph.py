"""The computation graph of a forward pass, as example-based and symbolic tracing produce it.

A graph is a list of `GraphNode`s in execution order, so every node comes after its inputs.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree

# The names of the nodes that are not function calls.
INPUT = "<input>"  # The model's inputs.
WEIGHT = "<weight>"  # A parameter that is read directly; in a symbolic trace, also a buffer.
OUTPUT = "<output>"  # The model's return value.
LAYER = "<layer>"  # A call of a leaf module, whose internal operations are not traced.
UNKNOWN = "<unknown>"  # A call of a module for which tracing failed.


@dataclass(eq=False)
class GraphNode:
    """One operation of a forward pass. Nodes are compared and hashed by identity.

    Attributes:
        name: The result of `get_operation_name`, or one of this module's constants.
        inputs: The nodes that produced the operation's arguments.
        module: The called module of a `LAYER` or `UNKNOWN` node, otherwise None.
    """

    name: str
    inputs: list["GraphNode"] = field(default_factory=list, repr=False)
    module: nn.Module | None = None


def get_operation_name(function: Any) -> str:
    """Return an operation's name without outer underscores: "add" for `add_` and `__add__`.

    Args:
        function: A function, or the name of a method.
    """
    return str(getattr(function, "__name__", function)).strip("_")


def find_instances[T](value: Any, cls: type[T]) -> list[T]:
    """Find the tensors or `fx` proxies in a nested value.

    Args:
        value: Nested tuples, lists and dicts. The attributes of any other object in them are
            searched too, because a model may return an instance of a custom class.
        cls: The type to find.

    Returns:
        The instances of `cls`, in traversal order.
    """
    instances = []
    for leaf in pytree.tree_leaves(value):
        contents = [leaf] if isinstance(leaf, cls) else getattr(leaf, "__dict__", {})
        instances += [item for item in pytree.tree_leaves(contents) if isinstance(item, cls)]
    return instances
