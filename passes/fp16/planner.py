"""Turn the reasons to stay in fp32 into precision plans, and into the node groups of the search."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ..base import PassError
from ..graph import traversal
from ..precision.constants import compute_abs_max, get_constant_or_default, is_in_range
from ..precision.mac_count import count_macs, get_pool_size, get_reduction_length
from ..precision.node_overrides import NodeOverrides
from ..precision.operators import (
    AVERAGE_POOL_OPS,
    CANCELLATION_PRONE_OPS,
    COMPUTE_BOUND_OPS,
    DATA_MOVEMENT_OPS,
    SHAPE_QUERY_OPS,
    get_known_op_type,
    get_node_name,
    is_compute_bound,
    is_fp32,
    iter_large_weights,
)
from ..precision.reasons import DOC_STRING_MARKER, FP32_WEIGHT_REASONS, PERSISTED_REASONS, Fp32Reason
from ..precision.trials import ExcludedGroups, NodeGroup
from ..simulation.float_format import FloatFormat
from .cast_minimization import find_unprofitable_nodes
from .convert import PrecisionPlan
from .ranges import ActivationRanges, get_fp16_activations
from .static_analysis import StaticAnalysis, find_constant_reason

_MIN_FP16_WEIGHT_ELEMENTS = 4096
"""A memory-bound node's constant is not worth a cast below this size."""
_MIN_CANCELLATION_ABS_MAX = 0.5
_UNVERIFIED_REASONS = (
    Fp32Reason.DYNAMIC_SUM,
    Fp32Reason.EMPTY_TENSOR,
    Fp32Reason.RECURRENT_STATE,
    Fp32Reason.UNEXECUTED,
    Fp32Reason.UNMEASURED_RANGE,
)
_MEMORY_BOUND_COST_FRACTION = 0.2
"""Excluding all memory-bound nodes is assumed to cost as much as excluding this fraction of the MACs."""


@dataclass(frozen=True)
class PrecisionDecision:
    """A plan, with the reason for each node that it leaves in fp32."""

    plan: PrecisionPlan
    reasons: Mapping[ir.Node, Fp32Reason]


