"""Match detections by class and IoU, regardless of their order and count."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from burnish.passes import base, detection_head, detection_options

from ..data.dataset import DataBatch
from ..support.errors import RecipeError
from .detection_map import CocoEvaluator, ImageDetections
from .detection_spec import DetectionSpec
from .functions import Array, is_float

Outputs = Mapping[str, Array]

_CLASS_PATTERN = "label|class"
_MAX_DETECTIONS = 300
"""The number of detections that a raw head gives for one image."""
_MAP_MIN_SCORE = 0.001


@dataclass(frozen=True)
class DetectionTable:
    """One row for each detection."""

    groups: Array
    """The image and the class. Only detections that agree in both can match."""
    boxes: Array | None
    """In the model's own format."""
    scores: Array | None

    def select_rows(self, mask: Array) -> DetectionTable:
        boxes, scores = (None if column is None else column[mask] for column in (self.boxes, self.scores))
        return DetectionTable(self.groups[mask], boxes, scores)


class ImageComparison(NamedTuple):
    match_rate: float
    """The fraction of both models' counted detections that have a match in the other model's."""
    detection_count: float
    """The mean of both models' counts."""
    has_baseline_detections: bool
    located: ImageDetections | None
    """The input of mAP, if there are annotations."""


@dataclass(frozen=True)
class DetectionMatcher:
    """The names of the outputs that contain a model's detections."""

    spec: DetectionSpec
    boxes: str | None
    """[..., 4], or rows of box and score (5), and class (6), or of image, box, class and score (7)."""
    scores: str | None
    classes: str | None = None
    selected: str | None = None
    """NonMaxSuppression's own output: rows of image, class and box index."""
    count: str | None = None
    head: detection_head.DetectionHead | None = None
    """For a raw head, how `boxes` and `scores` are decoded."""
    coco: CocoEvaluator | None = None

    @property
    def output_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.boxes, self.scores, self.classes, self.selected, self.count))))

    @property
    def box_format(self) -> detection_options.BoxFormat:
        """The format of the boxes in a `DetectionTable`."""
        return "xyxy" if self.head else self.spec.get_box_format() or "xyxy"

    @property
    def min_score(self) -> float:
        return self.head.min_score if self.head else self.spec.min_score or 0.0

    def describe_layout(self) -> str:
        if self.head:
            return f"Detections are decoded from a raw head: {self.head.describe_layout()}."
        roles = {"boxes": self.boxes, "scores": self.scores, "classes": self.classes, "NMS indices": self.selected}
        names = ", ".join(f"{role} from {name!r}" for role, name in roles.items() if name)
        return f"Detections are read as decoded: {names}; box_format {self.box_format}, min_score {self.min_score:g}."

    def compare_images(self, reference: Outputs, actual: Outputs, batch: DataBatch) -> list[ImageComparison]:
        """Compare each sample. If the detections of a batch have no image index, each sample gets the batch's rate."""
        sample_count, first = len(batch.sample_names), self.read_detections(reference)
        try:
            second, is_readable = self.read_detections(actual), True
        except ValueError, IndexError:  # The candidate's outputs no longer fit each other.
            second, is_readable = first.select_rows(np.zeros(len(first.groups), bool)), False
        has_image_index = bool(self.selected or reference[self.boxes or ""].shape[2:] or first.groups[:, 0].any())
        has_image_index &= bool(first.groups[:, 0].max(initial=0) < (batch.row_count or 1))
        comparisons = []
        for row in range(sample_count):
            tables = [
                table.select_rows(table.groups[:, 0] == row) if has_image_index else table for table in (first, second)
            ]
            matchable = list(map(self._select_matchable, tables))
            counted = np.concatenate(list(map(self.select_counted, matchable)))
            is_matched = np.concatenate(self._match_detections(*matchable))
            rate = float(is_matched[counted].mean()) if counted.any() else float(is_readable)
            located = (
                self.coco
                and batch.image_paths
                and self.coco.locate_detections(batch, row, *map(self._convert_to_rows, tables))
            )
            count = counted.sum() / 2 / (1 if has_image_index else sample_count)
            comparisons.append(
                ImageComparison(rate, float(count), bool(self.select_counted(tables[0]).any()), located or None)
            )
        return comparisons

    def select_counted(self, table: DetectionTable) -> Array:
        """Return the mask of the detections that need a match."""
        return np.ones(len(table.groups), bool) if table.scores is None else table.scores > self.min_score

    def _select_matchable(self, table: DetectionTable) -> DetectionTable:
        """Drop the detections that score too low to match a counted one."""
        if table.scores is None:
            return table
        return table.select_rows(table.scores >= self.min_score - self.spec.score_tolerance)

    def _convert_to_rows(self, table: DetectionTable) -> Array:
        if table.boxes is None or table.scores is None:
            raise create_layout_error("`map_drop` needs an output with boxes and one with scores")
        return np.column_stack([self._convert_to_corners(table.boxes), table.scores, table.groups[:, 1]])

    def _match_detections(self, first: DetectionTable, second: DetectionTable) -> tuple[Array, Array]:
        """Greedily match each baseline detection, by descending score, to the free candidate with the highest IoU."""
        is_matched, is_assigned = np.zeros(len(first.groups), bool), np.zeros(len(second.groups), bool)
        boxes, other_boxes = (
            None if table.boxes is None else self._convert_to_corners(table.boxes) for table in (first, second)
        )
        for index in range(len(is_matched)) if first.scores is None else np.argsort(-first.scores):
            available = ~is_assigned & (np.abs(second.groups - first.groups[index]) < 0.5).all(axis=1)
            if first.scores is not None and second.scores is not None:
                available &= np.abs(second.scores - first.scores[index]) <= self.spec.score_tolerance
            overlap = available.astype(float)
            if boxes is not None and other_boxes is not None:
                is_identical = (other_boxes == boxes[index]).all(axis=1)  # Empty boxes have no IoU.
                ious = detection_head.compute_iou(boxes[index], other_boxes)
                ious[is_identical] = 1
                overlap *= ious
            if overlap.max(initial=0) >= self.spec.iou:
                is_matched[index] = is_assigned[overlap.argmax()] = True
        return is_matched, is_assigned

    def read_detections(self, outputs: Outputs) -> DetectionTable:
        if self.head:
            return self._decode_head(self.head, outputs)
        boxes = outputs[self.boxes].astype(np.float64) if self.boxes else None
        scores = outputs[self.scores].astype(np.float64) if self.scores else None
        if self.selected:
            return self._read_selected(outputs[self.selected], boxes, scores)
        assert boxes is not None
        rows = boxes.reshape(-1, boxes.shape[-1])
        images = np.repeat(np.arange(len(boxes)), boxes.shape[1]) if boxes.ndim == 3 else np.zeros(len(rows))
        classes = outputs[self.classes].ravel() if self.classes else np.zeros(len(rows))
        if rows.shape[1] == 7:
            images, rows, classes, scores = rows[:, 0], rows[:, 1:5], rows[:, 5], rows[:, 6]
        elif rows.shape[1] > 4:
            rows, scores, classes = rows[:, :4], rows[:, 4], rows[:, 5] if rows.shape[1] == 6 else classes
        corners = self._convert_to_corners(rows)
        is_valid = (corners[:, 2:] > corners[:, :2]).any(axis=1)  # Fixed-size outputs are padded with empty boxes.
        groups = np.stack([images, classes], axis=1)
        return DetectionTable(groups[is_valid], rows[is_valid], None if scores is None else scores.ravel()[is_valid])

    def _decode_head(self, head: detection_head.DetectionHead, outputs: Outputs) -> DetectionTable:
        threshold = max(head.min_score - self.spec.score_tolerance, 0)
        images = head.decode_outputs(
            outputs, min(threshold, _MAP_MIN_SCORE) if self.coco else threshold, _MAX_DETECTIONS
        )
        boxes, scores, classes = (np.concatenate(columns).astype(np.float64) for columns in zip(*images, strict=True))
        image_indices = np.repeat(np.arange(len(images)), [len(image.scores) for image in images])
        return DetectionTable(np.stack([image_indices, classes], axis=1), boxes, scores)

    def _read_selected(self, selected: Array, boxes: Array | None, scores: Array | None) -> DetectionTable:
        images, classes, box_indices = selected.T
        if scores is not None:
            scores = scores[images, classes, box_indices] if scores.ndim == 3 else scores.reshape(len(selected))
        if boxes is None:
            return DetectionTable(selected, None, scores)
        is_gathered = boxes.size == 4 * len(selected)
        boxes = boxes.reshape(-1, 4) if is_gathered else boxes[images, box_indices]
        return DetectionTable(selected[:, :2], boxes, scores)

    def _convert_to_corners(self, boxes: Array) -> Array:
        return detection_head.convert_to_corners(boxes, self.box_format)


