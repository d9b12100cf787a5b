"""Append Softmax or TopK to an output."""

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ..base import Outcome, PassError
from ..context import Context, Tensors
from ..edit import EditOutcome
from ..graph import traversal
from ..graph.opset_adapters import add_softmax
from .interface import create_builder, declare_value, get_named_value, index_by_name, raise_opset, replace_outputs

if TYPE_CHECKING:
    from . import Softmax, TopK


def append_softmax(model: ir.Model, options: Softmax, context: Context) -> Outcome:
    model, notes = raise_opset(model, context)
    logits, axis = _find_scores(model, options), options.axis
    name = logits.name or ""
    if traversal.is_op(logits.producer(), "Softmax"):
        raise PassError(f"softmax: {name!r} is already the result of a Softmax. Remove this pass.", "double_softmax")
    builder = create_builder(model, "softmax")
    result = declare_value(add_softmax(builder, "Softmax", logits, axis, len(logits.shape or ())), *_get_type(logits))
    replace_outputs(model, builder, [logits], {options.to: result})

    def convert_outputs(outputs: Tensors) -> Tensors:
        outputs = dict(outputs)
        scores = outputs.pop(name)
        exponentials = np.exp(scores.astype(np.float64) - scores.max(axis, keepdims=True))
        return outputs | {options.to: (exponentials / exponentials.sum(axis, keepdims=True)).astype(scores.dtype)}

    return EditOutcome(model, True, f"{name} to {options.to}", notes=notes, convert_outputs=convert_outputs)


def append_top_k(model: ir.Model, options: TopK, context: Context) -> Outcome:
    model, notes = raise_opset(model, context)
    scores, axis, k = _find_scores(model, options), options.axis, options.k
    name, (dtype, shape) = scores.name or "", _get_type(scores)
    if isinstance(class_count := shape[axis], int) and 0 < class_count < k:
        raise PassError(f"top_k: `k` is {k}, but axis {axis} of {name!r} has size {class_count}. Lower `k`.")
    shape[axis] = k
    builder = create_builder(model, "top_k")
    values, indices = builder.add_node("TopK", scores, [k], axis=axis, output_count=2).outputs
    results = {
        "scores": declare_value(values, dtype, shape),
        "indices": declare_value(indices, ir.DataType.INT64, shape),
    }
    replace_outputs(model, builder, [scores], results)

    def convert_outputs(outputs: Tensors) -> Tensors:
        outputs = dict(outputs)
        array = outputs.pop(name)
        order = np.argsort(-array, axis, kind="stable").take(range(k), axis)
        return outputs | {"scores": np.take_along_axis(array, order, axis), "indices": order}

    summary = f"{name} to the scores and indices of the top {k}"
    return EditOutcome(model, True, summary, notes=notes, convert_outputs=convert_outputs)


def _get_type(value: ir.Value) -> tuple[ir.DataType | None, list[object]]:
    return value.dtype, list(value.shape or ())


def _find_scores(model: ir.Model, options: Softmax | TopK) -> ir.Value:
    outputs = index_by_name(value for value in model.graph.outputs if value.dtype and value.dtype.is_floating_point())
    name = options.output or next((name for name in ("logits", "probabilities") if name in outputs), None)
    if name is None and len(outputs) != 1:
        raise PassError(f"{options.name}: the float outputs are {list(outputs)}. Name one with `output`.", "ambiguous")
    scores = get_named_value(outputs, name or next(iter(outputs)), options.name, "float output")
    rank = len(scores.shape or ())
    if not -rank <= options.axis < rank:
        raise PassError(f"{options.name}: {scores.name!r} has the shape {scores.shape}, without `axis` {options.axis}.")
    return scores