class PrecisionPlanner:
    """Combines static reasons, measured ranges and recipe overrides into a plan for each assignment."""

    def __init__(
        self,
        model: ir.Model,
        analysis: StaticAnalysis,
        overrides: NodeOverrides,
        ranges: ActivationRanges | None,
        *,
        convert_graph_io: bool,
    ) -> None:
        self._analysis, self._ranges, self._format = analysis, ranges, analysis.float_format
        self.shapes = ranges.shapes if ranges else {}
        self._forced_nodes = overrides.forced_nodes.intersection(analysis.signatures)
        self._fp32_reasons: dict[ir.Node, Fp32Reason] = {}
        self.overridden_reasons: dict[ir.Node, Fp32Reason] = {}
        """The reason that each forced node would otherwise stay in fp32."""
        for node in analysis.nodes:
            if reason := Fp32Reason.USER_EXCLUDED if node in overrides.excluded_nodes else self._find_fp32_reason(node):
                (self.overridden_reasons if node in self._forced_nodes else self._fp32_reasons)[node] = reason
        self._check_forced_constants()
        decided = self._fp32_reasons.keys() | self._forced_nodes
        self._candidate_nodes = [node for node in analysis.nodes if node not in decided]
        self._group_members = _group_nodes(self._candidate_nodes)
        graph_io = {v: None for v in (*model.graph.inputs, *model.graph.outputs) if convert_graph_io and is_fp32(v)}
        self.fp32_graph_io = [value for value in graph_io if self._needs_fp32(value)]
        """The graph inputs and outputs that stay in fp32 despite `convert_graph_io`."""
        self._fp16_graph_io = frozenset(value.name or "" for value in graph_io.keys() - self.fp32_graph_io)

    def create_decision(
        self,
        excluded: ExcludedGroups = frozenset(),
        fp32_weight_groups: ExcludedGroups = frozenset(),
        exclusion_reason: Fp32Reason = Fp32Reason.ACCURACY_LOSS,
    ) -> PrecisionDecision:
        """Return the plan in which the `excluded` groups compute in fp32, and `fp32_weight_groups` keep weights too."""
        reasons = dict(self._fp32_reasons)
        reasons |= {node: exclusion_reason for name in excluded for node in self._group_members[name]}
        reasons |= {n: Fp32Reason.WEIGHT_ROUNDING_ERROR for n in self._candidate_nodes if n.name in fp32_weight_groups}
        fp16_nodes = {node: signature for node, signature in self._analysis.signatures.items() if node not in reasons}
        unprofitable = find_unprofitable_nodes(fp16_nodes, self._forced_nodes, self._fp16_graph_io)
        reasons |= dict.fromkeys(unprofitable, Fp32Reason.CAST_OVERHEAD)
        roundable = {n for n in reasons if reasons[n] not in FP32_WEIGHT_REASONS and n.name not in fp32_weight_groups}
        roundable |= _find_verified_weight_consumers(reasons, fp32_weight_groups)
        fp16_weight_nodes = _find_fp16_weight_nodes(roundable, fp16_nodes.keys() - reasons.keys(), self._format)
        plan = PrecisionPlan(
            fp16_nodes=frozenset(get_node_name(node) for node in fp16_nodes if node not in reasons),
            fp16_weight_nodes=frozenset(map(get_node_name, fp16_weight_nodes)),
            mask_inputs=frozenset((get_node_name(node), index) for node, index in self._analysis.mask_inputs),
            fp16_graph_io=self._fp16_graph_io,
            node_annotations={
                get_node_name(node): f"{DOC_STRING_MARKER} {fp32_reason.format_text(self._format)}"
                for node, fp32_reason in reasons.items()
                if fp32_reason in PERSISTED_REASONS or node in fp16_weight_nodes
            },
            float_format=self._format,
        )
        return PrecisionDecision(plan, {node: reasons[node] for node in self._analysis.nodes if node in reasons})

    def create_compute_groups(self, *, accumulates: bool) -> list[NodeGroup]:
        """Return a group for each compute-bound node and each run of others. `error_weight` counts its roundings."""
        mac_counts = {name: count_macs(nodes[0], self.shapes) for name, nodes in self._group_members.items()}
        total = sum(mac_counts.values()) or 1
        accumulates &= self._format.is_accumulator_type
        groups = []
        for name, nodes in self._group_members.items():
            if get_known_op_type(nodes[0]) in COMPUTE_BOUND_OPS:
                rounding_count = 3 + (get_reduction_length(nodes[0], self.shapes) / 2 if accumulates else 0)
            else:
                rounding_count = 1 + sum(get_known_op_type(node) not in DATA_MOVEMENT_OPS for node in nodes)
            cost = mac_counts[name] / total + _MEMORY_BOUND_COST_FRACTION / len(mac_counts)
            groups.append(NodeGroup(name, rounding_count, cost))
        return groups

    def create_weight_groups(self) -> list[NodeGroup]:
        """Return a group for each node whose weights are stored in fp16 even with all compute groups excluded."""
        fp16_weight_nodes = self.create_decision(frozenset(self._group_members)).plan.fp16_weight_nodes
        nodes = (node for node in self._analysis.nodes if node.name in fp16_weight_nodes)
        return [
            NodeGroup(get_node_name(node), 1, sum(tensor.nbytes for _, tensor in iter_large_weights(node)))
            for node in nodes
        ]

    def find_bounded_products(self) -> set[str]:
        """Return the names of the products in which, by the measured ranges, no partial sum can overflow."""
        abs_maxima = self._ranges.abs_maxima if self._ranges else {}

        def compute_bound(value: ir.Value | None) -> float:
            if (tensor := traversal.get_constant(value)) is not None:
                return compute_abs_max(tensor)
            return math.inf if value is None else abs_maxima.get(value, math.inf)

        return {
            get_node_name(node)
            for node in self._candidate_nodes
            if traversal.is_op(node, "Conv", "Gemm", "MatMul")
            and (sizes := traversal.get_static_sizes(traversal.get_required_input(node, 1)))
            and all(sizes)
            and math.prod(map(compute_bound, node.inputs[:2])) * get_reduction_length(node, {}) < self._format.largest
        }

    def _find_fp32_reason(self, node: ir.Node) -> Fp32Reason | None:
        op = get_known_op_type(node)
        analysis, ranges = self._analysis, self._ranges
        if node in analysis.fp32_reasons or ranges is None:
            return analysis.fp32_reasons.get(node) or analysis.provisional_reasons.get(node)
        values = get_fp16_activations(node, analysis)
        measured = next(filter(None, map(ranges.find_fp32_reason, values)), None)
        if ranges.exceeds_range(ranges.intermediate_maxima.get(node, 0)):
            measured = Fp32Reason.OVERFLOW
        if op in AVERAGE_POOL_OPS:  # The sum is held in fp16 before it is divided.
            measured = measured or ranges.find_fp32_reason(node.outputs[0], factor=get_pool_size(node))
        if op in CANCELLATION_PRONE_OPS and ranges.abs_maxima.get(node.outputs[0], 1) < _MIN_CANCELLATION_ABS_MAX:
            measured = measured or Fp32Reason.CANCELLATION
        provisional_reason = analysis.provisional_reasons.get(node)
        has_run = any(value in ranges.abs_maxima for value in node.outputs)
        # Generated inputs say little about the range of real ones, but they do show the error of a long sum.
        is_conclusive = has_run and (not ranges.is_synthetic or provisional_reason is Fp32Reason.LONG_ACCUMULATION)
        return measured or (None if is_conclusive else provisional_reason)

    def _check_forced_constants(self) -> None:
        signatures, mask_inputs = self._analysis.signatures, self._analysis.mask_inputs
        for node in self.overridden_reasons:
            if find_constant_reason(node, signatures[node], mask_inputs, self._format) is Fp32Reason.CONSTANT_OVERFLOW:
                raise PassError(
                    f"{self._format.name}: a constant of the node {node.name!r} exceeds {self._format.largest:g} "
                    "and would become infinite. Remove the node from force_nodes, or add it to keep_nodes.",
                    "forced_constant_overflow",
                )

    def _needs_fp32(self, value: ir.Value) -> bool:
        """Whether a graph input or output needs the range or precision of fp32."""
        if self._ranges is not None and self._ranges.find_fp32_reason(value) is not None:
            return not value.uses() or not all(use in self._analysis.mask_inputs for use in value.uses())
        if (tensor := get_constant_or_default(value)) is not None and not is_in_range(tensor, self._format):
            return True
        if self._has_unverified_neighbor(value):
            return True
        if (producer := value.producer()) is not None:
            return self._fp32_reasons.get(producer) in (Fp32Reason.CONSTANT_OVERFLOW, Fp32Reason.EXTREME_SCALE)
        return any(
            self._fp32_reasons.get(node)
            in (Fp32Reason.SHAPE_COMPUTATION, Fp32Reason.POSITION, Fp32Reason.CONSTANT_OVERFLOW)
            or (traversal.is_op(node, "Range", "Resize", "Upsample") and (index > 0 or node.op_type == "Range"))
            for node, index in value.uses()
        )

    def _has_unverified_neighbor(self, value: ir.Value) -> bool:
        """Whether the data says nothing of the range or the accumulated error of an input or output."""
        producer = value.producer()
        bodies = traversal.get_subgraphs(producer) if producer is not None else []
        nodes = (producer, *value.consumers(), *(node for body in bodies for node in traversal.iter_nodes(body)))
        return any(self._fp32_reasons.get(node) in _UNVERIFIED_REASONS for node in nodes if node is not None)