def find_detector(spec: DetectionSpec, outputs: Outputs) -> DetectionMatcher:
    """Infer each output's role from `spec`, or else from its dtype, shape and name."""
    for name in (spec.boxes, spec.scores, spec.classes):
        if name is not None and name not in outputs:
            raise create_unknown_name_error("detections", "output", name, outputs)
    available = {name: array for name, array in outputs.items() if name not in (spec.boxes, spec.scores, spec.classes)}

    def pop_output(predicate: Callable[[str, Array], bool], preferred_pattern: str = "") -> str | None:
        names = [name for name, array in available.items() if predicate(name, array)]
        name = max(names, key=lambda name: _matches_name(name, preferred_pattern), default=None)
        available.pop(name or "", None)
        return name

    selected, coco = pop_output(_is_nms_indices), CocoEvaluator(spec.annotations) if spec.annotations else None
    if not (selected or spec.classes) and (head := detection_head.infer_head(spec, outputs)):
        return DetectionMatcher(spec, head.boxes, head.scores, head=head, coco=coco)
    boxes = spec.boxes or pop_output(_is_boxes, "box")
    if boxes is None and selected is None:
        raise create_layout_error(f"no output looks like boxes ({format_outputs(outputs)})")
    if boxes and not selected and not (outputs[boxes].ndim > 1 and 4 <= outputs[boxes].shape[-1] <= 7):
        raise create_layout_error(f"{boxes!r} {list(outputs[boxes].shape)} does not end in an axis of 4 to 7 columns")
    row_count = len(outputs[selected]) if selected else math.prod(outputs[boxes or ""].shape[:-1])
    count = pop_output(lambda name, array: _matches_name(name, "num|count" if array.size <= 1 else "num_det"))
    classes = spec.classes or pop_output(
        lambda name, array: array.size == row_count and (not is_float(array) or _matches_name(name, _CLASS_PATTERN)),
        _CLASS_PATTERN,
    )
    scores = spec.scores or pop_output(
        lambda _, array: is_float(array) and (array.size == row_count or bool(selected and array.ndim == 3)),
        "score|conf",
    )
    if boxes and not selected:
        _check_row_counts(outputs, boxes, [scores, classes], {} if scores else available)
    return DetectionMatcher(spec, boxes, scores, classes, selected, count, coco=coco)


