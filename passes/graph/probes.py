"""Expose reductions of a model's intermediate values as its outputs, so that no activation is kept in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from . import traversal
from .probe_builder import ProbeBuilder


class Reduction(NamedTuple):
    value: ir.Value
    build_nodes: Callable[[ProbeBuilder, ir.Value], ir.Value]
    """Builds the nodes that reduce the tensor. For a value of a subgraph the result is a non-negative fp32 scalar."""


def reduce_to_abs_max(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    return builder.add_op("ReduceMax", builder.add_op("Abs", value), keepdims=0)


def reduce_to_shape(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    return builder.add_op("Shape", value)


class ProbeModel:
    """A clone of `model` whose outputs are `reductions`, and the shapes of `shape_values`, of the main graph.

    A value of a subgraph gives its maximum over the iterations, or 0 if the subgraph was not executed. With
    `in_place`, `model` itself gets the outputs, after its own.
    """

    def __init__(
        self,
        model: ir.Model,
        reductions: Iterable[Reduction],
        shape_values: Iterable[ir.Value] = (),
        *,
        in_place: bool = False,
    ) -> None:
        self.model = model if in_place else model.clone()
        self._names = traversal.NameGenerator(model)
        self._reductions: dict[ir.Value, list[Reduction]] = defaultdict(list)
        for reduction in dict.fromkeys((*reductions, *(Reduction(value, reduce_to_shape) for value in shape_values))):
            self._reductions[reduction.value].append(reduction)
        results = self._add_reductions(model.graph, self.model.graph)
        if not in_place:
            self.model.graph.outputs.clear()
        self.model.graph.outputs.extend(results.values())
        names = {reduction: result.name or "" for reduction, result in results.items()}
        self.output_names = list(names.values())
        self.reduction_names = {key: name for key, name in names.items() if key.build_nodes is not reduce_to_shape}
        self.shape_names = {key.value: name for key, name in names.items() if key.build_nodes is reduce_to_shape}

    def _create_builder(self) -> ProbeBuilder:
        return ProbeBuilder(self._names, self.model.opset_imports[""], "probe")

    def _add_reductions(self, source: ir.Graph, graph: ir.Graph) -> dict[Reduction, ir.Value]:
        """Add to `graph`, the clone of `source`, the result of each reduction of a value in it or nested in it."""
        pairs = list(_pair_values(source, graph))
        nested: list[tuple[Reduction, ir.Value]] = []
        for node, clone in zip(source, list(graph), strict=False):
            if traversal.is_op(node, "If", "Loop", "Scan"):
                nested += self._export_scalars(node, clone)
        builder, results = self._create_builder(), {}
        for value, cloned in pairs:
            for reduction in self._reductions.get(value, ()):
                results[reduction] = reduction.build_nodes(builder, cloned)
        for reduction, exported in nested:
            results[reduction] = builder.add_op("ReduceMax", flatten_with_zero(builder, exported), keepdims=0)
        builder.attach_as_probes(graph)
        return results

    def _export_scalars(self, node: ir.Node, clone: ir.Node) -> list[tuple[Reduction, ir.Value]]:
        """Give `clone` one more output for each scalar of its subgraphs."""
        bodies = traversal.get_subgraphs(clone)
        per_body = [self._add_reductions(*pair) for pair in zip(traversal.get_subgraphs(node), bodies, strict=True)]
        reductions = [reduction for scalars in per_body for reduction in scalars]
        for body, scalars in zip(bodies, per_body, strict=True):
            builder = self._create_builder()
            for reduction in reductions:
                result = scalars[reduction] if reduction in scalars else builder.to_value(0.0)
                result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
                body.outputs.append(result)
            body.extend(builder.nodes)
        first_index = len(clone.outputs)
        clone.resize_outputs(first_index + len(reductions))
        for output in clone.outputs[first_index:]:
            output.name = self._names.create_unique_name(f"{clone.name}/probe")
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in clone.attributes:
                clone.attributes[name] = ir.AttrInt64s(
                    name, [*clone.attributes[name].as_ints(), *[0] * len(reductions)]
                )
        return list(zip(reductions, clone.outputs[first_index:], strict=True))


def _pair_values(source: ir.Graph, clone: ir.Graph) -> Iterable[tuple[ir.Value, ir.Value]]:
    """Yield each input, initializer and node output of `source` with its counterpart in `clone`."""
    yield from zip(source.inputs, clone.inputs, strict=True)
    yield from (
        (value, clone.initializers[name]) for name, value in source.initializers.items() if not value.is_graph_input()
    )
    for node, cloned in zip(source, clone, strict=False):
        yield from zip(node.outputs, cloned.outputs, strict=False)


def flatten_with_zero(builder: ProbeBuilder, value: ir.Value) -> ir.Value:
    """Return the fp32 `value` as a vector with a 0 appended. Older opsets do not define the maximum of no elements."""
    return builder.add_op("Concat", builder.add_op("Reshape", value, [-1]), np.zeros(1, np.float32), axis=0)