def _find_verified_weight_consumers(
    reasons: Mapping[ir.Node, Fp32Reason], fp32_weight_groups: ExcludedGroups
) -> set[ir.Node]:
    """Return the unexecuted nodes each of whose weights an executed node of the same operator type reads too.

    The branches of a merged decoder share their weights, and the executed branch measures the error of rounding them.
    """

    def is_verified(weight: ir.Value, op_type: str) -> bool:
        consumers = (n for n in weight.consumers() if n.op_type == op_type and n.name not in fp32_weight_groups)
        return any(reasons.get(node) not in FP32_WEIGHT_REASONS for node in consumers)

    unexecuted = (node for node, reason in reasons.items() if reason is Fp32Reason.UNEXECUTED)
    return {n for n in unexecuted if all(is_verified(weight, n.op_type) for weight, _ in iter_large_weights(n))}


def _find_fp16_weight_nodes(
    roundable_nodes: set[ir.Node], fp16_nodes: set[ir.Node], float_format: FloatFormat
) -> set[ir.Node]:
    """Return the `roundable_nodes` that read a weight which fits `float_format` and no consumer needs exact."""
    candidate_weights = {
        value: tensor
        for node in roundable_nodes
        for value, tensor in iter_large_weights(node)
        if is_compute_bound(node) or tensor.size >= _MIN_FP16_WEIGHT_ELEMENTS
    }
    fp16_weight_nodes: set[ir.Node] = set()
    for value, tensor in candidate_weights.items():
        consumers = {node for node in value.consumers() if get_known_op_type(node) not in SHAPE_QUERY_OPS} - fp16_nodes
        if consumers <= roundable_nodes and not value.is_graph_output() and is_in_range(tensor, float_format):
            fp16_weight_nodes |= consumers
    return fp16_weight_nodes


def _group_nodes(nodes: list[ir.Node]) -> dict[str, list[ir.Node]]:
    """Group by the first name: a compute-bound node is alone, and any other joins its latest predecessor."""
    members: dict[str, list[ir.Node]] = defaultdict(list)
    group_keys: dict[ir.Node, tuple[int, str]] = {}
    for index, node in enumerate(nodes):
        predecessors = [each for each in node.predecessors() if each in group_keys]
        latest = max(predecessors, key=group_keys.__getitem__, default=None)
        extends_group = latest is not None and not is_compute_bound(node) and not is_compute_bound(latest)
        group_keys[node] = group_keys[latest] if latest is not None and extends_group else (index, get_node_name(node))
        members[group_keys[node][1]].append(node)
    return dict(members)
