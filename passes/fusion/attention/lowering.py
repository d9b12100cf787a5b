"""Lower an `AttentionMatch` to the form that the target runs fastest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
import onnx_ir as ir

from ...graph.failure import MatchFailure
from ..kind import FusionContext, FusionDeclined
from . import operands
from .bias import BiasBuilder
from .builder import LayoutBuilder
from .layouts import View
from .masks import MaskAnalyzer, MaskSummary
from .match import AttentionMatch
from .operands import CacheUpdate, Source

MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_STANDARD_OPSET = 23


@dataclass(frozen=True)
class LoweringPlan:
    """The operator for one block, and which parts of the block it takes over."""

    form: Literal["multi_head", "standard", "canonical"]
    masks: MaskSummary
    cache: tuple[CacheUpdate, CacheUpdate] | None = None
    is_causal: bool = False
    uses_key_lengths: bool = False
    folds_groups: bool = False
    """The query heads of a group are laid out along the query axis, so that the KV cache is not repeated."""

    @property
    def has_bias(self) -> bool:
        return bool(self.masks.steps) and not self.is_causal and not self.uses_key_lengths


def plan_lowering(context: FusionContext, match: AttentionMatch, *, fuses_cache: bool = True) -> LoweringPlan:
    """Choose how to lower `match`, or raise `FusionDeclined`."""
    analysis, dtype = context.rewriter.analysis, match.dtype
    is_grouped = match.sizes["G"] != 1 and all("G" not in item[-1].view.labels for item in (match.key, match.value))
    finds_padding = context.options.padding == "right" and context.has_operator("attention:key_lengths", dtype)
    masks = context.rewriter.get_cached_analysis(MaskAnalyzer).summarize_masks(match, finds_padding=finds_padding)
    has_standard = context.has_operator("Attention", dtype)
    if context.has_operator("attention:canonical", dtype):
        if match.scores.softcap:
            raise FusionDeclined(t"the form that {context.target.name}'s compiler fuses has no soft cap", "softcap")
        return LoweringPlan("canonical", masks)
    if match.scores.softcap and not (has_standard and analysis.opset >= _STANDARD_OPSET):
        reason = f"only the standard Attention has a soft cap, and {context.target.name} has no kernel for it"
        if has_standard:
            reason = f"only the standard Attention has a soft cap. Put `opset: {_STANDARD_OPSET}` before `fuse`"
        raise FusionDeclined(reason, "softcap")
    prefers_standard = match.scores.softcap or is_grouped or not context.has_operator(MULTI_HEAD, dtype)
    is_standard = has_standard and analysis.opset >= _STANDARD_OPSET and prefers_standard
    if not is_standard:
        context.select_operator(dtype, MULTI_HEAD)

    key_update, value_update = (operands.find_cache_update(analysis, item[-1]) for item in (match.key, match.value))
    cache, new_length = None, match.sizes["T"]
    is_repeated = is_grouped and not is_standard
    folds_groups = is_repeated and key_update is not None and context.has_operator("attention:folded_groups", dtype)
    fuses_cache &= folds_groups or not is_repeated
    if fuses_cache and key_update and value_update and _can_fuse_cache(match, key_update, value_update, is_grouped):
        cache, new_length = (key_update, value_update), key_update.new[0].view.shape[2]
    # With several query rows for each position, the kernel's own causal mask would be misaligned.
    keeps_causal = not masks.is_causal or (new_length == match.sizes["S"] and not folds_groups)
    uses_key_lengths = masks.padding_mask is not None and keeps_causal and not is_standard and not cache
    is_causal = masks.is_causal and keeps_causal and (masks.padding_mask is None or uses_key_lengths)
    form: Literal["standard", "multi_head"] = "standard" if is_standard else "multi_head"
    return LoweringPlan(form, masks, cache, is_causal, uses_key_lengths, folds_groups)


def _can_fuse_cache(match: AttentionMatch, key: CacheUpdate, value: CacheUpdate, is_grouped: bool) -> bool:
    views = (match.key[-1].view, match.value[-1].view)
    return (
        key.present is not value.present
        and key.present.graph is value.present.graph is match.softmax.graph
        and match.sizes["D"] == match.sizes["E"]
        and all(
            view.shape[:2] == (match.sizes["B"], match.get_static_size("H" if is_grouped else "HG")) for view in views
        )
    )


def is_canonical(match: AttentionMatch) -> bool:
    """Return whether the block already is MatMul, scale, Add, Softmax and MatMul, with nothing between them."""
    op_types = [node.op_type for node in match.scores.nodes]
    return (
        op_types in (["MatMul", *scale, *bias] for scale in ([], ["Mul"], ["Div"]) for bias in ([], ["Add"]))
        and not match.weights.nodes
        and match.weights.product.op_type == "MatMul"
        and match.output[0].view.has_layout("B HG S E")
    )


def lower_attention(context: FusionContext, match: AttentionMatch, plan: LoweringPlan) -> None:
    """Replace the block of `match` as `plan` says. Raises `MatchFailure` with the block unchanged."""
    rewriter = context.rewriter
    output = _select_source(match.output, _get_output_layout(plan)).view
    with (
        BiasBuilder(rewriter, match, plan.masks) as shared,
        LayoutBuilder(rewriter, match.softmax, match.sizes) as builder,
    ):
        bias = (
            shared.build_bias(expands=plan.form != "canonical", folds_groups=plan.folds_groups)
            if plan.has_bias
            else None
        )
        lengths = shared.build_key_lengths() if plan.uses_key_lengths else None
        zeroes_rows = plan.has_bias and plan.masks.zeroes_masked_rows
        factor_layout = _get_output_layout(plan)
        if shared.has_per_head_mask() and plan.form != "canonical":
            factor_layout = factor_layout.removesuffix("E") + " E"
        row_factor = shared.build_row_factor(factor_layout) if zeroes_rows else None
        inputs = shared.insert_shared_nodes([bias, lengths, row_factor])
        try:
            result, replacements = _build_attention(builder, match, plan, inputs[0], inputs[1])
            view = builder.create_view(result, _get_output_layout(plan), dict(output.axes))
            if inputs[2] is not None:
                view = builder.convert_layout(view, factor_layout)
                view = replace(view, value=builder.add_op("Mul", view.value, inputs[2]))
            result = builder.convert_view(view, output)
            replacements[output.value] = builder.add_cast(
                result, match.dtype, rewriter.analysis.get_dtype(output.value)
            )
            rewriter.replace_subgraph(builder, replacements)
        except MatchFailure:
            builder.discard_unused_nodes([])
            for value in inputs:
                if (
                    value
                    and (node := value.producer())
                    and rewriter.contains_node(node)
                    and not rewriter.is_live(value)
                ):
                    rewriter.remove_node(node)
            raise


def _get_output_layout(plan: LoweringPlan) -> str:
    return "B HG S E" if plan.form == "canonical" else "B GS HE" if plan.folds_groups else "B S HGE"


def _build_attention(
    builder: LayoutBuilder, match: AttentionMatch, plan: LoweringPlan, bias: ir.Value | None, lengths: ir.Value | None
) -> tuple[ir.Value, dict[ir.Value, ir.Value]]:
    """Return the output in `_get_output_layout`, and the replacements of the cache's Concat nodes."""
    keys, values = (update.new for update in plan.cache) if plan.cache else (match.key, match.value)
    is_grouped = all("G" not in sources[-1].view.labels for sources in (keys, values))
    heads = "H" if plan.folds_groups or (is_grouped and plan.form == "standard") else "HG"
    layouts = [_get_output_layout(plan).replace("E", "D"), f"B T {heads}D", f"B T {heads}E"]
    if plan.form == "canonical":
        layouts[1:] = "B HG D T", "B HG T E"
    elif plan.form == "multi_head" and not plan.cache and match.sizes["D"] == match.sizes["E"]:
        # The kernel also takes keys and values with the heads first, as a cache or an unfused rotation leaves them.
        alternatives = [f"B {heads} T D", f"B {heads} T E"]
        if _count_copies((keys, values), alternatives) < _count_copies((keys, values), layouts[1:]):
            layouts[1:] = alternatives
    sources = [_select_source(*pair) for pair in zip((match.query, keys, values), layouts, strict=True)]
    scale = match.scores.scale * sources[0].scale * sources[1].scale * (match.key[-1].scale if plan.cache else 1)
    views = [builder.build_source(source) for source in sources]
    views[0] = _apply_score_factors(builder, match, views[0])
    views = [builder.convert_layout(view, layout) for view, layout in zip(views, layouts, strict=True)]
    dtypes = [builder.analysis.get_dtype(source.view.value) for source in sources]
    query, key, value = (
        builder.add_cast(item, dtype, match.dtype)
        for item, dtype in zip(_broadcast_batch(builder, views), dtypes, strict=True)
    )
    if plan.form == "canonical":
        query = query if scale == 1 else builder.add_op("Mul", query, builder.create_scalar(scale, match.dtype))
        scores = builder.add_op("MatMul", query, key)
        weights = builder.add_op("Softmax", scores if bias is None else builder.add_op("Add", scores, bias), axis=3)
        return builder.add_op("MatMul", weights, value), {}
    past = [update.past for update in plan.cache or ()]
    common = {"scale": scale, "output_count": 1 + len(past)}
    if plan.form == "standard":
        attributes = {
            "q_num_heads": match.get_static_size("HG"),
            "kv_num_heads": match.get_static_size(heads),
            "is_causal": int(plan.is_causal) or None,
            "softcap": match.scores.softcap or None,
        }
        node = builder.add_node("Attention", query, key, value, bias, *past, **common | attributes)  # type: ignore[arg-type]
    else:
        attributes = {
            "num_heads": match.get_static_size(heads),
            "unidirectional": int(plan.is_causal) or None,
            "mask_filter_value": float(np.finfo(np.float32).min) if plan.is_causal or lengths else None,
        }
        inputs = (query, key, value, None, lengths, bias, *past)
        node = builder.add_node("MultiHeadAttention", *inputs, domain="com.microsoft", **common | attributes)  # type: ignore[arg-type]
    return node.outputs[0], {
        update.present: new for update, new in zip(plan.cache or (), node.outputs[1:], strict=True)
    }


