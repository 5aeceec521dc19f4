"""Data-flow analysis of a traced model, which detects skip connections, gates and outputs.

Terms:

- A *signal* is a tensor whose values depend on the model's input. A *weight* is a tensor that
  depends only on parameters.
- A node's *predecessors* produce the signals that it reads, and its *consumers* read its result.
- A *join* adds or concatenates several signals. A *skip connection* is a signal that forks into
  branches that meet again at a join, as in a residual block or a U-Net.
- A *unit* is one neuron or channel. A node *mixes units* if each output unit depends on many input
  units, as in a matrix product or a convolution. Any other node, such as a normalization or a
  reshape, preserves units: noise before it and noise after it apply to the same units.
"""

from collections import defaultdict
from itertools import combinations

from torch import nn

from surefoot.introspection.graph import INPUT, OUTPUT, UNKNOWN, WEIGHT, GraphNode

_SUM_OPERATIONS = {"add", "iadd", "radd"}
_JOIN_OPERATIONS = _SUM_OPERATIONS | {"cat", "concat", "concatenate"}
_PRODUCT_OPERATIONS = {"mul", "imul", "rmul", "multiply"}
_MIXING_OPERATION_PREFIXES = (
    "linear",
    "bilinear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "conv",
)
_METADATA_OPERATIONS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device"}


