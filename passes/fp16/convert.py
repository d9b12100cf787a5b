"""Apply a precision plan. Each value is produced in one type, and gets one Cast if a consumer needs the other."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import onnx_ir as ir

from ..graph import lazy_tensors, traversal
from ..graph.builder import NodeBuilder
from ..precision.constants import compute_abs_max, downcast_mask, downcast_tensor, is_in_range
from ..precision.operators import SHAPE_QUERY_OPS, get_known_op_type, get_node_name, is_dequantized_weight, is_fp32
from ..precision.preparation import remove_noop_cast
from ..simulation.float_format import FP16, FloatFormat
from .fusion_barriers import insert_fusion_barriers
from .type_signatures import Fp16TypeSignature, get_fp16_signature

_FP32 = ir.DataType.FLOAT
_FP16_DEQUANTIZATION_OPSET = 19


@dataclass(frozen=True)
class PrecisionPlan:
    """The precision of each node, by name, so that one plan applies to any clone of the model."""

    fp16_nodes: frozenset[str] = frozenset()
    """Nodes that compute in fp16. One without an fp16 signature stays in fp32."""
    fp16_weight_nodes: frozenset[str] = frozenset()
    """Nodes whose large weights may be stored in fp16 even while they compute in fp32."""
    mask_inputs: frozenset[tuple[str, int]] = frozenset()
    """Inputs, by node name and index, that may hold an attention mask, which is clamped before its Cast."""
    fp16_graph_io: frozenset[str] = frozenset()
    """Inputs and outputs of the model that become fp16."""
    node_annotations: Mapping[str, str] = field(default_factory=dict)
    """A line to append to the doc string, by node name."""
    float_format: FloatFormat = FP16


class _Requirement(Enum):
    """The type in which a consumer must receive a value."""

    FP32 = auto()
    UPCAST = auto()
    """fp32, but it may be stored in fp16."""
    FP16 = auto()
    MASK = auto()
    """fp16, after clamping to the mask limit."""
    ANY = auto()


@dataclass
class _ConsumerGroup:
    uses: list[tuple[ir.Node, int]] = field(default_factory=list)
    is_output: bool = False


type _Consumers = dict[_Requirement, _ConsumerGroup]


def apply_precision_plan(model: ir.Model, plan: PrecisionPlan) -> int:
    """Convert an annotated `model` in place, and return the number of Casts added."""
    if plan.node_annotations:
        for node in traversal.iter_nodes(model.graph):
            if annotation := plan.node_annotations.get(get_node_name(node)):
                node.doc_string = f"{node.doc_string}\n{annotation}" if node.doc_string else annotation
    return _PrecisionConverter(model, plan).convert_model()


class _PrecisionConverter:
    def __init__(self, model: ir.Model, plan: PrecisionPlan) -> None:
        self._model, self._plan, self._format, self._dtype = model, plan, plan.float_format, plan.float_format.dtype
        self._names = traversal.NameGenerator(model)
        self._cast_count = 0
        self._new_outputs: dict[ir.Value, ir.Value] = {}
        self._reduced_scales: dict[ir.Value, ir.Value] = {}
        planned = (node for node in traversal.iter_nodes(model.graph) if node.name in plan.fp16_nodes)
        signatures = ((node, get_fp16_signature(node, model.opset_imports, self._format)) for node in planned)
        self._signatures = {node: each for node, each in signatures if isinstance(each, Fp16TypeSignature)}

    def convert_model(self) -> int:
        graphs = list(traversal.iter_graphs(self._model.graph))
        values = [(value, graph) for graph in graphs for value in filter(is_fp32, traversal.iter_defined_values(graph))]
        # Collect the requirements first: a consumer keeps its requirement when it is redirected to another value.
        requirements = [self._group_consumers(value, graph) for value, graph in values]
        downcasts = [node for graph in graphs for node in graph if _is_downcast(node, self._dtype)]
        for (value, graph), consumers in zip(values, requirements, strict=True):
            self._convert_value(value, graph, consumers)
        for graph in graphs:
            for index, value in enumerate(graph.outputs):
                if value in self._new_outputs:
                    graph.outputs[index] = self._new_outputs[value]
        for node in downcasts:
            remove_noop_cast(node)
        insert_fusion_barriers(self._model, self._names, self._dtype)
        return self._cast_count

    def _group_consumers(self, value: ir.Value, graph: ir.Graph) -> _Consumers:
        consumers: _Consumers = defaultdict(_ConsumerGroup)
        for node, index in value.uses():
            consumers[self._get_requirement(node, index)].uses.append((node, index))
        if value.is_graph_output():
            is_fp16 = self._is_fp16_graph_io(value, graph)
            consumers[_Requirement.FP16 if is_fp16 else _Requirement.FP32].is_output = True
        return dict(consumers)

    def _get_requirement(self, node: ir.Node, index: int) -> _Requirement:
        signature = self._signatures.get(node)
        if signature is not None and index in signature.inputs:
            return _Requirement.MASK if (get_node_name(node), index) in self._plan.mask_inputs else _Requirement.FP16
        if traversal.is_op(node, "Cast", *SHAPE_QUERY_OPS):
            return _Requirement.ANY
        return _Requirement.UPCAST if node.name in self._plan.fp16_weight_nodes else _Requirement.FP32

    def _is_fp16_graph_io(self, value: ir.Value, graph: ir.Graph) -> bool:
        return graph is self._model.graph and value.name in self._plan.fp16_graph_io

    def _convert_value(self, value: ir.Value, graph: ir.Graph, consumers: _Consumers) -> None:
        """Set the type of `value`, and insert a Cast for the `consumers` that require the other type."""
        tensor, producer = traversal.get_constant(value), value.producer()
        if tensor is not None:
            self._convert_constant(value, graph, tensor, consumers)
        elif producer is None:
            if self._is_fp16_graph_io(value, graph):
                default = value.const_value
                self._set_reduced_type(value, None if default is None else downcast_tensor(default, self._format))
        elif traversal.is_op(producer, "Cast"):
            self._convert_cast(producer, graph, consumers)
        elif is_dequantized_weight(value):
            self._convert_dequantization(producer, graph, consumers)
        elif producer in self._signatures and value.index() in self._signatures[producer].outputs:
            if get_known_op_type(producer) == "ConstantOfShape":
                fill_tensor = producer.attributes.get_tensor("value", ir.Tensor(np.zeros(1, np.float32)))
                producer.attributes["value"] = ir.AttrTensor("value", downcast_tensor(fill_tensor, self._format))
            self._set_reduced_type(value)
        if value.dtype == self._dtype:
            self._insert_cast(value, graph, consumers, _Requirement.FP32, _Requirement.UPCAST)
        else:
            self._insert_cast(value, graph, consumers, _Requirement.FP16)
            self._insert_cast(value, graph, consumers, _Requirement.MASK)

    def _convert_constant(
        self, value: ir.Value, graph: ir.Graph, tensor: ir.TensorProtocol, consumers: _Consumers
    ) -> None:
        is_large, float_format = lazy_tensors.is_large(tensor), self._format
        if _Requirement.MASK in consumers and compute_abs_max(tensor) <= float_format.mask_limit:
            consumers.setdefault(_Requirement.FP16, _ConsumerGroup()).uses += consumers.pop(_Requirement.MASK).uses
        # A Cast must read the unrounded constant, whereas Shape and Size accept any type.
        has_cast = any(node.op_type == "Cast" for node in value.consumers())
        requirements = consumers.keys() - (() if has_cast else {_Requirement.ANY})
        may_round = is_large and requirements and requirements <= {_Requirement.FP16, _Requirement.UPCAST}
        if requirements == {_Requirement.MASK}:
            self._set_reduced_type(value, downcast_mask(tensor, float_format))
        elif requirements == {_Requirement.FP16} or (may_round and is_in_range(tensor, float_format)):
            self._set_reduced_type(value, downcast_tensor(tensor, float_format))
        elif not is_large:
            for requirement, downcast in ((_Requirement.FP16, downcast_tensor), (_Requirement.MASK, downcast_mask)):
                if requirement in consumers and not consumers[requirement].is_output:
                    name = self._names.create_unique_name(f"{value.name}_{float_format.name}")
                    converted = traversal.add_initializer(graph, name, downcast(tensor, float_format))
                    _redirect_consumers(consumers.pop(requirement), converted)

    def _convert_cast(self, cast: ir.Node, graph: ir.Graph, consumers: _Consumers) -> None:
        """Bypass an existing Cast whose input is fp16, or retarget one that has only fp16 consumers."""
        source, value = cast.inputs[0], cast.outputs[0]
        if source is not None and source.dtype == self._dtype:
            for requirement in (_Requirement.FP16, _Requirement.MASK):
                if requirement in consumers and not consumers[requirement].is_output:
                    _redirect_consumers(consumers.pop(requirement), source)
                    if not value.uses() and not value.is_graph_output():
                        graph.remove(cast, safe=True)
                        return
        if consumers.keys() == {_Requirement.FP16}:
            cast.attributes["to"] = ir.AttrInt64("to", int(self._dtype))
            self._set_reduced_type(value)

    def _convert_dequantization(self, node: ir.Node, graph: ir.Graph, consumers: _Consumers) -> None:
        """Give the fp16 consumers of a quantized weight a DequantizeLinear to fp16. A Cast would prevent its fusion."""
        data, scales, value = node.inputs[0], traversal.get_required_input(node, 1), node.outputs[0]
        tensor, group = traversal.get_constant(scales), consumers.get(_Requirement.FP16)
        opset = self._model.opset_imports[""]
        if group is None or group.is_output or tensor is None or opset < _FP16_DEQUANTIZATION_OPSET:
            return
        if tensor.dtype != _FP32 or not is_in_range(tensor, self._format):
            return
        if scales not in self._reduced_scales:
            name = self._names.create_unique_name(f"{scales.name}_{self._format.name}")
            converted = downcast_tensor(tensor, self._format)
            self._reduced_scales[scales] = traversal.add_initializer(self._model.graph, name, converted)
        builder = NodeBuilder(self._names, opset, node.name)
        attributes = {name: each for name, each in node.attributes.items() if name != "output_dtype"}
        result = builder.add_op(node.op_type, data, self._reduced_scales[scales], *node.inputs[2:], **attributes)
        result.dtype, result.shape = self._dtype, value.shape
        builder.insert_nodes(node)
        _redirect_consumers(consumers.pop(_Requirement.FP16), result)
        if not value.uses() and not value.is_graph_output():
            graph.remove(node, safe=True)
            traversal.remove_if_unused(scales)

    def _insert_cast(self, value: ir.Value, graph: ir.Graph, consumers: _Consumers, *served: _Requirement) -> None:
        """Insert one Cast of `value` to the other type, for all `consumers` with one of the requirements `served`."""
        groups = [consumers[requirement] for requirement in served if requirement in consumers]
        if not groups:
            return
        name, is_upcast = value.name, value.dtype == self._dtype
        old_suffix, new_suffix = (self._format.name, "fp32") if is_upcast else ("fp32", self._format.name)
        builder = NodeBuilder(self._names, self._model.opset_imports[""], name)
        source = self._add_mask_clip(builder, value, graph) if _Requirement.MASK in served else value
        dtype = _FP32 if is_upcast else self._dtype
        result = _add_named_op(builder, "Cast", [source], f"{name}_{new_suffix}", dtype, to=int(dtype))
        self._cast_count += 1
        if any(group.is_output for group in groups):  # The graph output keeps its name.
            value.name = self._names.create_unique_name(f"{name}_{old_suffix}")
            result.name, result.doc_string = name, value.doc_string
            self._new_outputs[value] = result
        if (producer := value.producer()) is not None:
            builder.insert_nodes(producer)
        elif len(graph):
            graph.insert_before(graph[0], builder.nodes)
        else:
            graph.extend(builder.nodes)
        for group in groups:
            _redirect_consumers(group, result)

    def _add_mask_clip(self, builder: NodeBuilder, value: ir.Value, graph: ir.Graph) -> ir.Value:
        name, limit = f"{value.name}_limited", self._format.mask_limit
        if builder.opset < 11:
            return _add_named_op(builder, "Clip", [value], name, _FP32, min=-limit, max=limit)
        tensors = {f"{name}_min": np.array(-limit, np.float32), f"{name}_max": np.array(limit, np.float32)}
        bounds = [
            traversal.add_initializer(graph, self._names.create_unique_name(key), ir.Tensor(array))
            for key, array in tensors.items()
        ]
        return _add_named_op(builder, "Clip", [value, *bounds], name, _FP32)

    def _set_reduced_type(self, value: ir.Value, tensor: ir.TensorProtocol | None = None) -> None:
        value.type = ir.TensorType(self._dtype)
        if tensor is None:
            return
        if (constant := value.producer()) is None:
            value.const_value = tensor
        else:
            constant.attributes.clear()
            constant.attributes["value"] = ir.AttrTensor("value", tensor)


def _add_named_op(
    builder: NodeBuilder, op_type: str, inputs: list[ir.Value], name: str, dtype: ir.DataType, **attributes: float
) -> ir.Value:
    """Add an elementwise node whose output is called `name`, and has the type `dtype`."""
    output = builder.add_op(op_type, *inputs, name=builder.names.create_unique_name(f"{name}_{op_type}"), **attributes)
    output.name, output.dtype, output.shape = builder.names.create_unique_name(name), dtype, inputs[0].shape
    return output


def _is_downcast(node: ir.Node, dtype: ir.DataType) -> bool:
    return traversal.is_op(node, "Cast") and is_fp32(node.inputs[0]) and node.outputs[0].dtype == dtype


def _redirect_consumers(consumers: _ConsumerGroup, value: ir.Value) -> None:
    for node, index in consumers.uses:
        node.replace_input_with(index, value)
