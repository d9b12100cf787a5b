"""Append the decoding of a raw detection head and its non-maximum suppression."""

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ..base import Outcome, PassError
from ..context import Context, InferenceError, Tensors
from ..edit import EditOutcome
from ..graph import traversal
from ..graph.builder import NodeBuilder
from ..graph.detection_head import DetectionHead, infer_head
from .interface import create_builder, declare_value, get_named_value, index_by_name, raise_opset, replace_outputs

if TYPE_CHECKING:
    from . import Nms

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_PROBE_IMAGE_SIDES = (320, 640)


def append_nms(model: ir.Model, options: Nms, context: Context) -> Outcome:
    model, notes = raise_opset(model, context)
    outputs = index_by_name(model.graph.outputs)
    for name in filter(None, (options.boxes, options.scores)):
        get_named_value(outputs, name, "nms", "output")
    head = infer_head(options, _run_probe(model, context))
    if head is None:
        raise PassError(
            f"nms: the outputs {list(outputs)} are not a raw head, with a box and class scores for each anchor or "
            "query. If they are, describe it with `boxes`, `scores`, `activation` and `class_count`.",
            "detection_layout",
        )
    builder, row_count = create_builder(model, "nms"), options.max_detections
    batch = next(iter(outputs[head.boxes].shape or ()), None)
    corners, scores, classes = _build_candidates(builder, head, outputs[head.boxes], outputs[head.scores])
    if head.nms_iou < 1:
        scores = _build_suppression(builder, head, corners, scores, classes, row_count)
    corners, scores, classes, count = _build_ranking(builder, head, corners, scores, classes, row_count)
    results = {
        "boxes": declare_value(corners, _FLOAT, [batch, row_count, 4]),
        "scores": declare_value(scores, _FLOAT, [batch, row_count]),
        "classes": declare_value(classes, _INT64, [batch, row_count]),
        "count": declare_value(count, _INT64, [batch]),
    }
    replace_outputs(model, builder, [outputs[head.boxes], outputs[head.scores]], results)
    return EditOutcome(
        model,
        True,
        f"up to {row_count} detections as xyxy boxes, scores, classes and count",
        notes=(f"The head: {head.describe_layout()}.", *notes),
        convert_outputs=lambda tensors: _compute_reference(head, row_count, context, tensors),
    )


def _run_probe(model: ir.Model, context: Context) -> Tensors:
    """Return the outputs for one noise image, whose shapes and values show the head's layout."""
    generator = np.random.default_rng(0)
    for side in _PROBE_IMAGE_SIDES:
        feed = {}
        for value in traversal.get_required_graph_inputs(model.graph):
            sizes = traversal.get_static_sizes(value) or []
            shape = [size or (side if axis else 1) for axis, size in enumerate(sizes)]
            dtype = value.dtype or _FLOAT
            scale = 255 if dtype == ir.DataType.UINT8 else 1
            array = scale * generator.random(shape) if len(shape) == 4 else np.ones(shape)
            feed[value.name or ""] = array.astype(dtype.numpy())
        with suppress(InferenceError):
            return {name: np.asarray(tensor) for name, tensor in context.compute(model, feed).items()}
    message = f"nms: the model does not run on an image of side {_PROBE_IMAGE_SIDES}. Put `fix_shapes` before `nms`."
    raise PassError(message, "probe_failed")


