"""Fuse rotary embeddings, which are recognized by what each output channel computes.

For each pair (i, j) of channels, `y[i] = x[i] * cos - x[j] * sin` and `y[j] = x[j] * cos + x[i] * sin`. The pairs are
the two halves of the rotated channels, or neighbors. Any further channels pass through.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.builder import NodeBuilder
from ..graph.dimensions import Shape, require_int
from ..graph.failure import MatchFailure
from ..graph.operators import RESHAPE_OPS
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import ValueAnalysis
from .channels import Channel, Monomial, get_trailing_shape, trace_identities, trace_terms
from .kind import FusionContext, FusionDeclined, define_kind
from .operands import add_fused_node, find_sole_consumer

_CONTRIB_OPERATOR = "com.microsoft.RotaryEmbedding"
_STANDARD_OPSET, _RANGE_OPSET = 23, 11
_MAX_ROOT_DISTANCE = 5


@dataclass(frozen=True)
class _CoefficientTable:
    """The cosine or the sine of each pair: some channels of the last `rank` axes of a value."""

    value: ir.Value
    rank: int
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class _RotaryMatch:
    source: Channel
    """The first of the consecutive channels that form a head."""
    output: ir.Value
    is_interleaved: bool
    cos: _CoefficientTable
    sin: _CoefficientTable


def _iter_candidate_outputs(rewriter: Rewriter, node: ir.Node) -> Iterator[ir.Value]:
    """Yield the output of `node`, and then those of the nodes that may assemble heads from it."""
    consumer: ir.Node | None = node
    for _ in range(_MAX_ROOT_DISTANCE):
        if consumer is not None:
            yield (value := consumer.outputs[0])
            consumer = find_sole_consumer(rewriter, value, "Concat", *RESHAPE_OPS)


def _get_coefficient(terms: Sequence[Monomial], sign: int, channel: Channel) -> Channel:
    """Return the factor by which the term with `sign` multiplies `channel`."""
    for term_sign, factors in terms:
        if term_sign == sign and len(factors) == 2 and channel in factors:
            return factors[1 - factors.index(channel)]
    raise MatchFailure(t"no term multiplies channel {channel.offset} of {channel.value} with the sign {sign}")


def _match_table(rewriter: Rewriter, pairs: Sequence[tuple[Channel, Channel]]) -> _CoefficientTable:
    """Return the table from which both channels of each pair take the same coefficient."""
    (value, rank, _), cache = pairs[0][0], rewriter.get_memo("channel_identities")
    if any(channel[:2] != (value, rank) for pair in pairs for channel in pair):
        raise FusionDeclined("the coefficients come from more than two tensors", "rotary_tables")
    if (keys := cache.get((value, rank))) is None:
        keys = cache[value, rank] = trace_identities(rewriter.analysis, value, rank).ravel().tolist()
    if any(keys[first.offset] != keys[second.offset] for first, second in pairs):
        raise FusionDeclined("the two channels of a pair are not known to have the same angle", "rotary_tables")
    return _CoefficientTable(value, rank, tuple(first.offset for first, _ in pairs))


def _match_rotation(rewriter: Rewriter, output: ir.Value) -> _RotaryMatch:
    if rewriter.analysis.get_rank(output) != 4:
        raise MatchFailure(t"{output} does not have rank 4")
    terms = trace_terms(rewriter.analysis, output).tolist()
    width = sum(len(channel_terms) == 2 for channel_terms in terms)
    if not width or width % 2 or any(len(channel_terms) != 2 for channel_terms in terms[:width]):
        raise MatchFailure(t"the leading channels of {output} are not sums of two terms")
    # The input is the factor of the positive term that also has its channels in the order of a rotation.
    for source in (factor for sign, factors in terms[0] if sign > 0 for factor in factors):
        channels = [Channel(source.value, 1, source.offset + index) for index in range(len(terms))]
        if terms[width:] != [((1, (channel,)),) for channel in channels[width:]]:
            continue
        for is_interleaved in (False, True):
            distance = 1 if is_interleaved else width // 2
            pairs = [(index, index + distance) for index in (range(0, width, 2) if is_interleaved else range(distance))]
            try:
                cos = [
                    (_get_coefficient(terms[i], 1, channels[i]), _get_coefficient(terms[j], 1, channels[j]))
                    for i, j in pairs
                ]
                sin = [
                    (_get_coefficient(terms[i], -1, channels[j]), _get_coefficient(terms[j], 1, channels[i]))
                    for i, j in pairs
                ]
            except MatchFailure:
                continue
            if rewriter.analysis.get_rank(source.value) == 4:
                return _RotaryMatch(
                    source, output, is_interleaved, _match_table(rewriter, cos), _match_table(rewriter, sin)
                )
    raise MatchFailure(t"{output} is not a rotation")


def _match_widest_rotation(rewriter: Rewriter, node: ir.Node) -> _RotaryMatch:
    for output in reversed(list(_iter_candidate_outputs(rewriter, node))):
        try:
            return _match_rotation(rewriter, output)
        except FusionDeclined:
            raise
        except MatchFailure:
            continue
    raise MatchFailure(t"{node} is not part of a rotation")


def _find_table_layout(analysis: ValueAnalysis, rotary: _RotaryMatch) -> tuple[int, bool]:
    """Return the sequence axis of the input, and whether the tables have a row for each batch entry."""
    shape = analysis.get_shape(rotary.source.value)
    cos_shape, sin_shape = (
        (1, 1, 1, *analysis.get_shape(table.value)[: -table.rank or None])[-3:] for table in (rotary.cos, rotary.sin)
    )
    layouts: dict[Shape, tuple[int, bool]] = {
        (batch, *sizes): (axis, batch != 1)
        for batch in (shape[0], 1)
        for axis, sizes in ((1, (shape[1], 1)), (2, (1, shape[2])))
    }
    if cos_shape != sin_shape or cos_shape not in layouts:
        raise FusionDeclined(
            "the tables are not known to have one row for each token, shared by the heads", "rotary_shape"
        )
    return layouts[cos_shape]


def _build_table(builder: NodeBuilder, analysis: ValueAnalysis, table: _CoefficientTable) -> ir.Value:
    """Return the matrix with a row for each token and a column for each pair."""
    width = math.prod(get_trailing_shape(analysis, table.value, table.rank))
    rows = builder.add_op("Reshape", table.value, [-1, width])
    return rows if table.offsets == tuple(range(width)) else builder.add_op("Gather", rows, table.offsets, axis=1)


def _build_table_inputs(
    builder: NodeBuilder, context: FusionContext, rotary: _RotaryMatch, operator: str
) -> list[ir.Value]:
    """Return the inputs after the first. The tables get one row for each token, which the position ids enumerate."""
    op, analysis = builder.add_op, context.rewriter.analysis
    sequence_axis, has_batch_axis = _find_table_layout(analysis, rotary)
    cos, sin = (_build_table(builder, analysis, table) for table in (rotary.cos, rotary.sin))
    if not has_batch_axis and context.has_operator("rotary:offset", analysis.get_dtype(rotary.output)):
        return [builder.to_value([0]), cos, sin]  # A single position id is that of the first token.
    token_shape = op("Gather", op("Shape", rotary.source.value), [0, sequence_axis])
    rows = op("Range", 0, op("Gather", op("Shape", cos), 0), 1)
    positions = op("Reshape" if has_batch_axis else "Expand", rows, token_shape)
    return [positions, cos, sin] if operator == _CONTRIB_OPERATOR else [cos, sin, positions]


@define_kind("rotary", "Add", "Sub")
def fuse_rotary_embedding(context: FusionContext, node: ir.Node) -> bool:
    rewriter, analysis = context.rewriter, context.rewriter.analysis
    for term in node.inputs:
        rewriter.get_exclusive_producer(term, "Mul")
    rotary = _match_widest_rotation(rewriter, node)
    source, (sequence_axis, _) = rotary.source.value, _find_table_layout(analysis, rotary)
    shape, head_size = analysis.get_shape(source), require_int(analysis.get_shape(rotary.output)[-1])
    standard = ["RotaryEmbedding"] if analysis.opset >= _STANDARD_OPSET else []
    operator = context.select_operator(analysis.get_dtype(source), _CONTRIB_OPERATOR, *standard)
    if analysis.opset < _RANGE_OPSET or not isinstance(head_count := shape[3 - sequence_axis], int):
        raise FusionDeclined(t"the head count is dynamic, or the opset is below {_RANGE_OPSET}", "rotary_shape")
    cache = rewriter.get_memo("rotary_inputs")
    key = node.graph, rotary.cos, rotary.sin, shape[0], shape[sequence_axis]
    with rewriter.create_builder(node) as builder:
        inputs = cache.get(key) or _build_table_inputs(builder, context, rotary, operator)
        shared_nodes = list(builder.nodes)
        if shape[-1] != head_size:
            source = builder.add_op("Slice", source, [rotary.source.offset], [rotary.source.offset + head_size], [3])
        width = 2 * len(rotary.cos.offsets)
        result = add_fused_node(
            builder,
            operator,
            source if sequence_axis == 2 else builder.add_op("Reshape", source, [0, 0, head_count * head_size]),
            *inputs,
            interleaved=int(rotary.is_interleaved),
            num_heads=head_count,
            rotary_embedding_dim=None if width == head_size else width,
        ).outputs[0]
        if sequence_axis == 1:
            result = builder.add_op("Reshape", result, [0, 0, head_count, head_size])
        rewriter.replace_subgraph(builder, {rotary.output: result})
    node.prepend(shared_nodes)  # Every later rotation ends after `node`, but not always after this one's output.
    cache[key] = inputs
    return True
