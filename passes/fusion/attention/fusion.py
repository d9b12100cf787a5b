"""The attention kind of fusion, and the listing of a model's attention blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from ...capabilities import TargetCapabilities
from ...graph import inlining, traversal
from ...graph.failure import MatchFailure
from .. import Fuse
from ..analysis import create_rewriter
from ..kind import FusionContext, FusionDeclined, define_kind
from .lowering import is_canonical, lower_attention, plan_lowering
from .match import AttentionMatch, is_attention_softmax, match_attention
from .sizes import SizeIndex


@dataclass(frozen=True)
class AttentionBlock:
    """One attention block of a model."""

    node: str
    """The name of its fused node or of its Softmax."""
    is_fused: bool
    description: str
    reason: str = ""
    """Why `fuse` would leave an unfused block. Empty if it would fuse it."""
    code: str = ""


@define_kind("attention", "Softmax")
def fuse_attention(context: FusionContext, softmax: ir.Node) -> bool:
    if not is_attention_softmax(softmax):
        return False
    with _report_failures():
        match = match_attention(context.rewriter.analysis, softmax)
        plan = plan_lowering(context, match)
        if plan.form == "canonical" and is_canonical(match):
            raise FusionDeclined(t"{context.target.name}'s compiler fuses it as it is", "fused_by_compiler")
        sizes, inner_values = context.rewriter.get_cached_analysis(SizeIndex), _list_inner_values(match)
        if plan.cache:  # A mask that reads the shape of the updated cache would otherwise form a cycle.
            sizes.detach_shape_nodes(inner_values, softmax)
        try:
            lower_attention(context, match, plan)
        except MatchFailure:
            if not plan.cache:
                raise
            # An input of the block depends on the updated cache, so the Concat nodes stay.
            lower_attention(context, match, plan_lowering(context, match, fuses_cache=False))
        sizes.detach_shape_nodes(inner_values, softmax)
    return True


def list_attention_blocks(model: ir.Model, target: TargetCapabilities) -> list[AttentionBlock]:
    """Return the fused and the unfused attention blocks of `model`, which is not modified."""
    if not any(
        node.op_type == "Softmax" or node.op_type.endswith("Attention")
        for graph in traversal.get_root_graphs(model)
        for node in traversal.iter_nodes(graph)
    ):
        return []
    model = inlining.create_inlined_copy(model)
    context, blocks = FusionContext(create_rewriter(model, target), target, Fuse()), []
    for node in list(traversal.iter_nodes(model.graph)):
        if node.op_type.endswith("Attention"):
            blocks.append(AttentionBlock(node.name or "", True, node.op_type))
        elif is_attention_softmax(node):
            description, reason, code = "Softmax", "", ""
            try:
                with _report_failures():
                    description = match_attention(context.rewriter.analysis, node).describe_heads()
                fuse_attention.apply(context, node)
            except FusionDeclined as decline:
                reason, code = str(decline), decline.code
            blocks.append(AttentionBlock(node.name or "", False, description, reason, code))
    return blocks


@contextmanager
def _report_failures() -> Iterator[None]:
    """Turn any failure into a decline, because an attention block must not stay unfused silently."""
    try:
        yield
    except FusionDeclined:
        raise
    except MatchFailure as failure:
        raise FusionDeclined(str(failure), "unsupported_layout") from failure


def _list_inner_values(match: AttentionMatch) -> list[ir.Value]:
    """Return the values of the block that a rewrite may remove."""
    sources = (*match.query[:-1], *match.key, *match.value, *match.output)
    nodes = (*match.scores.nodes, match.softmax, *match.weights.nodes)
    values = [source.view.value for source in sources] + [node.outputs[0] for node in nodes]
    return [value for value in values if value.producer() is not None]
