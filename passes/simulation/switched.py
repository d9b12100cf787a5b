"""Simulate every precision assignment of a model in one graph, whose rounding points a boolean input switches.

Each point is an `If`, so a disabled one costs a copy, and the accumulation terms in its branch are not computed.
Weights stay outside the branches, and exist once.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import lazy_tensors, traversal
from ..graph.probe_builder import ProbeBuilder
from .float_format import FloatFormat
from .fused import simulate_kernel
from .rounding import is_exact_in_fp16, simulate_rounding

_FLOAT = ir.DataType.FLOAT
_DITHER_STEP = 0.0137
"""The relative shift of the fp16 grid between draws: many ULPs, and little of the range."""


class Fp16Signature(Protocol):
    """The indices of a node's inputs and outputs that become fp16 with it."""

    @property
    def inputs(self) -> Sequence[int]: ...

    @property
    def outputs(self) -> Sequence[int]: ...


@dataclass(frozen=True)
class _SwitchCondition:
    """A rounding point is enabled if one of the nodes `any_of` is in fp16, and the node `unless` is not."""

    any_of: frozenset[str | None]
    unless: str | None = None


@dataclass(frozen=True)
class SwitchedModel:
    """A simulated model with two additional inputs, which `create_switches` fills."""

    model: ir.Model
    switches_name: str
    dither_name: str
    conditions: Sequence[_SwitchCondition]

    def create_switches(self, fp16_nodes: Collection[str], dither_index: int = 0) -> dict[str, lazy_tensors.Array]:
        """Return the feed with which the nodes named in `fp16_nodes` compute in fp16.

        `dither_index` 0 rounds exactly as fp16. Any other scales the grid, which gives new errors of the same size.
        """
        enabled = [not each.any_of.isdisjoint(fp16_nodes) and each.unless not in fp16_nodes for each in self.conditions]
        return {
            self.switches_name: np.array(enabled, np.bool_),
            self.dither_name: np.array(1 - dither_index * _DITHER_STEP, np.float32),
        }


@dataclass(frozen=True)
class SwitchableNodes:
    """The fp32 nodes that can be switched to fp16, by name."""

    signatures: Mapping[str, Fp16Signature]
    mask_inputs: Collection[tuple[str, int]]
    """The inputs, by node name and index, that are clamped to the mask limit before they are rounded."""
    bounded_products: Collection[str]
    """The products whose partial sums cannot overflow on the data, and need no overflow check."""


def simulate_switched(
    model: ir.Model, target: TargetCapabilities, switchable: SwitchableNodes, float_format: FloatFormat
) -> SwitchedModel:
    """As `simulate_rounding`, with a switch for each rounding point of the `switchable` nodes."""
    model = simulate_rounding(model, target)
    accumulates = target.accumulates_fp16 and float_format.is_accumulator_type
    return _SwitchInserter(model, switchable, float_format, accumulates=accumulates).insert_switches()