def _estimate_cost(source: Source, layout: str) -> tuple[int, bool, int]:
    """Return the net number of copies from `source` to `layout`, whether it must be reshaped, and its dynamic axes."""
    view, order = source.view, layout.replace(" ", "")
    if "G" in view.labels and "G" not in order:
        return len(order), True, 0
    labels = view.labels.replace("P", "")
    orders = ["".join(label for label in item if label in labels) for item in (labels, "BSTHGDE", order)]
    transpose_count = sum(first != second for first, second in pairwise(orders if source.head_ops else orders[::2]))
    is_repeated = "G" in order and "G" not in view.labels
    dynamic_count = sum(not isinstance(size, int) for size in view.shape)
    return transpose_count + is_repeated - source.saved_copies, not view.has_layout(layout), -dynamic_count


def _select_source(sources: Sequence[Source], layout: str) -> Source:
    """Return the cheapest of `sources`, and among equals the farthest from the block."""
    return min(reversed(sources), key=lambda source: _estimate_cost(source, layout))


def _count_copies(operands: Sequence[Sequence[Source]], layouts: Sequence[str]) -> int:
    pairs = zip(operands, layouts, strict=True)
    return sum(min(_estimate_cost(source, layout)[0] for source in sources) for sources, layout in pairs)


def _apply_score_factors(builder: LayoutBuilder, match: AttentionMatch, query: View) -> View:
    """Apply each factor of the scores that is not a constant scalar, such as a scale for each head, to the query."""
    for index, step in enumerate(match.scores.steps):
        if step.kind in ("multiply", "divide"):
            shape = builder.analysis.get_shape(step.operand)
            is_first = all(other.kind in ("multiply", "divide") for other in match.scores.steps[:index])
            is_aligned = set(shape) <= {1} or step.score_shape[1:-2] == (match.get_static_size("HG"),)
            if not is_first or match.scores.softcap or not is_aligned or shape[-1:] not in ((), (1,)) or len(shape) > 4:
                raise FusionDeclined("the scores are multiplied by a tensor", "unsupported_scores")
            query = builder.convert_layout(query, "B HG S D")
            factor = builder.add_cast(step.operand, builder.analysis.get_dtype(step.operand), match.dtype)
            query = replace(
                query, value=builder.add_op("Mul" if step.kind == "multiply" else "Div", query.value, factor)
            )
    return query


def _broadcast_batch(builder: LayoutBuilder, views: Sequence[View]) -> list[ir.Value]:
    """Return the values of `views`, each expanded by any other batch size among them, as MatMul would broadcast it."""
    values = []
    for view in views:
        value = view.value
        for other in {other.shape[0]: other for other in views if other.shape[0] != view.shape[0]}.values():
            size = builder.add_op("Gather", builder.add_op("Shape", other.value), [0])
            value = builder.add_op("Expand", value, builder.add_op("Concat", size, [1] * (len(view.shape) - 1), axis=0))
        values.append(value)
    return values
