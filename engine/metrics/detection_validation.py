"""Check on all of the baseline's outputs that a detector's values fit the layout that was inferred for it."""

from collections.abc import Iterator

import numpy as np

from ..data.dataset import DataBatch
from ..support.errors import DataError, RecipeError
from .detection_map import ImageDetections
from .detections import DetectionMatcher, Outputs, create_layout_error

_MAX_BOXES = 10_000
_MAX_INVALID_FRACTION = 0.1
_MIN_ORDERED_BOXES = 32
_PADDING_SCORE = -1


class DetectionValidator:
    def __init__(self, detector: DetectionMatcher) -> None:
        self._detector = detector
        self._detection_count = 0
        self._boxes = np.empty((0, 4))
        self._located: list[ImageDetections] = []

    def add_batch(self, batch: DataBatch, outputs: Outputs) -> None:
        """Raises `RecipeError` for values that cannot be scores or classes."""
        names = ", ".join(map(repr, self._detector.output_names))
        try:
            table = self._detector.read_detections(outputs)
        except (ValueError, IndexError) as error:
            raise create_layout_error(f"the shapes of {names} do not fit each other") from error
        if (np.abs(table.groups - np.round(table.groups)) > 0).any():
            raise create_layout_error(f"the column of {names} that should hold the class or image is not an integer")
        scores = table.scores
        if scores is not None and (((scores < 0) & (scores != _PADDING_SCORE)) | (scores > 1.001)).any():
            raise create_layout_error(f"the scores of {names} are not between 0 and 1")
        counted = self._detector.select_counted(table)
        self._detection_count += int(counted.sum())
        if table.boxes is not None and len(self._boxes) < _MAX_BOXES:
            self._boxes = np.concatenate([self._boxes, table.boxes[counted]])
        if self._detector.coco:
            if not batch.image_paths:
                raise DataError("accuracy.detections.map_drop needs a directory of images as data.", "missing_images")
            comparisons = self._detector.compare_images(outputs, outputs, batch)
            self._located += filter(None, (comparison.located for comparison in comparisons))

    def check_detections(self, data_hint: str) -> Iterator[str]:
        """Yield what was inferred. Raises if there was no detection, or if the boxes contradict `box_format`."""
        spec = self._detector.spec
        if not self._detection_count:
            raise DataError(
                f"accuracy.detections: no baseline detection scores above {self._detector.min_score:g} in any "
                f"sample, so the limit verifies nothing. {data_hint} It must contain objects that the model detects. "
                f"{self._detector.describe_layout()}",
                "no_detections",
            )
        if len(self._boxes) and (problem := self._find_format_problem()):
            other_formats = " or ".join(
                name for name in ("xyxy", "cxcywh", "xywh") if name != self._detector.box_format
            )
            raise RecipeError(
                f"accuracy.detections: the boxes of {self._detector.boxes!r} contradict `box_format: "
                f"{spec.box_format or 'xyxy'}`: {problem}. Set `box_format` to the model's own: {other_formats}.",
                "wrong_box_format",
            )
        yield f"{self._detector.describe_layout()} The baseline has {self._detection_count:,} on this data."
        if self._detector.coco:
            yield self._detector.coco.select_category_ids(self._located)

    def _find_format_problem(self) -> str | None:
        box_format, boxes = self._detector.box_format, np.unique(self._boxes, axis=0)
        first, second = boxes[:, :2], boxes[:, 2:]
        sizes = second - first if box_format == "xyxy" else second
        if (fraction := (sizes < 0).any(axis=1).mean()) > _MAX_INVALID_FRACTION:
            return f"{fraction:.0%} have a negative width or height"
        if box_format == "xyxy" or len(boxes) < _MIN_ORDERED_BOXES:
            return None
        # Sizes are not bounded by positions, but a second corner is by the first, and comes close to it.
        if (second >= first).all() and (second < 1.5 * first).any():
            return f"in all {len(boxes):,}, the last two columns are at least the first two, as for two corners"
        fraction = (first < sizes / 4).any(axis=1).mean()
        if box_format != "xywh" and (first >= 0).all() and fraction > _MAX_INVALID_FRACTION:
            return f"{fraction:.0%} would reach far beyond the origin"
        return None
