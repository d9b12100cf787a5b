"""Attribute the kernels that ONNX Runtime ran to the model's nodes.

Most kernel names contain a node name. The others are matched by execution order: a node without a kernel ran in
the interval between its upstream and downstream kernels, so a kernel is assigned to a node of a matching operator
type whose interval contains it. Among several, the interval that ends first is chosen.
"""

import bisect
import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx
import onnx_ir as ir

from burnish.passes import traversal

from . import kernel_names
from .events import Kernel

_MAX_FUSION_DEPTH = 8
"""How many steps upstream of the node that named a kernel its main node can lie."""

_ANY_OPERATOR = "*"
"""Stands for the body of an operator such as Softmax, which is built anew for each node's types and attributes."""

_FOLDED_INTO_CONV = ("BatchNormalization", "Add", "Mul", "Pad")
"""These change only a Conv's weights or attributes, so its kernel keeps the name and type that it had."""


@dataclass(frozen=True)
class KernelAttribution:
    main_nodes: dict[Kernel, ir.Node]
    """The node that does most of each kernel's work. Partitions, and kernels that belong to no node, are absent."""
    fused_nodes: dict[Kernel, list[ir.Node]]
    """The nodes that each kernel or partition computes besides."""


class _ExecutionInterval(NamedTuple):
    """An open interval of kernel indices. Intervals sort by `end`."""

    end: float
    node_index: int
    start: float


def attribute_kernels(model: ir.Model, kernels: Sequence[Kernel], cpu_nodes: Collection[str]) -> KernelAttribution:
    """`kernels` are in the order in which they first ran, and the model's nodes have names of their own.

    `cpu_nodes` are those that the target left to the CPU, and so are in none of its partitions.
    """
    matcher = _KernelMatcher(model, kernels, cpu_nodes)
    matcher.match_by_name()
    matcher.match_by_order()
    if matcher.partitions:
        matcher.assign_partition_nodes()
    matcher.assign_fused_nodes()
    fused = defaultdict(list)
    for node in matcher.nodes:
        if (kernel := matcher.kernel_by_node.get(node)) and matcher.main_nodes.get(kernel) is not node:
            fused[kernel].append(node)
    return KernelAttribution(matcher.main_nodes, dict(fused))


