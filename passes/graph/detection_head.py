"""Infer the layout of a raw detection head from its outputs, and decode it in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..detection_options import Activation, Background, BoxFormat, HeadOptions
from .lazy_tensors import Array

_MAX_QUERY_COUNT = 900
"""Set-prediction heads such as DETR's have at most this many boxes, and need no NMS."""
_NMS_IOU = 0.45
_MIN_CONDITIONAL_SCORE = 0.1
"""Beside an objectness score, class scores are conditional on an object, so they are high on the background too."""
_MAX_DECODED_WIDTH = 7
_PROBABILITY_TOLERANCE = 1e-3


class Detections(NamedTuple):
    """The detections in one image, in descending order of score."""

    boxes: Array
    """[count, 4], as two corners."""
    scores: Array
    classes: Array


@dataclass(frozen=True, kw_only=True)
class DetectionHead:
    """A box and class scores for each query or anchor: in two outputs (DETR, SSD), or packed in one (YOLO)."""

    boxes: str
    scores: str
    is_channels_first: bool = False
    has_objectness: bool = False
    class_count: int
    """Includes the background class."""
    box_format: BoxFormat
    activation: Activation
    background: Background = "none"
    nms_iou: float
    min_score: float

    @property
    def class_columns(self) -> slice:
        start = 4 + self.has_objectness if self.boxes == self.scores else 0
        return slice(start, start + self.class_count)

    @property
    def object_classes(self) -> slice:
        return slice(int(self.background == "first"), self.class_count - (self.background == "last"))

    def describe_layout(self) -> str:
        scores = f"{self.class_count} class scores" + (" after an objectness score" * self.has_objectness)
        outputs = f"{self.boxes!r} has {self.box_format} boxes and " + (
            scores if self.boxes == self.scores else f"{self.scores!r} has {scores}"
        )
        nms = f"nms_iou {self.nms_iou:g}" if self.nms_iou < 1 else "no NMS"
        return (
            f"{outputs}; activation {self.activation}, background {self.background}, {nms}, "
            f"min_score {self.min_score:g}"
        )

    def decode_outputs(self, outputs: Mapping[str, Array], min_score: float, max_count: int) -> list[Detections]:
        """Return each image's best `max_count` detections above `min_score`. A box has only its best class."""
        boxes, rows = (
            outputs[name].swapaxes(1, 2) if self.is_channels_first else outputs[name]
            for name in (self.boxes, self.scores)
        )
        scores = _activate_scores(rows[..., self.class_columns], self.activation)[..., self.object_classes]
        best_scores, classes = scores.max(axis=-1), scores.argmax(axis=-1) + self.object_classes.start
        if self.has_objectness:
            best_scores *= _activate_scores(rows[..., 4], "none" if self.activation == "none" else "sigmoid")
        corners = convert_to_corners(boxes[..., :4].astype(np.float32), self.box_format)
        return [
            _suppress_overlaps(Detections(*image), min_score, self.nms_iou, max_count)
            for image in zip(corners, best_scores, classes, strict=True)
        ]


def convert_to_corners(boxes: Array, box_format: BoxFormat) -> Array:
    start, end = boxes[..., :2], boxes[..., 2:4]
    if box_format == "cxcywh":
        start, end = start - end / 2, start + end / 2
    elif box_format == "xywh":
        end = start + end
    return np.concatenate([np.minimum(start, end), np.maximum(start, end)], axis=-1)


def compute_iou(box: Array, other_boxes: Array) -> Array:
    """Return the IoU of `box` with each of `other_boxes`, all as two corners."""
    starts: Array = np.maximum(box[:2], other_boxes[:, :2])
    ends: Array = np.minimum(box[2:], other_boxes[:, 2:])
    sides: Array = ends - starts
    intersection = sides.clip(min=0).prod(axis=1)
    union = (box[2:] - box[:2]).prod() + (other_boxes[:, 2:] - other_boxes[:, :2]).prod(axis=1) - intersection
    result: Array = np.divide(intersection, union, out=np.zeros_like(union), where=union > 0)
    return result


def _activate_scores(scores: Array, activation: Activation) -> Array:
    scores = scores.astype(np.float32)
    if activation == "none":
        return scores
    normalizer = np.logaddexp(scores, 0) if activation == "sigmoid" else np.logaddexp.reduce(scores, -1, keepdims=True)
    return np.asarray(np.exp(scores - normalizer))


def _suppress_overlaps(candidates: Detections, min_score: float, max_iou: float, max_count: int) -> Detections:
    boxes, scores, classes = candidates
    remaining = np.flatnonzero(scores > min_score)
    remaining = remaining[np.argsort(-scores[remaining], kind="stable")]
    kept = [] if max_iou < 1 else remaining[:max_count].tolist()
    while max_iou < 1 and remaining.size and len(kept) < max_count:
        best, remaining = remaining[0], remaining[1:]
        kept.append(int(best))
        overlaps = compute_iou(boxes[best], boxes[remaining]) > max_iou
        remaining = remaining[~overlaps | (classes[remaining] != classes[best])]
    return Detections(boxes[kept], scores[kept], classes[kept])


