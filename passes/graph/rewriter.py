"""Graph mutations that keep the model valid. A value name never comes to denote a different tensor."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..capabilities import TargetCapabilities
from . import target_support, traversal
from .builder import NodeBuilder, get_graph
from .failure import MatchFailure
from .insertion import plan_insertion
from .propagation import infer_node
from .target_support import InputSource as InputSource
from .value_analysis import ValueAnalysis, ValueInfo


def make_int64_tensor(values: Sequence[Any]) -> ir.TensorProtocol:
    return ir.Tensor(np.array(values, np.int64))


class Rewriter:
    """Mutates `model`, maintains its analysis and use counts, and removes nodes that lose their last consumer.

    A mutator returns True, so that a rule can return its result. With `target`, new operators must be supported by it.
    """

    def __init__(self, model: ir.Model, target: TargetCapabilities | None = None) -> None:
        self.model = model
        self._target = target
        self.analysis = ValueAnalysis(model)
        self.names = traversal.NameGenerator(model)
        self.scopes: list[dict[Hashable, ir.Value]] = []
        """The values available before the current node, by expression key, with one table per enclosing graph."""
        # `Value.uses()` copies its list, which would be quadratic for a value with many consumers.
        self.use_counts = Counter(value for node in traversal.iter_nodes(model.graph) for value in node.inputs)
        initializers = (value for value, _ in traversal.iter_initializers(model))
        self._initially_unused = {value for value in initializers if not self.use_counts[value]}
        self._analyses: dict[Callable[[Rewriter], Any], Any] = {}
        self._memos: dict[str, dict[Any, Any]] = defaultdict(dict)
        # onnx-ir scans all graph outputs to replace one of them, and to remove a node.
        self._output_indices: dict[ir.Value, list[int]] = defaultdict(list)
        self._input_lists: dict[ir.Node, list[ir.Value | None]] = {}
        self._live_output_indices: dict[ir.Node, int] = {}
        self._removed: set[ir.Node] = set()
        for graph in traversal.iter_graphs(model.graph):
            for index, value in enumerate(graph.outputs):
                self._output_indices[value].append(index)

    def contains_node(self, node: ir.Node | None) -> bool:
        """Return whether `node` is part of the model. Removed nodes stay linked in their graphs until the commit."""
        return node is not None and node.graph is not None and node not in self._removed

    def commit_changes(self) -> None:
        """Finish a round of mutations. This is required before the graphs are traversed or serialized."""
        self._unlink_removed_nodes()
        self._analyses.clear()
        self._memos.clear()
        for node in self._input_lists:
            node._inputs = tuple(node.inputs)
        self._input_lists.clear()

    def get_cached_analysis[T](self, compute: Callable[[Rewriter], T]) -> T:
        """Return `compute(self)`, evaluated once between commits."""
        if compute not in self._analyses:
            self._unlink_removed_nodes()
            self._analyses[compute] = compute(self)
        result: T = self._analyses[compute]
        return result

    def get_memo(self, name: str) -> dict[Any, Any]:
        """Return the table `name`, in which rewrites share results until the next commit."""
        return self._memos[name]

    def is_live(self, value: ir.Value) -> bool:
        return self.use_counts[value] > 0 or value.is_graph_output()

    def get_producer(self, value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node:
        """Return the node whose first output is `value`. It must be one of `op_types` in `domain`."""
        node = None if value is None else value.producer()
        if node is None or node.op_type not in op_types or node.domain != domain or node.outputs[0] is not value:
            raise MatchFailure(t"{value} is not the output of {op_types}")
        return node

    def get_exclusive_producer(self, value: ir.Value | None, *op_types: str, domain: str = "") -> ir.Node:
        """As `get_producer`, for a node whose only use is one use of `value` in the same graph."""
        node = self.get_producer(value, *op_types, domain=domain)
        first, *others = node.outputs
        if self.use_counts[first] != 1 or first.is_graph_output() or any(map(self.is_live, others)):
            raise MatchFailure(t"{node} has another consumer or produces a graph output")
        if first.consumers()[0].graph is not node.graph:
            raise MatchFailure(t"{node} is consumed in a subgraph")
        return node

    def find_available_value(self, key: Hashable) -> ir.Value | None:
        for scope in self.scopes:
            value = scope.get(key)
            # A runtime would propagate an output's declared shape, even a wrong one, to the new consumers.
            if value is not None and self.contains_node(value.producer()):
                return value if not value.is_graph_output() or self.analysis.is_declaration_verified(value) else None
        return None

    def register_available_value(self, key: Hashable, value: ir.Value) -> None:
        self.scopes[-1][key] = value

    def add_initializer(self, node: ir.Node, tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
        """Add `tensor` as an initializer of the graph of `node`."""
        name = name or self.names.create_unique_name(f"{node.name}_constant")
        value = traversal.add_initializer(get_graph(node), name, tensor)
        self.analysis.infos[value] = ValueInfo.from_tensor(tensor)
        return value

    def fold_node(self, node: ir.Node, tensors: Sequence[ir.TensorProtocol | None]) -> bool:
        """Replace the outputs of `node` by initializers. `tensors` has None for an unused output."""
        values = [
            None if tensor is None else self.add_initializer(node, tensor, None if old.is_graph_output() else old.name)
            for old, tensor in zip(node.outputs, tensors, strict=True)
        ]
        return self.replace_node(node, *values)

    def replace_node(self, node: ir.Node, *values: ir.Value | None) -> bool:
        """Remove `node`, and substitute the existing `values` for its outputs."""
        for old, new in zip(node.outputs, values, strict=False):
            if new is None:
                continue
            needs_copy = old.is_graph_output() and not self.can_become_output(old, new)
            self.replace_uses(old, new)
            if needs_copy:
                copy = self.create_identity(node, new)
                get_graph(node).insert_after(node, copy)
                self.transfer_identity(old, copy.outputs[0])
            elif old.is_graph_output():
                self.transfer_identity(old, new)
        self.remove_node(node)
        return True

    def create_builder(self, node: ir.Node) -> NodeBuilder:
        return NodeBuilder(self.names, self.analysis.opset, node.name)

    def insert_nodes(self, builder: NodeBuilder, anchor: ir.Node, *, before: bool = False) -> None:
        """Insert the nodes of `builder` after `anchor`, or `before` it, without analyzing them."""
        for node in builder.nodes:
            self.use_counts.update(node.inputs)
            self.model.opset_imports.setdefault(node.domain, 1)
        builder.insert_nodes(anchor, before=before)

    def replace_subgraph(self, builder: NodeBuilder, replacements: Mapping[ir.Value, ir.Value]) -> bool:
        """Insert the nodes of `builder`, replace each key of `replacements` by its new value, and remove dead nodes.

        The keys are node outputs of one graph, and the inputs of `builder` are defined before the last of them. A
        new value inherits the name and declaration of its key. Raises `MatchFailure`, with the graph unchanged, if
        the target rejects a new node or the substitution would create a cycle.
        """
        producers = {old: producer for old in replacements if (producer := old.producer()) is not None}
        anchor, dependents = plan_insertion(builder.nodes, producers)
        infos = {new: self.analysis.infos[old] for old, new in replacements.items() if old in self.analysis.infos}
        for node in builder.nodes:
            infer_node(self.analysis, node)
            self.analysis.infos.update((value, infos[value]) for value in node.outputs if value in infos)
        if self._target is not None:
            target_support.check_new_nodes(self._target, self.analysis, builder.nodes)
        last_node = builder.nodes[-1]
        self.insert_nodes(builder, anchor)
        last_node.append(dependents)
        for old, new in replacements.items():
            self.replace_uses(old, new)
            self.transfer_identity(old, new)
            if (producer := new.producer()) is not None:
                producer.doc_string = producers[old].doc_string
                producer.metadata_props.update(producers[old].metadata_props)
        self._remove_dead_producers(list(replacements))
        for old, producer in producers.items():
            if old.name and self.contains_node(producer):  # Another output keeps it live.
                old.name = self.names.create_unique_name(old.name)
        return True

    def can_become_output(self, output: ir.Value, value: ir.Value) -> bool:
        """Return whether `value` can replace the graph output `output` without an Identity."""
        producer = value.producer()
        if producer is None or producer.graph is not output.graph or value.is_graph_output():
            return False
        is_isolated = self.use_counts[value] <= 1 and not self.use_counts[output]
        return is_isolated or self.analysis.is_declaration_verified(output)

    def create_identity(self, anchor: ir.Node, value: ir.Value) -> ir.Node:
        """Return an Identity of `value`, named after `anchor`, for the caller to insert."""
        name = self.names.create_unique_name(f"{anchor.name}_output")
        self.use_counts[value] += 1
        return ir.Node("", "Identity", [value], outputs=[ir.Value(name=name)], name=name)

    def transfer_identity(self, output: ir.Value, value: ir.Value) -> None:
        """Give `value` the name, declaration and graph output positions of the unused value `output`."""
        value.name, value.type, value.shape = output.name, output.type, output.shape
        value.doc_string = output.doc_string
        value.metadata_props.update(output.metadata_props)
        graph = output.graph
        if graph is not None and output.is_graph_output():
            indices = self._output_indices[value] = self._output_indices.pop(output)
            for index in indices:
                graph.outputs[index] = value

    def replace_uses(self, old: ir.Value, new: ir.Value) -> None:
        """Redirect every consumer of `old` to `new`."""
        for consumer, index in old.uses():
            # onnx-ir rebuilds the tuple for each input. A list is updated in place, and the commit restores the tuple.
            if consumer not in self._input_lists:
                consumer._inputs = self._input_lists[consumer] = list(consumer.inputs)  # type: ignore[assignment]
            self._input_lists[consumer][index] = new
            old._remove_usage(consumer, index)
            new._add_usage(consumer, index)
        self.use_counts[new] += self.use_counts.pop(old, 0)

    def rewrite_node(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[InputSource],
        attributes: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> bool:
        """Change the operator, inputs and attributes of `node` in place, keeping only its first output."""
        converted = ir.convenience.convert_attributes(attributes or {})
        if op_type != node.op_type and self._target is not None:
            template = ir.Node("", op_type, (), converted, name=node.name)
            target_support.check_node(self._target, self.analysis, template, inputs, node.outputs[:1])
        node.op_type, node.name = op_type, name or node.name
        node.resize_outputs(1)
        node.attributes.clear()
        node.attributes.update({item.name: item for item in converted})
        return self.set_inputs(node, inputs)

    def set_inputs(self, node: ir.Node, inputs: Sequence[InputSource]) -> bool:
        """Replace the inputs of `node`, and remove the producers that become dead."""
        values = [
            item if item is None or isinstance(item, ir.Value) else self.add_initializer(node, item) for item in inputs
        ]
        while values and values[-1] is None:
            values.pop()
        old_inputs = node.inputs
        self._assign_inputs(node, values)
        self.use_counts.update(values)
        self.use_counts.subtract(old_inputs)
        self._remove_dead_producers(list(old_inputs))
        return True

    def remove_node(self, node: ir.Node) -> None:
        self._remove_dead_producers(self._detach_node(node))

    def remove_dead_nodes(self, graph: ir.Graph) -> int:
        """Remove the nodes of `graph` and its subgraphs that no output needs, commit, and return their count."""
        node_count = len(graph)
        for node in reversed(graph):
            if self.contains_node(node) and not self._has_live_output(node):
                self.remove_node(node)
        self.commit_changes()
        removed_count = node_count - len(graph)
        return removed_count + sum(
            self.remove_dead_nodes(inner) for node in list(graph) for inner in traversal.get_subgraphs(node)
        )

    def remove_unused_initializers(self, *, include_initially_unused: bool = False) -> int:
        """Commit, and remove the initializers that rewrites left unused. Return how many others were removed."""
        self.commit_changes()
        unused = [
            (graph, value)
            for graph in traversal.iter_graphs(self.model.graph)
            for value in graph.initializers.values()
            if not (self.is_live(value) or value.is_graph_input())
            if include_initially_unused or value not in self._initially_unused
        ]
        for graph, value in unused:
            del graph.initializers[value.name or ""]
        return sum(value in self._initially_unused for _, value in unused)

    def _assign_inputs(self, node: ir.Node, values: Sequence[ir.Value | None]) -> None:
        self._input_lists.pop(node, None)
        traversal.set_inputs(node, values)

    def _has_live_output(self, node: ir.Node) -> bool:
        """Resume the scan at the last output found, so that releasing the outputs one by one takes linear time."""
        outputs, start = node.outputs, self._live_output_indices.get(node, 0)
        for offset in range(len(outputs)):
            index = (start + offset) % len(outputs)
            if self.is_live(outputs[index]):
                self._live_output_indices[node] = index
                return True
        return False

    def _detach_node(self, node: ir.Node) -> list[ir.Value | None]:
        released = list(node.inputs)
        for subgraph in traversal.get_subgraphs(node):
            for child in filter(self.contains_node, subgraph):
                released += self._detach_node(child)
        for value in node.inputs:
            self.use_counts[value] -= 1
        self._assign_inputs(node, ())
        self._removed.add(node)
        return released

    def _unlink_removed_nodes(self) -> None:
        by_graph = defaultdict(list)
        for node in self._removed:
            by_graph[get_graph(node)].append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        self._removed.clear()

    def _remove_dead_producers(self, values: list[ir.Value | None]) -> None:
        while values:
            value = values.pop()
            node = None if value is None else value.producer()
            if node is not None and self.contains_node(node) and not self._has_live_output(node):
                values += self._detach_node(node)
