"""Run a graph segment by segment on many feeds, so that only one layer's weights and activations are in memory."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import onnx_ir as ir

from ..context import Context, Tensors
from ..graph import traversal

type RunState = dict[ir.Value, Any]
"""The values of one run that a later segment or the caller still needs."""


def create_run_state(model: ir.Model, feed: Tensors) -> RunState:
    """An earlier pass may have changed the input types, and `feed` has those of the source model."""
    state = {value: feed[value.name] for value in model.graph.inputs if value.name and value.name in feed}
    for value, tensor in state.items():
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "fiu" and value.dtype is not None:
            state[value] = tensor.astype(value.dtype.numpy(), copy=False)
    return state


class SegmentRunner:
    """Computes main-graph values on demand. Each node runs once per state, and a value is dropped after its last use.

    `targets` lists every value that `compute_values` will be asked for, once per request. Callers may append copies
    of a state to `states` between requests.
    """

    def __init__(self, model: ir.Model, states: list[RunState], targets: Sequence[ir.Value], context: Context) -> None:
        self.states = states
        self._model, self._context = model, context
        self._dependencies = {node: _list_dependencies(node) for node in model.graph}
        self._indices = {node: index for index, node in enumerate(model.graph)}
        self._constant_nodes: set[ir.Node] = set()
        """They run again in each segment that needs them, so that no state holds a transposed weight."""
        for node, values in self._dependencies.items():
            if all(
                traversal.get_constant(value) is not None or value.producer() in self._constant_nodes
                for value in values
            ):
                self._constant_nodes.add(node)
        self._executed_nodes: set[ir.Node] = set()
        self._use_counts = Counter(targets)
        self._use_counts.update(value for node in self._find_pending(targets) for value in self._dependencies[node])

    def compute_values(self, targets: Sequence[ir.Value]) -> Iterator[tuple[RunState, list[Any]]]:
        """Yield each state with its `targets`. The iterator must be exhausted before the next request."""
        nodes = self._find_pending(targets)
        variable_nodes = [node for node in nodes if node not in self._constant_nodes]
        self._executed_nodes.update(variable_nodes)
        self._use_counts.subtract([*targets, *(value for node in variable_nodes for value in self._dependencies[node])])
        outputs = [value for node in variable_nodes for value in node.outputs if self._use_counts[value] > 0]
        outputs = list(dict.fromkeys([*outputs, *(value for value in targets if value.producer() in nodes)]))
        for state, results in zip(self.states, self._run_segment(nodes, outputs), strict=True):
            state.update(zip(outputs, results, strict=True))
            tensors = [state[value] if value in state else value.const_value.numpy() for value in targets]  # type: ignore[union-attr]
            for value in [value for value in state if self._use_counts[value] <= 0]:
                del state[value]
            yield state, tensors

    def _find_pending(self, targets: Iterable[ir.Value]) -> list[ir.Node]:
        """Return the nodes that `targets` depend on and that have not run, in graph order."""
        nodes, stack = set(), list(targets)
        while stack:
            node = stack.pop().producer()
            if node is not None and node not in nodes and node not in self._executed_nodes:
                nodes.add(node)
                stack += self._dependencies[node]
        return sorted(nodes, key=self._indices.__getitem__)

    def _run_segment(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Iterator[Collection[Any]]:
        if not nodes or not self.states:
            yield from (() for _ in self.states)
            return
        produced = {value for node in nodes for value in node.outputs}
        operands = dict.fromkeys(value for node in nodes for value in self._dependencies[node] if value not in produced)
        inputs = [
            value
            for value in operands
            if not value.is_initializer() or (value in self.states[0] and value.is_graph_input())
        ]
        initializers = [value for value in operands if value not in inputs]
        graph = ir.GraphView(
            inputs,
            outputs,
            nodes=nodes,
            initializers=initializers,
            opset_imports=dict(self._model.opset_imports),
            name="segment",
        ).clone()
        for value, original in zip(graph.inputs, inputs, strict=True):
            value.type, value.const_value = value.type or _infer_type(self.states[0][original]), None
        # Declared sizes may hold only for the feeds of the whole model, and these feeds may be cropped.
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            value.shape = None
        segment = ir.Model(graph, ir_version=self._model.ir_version)
        with closing(self._context.open_session(segment, optimize=True)) as session:
            for state in self.states:
                yield session.run({value.name or "": state[value] for value in inputs}).values()


def _list_dependencies(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, and the values of its graph that its subgraphs capture."""
    values = list(node.inputs)
    for graph in (graph for subgraph in traversal.get_subgraphs(node) for graph in traversal.iter_graphs(subgraph)):
        values += [*graph.outputs, *(value for inner in graph for value in inner.inputs)]
    return [value for value in dict.fromkeys(values) if value is not None and value.graph is node.graph]


def _infer_type(tensor: Any) -> ir.TypeProtocol:
    if isinstance(tensor, list):
        return ir.SequenceType(_infer_type(tensor[0]))
    return ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
