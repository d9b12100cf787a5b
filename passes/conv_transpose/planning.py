"""Select a decomposition for each ConvTranspose from the target's support rules, and apply the selection."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ..capabilities import TargetCapabilities
from ..graph import traversal
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from . import decompositions
from .decompositions import Variant
from .geometry import ConvTransposeLayer, parse_layer
from .replacement_builder import ReplacementBuilder, WeightCache

DECOMPOSITIONS = ("explicit", "subpixel", "zero_insertion")


@dataclass(frozen=True)
class Candidate:
    """A variant, evaluated for one node."""

    variant: Variant
    op_types: tuple[str, ...]
    unsupported_reasons: tuple[str, ...]
    """Why the target does not support some of the new nodes."""
    mac_ratio: float
    """The MAC count of the new convolution, relative to that of the ConvTranspose."""


@dataclass(frozen=True)
class Decision:
    reason: str
    candidate: Candidate | None = None
    """None leaves the node unchanged."""
    code: str = ""

    def append_reason(self, text: str) -> Decision:
        return replace(self, reason=f"{self.reason}; {text}")


DecompositionPlan = Mapping[str, Decision]
"""Decisions by node name."""


def find_conv_transposes(graph: ir.Graph) -> dict[str, ir.Node]:
    return {node.name or "": node for node in traversal.iter_nodes(graph) if traversal.is_op(node, "ConvTranspose")}


class DecompositionPlanner:
    """Builds candidates for the nodes of an annotated model, without modifying it."""

    def __init__(self, model: ir.Model, target: TargetCapabilities) -> None:
        self._opset = model.opset_imports[""]
        self._target = target
        self._names = traversal.NameGenerator(model)

    def select_decomposition(self, node: ir.Node, mode: str) -> Decision:
        try:
            layer = parse_layer(node)
            return self._select_for_compatibility(layer) if mode == "auto" else self._force_decomposition(layer, mode)
        except MatchFailure as cause:
            return Decision(str(cause), code="not_rewritable")

    def find_supported_candidate(self, node: ir.Node, decomposition: str) -> Candidate | None:
        """Return the first variant of `decomposition` that the target fully supports."""
        try:
            best = self._find_best_candidate(parse_layer(node), [decomposition])
        except MatchFailure:
            return None
        return None if best.unsupported_reasons else best

    def _select_for_compatibility(self, layer: ConvTransposeLayer) -> Decision:
        unsupported = "; ".join(self._get_unsupported_reasons([layer.node]))
        if not unsupported:
            return Decision(f"{self._target.name} supports it", code="supported")
        best = self._find_best_candidate(layer, DECOMPOSITIONS)
        if best.unsupported_reasons:
            reason = f"{unsupported}. Every decomposition also has an unsupported node; in the closest, "
            return Decision(reason + "; ".join(best.unsupported_reasons), code="no_supported_decomposition")
        return Decision(unsupported, best, "unsupported")

    def _force_decomposition(self, layer: ConvTransposeLayer, decomposition: str) -> Decision:
        best = self._find_best_candidate(layer, [decomposition])
        is_explicit = decomposition == "explicit" and layer.has_uniform_pads
        if is_explicit and (best.unsupported_reasons or not self._get_unsupported_reasons([layer.node])):
            return Decision("its pads are already explicit and uniform", code="already_explicit")
        caveat = f", although {'; '.join(best.unsupported_reasons)}" if best.unsupported_reasons else ""
        return Decision(f"`mode` is {decomposition}{caveat}", best, "forced")

    def _find_best_candidate(self, layer: ConvTransposeLayer, requested: Sequence[str]) -> Candidate:
        """Return the first supported candidate, or else the one with the fewest unsupported reasons."""
        unsupported = []
        for candidate in self._iter_candidates(layer, requested):
            if not candidate.unsupported_reasons:
                return candidate
            unsupported.append(candidate)
        return min(unsupported, key=lambda candidate: len(candidate.unsupported_reasons))

    def _iter_candidates(self, layer: ConvTransposeLayer, requested: Sequence[str]) -> Iterator[Candidate]:
        """Raises `MatchFailure` if no variant can be built."""
        variants = [variant for name in requested for variant in decompositions.list_variants(name, layer)]
        failures = []
        for variant in variants:
            with ReplacementBuilder(self._names, self._opset, layer, {}) as builder:
                try:
                    variant.build_nodes(builder, layer)
                except MatchFailure as failure:
                    failures.append(failure)
                    continue
                # A weight's DequantizeLinear replaces an existing one, so it does not affect support.
                nodes = [node for node in builder.nodes if node.op_type != "DequantizeLinear"]
                op_types, reasons = tuple(node.op_type for node in nodes), self._get_unsupported_reasons(nodes)
                candidate = Candidate(variant, op_types, reasons, _compute_mac_ratio(variant, layer, nodes))
            yield candidate
        if len(failures) == len(variants):
            raise failures[0]

    def _get_unsupported_reasons(self, nodes: Sequence[ir.Node]) -> tuple[str, ...]:
        entries = [entry for node in nodes for entry in self._target.find_unsupported_reasons(node)]
        hints = {"fix_shapes": " (run `fix_shapes` first)"}
        return tuple(dict.fromkeys(entry.reason + hints.get(entry.fixed_by or "", "") for entry in entries))


def _compute_mac_ratio(variant: Variant, layer: ConvTransposeLayer, nodes: Sequence[ir.Node]) -> float:
    """Each weight element costs one MAC per input position, and zero insertion multiplies the positions."""
    convolution = next(node for node in nodes if traversal.is_op(node, "Conv", "ConvTranspose"))
    weight_size = math.prod(size or 1 for size in traversal.get_static_sizes(convolution.inputs[1]) or ())
    position_ratio = math.prod(axis.stride for axis in layer.axes) if variant.decomposition == "zero_insertion" else 1
    return position_ratio * weight_size / math.prod(layer.weight_shape)


def apply_plan(plan: DecompositionPlan, model: ir.Model) -> None:
    """Rewrite the model that the plan was made for, or a clone of it."""
    rewriter = Rewriter(model)
    weight_cache: WeightCache = {}
    for name, node in find_conv_transposes(model.graph).items():
        if (candidate := plan[name].candidate) is not None:
            layer = parse_layer(node)
            builder = ReplacementBuilder(rewriter.names, model.opset_imports[""], layer, weight_cache)
            rewriter.replace_subgraph(builder, {node.outputs[0]: candidate.variant.build_nodes(builder, layer)})
    rewriter.remove_unused_initializers()