class _SwitchInserter:
    def __init__(
        self, model: ir.Model, switchable: SwitchableNodes, float_format: FloatFormat, *, accumulates: bool
    ) -> None:
        self._model, self._switchable, self._format, self._accumulates = model, switchable, float_format, accumulates
        signatures, nodes = switchable.signatures, traversal.iter_nodes(model.graph)
        self._nodes = {node: signatures[name] for node in nodes if (name := node.name or "") in signatures}
        self._names = traversal.NameGenerator(model)
        self._opset = model.opset_imports[""]
        self._input = ir.val(self._names.create_unique_name("burnish_switches"), ir.DataType.BOOL)
        self._dither = ir.val(self._names.create_unique_name("burnish_dither"), _FLOAT, [])
        self._switches: dict[_SwitchCondition, ir.Value] = {}
        self._rounded_by: dict[ir.Value, str | None] = {}
        """For a value that is rounded whenever some node is in fp16, the name of that node."""
        self._already_rounded: set[ir.Value] = set()
        """Values that need no rounding point: fp16 weights, and those whose producer's point serves their consumer."""
        self._rounded_constants: dict[ir.Value | None, lazy_tensors.Array] = {}
        """For the output of a small constant's rounding point, the constant that it yields when enabled."""

    def insert_switches(self) -> SwitchedModel:
        for node, signature in self._nodes.items():
            for index in signature.inputs:
                self._fold_weight_upcast(traversal.get_required_input(node, index))
                self._round_input(node, index)
            for index in signature.outputs:
                self._round_output(node, node.outputs[index])
        graph = self._model.graph
        self._input.shape = ir.Shape([len(self._switches)])
        graph.inputs.extend([self._input, self._dither])
        if self._switches:
            attributes = {"num_outputs": len(self._switches)} if self._opset >= 18 else {}
            outputs = list(self._switches.values())
            graph.insert_before(graph[0], ir.node("Split", [self._input], attributes, outputs=outputs))
        return SwitchedModel(self._model, self._input.name or "", self._dither.name or "", list(self._switches))

    def _fold_weight_upcast(self, value: ir.Value) -> None:
        """Replace the Cast of an fp16 weight by the fp32 tensor of `simulate_rounding`, whose statistics are cached."""
        if (cast := value.producer()) is None or cast.graph is None or not traversal.is_op(cast, "Cast"):
            return
        tensor = traversal.get_constant(source := cast.inputs[0])
        if tensor is not None and tensor.dtype == self._format.dtype and not value.is_graph_output():
            name = self._names.create_unique_name(f"{value.name}/burnish/fp32")
            fp32_weight = traversal.add_initializer(cast.graph, name, lazy_tensors.cast_tensor(tensor, _FLOAT))
            value.replace_all_uses_with(fp32_weight)
            cast.graph.remove(cast, safe=True)
            traversal.remove_if_unused(source)
            self._already_rounded.add(fp32_weight)

    def _round_input(self, node: ir.Node, index: int) -> None:
        value, is_mask = traversal.get_required_input(node, index), (node.name, index) in self._switchable.mask_inputs
        if value in self._already_rounded or (not is_mask and _is_representable(value, self._format.dtype)):
            return
        branch = ProbeBuilder(self._names, self._opset, node.name)
        clamped = branch.add_clip(value, self._format.mask_limit) if is_mask else value
        condition = _SwitchCondition(frozenset({node.name}), unless=self._rounded_by.get(value))
        switch = self._create_switch(condition, branch, clamped, value)
        node.prepend(switch)
        node.replace_input_with(index, switch.outputs[0])
        if not is_mask and (rounded := _round_small_constant(value, self._format.dtype)) is not None:
            self._rounded_constants[switch.outputs[0]] = rounded

    def _round_output(self, node: ir.Node, value: ir.Value) -> None:
        if is_exact_in_fp16(node) or not value.name:
            self._rounded_by[value] = node.name
            return
        uses, branch = list(value.uses()), ProbeBuilder(self._names, self._opset, node.name)
        summed = self._build_kernel(node, branch) if value is node.outputs[0] else value
        has_single_use = len(uses) == 1 and not value.is_graph_output()
        is_shared = summed is value and has_single_use and self._rounds_without_clamp(*uses[0])
        owners = (node, uses[0].node) if is_shared else (node,)
        switch = self._create_switch(_SwitchCondition(frozenset(owner.name for owner in owners)), branch, summed, value)
        node.append(switch)
        result = switch.outputs[0]
        for consumer, index in uses:
            consumer.replace_input_with(index, result)
        if value.graph is not None and value.is_graph_output():
            result.name, value.name = value.name, result.name
            value.graph.outputs[:] = [result if output is value else output for output in value.graph.outputs]
        self._rounded_by[result] = node.name
        if is_shared:
            self._already_rounded.add(result)

    def _build_kernel(self, node: ir.Node, branch: ProbeBuilder) -> ir.Value:
        """Build the kernel's own errors in `branch`. It runs only with `node` in fp16, so its constants are known."""
        switched = {index: value for index, value in enumerate(node.inputs) if value in self._rounded_constants}
        constants = branch.create_subgraph_builder()
        for index, value in switched.items():
            constant = constants.to_value(array := self._rounded_constants[value])
            constant.dtype, constant.shape = _FLOAT, ir.Shape(array.shape)
            node.replace_input_with(index, constant)
        may_overflow = node.name not in self._switchable.bounded_products
        result = simulate_kernel(
            node, branch, self._format.dtype, accumulates=self._accumulates, may_overflow=may_overflow
        )
        for index, value in switched.items():
            node.replace_input_with(index, value)
        branch.nodes[:0] = (constant for constant in constants.nodes if constant.outputs[0].uses())
        return result

    def _rounds_without_clamp(self, node: ir.Node, index: int) -> bool:
        """Whether `node` in fp16 rounds its input `index` without clamping it."""
        is_mask = (node.name, index) in self._switchable.mask_inputs
        return node in self._nodes and index in self._nodes[node].inputs and not is_mask

    def _create_switch(
        self, condition: _SwitchCondition, branch: ProbeBuilder, enabled: ir.Value, disabled: ir.Value
    ) -> ir.Node:
        """Return an `If` that yields `enabled` (computed in `branch`) rounded to fp16, or else `disabled` as it is."""
        if condition not in self._switches:
            self._switches[condition] = ir.Value(name=self._names.create_unique_name("burnish_switch"))
        reduced = branch.add_cast(branch.add_op("Mul", enabled, self._dither), self._format.dtype)
        rounded = branch.add_op("Div", branch.add_cast(reduced, _FLOAT), self._dither)
        bypass = branch.create_subgraph_builder()
        switch = branch.create_subgraph_builder().add_node(
            "If",
            self._switches[condition],
            then_branch=branch.build_subgraph([], [rounded]),
            else_branch=bypass.build_subgraph([], [bypass.add_op("Identity", disabled)]),
        )
        switch.outputs[0].dtype, switch.outputs[0].shape = _FLOAT, disabled.shape
        return switch


def _is_representable(value: ir.Value, dtype: ir.DataType) -> bool:
    """Whether rounding is known to leave `value` unchanged: it is upcast from fp16, or is a small exact constant."""
    if (producer := value.producer()) is not None and traversal.is_op(producer, "Cast"):
        return traversal.get_required_input(producer, 0).dtype == dtype
    rounded, tensor = _round_small_constant(value, dtype), traversal.get_constant(value)
    return rounded is not None and tensor is not None and np.array_equal(rounded, tensor.numpy())


def _round_small_constant(value: ir.Value, dtype: ir.DataType) -> lazy_tensors.Array | None:
    if (tensor := traversal.get_constant(value)) is None or lazy_tensors.is_large(tensor):
        return None
    with np.errstate(over="ignore"):
        return tensor.numpy().astype(dtype.numpy()).astype(np.float32)