def infer_head(options: HeadOptions, outputs: Mapping[str, Array]) -> DetectionHead | None:
    """Return the raw head among one run's `outputs`, or None if they hold none, as decoded detections do."""
    tensors = {name: array for name, array in outputs.items() if array.ndim == 3 and array.dtype.kind == "f"}
    box_names = [name for name, array in tensors.items() if options.boxes in (None, name) and array.size]
    box_names.sort(key=lambda name: "box" not in name.lower())
    separate = (
        _infer_separate_head(options, tensors, name)
        for name in box_names
        if not _has_box_scores(options, outputs, name)
    )
    packed = (_infer_packed_head(options, name, tensors[name]) for name in box_names if options.scores in (None, name))
    has_decoded_boxes = any(array.ndim in (2, 3) and array.shape[-1] == 4 for array in outputs.values())
    head = next(filter(None, separate), None)
    if head is None and (options.boxes or not has_decoded_boxes):
        head = next(filter(None, packed), None)
    if head is None or options.min_score is None:
        return head
    return replace(head, min_score=options.min_score)


def _has_box_scores(options: HeadOptions, outputs: Mapping[str, Array], boxes: str) -> bool:
    """Whether an output has one probability for each box, as decoded detections do, and no option says otherwise."""
    scores = (array for name, array in outputs.items() if options.scores in (None, name) and array.dtype.kind == "f")
    is_decoded = any(4 * array.size == outputs[boxes].size and _is_probability(array) for array in scores)
    return is_decoded and options.nms_iou is None


def _infer_separate_head(options: HeadOptions, tensors: Mapping[str, Array], name: str) -> DetectionHead | None:
    boxes = tensors[name]
    if 4 not in boxes.shape[1:]:
        return None
    is_channels_first = boxes.shape[2] != 4
    box_axis = 2 if is_channels_first else 1
    score_names = [
        other
        for other, array in tensors.items()
        if other != name and options.scores in (None, other) and array.shape[box_axis] == boxes.shape[box_axis]
    ]
    if not score_names:
        return None
    scores_name = max(score_names, key=lambda name: any(word in name.lower() for word in ("logit", "score", "conf")))
    boxes, scores = (array.swapaxes(1, box_axis) for array in (boxes, tensors[scores_name]))
    scores = scores[..., : options.class_count]
    # A sigmoid head rejects most boxes with negative logits. A softmax head rejects them with its background class.
    inferred: Activation = "sigmoid" if np.median(scores.max(axis=-1)) < 0 or scores.shape[-1] == 1 else "softmax"
    activation = options.activation or ("none" if _is_probability(scores) else inferred)
    background: Background = "none"
    if scores.shape[-1] > 1 and np.allclose(_activate_scores(scores, activation).sum(axis=-1), 1, atol=0.01):
        background = "first" if (scores.argmax(axis=-1) == 0).mean() > 0.5 else "last"
    nms_iou = options.nms_iou
    if nms_iou is None:
        nms_iou = 1 if boxes.shape[1] <= _MAX_QUERY_COUNT else _NMS_IOU
    return DetectionHead(
        boxes=name,
        scores=scores_name,
        is_channels_first=is_channels_first,
        class_count=scores.shape[-1],
        box_format=options.get_box_format() or _infer_box_format(boxes),
        activation=activation,
        background=options.background or background,
        nms_iou=nms_iou,
        min_score=0.25 if nms_iou < 1 else 0.5,
    )


def _infer_packed_head(options: HeadOptions, name: str, packed: Array) -> DetectionHead | None:
    """The channels are the shorter axis, unless only the other one has probabilities after the box."""
    if _is_decoded(packed) and not (options.nms_iou or options.class_count):
        return None
    activation = options.activation or "none"
    for is_channels_first in sorted((False, True), key=lambda is_first: packed.shape[1 if is_first else 2]):
        rows = packed.swapaxes(1, 2) if is_channels_first else packed
        columns = [activation != "none" or _is_probability(column) for column in rows.T[4:]]
        score_count = [*columns, False].index(False)  # Mask coefficients or keypoints may follow.
        if not score_count:
            continue
        has_objectness = options.objectness
        if has_objectness is None:
            conditional = _activate_scores(rows[..., 5 : 4 + score_count], activation).max(axis=-1, initial=0)
            has_objectness = not is_channels_first and bool(np.median(conditional) > _MIN_CONDITIONAL_SCORE)
        class_count = options.class_count or score_count - has_objectness
        if not 0 < class_count <= len(columns) - has_objectness:
            continue
        return DetectionHead(
            boxes=name,
            scores=name,
            is_channels_first=is_channels_first,
            has_objectness=has_objectness,
            class_count=class_count,
            box_format=options.get_box_format() or _infer_box_format(rows),
            activation=activation,
            background=options.background or "none",
            nms_iou=_NMS_IOU if options.nms_iou is None else options.nms_iou,
            min_score=0.25,
        )
    return None


def _is_decoded(rows: Array) -> bool:
    """Whether `rows` are boxes with a score and an integer class, which only a large class shows in wide rows."""
    classes = rows[..., 5:6]
    is_wide = rows.shape[-1] > _MAX_DECODED_WIDTH
    has_class = not is_wide or (classes.max() > 1 and _is_probability(rows[..., 4]))
    return bool(has_class and (classes == np.round(classes)).all())


def _is_probability(scores: Array) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1 + _PROBABILITY_TOLERANCE)


def _infer_box_format(rows: Array) -> BoxFormat:
    return "xyxy" if (rows[..., 2:4] >= rows[..., :2]).all(axis=-1).mean() > 0.99 else "cxcywh"