class SignalFlow:
    """The subgraph of the nodes that are on a path from an input to an output.

    Args:
        nodes: A traced graph, in execution order.

    Attributes:
        order: The execution index of each node of the subgraph, in that order.
        predecessors: For each signal node, the distinct signal nodes among its inputs.
        consumers: For each node, the nodes of the subgraph that read it.
        descendants: For each node of the subgraph, itself and all nodes that depend on it.
        calls: For each module that is traced as one node per call, its nodes in the subgraph. Empty
            for any other module.
    """

    def __init__(self, nodes: list[GraphNode]) -> None:
        signal_nodes, self._weight_nodes = _classify_nodes(nodes)
        self.predecessors = {
            node: [source for source in dict.fromkeys(node.inputs) if source in signal_nodes]
            for node in signal_nodes
        }

        # Traverse in reverse order, skipping the dead nodes, on which no output depends.
        self.consumers: dict[GraphNode, list[GraphNode]] = defaultdict(list)
        self.descendants: dict[GraphNode, set[GraphNode]] = {}
        for node in reversed(nodes):
            if node in signal_nodes and (node.name == OUTPUT or self.consumers[node]):
                self.descendants[node] = {node}
                for consumer in self.consumers[node]:
                    self.descendants[node] |= self.descendants[consumer]
                for predecessor in self.predecessors[node]:
                    self.consumers[predecessor].append(node)

        self.order = {node: index for index, node in enumerate(nodes) if node in self.descendants}
        self.calls: dict[nn.Module, list[GraphNode]] = defaultdict(list)
        for node in self.order:
            if node.module is not None and node.name != UNKNOWN:
                self.calls[node.module].append(node)

    def is_on_skip_connection(self, node: GraphNode) -> bool:
        """Return whether noise on a node would perturb a skip connection.

        That is the case if its result forks into a skip connection, or if it is the only consumer
        of a join, like the activation after a residual sum.

        Args:
            node: A node of the subgraph.
        """
        is_sole_consumer_of_join = any(
            self._is_join(predecessor) and len(self.consumers[predecessor]) == 1
            for predecessor in self.predecessors[node]
        )
        return is_sole_consumer_of_join or self._enters_skip_connection(node)

    def feeds_output(self, node: GraphNode) -> bool:
        """Return whether a node's result becomes an output without being mixed or summed.

        Args:
            node: A node of the subgraph. An untraced module among its consumers counts as an
                output, because it may return its input.
        """
        for consumer in self.consumers[node]:
            if consumer.name in (OUTPUT, UNKNOWN):
                return True
            preserves_units = not (_mixes_units(consumer) or self._is_sum(consumer))
            if preserves_units and self.feeds_output(consumer):
                return True
        return False

    def multiplies_signal(self, node: GraphNode) -> bool:
        """Return whether a node's result is multiplied by another signal, as a gate's is.

        Args:
            node: A node of the subgraph. Its result is followed through unary operations without
                weights, such as a reshape.
        """
        for consumer in self.consumers[node]:
            if self._applies_weights(consumer):
                continue
            if len(self.predecessors[consumer]) > 1:
                if consumer.name in _PRODUCT_OPERATIONS:
                    return True
            elif self.multiplies_signal(consumer):
                return True
        return False

    def find_next_layers(self, node: GraphNode) -> list[GraphNode]:
        """Find the first layer with weights on each path from a node.

        Args:
            node: A node of the subgraph.

        Returns:
            The calls of these layers. Empty unless every path ends at a module with one input,
            without first meeting a join, an output or a function that applies weights.
        """
        next_layers = []
        for consumer in self.consumers[node]:
            if self._is_join(consumer):
                return []
            if not self._applies_weights(consumer):
                layers = self.find_next_layers(consumer)
                if not layers:
                    return []
                next_layers += layers
            elif consumer.module is not None and len(consumer.inputs) == 1:
                next_layers.append(consumer)
            else:
                return []
        return next_layers

    def have_same_units(self, first: GraphNode, second: GraphNode) -> bool:
        """Return whether one node derives from the other without mixing units or merging signals.

        Args:
            first: A node of the subgraph.
            second: Another node, or the same one.
        """
        if first in self._list_unit_ancestors(second):
            return True
        return second in self._list_unit_ancestors(first)

    def _list_unit_ancestors(self, node: GraphNode) -> list[GraphNode]:
        """Return `node` and its ancestors, back to the last that mixes units or merges signals."""
        ancestors = [node]
        while len(self.predecessors[node]) == 1 and not _mixes_units(node):
            node = self.predecessors[node][0]
            ancestors.append(node)
        return ancestors

    def _enters_skip_connection(self, node: GraphNode) -> bool:
        """Return whether a node's result forks and rejoins, with no weights or join first."""
        consumers = self.consumers[node]
        for first, second in combinations(consumers, 2):
            # This set is never empty: both branches lead to the output node.
            common_descendants = self.descendants[first] & self.descendants[second]
            meeting_node = min(common_descendants, key=self.order.__getitem__)
            if self._is_join(meeting_node):
                return True
        return any(
            self._enters_skip_connection(consumer)
            for consumer in consumers
            if not (self._is_join(consumer) or self._applies_weights(consumer))
        )

    def _is_join(self, node: GraphNode) -> bool:
        return node.name in _JOIN_OPERATIONS and len(self.predecessors[node]) > 1

    def _is_sum(self, node: GraphNode) -> bool:
        return node.name in _SUM_OPERATIONS and self._is_join(node)

    def _applies_weights(self, node: GraphNode) -> bool:
        """Return whether `node` is a module with parameters, or a function that reads a weight."""
        if node.module is None:
            return not self._weight_nodes.isdisjoint(node.inputs)
        return next(node.module.parameters(), None) is not None


def _classify_nodes(nodes: list[GraphNode]) -> tuple[set[GraphNode], set[GraphNode]]:
    """Return the nodes that produce signals, and those that produce weights."""
    signal_nodes: set[GraphNode] = set()
    weight_nodes: set[GraphNode] = set()
    for node in nodes:
        if _reads_only_metadata(node):
            continue
        if node.name == INPUT or signal_nodes.intersection(node.inputs):
            signal_nodes.add(node)
        elif node.name == WEIGHT or node.module or weight_nodes.intersection(node.inputs):
            weight_nodes.add(node)
    return signal_nodes, weight_nodes


def _mixes_units(node: GraphNode) -> bool:
    if node.module is None:
        return node.name.startswith(_MIXING_OPERATION_PREFIXES)
    return any(parameter.ndim > 1 for parameter in node.module.parameters())


def _reads_only_metadata(node: GraphNode) -> bool:
    """Return whether the result is independent of the input's values, as in `zeros_like(x)`."""
    name = node.name
    return name in _METADATA_OPERATIONS or name.startswith("new_") or name.endswith("_like")