class _KernelMatcher:
    def __init__(self, model: ir.Model, kernels: Sequence[Kernel], cpu_nodes: Collection[str]) -> None:
        self.model = model
        self.nodes = list(traversal.iter_nodes(model.graph))
        self.kernel_indices = {kernel: kernel_index for kernel_index, kernel in enumerate(kernels)}
        self.partitions = list(filter(kernel_names.is_partition, kernels))
        self.cpu_nodes = frozenset(cpu_nodes)
        self.parent_nodes: dict[ir.Graph | None, ir.Node] = {
            inner: node for node in self.nodes for inner in traversal.get_subgraphs(node)
        }
        self.runtime_nodes = _find_runtime_nodes(self.nodes)
        self.main_nodes: dict[Kernel, ir.Node] = {}
        self.kernel_by_node: dict[ir.Node, Kernel] = {}

    def match_by_name(self) -> None:
        by_name = {node.name: node for node in self.nodes}
        by_output = {value.name: node for node in self.nodes for value in node.outputs}
        for kernel in self.kernel_indices:
            if kernel.name in by_name:
                self._assign_kernel(kernel, by_name[kernel.name])
        # A node that ran under its own name is not also behind `<its name>_input_reshape`.
        by_name = {name: node for name, node in by_name.items() if node not in self.kernel_by_node}
        for kernel in self._iter_node_kernels():
            if kernel in self.main_nodes:
                continue
            matches = [by_output.get(name) for name in kernel_names.iter_tensor_names(kernel)]
            matches += [by_name.get(name) for name in kernel_names.iter_node_names(kernel)]
            if node := next(filter(None, matches), None):
                self._assign_kernel(kernel, node)
        for kernel, node in list(self.main_nodes.items()):
            self._assign_kernel(kernel, self._find_main_node(kernel, node))

    def match_by_order(self) -> None:
        unmatched_kernels = [kernel for kernel in self._iter_node_kernels() if kernel not in self.main_nodes]
        pending = sorted(self._compute_intervals(compiled=False), key=lambda interval: interval.start, reverse=True)
        active: dict[tuple[ir.Node | None, str], list[_ExecutionInterval]] = defaultdict(list)
        for kernel in unmatched_kernels:
            kernel_index, parent_node = self.kernel_indices[kernel], self._get_parent_node(kernel)
            while pending and pending[-1].start < kernel_index:
                interval = pending.pop()
                node = self.nodes[interval.node_index]
                for operator in _iter_inlined_operators(node, self.model):
                    heapq.heappush(active[self.parent_nodes.get(node.graph), operator], interval)
            operators = kernel_names.get_main_operators(kernel.operator)
            if heap := _find_next_heap([active[parent_node, operator] for operator in operators], kernel_index):
                self._assign_kernel(kernel, self.nodes[heapq.heappop(heap).node_index])
            elif kernel_names.is_unnamed(kernel) and (
                heap := _find_next_heap([active[parent_node, _ANY_OPERATOR]], kernel_index)
            ):
                self._assign_kernel(kernel, self.nodes[heap[0].node_index])

    def assign_partition_nodes(self) -> None:
        """A provider makes its partitions as large as it can, so each node joins the first that can have run it."""
        by_parent_node = defaultdict(list)
        for kernel in self.partitions:
            by_parent_node[self._get_parent_node(kernel)].append(kernel)
        for interval in self._compute_intervals(compiled=True):
            node = self.nodes[interval.node_index]
            partitions = by_parent_node[self.parent_nodes.get(node.graph)]
            first = bisect.bisect(partitions, interval.start, key=self.kernel_indices.__getitem__)
            if first < len(partitions) and self.kernel_indices[partitions[first]] < interval.end:
                self.kernel_by_node[node] = partitions[first]

    def assign_fused_nodes(self) -> None:
        """Nodes that are still without a kernel join a fused one that feeds only them, or else one that they feed."""
        for node in filter(self._is_unassigned, self.nodes):
            if not traversal.is_op(node, "DequantizeLinear", "DynamicQuantizeLinear"):
                sources = [source for source in node.predecessors() if len(source.successors()) == 1]
                if kernels := self._find_fusion_candidates(node, sources):
                    self.kernel_by_node[node] = kernels[-1]
        for node in filter(self._is_unassigned, reversed(self.nodes)):
            if kernels := self._find_fusion_candidates(node, node.successors()):
                self.kernel_by_node[node] = kernels[0]

    def _iter_node_kernels(self) -> Iterator[Kernel]:
        """Yield the kernels that are neither partitions nor inserted casts."""
        for kernel in self.kernel_indices:
            if not kernel_names.is_partition(kernel) and not kernel_names.is_inserted_cast(kernel):
                yield kernel

    def _get_parent_node(self, kernel: Kernel) -> ir.Node | None:
        return self.main_nodes.get(kernel.parent) if kernel.parent else None

    def _assign_kernel(self, kernel: Kernel, node: ir.Node) -> None:
        self.main_nodes[kernel] = node
        self.kernel_by_node.setdefault(node, kernel)

    def _is_unassigned(self, node: ir.Node) -> bool:
        return node in self.runtime_nodes and node not in self.kernel_by_node

    def _find_main_node(self, kernel: Kernel, named_node: ir.Node) -> ir.Node:
        """A fusion may take its name from its last node, such as the Relu after a Conv."""
        operators = kernel_names.get_main_operators(kernel.operator)
        frontier = [named_node]
        for _ in range(_MAX_FUSION_DEPTH):
            for node in frontier:
                if node.op_type in operators:
                    return node
            predecessors = dict.fromkeys(source for node in frontier for source in node.predecessors())
            frontier = list(filter(self._is_unassigned, predecessors))
        return named_node

    def _compute_intervals(self, *, compiled: bool) -> Iterator[_ExecutionInterval]:
        """Yield the interval of each node without a kernel: inside partitions if `compiled`, else outside."""
        assigned_indices = {node: float(self.kernel_indices[kernel]) for node, kernel in self.kernel_by_node.items()}
        starts, ends = dict(assigned_indices), dict(assigned_indices)
        unassigned_nodes = [(index, node) for index, node in enumerate(self.nodes) if node not in assigned_indices]
        for _, node in unassigned_nodes:
            starts[node] = max((starts[source] for source in node.predecessors()), default=-1)
        for node_index, node in reversed(unassigned_nodes):
            ends[node] = min((ends.get(consumer, math.inf) for consumer in node.successors()), default=math.inf)
            if node in self.runtime_nodes and compiled == (bool(self.partitions) and node.name not in self.cpu_nodes):
                yield _ExecutionInterval(ends[node], node_index, starts[node])

    def _find_fusion_candidates(self, node: ir.Node, neighbors: Sequence[ir.Node]) -> list[Kernel]:
        """Return the kernels of `neighbors` that `node` may be fused into, in execution order."""
        kernels = (self.kernel_by_node.get(other) for other in neighbors if other.graph is node.graph)
        fusable = (kernel for kernel in kernels if kernel and self._can_fuse(kernel, node))
        return sorted(fusable, key=self.kernel_indices.__getitem__)

    def _can_fuse(self, kernel: Kernel, node: ir.Node) -> bool:
        main = self.main_nodes.get(kernel)
        if main is None:
            return False
        if (kernel.name, kernel.operator) == (main.name, main.op_type):
            return main.op_type == "Conv" and node.op_type in _FOLDED_INTO_CONV
        # A Split kernel replaces sibling Slice nodes, never their producers or consumers.
        return kernel.operator != "Split"


def _find_next_heap(heaps: list[list[_ExecutionInterval]], kernel_index: int) -> list[_ExecutionInterval] | None:
    """Pop the intervals that end by `kernel_index`, and return the heap whose first interval ends earliest."""
    for heap in heaps:
        while heap and heap[0].end <= kernel_index:
            heapq.heappop(heap)
    return min(filter(None, heaps), key=lambda heap: heap[0], default=None)


def _find_runtime_nodes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes that ONNX Runtime cannot constant-fold at load time."""
    runtime_nodes: set[ir.Node] = set()
    for node in nodes:
        if (
            any(value.is_graph_input() or value.producer() in runtime_nodes for value in filter(None, node.inputs))
            or node.op_type in traversal.RANDOM_OPERATORS
            or traversal.get_subgraphs(node)
        ):
            runtime_nodes.add(node)
    return runtime_nodes


def _iter_inlined_operators(node: ir.Node, model: ir.Model) -> Iterator[str]:
    """The node's type, then those of its body: the runtime inlines a function for which it has no kernel."""
    yield node.op_type
    if node.op_identifier() in model.functions:
        for inner in model.functions[node.op_identifier()]:
            yield from _iter_inlined_operators(inner, model)
    elif onnx.defs.has(node.op_type, node.domain):
        schema = onnx.defs.get_schema(node.op_type, node.domain)
        yield from (inner.op_type for inner in schema.function_body.node)
        if schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
            yield _ANY_OPERATOR
