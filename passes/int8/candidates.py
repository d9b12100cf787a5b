"""Build the candidate model for each set of node groups that the search restores to fp32."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import override

import onnx_ir as ir

from ..precision.trials import ExcludedGroups, NodeGroup
from .dynamic import write_dynamic_layers
from .layers import QuantizableLayer
from .parameter_estimation import Int8ParameterEstimator
from .profitability import CONVERSION_MACS_PER_ELEMENT, LayerProfile
from .recurrent import QuantizedLstm, write_lstm_nodes
from .regions import StaticRegion
from .rewriter import Int8Rewriter
from .schemes import QuantizationScheme
from .static import write_static_layers
from .tied_weights import group_by_weight, list_tied_uses
from .weight_only import WeightOnlyTensor, write_weight_only_tensors
from .whole_graph import group_region_nodes

_MACS_PER_BYTE = 2
"""The approximate number of MACs that a CPU executes in the time that it loads one byte of weights."""
_MEMORY_BOUND_COST_FRACTION = 0.2
_MIN_EFFICIENT_CHANNELS = 16
"""With fewer input channels, im2col dominates an int8 convolution and its speedup is smaller."""


class Int8CandidateBuilder:
    profile: LayerProfile | None = None
    """If it is set, excluding a group also excludes the layers that are no longer faster in int8 without it."""

    def __init__(
        self,
        model: ir.Model,
        estimator: Int8ParameterEstimator,
        weight_only: Sequence[WeightOnlyTensor],
        scheme: QuantizationScheme,
    ) -> None:
        self._model, self._estimator, self._weight_only_tensors, self._scheme = model, estimator, weight_only, scheme
        self._groups = {group[0].name: group for group in group_by_weight(estimator.layers).values()}
        """The layers of each node group. Layers that share a weight are restored together."""
        self._tied_tensors = {
            name: _create_tied_tensor(estimator, group[0], uses)
            for name, group in self._groups.items()
            if (uses := list_tied_uses(group))
        }

    def get_quantized_layers(self, excluded_groups: ExcludedGroups) -> list[QuantizableLayer]:
        excluded = {layer for name in excluded_groups for layer in self._groups.get(name, ())}
        layers = [layer for layer in self._estimator.layers if layer not in excluded]
        if self.profile is None or not excluded:
            return layers
        faster_names = self.profile.select_faster_layers({layer.name for layer in layers})
        remaining = [
            each for each in layers if each.name in faster_names or not each.is_static or each.has_shared_weight
        ]
        return remaining or layers  # The pass is reverted if these are slower, which is better than a failure.

    def get_lstm_layers(self, excluded_groups: ExcludedGroups) -> list[QuantizedLstm]:
        return [lstm for lstm in self._estimator.lstm_layers if lstm.name not in excluded_groups]

    def get_weight_only_tensors(self, excluded_groups: ExcludedGroups) -> list[WeightOnlyTensor]:
        by_group = {weight_only.name: weight_only for weight_only in self._weight_only_tensors} | self._tied_tensors
        return [weight_only for name, weight_only in by_group.items() if name not in excluded_groups]

    def find_region(self, excluded_groups: ExcludedGroups) -> StaticRegion:
        return self._estimator.find_static_region(set(self.get_quantized_layers(excluded_groups)))

    def create_node_groups(self, macs: Mapping[str, int], *, by_size: bool) -> list[NodeGroup]:
        """Return the groups to search. Costs are counted, never timed, so that the search is deterministic."""
        errors = self._estimator.estimated_errors
        median_error = statistics.median(errors.values()) if errors else 1.0
        node_groups = [
            NodeGroup(weight_only.name, max(median_error, 1e-12), weight_only.quantized_weight.size)
            for weight_only in self._weight_only_tensors
        ]
        for lstm in self._estimator.lstm_layers:
            size = sum(tensor.size for tensor in lstm.weights)
            node_groups.append(NodeGroup(lstm.name, max(median_error, 1e-12), size if by_size else macs[lstm.name]))
        for name, group in self._groups.items():
            time_saved = sum(_estimate_restore_cost(layer, macs[layer.name]) for layer in group)
            error = max(sum(errors.get(layer, median_error) for layer in group), 1e-12)
            node_groups.append(NodeGroup(name, error, group[0].weight_tensor.size if by_size else time_saved))
        return node_groups

    def build_model(self, excluded_groups: ExcludedGroups) -> ir.Model:
        estimator, layers = self._estimator, self.get_quantized_layers(excluded_groups)
        rewriter = Int8Rewriter(self._model.clone())
        static = {layer: estimator.static_weights[layer] for layer in layers if layer.is_static}
        dynamic = {layer: estimator.dynamic_weights[layer] for layer in layers if not layer.is_static}
        region = self.find_region(excluded_groups)
        write_static_layers(rewriter, region, static, estimator.activation_parameters, self._scheme)
        write_dynamic_layers(rewriter, dynamic)
        write_lstm_nodes(rewriter, self.get_lstm_layers(excluded_groups))
        write_weight_only_tensors(rewriter, self.get_weight_only_tensors(excluded_groups))
        rewriter.remove_unused_initializers()
        return rewriter.model


class WholeGraphCandidateBuilder(Int8CandidateBuilder):
    """Its groups cover every quantized node. Those in `wide_groups` have 16-bit results."""

    def __init__(
        self,
        model: ir.Model,
        estimator: Int8ParameterEstimator,
        weight_only: Sequence[WeightOnlyTensor],
        scheme: QuantizationScheme,
    ) -> None:
        super().__init__(model, estimator, weight_only, scheme)
        self._region = super().find_region(frozenset())
        layer_groups = {layer.node: name for name, group in self._groups.items() for layer in group}
        self._group_names = group_region_nodes(self._region, layer_groups)
        self.wide_groups: ExcludedGroups = frozenset(self._group_names.values())

    @override
    def find_region(self, excluded_groups: ExcludedGroups) -> StaticRegion:
        region, names = self._region, self._group_names
        operands = {node: indices for node, indices in region.operands.items() if names[node] not in excluded_groups}
        wide_nodes = {node for node in operands if not self.wide_groups.isdisjoint(self._list_source_groups(node))}
        return StaticRegion(
            operands, {value: node for value, node in region.results.items() if node in operands}, wide_nodes
        )

    @override
    def create_node_groups(self, macs: Mapping[str, int], *, by_size: bool) -> list[NodeGroup]:
        """Add the groups without weights, each at a fraction of the mean cost, and with a lower prior error."""
        groups = {group.name: group for group in super().create_node_groups(macs, by_size=by_size)}
        cost = _MEMORY_BOUND_COST_FRACTION * statistics.mean([group.cost for group in groups.values()] or [1])
        error = _MEMORY_BOUND_COST_FRACTION * statistics.median(
            [group.error_weight for group in groups.values()] or [1]
        )
        ordered = {name: groups.get(name) or NodeGroup(name, error, cost) for name in self._group_names.values()}
        return list((ordered | groups).values())

    def create_width_groups(self, macs: Mapping[str, int]) -> list[NodeGroup]:
        """Return the groups that may be raised to 16 bits. Raising one also widens the nodes that read its results."""
        costs: Counter[str] = Counter()
        base_cost = 1 + int(_MEMORY_BOUND_COST_FRACTION * statistics.mean([*macs.values()] or [0]))
        for node in self._group_names:
            costs.update(dict.fromkeys(self._list_source_groups(node), macs.get(node.name or "", 0)))
        rounding_counts = Counter(self._group_names.values())
        return [NodeGroup(name, count, base_cost + costs[name]) for name, count in rounding_counts.items()]

    def build_model_with_widths(self, wide_groups: ExcludedGroups) -> ir.Model:
        """Set `wide_groups`, and return the model in which no group is restored to fp32."""
        self.wide_groups = wide_groups
        return self.build_model(frozenset())

    def _list_source_groups(self, node: ir.Node) -> list[str]:
        """Return the groups of `node` and of the producers of its operands."""
        producers = filter(None, map(self._region.results.get, self._region.get_operand_values(node)))
        return [self._group_names[member] for member in (node, *producers)]


def _create_tied_tensor(
    estimator: Int8ParameterEstimator, layer: QuantizableLayer, uses: Sequence[tuple[ir.Node, int]]
) -> WeightOnlyTensor:
    """Return the int8 weight of `layer` as a weight-only tensor for its other `uses`."""
    constants = estimator.dynamic_weights.get(layer) or next(iter(estimator.static_weights[layer].values()))
    scales = constants.scales.numpy()
    if scales.ndim:
        scales = scales.reshape(-1, *[1] * (len(layer.weight_tensor.shape) - layer.stored_axis - 1))
    return WeightOnlyTensor(uses, constants.quantized_weight, ir.Tensor(scales), layer.kernel_axis != layer.stored_axis)


def _estimate_restore_cost(layer: QuantizableLayer, macs: int) -> float:
    """Return the time, in MACs, that restoring `layer` to fp32 adds."""
    if layer.is_depthwise:  # Its kernel gains nothing, but its input and result are the widest tensors to convert.
        return 2 * CONVERSION_MACS_PER_ELEMENT * macs / layer.canonical_shape[2]
    efficiency = min(layer.channel_count / _MIN_EFFICIENT_CHANNELS, 1) if layer.is_convolution else 1
    return macs * efficiency + _MACS_PER_BYTE * layer.weight_tensor.nbytes