def find_upstream_outputs(model: ir.Model, names: Collection[str]) -> list[str]:
    """Return the other outputs of `model` from which the outputs `names` are computed."""
    values = {value for value in model.graph.outputs if value.name in names}
    for node in reversed(model.graph):
        if not values.isdisjoint(node.outputs) and node.op_type != "Shape":
            values.update(filter(None, node.inputs))
    return [value.name or "" for value in model.graph.outputs if value in values and value.name not in names]


def _matches_name(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, name, re.IGNORECASE))


def _is_nms_indices(name: str, array: Array) -> bool:
    return array.dtype.kind == "i" and array.shape[1:] == (3,) and not _matches_name(name, _CLASS_PATTERN)


def _is_boxes(name: str, array: Array) -> bool:
    has_box_shape = array.ndim in (2, 3) and 4 <= array.shape[-1] <= 7
    return is_float(array) and has_box_shape and not _matches_name(name, f"score|{_CLASS_PATTERN}")


def _check_row_counts(outputs: Outputs, boxes: str, columns: list[str | None], unassigned: Outputs) -> None:
    """Reject per-class scores that were not recognized as a raw head's."""
    *leading, width = outputs[boxes].shape
    per_class = [name for name, array in unassigned.items() if width == 4 and list(array.shape[:-1]) == leading]
    for name in (*columns, *per_class):
        if name and (name in per_class or outputs[name].size != math.prod(leading)):
            shapes = f"{name!r} {list(outputs[name].shape)}", f"{boxes!r} {list(outputs[boxes].shape)}"
            raise create_layout_error(f"{shapes[0]} is not one score or class for each box of {shapes[1]}")


def format_outputs(outputs: Outputs) -> str:
    entries = [f"{name} {array.dtype}{list(array.shape)}" for name, array in outputs.items()]
    return ", ".join(entries[:5]) + (f" and {len(entries) - 5} more" if len(entries) > 5 else "")


def create_unknown_name_error(key: str, kind: str, name: str, valid_names: Iterable[str]) -> RecipeError:
    suggestion = base.format_suggestion(name, valid_names)
    return RecipeError(f"accuracy.{key}: the model has no {kind} {name!r}. {suggestion}", f"unknown_{kind}")


def create_layout_error(problem: str) -> RecipeError:
    return RecipeError(
        f"accuracy.detections: {problem}. Name the outputs with `boxes`, `scores` and `classes`, or describe a raw "
        "head with `activation` and `class_count`. For any other layout, decode it in `accuracy.postprocess`.",
        "detection_layout",
    )