def _build_candidates(
    builder: NodeBuilder, head: DetectionHead, boxes: ir.Value, scores: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the corners [batch, box, 4], and the best score and its class, each [batch, box]."""
    op = builder.add_op

    def slice_columns(value: ir.Value, start: int, end: int) -> ir.Value:
        return op("Slice", value, [start], [end], [2])

    rows = {}
    for value in dict.fromkeys((boxes, scores)):
        cast = value if value.dtype == _FLOAT else op("Cast", value, to=int(_FLOAT))
        rows[value] = op("Transpose", cast, perm=[0, 2, 1]) if head.is_channels_first else cast
    start, end = slice_columns(rows[boxes], 0, 2), slice_columns(rows[boxes], 2, 4)
    if head.box_format == "cxcywh":
        half_size = op("Mul", end, 0.5)
        start, end = op("Sub", start, half_size), op("Add", start, half_size)
    elif head.box_format == "xywh":
        end = op("Add", start, end)
    corners = op("Concat", op("Min", start, end), op("Max", start, end), axis=2)
    class_scores = slice_columns(rows[scores], head.class_columns.start, head.class_columns.stop)
    if head.activation != "none":
        class_scores = (
            op("Sigmoid", class_scores) if head.activation == "sigmoid" else op("Softmax", class_scores, axis=2)
        )
    if head.background != "none":
        class_scores = slice_columns(class_scores, head.object_classes.start, head.object_classes.stop)
    best_scores = builder.add_list_op("ReduceMax", class_scores, axes=[2], keepdims=0)
    classes = op("ArgMax", class_scores, axis=2, keepdims=0)
    if head.has_objectness:
        objectness = op("Gather", rows[scores], 4, axis=2)
        best_scores = op("Mul", best_scores, objectness if head.activation == "none" else op("Sigmoid", objectness))
    return corners, best_scores, op("Add", classes, 1) if head.background == "first" else classes


def _build_suppression(
    builder: NodeBuilder, head: DetectionHead, corners: ir.Value, scores: ir.Value, classes: ir.Value, row_count: int
) -> ir.Value:
    """Return `scores` with -1 for each box that a better one of the same class suppresses."""
    op = builder.add_op
    row_scores, row_classes = (builder.add_list_op("Unsqueeze", value, axes=[1]) for value in (scores, classes))
    is_best_class = op("Equal", row_classes, np.arange(head.class_count, dtype=np.int64)[:, None])
    class_scores = op("Where", is_best_class, row_scores, -1.0)
    selected = op("NonMaxSuppression", corners, class_scores, row_count, float(head.nms_iou), float(head.min_score))
    indices = op("Gather", selected, [0, 2], axis=1)
    rejected = op("Expand", -1.0, op("Shape", scores))
    return op("ScatterND", rejected, indices, op("GatherND", scores, indices))


def _build_ranking(
    builder: NodeBuilder, head: DetectionHead, corners: ir.Value, scores: ir.Value, classes: ir.Value, row_count: int
) -> tuple[ir.Value, ir.Value, ir.Value, ir.Value]:
    """Return the best `row_count` rows of each image, with zeros below `head.min_score`, and the number above it."""
    op = builder.add_op
    padded = op("Pad", scores, [0, 0, 0, row_count], -1.0)  # The head may have fewer boxes than `row_count`.
    best_scores, indices = builder.add_node("TopK", padded, [row_count], axis=1, output_count=2).outputs
    is_valid = op("Greater", best_scores, float(head.min_score))
    valid_flags = op("Cast", is_valid, to=int(_INT64))
    indices = op("Mul", indices, valid_flags)
    corner_indices = op("Expand", builder.add_list_op("Unsqueeze", indices, axes=[2]), [1, 1, 4])
    is_valid_box = builder.add_list_op("Unsqueeze", is_valid, axes=[2])
    return (
        op("Where", is_valid_box, op("GatherElements", corners, corner_indices, axis=1), 0.0),
        op("Where", is_valid, best_scores, 0.0),
        op("Mul", op("GatherElements", classes, indices, axis=1), valid_flags),
        builder.add_list_op("ReduceSum", valid_flags, axes=[1], keepdims=0),
    )


def _compute_reference(head: DetectionHead, row_count: int, context: Context, outputs: Tensors) -> Tensors:
    """Return the edited model's outputs from NumPy's decoding of the head's `outputs`."""
    expected = {name: tensor for name, tensor in outputs.items() if name not in (head.boxes, head.scores)}
    if head.activation != "none":
        outputs, head = _activate_in_runtime(head, context, outputs), replace(head, activation="none")
    images = head.decode_outputs(outputs, head.min_score, row_count)
    for index, name in enumerate(("boxes", "scores", "classes")):
        tables = [image[index] for image in images]
        padded = np.zeros((len(images), row_count, *tables[0].shape[1:]), tables[0].dtype)
        for rows, table in zip(padded, tables, strict=True):
            rows[: len(table)] = table
        expected[name] = padded
    return expected | {"count": np.array([len(image.scores) for image in images], np.int64)}


def _activate_in_runtime(head: DetectionHead, context: Context, outputs: Tensors) -> Tensors:
    """Apply the head's activation with the runtime's kernel: NumPy's rounds differently, and would reorder ties."""

    def apply_operator(operator: str, logits: Tensors) -> Tensors:
        text = f'<ir_version: 7, opset_import: ["": 13]> g (float[?,?,?] x) => (float[?,?,?] y) {{y = {operator}(x)}}'
        return context.compute(ir.from_onnx_text(text), logits)

    scores = outputs[head.scores].astype(np.float32)
    rows = scores.swapaxes(1, 2) if head.is_channels_first else scores
    for operator, columns in [(head.activation.title(), head.class_columns)] + [
        ("Sigmoid", slice(4, 5))
    ] * head.has_objectness:
        rows[..., columns] = apply_operator(operator, {"x": rows[..., columns].copy()})["y"]
    return {**outputs, head.scores: scores}
