"""Prove what the masks of an attention block do: nothing, causal masking, key padding, or something else."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import onnx_ir as ir

from ...graph.dimensions import Dimension, is_at_least
from ...graph.rewriter import Rewriter
from ..kind import FusionDeclined
from .elements import MODERATE_LIMIT, Element, ElementEvaluator, Elements, Unknown, apply_float_operator
from .match import AttentionMatch
from .scores import ScoreStep

_ZERO: Elements = frozenset([0])
_MAX_ABSORBING_FILL = -1e9
"""A score added to a number up to this one is lost in fp32 rounding, so adding the number equals substituting it."""
_MAX_ABSORBING_FP16_FILL = -6e4


@dataclass(frozen=True)
class MaskSummary:
    """The masks and biases of a block."""

    steps: tuple[ScoreStep, ...]
    """The steps that have an effect, other than factors."""
    levels: Elements
    """The values of the additive bias that is equivalent to `steps`."""
    only_mask: ScoreStep | None
    """The one step that masks, if the others are moderate and it selects by a condition."""
    zeroes_masked_rows: bool
    """A row may be wholly masked, and then its output is 0."""
    is_causal: bool = False
    """`steps` only hide the keys after each query, aligned at the last key, and those that `padding_mask` hides."""
    padding_mask: ir.Value | None = None
    """A [B, T] graph input, if `steps` only hide the keys at which it is 0, and those that `is_causal` hides."""


class MaskAnalyzer:
    """Summarizes masks. Layers that share a mask share its evaluation."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._analysis = rewriter, rewriter.analysis
        self._batch, self._query, self._key, self._gap = (self._analysis.symbols.create_symbol() for _ in range(4))
        self._evaluator = ElementEvaluator(self._analysis)

    def summarize_masks(self, match: AttentionMatch, *, finds_padding: bool) -> MaskSummary:
        """Describe the masks of `match`. `padding_mask` is searched for only with `finds_padding`."""
        anywhere = (self._query, self._key)
        effects = {
            step: self._evaluate_step(match, step, anywhere, self._evaluator)
            for step in match.scores.steps
            if step.kind not in ("multiply", "divide")
        }
        steps = [step for step, effect in effects.items() if effect != _ZERO or step.kind == "clamp"]
        masks = [step for step in steps if not all(map(_is_moderate, effects[step]))]
        only_mask = self._find_condition(masks[0]) if len(masks) == 1 else None
        for step in steps:
            is_last_mask = step is steps[-1] and masks == [step] and step.kind != "clamp"
            limit = -MODERATE_LIMIT if is_last_mask else _get_absorbing_limit(match.dtype)
            if step.kind != "add" and step.number > limit:
                raise FusionDeclined(
                    t"masked scores are set to {step.number}, which no added bias equals", "mask_value"
                )
        levels = self._evaluate_steps(match, steps, anywhere, self._evaluator)
        past_length = match.sizes["T"] - match.sizes["S"]
        has_diagonal = is_at_least(past_length, 0)
        diagonal = self._evaluate_steps(match, steps, (self._query, self._query + past_length), self._evaluator)
        has_visible_key = has_diagonal and all(map(_is_moderate, diagonal))
        is_guard_active = match.weights.has_nan_guard and not levels.isdisjoint((-math.inf, Unknown.ANY))
        if zeroing := match.weights.zeroing:
            if self._evaluate_step(match, replace(zeroing, number=1), anywhere, self._evaluator) == _ZERO:
                zeroing = None
            elif not only_mask or self._strip_condition(zeroing) != self._strip_condition(only_mask):
                raise FusionDeclined("the attention weights have another mask than the scores", "unsupported_weights")
        if only_mask:
            steps = [only_mask if step is masks[0] else step for step in steps]
        summary = MaskSummary(
            tuple(steps), levels, only_mask, (is_guard_active or bool(zeroing)) and not has_visible_key
        )
        if not steps:
            return summary
        if self._is_causal(match, steps, None):
            return replace(summary, is_causal=True)
        return self._find_padding(match, summary) if finds_padding else summary

    def _find_condition(self, step: ScoreStep) -> ScoreStep | None:
        """Return `step` as a selection, if it is one or adds the result of one."""
        if step.kind != "add":
            return step
        node = step.operand.producer()
        if node is not None and node.op_type == "Where" and (condition := node.inputs[0]) is not None:
            rank = len(step.score_shape)
            choices = [
                self._evaluator.evaluate_broadcast(item, (0,) * rank, (None,) * rank) for item in node.inputs[1:]
            ]
            if _ZERO in choices and len(others := choices[1 - choices.index(_ZERO)]) == 1:
                (fill,) = others
                if isinstance(fill, float) and fill * step.number <= _MAX_ABSORBING_FILL:
                    kind = ("keep", "fill")[choices.index(_ZERO)]
                    return ScoreStep(kind, condition, fill * step.number, step.score_shape)  # type: ignore[arg-type]
        return None

    def _strip_condition(self, step: ScoreStep) -> tuple[object, ...]:
        """Return a key that two selections share only if they hide the same elements."""
        value, is_inverted, shape = step.operand, step.kind == "fill", step.score_shape
        while (node := value.producer()) is not None and node.op_type in ("Cast", "Identity", "Not") and node.inputs[0]:
            if node.op_type == "Cast" and self._analysis.get_dtype(value) != ir.DataType.BOOL:
                break
            value, is_inverted = node.inputs[0], is_inverted != (node.op_type == "Not")
        return value, is_inverted, shape

    def _is_causal(self, match: AttentionMatch, steps: Sequence[ScoreStep], mask_value: int | None) -> bool:
        """Return whether `steps` hide exactly the future keys if the padding mask is `mask_value` (None: any)."""
        past_length = match.sizes["T"] - match.sizes["S"]

        def evaluate_region(query: Dimension, key: Dimension) -> Elements:
            evaluator = self._evaluator if mask_value is None else self._create_evaluator(mask_value, key)
            return self._evaluate_steps(match, steps, (query, key), evaluator)

        return (
            is_at_least(past_length, 0)
            and evaluate_region(self._key + self._gap - past_length, self._key) == _ZERO
            and _is_hidden(evaluate_region(self._query, self._query + past_length + 1 + self._gap), match.dtype)
        )

    def _find_padding(self, match: AttentionMatch, summary: MaskSummary) -> MaskSummary:
        anywhere, padded = (self._query, self._key), self._create_evaluator(0, self._key)
        levels = self._evaluate_steps(match, summary.steps, anywhere, padded)
        if len(padded.assumed_inputs) != 1 or not all(_is_at_most(level, -MODERATE_LIMIT) for level in levels):
            return summary
        (mask,) = padded.assumed_inputs
        valid = self._create_evaluator(1, self._key)
        is_padding = self._evaluate_steps(match, summary.steps, anywhere, valid) == _ZERO
        is_causal = not is_padding and self._is_causal(match, summary.steps, 1)
        if (
            (is_padding or is_causal)
            and valid.assumed_inputs <= {mask}
            and self._analysis.get_shape(mask) == (match.sizes["B"], match.sizes["T"])
        ):
            return replace(summary, is_causal=is_causal, padding_mask=mask, zeroes_masked_rows=False)
        return summary

    def _create_evaluator(self, assumed_value: int, key: Dimension) -> ElementEvaluator:
        return ElementEvaluator(self._analysis, (self._batch, key), assumed_value)

    def _evaluate_steps(
        self,
        match: AttentionMatch,
        steps: Iterable[ScoreStep],
        position: tuple[Dimension, Dimension],
        evaluator: ElementEvaluator,
    ) -> Elements:
        def apply_step(levels: Elements, step: ScoreStep) -> Elements:
            effects = self._evaluate_step(match, step, position, evaluator)
            if step.kind in ("keep", "fill"):
                return (effects - _ZERO) | (levels if 0 in effects else frozenset())
            if step.kind == "clamp":
                return frozenset(step.number if _is_at_most(level, step.number) else level for level in levels)
            return frozenset(apply_float_operator("Add", (a, b), match.dtype) for a in levels for b in effects)

        return reduce(apply_step, steps, _ZERO)

    def _evaluate_step(
        self, match: AttentionMatch, step: ScoreStep, position: tuple[Dimension, Dimension], evaluator: ElementEvaluator
    ) -> Elements:
        """Return what `step` adds to the score of the query and key at `position`, or replaces it by."""
        if step.kind == "clamp":
            return _ZERO
        shape = step.score_shape
        index: list[Dimension | None] = [None] * len(shape)
        if shape[-2:] == (match.sizes["S"], match.sizes["T"]):
            index[-2:] = position
            if len(shape) > 2 and shape[0] == match.sizes["B"]:
                index[0] = self._batch
        elements = evaluator.evaluate_broadcast(step.operand, shape, tuple(index))
        if step.kind == "add":
            return frozenset(apply_float_operator("Mul", (item, step.number), match.dtype) for item in elements)
        return frozenset(0 if bool(item) == (step.kind == "keep") else step.number for item in elements)


def _get_absorbing_limit(dtype: ir.DataType) -> float:
    return _MAX_ABSORBING_FP16_FILL if dtype == ir.DataType.FLOAT16 else _MAX_ABSORBING_FILL


def _is_at_most(level: Element, limit: float) -> bool:
    return isinstance(level, int | float) and level <= limit


def _is_hidden(levels: Elements, dtype: ir.DataType) -> bool:
    return all(_is_at_most(level, _get_absorbing_limit(dtype)) for level in levels)


def _is_moderate(level: Element) -> bool:
    return level is Unknown.MODERATE or (isinstance(level, int | float) and abs(level) < MODERATE_LIMIT)
