"""Builds a computation graph without data, by symbolic tracing with `torch.fx`.

`torch.fx` alone rejects data-dependent control flow, and fails on code that needs real values.
This tracer continues in both cases:

- A module with data-dependent conditions is traced twice, assuming first that all are false and
  then that all are true. If an assumption raises an error, as in an `assert`, it is inverted.
- A module that still raises an error becomes an `UNKNOWN` node. It is then traced separately, and
  if that fails too, so are its children.

The result can therefore consist of several disconnected graphs, each with an input and an output.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any, override

from torch import fx, nn

from surefoot.introspection.graph import (
    INPUT,
    LAYER,
    OUTPUT,
    UNKNOWN,
    WEIGHT,
    GraphNode,
    find_instances,
    get_operation_name,
)
from surefoot.introspection.model_calls import get_forward_signature

# After this many evaluations, a condition counts as that of an infinite loop and is inverted.
MAX_CONDITION_EVALUATIONS = 1000

_NODE_NAME_BY_FX_OPCODE = {"placeholder": INPUT, "get_attr": WEIGHT, "output": OUTPUT}

# Identifies a condition by its function's code object and its bytecode offset.
type _CodeLocation = tuple[CodeType, int]


def trace_symbolically(replica: nn.Module, leaf_modules: set[nn.Module]) -> list[GraphNode]:
    """Trace the model, then trace on its own each submodule that failed within its parent.

    Args:
        replica: A disposable shallow copy of the model, which tracing may modify.
        leaf_modules: The submodules of `replica` to record as one node per call.

    Returns:
        The concatenated nodes of all traces, each in execution order.
    """
    nodes = []
    worklist = [replica]
    for module in worklist:  # The loop appends to the list.
        for assumed_value in (False, True):
            tracer = _TolerantTracer(leaf_modules - {module}, assumed_value)
            root = _TracingRoot(module)
            nodes += _convert_fx_graph(tracer.trace(root), root, tracer.leaf_modules)

            has_failed = module in tracer.failed_modules
            untraced = module.children() if has_failed else tracer.failed_modules
            worklist += [
                submodule
                for submodule in untraced
                if submodule not in worklist and submodule not in leaf_modules
            ]
            if not tracer.evaluation_counts:  # Without conditions, both traces are the same.
                break
    return nodes


class _TracingRoot(nn.Module):
    """Calls `module` with a proxy for each required argument, and defaults for the others."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        required_count = sum(
            parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL
            for parameter in get_forward_signature(module).parameters.values()
        )
        self.argument_count = max(1, required_count)

    @override
    def forward(self, x: Any) -> list[fx.Proxy]:
        arguments = [x[index] for index in range(self.argument_count)]
        return find_instances(self.module(*arguments), fx.Proxy)


class _SizedProxy(fx.Proxy):
    """A proxy that supports `len`, as in `x.view(len(x), -1)`."""

    def __len__(self) -> int:
        return 2  # Arbitrary: only the graph's edges matter, not the shapes.


class _TolerantTracer(fx.Tracer):
    """Assumes a value for each data-dependent condition, and skips modules that raise errors."""

    proxy_buffer_attributes = True

    def __init__(self, leaf_modules: set[nn.Module], assumed_value: bool) -> None:
        super().__init__()
        self.leaf_modules = leaf_modules
        self.assumed_value = assumed_value
        self.failed_modules: list[nn.Module] = []
        self.evaluation_counts: Counter[_CodeLocation] = Counter()
        # The conditions for which `assumed_value` led to an error.
        self.inverted_conditions: set[_CodeLocation] = set()
        self.last_condition: _CodeLocation | None = None

    @override
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _SizedProxy(node, self)

    @override
    def to_bool(self, obj: fx.Proxy) -> bool:
        """Return the assumed value of the condition that the model is evaluating."""
        # The caller is `Proxy.__bool__`, whose caller is the model's code.
        frame: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        condition = (frame.f_code, frame.f_lasti)
        self.last_condition = condition
        self.evaluation_counts[condition] += 1
        if self.evaluation_counts[condition] % MAX_CONDITION_EVALUATIONS == 0:
            raise fx.proxy.TraceError("A data-dependent loop does not terminate")
        if condition in self.inverted_conditions:
            return not self.assumed_value
        return self.assumed_value

    @override
    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Trace through `m`, or emit a single node if it is a leaf or cannot be traced."""
        # The nodes of a failed attempt remain in the graph, but no output depends on them.
        while m not in self.leaf_modules and m not in self.failed_modules:
            self.last_condition = None
            try:
                return forward(*args, **kwargs)
            except Exception:  # Code that needs real data can raise any type of error.
                self._handle_failure(m)
        inputs = tuple(find_instances((args, kwargs), fx.Proxy))
        return self.create_proxy("call_module", self.path_of_module(m), inputs, {})

    def _handle_failure(self, module: nn.Module) -> None:
        """Invert the last condition for a retry, or mark `module` failed if none is left to try."""
        if self.last_condition is None or self.last_condition in self.inverted_conditions:
            self.failed_modules.append(module)
        else:
            self.inverted_conditions.add(self.last_condition)


def _convert_fx_graph(
    graph: fx.Graph, root: nn.Module, leaf_modules: set[nn.Module]
) -> list[GraphNode]:
    """Return a `GraphNode` for each node of `graph`, which was traced from `root`."""
    nodes: dict[fx.Node, GraphNode] = {}
    for fx_node in graph.nodes:
        name = _NODE_NAME_BY_FX_OPCODE.get(fx_node.op) or get_operation_name(fx_node.target)
        node = GraphNode(name, [nodes[fx_input] for fx_input in fx_node.all_input_nodes])
        if fx_node.op == "call_module":
            node.module = root.get_submodule(fx_node.target)
            node.name = LAYER if node.module in leaf_modules else UNKNOWN
        elif fx_node.target is getattr:
            node.name = fx_node.args[1]  # The attribute's name, such as "shape".
        nodes[fx_node] = node
    return list(nodes.values())
