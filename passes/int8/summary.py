"""Build the `Outcome` of the int8 pass: its summary, counts, findings and notes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from ..base import Finding, Outcome, format_percent
from ..context import Context
from ..graph import traversal
from ..precision.operators import COMPUTE_BOUND_OPS, get_known_op_type, get_node_name
from ..precision.search import BatchSplit, GroupSelection
from ..precision.trials import ExcludedGroups
from .candidates import Int8CandidateBuilder, WholeGraphCandidateBuilder
from .parameter_estimation import Int8ParameterEstimator
from .reasons import AnySkipReason, Int8SkipReason

_INTEGER_OP_PREFIXES = ("ConvInteger", "DynamicQuantize", "MatMulInteger", "QAttention", "QGemm", "QLinear")


def is_quantized(model: ir.Model) -> bool:
    """Return whether any layer is already int8. The fp32 layers of such a model were excluded deliberately."""
    for node in traversal.iter_nodes(model.graph):
        weight = traversal.get_optional_input(node, 1) if get_known_op_type(node) in COMPUTE_BOUND_OPS else None
        has_quantized_weight = weight is not None and get_known_op_type(weight.producer()) == "DequantizeLinear"
        if has_quantized_weight or node.op_type.startswith(_INTEGER_OP_PREFIXES):
            return True
    return False


class Int8Summary:
    def __init__(
        self,
        model: ir.Model,
        estimator: Int8ParameterEstimator,
        candidates: Int8CandidateBuilder,
        excluded_groups: ExcludedGroups,
        reasons: Mapping[ir.Node, AnySkipReason],
        macs: Mapping[str, int],
    ) -> None:
        self._estimator, self._mac_counts = estimator, macs
        self._layers = candidates.get_quantized_layers(excluded_groups)
        self._lstm_nodes = {lstm.node for lstm in candidates.get_lstm_layers(excluded_groups)}
        self._weight_only_tensors = candidates.get_weight_only_tensors(excluded_groups)
        self._model, self._region = candidates.build_model(excluded_groups), candidates.find_region(excluded_groups)
        excluded_nodes = [layer.node for layer in set(estimator.layers).difference(self._layers)]
        excluded_nodes += [lstm.node for lstm in estimator.lstm_layers if lstm.node not in self._lstm_nodes]
        if isinstance(candidates, WholeGraphCandidateBuilder):
            excluded_nodes += candidates.find_region(frozenset()).operands.keys() - self._region.operands.keys()
        excluded_tensors = set(candidates.get_weight_only_tensors(frozenset())).difference(self._weight_only_tensors)
        excluded_nodes += [node for tensor in excluded_tensors for node, _ in tensor.uses]
        all_reasons = {**reasons, **dict.fromkeys(excluded_nodes, Int8SkipReason.ACCURACY_LIMIT)}
        self._int8_nodes = {*self._region.operands, *self._lstm_nodes, *(layer.node for layer in self._layers)}
        float_nodes = (node for node in traversal.iter_nodes(model.graph) if node not in self._int8_nodes)
        self._reasons = {node: all_reasons[node] for node in float_nodes if node in all_reasons}

    def create_outcome(
        self,
        source: ir.Model,
        context: Context,
        search_result: GroupSelection | None,
        split: BatchSplit,
        notes: Sequence[str],
    ) -> Outcome:
        findings = self._create_findings()
        if not self._int8_nodes and not self._weight_only_tensors:
            explanation = "It has no convolution or matrix product."
            if findings:
                explanation = f"{findings[0].text} First node: {findings[0].nodes[0]!r}."
            failure = f"No layer could be quantized to int8. {explanation}"
            return Outcome(source, changed=False, summary="nothing quantized", findings=findings, failure=failure)
        macs = self._compute_mac_fraction(self._int8_nodes)
        weight_fraction = _compute_int8_weight_fraction(self._model)
        modes = dict.fromkeys("static" if layer.is_static else "dynamic" for layer in self._layers)
        modes |= {"dynamic": None} if self._lstm_nodes else {}
        coverage = f"{format_percent(macs)} of MACs, {format_percent(weight_fraction)} of weights"
        fractions = {"weights_in_int8": weight_fraction, "multiply_adds_in_int8": macs}
        if self._region.wide_nodes:
            fractions["multiply_adds_with_16_bit_activations"] = wide_macs = self._compute_mac_fraction(
                self._region.wide_nodes
            )
            coverage += f", 16-bit activations in {format_percent(wide_macs)} of MACs"
        return Outcome(
            self._model,
            changed=True,
            summary=f"{' and '.join(modes) or 'weight-only'} int8: {coverage}",
            counts=self._compute_counts(search_result),
            shares=fractions,
            findings=findings,
            notes=(*notes, *self._generate_notes(context, search_result, split)),
            unchecked=search_result.unchecked if search_result else (),
            unseen=search_result.split.holdout if search_result else split.holdout,
        )

    def _compute_mac_fraction(self, nodes: Collection[ir.Node]) -> float:
        mac_count = sum(self._mac_counts.get(get_node_name(node), 0) for node in nodes)
        return mac_count / max(sum(self._mac_counts.values()), 1)

    def _compute_counts(self, search_result: GroupSelection | None) -> dict[str, int]:
        static = {layer for layer in self._layers if layer.is_static}
        counts = {
            "static_layers": len(static),
            "dynamic_layers": len(self._layers) - len(static) + len(self._lstm_nodes),
            "other_nodes_in_int8": len(self._region.operands) - len(static),
            "nodes_with_16_bit_activations": len(self._region.wide_nodes),
            "weights_only_stored_in_int8": len(self._weight_only_tensors),
            "layers_in_fp32": len(self._reasons),
            "activations_balanced": self._estimator.scaled_activation_count,
            "trial_models": search_result.trial_count if search_result else 0,
        }
        return {name: count for name, count in counts.items() if count}

    def _create_findings(self) -> tuple[Finding, ...]:
        """Group the fp32 nodes by reason, in descending order of MACs."""
        weight_only_nodes = {node for each in self._weight_only_tensors for node, _ in each.uses}
        groups = defaultdict(list)
        for node, reason in self._reasons.items():
            code = "weight_only" if node in weight_only_nodes else reason.name.lower()
            text = "Their weights are stored in int8." if node in weight_only_nodes else reason.value
            groups[f"In fp32: {text}", code].append(get_node_name(node))
        ranked = sorted(groups.items(), key=lambda group: -sum(self._mac_counts.get(name, 0) for name in group[1]))
        return tuple(Finding(text, tuple(names), code) for (text, code), names in ranked)

    def _generate_notes(
        self, context: Context, search_result: GroupSelection | None, split: BatchSplit
    ) -> Iterator[str]:
        if self._estimator.layers and (context.bench is None or context.bench.has_generated_inputs):
            yield "GPTQ and SmoothQuant, which reduce the error, need calibration data. Give real samples with --data."
        if search_result and not search_result.trial_result.passed:
            yield "The accuracy limits are exceeded even with every layer in fp32, so no layer was restored."
        if search_result:
            yield from search_result.split.describe_changes_since(split)
            yield from search_result.notes
        if self._layers and not context.target.quantization.has_fast_kernels:
            yield f"{context.target.name} has few int8 kernels, so expect a smaller model and not a faster one."
        successors = (successor for layer in self._layers for successor in layer.node.successors())
        if any(traversal.is_op(successor, "BatchNormalization") for successor in successors):
            yield "fp32 BatchNormalization nodes separate the int8 kernels. Put `cleanup` first to fold them."


def _compute_int8_weight_fraction(model: ir.Model) -> float:
    """Return the fraction of weight elements in int8. Vectors, which are scales and biases, are not counted."""
    tensors = [tensor for _, tensor in traversal.iter_initializers(model) if len(tensor.shape) > 1]
    int8_count = sum(tensor.size for tensor in tensors if tensor.dtype in (ir.DataType.INT8, ir.DataType.UINT8))
    others = (tensor for tensor in tensors if tensor.dtype.is_floating_point() or tensor.dtype.bitwidth == 16)
    return int8_count / max(int8_count + sum(tensor.size for tensor in others), 1)
