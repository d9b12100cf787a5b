"""Combine the masks and biases of a block into the one additive bias that fused kernels take."""

import math
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from ...graph.builder import get_graph
from ...graph.dimensions import Dimension, Shape
from ...graph.propagation import infer_node
from ...graph.rewriter import Rewriter
from .builder import LayoutBuilder
from .elements import Unknown
from .masks import MaskSummary
from .match import AttentionMatch
from .scores import ScoreStep

_MASK_VALUE = -1e20
"""It absorbs any score as the type's minimum does, yet does not overflow when a kernel multiplies it by log2(e)."""
_FP16_MASK_VALUE = -16384.0


@dataclass(frozen=True)
class _Term:
    """A value that broadcasts to [B, H * G, S, T], with its four sizes."""

    value: ir.Value
    shape: Shape


class BiasBuilder(LayoutBuilder):
    """Builds the inputs that depend only on the masks. Blocks with the same masks share the nodes."""

    def __init__(self, rewriter: Rewriter, match: AttentionMatch, masks: MaskSummary) -> None:
        super().__init__(rewriter, match.softmax, match.sizes)
        self._rewriter, self._match, self._masks = rewriter, match, masks
        self._create_number = partial(self.create_scalar, dtype=match.dtype)
        self._mask_value = _FP16_MASK_VALUE if match.dtype == ir.DataType.FLOAT16 else _MASK_VALUE
        self._is_visible: _Term | None = None

    def build_bias(self, *, expands: bool, folds_groups: bool = False) -> ir.Value:
        """Return the bias as [B or 1, heads or 1, S, T]. Without `expands`, its last two sizes may be 1 too.

        With `folds_groups`, the heads are H and the query axis is G * S.
        """
        term = self._combine_steps()
        batch, heads, *positions = term.shape
        sizes = [self.sizes["S"], self.sizes["T"]]
        value, group_size = term.value, self._match.get_static_size("G")
        if expands and positions != sizes:
            value, positions = self.add_op("Expand", value, self.build_shape(sizes)), sizes
        if folds_groups and heads == 1:
            value = self.add_op("Tile", value, [1, 1, group_size, 1])
        elif folds_groups:
            folded = (batch, self.sizes["H"], group_size * positions[0], positions[1])
            value = self.add_reshape(value, (batch, heads, *positions), folded)
        return value

    def build_row_factor(self, layout: str) -> ir.Value:
        """Return 0 for each wholly masked row and 1 for the others, in `layout`. Call `build_bias` first."""
        assert self._is_visible is not None
        is_visible = self.add_op("Cast", self._is_visible.value, to=self._match.dtype.value)
        factor = self.add_list_op("ReduceMax", is_visible, axes=[3])
        batch, heads, rows, _ = self._is_visible.shape
        sizes = {"B": batch, "S": rows, "E": 1} | ({"H": 1, "G": 1} if heads == 1 else {})
        if heads == 1 and "GS" in layout:  # A merged axis cannot broadcast in part.
            factor = self.add_op("Expand", factor, self.build_shape([self.sizes["G"], self.sizes["S"], 1]))
            sizes |= {"G": self.sizes["G"], "S": self.sizes["S"]}
        view = self.create_view(factor, "B HG S E", sizes)  # type: ignore[arg-type]
        return self.convert_view(view, self.create_view(factor, layout, sizes))  # type: ignore[arg-type]

    def has_per_head_mask(self) -> bool:
        return self._is_visible is not None and self._is_visible.shape[1] != 1

    def build_key_lengths(self) -> ir.Value:
        """Return the number of unpadded keys of each batch element, as int32."""
        mask = self.add_op("Cast", self._masks.padding_mask, to=ir.DataType.INT32.value)
        return self.add_list_op("ReduceSum", mask, axes=[1], keepdims=0)

    def insert_shared_nodes(self, results: list[ir.Value | None]) -> list[ir.Value | None]:
        """Insert the nodes that no earlier block has inserted, and return the values that now stand for `results`."""
        rewriter, shared = self._rewriter, self._rewriter.get_memo("bias_nodes")
        equivalents: dict[ir.Value | None, ir.Value] = {}
        for node in self.nodes:
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, equivalents.get(value, value))
            attributes = tuple((name, str(attribute.value)) for name, attribute in node.attributes.items())
            key = get_graph(self.anchor), node.op_type, attributes, *map(self.analysis.get_equality_key, node.inputs)
            if key in shared and (rewriter.contains_node(earlier := shared[key]) or earlier in self.nodes):
                equivalents[node.outputs[0]] = earlier.outputs[0]
            else:
                shared[key] = node
                infer_node(self.analysis, node)
        results = [equivalents.get(value, value) for value in results]
        self.discard_unused_nodes(results)
        rewriter.insert_nodes(self, self.anchor, before=True)
        return results

    def _combine_steps(self) -> _Term:
        dtype, only_mask = self._match.dtype, self._masks.only_mask
        bias = _Term(self._create_number(0), (1, 1, 1, 1))
        for index, step in enumerate(self._masks.steps):
            if step.kind == "clamp":
                bias = _Term(self.add_op("Max", bias.value, self._create_number(step.number)), bias.shape)
                continue
            term = self._align_operand(step)
            if step.kind == "add":
                value = self._scale_term(term.value, step, dtype)
                value = self.add_op("Add", bias.value, value) if index else value
            else:
                fill = self._create_number(self._mask_value if step is only_mask else step.number)
                value = self.add_op("Where", term.value, *(bias.value, fill)[:: 1 if step.kind == "keep" else -1])
                if step is only_mask:
                    visible = term.value if step.kind == "keep" else self.add_op("Not", term.value)
                    self._is_visible = _Term(visible, term.shape)
            bias = _Term(value, tuple(b if a == 1 else a for a, b in zip(bias.shape, term.shape, strict=True)))
        return bias if only_mask else self._limit_magnitude(bias)

    def _scale_term(self, value: ir.Value, step: ScoreStep, dtype: ir.DataType) -> ir.Value:
        source_dtype = self.analysis.get_dtype(step.operand)
        if step.number != 1:
            value = self.add_op("Mul", value, self.create_scalar(step.number, source_dtype))
        return self.add_cast(value, source_dtype, dtype)

    def _limit_magnitude(self, bias: _Term) -> _Term:
        """Replace the mask values below `_mask_value` by multiples of it. Their order decides wholly masked rows."""
        lowest, value = float(self._match.dtype.min), bias.value
        possible = self._masks.levels
        if Unknown.ANY in possible:  # Such a mask may hold the type's minimum, and a sum of masks may overflow.
            scales = [step.number for step in self._masks.steps if step.kind == "add" and 0 < step.number < 1]
            possible = frozenset(lowest * scale for scale in (*scales, 1, math.inf))
        levels = sorted(
            (item for item in possible if isinstance(item, float) and item < self._mask_value), reverse=True
        )
        if not levels:
            return bias
        limited = self.add_op("Max", value, self._create_number(self._mask_value))
        for multiple, level in enumerate(levels[:-1], 2):
            is_lower = self.add_op("Less", value, self._create_number(max(1.01 * level, lowest)))
            limited = self.add_op("Where", is_lower, self._create_number(multiple * self._mask_value), limited)
        is_hidden = self.add_op("Less", value, self._create_number(lowest))
        self._is_visible = _Term(self.add_op("Not", is_hidden), bias.shape)
        return _Term(limited, bias.shape)

    def _align_operand(self, step: ScoreStep) -> _Term:
        """Return the operand of `step` with four axes, expanded only where a Reshape of the scores requires it."""
        score_shape, sizes = step.score_shape, (self.sizes["S"], self.sizes["T"])
        source = self.analysis.get_shape(step.operand)
        shape: list[Dimension] = [*[1] * (len(score_shape) - len(source)), *source]
        target: Shape = (self.sizes["B"], self._match.get_static_size("HG"), *sizes)
        is_expanded = [True] * len(shape)
        if score_shape[-2:] == sizes:
            groups = self._match.get_broadcast_groups(score_shape)
            kinds = [{axis.label == "B" for axis in group} for group in groups]
            present = {kind for size, group in zip(shape, kinds, strict=False) if size != 1 for kind in group}
            is_expanded = [not present.isdisjoint(group) for group in kinds] + [False, False]
            present.update(kind for group, flag in zip(kinds, is_expanded, strict=False) if flag for kind in group)
            target = (target[0] if True in present else 1, target[1] if False in present else 1, *shape[-2:])
            if len(groups) == 2 and kinds[0] <= {True} and kinds[1] <= {False}:
                target = tuple(shape)
        value = step.operand
        repeats = [
            full if flag and size == 1 else 1 for size, full, flag in zip(shape, score_shape, is_expanded, strict=True)
        ]
        if any(count != 1 for count in repeats):
            value = self.add_op("Expand", value, self.build_shape(repeats))
            source = tuple(size * count for size, count in zip(shape, repeats, strict=True))
        if len(source) < 4 and (1,) * (4 - len(source)) + source == target:
            return _Term(self.add_list_op("Unsqueeze", value, axes=list(range(4 - len(source)))), target)
        return _Term(self.add_reshape(value, source, target), target)
